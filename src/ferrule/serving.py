"""Define `serve`, `serve_async` and `asgi`, which join a runtime, its extensions and a transport."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from ferrule.assembly import Runtime
from ferrule.core.errors import SetupError, require_extra
from ferrule.core.skill import Extension, Skill
from ferrule.mcp.protocol.trace import is_tracing_on
from ferrule.mcp.server.server import OpenServer, Page, RequestMiddleware, Server
from ferrule.mcp.server.sighup import hold_sighup
from ferrule.runtime.store.memory import MemoryStore
from ferrule.runtime.store.protocol import Store
from ferrule.runtime.upstreams import expect_hosts
from ferrule.system.loop import run

if TYPE_CHECKING:
    from ferrule.ext.console.app import Console
    from ferrule.mcp.server.http.app import App
    from ferrule.mcp.server.reloading import Config, ConfigSource

GC_THRESHOLD = 50_000
REUSED_BUFFER_BYTES = 8 * 2**20
Servable = Skill | Iterable[Skill] | Runtime
LOADING_SOURCE = ContextVar("LOADING_SOURCE", default=False)
"""This is true while a file is run only to load its skills. A `serve` in that file then does nothing."""


def serve(
    skills: Servable,
    *,
    http: int | str | None = None,
    auth: Any = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    workers: int = 1,
    reload: "ConfigSource | None" = None,
    run_tasks: bool = True,
    **options: Any,
) -> None:
    """Serve over MCP until stopped: on stdio, or with `http=PORT` or `"HOST:PORT"` on Streamable HTTP.

    Args:
        auth: `Tokens`, `OAuth`, a `TokenVerifier` of the MCP SDK, a FastMCP auth provider, or a list of
            them. Any address but loopback needs it.
        hosts: More names that the Host header may give.
        origins: Web origins that may call.
        workers: How many processes share the port.
        reload: The source of new skills, policy and auth, which is read on a change or, on HTTP, SIGHUP.
        run_tasks: False leaves the tasks that this server queues to `ferrule worker`.
        options: Options for the `Runtime`, such as `policy`, `root` and `middleware`.
    """
    if workers < 1 or (workers > 1 and http is None):
        raise SetupError("The number of workers must be at least 1, and more than 1 needs HTTP.")
    if workers > 1 and sys.platform == "win32":
        raise SetupError("Windows cannot fork workers. Run several replicas with --state instead.")
    if LOADING_SOURCE.get():
        return
    if _is_loop_running():
        raise SetupError(
            "serve() blocks. In async code or a notebook, write `await ferrule.serve_async(...)`."
        )
    runtime = _runtime(skills, options)
    _collect_garbage_less_often()
    _reuse_large_buffers()
    sources = reload.names if reload else ()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if http is None:
            from ferrule.mcp.server.stdio import serve_stdio

            expect_hosts(runtime.skills.values(), has_auth=False)
            opener = partial(open_server, runtime, run_tasks=run_tasks, sources=sources)
            if reload and reload.has_changed:
                opener = partial(_reloading, opener, reload)
            run(serve_stdio(opener))
            return
        from ferrule.mcp.server.http.listener import listening

        if reload:
            hold_sighup()
        address = _fixed_address(http)
        store = None
        if workers > 1 and isinstance(runtime.store, MemoryStore):
            store = _store_for_workers(runtime, address, sources, stack)
        opener = partial(
            open_server,
            runtime,
            store=store,
            run_tasks=run_tasks,
            drain_tasks=True,
            address=address,
            sources=sources,
        )
        with listening(runtime, opener, str(http), auth, hosts, origins, reload) as listener:
            listener.serve(workers, on_stop=stack.close)


async def serve_async(
    skills: Servable,
    *,
    http: int | str | None = None,
    auth: Any = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    run_tasks: bool = True,
    **options: Any,
) -> None:
    """Serve as `serve` does, in one process and on the running loop. Cancelling it stops the server."""
    if LOADING_SOURCE.get():
        return
    runtime = _runtime(skills, options)
    if http is None:
        from ferrule.mcp.server.stdio import serve_stdio

        expect_hosts(runtime.skills.values(), has_auth=False)
        await serve_stdio(partial(open_server, runtime, run_tasks=run_tasks))
        return
    from ferrule.mcp.server.http.listener import listening

    address = _fixed_address(http)
    opener = partial(open_server, runtime, run_tasks=run_tasks, drain_tasks=True, address=address)
    with listening(runtime, opener, str(http), auth, hosts, origins) as listener:
        await listener.serve_on_this_loop()


def asgi(
    skills: Servable,
    *,
    auth: Any = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    run_tasks: bool = True,
    **options: Any,
) -> "App":
    """Return the HTTP server as an ASGI app, to run or to mount. The arguments are `serve`'s."""
    from ferrule.mcp.server.http.app import App
    from ferrule.mcp.server.http.login import login_for

    runtime = _runtime(skills, options)
    login = login_for(runtime.skills.values(), auth)
    expect_hosts(runtime.skills.values(), has_auth=login is not None)
    return App(runtime, partial(open_server, runtime, run_tasks=run_tasks), login, hosts, origins)


