"""This module keeps the index of the notes' words, in the same tables for SQLite and PostgreSQL.

The index holds all that BM25 needs, so a search reads only the notes that it returns. Neither database's own
ranking would do: SQLite's scores every note that has a common word, and PostgreSQL's ignores a word's rarity.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import TypeVar

from msgspec import json

from ferrule.builtin.memory.notes import Filter, Note
from ferrule.system.bm25 import LENGTH_PENALTY
from ferrule.system.sql import Connection

T = TypeVar("T")

SATURATION = 1.2
NOTES_PER_BATCH = 10_000
ROWS_PER_STATEMENT = 500
# A name with a space is never a word, so these totals and the labels can be stored as terms.
_NOTE_COUNT = "all notes"
_TOTAL_LENGTH = "all words"
_ADD_POSTINGS = "INSERT INTO ferrule_memory_postings VALUES {rows}"
_ADD_TO_TOTALS = """INSERT INTO ferrule_memory_totals VALUES {rows}
    ON CONFLICT (term) DO UPDATE SET total = ferrule_memory_totals.total + excluded.total"""
_ADD_ENTRY = "INSERT INTO ferrule_memory_entries VALUES (?, ?, ?)"
_REMOVE_ENTRY = "DELETE FROM ferrule_memory_entries WHERE note = ? RETURNING length, terms"
_REMOVE_POSTINGS = "DELETE FROM ferrule_memory_postings WHERE term IN {terms} AND note = ?"
_REMOVE_UNUSED_TOTALS = "DELETE FROM ferrule_memory_totals WHERE term IN {terms} AND total = 0"


def schema(options: str) -> list[str]:
    """Return the statements that create the index, with a database's own options for a table.

    A posting says how often a note has a term, and how long the note is. A term's total counts its notes.
    A note's entry lists its terms, so that it can be removed even after an upgrade of the stemmer.
    """
    return [
        f"""CREATE TABLE ferrule_memory_postings (term BIGINT NOT NULL, note BIGINT NOT NULL,
            repeats INTEGER NOT NULL, length INTEGER NOT NULL, PRIMARY KEY (term, note)) {options}""",
        f"CREATE TABLE ferrule_memory_totals (term BIGINT PRIMARY KEY, total BIGINT NOT NULL) {options}",
        "CREATE TABLE ferrule_memory_entries (note BIGINT PRIMARY KEY, length INTEGER NOT NULL, terms TEXT)",
    ]


def add(connection: Connection, space: str, notes: dict[int, Note]) -> None:
    """Add notes, which are given by their ids."""
    totals = Counter({_term_id(space, _NOTE_COUNT): len(notes)})
    for ids in _batches(list(notes), NOTES_PER_BATCH):
        postings = []
        for id in ids:
            note = notes[id]
            words = note.terms()
            labels = [_key_label(note.key), *_labels(note.category, note.tags)]
            repeats = Counter([_term_id(space, term) for term in words + labels])
            postings += [(term, id, count, len(words)) for term, count in repeats.items()]
            totals.update(repeats.keys())
            totals[_term_id(space, _TOTAL_LENGTH)] += len(words)
            connection.execute(_ADD_ENTRY, [id, len(words), json.encode(list(repeats)).decode()])
        _insert(connection, _ADD_POSTINGS, postings)
    _insert(connection, _ADD_TO_TOTALS, list(totals.items()))


def remove(connection: Connection, space: str, ids: list[int]) -> None:
    """Remove the notes that have these ids."""
    if not ids:
        return
    totals = Counter({_term_id(space, _NOTE_COUNT): -len(ids)})
    for id in ids:
        [(length, encoded)] = connection.execute(_REMOVE_ENTRY, [id])
        terms = json.decode(encoded)
        for batch in _batches(terms, ROWS_PER_STATEMENT):
            connection.execute(_REMOVE_POSTINGS.format(terms=number_list(batch)), [id])
        totals.subtract(terms)
        totals[_term_id(space, _TOTAL_LENGTH)] -= length
    _insert(connection, _ADD_TO_TOTALS, list(totals.items()))
    for batch in _batches(list(totals), ROWS_PER_STATEMENT):
        connection.execute(_REMOVE_UNUSED_TOTALS.format(terms=number_list(batch)))


class Reader:
    """A Reader answers one search's questions about its terms.

    The counts cover all notes of the filter's spaces. Only the notes that pass the filter get a weight.
    """

    def __init__(self, connection: Connection, filter: Filter, terms: Sequence[str]) -> None:
        self._connection = connection
        self._spaces = filter.spaces
        self._labels = _labels(filter.category, [filter.tag] if filter.tag else [])
        self._totals = self._read_totals([_NOTE_COUNT, _TOTAL_LENGTH, *self._labels, *terms])
        self.frequencies = {term: self._totals[term] for term in terms if self._totals[term]}
        """This is the number of notes that have each term. A term that none has is left out."""
        # Another process may have saved notes between two statements, and a rarity must stay positive.
        self.note_count = max([self._totals[_NOTE_COUNT], *self.frequencies.values()])
        total_length = self._totals[_TOTAL_LENGTH]
        self._average_length = total_length / self.note_count if total_length else 1

    def weights(self, term: str) -> list[tuple[int, float]]:
        """Return the id of each note that has a term, and the term's weight in it, which is below 1."""
        return self._select(term, self._labels)

    def weights_among(self, term: str, ids: list[int]) -> list[tuple[int, float]]:
        """Return the weights of a term in some notes alone, which have passed the filter."""
        weights = []
        for batch in _batches(ids, ROWS_PER_STATEMENT):
            weights += self._select(term, [], f"AND note IN {number_list(batch)}")
        return weights

    def highest_weights(self, term: str, limit: int) -> list[tuple[int, float]]:
        """Return the highest weights of a term. The newest note wins a tie."""
        return self._select(term, self._labels, f"ORDER BY weight DESC, note DESC LIMIT {limit:d}")

    def ids_with_key(self, key: str) -> list[int]:
        """Return the ids of the notes that have a key, in upper or lower case."""
        return [id for id, _ in self._select(_key_label(key), self._labels)]

    def _select(self, term: str, labels: list[str], ending: str = "") -> list[tuple[int, float]]:
        condition = f"term IN {number_list(self._term_ids(term))}"
        for label in labels:
            label_ids = number_list(self._term_ids(label))
            labelled = f"SELECT note FROM ferrule_memory_postings WHERE term IN {label_ids}"
            # Both forms mean the same. Each has SQLite go through the shorter list, and look in the longer.
            if self._totals[label] < self._totals[term]:
                condition += f" AND note IN ({labelled})"
            else:
                condition += f" AND EXISTS ({labelled} AND note = posting.note)"
        query = f"""SELECT note, repeats / (repeats + ? + ? * length) AS weight
            FROM ferrule_memory_postings AS posting WHERE {condition} {ending}"""
        damping = SATURATION * (1 - LENGTH_PENALTY)
        damping_per_word = SATURATION * LENGTH_PENALTY / self._average_length
        return self._connection.execute(query, [damping, damping_per_word])

    def _read_totals(self, terms: Sequence[str]) -> Counter[str]:
        terms_by_id = {id: term for term in terms for id in self._term_ids(term)}
        totals: Counter[str] = Counter()
        for ids in _batches(list(terms_by_id), ROWS_PER_STATEMENT):
            query = f"SELECT term, total FROM ferrule_memory_totals WHERE term IN {number_list(ids)}"
            for id, total in self._connection.execute(query):
                totals[terms_by_id[id]] += total
        return totals

    def _term_ids(self, term: str) -> list[int]:
        return [_term_id(space, term) for space in self._spaces]


def number_list(numbers: Iterable[int]) -> str:
    """Return integers as a list in SQL. PostgreSQL's driver is slow to fill thousands of placeholders."""
    return f"({','.join(map(str, numbers))})"


@lru_cache(maxsize=50_000)
def _term_id(space: str, term: str) -> int:
    """Return a term's number in a space, so a search never reads or counts the notes of other callers."""
    digest = blake2b(f"{space} {term}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _key_label(key: str) -> str:
    return f"key {key.casefold()}"


def _labels(category: str | None, tags: Sequence[str]) -> list[str]:
    labels = [f"tag {tag}" for tag in tags]
    if category:
        labels.append(f"category {category}")
    return labels


def _insert(connection: Connection, statement: str, rows: Sequence[tuple[int, ...]]) -> None:
    """Insert rows in the table's own order, so that each page of it is written once."""
    for batch in _batches(sorted(rows), ROWS_PER_STATEMENT):
        connection.execute(statement.format(rows=",".join(map(number_list, batch))))


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]
