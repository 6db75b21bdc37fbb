"""BM25 over what a tool says of itself."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ferrule.core.tool import Tool
from ferrule.core.words import search_terms

SATURATION, LENGTH_PENALTY = 1.5, 0.75
NAME_WEIGHT, PARAMETER_WEIGHT = 2.0, 0.5


class LexicalIndex:
    def __init__(self, tools: Sequence[Tool]) -> None:
        counts = [*map(_term_counts, tools)]
        lengths = [sum(each.values()) for each in counts]
        average = sum(lengths) / max(len(tools), 1) or 1
        spread = Counter(term for each in counts for term in each)
        rarity = {term: math.log(1 + (len(tools) - n + 0.5) / (n + 0.5)) for term, n in spread.items()}
        self._size = len(tools)
        self._weights: dict[str, list[tuple[int, float]]] = {term: [] for term in spread}
        for position, (terms, length) in enumerate(zip(counts, lengths, strict=True)):
            damping = SATURATION * (1 - LENGTH_PENALTY + LENGTH_PENALTY * length / average)
            for term, count in terms.items():
                self._weights[term].append((position, rarity[term] * count / (count + damping)))

    def scores(self, query: str) -> list[float]:
        """For each tool in order. Zero means that it shares no term with the query."""
        scores = [0.0] * self._size
        for term in dict.fromkeys(search_terms(query)):
            for position, weight in self._weights.get(term, ()):
                scores[position] += weight
        return scores


def _term_counts(tool: Tool) -> dict[str, float]:
    counts: dict[str, float] = {}
    parameters = " ".join(_parameter_texts(tool.schema))
    for text, weight in ((tool.name, NAME_WEIGHT), (tool.description, 1), (parameters, PARAMETER_WEIGHT)):
        for term in search_terms(text):
            counts[term] = counts.get(term, 0) + weight
    return counts


def _parameter_texts(schema: Any) -> Iterator[str]:
    properties = schema.get("properties")
    for name, each in properties.items() if isinstance(properties, dict) else ():
        yield name
        if isinstance(each, dict):
            yield f"{each.get('description') or ''} {each.get('enum') or ''}"
