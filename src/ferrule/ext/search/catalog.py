"""A catalog that lists three tools: one to search, and two to call what was found."""

import heapq
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import islice
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import NotFound, ToolError, require_extra
from ferrule.core.masking import log
from ferrule.core.schema.parameter import Parameter
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.ext.search.lexical import LexicalIndex
from ferrule.mcp.protocol.objects import tool_object
from ferrule.policy.policy import Policy
from ferrule.runtime.catalog import Catalog

Ranking = Literal["lexical", "semantic"]
MAX_RESULTS = 100
_SEMANTIC_MODULES = ("onnxruntime", "tokenizers", "huggingface_hub", "numpy")
_CALL_PARAMETERS = {
    "name": Parameter("string", "The name of a tool that search_tools found."),
    "arguments": Parameter("object", "Arguments that fit that tool's inputSchema.", required=False),
}


class Found(TypedDict):
    tools: list[dict[str, Any]]


class _Index:
    def __init__(self, tools: Sequence[Tool], ranking: Ranking | None) -> None:
        self._tools = tools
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
        scores = self._semantic.blend(query, scores) if self._semantic else scores
        heap = [(-score, position) for position, score in enumerate(scores) if score > 0]
        heapq.heapify(heap)
        while heap:
            yield self._tools[heapq.heappop(heap)[1]]


class SearchCatalog(Catalog):
    """With no ranking named, it is semantic where that extra is installed."""

    def __init__(self, policy: Policy, ranking: Ranking | None) -> None:
        super().__init__(policy)
        if ranking == "semantic":
            require_extra("semantic", *_SEMANTIC_MODULES)
        self._ranking = ranking
        self._indexes: list[_Index] = []
        self._indexing = threading.Lock()
        finder = Tool.from_function(self.search_tools, read_only=True, concurrency_safe=True, timeout=600)
        # `route` turns a call of these two into a call of the tool that it names, so they never run.
        reader = Tool(
            "call_read_only_tool",
            "Call a tool that search_tools found and whose readOnlyHint is true.",
            _unreachable,
            parameters=_CALL_PARAMETERS,
            read_only=True,
            open_world=True,
        )
        writer = reader.replace(
            name="call_tool",
            description="Call a tool that search_tools found and that may change something.",
            read_only=False,
        )
        self._front = Skill("search", items=[finder, reader, writer])

    def search_tools(
        self,
        ctx: Context,
        query: Annotated[str, Meta(max_length=10_000), "What you want to do, in plain words."],
        limit: Annotated[int, Meta(ge=1, le=MAX_RESULTS), "How many tools to return."] = 5,
    ) -> Found:
        """Find tools for a task, best first. Then use one through call_read_only_tool or call_tool."""
        usable = (tool for tool in self._index().ranked(query) if self._is_usable(tool, ctx.caller))
        return {"tools": [*map(tool_object, islice(usable, limit))]}

    def _is_usable(self, tool: Tool, caller: Caller) -> bool:
        return self.offers(tool, caller) and (self.policy.mode != "plan" or tool.read_only is not False)

    def _index(self) -> _Index:
        with self._indexing:
            indexes = self._indexes  # A change swaps the list, so an index of old tools is not kept.
            if not indexes:
                indexes.append(_Index([entry.item for entry in [*self.tools.values()]], self._ranking))
            return indexes[0]

    def skill_changed(self, skill: Skill, removed: list[Item], added: list[Item]) -> None:
        super().skill_changed(skill, removed, added)
        self._indexes = []

    def listed(self, caller: Caller) -> list[Tool]:
        return [tool for tool in self._front.tools.values() if self.offers(tool, caller)]

    def route(self, name: str, arguments: Any, caller: Caller) -> tuple[Skill, Tool, Any]:
        outer = self._front.tools.get(name)
        if outer is None or not self.offers(outer, caller):
            return super().route(name, arguments, caller)
        if name == "search_tools":
            return self._front, outer, arguments
        arguments = outer.validator.accept(arguments)
        try:
            skill, tool, inner = super().route(arguments["name"], arguments.get("arguments", {}), caller)
        except NotFound as error:
            raise ToolError(f"{error} Use search_tools to find tools.") from None
        # A host may run read-only tools unasked, so nothing else can be let through this one.
        if outer.read_only and not tool.holds(tool.read_only, tool.validator.accept(inner)):
            raise ToolError(f"This call of {tool.name} is not read-only. Use call_tool.")
        return skill, tool, inner


def _unreachable(arguments: Json, ctx: Context) -> None:
    raise AssertionError(f"{ctx.name} was not routed")
