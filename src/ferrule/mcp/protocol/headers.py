"""Write and check the HTTP headers that repeat parts of a modern request's body.

Proxies route by these headers. The client sets them, and the server checks that they agree with the body.
"""

import base64
import binascii
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.core.data import Json, as_table, to_text
from ferrule.mcp.protocol.messages import HEADER_MISMATCH, VERSION_KEY, Message, ProtocolError

NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
"""This maps a method to the parameter that its `Mcp-Name` header repeats."""

_BASE64_VALUE = re.compile(r"=\?base64\?(.*)\?=", re.DOTALL)


def encode_value(value: Any) -> str:
    """Return a value as header text, in MCP's base64 form if a header cannot carry it as it is."""
    text = to_text(value)
    fits_in_header = text.isascii() and text.isprintable() and text == text.strip()
    if fits_in_header and not _BASE64_VALUE.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def mirrored(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each `x-mcp-header` name in an input schema, with the path of the argument that it repeats."""
    for name, subschema in as_table(as_table(schema).get("properties")).items():
        header_name = as_table(subschema).get("x-mcp-header")
        if isinstance(header_name, str):
            yield header_name, (*path, name)
        yield from mirrored(subschema, (*path, name))


def value_at(arguments: Any, path: tuple[str, ...]) -> Any:
    """Return the argument at a path of property names, or None if there is none."""
    value = arguments
    for name in path:
        value = as_table(value).get(name)
    return value


def check_standard_headers(headers: Mapping[bytes, bytes], message: Message, params: Json) -> None:
    """Raise `ProtocolError` unless the headers give the same version, method and name as the body."""
    check_header(headers, b"mcp-protocol-version", params["_meta"][VERSION_KEY])
    check_header(headers, b"mcp-method", message.method)
    if message.method in NAMED_BY:
        check_header(headers, b"mcp-name", params.get(NAMED_BY[message.method]))


def check_header(headers: Mapping[bytes, bytes], name: bytes, value: Any) -> None:
    """Raise `ProtocolError` unless a header repeats a value of the body, or both are absent."""
    header = headers.get(name)
    if header is None:
        if value is not None:
            raise ProtocolError(HEADER_MISMATCH, f"The {name.decode().title()} header is missing.")
    elif value is None or not _matches(header, value):
        raise ProtocolError(HEADER_MISMATCH, f"The {name.decode().title()} header does not match the body.")


def _matches(header: bytes, value: Any) -> bool:
    try:
        text = header.decode("ascii").strip(" \t")
        if text.startswith("=?") and (match := _BASE64_VALUE.fullmatch(text)):
            text = base64.b64decode(match[1], validate=True).decode()
    except (binascii.Error, UnicodeError):
        return False
    if isinstance(value, str):
        return text == value
    return text.removesuffix(".0") == to_text(value).removesuffix(".0")  # 42 and 42.0 are the same number.
