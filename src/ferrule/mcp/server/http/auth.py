"""Identify an HTTP caller by a static bearer token, or by an OAuth access token."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.masking import log, secret
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import HttpError, Scope, is_loopback

if TYPE_CHECKING:
    import httpx2
    from starlette.applications import Starlette

METADATA_PATH = "/.well-known/oauth-protected-resource"
KEYS_FRESH_SECONDS = 600
KEYS_RETRY_SECONDS = 5
VERIFIED_SECONDS = 60
MAX_VERIFIED = 10_000
_ALGORITHMS = [
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
    "Ed25519",
]


class Rejected(HttpError):
    """Rejected means that a request's token is missing or not good enough. `error` is RFC 6750's code."""

    def __init__(self, status: int, message: str, error: str = "") -> None:
        super().__init__(status, message)
        self.error = error


class Auth(ABC):
    """An Auth is one way to tell who a token stands for."""

    scopes: frozenset[str] = frozenset()
    """A client should ask for these scopes when it logs in."""
    namespace = ""
    """This prefix sets the ids of its callers apart from those of another issuer."""
    app: "Starlette | None" = None
    """This ASGI app serves the login's own routes, if it has any."""
    metadata_url: str | None = None
    resource: str | None = None
    """This is the server's public URL, if it is known."""

    @property
    def is_discoverable(self) -> bool:
        """Return whether a client that has no token can find out how to get one."""
        return self.app is not None

    @abstractmethod
    async def identify(self, token: str, scope: Scope | None = None) -> Caller:
        """Return the token's caller. Raises `Rejected`."""


def require_scopes(required: frozenset[str], granted: frozenset[str]) -> None:
    missing = required - granted
    if missing:
        raise Rejected(403, f"The token lacks the scope {' '.join(sorted(missing))}.", "insufficient_scope")


class Tokens(Auth):
    """Tokens are static bearer tokens. Give one, several, or a mapping from each token to its caller."""

    def __init__(self, tokens: str | Iterable[str] | Mapping[str, str | Caller | None]) -> None:
        if isinstance(tokens, str):
            tokens = [tokens]
        if not isinstance(tokens, Mapping):
            tokens = dict.fromkeys(tokens)
        self._callers: dict[bytes, Caller] = {}
        for token, caller in tokens.items():
            if not token.strip():
                raise SetupError("A token cannot be empty.")
            if token.lower().split()[:-1] == ["bearer"]:
                raise SetupError("Write a token without `Bearer`, which belongs only in the client's header.")
            # The time that it takes to look up a hash reveals nothing about the token.
            hashed = sha256(secret(token.strip()).encode()).digest()
            name = caller or f"token-{sha256(hashed).hexdigest()[:8]}"
            self._callers[hashed] = Caller(name) if isinstance(name, str) else name

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """Return the tokens in a list such as `ann:TOKEN1,TOKEN2`, or None if it is empty."""
        callers: dict[str, str | None] = {}
        for entry in re.split(r"[,\n]", text):
            if not entry.strip():
                continue
            caller, _, token = (part.strip() for part in entry.rpartition(":"))
            if ":" in caller or len(token.split()) > 1:
                raise SetupError("Write tokens as CALLER:TOKEN, with commas between them.")
            if not caller and re.match(
                r"[\w.@-]+=+[^=]", token
            ):  # RFC 6750 allows `=` only at a token's end.
                raise SetupError("Write tokens as CALLER:TOKEN, with a colon in place of the `=`.")
            if callers.setdefault(token, caller or None) != (caller or None):
                raise SetupError("Two callers have the same token.")
        return cls(callers) if callers else None

    async def identify(self, token: str, scope: Scope | None = None) -> Caller:
        caller = self._callers.get(sha256(token.encode()).digest())
        if caller is None:
            raise Rejected(401, "The token is not valid.", "invalid_token")
        return caller


