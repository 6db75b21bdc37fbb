"""Decode and encode text files. The tools work on UTF-8, and each file keeps its own encoding."""

from typing import Self

from msgspec import Struct

from ferrule import ToolError
from ferrule.builtin.files import text
from ferrule.system.decoding import DecodingError, decode


class TextFile(Struct):
    """A TextFile holds a file's bytes, and the same text as UTF-8. `note` names any other encoding."""

    name: str
    raw: bytes
    utf8: bytes
    encoding: str
    note: str = ""

    @classmethod
    def of(cls, name: str, raw: bytes, encoding: str | None = None) -> Self:
        try:
            decoded = decode(raw, encoding)
        except DecodingError as error:
            if encoding or text.is_binary(raw):
                raise ToolError(f"{name} {error}.") from None
            # The file may be a log with control characters and invalid bytes.
            return cls(name, raw, raw, "utf-8")
        if decoded.encoding == "utf-8":
            return cls(name, raw, raw, "utf-8")
        codec = decoded.encoding
        # These codecs would write this machine's byte order, not the file's.
        if codec in ("utf-16", "utf-32"):
            codec += "-be" if raw.startswith("\ufeff".encode(f"{codec}-be")) else "-le"
        utf8 = raw.decode(codec, errors="replace").encode(errors="replace")
        return cls(name, raw, utf8, codec, decoded.note)

    @property
    def has_stray_bytes(self) -> bool:
        """Return whether decoding the file and encoding it again would lose any bytes."""
        return self.utf8.decode(errors="replace").encode(self.encoding, errors="replace") != self.raw

    def encode(self, utf8: bytes) -> bytes:
        """Return new content in this file's encoding. Raise `ToolError` if a character does not fit it."""
        if self.encoding == "utf-8":
            return utf8
        try:
            return utf8.decode().encode(self.encoding)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"{self.name} is in {self.encoding}, which has no {error.object[error.start]!r}. Leave that "
                'out, or convert the file: write all of it with write_file and encoding="utf-8".'
            ) from None
