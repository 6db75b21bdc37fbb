"""Calls per second with PostgreSQL state beside FastMCP with none, and what a second worker gives.

Needs PostgreSQL's server programs. Everything runs on loopback, in temporary folders.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import wire
from workload import add

import ferrule

HERE = Path(__file__).parent
SECONDS, ROUNDS, CONNECTIONS = 2, 2, 8
skill = ferrule.Skill("service")
skill.tool(add)


@skill.tool(read_only=True, concurrency_safe=True)
def sum_of_squares(count: int) -> int:
    return sum(number * number for number in range(count))


def calls_per_second(*command: str) -> float:
    wire.SECONDS = SECONDS
    return wire.http_figures(list(command), False, lambda name: name == "http_calls_per_s")[
        "http_calls_per_s"
    ]


def cpu_bound_per_second(port: int) -> float:
    count = 300_000
    case = "sum_of_squares", {"count": count}, wire.text_is((count - 1) * count * (2 * count - 1) // 6)

    def keep_calling(connection: wire.Http) -> int:
        done = 0
        while time.perf_counter() - start < SECONDS:
            connection.post(
                wire.call(done, case, False), f"Mcp-Method: tools/call\r\nMcp-Name: {case[0]}\r\n"
            )
            wire.check(case, json.loads(connection.receive()))
            done += 1
        return done

    connections = [wire.Http(port, False) for _ in range(CONNECTIONS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return sum(pool.map(keep_calling, connections)) / (time.perf_counter() - start)


def main() -> None:
    sys.path += [str(HERE.parent / "tests"), str(HERE.parent / "tests" / "service")]
    from postgres import postgres
    from support import serving

    with postgres() as database:
        serve = sys.executable, "-m", "ferrule", "serve", __file__, "--http", "{port}"
        ours = calls_per_second(*serve, "--state", database.url)
    theirs = calls_per_second(sys.executable, str(HERE / "peer_fastmcp.py"), "{port}")
    ratio = f"{ours / theirs:.2f}x (aim: 2x)"
    print(f"HTTP calls/s: Ferrule with PostgreSQL {ours:.0f}, FastMCP with no state {theirs:.0f}: {ratio}")

    rates = []
    with tempfile.TemporaryDirectory() as folder:
        for workers in (1, 2):
            with serving(
                __file__, "--workers", workers, env=os.environ | {"XDG_STATE_HOME": folder}
            ) as server:
                rates.append(max(cpu_bound_per_second(urlsplit(server.url).port) for _ in range(ROUNDS)))
    one, two = rates
    print(f"CPU-bound calls/s: two workers {two:.1f}, one {one:.1f}: {two / one:.2f}x (aim: 1.7x)")


if __name__ == "__main__":
    main()
