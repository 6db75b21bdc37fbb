"""Finding the files under a folder, as git would see them, and matching them to globs."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ferrule.core.context import Context
from ferrule.core.errors import ToolError
from ferrule.policy.globs import path_pattern

_UNDECODED = re.compile("[\udc80-\udcff]")


def walk(folder: str, include_ignored: bool, ctx: Context, links: bool = False) -> list[str]:
    """The sorted paths of the regular files under a folder, relative to it. Links are never followed."""
    kept = _kept(folder, not include_ignored, ctx)
    # rignore gives no file types, and listing each folder again is quicker than asking about each file.
    found, waiting = [], [folder]
    while waiting and not ctx.cancelled:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                # It also has no verdict on a name that is not UTF-8.
                if entry.path in kept or _UNDECODED.search(entry.path):
                    if entry.is_file(follow_symlinks=False) or (links and entry.is_symlink()):
                        found.append(entry.path)
                    elif entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
    skip = len(os.path.join(folder, ""))
    return sorted([path[skip:].replace(os.sep, "/") for path in found])


def _kept(folder: str, honour: bool, ctx: Context) -> set[str]:
    import rignore

    start = Path(folder)
    in_repository = any((each / ".git").exists() for each in (start, *start.parents))
    walker = rignore.walk(
        start,
        ignore_hidden=False,
        read_ignore_files=honour,
        read_git_ignore=honour,
        read_global_git_ignore=honour,
        read_git_exclude=honour,
        read_parents_ignores=in_repository or start != ctx.root,
        require_git=in_repository,
        overrides=["!.git"],
    )
    kept: set[str] = set()
    while not ctx.cancelled:
        with suppress(OSError, ValueError):  # One bad entry does not end the walk.
            size = len(kept)
            kept.update(map(str, islice(walker, 1000)))
            if len(kept) == size:
                break
    return kept


def glob_matcher(glob: str) -> Callable[[str], bool]:
    if glob.count("{") > glob.count("}") + glob.count("[{]") + glob.count("\\{"):
        raise ToolError(f"The glob {glob!r} is not valid: a brace is never closed.")
    fullmatch = compile_pattern(f"(?s){path_pattern(glob.removeprefix('./'))}", f"glob {glob!r}").fullmatch
    # Most names fail on their ending, which is far quicker to test.
    ending = re.split(r"[]*?}/\\]", glob)[-1]
    return lambda name: name.endswith(ending) and bool(fullmatch(os.fsencode(name)))


def compile_pattern(pattern: str, what: str, **settings: bool) -> Any:
    """A pattern for bytes. It comes from the model, so matching has to take linear time."""
    import re2

    options = re2.Options()
    for name, value in {"log_errors": False, "never_capture": True, **settings}.items():
        setattr(options, name, value)
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ToolError(f"The {what} is not valid: {os.fsdecode(error.args[0])}") from None
