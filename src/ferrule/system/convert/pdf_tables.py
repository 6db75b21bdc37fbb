"""Find the tables that are drawn with lines on a page of a PDF."""

from typing import Any

from pdfplumber.page import Page
from pdfplumber.table import (
    Table,
    TableFinder,
    cells_to_tables,
    edges_to_intersections,
    intersections_to_cells,
)
from pdfplumber.utils.geometry import objects_to_bbox

Edge = dict[str, Any]
TOLERANCE = 3
MIN_CELL_POINTS = 10
"""Lines that overhang by less than this leave no room for text."""


def find(page: Page) -> list[Table]:
    """Return the page's tables, from the top down."""
    finder = TableFinder(page)
    tables = finder.tables
    # The library knows only cells with four sides, so it would miss the outer cells of an open table.
    sides = [side for grid in _grids(finder) for side in _missing_sides(grid)]
    if sides:
        crossings = edges_to_intersections(finder.edges + sides, TOLERANCE, TOLERANCE)
        tables = [Table(page, cells) for cells in cells_to_tables(intersections_to_cells(crossings))]
    # A frame round a paragraph is found as a table too.
    return [table for table in tables if len(table.rows) > 1 and len(table.columns) > 1]


def _grids(finder: TableFinder) -> list[list[Edge]]:
    """Return each group of lines that are connected by crossing one another."""
    grid_of = {id(edge): [edge] for edge in finder.edges}
    for crossing in finder.intersections.values():
        for vertical, horizontal in zip(crossing["v"], crossing["h"], strict=True):
            small, large = sorted([grid_of[id(vertical)], grid_of[id(horizontal)]], key=len)
            if small is not large:
                large += small
                grid_of.update((id(edge), large) for edge in small)
    return list({id(grid): grid for grid in grid_of.values() if len(grid) > 2}.values())


def _missing_sides(grid: list[Edge]) -> list[Edge]:
    """Return each side of a grid that is not drawn, though two or more of its lines end there."""
    box = dict(zip(("x0", "top", "x1", "bottom"), objects_to_bbox(grid), strict=True))
    sides = []
    for orientation, keys in (("v", ("x0", "x1")), ("h", ("top", "bottom"))):
        for key in keys:
            there = [edge["orientation"] for edge in grid if abs(edge[key] - box[key]) < MIN_CELL_POINTS]
            if len(there) > 1 and orientation not in there:
                sides.append(box | dict.fromkeys(keys, box[key]) | {"orientation": orientation})
    return sides
