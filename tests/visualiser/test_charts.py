import asyncio
import json
import random
import re
from collections import Counter
from datetime import datetime, timedelta
from io import BytesIO
from typing import get_args
from xml.etree import ElementTree

import psutil
import pytest
import vl_convert
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import ferrule

from ferrule import Policy, Runtime, ToolError
from ferrule.builtin import files
from ferrule.builtin.visualiser import renderer, skill
from ferrule.builtin.visualiser.tools import Kind
from ferrule.testing import Client, ScriptedApprover

KINDS = get_args(Kind)
SALES = [
    {"month": f"2024-0{month}", "region": region, "product": product, "sales": month * size, "units": size}
    for month in range(1, 7)
    for region in ("North", "South")
    for product, size in (("Bikes", 300), ("Locks", 20), ("Lights", 100))
]
CSV = "region,sales\nNorth,3\nSouth,5\nNorth,4\n"


@pytest.fixture
async def client(tmp_path):
    (tmp_path / "sales.csv").write_text(CSV)
    async with Client(skill(), root=tmp_path, policy=Policy("accept_edits")) as client:
        yield client


async def drawn(client, **arguments):
    result = await client.call("visualise", **arguments)
    assert not result.is_error, result.text
    return result


def records(result):
    return result.meta["ferrule/chart"]["data"]["values"]


def values(result):
    return {record["name"]: record["y"] for record in records(result)}


def texts(path):
    return [
        "".join(element.itertext())
        for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    ]


def table(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_is_a_picture_and_a_line(client, kind):
    result = await drawn(client, rows=SALES, kind=kind, **({"x": "product"} if kind == "radar" else {}))
    assert result.text.startswith(kind.capitalize()) and "from 36 rows" in result.text
    picture = Image.open(BytesIO(result.content[1].data)).convert("HSV")
    coloured = sum(picture.getchannel("S").histogram()[60:])
    assert coloured > 500 and max(picture.size) < 1568


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (SALES, "Line chart: sum of sales by month and region"),
        (table(team="abc", score=[1, 2, 3]), "Bar chart: score by team"),
        (table(team="aab", total_price=[1, 2, 3]), "Bar chart: sum of total_price by team"),
        (table(land="abc", index=[99, 104, 101]), "Bar chart: index by land"),
        (table(id=[1, 2, 3], team="aab"), "Bar chart: count by team"),
        (table(year=[2020, 2021, 2022], a=[1, 2, 3], b=[2, 3, 4]), "Line chart: a and b by year"),
        (table(height=[1.5, 1.8], mass=[50, 80]), "Scatter chart: mass against height"),
        (table(mass=[50, 80, 81]), "Histogram: distribution of mass"),
        (table(source="ab", target="bc", value=[1, 2]), "Sankey chart: value from source to target"),
        (table(a="abcdefg", b="hijklmn", n=range(7)), "Heatmap: n by a and b"),
    ],
)
async def test_the_chart_fits_the_columns(client, rows, line):
    assert (await drawn(client, rows=rows)).text.startswith(line)


async def test_values_are_aggregated_as_the_line_says(client):
    result = await drawn(client, rows=SALES, x="product", y="sales")
    assert list(values(result).items()) == [("Bikes", 12600), ("Lights", 4200), ("Locks", 840)]
    assert result.text == (
        "Bar chart: sum of sales by product, from 36 rows. Highest is Bikes: 12,600; lowest is Locks: 840."
    )
    for aggregate, bikes in {"mean": 1050, "median": 1050, "min": 300, "max": 1800, "count": 12}.items():
        assert (
            values(await drawn(client, rows=SALES, x="product", y="sales", aggregate=aggregate))["Bikes"]
            == bikes
        )


async def test_what_is_left_out_is_said(client):
    rows = table(team=["a", "b", None, "Total"], wins=[1, None, 3, 4], fans=[900, 800, 700, 2400])
    result = await drawn(client, rows=rows, keep_totals=False)
    assert values(result) == {"a": 1, "(blank)": 3}
    assert (
        "Not drawn: fans. Left out 1 blank value, at 'b'. Left out 1 row of totals: 'Total'." in result.text
    )
    rows = table(day=["2024-01-05", "2024-01-06", None], shop="aab", n=[1, None, 3])
    result = await drawn(client, rows=rows, series="shop")
    assert "Left out 2 blank values, at '2024-01-06, a', '(blank), b'." in result.text


