"""Who is calling over HTTP: static bearer tokens, or an OAuth resource server's checks."""

import asyncio
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Protocol, Self
from urllib.parse import urlsplit

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.masking import log, secret
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import HttpError, is_loopback

if TYPE_CHECKING:
    import httpx2

METADATA_PATH = "/.well-known/oauth-protected-resource"
KEYS_FRESH_SECONDS = 600
KEYS_RETRY_SECONDS = 5
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_ALGORITHMS += ["EdDSA", "Ed25519"]


class Auth(Protocol):
    metadata: Json | None
    """The protected resource metadata (RFC 9728), if clients can discover how to log in."""

    async def identify(self, token: str | None) -> Caller:
        """Raises `HttpError` with the challenge."""


def _challenge(status: int, message: str, **fields: str) -> HttpError:
    listing = ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)
    return HttpError(status, message, [(b"www-authenticate", f"Bearer {listing}".strip().encode())])


class Tokens:
    """Static bearer tokens: one, several, or a mapping from each token to its caller."""

    metadata: Json | None = None

    def __init__(self, tokens: str | Iterable[str] | Mapping[str, str | Caller | None]) -> None:
        tokens = [tokens] if isinstance(tokens, str) else tokens
        self._callers: dict[bytes, Caller] = {}
        for token, caller in (tokens if isinstance(tokens, Mapping) else dict.fromkeys(tokens)).items():
            if not token.strip():
                raise SetupError("A token cannot be empty.")
            # Looking up the hash takes a time that says nothing of the token.
            hashed = sha256(secret(token).encode()).digest()
            name = caller or f"token-{sha256(hashed).hexdigest()[:8]}"
            self._callers[hashed] = Caller(name) if isinstance(name, str) else name

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """Those of a list such as `ann:TOKEN1,TOKEN2`, if it has any."""
        entries = [each.strip().rpartition(":") for each in re.split(r"[,\n]", text) if each.strip()]
        if any(":" in caller or len(token.split()) > 1 for caller, _, token in entries):
            raise SetupError("Write tokens as CALLER:TOKEN, with commas between them.")
        return (
            cls({token.strip(): caller.strip() or None for caller, _, token in entries}) if entries else None
        )

    async def identify(self, token: str | None) -> Caller:
        if token is None:
            raise _challenge(401, "This server needs a bearer token.")
        caller = self._callers.get(sha256(token.encode()).digest())
        if caller is None:
            raise _challenge(401, "The token is not valid.", error="invalid_token")
        return caller


class OAuth:
    """JWT access tokens from one issuer. The caller is the token's `sub`.

    Args:
        audience: This server's public URL, such as `https://tools.example.com/mcp`.
        scopes: What every token must have. Rules can ask for more, with `by scope:NAME`.
        jwks_url: Left out, it is read from the issuer's metadata.
    """

    def __init__(
        self, issuer: str, audience: str, *, scopes: Iterable[str] = (), jwks_url: str | None = None
    ) -> None:
        self._issuer, self._audience = _secure(issuer), audience
        self._jwks_url = jwks_url and _secure(jwks_url)
        self._scopes = frozenset(scopes.split() if isinstance(scopes, str) else scopes)
        own = urlsplit(audience)
        if own.scheme not in ("http", "https"):
            raise SetupError(f"The audience is this server's own URL, not {audience!r}.")
        self.metadata: Json | None = {"resource": audience, "authorization_servers": [issuer]}
        self.metadata |= {"bearer_methods_supported": ["header"], "scopes_supported": sorted(self._scopes)}
        metadata_url = f"{own.scheme}://{own.netloc}{METADATA_PATH}{own.path.rstrip('/')}"
        self._hints = {"resource_metadata": metadata_url, "scope": " ".join(sorted(self._scopes))}
        self._keys: Any = None
        self._fetched = self._tried = float("-inf")
        self._fetching = asyncio.Lock()

    async def identify(self, token: str | None) -> Caller:
        from joserfc.errors import BadSignatureError, InvalidKeyIdError, JoseError

        if token is None:
            raise _challenge(401, "This server needs an access token.", **self._hints)
        try:
            try:
                claims = self._verify(token, await self._key_set(KEYS_FRESH_SECONDS))
            except (InvalidKeyIdError, BadSignatureError):  # The issuer may have a new key.
                claims = self._verify(token, await self._key_set(KEYS_RETRY_SECONDS))
            granted = claims.get("scope") or claims.get("scp") or ()
            scopes = frozenset(granted.split() if isinstance(granted, str) else granted)
        except (JoseError, ValueError, TypeError) as error:
            raise _challenge(
                401, f"The token is not valid: {error}", error="invalid_token", **self._hints
            ) from None
        if missing := self._scopes - scopes:
            message = f"The token lacks the scope {' '.join(sorted(missing))}."
            raise _challenge(403, message, error="insufficient_scope", **self._hints)
        return Caller(claims["sub"], scopes)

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
        if time.monotonic() - self._fetched > max_age:
            async with self._fetching:
                if time.monotonic() - self._tried > KEYS_RETRY_SECONDS:
                    try:
                        self._keys, self._fetched = await self._fetch_keys(), time.monotonic()
                    except Exception as error:
                        log.warning("The keys of %s cannot be read: %r", self._issuer, error)
                    self._tried = time.monotonic()
        if self._keys is None:
            raise HttpError(503, "The issuer's keys cannot be read, so no token can be checked.")
        return self._keys

    async def _fetch_keys(self) -> Any:
        import httpx2
        from joserfc.jwk import KeySet

        async with httpx2.AsyncClient(timeout=5) as client:
            self._jwks_url = self._jwks_url or await self._discover(client)
            return KeySet.import_key_set((await client.get(self._jwks_url)).raise_for_status().json())

    async def _discover(self, client: "httpx2.AsyncClient") -> str:
        problem = "It publishes no metadata."
        for url in _metadata_urls(self._issuer):
            with suppress(ValueError, LookupError, TypeError):  # Such as a login page in its place.
                metadata = (await client.get(url)).json()
                if metadata["issuer"] == self._issuer:
                    return _secure(metadata["jwks_uri"])
                problem = f"It calls itself {metadata['issuer']!r}, so give exactly that as the issuer."
        raise SetupError(problem)


def _metadata_urls(issuer: str) -> list[str]:
    parts = urlsplit(issuer.rstrip("/"))
    return [
        f"{parts.scheme}://{parts.netloc}/.well-known/oauth-authorization-server{parts.path}",
        f"{parts.geturl()}/.well-known/openid-configuration",
    ]


def _secure(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname or "")):
        raise SetupError(f"{url} must be an https URL, since keys are read from it.")
    return url
