"""What a conversation has seen of a file, and so may change."""

from typing import NamedTuple, Self

from ferrule import Context
from ferrule.workspace.paths import Place


class Seen(NamedTuple):
    fingerprint: str
    unread_from: int | None = None
    """The first line that no page has shown, if there is one."""

    @classmethod
    async def of(cls, place: Place, ctx: Context) -> Self | None:
        fingerprint, _, line = (await ctx.files_read.get(place.path) or "").partition(" ")
        return cls(fingerprint, int(line) if line else None) if fingerprint else None

    async def keep(self, place: Place, ctx: Context) -> None:
        await ctx.files_read.put(place.path, f"{self.fingerprint} {self.unread_from or ''}".strip())

    def after(self, earlier: "Seen | None", offset: int) -> "Seen":
        """All that has been seen, when this is a page that starts at a line."""
        if earlier is None or earlier.fingerprint != self.fingerprint:
            earlier = Seen(self.fingerprint, 1)
        if earlier.unread_from is None or offset > earlier.unread_from:
            return earlier
        return Seen(self.fingerprint, self.unread_from and max(self.unread_from, earlier.unread_from))
