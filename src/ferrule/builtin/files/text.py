"""These pure functions show and edit a file's text. Edits work on bytes, to preserve all other bytes."""

import re
from bisect import bisect_left
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from ferrule import ToolError
from ferrule.builtin.files import invisible

PAGE_LINES = 2000
MAX_DIFF_LINES = 1000
NEAREST_LINES = 40


def is_binary(data: bytes) -> bool:
    """Return whether data looks binary. The test is cheap, since a search applies it to every file."""
    return data.find(0, 0, 8192) >= 0 and not data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))


def plain_text(data: bytes) -> bytes:
    """Return the data with LF line ends and no byte order mark."""
    if data.find(b"\r") >= 0:
        data = data.replace(b"\r", b"\n") if _ends_lines_with_cr(data) else _with_lf(data)
    return data.removeprefix(BOM_UTF8)


def _ends_lines_with_cr(data: bytes) -> bool:
    return b"\r" in data and b"\n" not in data


def lines_of(data: bytes) -> list[str]:
    text = plain_text(data).decode(errors="replace")
    return text.removesuffix("\n").split("\n") if text else []


def numbered(lines: list[str], first: int) -> str:
    pieces = [""] * (2 * len(lines))
    pieces[::2], pieces[1::2] = _labels(first, max(len(lines), PAGE_LINES))[: len(lines)], lines
    return "".join(pieces)[1:]


@lru_cache(maxsize=4)
def _labels(first: int, count: int) -> list[str]:
    """Return line-number labels.

    They are cached because formatting them takes a third of a small read, and most reads start at line 1.
    """
    return [f"\n{number}\t" for number in range(first, first + count)]


def in_style_of(old: bytes, content: str) -> bytes:
    """Return new content with the byte order mark and line ends of the file that it replaces."""
    data = content.encode()
    if old.count(b"\r\n") * 2 > old.count(b"\n"):
        data = _with_lf(data).replace(b"\n", b"\r\n")
    elif _ends_lines_with_cr(old):
        data = _with_lf(data).replace(b"\n", b"\r")
    return BOM_UTF8 + data.removeprefix(BOM_UTF8) if old.startswith(BOM_UTF8) else data


def replace(data: bytes, old_string: str, new_string: str, everywhere: bool) -> tuple[bytes, int]:
    """Return the edited file and the number of replacements, or raise `ToolError`. LF matches CRLF."""
    if _ends_lines_with_cr(data):
        edited, count = replace(data.replace(b"\r", b"\n"), old_string, new_string, everywhere)
        return edited.replace(b"\n", b"\r"), count
    plain, old, new = _with_lf(data), _with_lf(old_string.encode()), _with_lf(new_string.encode())
    if old == new:
        but = " but for line ends, and a file keeps its own" * (old_string != new_string)
        raise ToolError(f"old_string and new_string are the same{but}.")
    starts = _find(plain, old, everywhere)
    # Only the part that differs is rewritten, so the lines around it keep their own endings.
    head, tail = _shared_ends(old, new)
    new = new[head : len(new) - tail]
    line_ends = re.finditer(b"\r\n", data) if len(plain) < len(data) else ()
    crlf = [match.start() - count for count, match in enumerate(line_ends)]
    pieces, done, line_end = [], 0, -1
    for start in starts:
        begin, end = (each + bisect_left(crlf, each) for each in (start + head, start + len(old) - tail))
        if line_end < begin:
            line_end = data.find(b"\n", begin) % (len(data) + 1)
            is_crlf = data.endswith(b"\r\n", 0, data.rfind(b"\n", 0, line_end + 1) + 1)
        pieces += [data[done:begin], new.replace(b"\n", b"\r\n") if is_crlf else new]
        done = end
    return b"".join([*pieces, data[done:]]), len(starts)


def _shared_ends(one: Sequence[object], other: Sequence[object]) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix, which do not overlap."""
    head, tail, shorter = 0, 0, min(len(one), len(other))
    while head < shorter and one[head] == other[head]:
        head += 1
    while head + tail < shorter and one[-1 - tail] == other[-1 - tail]:
        tail += 1
    return head, tail


def _with_lf(data: bytes) -> bytes:
    # Searching for one byte is many times faster than searching for two.
    return data.replace(b"\r\n", b"\n") if b"\r" in data else data


def _find(plain: bytes, old: bytes, everywhere: bool) -> list[int]:
    starts = [plain.find(old)]
    if starts[0] < 0:
        lines = lines_of(plain)
        hint = invisible.explain_text(lines, old.decode()) or _nearest(lines, lines_of(old))
        raise ToolError(f"old_string is not in the file. {hint}")
    if not everywhere and (second := plain.find(old, starts[0] + 1)) > 0:
        first, second = (plain.count(b"\n", 0, each) + 1 for each in (starts[0], second))
        raise ToolError(
            f"old_string occurs {max(2, plain.count(old))} times, first at lines {first} and {second}. "
            "Include more of the text around it, or set replace_all."
        )
    while (start := plain.find(old, starts[-1] + len(old))) > 0:
        starts.append(start)
    return starts


def _nearest(lines: list[str], wanted: list[str]) -> str:
    """Return a hint that shows the passage most similar to the wanted text.

    Each word that a line shares with the wanted text votes for where that text starts. Rare words count most.
    """
    words = re.compile(r"\w{1,4}").findall
    places = {word: place for place, line in enumerate(wanted) for word in words(line.lower())}
    shared = [places.keys() & words(line[:1000].lower()) for line in lines[:200_000]]
    frequency = Counter(word for each in shared for word in each)
    votes: dict[int, float] = {}
    for number, each in enumerate(shared):
        for word in sorted(each):
            start = max(0, number - places[word])
            votes[start] = votes.get(start, 0) + 1 / frequency[word]
    if not votes:
        return "Nothing in it is similar."
    start = max(votes, key=votes.__getitem__)
    shown = [line[:1000] for line in lines[start : start + min(len(wanted), NEAREST_LINES)]]
    listing = f"The nearest text, with line numbers, is:\n{numbered(shown, start + 1)}"
    if unseen := invisible.named("".join(shown)):
        return f"{listing}\n[It holds invisible characters: {unseen}.]"
    return listing


def diff(before: list[str], after: list[str]) -> str:
    """Return a diff for a person to approve. A long diff is truncated, with a note that says so."""
    lines = diff_lines(before, after)
    if len(lines) > MAX_DIFF_LINES:
        lines[MAX_DIFF_LINES:] = [f"[{len(lines) - MAX_DIFF_LINES:,} more lines are not shown]"]
    return "\n".join(lines)


def diff_lines(before: list[str], after: list[str]) -> list[str]:
    from difflib import unified_diff

    head, tail = (max(0, each - 3) for each in _shared_ends(before, after))
    before, after = before[head : len(before) - tail], after[head : len(after) - tail]
    if len(before) + len(after) > 4 * MAX_DIFF_LINES:  # Aligning them could take minutes.
        return [f"+{line}" for line in after] + [f"-{line}" for line in before]
    hunks = list(unified_diff(before, after, lineterm=""))[2:]
    return ["@@" if line.startswith("@@") else line for line in hunks]
