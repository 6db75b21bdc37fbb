"""All of a server's ways to log in, and what a client is told of them."""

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
        static = [method for method in methods if isinstance(method, Tokens)]
        issuers = [method for method in methods if not isinstance(method, Tokens)]
        self._advertised = next((method for method in issuers if method.is_discoverable), None)
        self.public_url = next((method.resource.rstrip("/") for method in issuers if method.resource), None)
        # A static token must not be shown to an issuer, so those come first. And two issuers may each have
        # an `ann`, so the callers of all but the first get a prefix.
        self._methods: list[tuple[Auth, str]] = [(method, "") for method in [*static, *issuers[:1]]]
        for method in issuers[1:]:
            prefix = f"{method.namespace}/"
            while any(prefix == taken for _, taken in self._methods):
                prefix += "/"
            self._methods.append((method, prefix))

    async def identify(self, token: str | None, exchange: Exchange) -> Caller:
        """Return the caller of a request's token. Raises `Rejected`, with the challenge."""
        if not token:
            raise self._challenged(Rejected(401, "This server needs a bearer token."), exchange)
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
        raise self._challenged(rejection, exchange)

    async def serve(self, exchange: Exchange) -> bool:
        """Answer a request for a page of the login, such as its metadata. Return whether there is a login."""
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

    def _challenged(self, rejection: Rejected, exchange: Exchange) -> Rejected:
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
    if local := [skill.name for skill in skills if skill.needs_token]:
        raise SetupError(f"Over HTTP, {' and '.join(local)} can be served only with auth.")
    return None


def check_late_skill(skill: Skill) -> None:
    """Refuse a skill whose own guards a server that is already running on HTTP would not apply."""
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
    """Return the address at which this client reached the server. Nobody else is told it."""
    host = exchange.headers.get(b"host", b"")
    is_secure = exchange.headers.get(b"x-forwarded-proto") == b"https" or exchange.scope["scheme"] == "https"
    return f"{'https' if is_secure else 'http'}://{host.decode() if _HOST.fullmatch(host) else 'localhost'}"


def _at_root(scope: Scope) -> Scope:
    """Well-known paths start at the root, wherever the app that answers them is mounted."""
    return {**scope, "root_path": ""} if scope["path"].startswith("/.well-known/") else scope
