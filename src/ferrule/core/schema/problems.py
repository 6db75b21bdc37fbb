"""This module says what is wrong with a value, in words that a model can act on."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ferrule.core.data import preview
from ferrule.core.names import suggest
from ferrule.core.schema.patterns import as_written

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

MAX_PROBLEMS = 10
Path = tuple[str | int, ...]
Message = tuple[Path, str]
_KINDS = {str: "a string", dict: "an object", list: "an array", int: "a number", float: "a number"}


class Problem(Struct):
    """A Problem is a fault at a place in the data.

    Its message is made only on demand, because most problems belong to a branch of a union that is not taken.
    """

    describe: Callable[[bool], Iterable[Message]]
    """Its argument says whether the messages may quote the data."""
    path: Path = ()

    def inside(self, step: str | int) -> "Problem":
        return Problem(self.describe, (step, *self.path))


def explain(problems: Iterable[Problem], may_quote: bool = True) -> str:
    """Return a line for each of the first few problems."""
    lines: dict[str, None] = {}
    for problem in problems:
        for path, message in problem.describe(may_quote):
            place = _format_path((*problem.path, *path))
            lines[f"{place}: {message}" if place else message] = None
    return "\n".join(list(lines)[:MAX_PROBLEMS])


def wrong_type(types: Iterable[str], value: Any) -> Problem:
    def describe(may_quote: bool) -> list[Message]:
        return [((), f"expected {' or '.join(dict.fromkeys(types))}, got {_shown(value, may_quote)}.")]

    return Problem(describe)


def unknown_key(key: str, known_keys: Iterable[str]) -> Problem:
    def describe(may_quote: bool) -> list[Message]:
        known = list(known_keys)
        listing = f" Known keys: {', '.join(known[:30])}." if known else ""
        return [((), f"unknown key.{suggest(key, known) or listing}")]

    return Problem(describe, (key,))


def plain_problem(message: str) -> Problem:
    return Problem(lambda _: [((), message)])


def library_problem(find_errors: "Callable[[], Iterable[ValidationError]]") -> Problem:
    def describe(may_quote: bool) -> list[Message]:
        return [message for error in find_errors() for message in _messages(error, may_quote)]

    return Problem(describe)


def _shown(value: Any, may_quote: bool) -> str:
    if may_quote or value is None or isinstance(value, bool):
        return preview(value)
    return _KINDS.get(type(value), "another value")


def _messages(error: "ValidationError", may_quote: bool) -> list[Message]:
    path = tuple(error.instance_path)
    details = error.kind.as_dict()
    if error.kind.name == "required":
        return [((*path, details["property"]), "is required.")]
    if error.kind.name == "unevaluatedProperties":
        return [((*path, key), "unknown key.") for key in details["unexpected"][:MAX_PROBLEMS]]
    if "options" in details:
        got = f", got {preview(error.instance)}" if may_quote else ""
        message = f"expected one of {preview(details['options'], 500)}{got}."
        if isinstance(error.instance, str):
            names = [option for option in details["options"] if isinstance(option, str)]
            message += suggest(error.instance, names)
        return [(path, message)]
    if not may_quote:  # The library's own message quotes the value.
        bound = "".join(f" {details[key]}" for key in ("limit", "pattern") if key in details)
        return [(path, f"it must satisfy {error.kind.name}{as_written(bound)}.")]
    return [(path, f"{as_written(error.message)[:500]} (got {preview(error.instance)}).")]


def _format_path(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")
