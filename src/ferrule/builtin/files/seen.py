"""Record how much of a file a conversation has read, which decides what it may change."""

from typing import NamedTuple, Self

from ferrule import Context
from ferrule.builtin.files.pages import START, Position
from ferrule.workspace.paths import Place


def fingerprint_of(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


class Seen(NamedTuple):
    fingerprint: str
    unread_from: Position | None = None
    """This is the first position that no page has shown, or None if the whole file has been shown."""
    encoding: str = "utf-8"
    """The file was shown in this encoding, so changes are written in it too."""

    @classmethod
    async def of(cls, place: Place, ctx: Context) -> Self | None:
        stored = await ctx.files_read.get(place.path)
        if not stored:
            return None
        stored, _, encoding = stored.partition(";")
        fingerprint, *numbers = stored.split()
        return cls(fingerprint, Position(*map(int, numbers)) if numbers else None, encoding or "utf-8")

    async def keep(self, place: Place, ctx: Context) -> None:
        stored = self.fingerprint
        if self.unread_from:
            stored += f" {self.unread_from.line} {self.unread_from.column}"
        if self.encoding != "utf-8":
            stored += f";{self.encoding}"
        await ctx.files_read.put(place.path, stored)

    def after(self, earlier: "Seen | None", start: Position) -> "Seen":
        """Merge this record, of a page that begins at `start`, with the record of earlier reads."""
        if earlier is None or (earlier.fingerprint, earlier.encoding) != (self.fingerprint, self.encoding):
            earlier = self._replace(unread_from=START)
        if earlier.unread_from is None or start > earlier.unread_from:
            return earlier
        if self.unread_from is None:
            return self
        return self._replace(unread_from=max(self.unread_from, earlier.unread_from))

    def unread_after_edit(self, removed_lines: int) -> Position | None:
        """Return the earliest position to which an edit can have moved the unread text."""
        if self.unread_from is None:
            return None
        return Position(max(1, self.unread_from.line - max(0, removed_lines)))
