"""A row that may be a total is neither drawn nor left out until the caller says."""

import pytest

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import parse
from ferrule.builtin.visualiser.formats import read_table
from ferrule.builtin.visualiser.tables import ReadOptions
from ferrule.builtin.visualiser.totals import without_totals

CITIES = "region,city,n / N,a,10 / N,b,20 / S,a,5 / S,b,6"


def read(lines, keep=None):
    table = read_table("t.csv", lines.replace(" / ", "\n").encode(), ReadOptions(header_rows=[1]))
    table = without_totals(table, parse(table, ReadOptions()), keep)
    return next(column.values.to_list() for column in parse(table, ReadOptions()) if column.name == "n")


@pytest.mark.parametrize(
    "lines",
    [
        "region,city,n / N,a,10 / N,b,20 / N,,30 / S,c,5 / S,d,6 / S,,11",
        "region,city,n / ,,41 / N,,30 / N,a,10 / N,b,20 / S,,11 / S,c,5 / S,d,6",
        "region,city,n / N,a,10 / N,b,20 / ,,30 / S,c,5 / S,d,6 / ,,11",
        f"{CITIES} / S,NULL,11 / N,NULL,30",
        f"{CITIES} / N,,30 / S,,11 / ,a,15 / ,b,26 / ,,41",
        f"{CITIES} / N,All,30 / S,All,11 / All,a,15 / All,b,26 / All,All,41",
        f"{CITIES} / N,,30 / S,,11 / Total,,41",
        ",region,city,n / 0,N,a,10 / 1,N,b,20 / 2,N,,30 / 3,S,c,5 / 4,S,d,6 / 5,S,,11",
        "a,b,n,mean,note / N,a,10,1,x / N,b,20,2, / N,,30,1.5, / S,c,5,4, / S,d,6,2, / S,,11,3,",
        "year,month,n / 2023,1,10 / 2023,2,20 / 2023,,30 / 2024,1,5 / 2024,2,6 / 2024,,11",
        "city,n / a,10 / b,20 / Total north,30 / c,5 / d,6 / Total south,11 / ,41",
        "city,n / All,41 / a,10 / b,20 / c,5 / d,6",
        "city,n / a,10 / b,20 / c,5 / d,6 / All cities,41",
        "film,n / Alien,10 / Total Recall,20 / Heat,5 / Up,6 / Total,41",
        "year,n / 2020,10 / 2021,20 / 2022,5 / 2023,6 / Total:,99",
        "size,n / 1,10 / 2,20 / 3,5 / 4,6 / Total,41",
    ],
)
def test_totals_are_asked_about_and_left_out_on_request(lines):
    with pytest.raises(ToolError, match=r"may be totals.*keep_totals=false"):
        read(lines)
    assert read(lines, keep=False) == [10, 20, 5, 6]
    assert len(read(lines, keep=True)) == lines.count(" / ")


@pytest.mark.parametrize(
    "lines",
    [
        "dish,n / Noodles,12 / Rice,8 / Dim Sum,20 / Soup,3",
        "product,n / A,10 / B,20 / Total Care,7",
        "team,n / Wallabies,12 / All Blacks,12 / Pumas,20",
        "who,n / a,10 / ,10 / b,5 / c,6",
        "name,note,n / a,,5 / a,,5 / b,x,1",
    ],
)
def test_plain_rows_stay(lines):
    assert len(read(lines)) == len(read(lines, keep=False)) == lines.count(" / ")


def test_a_blank_label_among_blank_totals_is_left_to_the_caller():
    with pytest.raises(ToolError, match=r"at \[4, 6, 7\].*drop_rows"):
        read("region,city,n / N,a,10 / N,b,20 / N,,30 / S,c,5 / S,,6 / S,,11")
