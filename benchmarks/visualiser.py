"""How long a chart of a 100,000-row CSV takes, from the command's start to its PNG.

The peer is the usual way to use the same renderer: read the file with polars, give every row to
Vega-Lite, and let it aggregate. Both run as new processes. The target is 3 s.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

ROWS = 100_000
PEER = """
import json, sys, polars, vl_convert
spec = json.loads(sys.argv[1]) | {"data": {"values": polars.read_csv("sales.csv").to_dicts()}}
sys.stdout.buffer.write(vl_convert.vegalite_to_png(spec | {"width": 600, "height": 340}, scale=1.6))
"""
TOTAL = {"field": "revenue", "aggregate": "sum"}
CHARTS = {
    "bar": (["x=region", "y=revenue"], "bar", {"x": {"field": "region"}, "y": TOTAL}),
    "line": (
        ["x=time", "y=revenue", "aggregate=sum"],
        "line",
        {"x": {"field": "time", "timeUnit": "yearmonthdate"}, "y": TOTAL},
    ),
    "scatter": (
        ["x=units", "y=revenue"],
        "circle",
        {"x": {"field": "units", "type": "quantitative"}, "y": {"field": "revenue", "type": "quantitative"}},
    ),
}


def write_table(path):
    """Write the file, and give what each chart must show."""
    chance, by_region, by_day = random.Random(1), Counter(), Counter()
    lines = ["time,region,units,revenue"]
    for number in range(ROWS):
        moment = datetime(2024, 1, 1) + timedelta(minutes=5 * number)
        region, units = chance.choice(["North", "South", "East", "West"]), chance.randrange(1, 500)
        revenue = units * chance.randrange(5, 20)
        by_region[region] += revenue
        by_day[str(moment.date())] += revenue
        lines.append(f"{moment.isoformat()},{region},{units},{revenue}")
    path.write_text("\n".join(lines))
    return {"bar": by_region, "line": by_day}


def timed(folder, *arguments):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], cwd=folder)
    return time.perf_counter() - start, output


def main():
    print(f"{ROWS:,} rows   Ferrule   all rows in Vega-Lite   ratio")
    with TemporaryDirectory() as folder:
        expected = write_table(Path(folder, "sales.csv"))
        for kind, (arguments, mark, encoding) in CHARTS.items():
            call = ["-m", "ferrule", "call", "visualiser", "visualise", "path=sales.csv", f"kind={kind}"]
            ours, output = timed(folder, *call, *arguments, "--json")
            records = json.loads(output)["_meta"]["ferrule/chart"]["data"]["values"]
            assert sum(record["rows"] for record in records) == ROWS
            assert (
                kind not in expected or {record["name"]: record["y"] for record in records} == expected[kind]
            )
            theirs, png = timed(folder, "-c", PEER, json.dumps({"mark": mark, "encoding": encoding}))
            assert png.startswith(b"\x89PNG")
            print(f"{kind:<12} {ours:7.2f} s {theirs:21.2f} s {theirs / ours:6.1f}x")


if __name__ == "__main__":
    main()
