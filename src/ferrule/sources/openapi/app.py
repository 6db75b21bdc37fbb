"""This module calls a FastAPI app in this process, through ASGI."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Protocol

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import log

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Asgi = Callable[[Message, Receive, Send], Awaitable[None]]

APP_URL = "http://localhost"
"""The address that an app sees in its requests. No connection is made to it."""
MAX_BYTES = 50_000_000
"""The limit on a response, from an app or over the network."""


class App(Protocol):
    """An App is the part of `fastapi.FastAPI` that Ferrule needs."""

    title: str

    @property
    def router(self) -> Any: ...

    def openapi(self) -> Json: ...

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None: ...


def name_of(app: App) -> str:
    words = re.findall("[a-z0-9]+", app.title.lower())
    return "api" if words in ([], ["fastapi"]) else "_".join(words)


@asynccontextmanager
async def running(app: App, with_lifespan: bool) -> AsyncIterator[Asgi]:
    """Run an app's lifespan and pass its state to each request, as a web server does."""
    async with AsyncExitStack() as stack:
        state = None
        if with_lifespan:
            state = await stack.enter_async_context(app.router.lifespan_context(app))

        async def serve(scope: Message, receive: Receive, send: Send) -> None:
            scope["state"] = dict(state or {})
            response = _Response(send)
            try:
                await app(scope, receive, response.send)
            except Exception:
                if response.size > MAX_BYTES:
                    raise ToolError(f"The response has more than {MAX_BYTES:,} bytes.") from None
                # Starlette answers with a 500, and then raises the error for the server to log.
                log.exception("%s %s failed", scope["method"], scope["path"])
                if not response.is_complete:
                    raise ToolError("The app failed before it had finished its response.") from None

        yield serve


class _Response:
    """A _Response stops a response that is too large, since the transport holds all of it in memory."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.size = 0
        self.is_complete = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            self.size += len(message.get("body", b""))
            if self.size > MAX_BYTES:
                raise OSError("the response is too large")
            self.is_complete = not message.get("more_body")
        await self._send(message)
