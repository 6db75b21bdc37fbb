"""A table as people save it gives the same values as a clean one, or a message that names the cause."""

import csv
import json
import re
from datetime import datetime
from io import StringIO

import pytest
from files.documents import workbook
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import parse
from ferrule.builtin.visualiser.formats import read_table
from ferrule.builtin.visualiser.tables import ReadOptions

CLEAN = "day,city,sales\n2024-01-05,Zürich,1250.5\n2024-02-14,Köln,-3\n2024-03-21,Zürich,12400\n"
DAYS = [datetime(2024, 1, 5), datetime(2024, 2, 14), datetime(2024, 3, 21)]
VALUES = {"day": DAYS, "city": ["Zürich", "Köln", "Zürich"], "sales": [1250.5, -3, 12400]}
COLUMNS = VALUES | {"day": [str(day.date()) for day in DAYS]}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def read(content, name="table.csv", **options):
    options = ReadOptions(**options)
    table = read_table(name, content if isinstance(content, bytes) else content.encode(), options)
    columns = parse(table, options)
    for column in columns:
        column.require_no_problem()
    return {column.name: column.values.to_list() for column in columns}


def column(*cells, **options):
    return read("label\tcell\n" + "".join(f"a\t{cell}\n" for cell in cells), **options)["cell"]


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("1250.5", "1.250,5"),
    "a BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR line ends": CLEAN.replace("\n", "\r"),
    "quotes with spaces round them": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "a declared separator": "sep=|\n" + CLEAN.replace(",", "|"),
    "a title": "Sales, first quarter\n\n" + CLEAN,
    "a padded title": "Sales,,\nExported,2024-04-01,\n,,\n" + CLEAN,
    "comments": "# sales, by day\n" + CLEAN + "\n# end\n",
    "blank rows and a repeated header": CLEAN.replace("-3\n", "-3\n\n,,\nday,city,sales\n"),
    "a source": CLEAN + "\nSource: the shop,,\n",
    "spaces and an empty column": CLEAN.replace(",", " , ").replace("\n", ",\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_saved_file_reads_as_the_clean_one(how):
    assert read(SAVED[how]) == VALUES


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps({"count": 3, "tags": ["a"], "results": RECORDS}),
        json.dumps(COLUMNS),
        json.dumps([list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]),
        json.dumps({"columns": list(COLUMNS), "data": [*zip(*COLUMNS.values(), strict=True)]}),
        "\n".join(map(json.dumps, RECORDS)),
    ],
)
def test_json_shapes(text):
    assert read(text, "table.json") == VALUES


def test_json_as_pandas_saves_it():
    def by_key(*keys):
        return json.dumps({name: dict(zip(keys, cells, strict=True)) for name, cells in COLUMNS.items()})

    assert read(by_key(0, 1, 5), "t.json") == VALUES | {"index": [0, 1, 5]}
    assert read('{"n": {"1704412800000": 5}}', "t.json") == {"date": DAYS[:1], "n": [5]}
    assert read(json.dumps({"n": dict(enumerate(range(2100)))}), "t.json")["n"] == list(range(2100))
    split = '{"columns": ["n"], "index": ["a", "b"], "data": [[5], [7]]}'
    assert read(split, "t.json") == {"index": ["a", "b"], "n": [5, 7]}
    assert read('{"a": {"t": "x", "n": 5}, "b": {"t": "y", "n": 7}}', "t.json")["n"] == [5, 7]
    assert read('{"NO": {"2020": 1, "2021": 2}}', "t.json") == {"index": [2020, 2021], "NO": [1, 2]}


def test_a_short_windows_file_keeps_its_letters():
    assert read("item,cost\nRent,£1200.00\nFood,£45\n".encode("cp1252"))["cost"] == [1200, 45]
    assert read("navn;n\nTromsø;1\nBodø;2\n".encode("cp1252"))["navn"] == ["Tromsø", "Bodø"]


