"""Find the files under a folder, as git would see them, and match their names against globs."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ferrule.core.context import Context
from ferrule.core.data import without_surrogates
from ferrule.core.errors import ToolError
from ferrule.policy.globs import path_pattern

# A name that is not UTF-8 has surrogates, which a built-in skill must escape to give the name as data.
__all__ = ["compile_pattern", "glob_matcher", "walk", "without_surrogates"]

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_ENTRIES_BETWEEN_CHECKS = 1000


def walk(folder: str, include_ignored: bool, ctx: Context, include_links: bool = False) -> list[str]:
    """Return the sorted paths of the files under a folder, relative to it. Links are never followed."""
    unignored = None if include_ignored else _unignored_paths(folder, ctx)
    # rignore gives no file types, and listing each folder again is quicker than asking about each file.
    found = []
    folders = [folder]
    while folders and not ctx.cancelled:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                path = entry.path
                # rignore also fails on a path that is not UTF-8, so such a path is kept.
                if unignored is not None and path not in unignored and not _NOT_UTF8.search(path):
                    continue
                if entry.name == ".git":
                    continue
                if entry.is_file(follow_symlinks=False) or (include_links and entry.is_symlink()):
                    found.append(path)
                elif entry.is_dir(follow_symlinks=False):
                    folders.append(path)
    prefix_length = len(os.path.join(folder, ""))
    return sorted([path[prefix_length:].replace(os.sep, "/") for path in found])


def _unignored_paths(folder: str, ctx: Context) -> set[str]:
    """Return the absolute paths under a folder that no `.gitignore` or `.ignore` file leaves out."""
    start = Path(folder)
    if any((parent / ".git").exists() for parent in (start, *start.parents)):
        return _walk_unignored(start, ctx, read_parents_ignores=True, require_git=True)
    if not any(map(_has_ignore_file, ctx.root.parents)):
        return _walk_unignored(start, ctx, read_parents_ignores=True, require_git=False)

    # Outside a repository, an ignore file above the workspace has nothing to do with it. rignore reads those
    # of all parent folders or of none, so it meets the workspace's own by walking down from the root.
    def is_off_the_way(path: Path) -> bool:
        return not (path.is_relative_to(start) or start.is_relative_to(path))

    options = {"read_parents_ignores": False, "require_git": False}
    if start != ctx.root:
        paths = _walk_unignored(ctx.root, ctx, should_exclude_entry=is_off_the_way, **options)
        if folder in paths:  # Otherwise the folder is itself ignored, but the call has asked for it.
            return paths
    return _walk_unignored(start, ctx, **options)


def _walk_unignored(start: Path, ctx: Context, **options: Any) -> set[str]:
    import rignore

    walker = rignore.walk(start, ignore_hidden=False, overrides=["!.git"], **options)
    paths: set[str] = set()
    while not ctx.cancelled:
        with suppress(OSError, ValueError):  # One bad entry does not end the walk.
            count_before = len(paths)
            paths.update(map(str, islice(walker, _ENTRIES_BETWEEN_CHECKS)))
            if len(paths) == count_before:
                break
    return paths


def _has_ignore_file(folder: Path) -> bool:
    return os.path.exists(folder / ".gitignore") or os.path.exists(folder / ".ignore")


def glob_matcher(glob: str) -> Callable[[str], bool]:
    """Return a function that tells whether a relative path matches a glob. Raise `ToolError` if invalid."""
    literal_braces = glob.count("[{]") + glob.count("\\{")
    if glob.count("{") - literal_braces > glob.count("}"):
        raise ToolError(f"The glob {glob!r} is not valid: a brace is never closed.")
    regex = compile_pattern(f"(?s){path_pattern(glob.removeprefix('./'))}", f"glob {glob!r}")
    # Most names fail on the text after the last wildcard, which is far quicker to test.
    ending = re.split(r"[]*?}/\\]", glob)[-1]

    def matches(name: str) -> bool:
        # Bytes that are not UTF-8 are replaced, since no wildcard would match them.
        return name.endswith(ending) and regex.fullmatch(name.encode(errors="replace")) is not None

    return matches


def compile_pattern(pattern: str, description: str, **settings: bool) -> Any:
    """Return a regular expression for bytes. RE2 matches in linear time, whatever a model has written."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    for name, value in settings.items():
        setattr(options, name, value)
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ToolError(f"The {description} is not valid: {os.fsdecode(error.args[0])}") from None
