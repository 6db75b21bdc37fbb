"""These pure functions show and edit a file's text. Edits work on bytes, to preserve all other bytes."""

import re
from bisect import bisect_left
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, getincrementaldecoder
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from ferrule import ToolError
from ferrule.builtin.files import invisible

PAGE_LINES = 2000
MAX_DIFF_LINES = 1000
NEAREST_LINES = 40


def is_binary(data: bytes) -> bool:
    """Return whether data looks binary. The test is cheap, since a search applies it to every file."""
    return data.find(0, 0, 8192) >= 0 and not data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))


def may_be_utf16(data: bytes) -> bool:
    """Return whether data that looks binary starts like UTF-16 without a BOM. Few binary files do."""
    start = data[:8192]
    if b"\0\0\0" in start:
        return False
    for encoding in ("utf-16-le", "utf-16-be"):
        with suppress(UnicodeDecodeError):
            getincrementaldecoder(encoding)().decode(start)
            return True
    return False


def plain_text(data: bytes) -> bytes:
    """Return the data with LF line ends and no BOM."""
    if data.find(b"\r") >= 0:
        data = data.replace(b"\r", b"\n") if _ends_lines_with_cr(data) else _with_lf(data)
    return data.removeprefix(BOM_UTF8)


def _ends_lines_with_cr(data: bytes) -> bool:
    return b"\r" in data and b"\n" not in data


def lines_of(data: bytes) -> list[str]:
    text = plain_text(data).decode(errors="replace")
    return text.removesuffix("\n").split("\n") if text else []


def numbered(lines: list[str], first: int) -> str:
    """Return lines as one text, each after its number and a tab."""
    # Interleaving by slices is several times faster than formatting each line.
    pieces = [""] * (2 * len(lines))
    pieces[::2] = _labels(first, max(len(lines), PAGE_LINES))[: len(lines)]
    pieces[1::2] = lines
    return "".join(pieces).removeprefix("\n")


@lru_cache(maxsize=4)
def _labels(first: int, count: int) -> list[str]:
    """Return line-number labels.

    They are cached because formatting them takes a third of a small read, and most reads start at line 1.
    """
    return [f"\n{number}\t" for number in range(first, first + count)]


def in_style_of(old: bytes, content: str) -> bytes:
    """Return new content with the BOM and line ends of the file that it replaces."""
    data = content.encode()
    if old.count(b"\r\n") * 2 > old.count(b"\n"):
        data = _with_lf(data).replace(b"\n", b"\r\n")
    elif _ends_lines_with_cr(old):
        data = _with_lf(data).replace(b"\n", b"\r")
    if old.startswith(BOM_UTF8):
        return BOM_UTF8 + data.removeprefix(BOM_UTF8)
    return data


def replace(data: bytes, old_string: str, new_string: str, everywhere: bool) -> tuple[bytes, int]:
    """Return the edited file and the number of replacements, or raise `ToolError`. LF matches CRLF."""
    if _ends_lines_with_cr(data):
        edited, count = replace(data.replace(b"\r", b"\n"), old_string, new_string, everywhere)
        return edited.replace(b"\n", b"\r"), count
    if old_string == new_string:
        raise ToolError("old_string and new_string are the same.")
    old = _with_lf(old_string.encode())
    new = _with_lf(new_string.encode())
    if old == new:
        raise ToolError("old_string and new_string are the same but for line ends, and a file keeps its own.")
    starts = _find(_with_lf(data), old, everywhere)
    # Only the part that differs is rewritten, so the lines around it keep their own endings.
    head, tail = _shared_ends(old, new)
    ranges = [(start + head, start + len(old) - tail) for start in starts]
    return _splice(data, ranges, new[head : len(new) - tail]), len(starts)


def _splice(data: bytes, ranges: list[tuple[int, int]], new: bytes) -> bytes:
    """Put new text in place of some ranges, with the line ends of the line in which each range starts.

    The ranges are positions in the data as it would be with LF line ends.
    """
    crlf_positions = []
    if b"\r" in data:
        crlf_positions = [match.start() - count for count, match in enumerate(re.finditer(b"\r\n", data))]
    pieces = []
    copied_up_to = 0
    line_end = -1
    for begin, end in ranges:
        # Each earlier CRLF moves a position one byte further.
        begin += bisect_left(crlf_positions, begin)
        end += bisect_left(crlf_positions, end)
        if line_end < begin:  # A long line with many ranges is scanned only once.
            line_end = data.find(b"\n", begin)
            if line_end < 0:
                line_end = len(data)
            # A last line with no line end follows the line before it.
            is_crlf = data.endswith(b"\r\n", 0, data.rfind(b"\n", 0, line_end + 1) + 1)
        pieces.append(data[copied_up_to:begin])
        pieces.append(new.replace(b"\n", b"\r\n") if is_crlf else new)
        copied_up_to = end
    pieces.append(data[copied_up_to:])
    return b"".join(pieces)


def _shared_ends(one: Sequence[object], other: Sequence[object]) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix, which do not overlap."""
    shorter = min(len(one), len(other))
    head = 0
    tail = 0
    while head < shorter and one[head] == other[head]:
        head += 1
    while head + tail < shorter and one[-1 - tail] == other[-1 - tail]:
        tail += 1
    return head, tail


def _with_lf(data: bytes) -> bytes:
    # Searching for one byte is many times faster than searching for two.
    return data.replace(b"\r\n", b"\n") if b"\r" in data else data


def _find(plain: bytes, old: bytes, everywhere: bool) -> list[int]:
    """Return where a text occurs. Raise `ToolError` if it does not, or is ambiguous without `everywhere`."""
    starts = [plain.find(old)]
    if starts[0] < 0:
        lines = lines_of(plain)
        hint = invisible.explain_text(lines, old.decode()) or _nearest(lines, lines_of(old))
        raise ToolError(f"old_string is not in the file. {hint}")
    second_start = plain.find(old, starts[0] + 1)
    if second_start >= 0 and not everywhere:
        first = plain.count(b"\n", 0, starts[0]) + 1
        second = plain.count(b"\n", 0, second_start) + 1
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
    wanted_line_of = {word: index for index, line in enumerate(wanted) for word in words(line.lower())}
    shared_by_line = [wanted_line_of.keys() & words(line[:1000].lower()) for line in lines[:200_000]]
    frequency = Counter(word for shared in shared_by_line for word in shared)
    votes: dict[int, float] = {}
    for index, shared in enumerate(shared_by_line):
        for word in sorted(shared):
            start = max(0, index - wanted_line_of[word])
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

    # The lines that both share at either end are left out, apart from three lines of context.
    head, tail = (max(0, length - 3) for length in _shared_ends(before, after))
    before = before[head : len(before) - tail]
    after = after[head : len(after) - tail]
    if len(before) + len(after) > 4 * MAX_DIFF_LINES:  # Aligning them could take minutes.
        return [f"+{line}" for line in after] + [f"-{line}" for line in before]
    hunks = list(unified_diff(before, after, lineterm=""))[2:]
    return ["@@" if line.startswith("@@") else line for line in hunks]