def test_other_scripts_are_read_rightly_or_the_encoding_is_asked_for():
    table = read_table("t.csv", "город,продажи\nМосква,1\n".encode("cp1251"), ReadOptions())
    assert table.columns[0].to_list() == ["Москва"] and table.notes == ["Read as cp1251."]
    short = (
        "day,name of the shop,amount\n2024-03-05,North shop,5\n2024-03-06,South shop,6\n2024-03-07,東京店,7\n"
    )
    with pytest.raises(ToolError, match=r"not UTF-8, and could be.*with encoding"):
        read(short.encode("cp932"))
    assert read(short.encode("cp932"), encoding="shift_jis")["name of the shop"][-1] == "東京店"


def test_a_workbook_reads_as_the_clean_file():
    rows = [["Sales"], [], list(VALUES), *zip(*VALUES.values(), strict=True)]
    assert read(workbook(Sales=rows, Empty=[])) == VALUES
    two = workbook(Sales=rows, Rates=[["land", 2024], ["NO", 1.125]])
    assert "'Sales', the largest of 'Sales', 'Rates'" in read_table("t.xlsx", two, ReadOptions()).notes[-1]
    with pytest.raises(ToolError, match="no sheet 'Costs'"):
        read(two, sheet="Costs")
    assert read(two, sheet="Rates") == {"land": ["NO"], "2024": [1.125]}


@pytest.mark.parametrize(
    ("content", "header_rows", "names"),
    [
        ("region,sales,sales\n,2023,2024\nN,1,2\nS,3,4\n", [1, 2], ["region", "sales 2023", "sales 2024"]),
        ("region,sales,\n,2023,2024\nN,1,2\nS,3,4\n", [1, 2], ["region", "sales 2023", "sales 2024"]),
        ("region,plan,fact\n,2023,2024\nN,1,2\nS,3,4\n", [1, 2], ["region", "plan 2023", "fact 2024"]),
        ("name,,city\nAl,x,Rome\nBo,y,Oslo\n", [1], ["name", "column 2", "city"]),
        ("Saved,today,\nname,team,city\nAl,red,Rome\nBo,red,Oslo\n", [2], ["name", "team", "city"]),
        ("question,1,2\nTaste,7,1\nLook,3,4\n", [1], ["question", "1", "2"]),
        ("Red,12\nBlue,3\n", [], ["column 1", "column 2"]),
        ("2024-01-05,a\n2024-02-14,b\n", [], ["column 1", "column 2"]),
    ],
)
def test_a_header_in_doubt_needs_an_option(content, header_rows, names):
    with pytest.raises(ToolError, match="header_rows"):
        read(content)
    columns = read(content, header_rows=header_rows)
    assert list(columns) == names and len(columns[names[0]]) == 2


@pytest.mark.parametrize("title", ["Staff,,", "Staff, by team\n", "# Staff, by team"])
def test_a_title_above_text(title):
    assert read(f"{title}\nname,team,city\nAl,red,Rome\nBo,red,Oslo\n")["name"] == ["Al", "Bo"]


def test_only_titles_and_remarks_that_stand_apart_are_left_out_unasked():
    content = b"Sales\na,b,c\nx,1,2\n# y,3\nz\n\nThe end\n"
    table = read_table("t.csv", content, ReadOptions())
    assert table.columns[0].to_list() == ["x", "# y", "z"]
    assert table.notes == ["Left out as titles or remarks: 'Sales', 'The end'."]
    assert read("# of pets,answer\nfew,yes\nmany,no\n")["answer"] == ["yes", "no"]


def test_labels_that_look_like_numbers_or_dates_stay_apart():
    assert read("version,n\n3.1,1\n3.10,2\n")["version"] == ["3.1", "3.10"]
    assert read("app_version,n\n1.2.10,1\n1.2.11,2\n")["app_version"] == ["1.2.10", "1.2.11"]
    assert column("12345678901234567", "12345678901234568") == ["12345678901234567", "12345678901234568"]


