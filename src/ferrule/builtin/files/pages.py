"""Split a file's text into pages of numbered lines. A late page takes no longer than an early one."""

from bisect import bisect_left
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ferrule import ToolError
from ferrule.builtin.files import text

# A page stays below the length at which the runtime cuts a result, so all of it reaches the model.
PAGE_BYTES = 40_000
BLOCK_BYTES = 16_384


class Position(NamedTuple):
    line: int
    column: int = 1
    """The column counts bytes of UTF-8, not characters."""

    def __str__(self) -> str:
        if self.column == 1:
            return f"offset {self.line}"
        return f"offset {self.line}, column {self.column}"


START = Position(1)


class Pages:
    """Pages gives any page of one version of a text file."""

    def __init__(self, utf8: bytes) -> None:
        self._data = text.plain_text(utf8)

    @cached_property
    def whole_text(self) -> str:
        return self._data.decode(errors="replace")

    def page(self, start: Position, limit: int) -> tuple[str, Position | None]:
        """Return up to `limit` numbered lines, and where the next page starts if there is one."""
        if not self._data:
            return "[The file is empty.]", None
        begin = self._index_of(start)
        end = begin + PAGE_BYTES
        is_last = end >= len(self._data)
        if not is_last:
            end = self._data.rfind(b"\n", begin, end) + 1
            if not end:
                return self._part_of_line(start, begin)
        lines = self._data[begin:end].decode(errors="replace").removesuffix("\n").split("\n")
        shown = text.numbered(lines[:limit], start.line)
        if len(shown) > PAGE_BYTES:  # The line numbers have made it too long. At least one line stays.
            last_line_end = shown.rfind("\n", 0, PAGE_BYTES)
            shown = shown[:last_line_end] if last_line_end > 0 else shown.partition("\n")[0]
        count = shown.count("\n") + 1
        if is_last and count == len(lines):
            return shown, None
        next_start = Position(start.line + count)
        return f"{shown}\n[{self._line_count:,} lines in all. Go on at {next_start}.]", next_start

    def lines_from(self, start: Position, limit: int | None) -> str:
        """Return `limit` lines, or all that are left, with no line numbers and no bound on their length."""
        if start == START and limit is None:
            return self.whole_text
        begin = self._index_of(start)
        end = len(self._data)
        if limit is not None and start.line + limit <= self._line_count:
            end = self._index_of(Position(start.line + limit))
        return self._data[begin:end].decode(errors="replace")

    def _part_of_line(self, start: Position, begin: int) -> tuple[str, Position]:
        end = begin + PAGE_BYTES
        for _ in range(3):  # Avoid splitting a character. UTF-8 continuation bytes start with the bits 10.
            if self._data[end] >> 6 == 0b10:
                end -= 1
        next_start = Position(start.line, start.column + end - begin)
        part = self._data[begin:end].decode(errors="replace")
        return f"{start.line}\t{part}\n[This line is longer. Go on at {next_start}.]", next_start

    def _index_of(self, position: Position) -> int:
        if position == START:
            return 0
        if position.line > self._line_count:
            raise ToolError(f"The file has only {self._line_count:,} lines.")
        block = max(0, bisect_left(self._lines_before_block, position.line - 1) - 1)
        line_start = block * BLOCK_BYTES
        for _ in range(position.line - 1 - self._lines_before_block[block]):
            line_start = self._data.index(b"\n", line_start) + 1
        index = line_start + position.column - 1
        if index >= len(self._data) or self._data.find(b"\n", line_start, index) >= 0:
            raise ToolError(f"Line {position.line} ends before column {position.column}.")
        return index

    @cached_property
    def _lines_before_block(self) -> list[int]:
        """Return how many lines end before each block of the file, so that a line is found quickly."""
        starts = range(0, len(self._data), BLOCK_BYTES)
        counts = (self._data.count(b"\n", start, start + BLOCK_BYTES) for start in starts)
        return list(accumulate(counts, initial=0))

    @property
    def _line_count(self) -> int:
        line_ends = self._lines_before_block[-1]
        return line_ends if self._data.endswith(b"\n") else line_ends + 1
