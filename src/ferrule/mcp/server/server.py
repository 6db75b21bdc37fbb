"""An MCP server over a runtime: messages in, responses out, for any transport."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

import ferrule
from ferrule.core.data import Json
from ferrule.core.masking import log
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import INVALID_PARAMS, MODERN, Message, ProtocolError, Send
from ferrule.mcp.server.methods import LEGACY_METHODS, MODERN_METHODS, Method, checked_log_level
from ferrule.mcp.server.request import Peer, Request
from ferrule.runtime.runtime import Runtime
from ferrule.runtime.session import Session
from ferrule.system.eager import Started
from ferrule.system.threads import settle

if TYPE_CHECKING:
    from ferrule.mcp.server.suspended import Suspended

MAX_RUNNING = 10_000
Reply = Json | asyncio.Future[Json] | None


class Server:
    """Make it inside the open runtime's loop."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        skills = [*runtime.skills.values()]
        self.info = {
            "name": skills[0].name if len(skills) == 1 else "ferrule",
            "version": ferrule.__version__,
        }
        self.result_meta = {messages.SERVER_KEY: self.info}
        self.stopping: asyncio.Future[None] = runtime.starter.loop.create_future()
        self._start = runtime.starter.start
        self._suspended: Suspended | None = None
        self._traced = None
        if runtime.is_traced:
            from ferrule.mcp.spans import traced

            self._traced = traced
        for line in runtime.troubles():
            log.warning("%s", line)

    @property
    def suspended(self) -> "Suspended":
        """Made at the first question, which most servers never ask."""
        if self._suspended is None:
            from ferrule.mcp.server.suspended import Suspended

            self._suspended = Suspended(self)
        return self._suspended

    def description(self) -> Json:
        skills = self.runtime.skills.values()
        changing = {"listChanged": True}
        capabilities: Json = {
            "tools": changing,
            "prompts": changing,
            "resources": changing | {"subscribe": True},
        }
        capabilities |= {"completions": {}, "logging": {}}
        extensions = {each.id: each.settings for skill in skills for each in skill.extensions}
        if self.runtime.tasks:
            extensions[messages.TASKS] = {}
        if extensions:
            capabilities["extensions"] = extensions
        # An imported server's own words would reach the model as instructions, unfenced.
        own = [skill for skill in skills if not any(tool.imported for tool in skill.tools.values())]
        notes = "\n".join(f"{skill.name}: {skill.description}" for skill in own if skill.description)
        return {"capabilities": capabilities} | ({"instructions": notes} if notes else {})

    def receive(self, message: Message, peer: Peer, session: Session, send: Send) -> Reply:
        """The response, or a future for it, or None if the message wants none.

        `send` takes what belongs to this request meanwhile: progress, logs and live questions.
        """
        if message.method is None or message.id is None:
            return self._note(message, peer)
        request = Request(self, message, peer, session, send)
        try:
            method = self._method(request)
            if "requestState" in request.params and request.modern:
                reply = self.suspended.resume(request)
            else:
                outcome = self._start(self._traced(method, request) if self._traced else method(request))
                if not isinstance(outcome, Started):
                    return request.response(outcome)
                request.task = outcome
                reply = request.follow()
        except Exception as error:
            return request.error_response(error)
        id = message.id
        peer.running[id] = reply
        reply.add_done_callback(lambda _: peer.running.get(id) is reply and peer.running.pop(id))
        return reply

    def stop(self) -> None:
        """End what would wait for ever: streams of changes, and calls that wait for a retry."""
        settle(self.stopping, None)
        if self._suspended:
            self._suspended.close()

    def _method(self, request: Request) -> Method:
        meta = request.meta
        if request.modern:
            if meta[messages.VERSION_KEY] != MODERN:
                data = {"supported": [MODERN], "requested": meta[messages.VERSION_KEY]}
                raise ProtocolError(messages.UNSUPPORTED_VERSION, "Unsupported protocol version", data)
            if not isinstance(meta.get(messages.CAPABILITIES_KEY), dict):
                raise ProtocolError(INVALID_PARAMS, f"`_meta` needs {messages.CAPABILITIES_KEY}.")
            if messages.LOG_LEVEL_KEY in meta:
                checked_log_level(meta[messages.LOG_LEVEL_KEY])
        elif not request.peer.version and request.method not in ("initialize", "ping"):
            raise ProtocolError(
                INVALID_PARAMS, f"Put {messages.VERSION_KEY} in `_meta`, or `initialize` first."
            )
        if len(request.peer.running) >= MAX_RUNNING:
            raise ProtocolError(messages.INTERNAL_ERROR, f"{MAX_RUNNING} requests are already running.")
        methods = MODERN_METHODS if request.modern else LEGACY_METHODS
        return methods.get(request.method) or self._extended(request)

    def _extended(self, request: Request) -> Method:
        if self.runtime.tasks and request.modern:
            from ferrule.ext.tasks import tasks

            if request.method in tasks.METHODS:
                return partial(tasks.METHODS[request.method], self.runtime.tasks)
        for skill in self.runtime.skills.values():
            for extension in skill.extensions:
                if request.method in extension.methods:
                    return extension.methods[request.method]
        raise ProtocolError(messages.METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")

    def _note(self, message: Message, peer: Peer) -> Reply:
        if message.method is None and message.id in peer.asked:
            settle(peer.asked[message.id], message)
        elif message.method == "notifications/cancelled":
            id = (message.params or {}).get("requestId")
            if isinstance(id, int | str) and id in peer.running:
                peer.running[id].cancel()
        return None
