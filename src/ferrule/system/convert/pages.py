"""Define what the reader of each kind of document returns, and write the Markdown that they share."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Page(NamedTuple):
    convert: Callable[[], str]
    """This is a function, so that a page is converted only if it is needed."""
    repeated_header: str = ""
    """If the page continues a table, this goes before it wherever it is shown on its own."""


def table(rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table, with the first row as its header."""
    header, *body = map(list, rows)
    return table_rows([header, ["---"] * len(header), *body])


def table_rows(rows: Iterable[Iterable[object]]) -> str:
    cells = [[" ".join(_cell(value).split()).replace("|", r"\|") for value in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # Spreadsheets show 15 digits, so that 0.1 + 0.2 is 0.3.
    return "" if value is None else str(value)