class OAuth(Auth):
    """OAuth accepts the JWT access tokens of one issuer. The caller is the token's `sub`.

    Args:
        audience: What a token's `aud` must be: this server's public URL, or a name such as `api://shop`.
        resource: This server's public URL, if the audience is not. With neither, the request's own is used.
        scopes: The scopes that every token must have. Rules can ask for more, with `by scope:NAME`.
        jwks_url: The URL of the issuer's keys. By default it is read from the issuer's metadata.
    """

    def __init__(
        self,
        issuer: str,
        audience: str,
        *,
        resource: str | None = None,
        scopes: Iterable[str] = (),
        jwks_url: str | None = None,
    ) -> None:
        if not audience.strip():
            raise SetupError("The audience cannot be empty.")
        if resource and not _is_web_address(resource):
            raise SetupError(f"The resource is this server's public URL, not {resource!r}.")
        if not resource and _is_web_address(audience):
            resource = audience
        self.resource = resource or None
        self.scopes = _scope_set(scopes)
        self.namespace = issuer.partition("://")[2].rstrip("/").replace(":", "_")
        self._issuer = _require_https(issuer)
        self._audience = audience
        self._jwks_url = _require_https(jwks_url) if jwks_url else None
        self._keys: Any = None
        self._keys_fetched_at = float("-inf")
        self._keys_tried_at = float("-inf")
        self._fetching = asyncio.Lock()
        self._verified: OrderedDict[str, tuple[Caller, float]] = OrderedDict()

    @property
    def is_discoverable(self) -> bool:
        return True

    def metadata(self, resource: str) -> Json:
        """Return the protected resource metadata of RFC 9728."""
        return {
            "resource": resource,
            "authorization_servers": [self._issuer],
            "bearer_methods_supported": ["header"],
            "scopes_supported": sorted(self.scopes),
        }

    async def identify(self, token: str, scope: Scope | None = None) -> Caller:
        # Checking a signature costs more than a whole call, and a client sends the same token every time.
        if token in self._verified:
            caller, expires_at = self._verified[token]
            if time.time() < expires_at:
                return caller
        caller = await self._check(token)
        if len(self._verified) >= MAX_VERIFIED:
            self._verified.popitem(last=False)
        self._verified[token] = caller, min(caller.claims["exp"], time.time() + VERIFIED_SECONDS)
        return caller

    async def _check(self, token: str) -> Caller:
        from joserfc.errors import BadSignatureError, InvalidKeyIdError, JoseError

        try:
            try:
                claims = self._verify(token, await self._key_set(KEYS_FRESH_SECONDS))
            except (InvalidKeyIdError, BadSignatureError):  # The issuer may have a new key.
                claims = self._verify(token, await self._key_set(KEYS_RETRY_SECONDS))
            scopes = self._scopes_of(claims)
        except (JoseError, ValueError, TypeError) as error:
            raise Rejected(401, f"The token is not valid: {error}", "invalid_token") from None
        require_scopes(self.scopes, scopes)
        return Caller(str(claims["sub"]), scopes, claims)

    def _scopes_of(self, claims: Json) -> frozenset[str]:
        """Return the scopes that a token grants, with Entra's short names also in full.

        A client asks Entra for `api://shop/use`, and gets a token with `use` in its `scp`.
        `api://shop/.default` stands for whatever the client may have, and is in no token.
        """
        short_names = _scope_set(claims.get("scp") or ())
        granted = set(_scope_set(claims.get("scope") or ()) | short_names)
        for scope in self.scopes:
            prefix, _, name = scope.rpartition("/")
            if prefix and (name in short_names or name == ".default"):
                granted.add(scope)
        return frozenset(granted)

    def _verify(self, token: str, keys: Any) -> Json:
        from joserfc import jws, jwt

        # Issuers add header fields of their own.
        registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        claims = jwt.decode(token, keys, registry=registry).claims
        jwt.JWTClaimsRegistry(
            leeway=5,
            iss={"essential": True, "value": self._issuer},
            aud={"essential": True, "value": self._audience},
            exp={"essential": True},
            sub={"essential": True},
        ).validate(claims)
        return claims

    async def _key_set(self, max_age: float) -> Any:
        """Return the issuer's keys, after trying to fetch them again if they are older than `max_age`."""
        if time.monotonic() - self._keys_fetched_at > max_age:
            async with self._fetching:
                if time.monotonic() - self._keys_tried_at > KEYS_RETRY_SECONDS:
                    try:
                        self._keys = await self._fetch_keys()
                        self._keys_fetched_at = time.monotonic()
                    except Exception as error:
                        log.warning("The keys of %s cannot be read: %r", self._issuer, error)
                    self._keys_tried_at = time.monotonic()
        if self._keys is None:
            raise Rejected(503, "The issuer's keys cannot be read, so no token can be checked.")
        return self._keys

    async def _fetch_keys(self) -> Any:
        import httpx2
        from joserfc.jwk import KeySet

        async with httpx2.AsyncClient(timeout=5) as client:
            self._jwks_url = self._jwks_url or await self._discover_jwks_url(client)
            return KeySet.import_key_set((await client.get(self._jwks_url)).raise_for_status().json())

    async def _discover_jwks_url(self, client: "httpx2.AsyncClient") -> str:
        problem = "The issuer publishes no metadata."
        for url in _metadata_urls(self._issuer):
            with suppress(ValueError, LookupError, TypeError):  # The URL may give a login page instead.
                metadata = (await client.get(url)).json()
                if metadata["issuer"] == self._issuer:
                    return _require_https(metadata["jwks_uri"])
                problem = f"The issuer calls itself {metadata['issuer']!r}, so give exactly that."
        raise SetupError(problem)


def _scope_set(value: str | Iterable[str]) -> frozenset[str]:
    return frozenset(value.split() if isinstance(value, str) else value)


def _is_web_address(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def _metadata_urls(issuer: str) -> list[str]:
    parts = urlsplit(issuer.rstrip("/"))
    return [
        f"{parts.scheme}://{parts.netloc}/.well-known/oauth-authorization-server{parts.path}",
        f"{parts.geturl()}/.well-known/openid-configuration",
    ]


def _require_https(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname or "")):
        raise SetupError(f"{url} must be an https URL, since keys are read from it.")
    return url
