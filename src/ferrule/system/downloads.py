"""Read a response whose size someone else chooses."""

from collections.abc import AsyncIterable


async def read_at_most(limit: int, chunks: AsyncIterable[bytes], too_large: Exception) -> bytes:
    """Return the chunks joined. As soon as they pass `limit` bytes, stop reading and raise `too_large`."""
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise too_large
    return bytes(data)
