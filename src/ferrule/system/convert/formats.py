"""Extract the text and tables of each kind of document. This runs in the worker process."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from io import BytesIO
from typing import Any, NamedTuple

from ferrule.system.convert.documents import CHARACTERS_TO_SHOW, LIBRARIES, PageText

MAX_BATCH_CHARACTERS = 5_000_000
MAX_BATCH_SECONDS = 5
CHARACTERS_PER_PAGE = 10_000
ROWS_PER_PAGE = 100


class Page(NamedTuple):
    convert: Callable[[], str]
    """This is a function, so that a page is converted only if it is needed."""
    repeated_header: str = ""
    """If the page continues a table, this goes before it wherever it is shown on its own."""


def convert_pages(data: bytes, kind: str, first: int) -> tuple[list[PageText], int]:
    """Return the texts of some pages from `first` on, and the number of pages in the document.

    Each conversion opens the whole document again. So after the pages for one call, this converts more until
    it has spent as long on pages as on opening. Reading all pages then takes at most about twice as long as
    converting them at once.
    """
    import_module(LIBRARIES[kind])  # An import must not count as opening.
    started = time.process_time()
    pages = _READERS[kind](BytesIO(data))
    opened = time.process_time()
    if pages and first > len(pages):
        raise ValueError(f"its last page is {len(pages):,}")
    deadline = time.monotonic() + MAX_BATCH_SECONDS
    texts = []
    size = 0
    for page in pages[first - 1 :]:
        body = page.convert().strip() or "[It has no text. It may be a picture or a scan.]"
        texts.append(PageText(body, page.repeated_header))
        size += texts[-1].size
        was_worth_opening = time.process_time() - opened > opened - started
        if size > CHARACTERS_TO_SHOW and was_worth_opening:
            break
        if size > MAX_BATCH_CHARACTERS or time.monotonic() > deadline:
            break
    return texts, len(pages)


def _table(rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table, with the first row as its header."""
    header, *body = map(list, rows)
    return _table_rows([header, ["---"] * len(header), *body])


def _table_rows(rows: Iterable[Iterable[object]]) -> str:
    cells = [[" ".join(_cell(value).split()).replace("|", r"\|") for value in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # Spreadsheets show 15 digits, so that 0.1 + 0.2 is 0.3.
    return "" if value is None else str(value)


def _pdf(file: BytesIO) -> list[Page]:
    import pdfplumber
    from pdfminer.pdfdocument import PDFPasswordIncorrect

    try:
        return [Page(partial(_pdf_page, page)) for page in pdfplumber.open(file).pages]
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
            parts.append(f"\n{_table(tables.pop(0).extract())}\n")
        parts.append(line["text"])
    parts += [f"\n{_table(table.extract())}\n" for table in tables]
    page.close()
    return "\n".join(parts)


def _is_inside(item: dict[str, float], box: Sequence[float]) -> bool:
    left, top, right, bottom = box
    centre_x = (item["x0"] + item["x1"]) / 2
    centre_y = (item["top"] + item["bottom"]) / 2
    return left <= centre_x < right and top <= centre_y < bottom


def _docx(file: BytesIO) -> list[Page]:
    """Split a Word document into parts of about equal length, since the file has no fixed pages."""
    import mammoth

    from ferrule.system.convert.html import to_markdown

    html = mammoth.convert_to_html(file, convert_image=lambda image: [], include_embedded_style_map=False)
    parts = [""]
    for line in to_markdown(html.value, None)[0].splitlines(keepends=True):
        if len(parts[-1]) >= CHARACTERS_PER_PAGE:
            parts.append("")
        parts[-1] += line
    return [Page(partial(str, part)) for part in parts if part]


def _xlsx(file: BytesIO) -> list[Page]:
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_filelike(file)
    pages: list[Page] = []
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name)
        rows = sheet.to_python()
        if not rows:
            continue
        top = _empty_top_rows(sheet) + 1
        title = f"Sheet {name!r} has rows {top} to {top + len(rows) - 1}."
        pages.append(Page(partial(_first_sheet_page, title, rows[:ROWS_PER_PAGE])))
        header = _table(rows[:1])
        for start in range(ROWS_PER_PAGE, len(rows), ROWS_PER_PAGE):
            repeated = (
                f"{title} Here row {top} is repeated, and then row {top + start} follows.\n\n{header}\n"
            )
            pages.append(Page(partial(_table_rows, rows[start : start + ROWS_PER_PAGE]), repeated))
    return pages


def _empty_top_rows(sheet: Any) -> int:
    return int(sheet.start[0]) if sheet.start else 0


def _first_sheet_page(title: str, rows: Sequence[Sequence[object]]) -> str:
    return f"{title}\n\n{_table(rows)}"


def sheet_rows(data: bytes, sheet: str | None) -> tuple[str, list[str], list[list[object]]]:
    """Return a sheet's name, the names of all sheets, and its rows. The default is the largest sheet."""
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_filelike(BytesIO(data))
    names = workbook.sheet_names
    if sheet is not None and sheet not in names:
        raise ValueError(f"it has no sheet {sheet!r}, but {', '.join(map(repr, names))}")
    sheets = map(workbook.get_sheet_by_name, [sheet] if sheet else names)
    chosen = max(sheets, key=lambda candidate: candidate.height * candidate.width)
    # Empty rows at the top stay, so that rows have the numbers that the spreadsheet shows.
    rows: list[list[object]] = [[] for _ in range(_empty_top_rows(chosen))]
    for row in chosen.to_python():
        rows.append([cell if isinstance(cell, float) else str(cell) for cell in row])
    return chosen.name, names, rows


def _pptx(file: BytesIO) -> list[Page]:
    from pptx import Presentation

    return [Page(partial(_slide, slide)) for slide in Presentation(file).slides]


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
            yield _table([cell.text for cell in row.cells] for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            yield "[A chart is not shown.]"


_READERS = {"pdf": _pdf, "docx": _docx, "xlsx": _xlsx, "pptx": _pptx}
