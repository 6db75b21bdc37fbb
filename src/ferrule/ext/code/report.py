"""Report to the model a script's output, or its failure and the changes that it had already made."""

from typing import Any, Literal

from msgspec import Struct

from ferrule.core.content import Part, to_part
from ferrule.core.data import to_text
from ferrule.core.result import Result, copy_result

MAX_LISTED = 30
NO_RESULT = "The script has finished, with no result."
WriteState = Literal["done", "failed", "interrupted"]
_STATE_NOTES: dict[WriteState, str] = {
    "done": "",
    "failed": " failed, perhaps partway",
    "interrupted": " was interrupted, and may have taken effect",
}


class Write(Struct):
    """A Write is a call that is not read-only, and that has started."""

    call: str
    """This is the function's name and the start of its arguments."""
    line: int | None
    state: WriteState


def success(value: Any, printed: str, media: list[Part]) -> Result | None:
    """Return a finished script's result, or None if it has nothing to show."""
    texts = []
    if printed:
        texts.append(printed.removesuffix("\n"))
    if value is not None:
        texts.append(to_text(value))
    if not texts and not media:
        return None
    text = "\n".join(texts)
    if not text:
        return Result(*media, value=value)
    return Result(text, *media, value=value)


def failure(problem: str, printed: str, writes: list[Write]) -> Result:
    sections = [problem, describe_writes(writes)]
    if printed:
        sections.append(f"Printed so far:\n{printed.rstrip()}")
    return Result("\n\n".join(sections), is_error=True)


def with_note(result: Result | None, note: str) -> Result:
    """Return a script's result with a note after it."""
    if result is None:
        return Result(f"{NO_RESULT} {note}")
    return copy_result(result, content=[*result.content, to_part(note)])


def at_line(line: int | None) -> str:
    return f"Line {line}: " if line else ""


def describe_writes(writes: list[Write]) -> str:
    if not writes:
        return "No call that makes changes has run."
    lines = [f"- {at_line(write.line)}{write.call}{_STATE_NOTES[write.state]}" for write in writes]
    if len(lines) > MAX_LISTED:
        half = MAX_LISTED // 2
        omitted = writes[half:-half]
        succeeded = sum(write.state == "done" for write in omitted)
        lines[half:-half] = [f"- and {len(omitted):,} more, of which {succeeded:,} succeeded"]
    return "\n".join([f"Calls that make changes and have already run ({len(writes):,}):", *lines])
