"""An MCP server over a runtime: messages in, responses out, for any transport."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import ferrule
from ferrule.core.data import Json
from ferrule.core.skill import Extension
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import INVALID_PARAMS, MODERN, Message, ProtocolError
from ferrule.mcp.server.connection import Connection, ResponseStream
from ferrule.mcp.server.methods import LEGACY_METHODS, MODERN_METHODS, checked_log_level
from ferrule.mcp.server.metrics import Counts
from ferrule.mcp.server.request import Method, Request
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session
from ferrule.runtime.upstreams import log_warnings, wait_for_upstreams
from ferrule.system.tasks import settle, start_task

if TYPE_CHECKING:
    from ferrule.mcp.server.suspended import SuspendedRequests

MAX_RUNNING = 10_000
RequestMiddleware = Callable[[Request, Method], Awaitable[Json]]
Page = Callable[..., Awaitable[None]]
"""A Page gets an ASGI scope, its `Exchange`, and the server's check of a bearer token if it has one."""
OpenServer = Callable[[], AbstractAsyncContextManager["Server"]]
"""An OpenServer opens a runtime, and gives a transport the server for it."""


class Server:
    """A Server answers the MCP messages that a transport gives it. Make it once its runtime is open.

    Args:
        extensions: MCP extensions of the server's own. Their methods replace the standard ones.
        middleware: A function round each request.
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
        skills = list(runtime.skills.values())
        server_name = skills[0].name if len(skills) == 1 else "ferrule"
        self.info: Json = {"name": server_name, "version": ferrule.__version__}
        if len(skills) == 1 and skills[0].version:
            self.info["version"] = skills[0].version
        if len(skills) == 1 and skills[0].icons:
            self.info["icons"] = skills[0].icons
        self.result_meta: Json = {messages.SERVER_KEY: self.info}
        self.stopping: asyncio.Future[None] = self._loop.create_future()
        self._extensions = list(extensions)
        self.counts: Counts | None = None
        self._own_middleware = middleware
        self.follow_skills()
        runtime.on_skill_added(self.follow_skills)
        self._modern_methods = dict(MODERN_METHODS)
        self._legacy_methods = dict(LEGACY_METHODS)
        for extension in self._extensions:
            self._modern_methods.update(extension.methods)
            # The legacy era has no extensions, but a standard method must behave the same in both.
            for name in extension.methods.keys() & LEGACY_METHODS.keys():
                self._legacy_methods[name] = extension.methods[name]
        self._suspended: SuspendedRequests | None = None
        self._warnings = log_warnings(runtime)

    def follow_skills(self) -> None:
        """Take up the request middleware of the skills that the runtime has now."""
        skills = self.runtime.skills.values()
        self._middleware = _stack([self._own_middleware, *(skill.request_middleware for skill in skills)])

    def receive(
        self, message: Message, connection: Connection, session: Session, stream: ResponseStream
    ) -> bool:
        """Start work on a message. Return whether it is a request, which ends in `stream.finish`."""
        if message.method is None or message.id is None:
            _handle_notification_or_response(message, connection)
            return False
        if message.method in messages.CALL_METHODS and "requestState" not in (message.params or ()):
            connection.call_count += 1
        request = Request(self, message.id, message, connection, session, stream)
        task = start_task(self._serve(request), self._loop)
        if not task.done():
            request.task = task
        return True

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
        """End what would wait for ever: streams of changes, and calls that wait for a retry."""
        settle(self.stopping, None)
        if self._suspended:
            self._suspended.cancel_all()

    def close(self) -> None:
        self.stop()
        if self._warnings:
            self._warnings.cancel()
        if self._suspended:
            self._suspended.close()

    async def _serve(self, request: Request) -> None:
        try:
            method = self._method_for(request)
            if request.connection.inheriting:
                await asyncio.shield(request.connection.inheriting)
            catalog = self.runtime.catalog
            if catalog.upstreams:
                caller = request.session.caller
                host = request.connection.client_name or messages.client_name(
                    request.meta.get(messages.CLIENT_KEY)
                )
                await wait_for_upstreams(
                    catalog, request.method, request.params, caller, request.capabilities, host
                )
            if "requestState" in request.params and request.modern:
                await self._suspended_requests().resume(request)
            elif self._middleware:
                request.respond(await self._middleware(request, method))
            else:
                request.respond(await method(request))
        except Exception as error:
            request.fail(error)
        except asyncio.CancelledError:
            request.finish(None)
            raise

    def _method_for(self, request: Request) -> Method:
        if request.modern:
            _check_meta(request.meta)
        elif not request.connection.version and request.method not in ("initialize", "ping"):
            problem = f"Put {messages.VERSION_KEY} in `_meta`, or `initialize` first."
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
            # A server's instructions are pinned. The description of another import would not be.
            is_imported = any(tool.imported for tool in skill.tools.values())
            if skill.instructions:
                lines.append(f"{skill.name}: {skill.instructions}")
            elif skill.description and not is_imported:
                lines.append(f"{skill.name}: {skill.description}")
        return "\n".join(lines)

    def _suspended_requests(self) -> "SuspendedRequests":
        """These are made at the first question, which most servers never ask."""
        if self._suspended is None:
            from ferrule.mcp.server.suspended import SuspendedRequests

            self._suspended = SuspendedRequests(self.runtime, self.receive)
        return self._suspended


def _stack(layers: list[RequestMiddleware | None]) -> RequestMiddleware | None:
    """Join the layers that there are into one, with the first outermost."""
    present = [layer for layer in layers if layer]
    if len(present) <= 1:
        return present[0] if present else None

    def stacked(request: Request, method: Method) -> Awaitable[Json]:
        for layer in reversed(present):
            method = _around(layer, method)
        return method(request)

    return stacked


def _around(layer: RequestMiddleware, method: Method) -> Method:
    return lambda request: layer(request, method)


def _check_meta(meta: Json) -> None:
    if meta[messages.VERSION_KEY] != MODERN:
        data = {"supported": [MODERN], "requested": meta[messages.VERSION_KEY]}
        raise ProtocolError(messages.UNSUPPORTED_VERSION, "Unsupported protocol version", data)
    if not isinstance(meta.get(messages.CAPABILITIES_KEY), dict):
        raise ProtocolError(INVALID_PARAMS, f"`_meta` needs {messages.CAPABILITIES_KEY}.")
    if messages.LOG_LEVEL_KEY in meta:
        checked_log_level(meta[messages.LOG_LEVEL_KEY])


def _handle_notification_or_response(message: Message, connection: Connection) -> None:
    if message.method is None and message.id in connection.asked:
        settle(connection.asked[message.id], message)
    elif message.method == "notifications/cancelled":
        id = (message.params or {}).get("requestId")
        if isinstance(id, int | str) and id in connection.running:
            connection.running[id].cancel()
