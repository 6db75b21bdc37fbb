"""Compare URIs (RFC 3986), and match them to URI templates (RFC 6570), which libraries only expand."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from msgspec import Struct

_EXPRESSION = re.compile(r"\{([+#./;?&]?)([^{}]*)\}")
_ESCAPE = re.compile("%[0-9A-Fa-f]{2}")
_RESERVED = ":/?#[]@!$&'()*+,;=%"
# This matches the scheme, and also the authority if that is complete and names no user.
_CASELESS_START = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:(?://[^/?#@{]*(?=[/?#]|\Z))?")
_SEPARATORS = {"": ",", "+": ",", "#": ",", ".": ".", "/": "/", ";": ";"}
_QUERY_OPERATORS = ("?", "&")


def normal_uri(uri: str) -> str:
    """Return the one spelling that equivalent URIs share."""
    start = _CASELESS_START.match(uri)
    end = start.end() if start else 0
    return _normal_escapes(uri[:end].lower() + uri[end:])


def _normal_escapes(text: str) -> str:
    """Percent-encode what a URI cannot hold, decode needless escapes, and write escapes in upper case."""
    text = quote(text, safe=_RESERVED, errors="replace")
    return _ESCAPE.sub(lambda match: quote(bytes.fromhex(match[0][1:]), safe=""), text)


class _Variable(Struct, frozen=True):
    name: str
    operator: str
    is_exploded: bool
    max_length: int | None


class UriTemplate:
    """A UriTemplate finds the values that would expand it to a given URI."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._variables = [variable for match in _EXPRESSION.finditer(text) for variable in _parse(match)]
        self.in_path: list[str] = []
        self.in_query: list[str] = []
        for variable in self._variables:
            names = self.in_query if variable.operator in _QUERY_OPERATORS else self.in_path
            names.append(variable.name)

    def match(self, uri: str, lists: Collection[str] = ()) -> dict[str, Any] | None:
        """Return the variables that the URI defines, or None if it does not fit.

        The variables named in `lists` get a list. A value that could climb out of a folder never matches.
        """
        match = self._pattern.fullmatch(_normal_escapes(uri))
        if not match:
            return None
        values: dict[str, Any] = {}
        for variable, written in self._written_values(match):
            is_list = variable.name in lists
            try:
                items = [unquote(item, errors="strict") for item in _items(variable, written, is_list)]
            except UnicodeDecodeError:
                return None
            if any(map(_leaves_folder, items)):
                return None
            value = items if is_list else items[-1]
            if variable.max_length is not None:
                # This value is only a prefix of the variable, which may appear in full elsewhere.
                if len(items[-1]) > variable.max_length:
                    return None
                if self._is_also_whole(variable):
                    continue
            if values.setdefault(variable.name, value) != value:
                return None
        return values

    def _is_also_whole(self, variable: _Variable) -> bool:
        return any(other.name == variable.name and other.max_length is None for other in self._variables)

    def _written_values(self, match: Any) -> list[tuple[_Variable, list[str]]]:
        """Return each variable that the URI defines, with the undecoded text of each of its occurrences."""
        groups = match.groupdict()
        query = "&".join(text for name, text in groups.items() if name.startswith("q") and text)
        found = []
        for number, variable in enumerate(self._variables):
            if variable.operator in _QUERY_OPERATORS:
                written = _named_values(variable.name, query.split("&"))
            elif groups[f"v{number}"] is None:
                written = []
            elif variable.operator == ";":
                written = _named_values(variable.name, groups[f"v{number}"].split(";"))
            else:
                written = [groups[f"v{number}"]]
            if written:
                found.append((variable, written))
        return found

    @cached_property
    def _pattern(self) -> Any:
        import re2  # Several variables in one segment would make a backtracking engine very slow.

        start = _CASELESS_START.match(self._text)
        position = start.end() if start else 0
        pattern = f"(?i:{_literal(self._text[:position])})"
        number = 0
        for match in _EXPRESSION.finditer(self._text):
            pattern += _literal(self._text[position : match.start()])
            position = match.end()
            variables = _parse(match)
            if match[1] in _QUERY_OPERATORS:
                pattern += f"(?:[?&](?P<q{number}>[^#]*))?"
            else:
                # A greedy match would consume the text of an optional expression that follows it.
                is_lazy = self._text.startswith(("{.", "{;", "{/", "{&"), position)
                pattern += _expression_pattern(variables, number, is_lazy)
            number += len(variables)
        return re2.compile(pattern + _literal(self._text[position:]))


def _parse(expression: re.Match[str]) -> list[_Variable]:
    variables = []
    for written in expression[2].split(","):
        name, _, length = written.removesuffix("*").partition(":")
        max_length = int(length) if re.fullmatch("[0-9]{1,4}", length) else None
        variables.append(_Variable(name, expression[1], written.endswith("*"), max_length))
    return variables


def _literal(text: str) -> str:
    return re.escape(_normal_escapes(text))


def _expression_pattern(variables: list[_Variable], first_number: int, is_lazy: bool) -> str:
    """Return the pattern for one `{...}` expression.

    An undefined variable omits its separator too, so each variable that has a separator is optional.
    """
    operator = variables[0].operator
    separator = _SEPARATORS[operator]
    pattern = ""
    for index, variable in enumerate(variables):
        if operator == ";":
            pair = f";{_literal(variable.name)}(?:=[^;/?#]*)?"
            pattern += f"(?P<v{first_number + index}>(?:{pair})+)?"
            continue
        if operator in ("+", "#") or variable.is_exploded:
            value = ".+?"
        else:
            excluded = separator if operator == "." or index + 1 < len(variables) else ""
            value = f"[^/?#{excluded}]+?" if is_lazy else f"[^/?#{excluded}]+"
        group = f"(?P<v{first_number + index}>{value})"
        before = separator if index else operator.strip("+")
        pattern += f"(?:{re.escape(before)}{group})?" if before else group
    return pattern


def _named_values(name: str, pairs: list[str]) -> list[str]:
    split_pairs = (pair.partition("=") for pair in pairs)
    return [value for key, _, value in split_pairs if unquote(key) == unquote(name)]


def _items(variable: _Variable, written: list[str], is_list: bool) -> list[str]:
    """Split a list variable into items. This precedes decoding, so an item can hold an escaped separator."""
    if not is_list or (variable.is_exploded and variable.operator in (";", *_QUERY_OPERATORS)):
        return written
    separator = _SEPARATORS[variable.operator] if variable.is_exploded else ","
    return [item for text in written for item in text.split(separator)]


def _leaves_folder(value: str) -> bool:
    return value.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", value) or "\0" in value
