"""Record how much of a file a conversation has read, which decides what it may change."""

from typing import NamedTuple, Self

from ferrule import Context
from ferrule.builtin.files.pages import START, Position
from ferrule.workspace.paths import Place


def fingerprint_of(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def version_in_script(place: Place, ctx: Context) -> str | None:
    """Return the fingerprint of a file's text as the running script has it, if it has the whole text.

    The conversation's record may be newer, since other calls go on while a script waits for an approval.
    """
    return ctx.script_state.get(f"file {place.path}")


def set_version_in_script(place: Place, fingerprint: str, ctx: Context) -> None:
    ctx.script_state[f"file {place.path}"] = fingerprint


class Seen(NamedTuple):
    """A Seen record says which version of a file a conversation has read, and how far."""

    fingerprint: str
    unread_from: Position | None = None
    """This is the first position that no page has shown, or None if the whole file has been shown."""
    encoding: str = "utf-8"
    """The file was shown in this encoding, so changes are written in it too."""
    is_known_to_script: bool = False
    """A script has had the whole text. A script may then replace the file, but the model has not read it."""

    @classmethod
    async def load(cls, place: Place, ctx: Context) -> Self | None:
        """Return a file's record, which is stored as `fingerprint[ line column][;encoding[;script]]`."""
        stored = await ctx.files_read.get(place.path)
        if not stored:
            return None
        stored, _, options = stored.partition(";")
        encoding, _, script = options.partition(";")
        fingerprint, *line_and_column = stored.split()
        unread_from = Position(*map(int, line_and_column)) if line_and_column else None
        return cls(fingerprint, unread_from, encoding or "utf-8", bool(script))

    async def save(self, place: Place, ctx: Context) -> None:
        stored = self.fingerprint
        if self.unread_from:
            stored += f" {self.unread_from.line} {self.unread_from.column}"
        if self.is_known_to_script:
            stored += f";{self.encoding};script"
        elif self.encoding != "utf-8":
            stored += f";{self.encoding}"
        await ctx.files_read.put(place.path, stored)

    def merge(self, earlier: "Seen | None", start: Position) -> "Seen":
        """Merge this record, of a page that begins at `start`, with the record of earlier reads."""
        if earlier is None or (earlier.fingerprint, earlier.encoding) != (self.fingerprint, self.encoding):
            earlier = self._replace(unread_from=START)
        if earlier.unread_from is None or start > earlier.unread_from:
            unread_from = earlier.unread_from
        elif self.unread_from is None:
            unread_from = None
        else:
            unread_from = max(self.unread_from, earlier.unread_from)
        is_known_to_script = self.is_known_to_script or earlier.is_known_to_script
        return self._replace(unread_from=unread_from, is_known_to_script=is_known_to_script)

    def unread_after_edit(self, removed_lines: int) -> Position | None:
        """Return the earliest position to which an edit can have moved the unread text."""
        if self.unread_from is None:
            return None
        return Position(max(1, self.unread_from.line - max(0, removed_lines)))
