"""Export a list of tools in a provider's format, within its limits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, json

from ferrule.assembly import Runtime
from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.providers.schemas import Dialect, NotStrict, write
from ferrule.providers.shapes import Reader
from ferrule.providers.sizes import Size, measure

Losses = dict[str, list[str]]
"""Losses map a tool's name to what its exported schema cannot say."""
Definitions = tuple[tuple[str, str, bytes], ...]
"""Definitions are each tool's name, description and schema. As a cache key, they cannot go stale."""


class Declaration(Struct):
    """A Declaration is a tool with its schema in a provider's dialect."""

    name: str
    description: str
    schema: Raw
    strict: bool


class _Written(Struct):
    """A _Written is one schema in one dialect, or the reason why that dialect cannot say it."""

    schema: Raw = Raw()
    losses: list[str] = []
    size: Size = {}
    not_strict_because: str = ""


class Format(Struct, frozen=True, eq=False):
    """A Format describes how one API takes tools."""

    vendor: str
    to_json: Callable[[list[Declaration]], list[Json]]
    non_strict: Dialect
    strict: Dialect | None = None
    max_tools: int | None = None
    tool_limits: Mapping[str, int] = {}
    """These limit the `Size` of one strict tool."""
    request_limits: Mapping[str, int] = {}
    """These limit the total `Size` of a request's strict tools."""

    def export_runtime(self, runtime: Runtime, caller: Caller | None, strict: bool = True) -> list[Any]:
        """Export a runtime's tools, and `read_result`, which pages their long results."""
        if not isinstance(runtime, Runtime):
            raise TypeError(f"tools() takes a Runtime, not a {type(runtime).__name__}.")
        tools = runtime.tools(caller)
        read_result = runtime.catalog.paging.tools["read_result"]
        if tools and not any(tool.name == read_result.name for tool in tools):
            tools = [*tools, read_result]
        return self.export(tools, strict)

    def export(self, tools: Sequence[Tool], strict: bool = True) -> list[Any]:
        """Return a new list, which the caller may change. Raises `SetupError` if there are too many tools."""
        if self.max_tools and len(tools) > self.max_tools:
            raise SetupError(
                f"{self.vendor} takes at most {self.max_tools} tools in a request, not {len(tools)}. "
                "Let the model search them, with Runtime(..., search=True) or --search, or deny some."
            )
        encoded, _ = _declare(self, _definitions(tools), strict)
        return json.decode(encoded, type=list)

    def losses(self, tools: Sequence[Tool], strict: bool = True) -> Losses:
        _, losses = _declare(self, _definitions(tools), strict)
        return losses


def _definitions(tools: Sequence[Tool]) -> Definitions:
    return tuple((tool.name, tool.description, json.encode(tool.schema)) for tool in tools)


@lru_cache(maxsize=16)
def _declare(format: Format, definitions: Definitions, strict: bool) -> tuple[bytes, Losses]:
    """Return the encoded list of tools and their losses. Tools are strict, in order, while limits allow."""
    declarations = []
    losses = {}
    used: Counter[str] = Counter()
    for name, description, schema in definitions:
        written, lost = None, []
        if strict and format.strict:
            try:
                written = _write_strictly(format, format.strict, schema, used)
                used.update(written.size)
            except NotStrict as reason:
                lost.append(f"not strict: {reason}")
        is_strict = written is not None
        if written is None:
            written = _write(format.non_strict, schema)
        declarations.append(Declaration(name, description, written.schema, is_strict))
        if lost or written.losses:
            losses[name] = lost + written.losses
    return json.encode(format.to_json(declarations)), losses


def _write_strictly(format: Format, dialect: Dialect, schema: bytes, used: Counter[str]) -> _Written:
    """Return a strict schema, if it fits in what earlier tools have not `used`. Raises `NotStrict`."""
    if format.request_limits:
        # Most tools of a long list cannot fit, so a quick test spares writing them twice.
        _require_room(format, used, _least_size(schema))
    written = _write(dialect, schema)
    if written.not_strict_because:
        raise NotStrict(written.not_strict_because)
    for what, limit in format.tool_limits.items():
        if written.size.get(what, 0) > limit:
            raise NotStrict(f"a strict tool may have at most {limit:,} {what}")
    _require_room(format, used, written.size)
    return written


def _least_size(schema: bytes) -> Size:
    """Return the part of a schema's size that its top level shows."""
    root = json.decode(schema)
    required = root.get("required")
    optional = len(as_table(root.get("properties"))) - (len(required) if isinstance(required, list) else 0)
    return {"tools": 1, "optional parameters": optional}


def _require_room(format: Format, used: Counter[str], size: Size) -> None:
    for what, limit in format.request_limits.items():
        if used[what] + size.get(what, 0) > limit:
            raise NotStrict(f"the strict part of a request may have at most {limit:,} {what}")


@lru_cache(maxsize=4096)
def _write(dialect: Dialect, schema: bytes) -> _Written:
    """Write one schema. It has a cache of its own, so that a change to one tool rewrites only that tool."""
    try:
        written, losses = write(Reader(json.decode(schema)), dialect)
        size = measure(written) if dialect.strict else {}
    except NotStrict as reason:
        return _Written(not_strict_because=str(reason))
    return _Written(Raw(json.encode(written)), losses, size)