async def test_numbers_that_are_read_as_text_are_not_replaced_by_a_count_unseen(client):
    rows = table(firm="abc", revenue=["1.2M", "800K", "3B"])
    refused = await client.call("visualise", rows=rows)
    assert refused.is_error and "needs numbers for y" in refused.text and "revenue (text)" in refused.text
    assert values(await drawn(client, rows=rows, aggregate="count")) == {"a": 1, "b": 1, "c": 1}
    rows = table(firm="ab" * 6, revenue=[f"{number}M" for number in range(12)])
    result = await drawn(client, rows=rows)
    assert values(result) == {"a": 6, "b": 6} and "Not drawn: revenue." in result.text


async def test_rows_with_no_numbers_are_still_counted_over_time_and_as_flows(client):
    times = [str(datetime(2024, 1, 1) + timedelta(minutes=5 * number)) for number in range(1200)]
    events = await drawn(client, rows=table(time=times, message=times[:1] * 599 + ["up"] * 601), x="time")
    assert sum(record["y"] for record in records(events)) == 1200
    assert "Sankey" in (await drawn(client, rows=table(source="ab", target="cd", note="xy"))).text


async def test_the_caller_can_overrule_the_reading(client):
    rows = table(film=["Alien", "Heat", "Total Recall"], takings=[10, 16, 26])
    assert "keep_totals=true" in (await client.call("visualise", rows=rows)).text
    assert values(await drawn(client, rows=rows, keep_totals=True))["Total Recall"] == 26
    shorter = await drawn(client, rows=rows, drop_rows=[1, 3])
    assert values(shorter) == {"Heat": 16} and "Left out 2 of the rows, as asked." in shorter.text
    rows = table(part=["2003-01", "2003-02"], n=[1, 2])
    assert values(await drawn(client, rows=rows, labels=["part"])) == {"2003-01": 1, "2003-02": 2}


@pytest.mark.parametrize(
    ("labels", "figures"),
    [
        (["a", "b", "Subtotal", "c", "Total"], [10, 20, 30, 3, 33]),
        (["a", "b", "North Total", "c", "South Total", "Total costs"], [10, 20, 30, 3, 3, 33]),
        (["Total", "a", "b", "c"], [33, 10, 20, 3]),
        (["a", "b", "c", None], [10, 20, 3, 33]),
    ],
)
async def test_totals_are_not_counted_twice(client, labels, figures):
    result = await drawn(client, rows=table(item=labels, cost=figures), keep_totals=False)
    assert values(result) == {"a": 10, "b": 20, "c": 3} and " of totals: " in result.text


async def test_what_is_not_a_total_is_drawn(client):
    films = table(film=["Alien", "Total Recall", "Heat", None], takings=[10, 26, 18, 5])
    assert len(records(await drawn(client, rows=films))) == 4
    fuel = table(shop=["BP", "Total"] * 3, paid=[50, 50, 20, 31, 42, 7])
    assert values(await drawn(client, rows=fuel, keep_totals=True)) == {"BP": 112, "Total": 88}
    indexed = table(index=range(4), who=["a", "b", "c", None], n=[5, 6, 7, 8])
    assert len(records(await drawn(client, rows=indexed))) == 4
    wide = await drawn(client, rows=table(year=[2020, 2021], a=[1, 2], b=[2, 3], total=[3, 5]), kind="area")
    assert max(record["top"] for record in records(wide)) == 5 and "Not drawn: total." in wide.text


async def test_labels_are_ranked_by_what_is_drawn(client):
    rows = table(shop=[f"s{n}" for n in range(40)] * 5, price=list(range(10, 50)) * 5)
    result = await drawn(client, rows=[*rows, {"shop": "dear", "price": 60}], aggregate="mean")
    assert list(values(result))[:2] == ["dear", "s39"]
    counted = await drawn(client, rows=rows + rows[:1], x="shop", aggregate="count")
    assert "The largest shown is s0: 6." in counted.text


async def test_columns_of_years_run_along_a_line(client):
    rows = [
        {"land": land} | {str(year): year - start for year in range(2000, 2020)}
        for land, start in (("a", 2000), ("b", 1000))
    ]
    result = await drawn(client, rows=rows, kind="line")
    assert result.text.startswith("Line chart: value by year and land, from 2 rows.")
    assert [record["y"] for record in records(result) if record["series"] == "a"] == list(range(20))


