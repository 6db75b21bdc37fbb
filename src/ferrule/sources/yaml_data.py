"""This module builds JSON data from libyaml's events, following YAML 1.2.

PyYAML's own loaders follow YAML 1.1, where `no` is false and 12:30 is 750. The YAML 1.2 libraries either
crash on deep nesting or nested aliases, or lose the spelling of a postcode 0123 and a version 1.10.
"""

import math
import re
from typing import Any, NamedTuple

import yaml

from ferrule.core.data import MAX_NESTING

MAX_ALIASED_SIZE = 50_000_000
"""Aliases may add at most this many characters to a document."""
_NODE_SIZE = 16
_KEYWORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL", "~", "")),
}
# A number with a leading zero, such as a postcode, is kept as text.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,400})|0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]++|(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?")
_SCHEMA_VALUE_KEYS = {"enum", "const", "default"}
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}


def yaml_data(text: str) -> Any:
    """Return the data of a YAML document. Raises `ValueError` with the number of the faulty line."""
    try:
        return _Reader(text).read_document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {error.problem} {error.context or ''}".strip()) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ValueError(f"line {line}: {error.reason}") from None


class _Anchor(NamedTuple):
    value: Any
    size: int
    height: int
    """The number of levels that the value nests."""


class _Reader:
    """A _Reader builds one document, and limits its depth and its size with the aliases expanded."""

    def __init__(self, text: str) -> None:
        self._next_event: Any = yaml.CBaseLoader(text).get_event
        self._anchors: dict[str, _Anchor] = {}
        self._size = 0
        self._aliased_size = 0
        self._max_depth = 0
        self._float_texts: dict[int, tuple[float, str]] = {}
        """Each float and its original text, keyed by its id. Holding the float keeps the id unique."""

    def read_document(self) -> Any:
        document = None
        while not isinstance(event := self._next_event(), yaml.StreamEndEvent):
            if not isinstance(event, yaml.NodeEvent):
                continue
            value = self._read_node(event, 0)
            if value is None:
                continue
            if document is not None:
                raise _error_at(event, "a second document starts here")
            document = value
        return document

    def _read_node(self, event: Any, depth: int) -> Any:
        if event.anchor is None:
            return self._read_value(event, depth)
        if isinstance(event, yaml.AliasEvent):
            return self._read_alias(event, depth)
        size_before = self._size
        max_depth_before = self._max_depth
        self._max_depth = depth
        value = self._read_value(event, depth)
        self._anchors[event.anchor] = _Anchor(value, self._size - size_before, self._max_depth - depth)
        self._max_depth = max(max_depth_before, self._max_depth)
        return value

    def _read_alias(self, event: Any, depth: int) -> Any:
        anchor = self._anchors.get(event.anchor)
        if anchor is None:
            raise _error_at(
                event, "an alias has no finished anchor before it. Put text that starts with * in quotes"
            )
        self._size += anchor.size
        self._aliased_size += anchor.size
        if self._aliased_size > MAX_ALIASED_SIZE:
            raise _error_at(event, f"its aliases expand to more than {MAX_ALIASED_SIZE:,} characters")
        self._check_depth(event, depth + anchor.height)
        return anchor.value

    def _check_depth(self, event: Any, depth: int) -> None:
        self._max_depth = max(self._max_depth, depth)
        if depth > MAX_NESTING:
            raise _error_at(event, f"it nests more than {MAX_NESTING} deep")

    def _read_value(self, event: Any, depth: int) -> Any:
        self._size += _NODE_SIZE
        if type(event) is yaml.ScalarEvent:
            self._size += len(event.value)
            is_plain = event.tag in _TYPED_TAGS if event.tag else not event.style
            if not is_plain:
                return event.value
            value = _plain_scalar(event.value)
            if type(value) is float:
                self._float_texts[id(value)] = value, event.value
            return value
        self._check_depth(event, depth + 1)
        if type(event) is yaml.MappingStartEvent:
            return self._read_mapping(depth + 1)
        items = []
        while type(event := self._next_event()) is not yaml.SequenceEndEvent:
            items.append(self._read_node(event, depth + 1))
        return items

    def _read_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while type(event := self._next_event()) is not yaml.MappingEndEvent:
            key = self._read_node(event, depth)
            if isinstance(key, dict | list):
                raise _error_at(event, "a key must be text. If this is a value, put it in quotes")
            key = event.value if type(event) is yaml.ScalarEvent else str(key)
            if key.startswith("\xa0") and not _is_quoted(event):
                raise _error_at(event, "the indentation is not made of plain spaces")
            value = self._read_node(self._next_event(), depth)
            if key == "<<" and not _is_quoted(event):
                _merge_into(mapping, value, event)
            else:
                mapping[key] = value
        # In the schema of a string, an unquoted 1.10 is a version, and not the number 1.1.
        if self._float_texts and mapping.get("type") == "string":
            for key in mapping.keys() & _SCHEMA_VALUE_KEYS:
                if isinstance(mapping[key], list):
                    mapping[key] = [self._float_as_written(item) for item in mapping[key]]
                else:
                    mapping[key] = self._float_as_written(mapping[key])
        return mapping

    def _float_as_written(self, value: Any) -> Any:
        if id(value) in self._float_texts:
            return self._float_texts[id(value)][1]
        return value


def _merge_into(mapping: dict[str, Any], value: Any, event: Any) -> None:
    """Apply the value of a `<<` key. The keys that the mapping already has win."""
    sources = value if isinstance(value, list) else [value]
    for source in sources:
        if not isinstance(source, dict):
            raise _error_at(event, "<< merges only mappings")
        for key, item in source.items():
            mapping.setdefault(key, item)


def _plain_scalar(text: str) -> Any:
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text


def _is_quoted(event: Any) -> bool:
    return bool(getattr(event, "style", None))


def _error_at(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
