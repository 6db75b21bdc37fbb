#!/usr/bin/env python3
"""Time files and shell over stdio, beside ripgrep, the reference filesystem server and bare bash.

Needs ripgrep, bubblewrap and the Node packages that .ci/install provides. Figures are medians.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from wire import Stdio, request, running

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
REFERENCE = [
    str(TOOLS / "node/bin/node"),
    str(TOOLS / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"),
]
FILES, PER_FOLDER = 20_000, 20


def build(root: Path) -> None:
    """Write source files of 20 to 200 lines. One in 200 has the needle, and one in 100 is Markdown."""
    chance = random.Random(1)
    words = ["".join(chance.choices("abcdefghilmnoprstu", k=chance.randint(3, 9))) for _ in range(2000)]
    lines = ["    {} = {}({}, {})\n".format(*chance.choices(words, k=4)) for _ in range(5000)]
    for number in range(FILES):
        folder = root / f"package{number // 1000}" / f"module{number // PER_FOLDER}"
        folder.mkdir(parents=True, exist_ok=True)
        text = "".join(chance.choices(lines, k=chance.randint(20, 200)))
        needle = f"raise Needle{number}Error\n" if number % 200 == 0 else ""
        (folder / f"file{number}.{'py' if number % 100 else 'md'}").write_text(text + needle)
    (root / ".git").mkdir()
    (root / ".gitignore").write_text("*.log\nbuild/\n")
    for name in ("ours.py", "theirs.py"):
        (root / name).write_text("".join(lines[:150]) + "version = 0\n" + "".join(lines[150:300]))


def caller(server: Stdio) -> Callable[..., str]:
    def call(tool: str, **arguments: object) -> str:
        server.send(request(server.next_id(), "tools/call", {"name": tool, "arguments": arguments}, True))
        result = json.loads(server.receive())["result"]
        assert not result.get("isError"), result
        return result["content"][0]["text"]

    return call


def compare(name: str, peer: str, rounds: int, ours: Callable, theirs: Callable, agree: Callable) -> None:
    """Time the two alternately, so that a change in the machine's load falls on both."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        answers = []
        for work, taken in zip((ours, theirs), times, strict=True):
            start = time.perf_counter()
            answers.append(work())
            taken.append(1000 * (time.perf_counter() - start))
        assert agree(*answers), f"{name}: wrong answer: {str(answers)[:500]}"
    mine, other = map(statistics.median, times)
    print(
        f"{name:10} Ferrule {mine:7.2f} ms   {peer:9} {other:8.2f} ms   "
        f"{mine / other:5.2f} times its time, {mine - other:+.2f} ms"
    )


def measure(root: Path, ferrule: Callable[..., str], reference: Callable[..., str]) -> None:
    def run(*words: str) -> str:
        return subprocess.run(
            words, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, text=True
        ).stdout

    def same_lines(number: int) -> Callable[[str, str], bool]:
        def agree(ours: str, theirs: str) -> bool:
            lines = sorted(theirs.replace(f"{root}/", "").splitlines())
            return sorted(ours.splitlines()) == lines and len(lines) == number

        return agree

    def versions():
        return ((f"version = {number}\n", f"version = {number + 1}\n") for number in count())

    ours, theirs, pattern = versions(), versions(), r"Needle\d+Error"
    compare(
        "grep",
        "ripgrep",
        11,
        lambda: ferrule("grep", pattern=pattern),
        lambda: run("rg", "-n", pattern),
        same_lines(FILES // 200),
    )
    compare(
        "glob",
        "reference",
        3,
        lambda: ferrule("glob", pattern="**/*.md"),
        lambda: reference("search_files", path=str(root), pattern="**/*.md"),
        same_lines(FILES // 100),
    )
    compare(
        "read_file",
        "reference",
        1000,
        lambda: ferrule("read_file", path="ours.py"),
        lambda: reference("read_text_file", path=f"{root}/theirs.py"),
        lambda one, other: [line.partition("\t")[2] for line in one.splitlines()] == other.splitlines(),
    )
    compare(
        "edit_file",
        "reference",
        500,
        lambda: ferrule("edit_file", path="ours.py", **named(next(ours), "old_string", "new_string")),
        lambda: reference(
            "edit_file", path=f"{root}/theirs.py", edits=[named(next(theirs), "oldText", "newText")]
        ),
        lambda *_: (root / "ours.py").read_text() == (root / "theirs.py").read_text(),
    )
    assert "version = 500\n" in (root / "ours.py").read_text()
    compare(
        "bash",
        "bare bash",
        100,
        lambda: ferrule("bash", command="echo hello"),
        lambda: run("bash", "-c", "echo hello"),
        same_lines(1),
    )


def named(values: tuple[str, ...], *names: str) -> dict[str, str]:
    return dict(zip(names, values, strict=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve() / "workspace"
        os.environ["XDG_STATE_HOME"] = folder
        build(root)
        serve = [sys.executable, "-m", "ferrule", "serve", "files", "shell", "--mode", "accept_edits"]
        with running([*serve, "--root", str(root)]) as ours, running([*REFERENCE, str(root)]) as theirs:
            measure(root, caller(Stdio(ours, legacy=True)), caller(Stdio(theirs, legacy=True)))


if __name__ == "__main__":
    main()
