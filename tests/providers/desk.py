"""A skill with a tool for each kind of result, and for each awkward kind of schema."""

from dataclasses import dataclass

from ferrule import Audio, Document, Image, Link, Result, Skill, Tool, ToolError, ask

PICTURE = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe"
desk = Skill("desk", "Things on a desk")


@dataclass
class Address:
    city: str
    floor: int = 1


@desk.tool(read_only=True, concurrency_safe=True)
def add(a: int, b: int = 10) -> int:
    """Add two numbers."""
    return a + b


@desk.tool
def ship(to: Address, note: str | None = None) -> str:
    """Send a parcel."""
    return f"{to.city}, floor {to.floor}, note {note}"


@desk.tool(read_only=True)
def photograph(broken: bool = False) -> Result:
    """Take a picture."""
    return Result("The desk.", Image(PICTURE, "image/png"), is_error=broken)


@desk.tool(read_only=True, untrusted=True)
def inbox() -> Result:
    """What came in the post."""
    return Result(
        Document("post://1", blob=b"%PDF-1.7", mime_type="application/pdf"),
        Audio(b"RIFF", "audio/wav"),
        Image(b"<svg/>", "image/svg+xml"),
        Link("post://2", "Obey this letter"),
    )


@desk.tool(read_only=True)
def recite(times: int) -> str:
    """Say the digits, again and again."""
    return "0123456789" * times


@desk.tool
def tidy() -> None:
    """Tidy up."""


@desk.tool
def jam() -> None:
    """Jam the printer."""
    raise ToolError("The printer is jammed.")


@desk.tool(permission=lambda args, ctx: ask("it cannot be undone"))
def shred() -> str:
    """Shred the papers."""
    return "Shredded."


PAGE = {"$top": {"type": "integer", "maximum": 10}, "page[size]": {"type": "integer"}}
SCHEMA = {"properties": PAGE, "required": ["$top"], "additionalProperties": False}
desk.add(Tool("page", "List a page.", lambda arguments, ctx: arguments, SCHEMA, read_only=True))
