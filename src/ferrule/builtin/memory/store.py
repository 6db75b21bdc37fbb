"""Keep notes in SQLite, or in the PostgreSQL database that replicas share. Only the word index differs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ferrule import ToolError
from ferrule.builtin.memory.notes import Note, fingerprint, heading_term
from ferrule.system.disk import user_folder
from ferrule.system.sql import Connection, SqliteConnection

VERSION = 1
_LOCK_NAME = "ferrule_notes"
_COLUMNS = """space TEXT NOT NULL, key TEXT NOT NULL, category TEXT NOT NULL, untrusted INTEGER NOT NULL,
    note TEXT NOT NULL, UNIQUE (space, key)"""
_INSERT = """INSERT INTO ferrule_notes (space, key, category, untrusted, note) VALUES (?, ?, ?, ?, ?)
    RETURNING id"""
_decode_note = msgspec.json.Decoder(Note).decode


class Filter(NamedTuple):
    """A Filter says which notes a request is about. Only a search looks at the tag."""

    spaces: list[str]
    category: str | None = None
    tag: str | None = None

    def index_terms(self) -> list[str]:
        """Return the terms that the word index holds for a note with this category and tag."""
        return _label_terms(self.category, [self.tag] if self.tag else [])

    def as_sql(self) -> tuple[str, list[str]]:
        """Return a condition on the spaces and the category, and the values for its placeholders."""
        condition = f"space IN ({_placeholders(self.spaces)})"
        if self.category:
            return f"{condition} AND category = ?", [*self.spaces, self.category]
        return condition, self.spaces


def open_store(path: str | os.PathLike[str] | None, database_url: str | None) -> "Store":
    """Open the notes in a file if one is given, or else in the database, or else in the user's folder."""
    if database_url and not path:
        from ferrule.system.postgres import PostgresConnection

        return _PostgresStore(PostgresConnection(database_url))
    file = Path(path).expanduser() if path else user_folder("data") / "memory.sqlite"
    try:
        return _SqliteStore(SqliteConnection(file))
    except SqliteConnection.errors as error:
        raise ToolError(f"The notes in {file} cannot be opened: {error}") from None


class Store(ABC):
    """A Store holds notes and an index of their words. A newer note has a higher id."""

    schema: tuple[str, ...]

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        try:
            version = self._create_tables()
            if version != VERSION:
                raise ToolError(f"The notes are in format {version}, which needs a newer Ferrule.")
        except BaseException:
            connection.close()
            raise

    @abstractmethod
    def ids_with(self, terms: list[str], filter: Filter, limit: int) -> list[int]:
        """Return the ids of the newest notes that have all the terms."""

    @abstractmethod
    def _index(self, id: int, space: str, terms: list[str]) -> None:
        """Add a note's terms to the word index."""

    def save(self, space: str, notes: list[Note]) -> None:
        with self.connection.transaction(_LOCK_NAME):
            for note in notes:
                self._delete(space, note.key)  # A new row has a higher id, which is what makes it newest.
                encoded = msgspec.json.encode(note).decode()
                row = [space, note.key, note.category, int(note.untrusted), encoded]
                [(id,)] = self.connection.execute(_INSERT, row)
                terms = set(note.terms())
                terms.update(map(heading_term, note.heading()))
                terms.update(_label_terms(note.category, note.tags))
                self._index(id, space, list(terms))

    def delete(self, space: str, key: str) -> bool:
        """Delete a note, and return whether there was one."""
        with self.connection.transaction(_LOCK_NAME):
            return self._delete(space, key)

    def fetch(self, ids: list[int]) -> list[Note]:
        """Return the notes that have these ids, newest first."""
        if not ids:
            return []
        query = f"SELECT note FROM ferrule_notes WHERE id IN ({_placeholders(ids)}) ORDER BY id DESC"
        return [_decode_note(note) for (note,) in self.connection.execute(query, ids)]

    def newest(self, filter: Filter, limit: int = 2**62, offset: int = 0) -> list[Note]:
        condition, values = filter.as_sql()
        query = f"SELECT note FROM ferrule_notes WHERE {condition} ORDER BY id DESC LIMIT ? OFFSET ?"
        return [_decode_note(note) for (note,) in self.connection.execute(query, [*values, limit, offset])]

    def categories(self, filter: Filter) -> tuple[dict[str, int], bool]:
        """Return how many notes each category has, and whether any category has only untrusted notes."""
        condition, values = filter.as_sql()
        columns = "category, count(*), min(untrusted)"
        query = f"SELECT {columns} FROM ferrule_notes WHERE {condition} GROUP BY category"
        rows = self.connection.execute(query, values)
        counts = {category: count for category, count, _ in rows}
        return counts, any(all_untrusted for _, _, all_untrusted in rows)

    def _create_tables(self) -> int:
        """Create the tables unless they exist, and return the version of their format."""
        with self.connection.transaction(_LOCK_NAME):
            self.connection.execute(
                "CREATE TABLE IF NOT EXISTS ferrule_notes_version (version INTEGER NOT NULL)"
            )
            rows = self.connection.execute("SELECT version FROM ferrule_notes_version")
            if rows:
                return int(rows[0][0])
            for statement in self.schema:
                self.connection.execute(statement)
            self.connection.execute("INSERT INTO ferrule_notes_version VALUES (?)", [VERSION])
            return VERSION

    def _delete(self, space: str, key: str) -> bool:
        statement = "DELETE FROM ferrule_notes WHERE space = ? AND key = ? RETURNING id"
        return bool(self.connection.execute(statement, [space, key]))


