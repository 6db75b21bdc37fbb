"""Read a PowerPoint file as a page for each slide. This runs in the worker process."""

from collections.abc import Iterable, Iterator
from functools import partial
from io import BytesIO
from typing import Any

from pptx import Presentation

from ferrule.system.convert.pages import Page, table


def read(data: bytes) -> list[Page]:
    return [Page(partial(_slide, slide)) for slide in Presentation(BytesIO(data)).slides]


def _slide(slide: Any) -> str:
    parts = list(_shapes(slide.shapes))
    notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
    if notes is not None and notes.text:
        parts.append(f"Notes: {notes.text}")
    return "\n\n".join(filter(None, parts)).replace("\v", "\n")


def _shapes(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):
            yield from _shapes(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield table([cell.text for cell in row.cells] for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            yield "[A chart is not shown.]"
