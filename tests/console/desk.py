"""The tools that the console's tests serve."""

import io
from typing import Literal

from PIL import Image as Picture

from ferrule import Context, Image, Result, Skill, ask

MARKUP = "</pre><img src=x onerror=document.title='hacked'><script>document.title='hacked'</script>"
desk = Skill("desk", "An office desk")


@desk.tool(permission=lambda arguments, ctx: ask("it sends mail"))
def send(ctx: Context, to: str) -> str:
    """Send a letter."""
    return f"{ctx.caller.id} wrote to {to}"


@desk.tool(read_only=True, untrusted=True, description=MARKUP)
def news() -> Result:
    return Result(MARKUP, origin="news.example")


@desk.tool(read_only=True)
def swatch(colour: Literal["red", "blue"], size: int = 8, labels: list[str] | None = None) -> Result:
    """Paint a square."""
    png = io.BytesIO()
    Picture.new("RGB", (size, size), colour).save(png, "PNG")
    return Result(f"{colour} {labels}", Image(png.getvalue(), "image/png"))
