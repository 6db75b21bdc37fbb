"""A list of tools in a provider's format, within its limits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, field, json

from ferrule.assembly import Runtime
from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.providers.schemas import Dialect, NotStrict, write
from ferrule.providers.shapes import Reader
from ferrule.providers.sizes import measure

Losses = dict[str, list[str]]
"""By the name of the tool."""
Definitions = tuple[tuple[str, str, bytes], ...]
"""All that an export depends on. As the key of a cache, it cannot go stale or keep a runtime alive."""
_REQUEST = "the strict part of a request"


class Declaration(Struct):
    name: str
    description: str
    schema: Raw
    strict: bool


class _Written(Struct):
    """One schema in one dialect."""

    schema: Raw = Raw()
    losses: list[str] = []
    size: Counter[str] = field(default_factory=Counter)
    obstacle: str = ""
    """Why it cannot be written, if the dialect is strict."""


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
        if not isinstance(runtime, Runtime):
            raise TypeError(f"tools() takes a Runtime, not a {type(runtime).__name__}.")
        tools = runtime.tools(caller)
        read_result = runtime.catalog.paging.tools["read_result"]
        if tools and not any(tool.name == read_result.name for tool in tools):
            tools = [*tools, read_result]
        return self.export(tools, strict)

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


def _definitions(tools: Sequence[Tool]) -> Definitions:
    return tuple((tool.name, tool.description, json.encode(tool.schema)) for tool in tools)


@lru_cache(maxsize=16)
def _declare(format: Format, definitions: Definitions, strict: bool) -> tuple[bytes, Losses]:
    declarations, losses = [], {}
    used: Counter[str] = Counter()
    for name, description, schema in definitions:
        written, lost = None, []
        if strict and format.strict:
            try:
                written = _write_strictly(format, format.strict, schema, used)
                used += written.size
            except NotStrict as reason:
                lost.append(f"not strict: {reason}")
        is_strict = written is not None
        written = written or _write(format.loose, schema)
        declarations.append(Declaration(name, description, written.schema, is_strict))
        if lost or written.losses:
            losses[name] = lost + written.losses
    return json.encode(format.spell(declarations)), losses


def _write_strictly(format: Format, dialect: Dialect, schema: bytes, used: Counter[str]) -> _Written:
    """`used` is what the tools before this one took of the request's allowance. Raises `NotStrict`."""
    _check(used + Counter(tools=1), format.request_limits, _REQUEST)  # Spares writing the rest.
    written = _write(dialect, schema)
    if written.obstacle:
        raise NotStrict(written.obstacle)
    _check(written.size, format.tool_limits, "a strict tool")
    _check(used + written.size, format.request_limits, _REQUEST)
    return written


@lru_cache(maxsize=4096)
def _write(dialect: Dialect, schema: bytes) -> _Written:
    """Cached by itself, so that a list in which one tool has changed costs little more than that tool."""
    try:
        written, losses = write(Reader(json.decode(schema)), dialect)
        size = measure(written) if dialect.strict else Counter()
    except NotStrict as reason:
        return _Written(obstacle=str(reason))
    return _Written(Raw(json.encode(written)), losses, size)


def _check(size: Counter[str], limits: Mapping[str, int], whole: str) -> None:
    for what, limit in limits.items():
        if size[what] > limit:
            raise NotStrict(f"{whole} may have at most {limit:,} {what}")
