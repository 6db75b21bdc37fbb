"""A skill that logs its writes to the file `log` in the workspace, so that they outlast its process."""

import asyncio

from ferrule import Context, Skill, ask

till = Skill("till")


def record(ctx, line):
    with open(ctx.root / "log", "a") as log:
        print(line, file=log)


@till.tool
def ship(ctx: Context, id: int) -> None:
    record(ctx, f"ship {id}")


@till.tool(permission=lambda arguments, ctx: ask("it moves money"))
def refund(ctx: Context, id: int) -> str:
    record(ctx, f"refund {id}")
    return "refunded"


@till.tool(read_only=True)
async def wait_for_file(ctx: Context, name: str) -> None:
    while not (ctx.root / name).exists():
        await asyncio.sleep(0.01)
