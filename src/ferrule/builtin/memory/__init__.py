"""The memory skill keeps notes that outlast a conversation."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, to_builtins

from ferrule import Context, Result, Skill, ToolError, Verdict, allow, ask
from ferrule.builtin.memory.notes import Filter, Note, Scope, goose_folder, read_goose_notes, space_of

if TYPE_CHECKING:
    from ferrule.builtin.memory.store import Store

_NO_NUL = r"^[^\x00]*$"
Key = Annotated[str, Meta(min_length=1, max_length=500, pattern=_NO_NUL)]
Label = Annotated[str, Meta(min_length=1, max_length=200, pattern=_NO_NUL)]
Limit = Annotated[int, Meta(ge=1, le=1000)]
ScopeOrAll = Literal["project", "global", "all"]


def skill(path: str | os.PathLike[str] | None = None) -> Skill:
    """Return the skill.

    Its notes are in `path`, or else in the database that replicas share, or else in the user's data folder.
    """
    memory = Skill("memory", "Notes that last between conversations")
    tools = _Tools(path)
    memory.lifespan(lambda: closing(tools))
    memory.tool(tools.memory_upsert, idempotent=True)
    memory.tool(tools.memory_forget, destructive=True, idempotent=True)
    for reader in (tools.memory_search, tools.memory_list, tools.memory_export):
        memory.tool(reader, read_only=True, private=True)
    memory.tool(tools.memory_import_goose, idempotent=True, permission=_may_import)
    return memory


def _may_import(arguments: dict[str, Any], ctx: Context) -> Verdict:
    """Allow an import from Goose's own folder, unless the project's is a link. Any other folder asks."""
    scope = arguments["scope"]
    folder = _import_folder(arguments["folder"], scope, ctx).resolve()
    if not arguments["folder"] and (scope == "global" or folder == ctx.root / goose_folder("project")):
        return allow()
    return ask(f"it reads the files in {folder}")


def _import_folder(given: str | Path | None, scope: Scope, ctx: Context) -> Path:
    return ctx.root / Path(given or goose_folder(scope)).expanduser()


class _Tools:
    """_Tools holds the tools and the store that they share, which is opened at first use."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = path
        self._store: Store | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._store:
            self._store.connection.close()
            self._store = None

    @contextmanager
    def _open(self, ctx: Context) -> Iterator["Store"]:
        from ferrule.builtin.memory.store import open_store

        with self._lock:
            if self._store and not self._store.connection.is_alive():
                self.close()
            if self._store is None:
                self._store = open_store(self._path, ctx.database)
            try:
                yield self._store
            except self._store.connection.errors as error:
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
            store.save(space_of(scope, ctx), [Note(key, content, category, tags, scope, ctx.tainted)])
        return f"Saved {key!r} in {scope} memory."

    def memory_search(
        self,
        ctx: Context,
        query: Annotated[str, Meta(max_length=10_000)],
        limit: Limit = 10,
        category: Label | None = None,
        tag: Label | None = None,
        scope: ScopeOrAll = "all",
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
            return _result(search(store, query, _filter(scope, ctx, category, tag), limit))

    def memory_list(
        self,
        ctx: Context,
        category: Label | None = None,
        scope: ScopeOrAll = "all",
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
        filter = _filter(scope, ctx, category)
        with self._open(ctx) as store:
            counts, has_untrusted_category = store.categories(filter)
            result = _result(store.newest(filter, limit, offset), categories=counts)
        return result.replace(untrusted=result.untrusted or has_untrusted_category)

    def memory_forget(self, ctx: Context, key: Key, scope: Scope = "project") -> str:
        """Delete one saved note.

        Args:
            key: The note's key.
            scope: The scope that it was saved in.
        """
        with self._open(ctx) as store:
            if not store.delete(space_of(scope, ctx), key):
                raise ToolError(f"There is no note {key!r} in {scope} memory.")
        return f"Forgot {key!r}."

    def memory_export(self, ctx: Context, scope: ScopeOrAll = "all") -> Result:
        """Give every saved note as JSON.

        Args:
            scope: Which notes to export.
        """
        with self._open(ctx) as store:
            return _result(store.newest(_filter(scope, ctx)), version=1)

    def memory_import_goose(self, ctx: Context, scope: Scope = "project", folder: Path | None = None) -> str:
        """Import the memories that Goose saved as `<category>.txt` files. It is safe to repeat.

        Args:
            scope: Goose's memories of this project, or its global ones.
            folder: Where they are, if not in Goose's own folder.
        """
        notes = read_goose_notes(_import_folder(folder, scope, ctx), scope, ctx.tainted)
        with self._open(ctx) as store:
            store.save(space_of(scope, ctx), notes)
        return f"Imported {len(notes)} notes into {scope} memory."


def _filter(scope: ScopeOrAll, ctx: Context, category: str | None = None, tag: str | None = None) -> Filter:
    scopes: list[Scope] = ["project", "global"] if scope == "all" else [scope]
    return Filter([space_of(scope, ctx) for scope in scopes], category, tag)


def _result(notes: list[Note], **fields: Any) -> Result:
    """Return notes as a result, which is untrusted if any of them is."""
    untrusted = [note.key for note in notes if note.untrusted]
    origin = f"the note {untrusted[0]}" if untrusted else ""
    return Result(value={**fields, "notes": to_builtins(notes)}, untrusted=bool(untrusted), origin=origin)
