"""This module implements `list_files` and `glob`, and chooses the files that `grep` searches.

All three omit paths that may not be read.
"""

import os
from collections.abc import Iterable
from itertools import islice
from typing import Annotated

from msgspec import Meta

from ferrule import Context, Result, ToolError
from ferrule.builtin.files import invisible
from ferrule.workspace import paths
from ferrule.workspace.access import Access
from ferrule.workspace.paths import Place
from ferrule.workspace.walk import glob_matcher, walk, without_surrogates

MAX_LIMIT = 100_000
DEFAULT_NAMES = 1000
NAMES_SCHEMA = {"type": "array", "items": {"type": "string"}}

Limit = Annotated[int, Meta(ge=1, le=MAX_LIMIT)]
Pattern = Annotated[str, Meta(min_length=1, max_length=4000)]


def list_files(ctx: Context, path: str = ".", limit: Limit | None = None) -> Result:
    """List one folder. Folders end in `/`. To look deeper, use glob.

    Args:
        path: Relative to the workspace.
        limit: The most names to give. By default 1000, or all in a script.
    """
    place = _locate_folder(path, ctx)
    access = Access.of(ctx)
    try:
        names = sorted(os.listdir(place.path))
    except OSError as error:
        raise ToolError(f"Cannot list {place.name}: {error.strerror}.") from None
    prefix = _prefix(place)
    visible = (_with_slash_if_folder(name, place) for name in names if not access.hides(prefix + name))
    return _listing(visible, limit, "The folder is empty.", ctx)


def glob(
    ctx: Context, pattern: Pattern, path: str = ".", include_ignored: bool = False, limit: Limit | None = None
) -> Result:
    """Find files by name.

    Args:
        pattern: Such as `**/*.py` or `src/*.{js,ts}`. Only `**` crosses folders.
        path: The folder that the pattern starts from.
        include_ignored: Look also in what .gitignore leaves out.
        limit: The most names to give. By default 1000, or all in a script.
    """
    place = _locate_folder(path, ctx)
    access = Access.of(ctx)
    matches = glob_matcher(_relative_glob(pattern, place))
    prefix = _prefix(place)
    names = walk(place.path, include_ignored, ctx, include_links=True)
    visible = (prefix + name for name in names if matches(name) and not access.hides(prefix + name))
    return _listing(visible, limit, "No files match.", ctx)


def files_under(folder: Place, globs: list[str], include_ignored: bool, ctx: Context) -> list[str]:
    """Return the files under a folder that the globs select, relative to the workspace.

    A glob may start from the folder or from the workspace. One that starts with `!` leaves files out.
    """
    prefix = _prefix(folder)

    def matching(names: list[str], glob: str) -> set[str]:
        matches = glob_matcher(glob)
        return {name for name in names if matches(name) or (prefix and matches(prefix + name))}

    wanted = [_as_in_gitignore(glob, folder) for glob in globs if not glob.startswith("!")]
    unwanted = [_as_in_gitignore(glob[1:], folder) for glob in globs if glob.startswith("!")]
    names = walk(folder.path, include_ignored, ctx)
    if wanted:
        names = sorted({name for glob in wanted for name in matching(names, glob)})
    for glob in unwanted:
        # A trailing `/**` matches the file of that name, and all in a folder of that name.
        left_out = matching(names, glob.removesuffix("/**") + "/**")
        names = [name for name in names if name not in left_out]
    return [prefix + name for name in names]


def effective_limit(limit: int | None, default: int, ctx: Context) -> int:
    """Return how many results to give. The default keeps a model's text short, so a script is exempt."""
    if limit is not None:
        return limit
    return MAX_LIMIT if ctx.in_script else default


def note_on_limit(count: str, limit: int | None, ctx: Context) -> str:
    """Return the note that ends a truncated result.

    A script does not see the note, so raise `ToolError` instead unless the script set the limit itself.
    """
    if ctx.in_script and limit is None:
        raise ToolError(f"There are more than {MAX_LIMIT:,} results. Narrow the search, or pass limit.")
    return f"[Stopped at {count}. Narrow the search, or raise limit.]"


def _listing(names: Iterable[str], limit: int | None, text_if_empty: str, ctx: Context) -> Result:
    most = effective_limit(limit, DEFAULT_NAMES, ctx)
    found = list(islice(names, most + 1))
    lines = found[:most]
    if len(found) > most:
        lines.append(note_on_limit(f"{most:,}", limit, ctx))
    # Only a script gets a list. Any other caller's may be cut short, and only the text would say so.
    value = [without_surrogates(name) for name in found[:most]] if ctx.in_script else None
    return Result("\n".join(lines) or text_if_empty, value=value)


def _locate_folder(path: str, ctx: Context) -> Place:
    invisible.require_exact_name(paths.locate(path, ctx), ctx)
    return paths.locate_folder(path, ctx)


def _with_slash_if_folder(name: str, parent: Place) -> str:
    return f"{name}/" if os.path.isdir(os.path.join(parent.path, name)) else name


def _prefix(folder: Place) -> str:
    return "" if folder.name == "." else f"{folder.name}/"


def _relative_glob(glob: str, folder: Place) -> str:
    glob = glob.removeprefix(os.path.join(folder.path, ""))
    if glob.startswith("/") or ".." in glob.split("/"):
        raise ToolError(f"The glob {glob!r} leaves the folder that is searched, {folder.name}.")
    return glob


def _as_in_gitignore(glob: str, folder: Place) -> str:
    """Expand a glob: with no slash it matches in any folder, and with a trailing slash it is a folder."""
    if "/" not in glob:
        return f"**/{glob}"
    if glob.endswith("/"):
        return _relative_glob(glob, folder) + "**"
    return _relative_glob(glob, folder)
