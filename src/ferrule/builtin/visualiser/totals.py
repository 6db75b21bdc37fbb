"""Find rows that may be totals of other rows.

Drawing them would count everything twice, so the caller must decide whether to keep them.
"""

import polars as pl

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import Column, present
from ferrule.builtin.visualiser.plan import TOTAL, is_period, quantities_of
from ferrule.builtin.visualiser.tables import Table, quoted

_NAMED = rf"(?i)^\W*(all|overall|sum)\W*$|\b{TOTAL}\W*$|\bsub-?total\b"
# "Total Care" and "All Blacks" are names, so a match counts only if the figures also look like totals.
_HINTED = rf"(?i)^\W*(all|{TOTAL})\b"
_LABEL_COLUMNS = 4
_ROUNDING = 0.02


def without_totals(table: Table, columns: list[Column], keep: bool | None) -> Table | None:
    """Return the table without its totals if it has any and `keep` is false, or else None.

    Raise `ToolError` if it has totals and `keep` is None.
    """
    if keep:
        return None
    cells = [
        column.cells for column in columns if column.kind == "text" or column.problem or is_period(column)
    ]
    cells = cells[:_LABEL_COLUMNS]
    if not cells:
        return None
    totals = _any([column.str.contains(_NAMED) for column in cells])
    hinted = _any([column.str.contains(_HINTED) for column in cells]) & ~totals
    # SQL's ROLLUP leaves labels blank. A column that is mostly blank holds remarks, not labels.
    blanks = [present(column).is_null() for column in cells]
    blank = _any([totals & False, *(rows for rows in blanks if rows.sum() * 2 <= len(rows))]) & ~totals
    figures = next((column.values for column in quantities_of(columns)), pl.zeros(len(totals), eager=True))
    for suspects in (hinted | blank, hinted):
        levels = _levels(figures, suspects & ~totals, ~suspects & ~totals)
        if levels and abs(levels - round(levels)) < _ROUNDING:
            totals |= suspects
    # A real row may have a blank label too, so blank totals need not come to a whole number of levels.
    if _levels(figures, blank & ~totals, ~blank & ~totals):
        totals |= blank
    if not totals.any():
        return None
    labels = pl.select(pl.concat_str(cells, separator=", ", ignore_nulls=True).replace("", "(blank)"))
    names, numbers = quoted(labels.to_series().filter(totals)), table.row_numbers.filter(totals).to_list()
    if keep is None:
        raise ToolError(
            f"Some rows may be totals of others: {names}, at {numbers[:20]}. Pass keep_totals=false to leave "
            "them out, or keep_totals=true to draw them. With drop_rows you can leave out just some."
        )
    note = f"Left out {len(numbers):,} {'row' if len(numbers) == 1 else 'rows'} of totals: {names}."
    kept = [column.filter(~totals) for column in table.columns]
    return Table(kept, table.row_numbers.filter(~totals), [*table.notes, note])


def _any(masks: list[pl.Series]) -> pl.Series:
    return pl.select(pl.any_horizontal(masks).fill_null(False)).to_series()


def _levels(figures: pl.Series, suspects: pl.Series, others: pl.Series) -> float:
    """Return how many times the suspects repeat the sum of the others, or 0 if they cannot be its totals."""
    whole = float(figures.filter(others).sum())
    levels = float(figures.filter(suspects).sum()) / whole if whole and others.sum() > 1 else 0
    return levels if 1 - _ROUNDING < levels < int(suspects.sum()) + _ROUNDING else 0
