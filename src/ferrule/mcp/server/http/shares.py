"""Each caller's share of the requests that are being read, run or answered."""

from ferrule.core.data import LARGE_BYTES
from ferrule.mcp.server.http.exchange import HttpError

MAX_REQUESTS = 10_000
MAX_BYTES = 256 * 2**20


class RequestShares:
    def __init__(self) -> None:
        self._usage: dict[str, tuple[int, int]] = {}

    def enter(self, caller: str, size: int) -> None:
        """Count a request with a body of some size. Raises `HttpError` past the caller's share."""
        count, held = self._usage.get(caller, (0, 0))
        # The count alone bounds the small ones, among which are cancellations and answers.
        if count >= MAX_REQUESTS or (size > LARGE_BYTES and held + size > MAX_BYTES):
            raise HttpError(429, "You have too many requests running.", [(b"retry-after", b"1")])
        self._usage[caller] = count + 1, held + size

    def leave(self, caller: str, size: int) -> None:
        count, held = self._usage.pop(caller)
        if count > 1:
            self._usage[caller] = count - 1, held - size

    def total(self) -> int:
        return sum(count for count, _ in self._usage.values())
