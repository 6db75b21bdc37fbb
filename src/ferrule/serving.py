"""The two ways to put skills on the wire."""

from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ferrule.core.errors import SetupError
from ferrule.core.skill import Skill
from ferrule.runtime.runtime import Runtime
from ferrule.system.loop import run

if TYPE_CHECKING:
    from ferrule.mcp.server.http.app import App
    from ferrule.mcp.server.http.auth import Auth

Servable = Skill | Iterable[Skill] | Runtime
LOADING_SOURCE = ContextVar("LOADING_SOURCE", default=False)
"""A file is being run only for its skills, so a `serve` at its end must not take over."""


def serve(
    skills: Servable,
    *,
    http: int | str | None = None,
    auth: "Auth | None" = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    workers: int = 1,
    **options: Any,
) -> None:
    """Serve over MCP until stopped: on stdio, or with `http=PORT` or `"HOST:PORT"` on Streamable HTTP.

    Args:
        auth: `Tokens` or `OAuth`. Any address but loopback needs one.
        hosts: More names that the Host header may give.
        origins: Web origins that may call.
        workers: How many processes share the port.
        options: For the `Runtime`, such as `policy` and `root`.
    """
    if workers < 1 or (workers > 1 and http is None):
        raise SetupError("The number of workers is at least 1, and more than 1 needs HTTP.")
    if LOADING_SOURCE.get():
        return
    runtime = _runtime(skills, options)
    with suppress(KeyboardInterrupt):
        if http is None:
            from ferrule.mcp.server.stdio import serve_stdio

            run(serve_stdio(runtime))
        else:
            from ferrule.mcp.server.http.listener import serve_http

            serve_http(runtime, str(http), auth, hosts, origins, workers)


def asgi(
    skills: Servable,
    *,
    auth: "Auth | None" = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    **options: Any,
) -> "App":
    """The HTTP server as an ASGI app, to run or to mount. The arguments are `serve`'s."""
    from ferrule.mcp.server.http.app import App

    return App(_runtime(skills, options), auth, hosts, origins)


def _runtime(skills: Servable, options: dict[str, Any]) -> Runtime:
    if not isinstance(skills, Runtime):
        return Runtime(skills, **options)
    if options:
        raise TypeError(f"Give {', '.join(options)} to the Runtime itself.")
    return skills
