"""Notes in SQLite, or in the PostgreSQL database that replicas share. Only the word index differs."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ferrule import ToolError
from ferrule.builtin.memory.notes import Note, fingerprint, in_heading
from ferrule.system.disk import user_folder
from ferrule.system.sqlite import connect, transaction

VERSION = 1
_COLUMNS = """space TEXT NOT NULL, key TEXT NOT NULL, category TEXT NOT NULL, untrusted INTEGER NOT NULL,
    note TEXT NOT NULL, UNIQUE (space, key)"""
_INSERT = """INSERT INTO ferrule_notes (space, key, category, untrusted, note) VALUES (?, ?, ?, ?, ?)
    RETURNING id"""
_encode, _decode = msgspec.json.encode, msgspec.json.Decoder(Note).decode


class Within(NamedTuple):
    """Which notes a request is about. Labels are terms in the word index."""

    spaces: list[str]
    category: str | None
    labels: list[str]


def open_store(path: str | os.PathLike[str] | None, database: str | None) -> "Store":
    if database and not path:
        return _Postgres(database)
    file = Path(path).expanduser() if path else user_folder("data") / "memory.sqlite"
    try:
        return _Sqlite(file)
    except sqlite3.Error as error:
        raise ToolError(f"The notes in {file} cannot be opened: {error}") from None


class Store(ABC):
    errors: type[Exception]
    _connection: Any

    @abstractmethod
    def having(self, terms: list[str], within: Within, limit: int) -> list[int]:
        """The ids of the newest notes that have all the terms."""

    @abstractmethod
    def _index(self, id: int, space: str, terms: list[str]) -> None: ...

    @abstractmethod
    def _writing(self) -> AbstractContextManager[object]:
        """A transaction that other writers wait for."""

    def _run(self, sql: str, values: Sequence[Any] = ()) -> Any:
        return self._connection.execute(sql, values)

    def _set_up(self, *schema: str) -> None:
        with self._writing():
            self._run("CREATE TABLE IF NOT EXISTS ferrule_notes_version (version INTEGER NOT NULL)")
            found = self._run("SELECT version FROM ferrule_notes_version").fetchone()
            if not found:
                for statement in schema:
                    self._run(statement)
                self._run("INSERT INTO ferrule_notes_version VALUES (?)", [VERSION])
        if found and found[0] != VERSION:
            self.close()
            raise ToolError(f"The notes are in format {found[0]}, which needs a newer Ferrule.")

    def is_connected(self) -> bool:
        """A database that has restarted has dropped the connection."""
        try:
            self._run("SELECT 1")
        except self.errors:
            return False
        return True

    def close(self) -> None:
        self._connection.close()

    def within(self, spaces: list[str], category: str | None = None, tag: str | None = None) -> Within:
        return Within(spaces, category, _labels(category, [tag] if tag else []))

    def save(self, space: str, notes: list[Note]) -> None:
        with self._writing():
            for note in notes:
                self._delete(space, note.key)  # A new row has a higher id, which is what makes it newest.
                row = [space, note.key, note.category, int(note.untrusted), _encode(note).decode()]
                [(id,)] = self._run(_INSERT, row).fetchall()
                terms = {*note.terms(), *map(in_heading, note.heading()), *_labels(note.category, note.tags)}
                self._index(id, space, [*terms])

    def delete(self, space: str, key: str) -> bool:
        with self._writing():
            return self._delete(space, key)

    def _delete(self, space: str, key: str) -> bool:
        return bool(self._run("DELETE FROM ferrule_notes WHERE space = ? AND key = ?", [space, key]).rowcount)

    def fetch(self, ids: list[int]) -> list[Note]:
        query = f"SELECT note FROM ferrule_notes WHERE id IN ({_marks(ids)}) ORDER BY id DESC"
        return [_decode(note) for (note,) in self._run(query, ids)] if ids else []

    def newest(self, within: Within, limit: int = 2**62, offset: int = 0) -> list[Note]:
        where, values = _where(within)
        query = f"SELECT note FROM ferrule_notes WHERE {where} ORDER BY id DESC LIMIT ? OFFSET ?"
        return [_decode(note) for (note,) in self._run(query, [*values, limit, offset])]

    def categories(self, within: Within) -> tuple[dict[str, int], bool]:
        """How many notes each category has, and whether one was named only by untrusted notes."""
        where, values = _where(within)
        query = (
            f"SELECT category, count(*), min(untrusted) FROM ferrule_notes WHERE {where} GROUP BY category"
        )
        rows = self._run(query, values).fetchall()
        return {name: count for name, count, _ in rows}, any(untrusted for *_, untrusted in rows)


class _Sqlite(Store):
    errors = sqlite3.Error

    def __init__(self, path: Path) -> None:
        self._connection = connect(path)
        self._set_up(
            f"CREATE TABLE ferrule_notes (id INTEGER PRIMARY KEY, {_COLUMNS})",
            "CREATE INDEX notes_by_category ON ferrule_notes (space, category, untrusted)",
            "CREATE VIRTUAL TABLE ferrule_terms USING fts5 (terms, tokenize = ascii, detail = none)",
            "CREATE TRIGGER unindex AFTER DELETE ON ferrule_notes"
            " BEGIN DELETE FROM ferrule_terms WHERE rowid = old.id; END",
        )

    def having(self, terms: list[str], within: Within, limit: int) -> list[int]:
        # A term is letters and digits alone, so none can break out of its quotes.
        wanted = (" ".join(f'"{space}{term}"' for term in terms + within.labels) for space in within.spaces)
        query = "SELECT rowid FROM ferrule_terms WHERE ferrule_terms MATCH ? ORDER BY rowid DESC LIMIT ?"
        return [id for (id,) in self._run(query, [" OR ".join(f"({each})" for each in wanted), limit])]

    def _index(self, id: int, space: str, terms: list[str]) -> None:
        # With its space in front, a term's list needs no filtering, and others' notes cost nothing.
        text = " ".join(space + term for term in terms)
        self._run("INSERT INTO ferrule_terms (rowid, terms) VALUES (?, ?)", [id, text])

    def _writing(self) -> AbstractContextManager[object]:
        return transaction(self._connection)


class _Postgres(Store):
    def __init__(self, url: str) -> None:
        import psycopg

        self.errors = psycopg.Error
        self._connection = psycopg.connect(url, autocommit=True, connect_timeout=5)
        self._set_up(
            f"CREATE TABLE ferrule_notes (id BIGSERIAL PRIMARY KEY, terms TEXT[], {_COLUMNS})",
            "CREATE INDEX ferrule_terms ON ferrule_notes USING gin (terms)",
        )

    def _run(self, sql: str, values: Sequence[Any] = ()) -> Any:
        return super()._run(sql.replace("?", "%s"), values)

    def having(self, terms: list[str], within: Within, limit: int) -> list[int]:
        where = "terms @> ?::text[] AND space = ANY(?)"
        query = f"SELECT id FROM ferrule_notes WHERE {where} ORDER BY id DESC LIMIT ?"
        return [id for (id,) in self._run(query, [terms + within.labels, within.spaces, limit])]

    def _index(self, id: int, space: str, terms: list[str]) -> None:
        self._run("UPDATE ferrule_notes SET terms = ? WHERE id = ?", [terms, id])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._connection.transaction():
            self._run("SELECT pg_advisory_xact_lock(hashtext('ferrule_notes'))")
            yield


def _labels(category: str | None, tags: Sequence[str]) -> list[str]:
    names = [f"category {category}"] * bool(category) + [f"tag {tag}" for tag in tags]
    return [*map(fingerprint, names)]


def _where(within: Within) -> tuple[str, list[str]]:
    where = f"space IN ({_marks(within.spaces)})"
    if within.category:
        return f"{where} AND category = ?", [*within.spaces, within.category]
    return where, within.spaces


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
