"""Rows that add up other rows. Drawn beside them, they would count everything twice."""

from collections.abc import Callable, Iterator

import polars as pl
from msgspec.structs import replace

from ferrule.builtin.visualiser.columns import Column, present
from ferrule.builtin.visualiser.plan import TOTAL, is_period, quantities_of
from ferrule.builtin.visualiser.tables import Table, quoted

_ONLY_TOTAL = rf"(?i)^\W*((grand )?{TOTAL}|all|overall)\W*$"
# Each set of blank labels costs a pass over the table.
_MOST_KEYS = 5


def without_totals(
    table: Table, typed: Callable[[Table], list[Column]], keep: bool | None
) -> tuple[list[Column], list[str]]:
    """The table's columns, and notes that name the rows that were left out or are in doubt."""
    columns = typed(table)
    if keep:
        return columns, []
    labels, totals, doubtful = _find(columns)
    notes = []
    if keep is False:
        totals |= doubtful
    elif doubtful.any():
        names = quoted(labels.filter(doubtful))
        notes.append(f"Kept what may be totals: {names}. To leave them out, pass keep_totals=false.")
    if not totals.any():
        return columns, notes
    count = int(totals.sum())
    notes.insert(0, f"Left out {count:,} row{'s' * (count > 1)} of totals: {quoted(labels.filter(totals))}.")
    # Without "Total" a column may be dates. The rows are blanked first, so messages number them rightly.
    columns = typed(replace(table, columns=[each.set(totals, None) for each in table.columns]))
    return [replace(each, values=each.values.filter(~totals)) for each in columns], notes


def _find(columns: list[Column]) -> tuple[pl.Series, pl.Series, pl.Series]:
    """For each row: its label, whether it is a total, and whether it only may be one."""
    quantities = quantities_of(columns)
    figures = [each.values for each in quantities]
    keys = [each.cells for each in columns if each not in quantities and not _numbers_rows(each)]
    height = len(columns[0].values)
    misfits = [each.cells for each in columns if each.kind != "text" and each.problem]
    # Among dates or numbers, "Total" cannot be the name of anything.
    stray = _first_match(rf"(?i)\b{TOTAL}\W*$", misfits, height)
    mention = _first_match(rf"(?i)\b{TOTAL}\b", [stray, *keys], height)
    name = _first_match(_ONLY_TOTAL, keys, height)
    totals = stray.is_not_null() | _named_totals(mention, figures)
    doubtful = name.is_not_null()
    for suspects, shared, is_named in _levels(keys[:_MOST_KEYS]) if figures else ():
        adding_up, is_sure = _group_totals(figures, totals, suspects & ~totals, shared, is_named)
        if is_sure:
            totals |= adding_up
        doubtful |= adding_up
    joined = pl.concat_str(stray, *keys[:_MOST_KEYS], separator=", ", ignore_nulls=True)
    label = pl.select(pl.coalesce(mention, name, joined.replace("", "(blank)"))).to_series()
    return label, totals, doubtful & ~totals


def _numbers_rows(column: Column) -> bool:
    """An index gives a total a number of its own, so it says nothing about groups."""
    is_unique = column.values.drop_nulls().n_unique() == len(column.values)
    return column.kind == "number" and is_unique and not is_period(column)


def _first_match(pattern: str, columns: list[pl.Series], height: int) -> pl.Series:
    matches = (pl.when(each.str.contains(pattern)).then(each) for each in columns)
    return pl.select(pl.coalesce(pl.repeat(None, height, dtype=pl.String), *matches)).to_series()


def _named_totals(name: pl.Series, figures: list[pl.Series]) -> pl.Series:
    """A label alone does not make a total, since "Total Recall" is a film. Its figure must add up too."""
    checks = (_sums_neighbours(each, name.is_not_null()) for each in figures)
    rows = pl.select(name=name, adds_up=pl.any_horizontal(False, *checks))
    # The rows of one label go or stay together, or its bar would be a part of the truth.
    verdict = pl.col("name").is_not_null() & (pl.col("adds_up").mean().over("name") > 0.5)
    return rows.select(verdict.fill_null(False)).to_series()


def _levels(keys: list[pl.Series]) -> Iterator[tuple[pl.Series, list[pl.Series], bool]]:
    """Rows with a blank or "All" in the same columns, as SQL's ROLLUP and pivot tables write totals.

    With each set come the other columns, and whether it has a name. Subtotals come before what sums them.
    """
    if not keys:
        return
    marks = (
        pl.when(present(each).is_null())
        .then(pl.lit("blank"))
        .when(each.str.contains(rf"{_ONLY_TOTAL}|^all \w+$"))
        .then(pl.lit("named"))
        .otherwise(pl.lit("label"))
        for each in keys
    )
    levels = pl.select(pl.concat_str(marks, separator=" ")).to_series()
    for level in sorted(levels.unique(maintain_order=True), key=lambda each: -each.count("label")):
        shared = [key for key, mark in zip(keys, level.split(), strict=True) if mark == "label"]
        if len(shared) < len(keys):
            yield levels == level, shared, "named" in level


def _group_totals(
    figures: list[pl.Series], totals: pl.Series, suspects: pl.Series, shared: list[pl.Series], is_named: bool
) -> tuple[pl.Series, bool]:
    """The suspects that sum the rows that share their labels, and whether that is beyond chance."""
    groups = pl.select(group=pl.struct(*shared, pl.repeat(0, len(totals)).alias("")).rank("dense"))

    def group_sums(values: pl.Series) -> pl.Series:
        return groups.with_columns(value=values).select(pl.sum("value").over("group")).to_series()

    parts = group_sums(~totals & ~suspects)
    checks = []
    for each in figures:
        plain = each.set(totals, None)
        check = _is_near(each, group_sums(plain) - plain, 0.02 if is_named else 0.002)
        if not shared and 1 < suspects.sum() < parts[0]:
            # With no label to share, only their places show what the rows sum, so all of them must fit.
            check |= _sums_neighbours(plain, suspects).filter(suspects).all()
        checks.append(check.fill_null(False) & suspects)
    rows = pl.select(
        some=pl.any_horizontal(checks) & (parts > 0), every=pl.all_horizontal(checks), parts=parts
    )
    found = rows.filter("some")
    # Where most of the suspects are plain data, one that adds up does so by chance.
    if found.height * 2 <= suspects.sum():
        return rows["some"] & False, False
    is_repeated = found.height > 1 and (found["parts"] > 1).any()
    is_long_sum = (found["every"] & (found["parts"] > 2)).any()
    return rows["some"], is_named or is_repeated or is_long_sum


def _sums_neighbours(figures: pl.Series, suspects: pl.Series) -> pl.Expr:
    """Whether a figure is the sum of all the plain rows, of those so far, or of the group above or below."""
    plain = figures.set(suspects, 0).fill_null(0)
    running = plain.cum_sum()
    at_suspects = running.set(~suspects, None)
    above = running - at_suspects.shift(1).forward_fill().fill_null(0)
    below = at_suspects.shift(-1).backward_fill().fill_null(plain.sum()) - running
    sums = (float(plain.sum()), running, above, below)
    return pl.any_horizontal(_is_near(figures, each, 0.002) for each in sums)


def _is_near(figures: pl.Series, sums: pl.Series | float, tolerance: float) -> pl.Expr:
    """Each row may have been rounded."""
    return (pl.lit(figures) - sums).abs() < figures.abs() * tolerance
