"""Matching a URI to a URI template (RFC 6570), which libraries only expand."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote

_EXPRESSION = re.compile(r"\{([+#./;?&]?)([^{}]*)\}")
_SEPARATORS = {"": ",", "+": ",", "#": ",", ".": ".", "/": "/", ";": ";"}


class UriTemplate:
    def __init__(self, text: str) -> None:
        self.in_path: list[str] = []
        self.in_query: list[str] = []
        self._spans_slashes: set[str] = set()
        self._pattern, position = "", 0
        for match in _EXPRESSION.finditer(text):
            self._pattern += re.escape(text[position : match.start()]) + self._expression(*match.groups())
            position = match.end()
        self._pattern += re.escape(text[position:]) + (r"(?:[?&](.*))?" if self.in_query else "")

    def _expression(self, operator: str, variables: str) -> str:
        groups = []
        for variable in variables.split(","):
            name = variable.partition(":")[0].removesuffix("*")
            if operator in ("?", "&"):
                self.in_query.append(name)
                continue
            self.in_path.append(name)
            if operator in ("+", "#") or variable.endswith("*"):
                self._spans_slashes.add(name)
            label = f"{re.escape(name)}=" if operator == ";" else ""
            groups.append(label + ("(.+?)" if name in self._spans_slashes else "([^/?#]+)"))
        if not groups:
            return ""
        return re.escape(operator.strip("+")) + re.escape(_SEPARATORS[operator]).join(groups)

    @cached_property
    def _compiled(self) -> Any:
        import re2  # Several variables in one segment would make a backtracking engine crawl.

        return re2.compile(self._pattern)

    def match(self, uri: str) -> dict[str, str] | None:
        """The variables' values, or None. A value that could climb out of a folder never matches."""
        match = self._compiled.fullmatch(uri)
        if not match:
            return None
        values = {name: unquote(value) for name, value in zip(self.in_path, match.groups(), strict=False)}
        query = parse_qsl(match.groups()[-1] or "") if self.in_query else []
        values |= {name: value for name, value in query if name in self.in_query}
        return None if any(map(_climbs, values.values())) else values


def _climbs(value: str) -> bool:
    return value.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", value) or "\0" in value
