"""A list of tools in a provider's format, within its limits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, json

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.providers.schemas import Dialect, NotStrict, write
from ferrule.providers.shapes import Reader
from ferrule.providers.sizes import measure
from ferrule.runtime.runtime import Runtime

Losses = dict[str, list[str]]
"""By the name of the tool."""
_REQUEST = "the strict part of a request"


class Declaration(Struct):
    name: str
    description: str
    schema: Json
    strict: bool


class Format(Struct, frozen=True, eq=False):
    """How one API takes tools."""

    vendor: str
    spell: Callable[[list[Declaration]], list[Json]]
    loose: Dialect
    strict: Dialect | None = None
    max_tools: int | None = None
    tool_limits: Mapping[str, int] = {}
    """On what `measure` counts in one strict tool."""
    request_limits: Mapping[str, int] = {}
    """On the same counts, over all the strict tools of a request."""

    def offer(self, runtime: Runtime, caller: Caller | None, strict: bool = True) -> list[Any]:
        """The tools of a runtime, and the one that pages their long results."""
        tools = runtime.tools(caller)
        return self.export([*tools, *runtime.catalog.paging.tools.values()] if tools else [], strict)

    def export(self, tools: Sequence[Tool], strict: bool = True) -> list[Any]:
        """A new list each time, so a caller may change it. Raises `SetupError` if there are too many."""
        if self.max_tools and len(tools) > self.max_tools:
            raise SetupError(
                f"{self.vendor} takes at most {self.max_tools} tools in a request, not {len(tools)}. "
                "Let the model search them, with Runtime(..., search=True) or --search, or deny some."
            )
        return json.decode(_declare(self, _definitions(tools), strict)[0], type=list)

    def losses(self, tools: Sequence[Tool], strict: bool = True) -> Losses:
        return _declare(self, _definitions(tools), strict)[1]


def _definitions(tools: Sequence[Tool]) -> bytes:
    """All that an export depends on. As the key of the cache, it cannot go stale or keep a runtime alive."""
    return json.encode([(tool.name, tool.description, tool.schema) for tool in tools])


@lru_cache(maxsize=16)
def _declare(format: Format, definitions: bytes, strict: bool) -> tuple[bytes, Losses]:
    declarations, losses = [], {}
    used: Counter[str] = Counter()
    for name, description, schema in json.decode(definitions):
        reader, written = Reader(schema), None
        lost: list[str] = []
        if strict and format.strict:
            try:
                _check(used + Counter(tools=1), format.request_limits, _REQUEST)  # Spares the rest.
                candidate, lost = write(reader, format.strict)
                size = measure(candidate)
                _check(size, format.tool_limits, "a strict tool")
                _check(used + size, format.request_limits, _REQUEST)
                written, used = candidate, used + size
            except NotStrict as reason:
                lost = [f"not strict: {reason}"]
        is_strict = written is not None
        if written is None:
            written, more = write(reader, format.loose)
            lost += more
        declarations.append(Declaration(name, description, written, is_strict))
        if lost:
            losses[name] = lost
    return json.encode(format.spell(declarations)), losses


def _check(size: Counter[str], limits: Mapping[str, int], whole: str) -> None:
    for what, limit in limits.items():
        if size[what] > limit:
            raise NotStrict(f"{whole} may have at most {limit:,} {what}")
