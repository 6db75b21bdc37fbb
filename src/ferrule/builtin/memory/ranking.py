"""This module finds the best notes for a query, in a time that does not grow with the number of notes.

The database's own ranking scores every note that has a common word. Here the candidates are only the newest
notes that have each word, and the newest that have all the words. BM25 scores the most promising of them.
"""

import math
from collections import Counter, defaultdict

from ferrule import search_terms
from ferrule.builtin.memory.notes import Note, heading_term
from ferrule.builtin.memory.store import Filter, Store
from ferrule.system import bm25

NOTES_PER_TERM = 1000
MAX_TERMS = 32
EXTRA_CANDIDATES = 40
SATURATION = 1.2


def search(store: Store, query: str, filter: Filter, limit: int) -> list[Note]:
    """Return the notes that best match a query, best first."""
    terms = search_terms(query) or search_terms(query, stop_words=True)
    ids_by_term = {}
    for term in list(dict.fromkeys(terms))[:MAX_TERMS]:
        if ids := store.ids_with([term], filter, NOTES_PER_TERM):
            ids_by_term[term] = ids
    rarity = {term: math.log(1 + NOTES_PER_TERM / len(ids)) for term, ids in ids_by_term.items()}
    notes = store.fetch(_candidates(store, filter, ids_by_term, rarity, limit + EXTRA_CANDIDATES))
    scores = bm25.Index([Counter(note.terms()) for note in notes], rarity, SATURATION).scores(rarity)
    for position, note in enumerate(notes):
        if note.key.casefold() == query.strip().casefold():  # Words alone cannot tell C++ from C#.
            scores[position] = math.inf
    best_first = sorted(range(len(notes)), key=scores.__getitem__, reverse=True)
    return [notes[position] for position in best_first[:limit]]


def _candidates(
    store: Store, filter: Filter, ids_by_term: dict[str, list[int]], rarity: dict[str, float], count: int
) -> list[int]:
    """Return the ids of the notes that have the most and the rarest of the terms."""
    estimates: defaultdict[int, float] = defaultdict(float)
    for term, ids in ids_by_term.items():
        for id in ids:
            estimates[id] += rarity[term]
    if len(estimates) > count:
        # Not all notes can be scored, so those with a term in their key or tags go first.
        for term in ids_by_term:
            for id in store.ids_with([heading_term(term)], filter, EXTRA_CANDIDATES):
                estimates[id] += rarity[term]
    has_common_term = any(len(ids) == NOTES_PER_TERM for ids in ids_by_term.values())
    if has_common_term and len(ids_by_term) > 1:
        # An old note with all the terms may be missing from the newest notes of each one.
        for id in store.ids_with(list(ids_by_term), filter, count):
            estimates[id] = max(estimates[id], sum(rarity.values()))
    return sorted(estimates, key=estimates.__getitem__, reverse=True)[:count]
