"""This module finds the notes with the highest BM25 scores, exactly, without scoring every note.

The method is known as MaxScore. A term adds less than its rarity to a score, so the terms are taken rarest
first. Once the rest together cannot lift a new note among the best, they are looked up only in the notes that
can still get there. That spares reading the long lists of common words.
"""

import heapq
import math
from itertools import accumulate

from ferrule import search_terms
from ferrule.builtin.memory.index import Reader
from ferrule.builtin.memory.notes import Filter, Note
from ferrule.builtin.memory.store import Store
from ferrule.system.bm25 import rarity_of


def search(store: Store, query: str, filter: Filter, limit: int) -> list[Note]:
    """Return the notes that best match a query, best first. The newest note wins a tie."""
    terms = search_terms(query) or search_terms(query, stop_words=True)
    index = Reader(store.connection, filter, terms)
    scores = _best_scores(index, limit)
    for id in index.ids_with_key(query.strip()):  # Words alone cannot tell C++ from C#.
        scores[id] = math.inf
    best_first = sorted(scores, key=lambda id: (scores[id], id), reverse=True)
    return store.fetch(best_first[:limit], filter)


def _best_scores(index: Reader, limit: int) -> dict[int, float]:
    """Return the scores, by id, of the `limit` best notes and of any that tie with them."""
    terms = sorted(index.frequencies, key=lambda term: (index.frequencies[term], term))
    if len(terms) == 1:
        return dict(index.highest_weights(terms[0], limit))
    rarities = [rarity_of(index.frequencies[term], index.note_count) for term in terms]
    # The most that a note can still gain, from each term on.
    possible_gains = reversed(list(accumulate(reversed(rarities))))
    scores: dict[int, float] = {}
    leaders: list[int] = []
    to_beat = 0.0
    for term, rarity, possible_gain in zip(terms, rarities, possible_gains, strict=True):
        if possible_gain > to_beat:
            weights = index.weights(term)
        else:
            scores = _at_least(to_beat - possible_gain, scores)
            weights = index.weights_among(term, list(scores))
        for id, weight in weights:
            scores[id] = scores.get(id, 0.0) + rarity * weight
        challengers = [id for id, _ in weights if scores[id] > to_beat]
        leaders = heapq.nlargest(limit, {*leaders, *challengers}, key=scores.__getitem__)
        if len(leaders) == limit:
            to_beat = scores[leaders[-1]]
    return _at_least(to_beat, scores)


def _at_least(minimum: float, scores: dict[int, float]) -> dict[int, float]:
    return {id: score for id, score in scores.items() if score >= minimum}
