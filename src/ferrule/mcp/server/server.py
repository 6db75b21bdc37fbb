"""Answer MCP messages with a runtime's tools, resources and prompts, on any transport."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import ferrule
from ferrule.core.data import Json
from ferrule.core.skill import Extension, Skill
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import (
    CALL_METHODS,
    CAPABILITIES_KEY,
    INVALID_PARAMS,
    LOG_LEVEL_KEY,
    MODERN,
    VERSION_KEY,
    Message,
    ProtocolError,
    RequestId,
)
from ferrule.mcp.server.batch import Batch, check_batched
from ferrule.mcp.server.connection import Connection, ResponseStream
from ferrule.mcp.server.methods import LEGACY_METHODS, MODERN_METHODS, checked_log_level
from ferrule.mcp.server.metrics import Counts
from ferrule.mcp.server.request import Method, Request
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session
from ferrule.runtime.upstreams import log_warnings, wait_for_upstreams
from ferrule.system.tasks import resolve_future, start_task

if TYPE_CHECKING:
    from ferrule.mcp.server.suspended import SuspendedRequests

MAX_RUNNING = 10_000
RequestMiddleware = Callable[[Request, Method], Awaitable[Json]]
Page = Callable[..., Awaitable[None]]
"""A Page serves HTTP beside MCP. It gets the ASGI scope, the `Exchange`, and a token check or None."""
OpenServer = Callable[[], AbstractAsyncContextManager["Server"]]
"""An OpenServer opens a runtime, and yields the server for it. A transport calls it."""


class Server:
    """A Server answers the MCP messages that a transport gives it. Its runtime must be open.

    Args:
        extensions: The server's own MCP extensions. Their methods replace the standard ones.
        middleware: A function that wraps each request.
        pages: What the HTTP transport serves beside MCP, by the first part of the path.
    """

    def __init__(
        self,
        runtime: BaseRuntime,
        extensions: Iterable[Extension] = (),
        middleware: RequestMiddleware | None = None,
        pages: Mapping[str, Page] | None = None,
    ) -> None:
        self.runtime = runtime
        self.pages = pages or {}
        self._loop = asyncio.get_running_loop()
        self.info = _server_info(list(runtime.skills.values()))
        self.result_meta: Json = {messages.SERVER_KEY: self.info}
        self.stopping: asyncio.Future[None] = self._loop.create_future()
        self._extensions = list(extensions)
        self.counts: Counts | None = None
        self._own_middleware = middleware
        self.rebuild_middleware()
        runtime.on_skill_added(self.rebuild_middleware)
        self._modern_methods = dict(MODERN_METHODS)
        self._legacy_methods = dict(LEGACY_METHODS)
        for extension in self._extensions:
            self._modern_methods.update(extension.methods)
            # The legacy era has no extensions, but a standard method must behave the same in both.
            for name in extension.methods.keys() & LEGACY_METHODS.keys():
                self._legacy_methods[name] = extension.methods[name]
        self._suspended: SuspendedRequests | None = None
        self._warning_task = log_warnings(runtime)

    def rebuild_middleware(self) -> None:
        """Collect the request middleware of the runtime's skills. Call this whenever those change."""
        layers = [self._own_middleware, *(skill.request_middleware for skill in self.runtime.skills.values())]
        self._middleware = [layer for layer in layers if layer]

    def receive(
        self,
        message: Message,
        connection: Connection,
        session: Session,
        stream: ResponseStream,
        batch: Batch | None = None,
    ) -> bool:
        """Start work on a message. Return whether it is a request, which ends in `stream.finish`."""
        if message.method is None or message.id is None:
            _handle_notification_or_response(message, connection, session)
            return False
        request = Request(self, message.id, message, connection, session, stream, batch)
        if request.method in CALL_METHODS and "requestState" not in request.params:
            connection.call_count += 1
        task = start_task(self._serve(request), self._loop)
        if not task.done():
            request.task = task
        return True

    def receive_batch(
        self, items: list[bytes], connection: Connection, session: Session, stream: ResponseStream
    ) -> list[RequestId]:
        """Start work on the messages of a batch, which ends in `stream.finish`. Return its requests' ids."""
        batch = Batch(stream, len(items))
        request_ids = []
        for item in items:
            try:
                message = messages.decode(item)
                check_batched(message, connection.version)
            except ProtocolError as error:
                batch.add(error.response())
                continue
            if self.receive(message, connection, session, stream, batch):
                assert message.id is not None
                request_ids.append(message.id)
            else:
                batch.add(None)
        return request_ids

    def description(self) -> Json:
        """Return the capabilities and the instructions, as `initialize` and `server/discover` give them."""
        capabilities: Json = {
            "tools": {"listChanged": True},
            "prompts": {"listChanged": True},
            "resources": {"listChanged": True, "subscribe": True},
            "completions": {},
            "logging": {},
        }
        extensions = [*self._skill_extensions(), *self._extensions]
        if extensions:
            capabilities["extensions"] = {extension.id: extension.settings for extension in extensions}
        description: Json = {"capabilities": capabilities}
        if instructions := self._instructions():
            description["instructions"] = instructions
        return description

    async def require_input(self, request: Request, key: str | None, question: Json) -> Json:
        """Answer a modern request with `input_required`, and return the response in the client's retry."""
        return await self._suspended_requests().ask(request, key, question)

    def stop(self) -> None:
        """End the requests that would never end: subscriptions, and calls that wait for a retry."""
        resolve_future(self.stopping, None)
        if self._suspended:
            self._suspended.cancel_all()

    def close(self) -> None:
        self.stop()
        if self._warning_task:
            self._warning_task.cancel()
        if self._suspended:
            self._suspended.close()

    async def _serve(self, request: Request) -> None:
        try:
            method = self._method_for(request)
            if request.connection.inheriting_taint:
                await asyncio.shield(request.connection.inheriting_taint)
            if self.runtime.catalog.upstreams:
                await self._wait_for_upstreams(request)
            if "requestState" in request.params and request.modern:
                await self._suspended_requests().resume(request)
                return
            if self._middleware:
                method = _with_middleware(self._middleware, method)
            request.respond(await method(request))
        except Exception as error:
            request.fail(error)
        except asyncio.CancelledError:
            request.finish(None)
            raise

    async def _wait_for_upstreams(self, request: Request) -> None:
        host = request.connection.client_name or messages.client_name(request.meta.get(messages.CLIENT_KEY))
        await wait_for_upstreams(
            self.runtime.catalog,
            request.method,
            request.params,
            request.session.caller,
            request.capabilities,
            host,
        )

    def _method_for(self, request: Request) -> Method:
        """Return the function that handles a request. Raises `ProtocolError` if the request is not valid."""
        if request.modern:
            _check_meta(request.meta)
        elif not request.connection.version and request.method not in ("initialize", "ping"):
            problem = f"Put {VERSION_KEY} in `_meta`, or `initialize` first."
            raise ProtocolError(INVALID_PARAMS, problem)
        if len(request.connection.running) > MAX_RUNNING:
            raise ProtocolError(messages.INTERNAL_ERROR, f"{MAX_RUNNING} requests are already running.")
        methods = self._modern_methods if request.modern else self._legacy_methods
        if request.method in methods:
            return methods[request.method]
        for extension in self._skill_extensions():
            if request.method in extension.methods:
                return extension.methods[request.method]
        raise ProtocolError(messages.METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")

    def _skill_extensions(self) -> list[Extension]:
        return [extension for skill in self.runtime.skills.values() for extension in skill.extensions]

    def _instructions(self) -> str:
        lines = []
        for skill in self.runtime.skills.values():
            # An upstream server's instructions are pinned, but an imported description is not.
            is_imported = any(tool.imported for tool in skill.tools.values())
            if skill.instructions:
                lines.append(f"{skill.name}: {skill.instructions}")
            elif skill.description and not is_imported:
                lines.append(f"{skill.name}: {skill.description}")
        return "\n".join(lines)

    def _suspended_requests(self) -> "SuspendedRequests":
        """Return the suspended requests. Their module loads only if the server asks a question."""
        if self._suspended is None:
            from ferrule.mcp.server.suspended import SuspendedRequests

            self._suspended = SuspendedRequests(self.runtime, self.receive)
        return self._suspended


def _server_info(skills: list[Skill]) -> Json:
    """Return MCP's `serverInfo`. A server of one skill takes that skill's name, version and icons."""
    if len(skills) != 1:
        return {"name": "ferrule", "version": ferrule.__version__}
    [skill] = skills
    info: Json = {"name": skill.name, "version": skill.version or ferrule.__version__}
    if skill.icons:
        info["icons"] = skill.icons
    return info


def _with_middleware(layers: list[RequestMiddleware], method: Method) -> Method:
    """Return a method wrapped in middleware, with the first layer outermost."""
    if not layers:
        return method
    inner_method = _with_middleware(layers[1:], method)
    return lambda request: layers[0](request, inner_method)


def _check_meta(meta: Json) -> None:
    """Raise `ProtocolError` unless the `_meta` of a modern request is valid."""
    if meta[VERSION_KEY] != MODERN:
        data = {"supported": [MODERN], "requested": meta[VERSION_KEY]}
        raise ProtocolError(messages.UNSUPPORTED_VERSION, "Unsupported protocol version", data)
    if not isinstance(meta.get(CAPABILITIES_KEY), dict):
        raise ProtocolError(INVALID_PARAMS, f"`_meta` needs {CAPABILITIES_KEY}.")
    if LOG_LEVEL_KEY in meta:
        checked_log_level(meta[LOG_LEVEL_KEY])


def _handle_notification_or_response(message: Message, connection: Connection, session: Session) -> None:
    if message.method is None and message.id in connection.asked:
        resolve_future(connection.asked[message.id], (message, session.caller))
    elif message.method == "notifications/cancelled":
        id = (message.params or {}).get("requestId")
        if isinstance(id, int | str) and id in connection.running:
            connection.running[id].cancel()
