"""This module scores documents with BM25, for tool search and for the memory skill."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

LENGTH_PENALTY = 0.75
"""This is BM25's `b`, which sets how much a document's length counts against it."""

TermCounts = Mapping[str, float]
"""TermCounts say how often each term occurs in one document."""


class Index:
    """An Index holds the BM25 weight of each term in each document.

    Only the terms in `rarity` are indexed. `saturation` is BM25's `k1`: the higher it is, the more a
    repeated term adds.
    """

    def __init__(
        self, documents: Sequence[TermCounts], rarity: Mapping[str, float], saturation: float
    ) -> None:
        lengths = [sum(counts.values()) for counts in documents]
        average = sum(lengths) / len(lengths) if any(lengths) else 1
        self._size = len(documents)
        self._weights: dict[str, list[tuple[int, float]]] = {term: [] for term in rarity}
        for position, (counts, length) in enumerate(zip(documents, lengths, strict=True)):
            damping = saturation * (1 - LENGTH_PENALTY + LENGTH_PENALTY * length / average)
            for term in counts.keys() & rarity.keys():
                count = counts[term]
                self._weights[term].append((position, rarity[term] * count / (count + damping)))

    def scores(self, terms: Iterable[str]) -> list[float]:
        """Return each document's score, in order. A document that has none of the terms scores zero."""
        scores = [0.0] * self._size
        for term in dict.fromkeys(terms):
            for position, weight in self._weights.get(term, ()):
                scores[position] += weight
        return scores


def term_rarity(documents: Sequence[TermCounts]) -> dict[str, float]:
    """Return the inverse document frequency of every term in the documents."""
    frequencies = Counter(term for counts in documents for term in counts)
    return {term: rarity_of(frequency, len(documents)) for term, frequency in frequencies.items()}


def rarity_of(frequency: int, document_count: int) -> float:
    """Return the inverse document frequency of a term that `frequency` of the documents have."""
    return math.log(1 + (document_count - frequency + 0.5) / (frequency + 0.5))
