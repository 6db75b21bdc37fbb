"""This module hides the differences between FastMCP and the official SDK, without importing either.

Both run every request through the SDK's low-level server. They have no public way to that server, to
FastMCP's lifespan or to a list of custom routes, so this module takes their own attributes for those.
"""

import sys
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, Literal

FASTMCP = ("fastmcp.server.server", "FastMCP")
SDK = ("mcp.server.mcpserver", "MCPServer")
OLD_SDK = ("mcp.server.fastmcp", "FastMCP")
LOW_LEVEL = ("mcp.server.lowlevel", "Server")
Transport = Literal["stdio", "streamable-http"] | None


def loaded_class(location: tuple[str, str]) -> Any:
    """Return a library's class, or None if its module has not been imported."""
    module, name = location
    return getattr(sys.modules.get(module), name, None)


def is_a(value: object, *locations: tuple[str, str]) -> bool:
    return any(isinstance(value, kind) for kind in map(loaded_class, locations) if kind)


def is_server(value: object) -> bool:
    return is_a(value, FASTMCP, SDK, OLD_SDK, LOW_LEVEL)


def can_run_in_process() -> bool:
    """Return whether the SDK is at least version 2, which takes requests without a transport."""
    return find_spec("mcp.server.runner") is not None


def low_level_server(server: Any) -> Any:
    if is_a(server, FASTMCP):
        return server._mcp_server
    return server._lowlevel_server if is_a(server, SDK) else server


def has_sdk_auth(server: Any) -> bool:
    return is_a(server, SDK, OLD_SDK) and getattr(server.settings, "auth", None) is not None


def custom_routes(server: Any) -> list[Any]:
    """Return the Starlette routes that a server, or one that is mounted in it, has added."""
    if hasattr(server, "_get_additional_http_routes"):
        return list(server._get_additional_http_routes())
    return list(getattr(server, "_custom_starlette_routes", []))


def custom_paths(server: Any) -> list[str]:
    return [getattr(route, "path", repr(route)) for route in custom_routes(server)]


@asynccontextmanager
async def lifespan(server: Any) -> AsyncIterator[Any]:
    """Run a server's lifespan, and yield the state that its requests get."""
    async with AsyncExitStack() as stack:
        if is_a(server, FASTMCP):
            await stack.enter_async_context(server._lifespan_manager())
        low_level = low_level_server(server)
        yield await stack.enter_async_context(low_level.lifespan(low_level))


def set_transport(transport: Transport) -> None:
    """Tell FastMCP how the current task's request came. It skips its tools' auth checks only on stdio."""
    if context := sys.modules.get("fastmcp.server.context"):
        context.set_transport(transport)


def without_unrecorded_spans() -> AbstractContextManager[None]:
    """Return a context in which FastMCP builds no spans, unless a tracer provider would record them.

    Building them is a large part of the cost of a call. The trace context is still passed on.
    """
    telemetry: Any = sys.modules.get("fastmcp.telemetry")
    if hasattr(telemetry, "suppress_fastmcp_telemetry"):
        trace = sys.modules["opentelemetry.trace"]
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            suppression: AbstractContextManager[None] = telemetry.suppress_fastmcp_telemetry()
            return suppression
    return nullcontext()
