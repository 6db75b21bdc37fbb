"""The errors that users raise and see."""

from collections.abc import Iterable


class ToolError(Exception):
    """A failure that the model should read: its text becomes the error result, with no traceback."""


class Invalid(ToolError, ValueError):
    """Data that does not fit its schema or type."""


class NotFound(ToolError, LookupError):
    """No tool, resource or prompt has that name."""


class UnknownTool(NotFound):
    """A call names a tool that does not exist, or that is disabled."""


class Refused(ToolError):
    """The policy or the person did not permit a call."""


class Unanswered(ToolError):
    """A question was declined, or there was nobody to put it to."""


class SetupError(Exception):
    """A mistake in what was configured or loaded, which the command line reports without a traceback."""


class DefinitionError(SetupError, ValueError):
    """A tool, skill or rule that cannot be used, with everything that is wrong with it."""

    def __init__(self, what: str, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        separator = " " if len(self.problems) == 1 else "\n  - "
        super().__init__(separator.join([f"{what}:", *self.problems]))


def require_extra(extra: str, *modules: str) -> None:
    """Say what to install when an optional feature's libraries are absent."""
    from importlib.util import find_spec

    if not all(map(find_spec, modules)):
        raise SetupError(f'This needs the {extra} extra. In your clone of Ferrule: pip install ".[{extra}]"')
