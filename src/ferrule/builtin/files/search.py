"""This module implements `list_files`, `glob` and `grep`. All omit paths that may not be read."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from msgspec import Meta

from ferrule import Context, Result, ToolError
from ferrule.builtin.files import invisible, text
from ferrule.builtin.files.encoded import TextFile
from ferrule.workspace import paths, provenance
from ferrule.workspace.access import Access
from ferrule.workspace.paths import Place
from ferrule.workspace.sensitive import is_git_copy
from ferrule.workspace.survey import HardLinks
from ferrule.workspace.walk import compile_pattern, glob_matcher, walk

Limit = Annotated[int, Meta(ge=1, le=100_000)]
Pattern = Annotated[str, Meta(min_length=1, max_length=4000)]
LINE_BYTES = 500
FIRST_BYTES = 65536


def list_files(ctx: Context, path: str = ".", limit: Limit = 1000) -> str:
    """List one folder. Folders end in `/`. To look deeper, use glob.

    Args:
        path: Relative to the workspace.
        limit: The most names to show.
    """
    place, access = _locate_folder(path, ctx), Access.of(ctx)
    try:
        names = sorted(os.listdir(place.path))
    except OSError as error:
        raise ToolError(f"Cannot list {place.name}: {error.strerror}.") from None
    shown = (name for name in names if not access.hides(_prefix(place) + name))
    labelled = (name + "/" * os.path.isdir(os.path.join(place.path, name)) for name in shown)
    return _listing(labelled, limit) or "The folder is empty."


def glob(
    ctx: Context, pattern: Pattern, path: str = ".", include_ignored: bool = False, limit: Limit = 1000
) -> str:
    """Find files by name.

    Args:
        pattern: Such as `**/*.py` or `src/*.{js,ts}`. Only `**` crosses folders.
        path: The folder that the pattern starts from.
        include_ignored: Look also in what .gitignore leaves out.
        limit: The most names to show.
    """
    place, access = _locate_folder(path, ctx), Access.of(ctx)
    matches, prefix = glob_matcher(_relative(pattern, place)), _prefix(place)
    files = (prefix + each for each in walk(place.path, include_ignored, ctx, links=True) if matches(each))
    return _listing((name for name in files if not access.hides(name)), limit) or "No files match."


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
    limit: Limit = 200,
) -> Result:
    """Search text files, and show the lines that match as `path:number:text`.

    Args:
        pattern: A regular expression for one line, in RE2 syntax: no lookaround or backreferences.
        path: A folder or a file.
        glob: Only files that match, such as `*.py` or `src/**`. One that starts with `!` leaves files out.
        ignore_case: Match upper and lower case alike.
        literal: The pattern is plain text.
        context: How many lines to show before and after each match.
        files_only: Show only the names of the files.
        include_ignored: Search also what .gitignore leaves out.
        limit: The most matches to show.
    """
    import re2

    source = f"(?m){re2.escape(pattern) if literal else pattern}"
    regex = compile_pattern(source, "pattern", case_sensitive=not ignore_case, never_nl=True)
    globs = [glob] if isinstance(glob, str) else glob or []
    place, access = paths.locate(path, ctx), Access.of(ctx)
    invisible.require_exact_name(place, ctx)
    candidates = _candidates(place, globs, include_ignored, ctx)
    if globs and all(map(access.hides, candidates)):
        return Result(f"No files match the glob {' '.join(globs)}")
    top, links = os.path.join(ctx.root, ""), HardLinks(access)
    shown: list[str] = []
    notes, origins, room = [], [], limit
    for name in candidates:
        if ctx.cancelled:
            break
        data = _searchable(top + name)
        is_miss = data is not None and not (data and regex.search(data))
        if is_miss or (name != place.name and _is_withheld(name, access, links)):
            continue
        if data is None:
            notes.append(f"[{name} was not searched: it is unreadable or over {paths.MAX_BYTES:,} bytes.]")
            continue
        hits = dict(islice(_matching_lines(regex, data), 1 if files_only else room + 1))
        is_cut = len(hits) > room
        if is_cut:
            hits.popitem()
        if hits:
            shown += [name] if files_only else _show(name, data, hits, context)
            origins += [name] * provenance.is_untrusted(os.path.normpath(top + name))
            room -= len(hits)
        if is_cut:
            notes.append(f"[Stopped at {limit:,} matches. Narrow the search, or raise limit.]")
            break
    lines = shown[1:] if shown[:1] == ["--"] else shown or ["No matches."]
    return Result("\n".join(lines + notes), untrusted=bool(origins), origin=" ".join(origins[:3]))


def _locate_folder(path: str, ctx: Context) -> Place:
    invisible.require_exact_name(paths.locate(path, ctx), ctx)
    return paths.locate_folder(path, ctx)


def _is_withheld(name: str, access: Access, links: HardLinks) -> bool:
    return is_git_copy(name) or access.hides(name) or bool(links.hidden_name(name))


def _candidates(place: Place, globs: list[str], include_ignored: bool, ctx: Context) -> list[str]:
    if not os.path.isdir(place.path):
        if text.is_binary(paths.read(place)):
            raise ToolError(f"{place.name} is not text: it is binary.")
        return [place.name]
    prefix = _prefix(place)
    names = walk(place.path, include_ignored, ctx)
    wanted = [glob_matcher(_anywhere(each, place)) for each in globs if each[0] != "!"]
    if wanted:
        names = [each for each in names if any(match(each) or match(prefix + each) for match in wanted)]
    for unwanted in (_anywhere(each[1:], place).removesuffix("/**") for each in globs if each[0] == "!"):
        match = glob_matcher(f"{unwanted}/**")
        names = [each for each in names if not match(each) and not match(prefix + each)]
    return [prefix + each for each in names]


def _searchable(path: str) -> bytes | None:
    """Return a file's text with LF line ends, empty bytes if it is binary, or None if it is unreadable.

    A file over the size limit counts as unreadable.
    """
    try:
        descriptor = os.open(path, paths.READ_FLAGS)
        try:
            data = os.read(descriptor, FIRST_BYTES)
            if text.is_binary(data):
                return b""
            if len(data) == FIRST_BYTES:
                size = os.fstat(descriptor).st_size
                if size > paths.MAX_BYTES:
                    return None
                data += os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    if data.isascii():
        return text.plain_text(data)
    # Invalid UTF-8 is replaced, since no pattern would match it, not even a dot.
    return text.plain_text(TextFile.of(path, data).utf8.decode(errors="replace").encode())


def _matching_lines(regex: Any, data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the index of each line that matches, and the byte offset of the match in that line."""
    index, position, end = 0, 0, len(data) - data.endswith(b"\n")
    while position <= end and (match := regex.search(data, position, end)):
        start = match.start()
        index += data.count(b"\n", position, start)
        yield index, start - data.rfind(b"\n", 0, start) - 1
        index, position = index + 1, data.find(b"\n", start) + 1 or end + 1


