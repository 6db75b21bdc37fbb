"""Time `ferrule list` on an OpenAPI file against FastMCP's import of it, each as a whole process.

    python benchmarks/openapi.py [FILE.json]

Then time Ferrule on copies with the paths repeated, to show how the time grows.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BOX = Path(__file__).parents[2] / "shared/data/openapi/box.json"
ROUNDS = 3
PEER = """
import asyncio, json, sys
import httpx2
from fastmcp import FastMCP

with open(sys.argv[1], "rb") as file:
    server = FastMCP.from_openapi(json.load(file), client=httpx2.AsyncClient(base_url="http://127.0.0.1"))
for tool in asyncio.run(server.list_tools()):
    print(tool.name)
"""


def timed(words: list[str | Path], lines: int) -> float:
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *words], capture_output=True, check=True).stdout
    seconds = time.perf_counter() - start
    assert len(output.splitlines()) == lines, f"{len(output.splitlines())} lines, not {lines}"
    return seconds


def ferrule(file: Path, operations: int) -> float:
    return timed(["-m", "ferrule", "list", file], operations + 1)  # The table has a heading.


def main() -> None:
    file = Path(sys.argv[1]) if sys.argv[1:] else BOX
    if not file.is_file():
        sys.exit(f"There is no {file}. Name an OpenAPI file in JSON.")
    document = json.loads(file.read_bytes())
    methods = {"get", "head", "post", "put", "patch", "delete", "options", "trace"}
    operations = sum(len(methods & item.keys()) for item in document["paths"].values())
    rounds = [(ferrule(file, operations), timed(["-c", PEER, file], operations)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{file.name}, {operations} tools: Ferrule {ours:.2f} s, FastMCP {theirs:.2f} s, {theirs / ours:.1f}x"
    )
    with tempfile.TemporaryDirectory() as folder:
        for copies in (4, 16):
            paths = {f"/{n}{path}": item for n in range(copies) for path, item in document["paths"].items()}
            larger = Path(folder, file.name)
            larger.write_text(json.dumps(document | {"paths": paths}))
            print(f"{operations * copies} operations: Ferrule {ferrule(larger, operations * copies):.2f} s")


if __name__ == "__main__":
    main()
