"""Calls per second of one unchanged server file: run by itself, and under `ferrule serve`.

    python benchmarks/hosted.py [--legacy] [--rounds N]

The files are peer_fastmcp.py and peer_sdk.py, which use their libraries' fastest settings.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import wire

FILES = {"FastMCP": "peer_fastmcp.py", "official SDK": "peer_sdk.py"}


def stdio_rate(command: list[str], legacy: bool) -> float:
    return wire.stdio_figures(command, legacy, lambda name: name == "calls_per_s")["calls_per_s"]


def http_rate(command: list[str], legacy: bool) -> float:
    return wire.http_figures(command, legacy, lambda name: name == "http_calls_per_s")["http_calls_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--legacy", action="store_true")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print("| server | transport | by itself | in Ferrule | |\n|---|---|---|---|---|")
    for library, name in FILES.items():
        file = str(Path(__file__).with_name(name))
        alone, hosted = [sys.executable, file], [sys.executable, "-m", "ferrule", "serve", file]
        for transport, rate, commands in [
            ("stdio", stdio_rate, (alone, hosted)),
            ("HTTP", http_rate, ([*alone, "{port}"], [*hosted, "--http", "{port}"])),
        ]:
            rounds = [[rate(command, options.legacy) for command in commands] for _ in range(options.rounds)]
            before, after = map(median, zip(*rounds, strict=True))
            print(f"| {library} | {transport} | {before:,.0f} | {after:,.0f} | {after / before:.1f}x |")


if __name__ == "__main__":
    main()
