"""Read a PDF as pages of text and tables. This runs in the worker process."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import Any

import pdfplumber
from pdfminer.pdfdocument import PDFPasswordIncorrect
from pdfplumber.page import Page as PdfPage

from ferrule.system.convert import pages, pdf_forms, pdf_tables, pdf_text
from ferrule.system.convert.pages import Page
from ferrule.system.convert.pdf_text import Char


def read(data: bytes) -> list[Page]:
    try:
        return [Page(partial(_page, page)) for page in pdfplumber.open(BytesIO(data)).pages]
    except Exception as error:
        if isinstance(error.__context__, PDFPasswordIncorrect):
            raise ValueError("it needs a password") from None
        raise


def _page(page: PdfPage) -> str:
    page = _upright(page)
    chars = pdf_forms.with_fields(page)
    tables = [(table.bbox[1], _table(table, chars)) for table in pdf_tables.find(page)]
    parts = []
    for top, line in pdf_text.lines([char for char in chars if "in_table" not in char]):
        while tables and tables[0][0] < top:
            parts.append(tables.pop(0)[1])
        parts.append(line)
    parts += [text for _, text in tables]
    page.close()
    return "\n".join(parts)


def _upright(page: PdfPage) -> PdfPage:
    """Return the page, turned so that most of its text runs from left to right."""
    angles = Counter(map(pdf_text.angle, page.chars))
    angle = max(angles, key=angles.__getitem__, default=0)
    if angle not in (90, 180, 270):
        return page
    page.close()
    source = page.page_obj
    source.rotate = source.attrs["Rotate"] = (page.rotation + angle) % 360
    return PdfPage(page.pdf, source, page.page_number)


def _table(table: Any, chars: list[Char]) -> str:
    """Return a table as Markdown, and mark the characters that are in its cells."""
    rows = []
    chars = _inside(table.bbox, chars)
    for row in table.rows:
        in_row = _inside(row.bbox, chars)
        cells = [_inside(box, in_row) if box else [] for box in row.cells]
        for cell in cells:
            for char in cell:
                char["in_table"] = True
        rows.append(list(map(pdf_text.cell, cells)))
    return f"\n{pages.table(rows)}\n"


def _inside(box: Sequence[float], chars: list[Char]) -> list[Char]:
    left, top, right, bottom = box
    return [
        char
        for char in chars
        if top <= (char["top"] + char["bottom"]) / 2 < bottom
        and left <= (char["x0"] + char["x1"]) / 2 < right
    ]
