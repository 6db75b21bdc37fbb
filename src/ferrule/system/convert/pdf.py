"""Read a PDF as pages. This runs in the worker process."""

from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import Any

import pdfplumber
from pdfminer.pdfdocument import PDFPasswordIncorrect

from ferrule.system.convert import pages
from ferrule.system.convert.pages import Page


def read(data: bytes) -> list[Page]:
    try:
        return [Page(partial(_pdf_page, page)) for page in pdfplumber.open(BytesIO(data)).pages]
    except Exception as error:
        if isinstance(error.__context__, PDFPasswordIncorrect):
            raise ValueError("it needs a password") from None
        raise


def _pdf_page(page: Any) -> str:
    # A frame round a paragraph is found as a table too.
    tables = [table for table in page.find_tables() if len(table.rows) > 1 and len(table.columns) > 1]
    prose = page.filter(lambda item: not any(_is_inside(item, table.bbox) for table in tables))
    # The order in which the file draws its text keeps the columns of a page apart.
    lines = prose.extract_text_lines(use_text_flow=True, x_tolerance_ratio=0.15, return_chars=False)
    parts = []
    for line in lines:
        while tables and tables[0].bbox[1] < line["top"]:
            parts.append(f"\n{pages.table(tables.pop(0).extract())}\n")
        parts.append(line["text"])
    parts += [f"\n{pages.table(table.extract())}\n" for table in tables]
    page.close()
    return "\n".join(parts)


def _is_inside(item: dict[str, float], box: Sequence[float]) -> bool:
    left, top, right, bottom = box
    centre_x = (item["x0"] + item["x1"]) / 2
    centre_y = (item["top"] + item["bottom"]) / 2
    return left <= centre_x < right and top <= centre_y < bottom
