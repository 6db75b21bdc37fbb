"""The names and values that a chart gets, without drawing it."""

import pytest
from files.documents import formatted_workbook

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import parse
from ferrule.builtin.visualiser.formats import read_table
from ferrule.builtin.visualiser.plan import choose
from ferrule.builtin.visualiser.summary import summarise
from ferrule.builtin.visualiser.tables import ReadOptions


def values(data, kind="bar", x=None, y=(), series=None, aggregate=None, **options):
    options = ReadOptions(**options)
    columns = parse(read_table("table", data, options), options)
    summary = summarise(choose(columns, kind, x, y, series, aggregate))
    return {record["name"]: record["y"] for record in summary.records()}


def test_a_merged_cell_labels_each_of_its_rows_and_counts_once():
    rows = [
        ["Orders"],
        ["region", "store", "sales", "freight"],
        ["N", 101, 1, 10],
        [None, None, 2, None],
        ["S", 102, 30, 20],
        [None, 103, 4, 5],
        [None, None, 7, 1],
    ]
    data = formatted_workbook(rows, ["B2:E2", "B4:B5", "B6:B8", "C4:C5", "C7:C9", "E4:E5"], corner=(1, 1))
    assert values(data, x="region", y=["sales"]) == {"N": 3, "S": 41}
    assert values(data, x="store", y=["sales"]) == {"101": 3, "102": 30, "103": 11}
    assert values(data, x="region", y=["freight"]) == {"N": 10, "S": 26}
    assert sum(values(data, "histogram", x="freight").values()) == 4


def test_a_workbooks_percentages_are_not_added_up_unasked():
    rows = [["team", "won"], ["A", (0.25, "0%")], ["A", (0.35, "0%")], ["B", (0.01125, "0%")], ["C", "#NUM!"]]
    with pytest.raises(ToolError, match=r"a sum of won \(%\) may mean nothing"):
        values(formatted_workbook(rows))
    assert values(formatted_workbook(rows), aggregate="mean") == {"A": 30, "B": 1.125}


@pytest.mark.parametrize("kind", ["donut", "treemap", "sankey"])
def test_parts_of_a_whole_are_sums_or_counts(kind):
    data = b"from,to,n\na,x,1\na,x,3\nb,x,4\nb,y,0\n"
    assert sum(values(data, kind).values()) == 8
    assert sum(values(data, kind, aggregate="count").values()) == 4
    for aggregate in ("mean", "median", "min", "max"):
        with pytest.raises(ToolError, match="parts of a whole"):
            values(data, kind, aggregate=aggregate)


@pytest.mark.parametrize("kind", ["bar", "line"])
def test_numbers_that_are_labels_are_named_as_written(kind):
    padded = b"month,n\n2024.10,2\n2024.09,1\n"
    assert list(values(padded, kind, "month", ["n"]).items()) == [("2024.09", 1), ("2024.10", 2)]
    unpadded = b"month,n\n2024.1,1\n2024.10,2\n"
    with pytest.raises(ToolError, match=r"equal as numbers\. Put 'month' in labels"):
        values(unpadded, kind, "month", ["n"])
    assert values(unpadded, kind, "month", ["n"], labels=["month"]) == {"2024.1": 1, "2024.10": 2}
    assert values(b"dose,n\n1,1\n1.0,2\n2,4\n", kind, "dose", ["n"], decimal=".") == {"1": 3, "2": 4}
