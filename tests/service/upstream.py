"""An MCP server whose one tool says which process it is."""

import asyncio
import os
from pathlib import Path

import ferrule

skill = ferrule.Skill("upstream")


@skill.tool(read_only=True)
async def pid(after: str = ".") -> int:
    """Wait for a file to exist."""
    if not os.path.exists(after):
        Path(f"{after}.{os.getpid()}").touch()  # This shows that the call has arrived.
    while not os.path.exists(after):
        await asyncio.sleep(0.05)
    return os.getpid()


ferrule.serve(skill)