@pytest.mark.parametrize(
    "cells",
    [
        [f"{year}-{(year + 1) % 100:02}" for year in range(2003, 2011)],
        [f"{year}/{(year + 1) % 100:02}" for year in range(1999, 2016)],
        ["192.168.100.200", "172.217.169.110", "localhost"],
    ],
)
def test_seasons_and_addresses_are_labels(cells):
    assert column(*cells) == cells


def test_months_and_large_numbers_are_not_labels():
    assert column("2003-04", "2003-05") == [datetime(2003, 4, 1), datetime(2003, 5, 1)]
    assert column("1.200.000.000", "3.450.100.200") == [1.2e9, 3450100200]
    assert read("week,n\n2024-01,1\n2024-02,2\n")["week"] == ["2024-01", "2024-02"]
    assert column("1.10", "1.1", labels=["cell"]) == ["1.10", "1.1"]


def test_a_quote_inside_a_cell_is_text():
    content = 'item,n\n5" disk, "1,5"\n"3"" disk, blue",2\n"Al" Smith,3\n"open,4\n"two\nlines",5\n'
    items = ['5" disk', '3" disk, blue', '"Al" Smith', '"open', "two lines"]
    assert read(content) == {"item": items, "n": [1.5, 2, 3, 4, 5]}


@settings(max_examples=60)
@given(
    st.lists(st.text('ab ,;|"\n\t', max_size=6), min_size=1, max_size=6),
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_whole(labels, separator, line_end, quoting):
    file = StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows([("label", "n"), *((f"{label}x", number) for number, label in enumerate(labels))])
    expected = [" ".join(f"{label}x".split()) for label in labels]
    assert read(file.getvalue()) == {"label": expected, "n": list(range(len(labels)))}


def test_unusual_headers():
    assert read(",a\n0,5\n1,6\n") == {"column 1": [0, 1], "a": [5, 6]}
    assert list(read("a,a,18-25\nx,1,2\n", header_rows=[1])) == ["a", "a (2)", "18-25"]
    assert list(read("^a$,*\nx,2\n")) == ["^a$ (1)", "* (2)"]
    assert read("a:b\nx:2\n", separator=":") == {"a": ["x"], "b": [2]}
    assert read("a\tb\n1\t2\n") == {"a": [1], "b": [2]}
    assert read("weight\n1,5\n2\n3,25\n") == {"weight": [1.5, 2, 3.25]}
    assert read('{"a": {"b": {"c": 1}}}', "t.json") == {"name": ["a"], "b.c": [1]}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,250.50", "($3.00)", "-$4"], [1250.5, -3, -4]),
        (["1\u00a0250,5 €", "\u22123 €", "4- €"], [1250.5, -3, -4]),
        (["1'250.5", "1,23,456", "1e3"], [1250.5, 123456, 1000]),
        (["12 kg", "n/a", "", "#DIV/0!"], [12, None, None, None]),
        ([" $1.50 ", " $-   ", "$ -", "-"], [1.5, 0, 0, None]),
        (["1,5 €", "- €"], [1.5, 0]),
        (["02134", "10001"], ["02134", "10001"]),
        (["NA", "ZA"], ["NA", "ZA"]),
    ],
)
def test_numbers(cells, values):
    assert column(*cells) == values


@pytest.mark.parametrize(
    "spelling",
    ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%y", "%A, %B %d, %Y", "%Y-%m-%dT00:00:00Z"],
)
def test_date_spellings(spelling):
    assert column(*(day.strftime(spelling) for day in DAYS)) == DAYS


