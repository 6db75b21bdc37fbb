"""Time Ferrule and its three peers one at a time, and print how many times better Ferrule is than each.

    python benchmarks/run.py [stdio] [http] [--legacy] [--rounds N] [--json FILE]

Each figure is the median of the rounds, which are interleaved so that noise falls on every server alike.
The TypeScript peer needs `bash .ci/install`.
"""

import argparse
import compileall
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TOOLS = HERE.parent / ".tools"


def servers() -> dict[str, list[str]]:
    # Node looks for packages from the script's folder upwards.
    script = shutil.copy(HERE / "peer_typescript.mjs", TOOLS)
    return {
        "Ferrule": [sys.executable, str(HERE / "server.py")],
        "TypeScript SDK": [str(TOOLS / "node/bin/node"), script],
        "Python SDK": [sys.executable, str(HERE / "peer_sdk.py")],
        "FastMCP": [sys.executable, str(HERE / "peer_fastmcp.py")],
    }


def measure(transport: str, command: list[str], legacy: bool) -> dict[str, float]:
    flags = ["--legacy"] if legacy else []
    port = ["{port}"] if transport == "http" else []
    words = [transport, *flags, "--", *command, *port]
    return json.loads(subprocess.check_output([sys.executable, HERE / "wire.py", *words]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("transports", nargs="*", default=["stdio", "http"])
    parser.add_argument("--legacy", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also save the medians here")
    options = parser.parse_args()
    # pip compiles the peers as it installs them, but not an editable install.
    compileall.compile_dir(HERE.parent / "src", quiet=1)
    commands = servers()
    samples: dict[str, dict[str, list[float]]] = {}
    for transport in options.transports:
        for name, command in list(commands.items()) * options.rounds:
            for figure, value in measure(transport, command, options.legacy).items():
                samples.setdefault(figure, {}).setdefault(name, []).append(value)
    medians = {
        figure: {name: statistics.median(values) for name, values in row.items()}
        for figure, row in samples.items()
    }
    print(f"| figure | {' | '.join(commands)} |\n|---|{'---|' * len(commands)}")
    for figure, row in medians.items():
        ours, *peers = row.values()
        ratios = [ours / peer if figure.endswith("_per_s") else peer / ours for peer in peers]
        cells = [f"{show(peer)} ({ratio:.1f}x)" for peer, ratio in zip(peers, ratios, strict=True)]
        print(f"| {figure} | {show(ours)} | {' | '.join(cells)} |")
    if options.json:
        options.json.write_text(json.dumps(medians))


def show(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    main()
