"""This catalog transform lists only three tools: one to search, and two to call what was found."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound, ToolError
from ferrule.core.schema.parameter import Parameter
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.core.transform import Route, Toolset, Transform
from ferrule.core.verdict import Caller
from ferrule.ext.search.finder import Finder, Ranking
from ferrule.mcp.protocol.objects import tool_object

MAX_RESULTS = 100
_CALL_PARAMETERS = {
    "name": Parameter("string", "The name of a tool that search_tools found."),
    "arguments": Parameter("object", "Arguments that fit that tool's inputSchema.", required=False),
}


class Found(TypedDict):
    tools: list[dict[str, Any]]


class Search(Transform):
    """Search lets a model find tools. It ranks by meaning if the `semantic` extra is installed."""

    def __init__(self, ranking: Ranking | None = None) -> None:
        self._ranking = ranking

    def wrap(self, toolset: Toolset) -> Toolset:
        return _SearchToolset(toolset, self._ranking)


class _SearchToolset:
    def __init__(self, inner: Toolset, ranking: Ranking | None) -> None:
        self._inner = inner
        self._finder = Finder(inner, ranking)
        search = Tool.from_function(self.search_tools, read_only=True, timeout=600)
        # `route` turns a call of `reader` or `writer` into a call of the tool that it names, so neither runs.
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
        self._skill = Skill("search", items=[search, reader, writer])
        self.tools: Sequence[Tool] = [search, reader, writer]

    def search_tools(
        self,
        ctx: Context,
        query: Annotated[str, Meta(max_length=10_000), "What you want to do, in plain words."],
        limit: Annotated[int, Meta(ge=1, le=MAX_RESULTS), "How many tools to return."] = 5,
    ) -> Found:
        """Find tools for a task, best first. Then use one through call_read_only_tool or call_tool."""
        return {"tools": [tool_object(tool) for tool in self._finder.find(query, limit, ctx)]}

    def offers(self, tool: Tool, caller: Caller) -> bool:
        return self._inner.offers(tool, caller)

    def route(self, name: str, arguments: Any, caller: Caller) -> Route:
        outer = self._skill.tools.get(name)
        if outer is None or not self.offers(outer, caller):
            return self._inner.route(name, arguments, caller)  # A tool can still be called by its own name.
        if name == "search_tools":
            return self._skill, outer, arguments
        arguments = outer.validator.accept(arguments)
        try:
            skill, tool, arguments = self._inner.route(
                arguments["name"], arguments.get("arguments", {}), caller
            )
        except NotFound as error:
            raise NotFound(f"{error} Use search_tools to find tools.") from None
        if outer.read_only and tool.read_only is not True:
            tool = _only_for_reading(tool)
        return skill, tool, arguments


def _only_for_reading(tool: Tool) -> Tool:
    """Return a copy of a tool that denies every call that is not read-only.

    A host may run read-only tools without asking, so `call_read_only_tool` must let no other call through.
    """
    problem = f"This call of {tool.name} is not read-only. Use call_tool."
    if tool.read_only is False:
        raise Invalid(problem)

    def read_only(arguments: Json) -> bool:
        if not tool.flag_value(tool.read_only, arguments):
            # Raising denies the call whenever it is judged, even after a hook has changed its arguments.
            raise ToolError(problem)
        return True

    reader = tool.replace(read_only=read_only)
    reader.validator = tool.validator  # Compiling the schema again would cost more than the call.
    return reader


def _unreachable(arguments: Json, ctx: Context) -> None:
    raise AssertionError(f"{ctx.name} was not routed")
