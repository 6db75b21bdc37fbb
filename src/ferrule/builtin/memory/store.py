"""Keep notes in SQLite, or in the PostgreSQL database that replicas share."""

import os
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import msgspec

from ferrule import ToolError
from ferrule.builtin.memory import index
from ferrule.builtin.memory.notes import Filter, Note
from ferrule.system.disk import user_folder
from ferrule.system.sql import Connection, SqliteConnection

VERSION = 2
_LOCK_NAME = "ferrule_notes"
_COLUMNS = """space TEXT NOT NULL, key TEXT NOT NULL, category TEXT NOT NULL, untrusted INTEGER NOT NULL,
    note TEXT NOT NULL, UNIQUE (space, key)"""
_SQLITE_SCHEMA = [
    # An id is never used again, so a search cannot take a new note for one that was just deleted.
    f"CREATE TABLE ferrule_memory (id INTEGER PRIMARY KEY AUTOINCREMENT, {_COLUMNS})",
    "CREATE INDEX ferrule_memory_by_category ON ferrule_memory (space, category, untrusted)",
    *index.schema("WITHOUT ROWID"),
]
_POSTGRES_SCHEMA = [f"CREATE TABLE ferrule_memory (id BIGSERIAL PRIMARY KEY, {_COLUMNS})", *index.schema("")]
_INSERT = """INSERT INTO ferrule_memory (space, key, category, untrusted, note) VALUES (?, ?, ?, ?, ?)
    RETURNING id"""
_decode_note = msgspec.json.Decoder(Note).decode


def open_store(path: str | os.PathLike[str] | None, database_url: str | None) -> "Store":
    """Open the notes in a file if one is given, or else in the database, or else in the user's folder."""
    if database_url and not path:
        from ferrule.system.postgres import PostgresConnection

        return Store(PostgresConnection(database_url), _POSTGRES_SCHEMA)
    file = Path(path).expanduser() if path else user_folder("data") / "memory.sqlite"
    try:
        return Store(SqliteConnection(file), _SQLITE_SCHEMA)
    except SqliteConnection.errors as error:
        raise ToolError(f"The notes in {file} cannot be opened: {error}") from None


class Store:
    """A Store holds notes and an index of their words. A newer note has a higher id."""

    def __init__(self, connection: Connection, schema: list[str]) -> None:
        self.connection = connection
        try:
            with connection.transaction(_LOCK_NAME):
                self._prepare(schema)
        except BaseException:
            connection.close()
            raise

    def save(self, space: str, notes: list[Note]) -> None:
        """Save notes whose keys differ, in place of any that have those keys."""
        with self.connection.transaction(_LOCK_NAME):
            # A new row has a higher id, which is what makes it newest.
            self._delete(space, [note.key for note in notes])
            self._add(space, notes)

    def delete(self, space: str, key: str) -> bool:
        """Delete a note, and return whether there was one."""
        with self.connection.transaction(_LOCK_NAME):
            return self._delete(space, [key])

    def fetch(self, ids: list[int], filter: Filter) -> list[Note]:
        """Return the notes that have these ids, in the same order."""
        if not ids:
            return []
        query = f"SELECT id, space, note FROM ferrule_memory WHERE id IN {index.number_list(ids)}"
        rows = self.connection.execute(query)
        # The index has only hashes, and no collision of two may show another caller's note.
        found = {id: note for id, space, note in rows if space in filter.spaces}
        return [_decode_note(found[id]) for id in ids if id in found]

    def newest(self, filter: Filter, limit: int = 2**62, offset: int = 0) -> list[Note]:
        condition, values = _as_sql(filter)
        query = f"SELECT note FROM ferrule_memory WHERE {condition} ORDER BY id DESC LIMIT ? OFFSET ?"
        return [_decode_note(note) for (note,) in self.connection.execute(query, [*values, limit, offset])]

    def categories(self, filter: Filter) -> tuple[dict[str, int], bool]:
        """Return how many notes each category has, and whether any category has only untrusted notes."""
        condition, values = _as_sql(filter)
        columns = "category, count(*), min(untrusted)"
        query = f"SELECT {columns} FROM ferrule_memory WHERE {condition} GROUP BY category"
        rows = self.connection.execute(query, values)
        counts = {category: count for category, count, _ in rows}
        return counts, any(all_untrusted for _, _, all_untrusted in rows)

    def _prepare(self, schema: list[str]) -> None:
        """Create the tables unless they exist, and move any notes of an earlier format into them."""
        self.connection.execute("CREATE TABLE IF NOT EXISTS ferrule_notes_version (version INTEGER NOT NULL)")
        [(version,)] = self.connection.execute("SELECT max(version) FROM ferrule_notes_version")
        if version == VERSION:
            return
        if version not in (None, 1):
            raise ToolError(f"The notes are in format {version}, which needs a newer Ferrule.")
        for statement in schema:
            self.connection.execute(statement)
        if version == 1:
            self._move_from_format_1()
        self.connection.execute("DELETE FROM ferrule_notes_version")
        self.connection.execute("INSERT INTO ferrule_notes_version VALUES (?)", [VERSION])

    def _move_from_format_1(self) -> None:
        rows = self.connection.execute("SELECT space, note FROM ferrule_notes ORDER BY id")
        # With its tables gone, an earlier release that is still running fails, and saves no unseen note.
        self.connection.execute("DROP TABLE ferrule_notes")
        self.connection.execute("DROP TABLE IF EXISTS ferrule_terms")
        for space, run in groupby(rows, key=itemgetter(0)):
            self._add(space, [_decode_note(note) for _, note in run])

    def _add(self, space: str, notes: list[Note]) -> None:
        notes_by_id = {}
        for note in notes:
            row = [space, note.key, note.category, int(note.untrusted), msgspec.json.encode(note).decode()]
            [(id,)] = self.connection.execute(_INSERT, row)
            notes_by_id[id] = note
        index.add(self.connection, space, notes_by_id)

    def _delete(self, space: str, keys: list[str]) -> bool:
        statement = "DELETE FROM ferrule_memory WHERE space = ? AND key = ? RETURNING id"
        ids = [id for key in keys for (id,) in self.connection.execute(statement, [space, key])]
        index.remove(self.connection, space, ids)
        return bool(ids)


def _as_sql(filter: Filter) -> tuple[str, list[str]]:
    """Return a condition on the spaces and the category, and the values for its placeholders."""
    placeholders = ", ".join(["?"] * len(filter.spaces))
    condition = f"space IN ({placeholders})"
    if filter.category:
        return f"{condition} AND category = ?", [*filter.spaces, filter.category]
    return condition, filter.spaces
