"""Combine a server's login methods, and tell a client that has no valid token how to log in."""

import re
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from ferrule.core.data import as_sequence
from ferrule.core.errors import SetupError
from ferrule.core.skill import Skill
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.auth import METADATA_PATH, Auth, OAuth, Rejected, Tokens
from ferrule.mcp.server.http.exchange import Exchange, Scope
from ferrule.mcp.server.http.verifiers import Verifier

_HOST = re.compile(rb"[\w.:\[\]-]+")


class Login:
    """A Login tries a token on each of its methods. Clients are sent to the first discoverable one."""

    def __init__(self, auth: Any) -> None:
        methods = [_as_method(item) for item in as_sequence(auth)]
        if not methods:
            raise SetupError("`auth` is an empty list. For a server without auth, leave it out.")
        static_tokens = [method for method in methods if isinstance(method, Tokens)]
        issuers = [method for method in methods if not isinstance(method, Tokens)]
        self._advertised = next((method for method in issuers if method.is_discoverable), None)
        self.public_url = next((method.resource.rstrip("/") for method in issuers if method.resource), None)
        # A static token must not be shown to an issuer, so those come first. And two issuers may each have
        # an `ann`, so the callers of all but the first get a prefix.
        self._methods: list[tuple[Auth, str]] = [(method, "") for method in [*static_tokens, *issuers[:1]]]
        for method in issuers[1:]:
            prefix = f"{method.namespace}/"
            while any(prefix == taken for _, taken in self._methods):
                prefix += "/"
            self._methods.append((method, prefix))

    async def identify(self, token: str | None, exchange: Exchange) -> Caller:
        """Return the caller of a request's token. Raises `Rejected`, with a WWW-Authenticate header."""
        if not token:
            raise self._with_challenge(Rejected(401, "This server needs a bearer token."), exchange)
        rejection = None
        for method, prefix in self._methods:
            try:
                caller = await method.identify(token, exchange.scope)
            except Rejected as error:
                if rejection is None or rejection.status == 401:  # Any other status says more.
                    rejection = error
                continue
            return Caller(prefix + caller.id, caller.scopes, caller.claims) if prefix else caller
        assert rejection
        raise self._with_challenge(rejection, exchange)

    def has_route(self, scope: Scope) -> bool:
        """Return whether a request is for one of the login's routes."""
        method = self._advertised
        if isinstance(method, OAuth) and scope["path"].startswith(METADATA_PATH):
            return True
        if not (method and method.app):
            return False
        from starlette.routing import Match

        return any(route.matches(_at_root(scope))[0] is not Match.NONE for route in method.app.routes)

    async def serve(self, exchange: Exchange) -> bool:
        """Answer a request for one of the login's routes, such as its metadata. Return whether it did."""
        method, scope = self._advertised, exchange.scope
        path: str = scope["path"]
        if isinstance(method, OAuth) and path.startswith(METADATA_PATH):
            resource = method.resource or _origin(exchange) + (path.removeprefix(METADATA_PATH) or "/mcp")
            await exchange.respond(200, method.metadata(resource))
            return True
        if method and method.app:
            await method.app(_at_root(scope), exchange.receive, exchange.transmit)
            return True
        return False

    def _with_challenge(self, rejection: Rejected, exchange: Exchange) -> Rejected:
        fields = {"error": rejection.error}
        if method := self._advertised:
            fields["resource_metadata"] = method.metadata_url or ""
            if isinstance(method, OAuth):
                endpoint = exchange.scope.get("root_path", "") + "/mcp"
                resource = urlsplit(method.resource or _origin(exchange) + endpoint)
                url = f"{resource.scheme}://{resource.netloc}{METADATA_PATH}{resource.path.rstrip('/')}"
                fields["resource_metadata"] = url
            fields["scope"] = " ".join(sorted(method.scopes))
        listing = ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)
        if rejection.status < 500:
            rejection.headers = [(b"www-authenticate", f"Bearer {listing}".strip().encode())]
        return rejection


def login_for(skills: Collection[Skill], auth: Any) -> Login | None:
    """Return the login for some skills: `auth`, or else their own. Raises `SetupError`."""
    for skill in skills:
        if skill.stdio_only:
            raise SetupError(f"{skill.name!r} cannot be served over HTTP: {skill.stdio_only}.")
        if auth is None:
            auth = skill.auth
        if skill.auth is not None and not any(item is skill.auth for item in as_sequence(auth)):
            raise SetupError(f"{skill.name!r} has auth of its own, so the server cannot have another.")
    if auth is not None:
        return Login(auth)
    names = [skill.name for skill in skills if skill.needs_token]
    if names:
        raise SetupError(f"Over HTTP, {' and '.join(names)} can be served only with auth.")
    return None


def check_late_skill(skill: Skill) -> None:
    """Refuse to add a skill to a running HTTP server if the server would not apply its restrictions."""
    if skill.stdio_only or skill.auth is not None:
        why = skill.stdio_only or "it has auth of its own"
        raise SetupError(f"{skill.name!r} cannot be added to a server on HTTP: {why}.")


def bearer_token(exchange: Exchange) -> str | None:
    scheme, _, token = exchange.headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _as_method(item: Any) -> Auth:
    if isinstance(item, Tokens | OAuth):
        return item
    if not isinstance(item, type) and hasattr(item, "verify_token"):
        return Verifier(item)
    raise SetupError(
        "`auth` takes ferrule.Tokens, ferrule.OAuth, a TokenVerifier of the MCP SDK, a FastMCP auth provider,"
        f" or a list of them, and not an object of type {type(item).__name__}."
    )


def _origin(exchange: Exchange) -> str:
    """Return the origin that this client used. It may be forged, so only this client is told it."""
    host = exchange.headers.get(b"host", b"")
    is_secure = exchange.headers.get(b"x-forwarded-proto") == b"https" or exchange.scope["scheme"] == "https"
    scheme = "https" if is_secure else "http"
    name = host.decode() if _HOST.fullmatch(host) else "localhost"
    return f"{scheme}://{name}"


def _at_root(scope: Scope) -> Scope:
    """Return a scope without `root_path` for a well-known path, which always starts at the root."""
    return {**scope, "root_path": ""} if scope["path"].startswith("/.well-known/") else scope
