"""Define the visualiser's tool. Its libraries are imported at the first call."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ferrule import Context, Image, Result, ToolError
from ferrule.builtin.visualiser import page, renderer, saving
from ferrule.workspace import paths, provenance

Kind = Literal[
    "bar", "line", "area", "scatter", "histogram", "heatmap", "donut", "treemap", "radar", "sankey"
]
Aggregate = Literal["sum", "mean", "median", "min", "max", "count"]


def visualise(
    ctx: Context,
    path: str | None = None,
    rows: list[dict[str, Any]] | None = None,
    kind: Kind | None = None,
    x: str | None = None,
    y: str | list[str] | None = None,
    series: str | None = None,
    aggregate: Aggregate | None = None,
    title: Annotated[str, Meta(max_length=200)] | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    labels: list[str] | None = None,
    keep_totals: bool | None = None,
    save_to: str | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
    separator: Annotated[str, Meta(pattern=r"^[\t!#-~]$")] | None = None,
    sheet: str | None = None,
    header_rows: Annotated[list[int], Meta(max_length=10)] | None = None,
    drop_rows: list[int] | None = None,
) -> Result:
    """Draw a chart of a table, given as `path` or as `rows`. What you leave out is chosen to fit the data.

    Args:
        path: A CSV, TSV, JSON or XLSX file in the workspace. Large files are aggregated.
        rows: The data itself, one object a row.
        kind: The kind of chart.
        x: The column along the axis, or of the labels. For a sankey, the sources.
        y: The column of numbers, or several to compare. Left out, it is chosen, or rows are counted.
        series: A column that splits the data by colour. For a heatmap, its rows; for a sankey, the targets.
        aggregate: How to combine the rows that share a label.
        title: The heading. Left out, it says what is drawn.
        decimal: The decimal separator, where the table leaves it in doubt.
        day_first: Whether 01/02/2024 is in February, where the table leaves it in doubt.
        labels: Columns to read as text, though they look like numbers or dates.
        keep_totals: Whether to draw rows that look like totals, where the table has some.
        save_to: Also save the chart in the workspace, as .png, .svg or an interactive .html.
        overwrite: Replace the file at `save_to`, if there is one.
        encoding: Such as cp1251, if the detected one is wrong.
        separator: The character between a CSV file's cells, if the detected one is wrong.
        sheet: Which sheet of a workbook to read.
        header_rows: The rows that name the columns, counting from 1, where the table leaves it in doubt.
        drop_rows: Rows to leave out.
    """
    renderer.start()
    from ferrule.builtin.visualiser import columns, drawing, formats, plan, tables, totals

    if (path is None) == (rows is None):
        raise ToolError("Give either path or rows.")
    target = saving.target(save_to, overwrite, ctx) if save_to else None
    source = paths.locate(path, ctx) if path is not None else None
    make_result = source.result if source else Result
    options = tables.ReadOptions(
        encoding=encoding,
        separator=separator,
        sheet=sheet,
        header_rows=header_rows,
        drop_rows=drop_rows or (),
        decimal=decimal,
        day_first=day_first,
        labels=labels or (),
    )
    try:
        if source:
            table = formats.read_table(source.name, paths.read(source), options, lambda: ctx.cancelled)
        else:
            table = formats.from_json(rows, options)
        dropped = table.row_numbers.is_in(options.drop_rows)
        if dropped.any():
            table = table.without(dropped, f"Left out {dropped.sum():,} of the rows, as asked.")
        parsed = columns.parse(table, options)
        table = totals.without_totals(table, parsed, keep_totals)
        if len(table.row_numbers) < len(
            parsed[0].values
        ):  # Without its totals, a column may read differently.
            parsed = columns.parse(table, options)
        chart = drawing.draw(plan.choose(parsed, kind, x, _names(y), series, aggregate), title)
    except ToolError as error:
        # The error may quote the file, so it carries the file's taint.
        return make_result(str(error), is_error=True)
    lines = [chart.caption, *table.notes]
    if target and not ctx.cancelled:
        data = chart.file(saving.suffix(target))
        is_untrusted = bool(source and source.untrusted)
        if is_untrusted:
            # The taint is stored first, so that the file is never without it. `is_edit` preserves it.
            provenance.taint_changed_file(target.path, data)
        paths.write(target, data, ctx, is_edit=is_untrusted)
        lines.append(f"Saved as {target.name}.")
    result = make_result(" ".join(lines), Image(chart.png, "image/png"))
    return result.replace(meta={page.SPEC_KEY: chart.spec})


def _names(y: str | list[str] | None) -> list[str]:
    if not isinstance(y, str):
        return y or []
    try:
        # The runtime cannot repair a list sent as JSON text here, since a string is valid too.
        return msgspec.json.decode(y, type=list[str])
    except msgspec.DecodeError:
        return [y]
