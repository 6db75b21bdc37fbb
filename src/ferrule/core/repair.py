"""Mending the mistakes that models make in arguments, only where the schema leaves one reading."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec

from ferrule.core.data import nests_too_deep, to_data

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

Fixes = dict[tuple[str | int, ...], Any]
_OMIT = object()
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def repaired(data: Any, errors: "Iterable[ValidationError]") -> Any:
    """A mended copy of the data, or the data itself if none of the errors can be mended."""
    fixes = {path: value for error in errors for path, value in _fixes(error).items()}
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


def _fixes(error: "ValidationError") -> Fixes:
    path = tuple(error.instance_path)
    if error.instance is None:
        # In a map the null is an entry, and dropping it would lose data.
        steps = pairwise(map(str, error.evaluation_path))
        return {path: _OMIT} if path and ("properties", str(path[-1])) in steps else {}
    if branches := branches_of(error):
        readings = [reading for reading in map(_branch_fixes, branches) if reading]
        return readings[0] if readings and all(each == readings[0] for each in readings) else {}
    if not isinstance(error.instance, str):
        return {}
    try:
        parsed = msgspec.json.decode(error.instance)
    except (msgspec.DecodeError, RecursionError):
        return {}
    return {path: parsed} if _is_wanted(parsed, error) and not nests_too_deep(parsed) else {}


def _branch_fixes(errors: "list[ValidationError]") -> Fixes:
    fixes = [_fixes(error) for error in errors]
    return {path: value for each in fixes for path, value in each.items()} if all(fixes) else {}


def _is_wanted(parsed: Any, error: "ValidationError") -> bool:
    kind = error.kind.as_dict()
    options = [kind["expected_value"]] if "expected_value" in kind else kind.get("options", [])
    types = _TYPES.get(type(parsed), set())
    if isinstance(parsed, float) and parsed.is_integer() and abs(parsed) < 2**53:
        types = _TYPES[int]
    return not types.isdisjoint(kind.get("types", ())) or (bool(types) and parsed in options)
