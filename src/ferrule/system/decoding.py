"""Decode bytes of an unknown encoding. All of Ferrule uses this module to do so."""

import codecs
from contextlib import suppress

from msgspec import Struct

# These are the encodings that current systems save text in. Rarer ones would only add wrong guesses.
ENCODINGS = (
    *("utf-8", "utf-16-le", "utf-16-be", "cp932", "gb18030", "cp949", "big5hkscs"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
)
WEIGHTS = {"cp1250": 0.5, "cp1254": 0.5, "big5hkscs": 0.6}
"""These encodings are weighted down, since the detector often picks them for short text in cp1252."""
CLOSE_CALL = 0.7
"""An encoding counts as a rival if its score is at least this share of the best score."""


class DecodingError(ValueError):
    """The bytes are not text, or the encoding is unknown. The message is written to follow a file name."""


class Decoded(Struct, frozen=True):
    text: str
    """The text has no BOM. Bytes that are invalid in the encoding become U+FFFD."""
    encoding: str
    rivals: tuple[str, ...] = ()
    """These other encodings fit nearly as well. A short text gives little to tell them apart by."""

    @property
    def note(self) -> str:
        """Return a sentence that names the encoding, for a tool that takes `encoding`. UTF-8 gets none."""
        if self.encoding == "utf-8":
            return ""
        if self.rivals:
            return f"Read as {self.encoding}. If it is {' or '.join(self.rivals)}, pass that as encoding."
        return f"Read as {self.encoding}."


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    """Decode bytes with the given encoding or a detected one. Raise `DecodingError` if that fails."""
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
    """Return the encodings that fit best, with the best first."""
    import chardet
    from w3lib.encoding import read_bom

    # The detector would ignore a BOM because of one invalid byte.
    declared, _ = read_bom(data)
    if declared:
        return [declared]
    guesses = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data), include_encodings=ENCODINGS, compat_names=False
    )
    scores = {}
    for guess in guesses:
        encoding = guess["encoding"]
        if encoding:
            scores[encoding] = guess["confidence"] * WEIGHTS.get(encoding, 1)
    if not scores:
        raise DecodingError(f"is not text: its {len(data):,} bytes are binary")
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [encoding for encoding in ranked if scores[encoding] >= scores[ranked[0]] * CLOSE_CALL]
