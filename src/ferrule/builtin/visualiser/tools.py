"""The visualiser's tools. Their libraries are imported at the first call."""

import base64
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ferrule import Context, Image, Result, ToolError, run_command
from ferrule.builtin.files import paths, provenance
from ferrule.builtin.visualiser import page, saving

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
    save_to: str | None = None,
    overwrite: bool = False,
) -> Result:
    """Draw a chart of a table, given as `path` or as `rows`. What you leave out is chosen to fit the data.

    Args:
        path: A CSV, TSV or JSON file in the workspace. Large files are aggregated.
        rows: The data itself, one object a row.
        kind: The kind of chart.
        x: The column along the axis, or of the labels. For a sankey, the sources.
        y: The column of numbers, or several to compare. Left out, it is chosen, or rows are counted.
        series: A column that splits the data by colour. For a heatmap, its rows; for a sankey, the targets.
        aggregate: How to combine the rows that share a label.
        title: The heading. Left out, it says what is drawn.
        decimal: The mark that starts a fraction, where the table leaves it in doubt.
        day_first: Whether 01/02/2024 is in February, where the table leaves it in doubt.
        save_to: Also save the chart in the workspace, as .png, .svg or an interactive .html.
        overwrite: Replace the file at `save_to`, if there is one.
    """
    from ferrule.builtin.visualiser import columns, drawing, plan, tables

    if (path is None) == (rows is None):
        raise ToolError("Give either path or rows.")
    target = saving.target(save_to, overwrite, ctx, ".png", ".svg", ".html") if save_to else None
    source = paths.locate(path, ctx) if path is not None else None
    answer = source.result if source else Result
    try:
        table = tables.read_table(source.name, paths.read(source)) if source else tables.from_json(rows)
        chosen = plan.choose(columns.typed(table, decimal, day_first), kind, x, _names(y), series, aggregate)
        chart = drawing.draw(chosen, title)
    except ToolError as error:
        return answer(str(error), is_error=True)  # It may quote the file, so it carries the file's marks.
    png, lines = chart.png, [chart.line, *table.notes]
    if target and not ctx.cancelled:
        text = {".svg": lambda: chart.svg, ".html": lambda: page.html(chart.spec)}.get(saving.suffix(target))
        paths.write(target, text().encode() if text else png, ctx)
        if source and source.untrusted:
            provenance.mark([target.path])
        lines.append(f"Saved as {target.name}.")
    return answer(" ".join(lines), Image(png, "image/png")).replace(meta={page.SPEC_KEY: chart.spec})


def _names(y: str | list[str] | None) -> list[str]:
    if not isinstance(y, str):
        return y or []
    try:
        # The runtime cannot mend a list sent as JSON text here, since a string is valid too.
        return msgspec.json.decode(y, type=list[str])
    except msgspec.DecodeError:
        return [y]


async def draw_diagram(
    ctx: Context,
    mermaid: Annotated[str, Meta(min_length=1, max_length=20_000)],
    save_to: str | None = None,
    overwrite: bool = False,
) -> Result:
    """Draw a Mermaid diagram: a flowchart, or a sequence, class, state, ER or Gantt diagram, among others.

    Args:
        mermaid: The diagram's text, such as "flowchart LR; Draft --> Review".
        save_to: Also save it in the workspace, as .png.
        overwrite: Replace the file at `save_to`, if there is one.
    """
    target = saving.target(save_to, overwrite, ctx, ".png") if save_to else None
    # -P keeps the worker's folder off the import path.
    worker = [sys.executable, "-P", str(Path(__file__).with_name("mermaid_worker.py"))]
    done = await run_command(worker, stdin=mermaid, env={"PYTHONUTF8": "1"})
    if done.exit_code:
        raise ToolError(done.stderr.strip()[-1000:] or "The diagram could not be drawn.")
    png, line = base64.b64decode(done.stdout), "Drew the diagram."
    if target:
        paths.write(target, png, ctx)
        line += f" Saved as {target.name}."
    return Result(line, Image(png, "image/png"))
