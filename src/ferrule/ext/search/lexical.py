"""Lexical search ranks tools with BM25 over their names, descriptions and parameters."""

from collections.abc import Iterator, Sequence

from ferrule.core.data import Json, as_table
from ferrule.core.tool import Tool
from ferrule.core.words import search_terms
from ferrule.system import bm25

SATURATION = 1.5
NAME_WEIGHT = 2.0
PARAMETER_WEIGHT = 0.5
"""A term in a name or a parameter counts this much, where one in the description counts 1."""


class LexicalIndex:
    """A LexicalIndex scores tools by the words that they share with a query."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        documents = [_term_counts(tool) for tool in tools]
        self._index = bm25.Index(documents, bm25.term_rarity(documents), SATURATION)

    def scores(self, query: str) -> list[float]:
        """Return each tool's score, in order. A tool that shares no term with the query scores zero."""
        return self._index.scores(search_terms(query))


def _term_counts(tool: Tool) -> dict[str, float]:
    counts: dict[str, float] = {}
    parameters = " ".join(_parameter_texts(tool.schema))
    for text, weight in ((tool.name, NAME_WEIGHT), (tool.description, 1), (parameters, PARAMETER_WEIGHT)):
        for term in search_terms(text):
            counts[term] = counts.get(term, 0) + weight
    return counts


def _parameter_texts(schema: Json) -> Iterator[str]:
    for name, parameter in as_table(schema.get("properties")).items():
        yield name
        for keyword in ("description", "enum"):
            yield str(as_table(parameter).get(keyword) or "")
