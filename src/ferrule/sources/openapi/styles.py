"""This module has pure functions that serialize a value for a path, query, header, cookie or form."""

from collections.abc import Callable
from typing import Any, Self
from urllib.parse import quote

import msgspec

from ferrule.core.data import Json, scalar_text

Escape = Callable[[str], str]
_DELIMITERS = {"spaceDelimited": " ", "ssv": " ", "pipeDelimited": "|", "pipes": "|", "tsv": "\t"}


def escaped(text: str) -> str:
    return quote(text, safe="")


def escaped_lightly(text: str) -> str:
    """Escape a value for `allowReserved`. Characters that would end it or start another are still escaped."""
    return quote(text, safe=":/?@!$'()*,[]=")


def escaped_for_cookie(text: str) -> str:
    """Escape only the characters that a cookie cannot hold, since many servers do not decode cookies."""
    return quote(text, safe="!#$%&'()*+/:<=>?@[]^`{|}")


class Style(msgspec.Struct, frozen=True):
    """A Style is one of OpenAPI's ways to serialize a parameter, such as `form` or `deepObject`."""

    name: str
    explode: bool
    reserved: bool = False
    as_json: bool = False

    @classmethod
    def read(cls, node: Json, default: str, is_swagger: bool) -> Self:
        """Return the style of a parameter, or of a form field's encoding."""
        if is_swagger and "style" not in node:
            name = node.get("collectionFormat", "csv")
            return cls(name, explode=name == "multi")
        name = node.get("style") or default
        as_json = any("json" in media_type for media_type in node.get("content") or ())
        explode = node.get("explode", name in ("form", "cookie"))
        return cls(name, explode is True, node.get("allowReserved") is True, as_json)

    def pairs(self, name: str, value: Any, escape: Escape) -> list[tuple[str, str]]:
        """Serialize a value as the name and value pairs of a query, cookie or form."""
        if self.as_json:
            return [(escape(name), escape(msgspec.json.encode(value).decode()))]
        if value is None or value in ([], {}):
            return []
        if self.name == "deepObject" and isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [pair for key, item in items for pair in self.pairs(f"{name}[{key}]", item, escape)]
        if self.explode and isinstance(value, dict):
            return [pair for key, item in value.items() for pair in self._repeated(key, item, escape)]
        if self.explode:
            return self._repeated(name, value, escape)
        return [(escape(name), self._joined(value, escape))]

    def text(self, name: str, value: Any, escape: Escape) -> str:
        """Serialize a value for a path or a header."""
        if self.as_json:
            return self.pairs(name, value, escape)[0][1]
        if self.name == "matrix":
            pairs = self.pairs(name, value, escape)
            return "".join(f";{key}={text}" if text else f";{key}" for key, text in pairs)
        prefix = "." if self.name == "label" else ""
        if not self.explode:
            return prefix + self._joined(value, escape)
        pairs = self.pairs(name, value, escape)
        separator = prefix or ","
        if isinstance(value, dict):
            return prefix + separator.join(f"{key}={text}" for key, text in pairs)
        return prefix + separator.join(text for _, text in pairs)

    def _repeated(self, name: str, value: Any, escape: Escape) -> list[tuple[str, str]]:
        values = value if isinstance(value, list) else [value]
        return [(escape(name), escape(scalar_text(item))) for item in values if item is not None]

    def _joined(self, value: Any, escape: Escape) -> str:
        if isinstance(value, dict):
            value = [item for pair in value.items() if pair[1] is not None for item in pair]
        delimiter = escape(_DELIMITERS[self.name]) if self.name in _DELIMITERS else ","
        return delimiter.join(text for _, text in self._repeated("", value, escape))
