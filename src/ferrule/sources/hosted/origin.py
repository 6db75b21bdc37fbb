"""This module describes a request's client as a hosted server's own transports would describe it."""

from contextvars import ContextVar
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from msgspec import Struct
from starlette.requests import Request as HttpRequest

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import Exchange
from ferrule.mcp.server.request import Request
from ferrule.sources.hosted.libraries import Transport

_ANONYMOUS = Caller().id


class Origin(Struct):
    """An Origin says who sent a request, and over which transport."""

    conversation: tuple[str, str]
    """The ids of the caller and of the conversation."""
    transport: Transport = None
    meta: Json = {}
    """The request's `_meta`, which in the modern era also describes its client."""
    capabilities: Json = {}
    user: AuthenticatedUser | None = None
    http: HttpRequest | None = None


CURRENT_ORIGIN: ContextVar[Origin | None] = ContextVar("CURRENT_ORIGIN", default=None)
"""This is the origin of the MCP request that the current task works on. A call from Python has none."""


def origin_of_request(request: Request) -> Origin:
    caller = request.session.caller
    origin = Origin((caller.id, request.session.id), "stdio", request.meta, request.capabilities)
    if isinstance(request.stream, Exchange):
        origin.transport = "streamable-http"
        origin.http = HttpRequest(dict(request.stream.scope))
        origin.user = _http_user(caller, request.stream)
        origin.http.scope["user"] = origin.user
    elif request.stream is None or caller.id != _ANONYMOUS:
        # The server skips its auth checks on stdio, which is right only for the local user.
        origin.transport = None
        origin.user = _user(caller, "")
    return origin


def origin_of_call(ctx: Context) -> Origin:
    conversation = ctx.caller.id, ctx.conversation
    origin = CURRENT_ORIGIN.get()
    # A tool may open a session of its own, for another caller.
    if origin and origin.conversation == conversation:
        return origin
    capabilities: Json = {kind: {} for kind in ("elicitation", "sampling", "roots") if ctx.can_ask(kind)}
    return Origin(conversation, None, {"progressToken": 1}, capabilities, _user(ctx.caller, ""))


def origin_of_listing(caller: Caller) -> Origin:
    """Return the origin of a list that Python code wants for a caller, outside any conversation."""
    return Origin((caller.id, "ferrule:listing"), user=_user(caller, ""))


def _http_user(caller: Caller, exchange: Exchange) -> AuthenticatedUser | None:
    verified: Any = exchange.scope.get("access_token")
    if verified:
        return AuthenticatedUser(verified)
    authorization = exchange.headers.get(b"authorization", b"").decode("latin-1")
    return _user(caller, authorization.partition(" ")[2].strip())


def _user(caller: Caller, token: str) -> AuthenticatedUser | None:
    if caller.id == _ANONYMOUS and not caller.scopes:
        return None
    claims = dict(caller.claims)
    client_id = str(claims.get("client_id") or claims.get("azp") or caller.id)
    scopes = sorted(caller.scopes)
    return AuthenticatedUser(
        AccessToken(token=token, client_id=client_id, scopes=scopes, subject=caller.id, claims=claims)
    )
