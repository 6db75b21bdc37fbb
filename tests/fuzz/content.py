"""These targets parse what a model, file or server supplies: scripts, text, echoed secrets and tables."""

import ast

from fuzz.target import Unsuitable, as_json, as_text, target

import ferrule
from ferrule.core.errors import Invalid
from ferrule.core.masking import Credentials
from ferrule.ext.code.source import Source
from ferrule.system.decoding import DecodingError, decode


@target(
    'import asyncio\npage = await fetch(url="é", n=[1, {"a": -2.5}])\nawait send(to=page, **{"b": 1})',
    'async def main():\n    return f"{await fetch(url=(1, 2))}"\r\nawait main()  # Done.',
    refusals=[Invalid],
)
def scripts(data, folder):
    """Check that no argument passes for a literal when the call was really given another value."""
    source = Source(as_text(data))
    for span, call in source._calls.items():
        assert source.line(span) == call.lineno
        if isinstance(call.func, ast.Name):
            keywords = {keyword.arg: "This text is in no script." for keyword in call.keywords}
            assert not source.literals(span, call.func.id, keywords)


TEXT = "name;city\nZoë;Besançon\n"


@target(
    TEXT, TEXT.encode("utf-16"), TEXT.encode("cp1252"), "東京都".encode("cp932"), refusals=[DecodingError]
)
def decoding(data, folder):
    decoded = decode(data)
    decoded.text.encode()  # This raises for half of a surrogate pair.
    assert decode(data, decoded.encoding).text == decoded.text


@target(["postgres://pat:s%40me@db/x?token=abcdef", "password=s@me"], ["Bearer a b", "Bearer a%20b"])
def credentials(data, folder):
    """Check that a known token is masked, whatever else was configured and whatever text is around it."""
    setting, text = as_json(data, tuple[str, str])
    token = "q7Zx-0123456789-Kp"
    known = Credentials([("URL", setting), ("PASSWORD", setting), ("API_KEY", token)])
    assert token not in known.mask(text + token + text)


def plan_chart(name, data):
    """Do all of a chart's work up to the drawing, which happens in another process."""
    from ferrule.builtin.visualiser import columns, formats, plan, summary, tables, totals

    if data.startswith(b"PK"):
        raise Unsuitable  # A workbook is read in another process.
    options = tables.ReadOptions()
    table = formats.read_table(name, data, options)
    parsed = columns.parse(table, options)
    totals.without_totals(table, parsed, None)
    summary.summarise(plan.choose(parsed, None, None, [], None, None))


@target(
    'Sales\n\nregion,sales\nNorth,"1,250.50"\nSouth,(3.00)\nWest,n/a\n',
    "date;kind;amount\n14.02.2024;a;1.250,5 €\n15.03.2024;b;3 €\n",
    "time\tload\n2024-02-14T10:00:00+01:00\t1e3\n2024-02-15T10:00:00Z\t2\n",
    "a,b\n1.5,2\n3,4.5\n",
    refusals=[ferrule.ToolError],
)
def csv_tables(data, folder):
    plan_chart("table.csv", data)


@target(
    [{"team": "Red", "score": {"wins": 12}}, {"team": "Blue", "score": {"wins": 9.5}}],
    {"columns": ["date", "n"], "index": [0, 1], "data": [[1707868800000, 1], [1707955200000, 2]]},
    {"source": ["a", "b"], "target": ["b", "c"], "n": [1, 2]},
    {"Red": 1, "Blue": 2},
    refusals=[ferrule.ToolError],
)
def json_tables(data, folder):
    plan_chart("table.json", data)
