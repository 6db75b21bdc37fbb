"""Totals are counted once, other rows are kept, and a note names every row that goes or is in doubt."""

from functools import partial

import pytest

from ferrule.builtin.visualiser.columns import typed
from ferrule.builtin.visualiser.tables import read_table
from ferrule.builtin.visualiser.totals import without_totals

CITIES = "region,city,n / N,a,10 / N,b,20 / S,a,5 / S,b,6"


def read(lines, keep=None):
    table = read_table("t.csv", lines.replace(" / ", "\n").encode())
    columns, notes = without_totals(table, partial(typed, decimal=None, day_first=None), keep)
    assert not any(each.problem for each in columns)
    return next(each.values.to_list() for each in columns if each.name == "n"), " ".join(notes)


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        ("region,city,n / N,a,10 / N,b,20 / N,,30 / S,c,5 / S,d,6 / S,,11", "'N', 'S'"),
        ("region,city,n / ,,41 / N,,30 / N,a,10 / N,b,20 / S,,11 / S,c,5 / S,d,6", "'(blank)', 'N', 'S'"),
        ("region,city,n / N,a,10 / N,b,20 / ,,30 / S,c,5 / S,d,6 / ,,11", "'(blank)'"),
        (f"{CITIES} / S,NULL,11 / N,NULL,30", "'S, NULL', 'N, NULL'"),
        (f"{CITIES} / N,,30 / S,,11 / ,a,15 / ,b,26 / ,,41", "'N', 'S', 'a', 'b', '(blank)'"),
        (f"{CITIES} / N,All,30 / S,All,11 / All,a,15 / All,b,26 / All,All,41", "'All'"),
        (f"{CITIES} / N,,30 / S,,11 / Total,,41", "'N', 'S', 'Total'"),
        ("region,city,n / N,a,10 / N,b,20 / N,,30 / S,c,5 / S,,6 / S,,11", "'N', 'S'"),
        (",region,city,n / 0,N,a,10 / 1,N,b,20 / 2,N,,30 / 3,S,c,5 / 4,S,d,6 / 5,S,,11", "'N', 'S'"),
        (
            "a,b,n,mean,note / N,a,10,1,x / N,b,20,2, / N,,30,1.5, / S,c,5,4, / S,d,6,2, / S,,11,3,",
            "'N', 'S'",
        ),
        (
            "year,month,n / 2023,1,10 / 2023,2,20 / 2023,,30 / 2024,1,5 / 2024,2,6 / 2024,,11",
            "'2023', '2024'",
        ),
        ("city,n / All,41 / a,10 / b,20 / c,5 / d,6", "'All'"),
        ("city,n / a,10 / b,20 / c,5 / d,6 / All cities,41", "'All cities'"),
        ("film,n / Alien,10 / Total Recall,20 / Heat,5 / Up,6 / Total,41", "'Total'"),
        ("year,n / 2020,10 / 2021,20 / 2022,5 / 2023,6 / Total:,99", "'Total:'"),
        ("size,n / 1,10 / 2,20 / 3,5 / 4,6 / Total,41", "'Total'"),
    ],
)
def test_totals_are_left_out_by_name(lines, labels):
    figures, note = read(lines)
    assert figures == [10, 20, 5, 6]
    assert note.endswith(f"of totals: {labels}.")


def test_a_total_of_rounded_figures():
    assert read("answer,n / yes,33 / no,33 / maybe,33 / Total,100")[0] == [33, 33, 33]


@pytest.mark.parametrize(
    "lines",
    [
        "dish,n / Noodles,12 / Rice,8 / Dim Sum,20 / Soup,3",
        "team,n / All Blacks,12 / Wallabies,8 / Pumas,20",
        "region,city,n / N,a,10 / N,b,20 / N,,30 / S,c,5 / S,,7 / E,d,1 / E,,2",
        "team,n / Wallabies,12 / All Blacks,12 / Pumas,20",
        "who,n / a,10 / ,10 / b,5 / c,6",
        "who,n / a,1 / ,1 / b,1 / ,1",
        "name,note,n / a,x,1 / b,y,2 / c,,3",
        "name,note,n / a,,5 / a,,5 / b,x,1",
    ],
)
def test_plain_rows_stay(lines):
    figures, note = read(lines)
    assert len(figures) == lines.count(" / ") and not note


@pytest.mark.parametrize(
    ("lines", "label"),
    [("firm,n / Shell,380 / BP,240 / Total,260", "Total"), ("who,n / a,1 / b,2 / ,3", "(blank)")],
)
def test_a_doubtful_row_stays_until_the_caller_says(lines, label):
    figures, note = read(lines)
    assert len(figures) == 3 and f"Kept what may be totals: {label!r}" in note
    assert read(lines, keep=False) == (figures[:2], f"Left out 1 row of totals: {label!r}.")
    assert read(lines, keep=True) == (figures, "")


def test_a_column_may_be_named_like_a_pattern():
    assert read("^a$,*,n / x,y,2 / z,w,4") == ([2, 4], "")
