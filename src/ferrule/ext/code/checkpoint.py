"""Save a script that has stopped for an approval, so that it resumes there when it is run again."""

import msgspec
from msgspec import Struct

from ferrule.core.content import Part
from ferrule.core.context import Context
from ferrule.core.data import digest
from ferrule.core.errors import ToolError
from ferrule.core.taint import Taint
from ferrule.ext.code.interpreter import Outcome, Request
from ferrule.ext.code.report import Write

MAX_SIZE = 20_000_000


class Checkpoint(Struct):
    """A Checkpoint is the whole state of a script that waits for its calls."""

    dump: bytes
    requests: list[Request]
    """These are the calls that have not run yet."""
    outcomes: dict[int, Outcome]
    """These are the outcomes of finished calls that the script has not received yet."""
    seen: Taint
    was_written_clean: bool
    writes: list[Write]
    printed: str
    media: list[Part]


async def save(ctx: Context, code: str, checkpoint: Checkpoint) -> None:
    """Store a checkpoint for the conversation. Raise `ToolError` if it is too large."""
    encoded = msgspec.json.encode(checkpoint)
    if len(encoded) > MAX_SIZE:
        raise ToolError(f"It holds more than {MAX_SIZE:,} bytes.")
    await ctx.records("script").put(digest(code), encoded.decode())


async def take(ctx: Context, code: str) -> Checkpoint | None:
    """Remove and return the conversation's checkpoint for exactly this code, if it has one."""
    records, key = ctx.records("script"), digest(code)
    encoded = await records.get(key)
    if not encoded:
        return None
    await records.put(key, "")
    return msgspec.json.decode(encoded, type=Checkpoint)
