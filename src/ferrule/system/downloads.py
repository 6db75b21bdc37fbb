"""Reading a response whose size someone else chooses."""

from collections.abc import AsyncIterable


async def read_at_most(limit: int, chunks: AsyncIterable[bytes], too_large: Exception) -> bytes:
    """All the chunks, unless they pass the limit. Then no more is read, and `too_large` is raised."""
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise too_large
    return bytes(data)
