"""Find the tools that suit a query, among those that a caller can use."""

import heapq
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import islice
from typing import Literal

from ferrule.core.context import Context
from ferrule.core.errors import ToolError, require_extra
from ferrule.core.masking import log
from ferrule.core.tool import Tool
from ferrule.core.transform import Toolset
from ferrule.ext.search.lexical import LexicalIndex
from ferrule.runtime.dispatcher import running_call
from ferrule.runtime.upstreams import wait_for_upstreams

Ranking = Literal["lexical", "semantic"]
_SEMANTIC_MODULES = ("onnxruntime", "tokenizers", "huggingface_hub", "numpy")


class Finder:
    """A Finder searches a toolset, and reindexes it when its tools change. Call it from a thread."""

    def __init__(self, toolset: Toolset, ranking: Ranking | None) -> None:
        if ranking == "semantic":
            require_extra("semantic", *_SEMANTIC_MODULES)
        self._toolset = toolset
        self._ranking = ranking
        self._index: _Index | None = None
        self._indexing = threading.Lock()

    def find(self, query: str, limit: int, ctx: Context) -> list[Tool]:
        """Return up to `limit` tools that match the query, best first."""
        ctx.wait(wait_for_servers(ctx))
        usable = (tool for tool in self._current_index().ranked(query) if self._is_usable(tool, ctx))
        return list(islice(usable, limit))

    def _is_usable(self, tool: Tool, ctx: Context) -> bool:
        if ctx.mode == "plan" and tool.read_only is False:
            return False
        return self._toolset.offers(tool, ctx.caller)

    def _current_index(self) -> "_Index":
        with self._indexing:
            tools = self._toolset.tools
            if self._index is None or self._index.tools is not tools:
                self._index = _Index(tools, self._ranking)
            return self._index


async def wait_for_servers(ctx: Context) -> None:
    """Wait until each server has said which tools it has for the caller.

    One that is still starting gets as long as a call of an unknown tool would give it.
    """
    dispatcher, _ = running_call(ctx)
    await dispatcher.catalog.refresh_tools(ctx.caller)
    if dispatcher.catalog.upstreams:
        await wait_for_upstreams(dispatcher.catalog, "tools/call", {"name": ""}, ctx.caller, ctx.capabilities)


class _Index:
    """An _Index ranks one list of tools: by words, and also by meaning if the model is available."""

    def __init__(self, tools: Sequence[Tool], ranking: Ranking | None) -> None:
        self.tools = tools
        self._lexical = LexicalIndex(tools)
        self._semantic = None
        if tools and ranking != "lexical" and all(map(find_spec, _SEMANTIC_MODULES)):
            try:
                from ferrule.ext.search.semantic import SemanticIndex

                self._semantic = SemanticIndex(tools)
            except Exception as error:
                if ranking:
                    raise ToolError(f"The embedding model cannot be loaded: {error}") from error
                log.warning("Search ranks by words alone, since the model cannot be loaded: %s", error)

    def ranked(self, query: str) -> Iterator[Tool]:
        scores = self._lexical.scores(query)
        if self._semantic:
            scores = self._semantic.blend(query, scores)
        heap = [(-score, position) for position, score in enumerate(scores) if score > 0]
        heapq.heapify(heap)
        while heap:
            yield self.tools[heapq.heappop(heap)[1]]
