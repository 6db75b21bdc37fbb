"""The files that were written after untrusted input, so that an injected note cannot launder itself.

The list outlives conversations and is shared between processes. Each line is `+` or `-` and a path.
"""

import json
import os
from collections.abc import Iterable
from functools import lru_cache


def untrusted_files() -> frozenset[str]:
    ledger = _ledger()
    try:
        status = os.stat(ledger)
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    return _read(ledger, status.st_mtime_ns, status.st_size)


def mark(paths: Iterable[str]) -> None:
    _append("+", set(paths) - untrusted_files())


def clear(path: str) -> None:
    _append("-", {path} & untrusted_files())


def _append(sign: str, paths: set[str]) -> None:
    if paths:
        os.makedirs(os.path.dirname(_ledger()), mode=0o700, exist_ok=True)
        # The line break comes first, so that a line that was cut short cannot swallow the next.
        with open(_ledger(), "ab", buffering=0) as file:
            file.write("".join(f"\n{sign}{json.dumps(path)}" for path in sorted(paths)).encode())


@lru_cache(maxsize=1)
def _read(ledger: str, *version: int) -> frozenset[str]:
    signs = {}
    with open(ledger, encoding="utf-8-sig") as file:
        for line in file:
            try:
                signs[json.loads(line[1:])] = line[0]
            except ValueError:
                continue
    return frozenset(path for path, sign in signs.items() if sign == "+")


def _ledger() -> str:
    return _ledger_given(os.environ.get("XDG_STATE_HOME"), os.environ.get("HOME"))


@lru_cache(maxsize=1)
def _ledger_given(*environment: str | None) -> str:
    from platformdirs import user_state_dir

    return os.path.join(user_state_dir("ferrule"), "untrusted-files")
