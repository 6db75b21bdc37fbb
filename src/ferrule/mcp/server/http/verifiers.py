"""Use a token verifier of the official SDK, or a FastMCP auth provider, as a login method."""

import inspect
import time
from typing import Any
from urllib.parse import urljoin

from ferrule.core.data import to_data
from ferrule.core.errors import SetupError
from ferrule.core.masking import log
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.auth import METADATA_PATH, Auth, Rejected, require_scopes
from ferrule.mcp.server.http.exchange import Scope


class Verifier(Auth):
    """A Verifier asks an object with `async def verify_token(token)` about each request's token."""

    def __init__(self, verifier: Any) -> None:
        if not inspect.iscoroutinefunction(verifier.verify_token):
            raise SetupError(f"{type(verifier).__name__}.verify_token must be an async function.")
        self._verifier = verifier
        self._required_scopes = frozenset(getattr(verifier, "required_scopes", None) or ())
        self.scopes = frozenset(getattr(verifier, "challenge_scopes", None) or self._required_scopes)
        self.namespace = type(verifier).__name__
        base_url = getattr(verifier, "resource_base_url", None) or getattr(verifier, "base_url", None)
        if base_url:
            self.resource = f"{str(base_url).rstrip('/')}/mcp"
        routes = verifier.get_routes(mcp_path="/mcp") if hasattr(verifier, "get_routes") else []
        if routes:
            from starlette.applications import Starlette

            self.app = Starlette(routes=routes)
            self.metadata_url = _metadata_url(self.resource, routes)

    async def identify(self, token: str, scope: Scope | None = None) -> Caller:
        try:
            access = await self._verifier.verify_token(token)
        except Exception:
            log.exception("%s failed", self.namespace)
            raise Rejected(503, "The token cannot be checked just now.") from None
        if not access:
            raise Rejected(401, "The token is not valid.", "invalid_token")
        if access.expires_at is not None and access.expires_at < time.time():
            raise Rejected(401, "The token has expired.", "invalid_token")
        scopes = frozenset(access.scopes)
        require_scopes(self._required_scopes, scopes)
        claims = to_data(getattr(access, "claims", None) or {})
        id = (
            getattr(access, "subject", None)
            or claims.get("sub")
            or claims.get("username")
            or access.client_id
        )
        if not id:
            raise Rejected(401, "The token names nobody.", "invalid_token")
        if scope is not None:
            scope["access_token"] = access  # FastMCP's tools ask for it.
        return Caller(str(id), scopes, claims)


def _metadata_url(resource: str | None, routes: list[Any]) -> str | None:
    for route in routes:
        if resource and getattr(route, "path", "").startswith(METADATA_PATH):
            return urljoin(resource, str(route.path))
    return None
