"""This module implements `grep`."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from msgspec import Meta, Struct, to_builtins

from ferrule import Context, Result, ToolError
from ferrule.builtin.files import invisible, search, text
from ferrule.builtin.files.encoded import TextFile
from ferrule.builtin.files.search import Limit, Pattern
from ferrule.system.decoding import DecodingError, decode
from ferrule.workspace import paths, provenance
from ferrule.workspace.access import Access
from ferrule.workspace.paths import Place
from ferrule.workspace.scan import HardLinks
from ferrule.workspace.sensitive import is_git_copy
from ferrule.workspace.walk import compile_pattern, without_surrogates

DEFAULT_MATCHES = 200
MAX_LINE_BYTES = 500
MAX_SCRIPT_CHARACTERS = 50_000_000
FIRST_READ_BYTES = 65_536

_LINE_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "line": {"type": "integer"},
        "text": {"type": "string"},
        "is_context": {"type": "boolean"},
    },
    "required": ["path", "line", "text"],
}
VALUE_SCHEMA = {"anyOf": [{"type": "array", "items": _LINE_SCHEMA}, search.NAMES_SCHEMA]}


class Line(Struct, omit_defaults=True):
    """A Line is a line that matches, or a line of context near one."""

    path: str
    line: int
    text: str
    is_context: bool = False


def grep(
    ctx: Context,
    pattern: Pattern,
    path: str = ".",
    glob: Pattern | list[Pattern] | None = None,
    ignore_case: bool = False,
    literal: bool = False,
    context: Annotated[int, Meta(ge=0, le=100)] = 0,
    files_only: bool = False,
    include_ignored: bool = False,
    limit: Limit | None = None,
) -> Result:
    """Search text files, and show the lines that match as `path:number:text`.

    Args:
        pattern: A regular expression for one line, in RE2 syntax: no lookaround or backreferences.
        path: A folder or a file.
        glob: Only files that match, such as `*.py` or `src/**`. One that starts with `!` leaves files out.
        ignore_case: Match upper and lower case alike.
        literal: The pattern is plain text.
        context: How many lines to show before and after each match.
        files_only: Give only the paths of the files.
        include_ignored: Search also what .gitignore leaves out.
        limit: The most matches to give. By default 200, or all in a script.
    """
    regex = _compile(pattern, literal, ignore_case)
    globs = [glob] if isinstance(glob, str) else glob
    place = paths.locate(path, ctx)
    names = _files_to_search(place, globs or [], include_ignored, ctx)
    if globs and all(map(Access.of(ctx).hides, names)):
        return Result(f"No files match the glob {' '.join(globs)}", value=[] if ctx.in_script else None)

    most = search.effective_limit(limit, DEFAULT_MATCHES, ctx)
    found = _Findings(context, files_only, ctx)
    for name, data in _matching_files(regex, names, place, ctx):
        if data is None:
            found.add_unsearched(name)
            continue
        room = most - found.match_count
        matches = list(islice(_matches_in(data, regex), 1 if files_only else room + 1))
        found.add(name, data, dict(matches[:room]))
        if len(matches) > room:
            found.notes.append(search.note_on_limit(f"{most:,} matches", limit, ctx))
            break
    if not found.match_count and ("\n" in pattern or (not literal and "\\n" in pattern)):
        found.notes.append("[A pattern is matched against one line at a time.]")
    return found.result()


class _Findings:
    """_Findings collects the matches of one search, and makes its result."""

    def __init__(self, context: int, files_only: bool, ctx: Context) -> None:
        self.match_count = 0
        self.notes: list[str] = []
        self._context = context
        self._files_only = files_only
        self._ctx = ctx
        self._names: list[str] = []
        self._lines: list[Line] = []
        self._characters = 0

    def add(self, name: str, data: bytes, matches: dict[int, int]) -> None:
        """Add a file's matches, each given as a line's index and the byte offset of the match in it."""
        if not matches:
            return
        self.match_count += len(matches)
        self._names.append(name)
        if self._files_only:
            return
        path = without_surrogates(name)
        lines = data.removesuffix(b"\n").split(b"\n", max(matches) + self._context + 1)
        for index in _with_context(list(matches), self._context, len(lines)):
            content = lines[index]
            if not self._ctx.in_script:
                content = _excerpt(content, matches.get(index, 0))
            self._lines.append(Line(path, index + 1, content.decode(errors="replace"), index not in matches))
            self._characters += len(content)
        if self._ctx.in_script and self._characters > MAX_SCRIPT_CHARACTERS:
            raise ToolError(f"The lines have over {MAX_SCRIPT_CHARACTERS:,} characters. Narrow the search.")

    def add_unsearched(self, name: str) -> None:
        problem = f"{name} was not searched: it is unreadable or over {paths.MAX_BYTES:,} bytes."
        if self._ctx.in_script:  # A script would not see a note.
            raise ToolError(f"{problem} Leave it out with a glob that starts with `!`.")
        self.notes.append(f"[{problem}]")

    def result(self) -> Result:
        shown = self._names if self._files_only else self._show_lines()
        root = self._ctx.root
        untrusted = [name for name in self._names if provenance.is_untrusted(os.path.normpath(root / name))]
        return Result(
            "\n".join((shown or ["No matches."]) + self.notes),
            value=self._script_value() if self._ctx.in_script else None,
            untrusted=bool(untrusted),
            origin=" ".join(untrusted[:3]),
        )

    def _script_value(self) -> object:
        if self._files_only:
            return [without_surrogates(name) for name in self._names]
        return to_builtins(self._lines)

    def _show_lines(self) -> list[str]:
        shown: list[str] = []
        expected_next = None
        for line in self._lines:
            if self._context and shown and (line.path, line.line) != expected_next:
                shown.append("--")
            separator = "-" if line.is_context else ":"
            shown.append(f"{line.path}{separator}{line.line}{separator}{line.text}")
            expected_next = (line.path, line.line + 1)
        return shown


def _compile(pattern: str, literal: bool, ignore_case: bool) -> Any:
    import re2

    if literal:
        pattern = re2.escape(pattern)
    return compile_pattern(f"(?m){pattern}", "pattern", case_sensitive=not ignore_case, never_nl=True)


def _files_to_search(place: Place, globs: list[str], include_ignored: bool, ctx: Context) -> list[str]:
    invisible.require_exact_name(place, ctx)
    if os.path.isdir(place.path):
        return search.files_under(place, globs, include_ignored, ctx)
    data = paths.read(place)
    if text.is_binary(data) and not _utf16_as_utf8(data):
        raise ToolError(f"{place.name} is not text: it is binary.")
    return [place.name]


def _matching_files(
    regex: Any, names: list[str], searched: Place, ctx: Context
) -> Iterator[tuple[str, bytes | None]]:
    """Yield the name and text of each file that matches and may be shown. Unreadable text is None."""
    root = os.path.join(ctx.root, "")
    access = Access.of(ctx)
    hard_links = HardLinks(access)
    for name in names:
        if ctx.cancelled:
            return
        data = _searchable_text(root + name)
        if data == b"" or (data is not None and regex.search(data) is None):
            continue
        # Few files match, so checking a file's access only now saves most of the checks.
        # A file that the call named itself has been authorized already.
        if name == searched.name or not (
            is_git_copy(name) or access.hides(name) or hard_links.hidden_name(name)
        ):
            yield name, data


def _searchable_text(path: str) -> bytes | None:
    """Return a file's text as UTF-8 with LF line ends, or empty bytes if the file is binary.

    Return None if the file is unreadable or over the size limit.
    """
    try:
        descriptor = os.open(path, paths.READ_FLAGS)
        try:
            data = os.read(descriptor, FIRST_READ_BYTES)
            looks_binary = text.is_binary(data)
            if looks_binary and not text.may_be_utf16(data):
                return b""
            if len(data) == FIRST_READ_BYTES:
                size = os.fstat(descriptor).st_size
                if size > paths.MAX_BYTES:
                    return None
                # Reading the start again is quicker than joining it to the rest, which copies the file.
                os.lseek(descriptor, 0, os.SEEK_SET)
                data = os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    if looks_binary:
        data = _utf16_as_utf8(data)
    elif not data.isascii() and not _is_utf8(data):
        # Bytes that stay invalid are replaced, since no pattern would match them, not even a dot.
        data = TextFile.of(path, data).utf8.decode(errors="replace").encode()
    return text.plain_text(data)


def _utf16_as_utf8(data: bytes) -> bytes:
    """Return the text of UTF-16 without a BOM, as `read_file` shows it, or empty bytes for other data."""
    if not text.may_be_utf16(data):
        return b""
    try:
        decoded = decode(data)
    except DecodingError:
        return b""
    return decoded.text.encode() if decoded.encoding.startswith("utf-16") else b""


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _matches_in(data: bytes, regex: Any) -> Iterator[tuple[int, int]]:
    """Yield the index of each line that matches, and the byte offset of the match in that line."""
    end = len(data) - 1 if data.endswith(b"\n") else len(data)
    index = 0
    position = 0
    while position <= end:
        match = regex.search(data, position, end)
        if match is None:
            return
        start = match.start()
        index += data.count(b"\n", position, start)
        line_start = data.rfind(b"\n", 0, start) + 1
        yield index, start - line_start
        line_end = data.find(b"\n", start)
        if line_end < 0:
            return
        index += 1
        position = line_end + 1


def _with_context(indexes: list[int], context: int, line_count: int) -> Iterator[int]:
    """Yield some line indexes and those near them, in order and each once."""
    next_new = 0
    for index in indexes:
        yield from range(max(next_new, index - context), min(line_count, index + context + 1))
        next_new = index + context + 1


def _excerpt(line: bytes, match_offset: int) -> bytes:
    """Return a line, or the part of a long line that is near its match."""
    if len(line) <= MAX_LINE_BYTES:
        return line
    start = max(0, match_offset - MAX_LINE_BYTES // 2)
    excerpt = line[start : start + MAX_LINE_BYTES]
    if start > 0:
        excerpt = b"[...]" + excerpt
    if start + MAX_LINE_BYTES < len(line):
        excerpt += b"[...]"
    return excerpt
