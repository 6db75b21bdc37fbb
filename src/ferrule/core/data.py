"""This module converts Python values to JSON data, and has the small helpers that work on such data."""

import os
from collections import UserString
from collections.abc import Callable, Iterable, Mapping, Sequence
from gc import get_referents
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

Json = dict[str, Any]
MAX_NESTING = 128
LARGE_VALUES = 2000
LARGE_BYTES = 32_000
_encode = msgspec.json.Encoder().encode


def _simplify(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, os.PathLike | str):
        return str.__str__(os.fspath(value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "keys"):  # It is a mapping, a database's row or a data frame.
        return {key: value[key] for key in value.keys()}  # noqa: SIM118 (a row iterates over its values)
    if isinstance(value, UserString) or type(value).__module__ == "ipaddress":  # These iterate too.
        return str(value)
    if isinstance(value, Iterable):
        return list(value)
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def to_data(value: Any) -> Any:
    """Return a copy of a value that is made of JSON's types alone."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_simplify)


def to_text(data: Any) -> str:
    """Return a string unchanged, and any other JSON data as JSON text."""
    return data if isinstance(data, str) else _encode(data).decode()


def as_table(value: Any) -> Json:
    """Return a value if it is a dict, or else an empty dict. Real files have null where a table belongs."""
    return value if isinstance(value, dict) else {}


def as_sequence(value: Any) -> Sequence[Any]:
    """Return a list or tuple unchanged, and any other value as a tuple of one."""
    return value if isinstance(value, list | tuple) else (value,)


def int_if_whole(value: Any) -> Any:
    """Return 7 for 7.0, which JSON Schema counts as an integer but programs and servers do not."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def scalar_text(value: Any) -> str:
    """Return a value as it is written in a command or a request."""
    return to_text(int_if_whole(value))


def without_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON cannot carry. A file name that is not UTF-8 has them."""
    return text.encode(errors="backslashreplace").decode()


def has_cycle(graph: Mapping[Any, Iterable[Any]]) -> bool:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def map_leaves(change: Callable[[Any], Any], data: Any) -> Any:
    """Return a copy of JSON data with each string, number, boolean and null changed."""
    if isinstance(data, dict):
        return {key: map_leaves(change, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_leaves(change, item) for item in data]
    return change(data)


def map_strings(change: Callable[[str], str], data: Any) -> Any:
    """Return a copy of JSON data with each string changed. Keys stay."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, str) else leaf, data)


def preview(data: Any, limit: int = 80) -> str:
    """Return the start of some JSON data, to quote in a message."""
    text = _encode(data).decode()
    return text if len(text) <= limit else f"{text[:limit]}…"


def digest(data: Any) -> str:
    """Return a hash that is equal for equal JSON data, whatever the order of its keys."""
    import json
    from hashlib import sha256

    try:
        encoded = msgspec.json.encode(data, order="sorted")
    except UnicodeEncodeError:  # A path that is not UTF-8 has surrogates, which only this encoder escapes.
        encoded = json.dumps(to_data(data), sort_keys=True).encode()
    return sha256(encoded).hexdigest()


def is_large(data: Any) -> bool:
    """Return whether JSON data has enough values or text that checking it could take milliseconds."""
    try:
        return is_large_json(_encode(data))  # Encoding it in C is quicker than measuring it in Python.
    except (TypeError, ValueError, RecursionError):
        return True


def is_large_json(encoded: bytes | bytearray) -> bool:
    return len(encoded) > LARGE_BYTES or (len(encoded) > LARGE_VALUES and encoded.count(b",") > LARGE_VALUES)


def nests_too_deep(data: Any, limit: int = MAX_NESTING) -> bool:
    """Return whether decoded JSON has a value inside more than `limit` lists and objects."""
    # The collector lists the children of a whole level in C: a tenth of the time of a walk in Python.
    level = get_referents(data)
    while level:
        if not limit:
            return True
        level = get_referents(*level)
        limit -= 1
    return False
