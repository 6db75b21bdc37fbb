"""Convert the values that pass between a script and its tools to JSON data."""

from collections import deque
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from pydantic_monty import MontyClassProxy

from ferrule.core.content import Text
from ferrule.core.data import MAX_NESTING, to_data, without_surrogates
from ferrule.core.result import Result
from ferrule.core.tool import Tool

_SCALARS = (str, int, float, type(None))
MAX_INTEGER_BITS = 14_000
"""Python refuses to convert a much longer integer to text."""
_VALUE_SIZE = 8
"""Each value counts this much towards the size limit, in addition to its text."""


class Exporter:
    """An Exporter copies values out of a script, up to a total size.

    It counts while it copies, since a small script can refer to one list so many times that a full copy would
    never finish.

    Args:
        subject: What the error calls the values, if they are too large.
        is_for_reading: A value with no JSON form, such as a type, becomes its `repr` and not an error.
    """

    def __init__(self, limit: int, subject: str, is_for_reading: bool = False) -> None:
        self._is_for_reading = is_for_reading
        self._room = limit
        self._too_large = f"{subject} passed the limit of {limit:,} bytes"

    def export(self, value: Any, depth: int = 0) -> Any:
        """Return a value as JSON data. Raise `ValueError` if it is too large or has no JSON form."""
        if depth > MAX_NESTING:
            raise ValueError(f"a value nests more than {MAX_NESTING} deep")
        self._room -= _size(value)
        if self._room < 0:
            raise ValueError(self._too_large)
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, dict):
            table = {}
            for key, item in value.items():
                table[str(self.export(key, depth + 1))] = self.export(item, depth + 1)
            if len(table) < len(value):
                raise ValueError("two keys of a dict are the same as text, such as 1 and '1'")
            return table
        if isinstance(value, MontyClassProxy):
            return self.export(value.attributes, depth + 1)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return [self.export(item, depth + 1) for item in value]
        if isinstance(value, bytes | date | time | timedelta | Decimal | PurePath):
            return to_data(value)
        if isinstance(value, BaseException):
            return self.export(f"{type(value).__name__}: {value}")
        if self._is_for_reading:
            return self.export(repr(value))
        raise ValueError(f"a {type(value).__name__} has no JSON form, so use text, numbers, lists and dicts")


def _size(value: Any) -> int:
    """Return about how many bytes a value takes as JSON, leaving out what it contains."""
    if isinstance(value, (str, bytes)):
        return _VALUE_SIZE + len(value)
    if isinstance(value, int):
        if value.bit_length() > MAX_INTEGER_BITS:
            raise ValueError(f"an integer has more than {MAX_INTEGER_BITS:,} bits")
        return _VALUE_SIZE + value.bit_length() // 3
    return _VALUE_SIZE


def value_of(result: Result, tool: Tool) -> Any:
    """Return the whole value of a successful call, in the shape that the tool's signature gives."""
    if tool.output_schema and result.structured is not None:
        return result.structured["result"] if tool.wraps_output else result.structured
    if isinstance(result.value, str):
        return without_surrogates(result.value)
    if isinstance(result.value, bytes) and result.content and isinstance(result.content[0], Text):
        return result.content[0].text  # The model writes its script for the text that it is shown.
    try:
        return to_data(result.value)
    except (TypeError, ValueError):
        # Only a tool that renders its own value can return one with no JSON form.
        return result.text