@asynccontextmanager
async def open_server(
    runtime: Runtime,
    *,
    store: Store | None = None,
    run_tasks: bool = True,
    drain_tasks: bool = False,
    address: str = "",
    sources: Sequence[str] = (),
) -> AsyncIterator[Server]:
    """Open a runtime, and a task queue if it has tools for one, and yield the MCP server over them."""
    async with AsyncExitStack() as stack:
        await runtime.open(store)
        stack.push_async_callback(runtime.close)
        extensions: list[Extension] = []
        queue = None
        if any(entry.item.task for entry in runtime.catalog.tools.values()):
            require_extra("tasks", "dbos")
            from ferrule.ext.tasks.extension import TasksExtension
            from ferrule.ext.tasks.service import TaskQueue

            queue = TaskQueue(runtime, run_tasks, address, sources)
            await queue.open()
            stack.push_async_callback(queue.close, drain=drain_tasks)
            extensions.append(TasksExtension(queue))
        middleware: RequestMiddleware | None = None
        if is_tracing_on():
            from ferrule.ext.tracing import flush_spans, trace_request

            middleware = trace_request
            stack.callback(flush_spans)
        server = Server(runtime, extensions, middleware, pages={"console": _console_page(runtime)})
        stack.callback(server.close)
        if queue:
            server.stopping.add_done_callback(lambda _: queue.stop())
        yield server


@asynccontextmanager
async def _reloading(opener: OpenServer, source: "ConfigSource") -> AsyncIterator[Server]:
    """Open a server for stdio that follows the changes to its sources."""
    from ferrule.mcp.server.reloading import Reloader

    def prepare(config: "Config") -> Callable[[], None]:
        expect_hosts(config.skills, has_auth=False)
        return server.rebuild_middleware

    async with opener() as server, Reloader(server.runtime, source, prepare).running():
        yield server


def _console_page(runtime: Runtime) -> Page:
    """Return the console, which is imported and built only at its first request."""

    @cache
    def console() -> "Console":
        from ferrule.ext.console.app import Console

        return Console(runtime, runtime.audit_path)

    return lambda *request: console().handle(*request)


def _fixed_address(http: int | str) -> str:
    """Return `HOST:PORT`, or an empty string for port 0, which stands for another port at each start."""
    from ferrule.mcp.server.http.listener import parse_address

    host, port = parse_address(str(http))
    return f"{host}:{port}" if port else ""


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _collect_garbage_less_often() -> None:
    """Raise the collector's threshold. By default it would rescan the running calls every few calls."""
    young, *older = gc.get_threshold()
    if young:
        gc.set_threshold(max(young, GC_THRESHOLD), *older)


def _reuse_large_buffers() -> None:
    """Have glibc's malloc keep the buffers of one large message for the next.

    It returns freed memory to the system, unless it has seen a block of that size freed before. Faulting the
    pages in again takes almost half of a large call's time. This block is never touched, so it costs nothing.
    """
    bytes(REUSED_BUFFER_BYTES)


def _store_for_workers(runtime: Runtime, address: str, sources: Sequence[str], stack: ExitStack) -> Store:
    """Return a SQLite store through which workers share conversations. No other running server has it."""
    from ferrule.ext.tasks.folder import FolderClaim
    from ferrule.runtime.store.sql import SqlStore
    from ferrule.runtime.store.sqlite import Sqlite

    claim = FolderClaim(runtime.root, runtime.skills, address, sources)
    stack.callback(claim.release)
    return SqlStore(Sqlite(claim.folder))


def _runtime(skills: Servable, options: dict[str, Any]) -> Runtime:
    if not isinstance(skills, Runtime):
        return Runtime(skills, **options)
    if options:
        raise TypeError(f"Give {', '.join(options)} to the Runtime itself.")
    return skills
