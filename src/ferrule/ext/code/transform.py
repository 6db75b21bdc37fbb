"""This catalog transform lists only three tools: `search_tools`, `run_code` and `read_result`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from ferrule.core.context import Context
from ferrule.core.errors import Invalid, NotFound
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.core.transform import Route, Toolset, Transform
from ferrule.core.verdict import Caller
from ferrule.ext.code import signatures
from ferrule.ext.code.calls import Calls
from ferrule.ext.code.functions import Functions
from ferrule.ext.code.interpreter import Interpreter
from ferrule.ext.code.limits import MAX_CODE, MODULES, ScriptLimits
from ferrule.ext.code.report import NO_RESULT
from ferrule.ext.code.script import Script
from ferrule.ext.code.source import Source
from ferrule.ext.code.worker import Pool
from ferrule.ext.search.finder import Finder, Ranking, wait_for_servers
from ferrule.runtime.bounds import load_result, paging_skill
from ferrule.runtime.dispatcher import running_call
from ferrule.system.threads import in_thread

MAX_RESULTS = 20
_RUN_CODE = (
    "Run a Python script that calls tools. Each tool that search_tools finds is an async function of keyword "
    "arguments, which returns the tool's whole value: `page = await get_page(id=7)`. You get only the last "
    "expression and what the script prints, so filter data in the script. `asyncio.gather` overlaps calls. "
    "A failed call raises an exception that you can catch. `await read_result(id=...)` loads the whole of a "
    "long result. Write recipients, URLs and paths as literals in the call, which spares the user prompts.\n"
    "It is a subset of Python, without `yield` or `del`. Generator expressions, `enumerate` and `zip` "
    "give lists at once. `$` in a regex does not match before a final newline. It has no files "
    f"or network but through tools, and no variable outlasts it. Its modules are {MODULES}."
)


class CodeMode(Transform):
    """CodeMode lets a model find tools and call them from a script. It must be closed."""

    def __init__(self, limits: ScriptLimits | None = None, ranking: Ranking | None = None) -> None:
        self._limits = limits or ScriptLimits()
        self._ranking = ranking
        self._pool = Pool()

    def wrap(self, toolset: Toolset) -> Toolset:
        return _CodeToolset(toolset, Finder(toolset, self._ranking), self._pool, self._limits)

    async def close(self) -> None:
        """End the interpreter's processes. A later script starts them again."""
        await self._pool.close()


class _CodeToolset:
    def __init__(self, inner: Toolset, finder: Finder, pool: Pool, limits: ScriptLimits) -> None:
        self._inner = inner
        self._finder = finder
        self._pool = pool
        self._limits = limits
        search = Tool.from_function(self.search_tools, structured=False, read_only=True, timeout=600)
        # A script does nothing but make calls, and each of those is checked. So the policy is told that
        # `run_code` is harmless. Hosts and caches are not told so, since they trust only constant flags.
        run = Tool.from_function(
            self.run_code,
            structured=False,
            description=_RUN_CODE,
            read_only=lambda arguments: True,
            open_world=lambda arguments: False,
            concurrency_safe=False,
            render=lambda value: NO_RESULT,
            timeout=None,  # The script has its own timeout, so that it can report what has run.
        )
        self._skill = Skill("code", items=[search, run])
        self._loader = Tool.from_function(_read_whole_result, name="read_result", read_only=True)
        self._indexed: Functions | None = None
        self.tools: Sequence[Tool] = [search, run, paging_skill().tools["read_result"]]

    def search_tools(
        self,
        ctx: Context,
        query: Annotated[str, Meta(max_length=10_000)] = "",
        limit: Annotated[int, Meta(ge=1, le=MAX_RESULTS)] = 5,
        expand: Annotated[str, Meta(max_length=1000)] = "",
        offset: Annotated[int, Meta(ge=0)] = 0,
    ) -> str:
        """Find tools for a task, best first, as short Python signatures. Then call them with run_code.

        In a type, `'key'?` may be absent. A tool that returns `Any` most often returns text.

        Args:
            query: What you want to do, in plain words.
            limit: How many tools to return.
            expand: In place of a query, what to describe in full: `tool`, `tool.parameter.field` or
                `tool.return.field`.
            offset: Where to continue in a long description.
        """
        if expand:
            ctx.wait(wait_for_servers(ctx))
            functions = self._functions()
            name, *steps = expand.split(".")
            function = functions.get(name, ctx.caller) or functions.for_tool(name, ctx.caller)
            if function is None:
                raise NotFound(f"Unknown tool {name[:100]!r}.{functions.suggest(name, ctx.caller)}")
            return signatures.details(function, steps, offset)
        if not query:
            raise Invalid("Give a query, or a tool to expand.")
        tools = self._finder.find(query, limit, ctx)
        found = (self._functions().for_tool(tool.name, ctx.caller) for tool in tools)
        listing = "\n\n".join(signatures.signature(function) for function in found if function)
        return listing or "No tool matches. Try other words."

    async def run_code(self, ctx: Context, code: Annotated[str, Meta(max_length=MAX_CODE)]) -> Result | None:
        _, call = running_call(ctx)
        source = await call.compute(Source, code)
        try:
            await call.compute(source.check, self._functions(), ctx.caller)
        except Invalid:
            await wait_for_servers(ctx)  # The script may name a tool that is about to be listed.
            await in_thread(source.check, self._functions(), ctx.caller)
        find = partial(self._functions().get, caller=ctx.caller)
        calls = Calls(ctx, source, find, partial(self._route_from_script, caller=ctx.caller))
        interpreter = Interpreter(self._pool, self._limits, find)
        return await Script(ctx, source, interpreter, calls, self._limits).run()

    def offers(self, tool: Tool, caller: Caller) -> bool:
        return self._inner.offers(tool, caller)

    def route(self, name: str, arguments: Any, caller: Caller) -> Route:
        tool = self._skill.tools.get(name)
        if tool is None:
            return self._inner.route(name, arguments, caller)
        return self._skill, tool, arguments

    def _route_from_script(self, name: str, arguments: Any, caller: Caller) -> Route:
        if name == self._loader.name:
            return self._skill, self._loader, arguments
        return self._inner.route(name, arguments, caller)

    def _functions(self) -> Functions:
        if self._indexed is None or self._indexed.tools is not self._inner.tools:
            self._indexed = Functions(self._inner, [self._loader])
        return self._indexed


async def _read_whole_result(ctx: Context, id: str) -> Result:
    """Return the whole text of a result that was too long to show."""
    text, is_untrusted = await load_result(ctx, id)
    # The script may outlast this conversation, so it keeps the private labels that the text may have.
    _, call = running_call(ctx)
    call.record.nested_taint = tuple(label for label in call.record.taint if label.kind == "private")
    return Result(text, untrusted=is_untrusted, origin="a stored result")
