"""The one way in which bytes of an unknown encoding become text."""

import codecs
from contextlib import suppress

from msgspec import Struct

# What today's systems save text as, with the commonest first. Each rarer one would only add wrong guesses.
ENCODINGS = (
    *("utf-8", "utf-16-le", "utf-16-be"),
    *("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5hkscs"),
    *("cp1250", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
)
CLOSE_CALL = 0.7
"""An encoding is a rival if it scores this share of the best score."""


class DecodingError(ValueError):
    """The bytes are not text, or the name is not that of an encoding. The message completes a sentence."""


class Decoded(Struct, frozen=True):
    text: str
    """It has no byte order mark. Bytes that the encoding lacks are U+FFFD."""
    encoding: str
    rivals: tuple[str, ...] = ()
    """Other encodings that fit nearly as well. A short text holds little to tell them apart by."""

    @property
    def note(self) -> str:
        """A sentence that names any encoding but UTF-8, for a tool that takes `encoding`."""
        if self.encoding == "utf-8":
            return ""
        if self.rivals:
            return f"Read as {self.encoding}. If it is {' or '.join(self.rivals)}, pass that as encoding."
        return f"Read as {self.encoding}."


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    """Return bytes as text, in the given encoding or else in the detected one. Raises `DecodingError`."""
    if encoding is None and data.find(0, 0, 8192) < 0:
        with suppress(UnicodeDecodeError):  # Nearly all text is UTF-8, and the detector is slow to import.
            return Decoded(data.decode("utf-8-sig"), "utf-8")
    encoding, *rivals = [encoding] if encoding else _detect(data)
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        text = data.decode(name, errors="replace")
    except (LookupError, ValueError):
        raise DecodingError(f"cannot be read as {encoding!r}, which is not an encoding of text") from None
    return Decoded(text.removeprefix("\ufeff"), name, tuple(rivals))


def _detect(data: bytes) -> list[str]:
    """Return the encodings that fit best, with the commonest first."""
    import chardet
    from w3lib.encoding import read_bom

    if declared := read_bom(data)[0]:  # The detector would overrule the mark for one stray byte.
        return [declared]
    guesses = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data), include_encodings=ENCODINGS, compat_names=False
    )
    least = guesses[0]["confidence"] * CLOSE_CALL
    close = {guess["encoding"] for guess in guesses if guess["confidence"] >= least}
    if fitting := [encoding for encoding in ENCODINGS if encoding in close]:
        return fitting
    raise DecodingError(f"is not text: its {len(data):,} bytes are binary")
