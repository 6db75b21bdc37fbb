"""This module defines the parts that a result is made of. Each encodes to its MCP form."""

from typing import ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from ferrule.core.data import Json, without_surrogates


class _Part(Struct, kw_only=True, omit_defaults=True, rename="camel", tag_field="type"):
    annotations: Json | None = None
    meta: Json | None = field(default=None, name="_meta")


class Text(_Part, tag="text"):
    text: str


class Image(_Part, tag="image"):
    COMMON_TYPES: ClassVar = ("image/png", "image/jpeg", "image/webp", "image/gif")
    """These are the image types that most models accept."""

    data: bytes
    mime_type: str


class Audio(_Part, tag="audio"):
    data: bytes
    mime_type: str


class Link(_Part, tag="resource_link"):
    """A Link points to a resource that the host can read."""

    uri: str
    name: str
    title: str | None = None
    description: str | None = None
    mime_type: str | None = None
    size: int | None = None
    icons: list[Json] | None = None


class Document(Struct, omit_defaults=True, rename="camel"):
    """A Document holds the contents of a resource, as `text` or as a `blob` of bytes."""

    uri: str
    text: str | None = None
    blob: bytes | None = None
    mime_type: str | None = None
    meta: Json | None = field(default=None, name="_meta")


class Embedded(_Part, tag="resource"):
    resource: Document


Part = Text | Image | Audio | Link | Embedded
Content = str | Part | Document


class Message(Struct):
    """A Message is one message of a prompt."""

    content: Content
    role: Literal["user", "assistant"] = "user"


def to_part(content: Content) -> Part:
    if isinstance(content, str):
        is_plain = type(content) is str and content.isascii()
        return Text(content if is_plain else without_surrogates(content))
    if isinstance(content, Document):
        return Embedded(content)
    if isinstance(content, _Part):
        return content
    raise TypeError(f"{type(content).__name__} is not content. For data, write Result(value=...).")


def with_text(part: Part, text: str) -> Part:
    """Return a copy of a part that holds text, with other text in it."""
    text = without_surrogates(text)
    if isinstance(part, Embedded):
        return replace(part, resource=replace(part.resource, text=text))
    return replace(part, text=text)


def text_of(part: Part) -> str | None:
    if isinstance(part, Text):
        return part.text
    if isinstance(part, Embedded):
        return part.resource.text
    return None