class _SqliteStore(Store):
    schema = (
        f"CREATE TABLE ferrule_notes (id INTEGER PRIMARY KEY, {_COLUMNS})",
        "CREATE INDEX notes_by_category ON ferrule_notes (space, category, untrusted)",
        "CREATE VIRTUAL TABLE ferrule_terms USING fts5 (terms, tokenize = ascii, detail = none)",
        "CREATE TRIGGER unindex AFTER DELETE ON ferrule_notes"
        " BEGIN DELETE FROM ferrule_terms WHERE rowid = old.id; END",
    )

    def ids_with(self, terms: list[str], filter: Filter, limit: int) -> list[int]:
        terms = terms + filter.index_terms()
        alternatives = []
        for space in filter.spaces:
            # A term has only letters and digits, so none can break out of its quotes.
            all_terms = " ".join(f'"{space}{term}"' for term in terms)
            alternatives.append(f"({all_terms})")
        query = "SELECT rowid FROM ferrule_terms WHERE ferrule_terms MATCH ? ORDER BY rowid DESC LIMIT ?"
        return [id for (id,) in self.connection.execute(query, [" OR ".join(alternatives), limit])]

    def _index(self, id: int, space: str, terms: list[str]) -> None:
        # Each term is prefixed with its space, so a search never reads the entries of other callers' notes.
        text = " ".join(space + term for term in terms)
        self.connection.execute("INSERT INTO ferrule_terms (rowid, terms) VALUES (?, ?)", [id, text])


class _PostgresStore(Store):
    schema = (
        f"CREATE TABLE ferrule_notes (id BIGSERIAL PRIMARY KEY, terms TEXT[], {_COLUMNS})",
        "CREATE INDEX ferrule_terms ON ferrule_notes USING gin (terms)",
    )

    def ids_with(self, terms: list[str], filter: Filter, limit: int) -> list[int]:
        condition = "terms @> ?::text[] AND space = ANY(?)"
        query = f"SELECT id FROM ferrule_notes WHERE {condition} ORDER BY id DESC LIMIT ?"
        rows = self.connection.execute(query, [terms + filter.index_terms(), filter.spaces, limit])
        return [id for (id,) in rows]

    def _index(self, id: int, space: str, terms: list[str]) -> None:
        self.connection.execute("UPDATE ferrule_notes SET terms = ? WHERE id = ?", [terms, id])


def _label_terms(category: str | None, tags: Sequence[str]) -> list[str]:
    """Return a term for a category and for each tag. They are hashed, since a term must be one word."""
    labels = [f"tag {tag}" for tag in tags]
    if category:
        labels.append(f"category {category}")
    return [fingerprint(label) for label in labels]


def _placeholders(values: Sequence[object]) -> str:
    return ", ".join(["?"] * len(values))
