"""Read an Excel workbook, as pages or as the rows of one sheet. This runs in the worker process."""

import re
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook, CellError

from ferrule.system.convert.pages import Page, table, table_rows
from ferrule.system.convert.xlsx_percentages import Percentages

ROWS_PER_PAGE = 100


def read(data: bytes) -> list[Page]:
    workbook = CalamineWorkbook.from_filelike(BytesIO(data))
    percentages = Percentages(data)
    pages: list[Page] = []
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if sheet.start is None:
            continue
        rows = sheet.to_python(preserve_errors=True)
        percentages.apply(name, rows, sheet.start)
        top = sheet.start[0] + 1
        title = f"Sheet {name!r} has rows {top} to {top + len(rows) - 1}."
        pages.append(Page(partial(_first_page, title, rows[:ROWS_PER_PAGE])))
        header = table(_with_error_codes(rows[:1]))
        for start in range(ROWS_PER_PAGE, len(rows), ROWS_PER_PAGE):
            repeated = (
                f"{title} Here row {top} is repeated, and then row {top + start} follows.\n\n{header}\n"
            )
            pages.append(Page(partial(_later_page, rows[start : start + ROWS_PER_PAGE]), repeated))
    return pages


def _first_page(title: str, rows: Sequence[Sequence[object]]) -> str:
    return f"{title}\n\n{table(_with_error_codes(rows))}"


def _later_page(rows: Sequence[Sequence[object]]) -> str:
    return table_rows(_with_error_codes(rows))


def _with_error_codes(rows: Sequence[Sequence[object]]) -> list[list[object]]:
    return [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in rows]


def sheet_rows(data: bytes, sheet: str | None) -> tuple[str, list[str], list[list[Any]], list[Any]]:
    """Return a sheet's name, the names of all sheets, its rows and its merged rows.

    The default is the largest sheet. A cell with an error is empty.
    """
    workbook = CalamineWorkbook.from_filelike(BytesIO(data))
    names = workbook.sheet_names
    if sheet is not None and sheet not in names:
        raise ValueError(f"it has no sheet {sheet!r}, but {', '.join(map(repr, names))}")
    load = partial(workbook.get_sheet_by_name, load_merged_cells=True)
    chosen = max(map(load, [sheet] if sheet else names), key=lambda loaded: loaded.height * loaded.width)
    top, left = chosen.start or (0, 0)
    # Empty rows at the top stay, so that rows have the numbers that the spreadsheet shows.
    rows: list[list[Any]] = [[] for _ in range(top)]
    for row in chosen.to_python():
        rows.append([cell if isinstance(cell, float) else str(cell) for cell in row])
    Percentages(data).apply(chosen.name, rows, (0, left), _unambiguous_percentage)
    return chosen.name, names, rows, _merged_rows(chosen)


def _unambiguous_percentage(text: str) -> str:
    """Give a fourth decimal to a percentage that has three, since 1.125 as text has two readings."""
    return re.sub(r"(\.\d{3})%", r"\g<1>0%", text)


def _merged_rows(sheet: CalamineSheet) -> list[list[tuple[int, int]]]:
    """Return, for each column, each row that a merged cell extends into and the row that has its value."""
    if sheet.start is None or sheet.end is None:
        return []
    columns: list[dict[int, int]] = [{} for _ in range(sheet.width)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        position = left - sheet.start[1]
        if 0 <= position < sheet.width:
            for row in range(top + 1, min(bottom, sheet.end[0]) + 1):
                columns[position][row + 1] = top + 1
    return [list(column.items()) for column in columns]
