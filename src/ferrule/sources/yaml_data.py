"""This module builds JSON data from libyaml's events, following YAML 1.2.

PyYAML's loaders follow YAML 1.1, where `no` is false and 12:30 is 750. They are also several times
slower, and overflow the C stack on deep nesting.
"""

import math
import re
from typing import Any

import yaml

from ferrule.core.data import MAX_NESTING

MAX_ALIASED_SIZE = 50_000_000
"""Aliases may add at most this many characters to a document."""
_NODE_SIZE = 16
_WORDS = {
    spelling: value
    for word, value in (("true", True), ("false", False), ("null", None), ("~", None), ("", None))
    for spelling in (word, word.title(), word.upper())
}
# A number with a leading zero, such as a postcode, is kept as text.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,400})|0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]++|(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?")
_OF_THE_TYPE = {"enum", "const", "default"}
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}


def yaml_data(text: str) -> Any:
    try:
        return _Reader(text).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {error.problem} {error.context or ''}".strip()) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ValueError(f"line {line}: {error.reason}") from None


class _Reader:
    def __init__(self, text: str) -> None:
        self.next: Any = yaml.CBaseLoader(text).get_event
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        """The value, size and nesting height of each anchor."""
        self.size = self.aliased = self.deepest = 0
        self.spellings: dict[int, tuple[float, str]] = {}
        """Each float and its original text, keyed by its id. Holding the float keeps the id unique."""

    def document(self) -> Any:
        found = None
        while not isinstance(event := self.next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (value := self.node(event, 0)) is not None:
                if found is not None:
                    raise _fault(event, "a second document starts here")
                found = value
        return found

    def node(self, event: Any, depth: int) -> Any:
        if event.anchor is None:
            return self.build(event, depth)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth)
        size, deepest, self.deepest = self.size, self.deepest, depth
        value = self.build(event, depth)
        self.anchors[event.anchor] = value, self.size - size, self.deepest - depth
        self.deepest = max(deepest, self.deepest)
        return value

    def alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise _fault(event, f"the alias *{event.anchor} has no finished anchor before it")
        value, size, height = self.anchors[event.anchor]
        self.size += size
        self.aliased += size
        if self.aliased > MAX_ALIASED_SIZE:
            raise _fault(event, f"its aliases expand to more than {MAX_ALIASED_SIZE:,} characters")
        self.reach(event, depth + height)
        return value

    def reach(self, event: Any, depth: int) -> None:
        self.deepest = max(self.deepest, depth)
        if depth > MAX_NESTING:
            raise _fault(event, f"it nests more than {MAX_NESTING} deep")

    def build(self, event: Any, depth: int) -> Any:
        self.size += _NODE_SIZE
        if type(event) is yaml.ScalarEvent:
            self.size += len(event.value)
            is_plain = event.tag in _TYPED_TAGS if event.tag else not event.style
            value = _scalar(event.value) if is_plain else event.value
            if type(value) is float:
                self.spellings[id(value)] = value, event.value
            return value
        self.reach(event, depth + 1)
        if type(event) is yaml.MappingStartEvent:
            return self.mapping(depth + 1)
        items = []
        while type(event := self.next()) is not yaml.SequenceEndEvent:
            items.append(self.node(event, depth + 1))
        return items

    def mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while type(event := self.next()) is not yaml.MappingEndEvent:
            key = self.node(event, depth)
            if isinstance(key, dict | list):
                raise _fault(event, "a key must be text. If this is a value, put it in quotes")
            key = event.value if type(event) is yaml.ScalarEvent else str(key)
            if key.startswith("\xa0") and not getattr(event, "style", None):
                raise _fault(event, "the indentation is not made of plain spaces")
            value = self.node(self.next(), depth)
            if key != "<<" or getattr(event, "style", None):
                mapping[key] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise _fault(event, "<< merges only mappings")
                mapping.update({name: each for name, each in merged.items() if name not in mapping})
        if self.spellings and mapping.get("type") == "string":
            mapping |= {key: self.as_spelt(mapping[key]) for key in mapping.keys() & _OF_THE_TYPE}
        return mapping

    def as_spelt(self, value: Any) -> Any:
        """Return floats as they were written. In a string schema, an unquoted 1.10 is a version, not 1.1."""
        if isinstance(value, list):
            return [self.spellings.get(id(each), (None, each))[1] for each in value]
        return self.spellings.get(id(value), (None, value))[1]


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    return float(text) if _FLOAT.fullmatch(text) and math.isfinite(float(text)) else text


def _fault(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
