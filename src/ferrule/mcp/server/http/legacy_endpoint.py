"""Start and end the HTTP sessions of legacy clients, and pass taint on from one session to the next."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ferrule.core.errors import ToolError
from ferrule.core.taint import Taint
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.messages import Message, client_name
from ferrule.mcp.server.handover import HANDOVER_SECONDS
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.mcp.server.http.legacy_sessions import LegacySession, LegacySessions, conversation_id_of
from ferrule.mcp.server.server import Server
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session

SESSION_HEADER = b"mcp-session-id"
INHERIT_SECONDS = 15 * 60


class LegacyEndpoint:
    """A LegacyEndpoint is the part of the MCP endpoint that deals with `Mcp-Session-Id`.

    Args:
        session_for: Returns the runtime's session for a caller and the id of a conversation.
        id_prefix: The start of every session id, which tells the other workers where the session lives.
    """

    def __init__(self, server: Server, session_for: Callable[[Caller, str], Session], id_prefix: str) -> None:
        self.sessions = LegacySessions()
        self._server = server
        self._runtime = server.runtime
        self._session_for = session_for
        self._id_prefix = id_prefix

    async def initialize(self, message: Message, exchange: Exchange, caller: Caller) -> None:
        """Start a session, with the taint that earlier sessions have left for it."""
        legacy = LegacySession(caller, self._id_prefix)
        session = self._session_for(caller, legacy.conversation_id)
        name = client_name((message.params or {}).get("clientInfo"))
        session.conversation.client_name = name
        with _store_errors_as_503():
            from_client = await _LeftTaint(self._runtime, caller, name).read()
            from_caller = await _LeftTaint(self._runtime, caller).read()
            if from_client or from_caller:
                await session.conversation.inherit_taint(from_client + from_caller)
        legacy.has_inherited_taint = bool(from_client)
        if not self._server.receive(message, legacy, session, exchange):
            return await exchange.respond(202)
        response = await exchange.wait_for_response()
        if not legacy.version:  # The response is an error.
            return await exchange.respond(200, response)
        legacy.on_close = session.close
        self.sessions.add(legacy)
        return await exchange.respond(200, response, [(SESSION_HEADER, legacy.id.encode())])

    async def find(self, exchange: Exchange, caller: Caller) -> LegacySession:
        """Return the session that a request names. Raises `HttpError`."""
        if SESSION_HEADER not in exchange.headers:
            raise HttpError(400, "Send the Mcp-Session-Id header that `initialize` gave.")
        id = exchange.headers[SESSION_HEADER].decode("latin-1")
        legacy = self.sessions.find(id, caller)
        if legacy:
            return legacy
        # The client will start another session, while its model still has what it read in this one.
        with _store_errors_as_503():
            taint = await self._session_for(caller, conversation_id_of(id)).taint()
            await _LeftTaint(self._runtime, caller).add(taint)
        raise HttpError(404, "The session has ended. Start another with `initialize`.")

    async def stream(self, exchange: Exchange, caller: Caller) -> None:
        """Answer a GET with a stream of the session's notifications."""
        legacy = await self.find(exchange, caller)
        if self._server.stopping.done():
            await exchange.respond(503)
            return
        await legacy.stream(exchange)
        if not legacy.is_busy:  # The TypeScript client disconnects without ending its session.
            await self._hand_over_taint(legacy, caller)

    async def delete(self, exchange: Exchange, caller: Caller) -> None:
        """End a session, as a DELETE asks."""
        legacy = await self.find(exchange, caller)
        await self._hand_over_taint(legacy, caller)
        self.sessions.remove(legacy)
        with suppress(ToolError):  # If the database is down, the session's state expires instead.
            await self._session_for(caller, legacy.conversation_id).reset()
        await exchange.respond(200)

    def end_streams(self) -> None:
        for legacy in self.sessions.all.values():
            legacy.end_stream()

    def close(self) -> None:
        for legacy in list(self.sessions.all.values()):
            self.sessions.remove(legacy)

    async def _hand_over_taint(self, legacy: LegacySession, caller: Caller) -> None:
        """If a session made only one call, leave its taint for its client's next. See handover.py."""
        if legacy.call_count != 1 or legacy.id not in self.sessions.all:
            return
        conversation = self._session_for(caller, legacy.conversation_id).conversation
        conversation.client_name = legacy.client_name
        await self._runtime.dispatcher.pipeline.approvals.hand_over(conversation)
        left_taint = _LeftTaint(self._runtime, caller, legacy.client_name)
        with suppress(ToolError):  # While the database is down, the server starts no session either.
            taint = await conversation.taint()
            if taint:
                await left_taint.add(taint)
            elif legacy.has_inherited_taint:  # A person has chosen to start a new conversation.
                await left_taint.clear()


class _LeftTaint:
    """_LeftTaint is the taint that ended sessions have left, which new sessions inherit for a while.

    With a client's name, it is for that client's next sessions. Without one, it is for all of the caller's,
    because nothing shows which of them replaces a session that was lost in a restart or expired.
    """

    def __init__(self, runtime: BaseRuntime, caller: Caller, client_name: str | None = None) -> None:
        # "estate" and "opened" are keys in state that is already stored, so they cannot change.
        if client_name is None:
            conversation_id = "estate"
            self._seconds = INHERIT_SECONDS
        else:
            conversation_id = f"handover:{client_name}"
            self._seconds = HANDOVER_SECONDS
        self._conversation = runtime.session(caller=caller, id=conversation_id).conversation
        self._records = self._conversation.records("estate")

    async def add(self, taint: Taint) -> None:
        if not taint:
            return
        if not await self._is_recent():
            await self.clear()
        await self._conversation.inherit_taint(taint)
        await self._records.put("opened", str(time.time()))

    async def read(self) -> Taint:
        if await self._is_recent():
            return await self._conversation.taint()
        return ()

    async def clear(self) -> None:
        await self._conversation.forget()

    async def _is_recent(self) -> bool:
        added_at = await self._records.get("opened")
        return added_at is not None and time.time() - float(added_at) < self._seconds


@contextmanager
def _store_errors_as_503() -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        raise HttpError(503, str(error)) from None