async def test_a_long_daily_log_is_added_up_by_the_week(client):
    days = [str(datetime(2024, 1, 1) + timedelta(days=n // 4)) for n in range(4 * 7 * 30)]
    result = await drawn(client, rows=table(day=days, shop="aabb" * 7 * 30, sold=[1] * len(days)))
    assert "sum of sold by day (week) and shop" in result.text
    assert [record["y"] for record in records(result)] == [14] * 60


async def test_labels_keep_their_own_order_and_the_smallest_are_folded(client):
    months = await drawn(client, rows=table(when=["Mar", "Jan", "Feb", "Mar"], n=[9, 1, 2, 9]))
    assert list(values(months)) == ["Jan", "Feb", "Mar"]
    many = await drawn(client, rows=table(who=[f"p{n}" for n in range(50)], n=range(50)), kind="donut")
    assert list(values(many).items())[-2:] == [("p43", 43), ("43 others", sum(range(43)))]


async def test_a_stack_grows_both_ways_and_has_no_gaps(client):
    rows = table(year=[2020, 2020, 2020, 2021], team="abca", n=[3, -1, 2, 4])
    stack = records(await drawn(client, rows=rows, kind="area"))
    assert [(record["base"], record["top"]) for record in stack] == [
        (0, 3),
        (0, -1),
        (3, 5),
        (0, 4),
        (4, 4),
        (4, 4),
    ]


async def test_histogram_bins_hold_their_lower_edge(client):
    result = await drawn(client, rows=table(n=[0.1, 0.2, 0.3, 0.3, 0.39, 0.6]))
    assert values(result) == {"0.1 to 0.2": 1, "0.2 to 0.3": 1, "0.3 to 0.4": 3, "0.6 to 0.7": 1}
    assert values(await drawn(client, rows=table(stars=[2, 1, 3, 3]))) == {"1": 1, "2": 1, "3": 2}


async def test_axes_can_be_named_as_they_are_seen(client):
    assert values(await drawn(client, path="sales.csv", x="sales", y="region")) == {"North": 7, "South": 5}
    assert "sales and units by" in (await drawn(client, rows=SALES, y='["sales", "units"]')).text
    cells = await drawn(client, rows=SALES, kind="heatmap", x="product", y="region")
    assert values(cells)["Bikes, North"] == 6300
    density = await drawn(client, rows=table(a=[1, 1, 2], b=[5, 5, 6]), kind="heatmap", x="a", y="b")
    assert values(density) == {"1, 5": 2, "2, 6": 1}


async def test_a_sankey_joins_flows_by_name_and_survives_a_circle(client, tmp_path):
    await drawn(client, rows=table(source="aab", target="bcc", value=[2, 5, 2]), save_to="chain.svg")
    assert {"a: 7", "b: 2", "c: 7"} < set(texts(tmp_path / "chain.svg"))
    await drawn(client, rows=table(source="ab", target="ba", value=[2, 5]), save_to="circle.svg")
    assert {"a: 2", "b: 5", "b: 2", "a: 5"} < set(texts(tmp_path / "circle.svg"))


async def test_a_hundred_thousand_rows(client, tmp_path):
    chance, start = random.Random(1), datetime(2024, 1, 1)
    rows = [
        (start + timedelta(minutes=5 * n), chance.randrange(100), chance.random()) for n in range(100_000)
    ]
    rows[777] = (rows[777][0], 5000, 0.5)
    (tmp_path / "big.csv").write_text("time,a,b\n" + "".join(f"{t},{a},{b}\n" for t, a, b in rows))
    per_day = Counter()
    for time, a, _ in rows:
        per_day[str(time.date())] += a
    assert values(await drawn(client, path="big.csv", y="a", aggregate="sum")) == per_day
    points = records(await drawn(client, path="big.csv", x="b", y="a"))
    assert len(points) <= 3000 and sum(record["rows"] for record in points) == 100_000
    assert max(record["y"] for record in points) == 5000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either path or rows"),
        ({"rows": []}, "no rows"),
        ({"rows": SALES, "y": "sale"}, "Did you mean 'sales'? The columns are month (date), region (text)"),
        ({"rows": SALES, "kind": "histogram", "x": "region"}, "needs numbers for x"),
        ({"rows": SALES, "kind": "radar", "x": "region", "y": "sales"}, "three or more"),
        ({"rows": table(a="xy", b=[1, -1]), "kind": "donut"}, "cannot show negative"),
        ({"rows": table(a="xy", b=[1, 1]), "kind": "sankey"}, "second column of labels"),
        ({"rows": SALES, "labels": ["moth"]}, "no column 'moth' for labels. The columns are 'month'"),
        ({"rows": table(team="aab", price=[1, 2, 3])}, 'aggregate="mean"'),
        ({"path": "absent.csv"}, "No such file"),
        ({"path": "sales.csv", "save_to": "chart.py"}, ".png or .svg or .html"),
    ],
)
async def test_a_bad_request_names_the_cause(client, arguments, message):
    result = await client.call("visualise", arguments)
    assert result.is_error and message in result.text


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("scatter", "histogram")])
async def test_labels_stay_text(client, tmp_path, kind):
    labels = ["</svg><script>", "a.b[0]'\"\\", "__proto__", "constructor", "${x}&amp;"]
    rows = [{"image": x, "a.b'\"\\": series, "url": 1} for x in labels for series in ("toString", "<b>")]
    result = await drawn(client, rows=rows, kind=kind, title="<i>\0</i>", save_to="chart.svg")
    spec = result.meta["ferrule/chart"]
    compiled = json.dumps(vl_convert.vegalite_to_vega(spec) if "layer" in spec else spec)
    code = re.findall(r'"(?:signal|expr|test|update|field)": "((?:[^"\\]|\\.)*)"', compiled)
    assert code and not re.search(r"a\.b|<b>|image|url", " ".join(code))
    shown = texts(tmp_path / "chart.svg")
    assert all(any(label in text for text in shown if text) for label in [*labels, "<i> </i>"])
    tags = {element.tag.partition("}")[2] for element in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert not tags & {"script", "image", "a"}


CELLS = [
    st.none() | st.integers(-5, 5),
    st.integers(0, 3000),
    st.floats(),
    st.integers(),
    st.sampled_from(["a", "b", "c", ""]),
    st.text(max_size=4),
    st.datetimes().map(str),
    st.dates().map(str),
    st.booleans() | st.lists(st.integers(), max_size=1),
]
NAMES = st.sampled_from(["x", "y", "series", "year", "date", "id", "source", "target", ""])
TABLES = st.dictionaries(NAMES, st.sampled_from(CELLS), min_size=1, max_size=4).flatmap(
    lambda columns: st.lists(st.fixed_dictionaries(columns), min_size=1, max_size=8)
)


def test_any_table_gives_a_chart_or_a_reason():
    outcomes = Counter()

    @settings(max_examples=60, derandomize=True)
    @given(TABLES, st.sampled_from([None, *KINDS]))
    def check(rows, kind):
        result = runtime.wait(runtime.session().call("visualise", {"rows": rows, "kind": kind}))
        assert result.error is None or isinstance(result.error, ToolError), result.text
        assert result.is_error or result.content[1].data.startswith(b"\x89PNG")
        outcomes["refused" if result.is_error else "drawn"] += 1

    with Runtime([skill()]) as runtime:
        check()
    assert outcomes["drawn"] >= 10


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(["Oslo", "Köln", "Total Care"]), st.integers(1, 10**8)), min_size=1),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
    st.sampled_from(["", "Sales\n\n"]),
)
def test_an_ordinary_table_is_drawn_with_its_own_sums(tmp_path_factory, rows, separators, title):
    (separator, decimal), root, sums = separators, tmp_path_factory.mktemp("table"), Counter()
    lines = [f"shop{separator}sales"]
    for shop, amount in rows:
        sums[shop] += amount + 0.5
        lines.append(f"{shop}{separator}{amount}{decimal}50")
    (root / "t.csv").write_text(title + "\n".join(lines), encoding="utf-8")
    arguments = {"path": "t.csv", "x": "shop", "keep_totals": True}
    with Runtime([skill()], root=root) as runtime:
        result = runtime.wait(runtime.session().call("visualise", arguments))
    assert not result.is_error and values(result) == sums


