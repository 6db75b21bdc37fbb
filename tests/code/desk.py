"""A skill for a server in code mode."""

import asyncio

from ferrule import Skill, ask

desk = Skill("desk")
events = []


@desk.tool(permission=lambda arguments, ctx: ask("it moves money"))
async def refund(id: int) -> int:
    """Refund an order."""
    events.append(f"refund {id}")
    return id


@desk.tool(read_only=True)
async def hang() -> None:
    events.append("hanging")
    try:
        await asyncio.Event().wait()
    finally:
        events.append("cancelled")


@desk.tool(read_only=True)
async def history() -> list[str]:
    return events
