"""Read a PowerPoint file as a page for each slide. This runs in the worker process."""

from collections.abc import Iterator
from functools import partial
from io import BytesIO
from typing import Any

from pptx import Presentation

from ferrule.system.convert import equations
from ferrule.system.convert.pages import Page, table

_GRAPHICS = {"chart": "A chart", "chartex": "A chart", "diagram": "A diagram", "ole": "An embedded object"}


def read(data: bytes) -> list[Page]:
    return [Page(partial(_slide, slide)) for slide in Presentation(BytesIO(data)).slides]


def _slide(slide: Any) -> str:
    parts = list(_texts(slide.element))
    notes = slide.notes_slide.notes_placeholder if slide.has_notes_slide else None
    if notes is not None and (text := "".join(_texts(notes.element))):
        parts.append(f"Notes: {text}")
    return "\n\n".join(filter(None, parts))


def _texts(parent: Any) -> Iterator[str]:
    """Yield the text of each shape. This walks the XML, since the library skips some shapes."""
    for element in _children(parent):
        name = element.tag.rpartition("}")[2]
        if name == "txBody":
            yield "\n".join("".join(_runs(paragraph)) for paragraph in element.iterfind("{*}p"))
        elif name == "tbl":
            rows = [row.findall("{*}tc") for row in element.iterfind("{*}tr")]
            yield table([" ".join(_texts(cell)) for cell in row] for row in rows)
        elif name == "graphicData" and (graphic := _GRAPHICS.get(element.get("uri", "").rpartition("/")[2])):
            yield f"[{graphic} is not shown.]"
        else:
            yield from _texts(element)


def _runs(parent: Any) -> Iterator[str]:
    for element in _children(parent):
        name = element.tag.rpartition("}")[2]
        if name == "br":
            yield "\n"
        elif name in ("oMath", "oMathPara"):
            yield equations.linear(element)
        elif name in ("r", "fld"):
            yield _run(element)
        else:
            yield from _runs(element)


def _run(run: Any) -> str:
    """Return a run's text, with a superscript as 10^6^ and a subscript as H~2~O."""
    text: str = run.findtext("{*}t", "")
    properties = run.find("{*}rPr")
    baseline = 0.0 if properties is None else float(properties.get("baseline", "0").rstrip("%"))
    if not baseline or not text.strip():
        return text
    mark = "^" if baseline > 0 else "~"
    return text.replace(text.strip(), mark + text.strip() + mark)


def _children(parent: Any) -> list[Any]:
    """Return the children. Of alternatives, only the first counts, since the rest stand in for it."""
    children: list[Any] = parent.findall("{*}*")
    return children[:1] if parent.tag.endswith("}AlternateContent") else children
