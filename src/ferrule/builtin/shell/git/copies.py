"""Where git keeps the text of a file, so that `git show` counts as opening that file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ferrule.builtin.shell.git.store import Store


def objects_of(path: str) -> Iterator[str]:
    """Yield a file's loose object, and the packs that were written after the file and so may hold it."""
    file = Path(path)
    git_folder = next(
        (folder / ".git" for folder in file.parents if (folder / ".git/objects").is_dir()), None
    )
    if git_folder is None:
        return
    store = Store(str(git_folder))
    with suppress(OSError):
        blob = store.id_of(path)
        yield str(store.path / blob[:2] / blob[2:])
        written = file.stat().st_mtime_ns
        yield from (str(pack) for pack in store.path.glob("pack/*.pack") if pack.stat().st_ctime_ns > written)
