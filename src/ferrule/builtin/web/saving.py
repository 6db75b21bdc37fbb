"""Save a fetched response in the workspace, so that it need not pass through the model."""

import os

from ferrule import Context, Refused, ToolError
from ferrule.workspace import paths, provenance


async def authorize(path: str, url: str, overwrite: bool, ctx: Context) -> paths.Place:
    """Authorize the write as a call of `write_file`, so that no rule on hosts can allow it."""
    place = paths.locate(path, ctx)
    try:
        await ctx.authorize({"path": path, "content": f"[what is fetched from {url}]"}, "write_file")
    except Refused:
        raise
    except ToolError:
        raise ToolError("To save a file, the files skill must be loaded, with its write_file.") from None
    _require_free(place, path, overwrite)
    return place


def save(place: paths.Place, path: str, data: bytes, overwrite: bool, ctx: Context) -> None:
    """Write the file and taint it. The path is checked again, as the fetch may have taken long."""
    if paths.locate(path, ctx) != place:
        raise ToolError(f"{path} now leads to another file than the one that was approved.")
    _require_free(place, path, overwrite)
    # The taint is stored first, so that the file is never without it. `is_edit` preserves it.
    provenance.taint_changed_file(place.path, data)
    paths.write(place, data, ctx, is_edit=True)


def _require_free(place: paths.Place, path: str, overwrite: bool) -> None:
    if path.endswith("/") or os.path.isdir(place.path):
        raise ToolError(f"{path} names a folder. Give the name of a file in it.")
    if os.path.lexists(place.path) and not overwrite:
        raise ToolError(f"{place.name} exists. Choose another name, or pass overwrite=true.")