async def test_saving_asks_and_never_overwrites_unasked(tmp_path):
    (tmp_path / "sales.csv").write_text(CSV)
    person = ScriptedApprover("no", "once", "once", "once")
    async with Client(skill(), root=tmp_path, approve=person) as client:
        assert (await drawn(client, path="sales.csv")).private and not person.asked
        assert (await client.call("visualise", path="sales.csv", save_to="out/a.png")).refused
        assert not (tmp_path / "out").exists()
        first = await drawn(client, path="sales.csv", save_to="out/a.png")
        assert "exists" in (await client.call("visualise", rows=SALES, save_to="out/a.png")).text
        assert (tmp_path / "out/a.png").read_bytes() == first.content[1].data
        second = await drawn(client, rows=SALES, save_to="out/a.png", overwrite=True)
    assert (tmp_path / "out/a.png").read_bytes() == second.content[1].data
    assert person.asked[-1].description == "draw a chart of some rows and save it over out/a.png"


async def test_the_files_policy_holds(tmp_path):
    root = tmp_path / "root"
    (root / "hr").mkdir(parents=True)
    for path in (tmp_path / "outside.csv", root / ".env", root / "hr/pay.csv", root / "own.csv"):
        path.write_text(CSV)
    (root / "link.csv").symlink_to(tmp_path / "outside.csv")
    deny = ["read_file(hr/**)", "write_file(site/**)", "visualise(own.csv)"]
    (root / "open.csv").write_text(CSV)
    async with Client(skill(), root=root, policy=Policy("bypass", deny=deny)) as client:
        await drawn(client, path="open.csv", save_to="a.svg")
        for path in ("../outside.csv", "link.csv", ".env", "hr/pay.csv", "own.csv"):
            assert (await client.call("visualise", path=path, save_to="a.png")).refused, path
        for save_to in ("../a.png", "site/a.png"):
            assert (await client.call("visualise", rows=SALES, save_to=save_to)).refused
    async with Client(skill(), root=root, policy=Policy("plan")) as client:
        await drawn(client, rows=SALES)
        assert (await client.call("visualise", rows=SALES, save_to="a.png")).refused
    assert not list(tmp_path.rglob("*.png"))


