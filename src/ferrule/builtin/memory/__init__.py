"""Notes that outlast a conversation."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, to_builtins

from ferrule import Context, Result, Skill, ToolError, Verdict, allow, ask
from ferrule.builtin.memory.notes import Note, Scope, goose_folder, read_goose_notes, spaces

if TYPE_CHECKING:
    from ferrule.builtin.memory.store import Store

_NO_NUL = r"^[^\x00]*$"
Key = Annotated[str, Meta(min_length=1, max_length=500, pattern=_NO_NUL)]
Label = Annotated[str, Meta(min_length=1, max_length=200, pattern=_NO_NUL)]
Limit = Annotated[int, Meta(ge=1, le=1000)]
Where = Literal["project", "global", "all"]


def skill(path: str | os.PathLike[str] | None = None) -> Skill:
    """The notes are in `path`, or else in the database that replicas share, or in the user's data folder."""
    memory, tools = Skill("memory", "Notes that last between conversations"), _Tools(path)
    memory.lifespan(lambda: closing(tools))
    memory.tool(tools.memory_upsert, idempotent=True)
    memory.tool(tools.memory_forget, destructive=True, idempotent=True)
    for reader in (tools.memory_search, tools.memory_list, tools.memory_export):
        memory.tool(reader, read_only=True, private=True)
    memory.tool(tools.memory_import_goose, idempotent=True, permission=_may_import)
    return memory


def _may_import(args: dict[str, Any], ctx: Context) -> Verdict:
    folder = (ctx.root / Path(args["folder"] or goose_folder(args["scope"])).expanduser()).resolve()
    is_gooses = not args["folder"] and (
        args["scope"] == "global" or folder == ctx.root / goose_folder("project")
    )
    return allow() if is_gooses else ask(f"it reads the files in {folder}")


class _Tools:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = path
        self._store: Store | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._store:
            self._store.close()
            self._store = None

    @contextmanager
    def _open(self, ctx: Context) -> Iterator["Store"]:
        from ferrule.builtin.memory.store import open_store

        with self._lock:
            if self._store and not self._store.is_connected():
                self.close()
            self._store = self._store or open_store(self._path, ctx.database)
            try:
                yield self._store
            except self._store.errors as error:
                raise ToolError(f"The memory store failed: {error}") from None

    def memory_upsert(
        self,
        ctx: Context,
        key: Key,
        content: Annotated[str, Meta(max_length=100_000, pattern=_NO_NUL)],
        category: Label = "general",
        tags: Annotated[tuple[Label, ...], Meta(max_length=50)] = (),
        scope: Scope = "project",
    ) -> str:
        """Save a note for later conversations. A note with the same key and scope is replaced.

        Args:
            key: A short name for the note, such as "test-command".
            content: What to remember.
            category: A group for the note, such as "preferences".
            tags: More words to find it by.
            scope: "project" for this workspace alone, or "global" for all of them.
        """
        with self._open(ctx) as store:
            store.save(spaces(ctx, scope)[0], [Note(key, content, category, tags, scope, ctx.tainted)])
        return f"Saved {key!r} in {scope} memory."

    def memory_search(
        self,
        ctx: Context,
        query: Annotated[str, Meta(max_length=10_000)],
        limit: Limit = 10,
        category: Label | None = None,
        tag: Label | None = None,
        scope: Where = "all",
    ) -> Result:
        """Find saved notes by their words, best first.

        Args:
            query: Words to look for, in any language. It has no special syntax.
            limit: The most notes to return.
            category: Only notes of this category.
            tag: Only notes with this tag.
            scope: Which notes to search.
        """
        from ferrule.builtin.memory.ranking import search

        with self._open(ctx) as store:
            return _shown(search(store, query, store.within(spaces(ctx, scope), category, tag), limit))

    def memory_list(
        self,
        ctx: Context,
        category: Label | None = None,
        scope: Where = "all",
        limit: Limit = 50,
        offset: Annotated[int, Meta(ge=0, le=10**9)] = 0,
    ) -> Result:
        """List saved notes, newest first, with the number in each category.

        Args:
            category: Only notes of this category.
            scope: Which notes to list.
            limit: The most notes to return.
            offset: How many to skip.
        """
        with self._open(ctx) as store:
            within = store.within(spaces(ctx, scope), category)
            counts, has_untrusted_name = store.categories(within)
            result = _shown(store.newest(within, limit, offset), categories=counts)
        return result.replace(untrusted=result.untrusted or has_untrusted_name)

    def memory_forget(self, ctx: Context, key: Key, scope: Scope = "project") -> str:
        """Delete one saved note.

        Args:
            key: The note's key.
            scope: The scope that it was saved in.
        """
        with self._open(ctx) as store:
            if not store.delete(spaces(ctx, scope)[0], key):
                raise ToolError(f"There is no note {key!r} in {scope} memory.")
        return f"Forgot {key!r}."

    def memory_export(self, ctx: Context, scope: Where = "all") -> Result:
        """Give every saved note as JSON.

        Args:
            scope: Which notes to export.
        """
        with self._open(ctx) as store:
            return _shown(store.newest(store.within(spaces(ctx, scope))), version=1)

    def memory_import_goose(self, ctx: Context, scope: Scope = "project", folder: Path | None = None) -> str:
        """Import the memories that Goose saved as `<category>.txt` files. It is safe to repeat.

        Args:
            scope: Goose's memories of this project, or its global ones.
            folder: Where they are, if not in Goose's own folder.
        """
        notes = read_goose_notes(ctx.root / (folder or goose_folder(scope)).expanduser(), scope, ctx.tainted)
        with self._open(ctx) as store:
            store.save(spaces(ctx, scope)[0], notes)
        return f"Imported {len(notes)} notes into {scope} memory."


def _shown(notes: list[Note], **more: Any) -> Result:
    untrusted = [note.key for note in notes if note.untrusted]
    origin = f"the note {untrusted[0]}" if untrusted else ""
    return Result(value={**more, "notes": to_builtins(notes)}, untrusted=bool(untrusted), origin=origin)