def _show(name: str, data: bytes, hits: dict[int, int], context: int) -> Iterator[str]:
    lines, done = data.removesuffix(b"\n").split(b"\n", max(hits) + context + 1), -1
    for hit in hits:
        if context and (done < 0 or hit - context > done):
            yield "--"
        for index in range(max(done, hit - context, 0), min(len(lines), hit + context + 1)):
            line, mark = lines[index], ":" if index in hits else "-"
            if len(line) > LINE_BYTES:
                start = max(0, hits.get(index, 0) - LINE_BYTES // 2)
                is_cut = start + LINE_BYTES < len(line)
                line = b"[...]" * (start > 0) + line[start : start + LINE_BYTES] + b"[...]" * is_cut
            yield f"{name}{mark}{index + 1}{mark}{line.decode(errors='replace')}"
        done = hit + context + 1


def _prefix(place: Place) -> str:
    return "" if place.name == "." else f"{place.name}/"


def _relative(glob: str, place: Place) -> str:
    glob = glob.removeprefix(os.path.join(place.path, ""))
    if glob.startswith("/") or ".." in glob.split("/"):
        raise ToolError(f"The glob {glob!r} leaves the folder that is searched, {place.name}.")
    return glob


def _anywhere(glob: str, place: Place) -> str:
    """Return a glob that, as in .gitignore, matches in any folder if it has no slash."""
    return _relative(glob, place) + "**" * glob.endswith("/") if "/" in glob else f"**/{glob}"


def _listing(names: Iterator[str], limit: int) -> str:
    shown = [*islice(names, limit)]
    if next(names, None):
        shown.append(f"[Stopped at {limit:,}. Narrow the search, or raise limit.]")
    return "\n".join(shown)
