"""This module defines the errors that users raise and see."""

from collections.abc import Iterable


class ToolError(Exception):
    """A ToolError is a failure for the model to read. Its text becomes the result, with no traceback."""


class Invalid(ToolError, ValueError):
    """Invalid is raised for data that does not fit its schema or type."""


class NotFound(ToolError, LookupError):
    """NotFound is raised when no tool, resource or prompt has a name."""


class UnknownTool(NotFound):
    """UnknownTool is raised when a call names a tool that does not exist, or that is disabled."""


class Refused(ToolError):
    """Refused is raised when the policy or a person does not permit a call."""


class Unanswered(ToolError):
    """Unanswered is raised when a question is declined, or there is nobody to ask."""


class SetupError(Exception):
    """A SetupError is a mistake in a config or source. The command line reports it without a traceback."""


class DefinitionError(SetupError, ValueError):
    """A DefinitionError lists everything that is wrong with a tool, skill or rule."""

    def __init__(self, what: str, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        separator = " " if len(self.problems) == 1 else "\n  - "
        super().__init__(separator.join([f"{what}:", *self.problems]))


def require_extra(extra: str, *modules: str) -> None:
    """Raise `SetupError`, saying what to install, if an optional feature's libraries are absent."""
    from importlib.util import find_spec

    if not all(map(find_spec, modules)):
        raise SetupError(f'This needs the {extra} extra. In your clone of Ferrule: pip install ".[{extra}]"')
