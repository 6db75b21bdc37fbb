"""The HTTP headers that mirror a modern request's body. The client sets them and the server checks."""

import base64
import binascii
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.core.data import Json, to_text
from ferrule.mcp.protocol.messages import HEADER_MISMATCH, VERSION_KEY, Message, ProtocolError

NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
"""The parameter that `Mcp-Name` mirrors."""
NAMED_BY |= dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId")

_WRAPPED = re.compile(r"=\?base64\?(.*)\?=", re.DOTALL)


def encode_value(value: Any) -> str:
    text = to_text(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not _WRAPPED.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def mirrored(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each `x-mcp-header` name in an input schema, with the path of its argument."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for name, each in properties.items() if isinstance(properties, dict) else ():
        if isinstance(each, dict) and isinstance(each.get("x-mcp-header"), str):
            yield each["x-mcp-header"], (*path, name)
        yield from mirrored(each, (*path, name))


def value_at(arguments: Any, path: tuple[str, ...]) -> Any:
    for step in path:
        arguments = arguments.get(step) if isinstance(arguments, dict) else None
    return arguments


def check(headers: Mapping[bytes, bytes], message: Message, params: Json) -> None:
    """Refuse a request whose headers tell a proxy one thing and whose body does another."""
    expect(headers, b"mcp-protocol-version", params["_meta"][VERSION_KEY])
    expect(headers, b"mcp-method", message.method)
    if message.method in NAMED_BY:
        expect(headers, b"mcp-name", params.get(NAMED_BY[message.method]))


def expect(headers: Mapping[bytes, bytes], name: bytes, value: Any) -> None:
    given = headers.get(name)
    if isinstance(value, str) and value.isascii() and given == value.encode() and value[:2] != "=?":
        return  # Nearly every header is the plain text of its value.
    if given is None and value is None:
        return
    text = None if given is None else _decode_value(given)
    if text is None or value is None or not (text == value or _spells(text, value)):
        problem = "is missing" if given is None else "does not match the body"
        raise ProtocolError(HEADER_MISMATCH, f"The {name.decode().title()} header {problem}.")


def _decode_value(raw: bytes) -> str | None:
    try:
        text = raw.decode("ascii").strip(" \t")
        wrapped = text.startswith("=?") and _WRAPPED.fullmatch(text)
        return base64.b64decode(wrapped[1], validate=True).decode() if wrapped else text
    except (binascii.Error, UnicodeError):
        return None


def _spells(text: str, value: Any) -> bool:
    """Whether a header is a number or a boolean in writing. 42 and 42.0 are one number."""
    return not isinstance(value, str) and text.removesuffix(".0") == to_text(value).removesuffix(".0")