def test_times():
    assert column("2024-01-05 12:30 AM", "5 Jan 2024 1:15:30 pm") == [
        datetime(2024, 1, 5, 0, 30),
        datetime(2024, 1, 5, 13, 15, 30),
    ]
    assert column("2024-01-05T00:30+02:00") == [datetime(2024, 1, 5, 0, 30)]
    assert column("2024-01-05T03:00+02:00", "2024-01-05T03:00-0130") == [
        datetime(2024, 1, 5, 1),
        datetime(2024, 1, 5, 4, 30),
    ]
    assert column("2024-01-05T00:00+01:00", "2024-02-14T00:00+02:00") == DAYS[:2]
    for number in (20240105, 45296, 1704412800, 1704412800000):
        assert read(f"date,n\n{number},1\n")["date"] == DAYS[:1]


def test_what_is_ambiguous_needs_an_option():
    with pytest.raises(ToolError, match=r"'01/02/2024' could start.*day_first"):
        column("01/02/2024", "03/04/2024")
    assert column("01/02/2024", day_first=True) == [datetime(2024, 2, 1)]
    assert column("01/02/2024", day_first=False) == [datetime(2024, 1, 2)]
    with pytest.raises(ToolError, match=r"'1\.250' could be.*decimal"):
        read("a;b\nx;1.250\n")
    with pytest.raises(ToolError, match=r"'1\.250' could be.*decimal"):
        column("1.250", "980")
    with pytest.raises(ToolError, match="'24-01-05' could start with the year"):
        column("24-01-05", "24-01-06")
    assert read("a;b\nx;1.250\n", decimal=",")["b"] == [1250]
    assert read("a;b;c\nx;1.250;0,5\n")["b"] == [1250]
    with pytest.raises(ToolError, match=r"'1\.250 €' could be.*decimal"):
        read("a,b\nx,1.250 €\ny,980 €\n")
    assert read("a,b\nx,1.250\ny,0.125\n")["b"] == [1.25, 0.125]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", "a,b\nx,1\ny,2\nz,about 3\n", "row 4 has 'about 3', which is not a number"),
        ("t.csv", "a,b\n2024-01-01,1\n2024-01-02,1\n2024-02-30,1\n", "'2024-02-30', which is not a date"),
        ("t.csv", "a,b\n1/15/65,1\n3/15/70,2\n", "'1/15/65' could be in the 1900s or the 2000s"),
        ("t.csv", "a,b\nx,1\nTotal,1\ny,2\nz,3\nw,some\n", "row 6 has 'some'"),
        ("t.csv", "name,team\nAl,red\nBo,red,blue\nCy,red\n", "Row 3 has 3 cells"),
        ("t.csv", "a;b\nx;3.5\ny;1,5\n", "row 3 has '1,5', which is not a number"),
        ("t.csv", "a,b\nx,$1\ny,€2\n", "mixed units"),
        ("t.csv", "a,b\nx,25%\ny,0.35\n", "mixed units: %, none"),
        ("t.csv", "a,b\nx,1\ny,2,5\nz,3\n", "Row 3 has 3 cells"),
        ("t.csv", 'a,b\nx,1\ny,"2,5\nz,3\n', "Row 3 has 3 cells"),
        ("t.csv", ",".join(["a"] * 501) + "\n" + ",".join(["1"] * 501), "limits are 500 columns"),
        ("t.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0\xff\xfe", "A table is a CSV"),
        ("t.json", '[{"a": 1},]', "line 1 column"),
        ("t.json", "7", "single value"),
        ("t.json", '{"a": [{"b": 1}], "c": [{"d": 1}]}', "several tables: a, c"),
    ],
)
def test_a_fault_is_named(name, content, message):
    with pytest.raises(ToolError, match=message):
        read(content, name)


@settings(max_examples=40)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=6), st.sampled_from([",.", ".,", " ,"]))
def test_any_amount_in_any_convention(cents, separators):
    amounts = [amount / 100 for amount in cents]
    written = (f"{amount:,.2f}".translate(str.maketrans(",.", separators)) for amount in amounts)
    assert column(*written) == amounts
