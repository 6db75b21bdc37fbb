"""Show the calls in an audit file, oldest first."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from typing import get_args

import msgspec

from ferrule.cli.options import DONE, FAILED
from ferrule.cli.output import print_table, print_text
from ferrule.core.data import preview, to_text
from ferrule.core.errors import SetupError
from ferrule.core.verdict import Effect
from ferrule.ext.audit import FORMAT, Entry, Outcome
from ferrule.runtime.approval_prompt import printable

_HEADINGS = "time", "caller", "tool", "verdict", "outcome", "ms", "taint", "arguments"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the file that --audit wrote")
    parser.add_argument("--tool", metavar="GLOB", default="*", help="only calls of these tools")
    parser.add_argument("--caller", metavar="GLOB", default="*", help="only these callers, by id or name")
    parser.add_argument("--verdict", choices=get_args(Effect), help="only calls with this verdict")
    parser.add_argument("--outcome", choices=get_args(Outcome), help="only calls that ended this way")
    parser.add_argument("--since", type=_parse_time, metavar="WHEN", help="an age such as 2h, or an ISO time")
    parser.add_argument("--last", type=int, metavar="N", help="only the last N that match")
    parser.add_argument("--json", action="store_true", help="print the matching lines as JSON")


def run(options: Namespace) -> int:
    if options.last is not None and options.last < 0:
        raise SetupError("--last takes a count.")
    unreadable: list[str] = []
    matching = (entry for entry in _read(options.file, unreadable) if _matches(entry, options))
    entries = matching if options.last is None else deque(matching, options.last)
    if options.json:
        for entry in entries:
            print_text(to_text(entry))
    else:
        print_table(_HEADINGS, map(_row, entries))
    if unreadable:
        print(f"ferrule: lines left out: {len(unreadable)}. The first is {unreadable[0]}", file=sys.stderr)
    return FAILED if unreadable else DONE


def _read(path: str, unreadable: list[str]) -> Iterator[Entry]:
    """Yield a file's entries, and add to `unreadable` a description of each line that is not one."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield _entry(line)
                except UnicodeError:
                    unreadable.append(f"line {number}: it is not UTF-8 text")
                # A line that was cut short by a full disk must not hide the others.
                except ValueError as error:
                    unreadable.append(f"line {number}: {error}")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None


def _entry(line: str) -> Entry:
    entry = msgspec.json.decode(line, type=Entry)
    if entry.version != FORMAT:
        raise ValueError(f"it has format {entry.version}, and this Ferrule reads {FORMAT}")
    return entry


def _matches(entry: Entry, options: Namespace) -> bool:
    caller_names = [name for name in (entry.caller, entry.caller_name) if name is not None]
    return (
        fnmatchcase(entry.tool, options.tool)
        and any(fnmatchcase(name, options.caller) for name in caller_names)
        and options.verdict in (None, entry.verdict)
        and options.outcome in (None, entry.outcome)
        and (options.since is None or entry.time.astimezone() >= options.since)
    )


def _row(entry: Entry) -> list[str]:
    taint = ", ".join(sorted({label.kind for label in entry.taint})) or "-"
    time = f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}"
    duration = f"{entry.duration_ms:.1f}"
    caller = f"{printable(entry.caller_name)} ({entry.caller})" if entry.caller_name else entry.caller
    return [
        time,
        caller,
        entry.tool,
        _verdict(entry),
        entry.outcome,
        duration,
        taint,
        preview(entry.arguments),
    ]


def _verdict(entry: Entry) -> str:
    text = entry.verdict or "-"
    if entry.rule:
        text += f" by {entry.rule}"
    elif entry.step and entry.step != "tool":
        text += f" by {entry.step}"
    if entry.approval:
        text += f" ({entry.approval})"
    return text


def _parse_time(text: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise ArgumentTypeError("write an age such as 90s, 15m, 2h or 7d, or an ISO 8601 time") from None
