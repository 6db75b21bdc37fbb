"""Find rows that may be totals of other rows. Drawing them would count everything twice."""

import polars as pl

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import Column, without_placeholders
from ferrule.builtin.visualiser.plan import TOTAL, is_period, quantities_of
from ferrule.builtin.visualiser.tables import Table, quoted

_TOTAL_LABEL = rf"(?i)^\W*(all|overall|sum)\W*$|\b{TOTAL}\W*$|\bsub-?total\b"
# "Total Care" and "All Blacks" are names, so such a row counts only if its figure could be a total too.
_TOTAL_PREFIX = rf"(?i)^\W*(all|{TOTAL})\b"
MAX_LABEL_COLUMNS = 4
_ROUNDING = 0.02


def without_totals(table: Table, columns: list[Column], keep: bool | None) -> Table:
    """Return the table without its totals, unless `keep` is true. If it is None, refuse a table with any."""
    labels = [
        column.cells for column in columns if column.kind == "text" or column.problem or is_period(column)
    ]
    labels = labels[:MAX_LABEL_COLUMNS]
    if keep or not labels:
        return table
    totals = _find_totals(labels, quantities_of(columns))
    if not totals.any():
        return table
    joined = pl.select(pl.concat_str(labels, separator=", ", ignore_nulls=True).replace("", "(blank)"))
    names = quoted(joined.to_series().filter(totals))
    numbers = table.row_numbers.filter(totals).to_list()
    if keep is None:
        raise ToolError(
            f"Some rows may be totals of others: {names}, at {numbers[:20]}. Pass keep_totals=false to leave "
            "them out, or keep_totals=true to draw them. With drop_rows you can leave out just some."
        )
    noun = "row" if len(numbers) == 1 else "rows"
    return table.without(totals, f"Left out {len(numbers):,} {noun} of totals: {names}.")


def _find_totals(labels: list[pl.Series], quantities: list[Column]) -> pl.Series:
    totals = prefixed = blank = pl.repeat(False, len(labels[0]), eager=True)
    for cells in labels:
        totals |= cells.str.contains(_TOTAL_LABEL).fill_null(False)
        prefixed |= cells.str.contains(_TOTAL_PREFIX).fill_null(False)
        # SQL's ROLLUP leaves labels blank, but a column that is mostly blank holds remarks.
        missing = without_placeholders(cells).is_null()
        if missing.sum() * 2 <= len(missing):
            blank |= missing
    plain = ~(totals | prefixed | blank)
    if not quantities or plain.sum() < 2:
        return totals
    figures = quantities[0].amounts
    for suspects in (prefixed & ~totals, blank & ~totals):
        # Totals add up to at least the plain rows, and no total exceeds all the other rows together.
        least = abs(float(figures.filter(plain).sum())) * (1 - _ROUNDING)
        most = abs(float(figures.filter(~suspects & ~totals).sum())) * (int(suspects.sum()) + _ROUNDING)
        if least < abs(float(figures.filter(suspects).sum())) < most:
            totals |= suspects
    return totals
