"""Rows that add up other rows. Drawn beside them, they would count everything twice."""

import polars as pl
from msgspec.structs import replace

from ferrule.builtin.visualiser.columns import Column
from ferrule.builtin.visualiser.tables import TOTAL


def without_totals(columns: list[Column]) -> tuple[list[Column], list[str]]:
    """A label alone does not make a total, since "Total Recall" is a film. Its figure must add up too."""
    labels = [each.values for each in columns if each.kind == "text"]
    figures = [each.values for each in columns if each.kind == "number"]
    if not labels or not figures:
        return columns, []
    named = pl.coalesce(pl.when(each.str.contains(rf"(?i)\b{TOTAL}\b")).then(each) for each in labels)
    # The last row may be a total with no label, if it is the only row without one.
    is_bare = pl.all_horizontal(each.values.is_null() for each in columns if each.kind != "number")
    is_closing = is_bare & is_bare.last() & (is_bare.sum() == 1) & (len(labels[0]) > 3)
    label = pl.select(pl.when(is_closing).then(pl.lit("")).otherwise(named)).to_series()
    if not label.count():
        return columns, []
    checks = [_adds_up(each, label.is_not_null()) for each in figures]
    adds_up = pl.when(label == "").then(pl.all_horizontal(checks)).otherwise(pl.any_horizontal(checks))
    # The rows of one label go or stay together, or its bar would be a part of the truth.
    rows = pl.select(label=label, adds_up=adds_up)
    verdict = pl.col("label").is_not_null() & (pl.col("adds_up").mean().over("label") > 0.5)
    totals = rows.select(verdict.fill_null(False)).to_series()
    if not (count := int(totals.sum())):
        return columns, []
    kept = [replace(each, values=each.values.filter(~totals)) for each in columns]
    note = f"Left out {count:,} row{'s' * (count > 1)} of totals."
    return [each for each in kept if each.values.count()], [note]


def _adds_up(figures: pl.Series, suspects: pl.Series) -> pl.Expr:
    """Whether a figure is the sum of all the plain rows, of those so far, or of the group above or below."""
    plain = figures.set(suspects, 0).fill_null(0)
    running = plain.cum_sum()
    at_suspects = running.set(~suspects, None)
    above = running - at_suspects.shift(1).forward_fill().fill_null(0)
    below = at_suspects.shift(-1).backward_fill().fill_null(plain.sum()) - running
    # Each row may have been rounded.
    near = ((figures - each).abs() < figures.abs() * 0.002 for each in (plain.sum(), running, above, below))
    return pl.any_horizontal(near)
