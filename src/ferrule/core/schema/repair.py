"""Mending data that fails its schema, only where the schema leaves one reading."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec

from ferrule.core.data import nests_too_deep, to_data

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

Fixes = dict[tuple[str | int, ...], Any]
Mend = Callable[["ValidationError"], Fixes]
_OMIT = object()
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def repaired(data: Any, errors: "Iterable[ValidationError]", mend: Mend) -> Any:
    """A mended copy of the data, or the data itself if none of the errors can be mended."""
    fixes = {path: value for error in errors for path, value in mend(error).items()}
    if not fixes:
        return data
    holder = [to_data(data)]
    for path, value in fixes.items():
        *steps, last = (0, *path)
        parent: Any = holder
        for step in steps:
            parent = parent[step]
        if value is _OMIT:
            del parent[last]
        else:
            parent[last] = value
    return holder[0]


def branches_of(error: "ValidationError") -> "list[list[ValidationError]]":
    """The errors of each branch, if this is a union that no branch satisfied."""
    branches = getattr(error.kind, "context", [])
    return branches if all(branches) else []


def mistyped(error: "ValidationError") -> Fixes:
    """Drop a null that stands for an omitted parameter, and read JSON that was sent as text."""
    path = tuple(error.instance_path)
    if error.instance is None:
        # In a map the null is an entry, and dropping it would lose data.
        steps = pairwise(map(str, error.evaluation_path))
        return {path: _OMIT} if path and ("properties", str(path[-1])) in steps else {}
    if branches_of(error):
        readings = _readings(error, mistyped)
        return readings[0] if readings and all(each == readings[0] for each in readings) else {}
    if not isinstance(error.instance, str):
        return {}
    try:
        parsed = msgspec.json.decode(error.instance)
    except (msgspec.DecodeError, RecursionError):
        return {}
    return {path: parsed} if _is_wanted(parsed, error) and not nests_too_deep(parsed) else {}


def undeclared(error: "ValidationError") -> Fixes:
    """Drop the keys that a closed object does not declare."""
    if error.kind.name == "additionalProperties":
        return {(*error.instance_path, key): _OMIT for key in error.kind.as_dict()["unexpected"]}
    return min(_readings(error, undeclared), key=len, default={})


def _readings(error: "ValidationError", mend: Mend) -> list[Fixes]:
    """The fixes for each branch of a union that can be mended whole."""
    branches = ([*map(mend, branch)] for branch in branches_of(error))
    return [
        {path: value for each in fixes for path, value in each.items()} for fixes in branches if all(fixes)
    ]


def _is_wanted(parsed: Any, error: "ValidationError") -> bool:
    kind = error.kind.as_dict()
    options = [kind["expected_value"]] if "expected_value" in kind else kind.get("options", [])
    types = _TYPES.get(type(parsed), set())
    if isinstance(parsed, float) and parsed.is_integer() and abs(parsed) < 2**53:
        types = _TYPES[int]
    return not types.isdisjoint(kind.get("types", ())) or (bool(types) and parsed in options)
