"""This module finds the best notes for a query, in a time that does not grow with the number of notes.

The database's own ranking scores every note that has a common word. Here the candidates are only the newest
notes that have each word, and the newest that have all the words. BM25 scores the most promising of them.
"""

import math
from collections import Counter

from ferrule import search_terms
from ferrule.builtin.memory.notes import Note, in_heading
from ferrule.builtin.memory.store import Store, Within
from ferrule.system import bm25

NOTES_PER_TERM = 1000
MAX_TERMS = 32
SHORTLIST = 40
SATURATION = 1.2


def search(store: Store, query: str, within: Within, limit: int) -> list[Note]:
    terms = [*dict.fromkeys(search_terms(query) or search_terms(query, stop_words=True))][:MAX_TERMS]
    holders = {term: ids for term in terms if (ids := store.having([term], within, NOTES_PER_TERM))}
    rarity = {term: math.log(1 + NOTES_PER_TERM / len(ids)) for term, ids in holders.items()}
    promise: dict[int, float] = {}
    for term, ids in holders.items():
        for id in ids:
            promise[id] = promise.get(id, 0) + rarity[term]
    if len(promise) > limit + SHORTLIST:
        for term in holders:
            for id in store.having([in_heading(term)], within, SHORTLIST):
                promise[id] = promise.get(id, 0) + rarity[term]
    if len(holders) > 1 and any(len(ids) == NOTES_PER_TERM for ids in holders.values()):
        for id in store.having([*holders], within, limit + SHORTLIST):
            promise[id] = max(promise.get(id, 0), sum(rarity.values()))
    notes = store.fetch(sorted(promise, key=promise.__getitem__, reverse=True)[: limit + SHORTLIST])
    scores = bm25.Index([Counter(note.terms()) for note in notes], rarity, SATURATION).scores(rarity)
    for position, note in enumerate(notes):
        if note.key.casefold() == query.strip().casefold():  # Words alone cannot tell C++ from C#.
            scores[position] = math.inf
    best_first = sorted(range(len(notes)), key=scores.__getitem__, reverse=True)
    return [notes[position] for position in best_first[:limit]]