async def test_allowing_a_folder_for_charts_does_not_allow_reading(tmp_path):
    for name in ("sales.csv", "pay.csv"):
        (tmp_path / name).write_text(CSV)
    policy = Policy(allow=["visualise(charts/**)"], ask=["read_file(pay.csv)"])
    async with Client(skill(), root=tmp_path, policy=policy) as client:
        await drawn(client, path="sales.csv", save_to="charts/a.png")
        assert (await client.call("visualise", path="pay.csv", save_to="charts/b.png")).refused


async def test_a_table_stored_under_taint_taints_its_chart(tmp_path):
    from ferrule.workspace import provenance

    (tmp_path / "sales.csv").write_text(CSV)
    provenance.taint_files([str(tmp_path / "sales.csv")])
    async with Client([skill(), files.skill()], root=tmp_path, policy=Policy("bypass")) as client:
        assert (await drawn(client, path="sales.csv", save_to="a.svg")).untrusted
        assert (await client.call("visualise", path="sales.csv", y="nothing")).untrusted
        assert (await client.call("read_file", path="a.svg")).untrusted


async def test_other_calls_go_on_while_a_chart_is_drawn(client):
    process = psutil.Process(renderer.start().pid)
    process.suspend()
    try:
        chart = asyncio.create_task(drawn(client, path="sales.csv"))
        assert "either path or rows" in (await client.call("visualise")).text
        assert not chart.done()
    finally:
        process.resume()
    assert values(await chart) == {"North": 7, "South": 5}


async def test_a_renderer_that_has_ended_is_replaced(client):
    process = renderer.start()
    process.kill()
    process.wait()
    assert values(await drawn(client, path="sales.csv")) == {"North": 7, "South": 5}


def test_the_command_saves_the_picture_and_prints_where(tmp_path):
    (tmp_path / "sales.csv").write_text(CSV)
    line, where = ferrule(
        "call", "visualiser", "visualise", "path=sales.csv", cwd=tmp_path
    ).stdout.splitlines()
    assert "Highest is North: 7" in line
    assert Image.open(BytesIO((tmp_path / where).read_bytes())).format == "PNG"


def test_listing_imports_no_heavy_library(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.delenv("DISPLAY", raising=False)
    listed = ferrule("list", "visualiser", "desktop")
    assert "visualise" in listed.stdout and "msgspec" in listed.stderr
    assert not [
        name for name in ("polars", "vl_convert", "PIL", "pynput", "mss") if f" {name}" in listed.stderr
    ]
