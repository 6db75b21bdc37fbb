"""This module gets and renews tokens with OAuth's client credentials grant (RFC 6749, section 4.4)."""

import asyncio
import math
import time
from contextlib import aclosing
from urllib.parse import quote_plus, urljoin

import httpx2
import msgspec

from ferrule.core.errors import ToolError
from ferrule.sources.openapi.auth import OAuthClient
from ferrule.system.downloads import read_at_most

MAX_BYTES = 1_000_000
RENEW_EARLY_SECONDS = 30
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _TokenResponse(msgspec.Struct):
    access_token: str | None = None
    expires_in: float | None = None
    error: str | None = None
    error_description: str | None = None


class Tokens:
    """Tokens keeps each access token in memory, until it is about to expire or the API rejects it."""

    def __init__(self, http: httpx2.AsyncClient, http_for_server: httpx2.AsyncClient) -> None:
        self._http = http
        self._http_for_server = http_for_server
        self._tokens: dict[tuple[OAuthClient, str], tuple[str, float]] = {}
        self._lock = asyncio.Lock()

    async def get(self, client: OAuthClient, server: str, rejected: str = "") -> str:
        """Return a token other than the `rejected` one. Concurrent calls share one token request."""
        url = urljoin(f"{server}/", client.token_url)
        if token := self._cached(client, url, rejected):
            return token
        async with self._lock:
            if token := self._cached(client, url, rejected):
                return token
            asked_at = time.monotonic()
            token, lifetime = await self._request(client, httpx2.URL(url), httpx2.URL(server))
            renew_at = asked_at + max(lifetime - RENEW_EARLY_SECONDS, lifetime / 2)
            self._tokens[client, url] = token, renew_at
            return token

    def _cached(self, client: OAuthClient, url: str, rejected: str) -> str | None:
        token, renew_at = self._tokens.get((client, url), ("", 0))
        return token if token != rejected and time.monotonic() < renew_at else None

    async def _request(self, client: OAuthClient, url: httpx2.URL, server: httpx2.URL) -> tuple[str, float]:
        is_on_server = (url.scheme, url.netloc) == (server.scheme, server.netloc)
        if url.scheme != "https" and url.host not in _LOOPBACK and not is_on_server:
            raise ToolError(f"The client's secret is not sent to {url}, which is not https.")
        http = self._http_for_server if is_on_server else self._http
        fields = {"grant_type": "client_credentials", "scope": client.scopes, "audience": client.audience}
        form = {name: value for name, value in fields.items() if value}
        basic = quote_plus(client.client_id), quote_plus(client.client_secret)
        status, answer = await _post(http, url, form, basic)
        if status in (400, 401):  # Every service must accept Basic auth, but some read only the form.
            form |= {"client_id": client.client_id, "client_secret": client.client_secret}
            status, answer = await _post(http, url, form, None)
        if status != 200 or not answer.access_token:
            cause = ": ".join(filter(None, [f"HTTP {status}", answer.error, answer.error_description]))
            raise ToolError(
                f"{url} gave no access token ({cause[:300]}). The user can check the OAuth client."
            )
        return answer.access_token, answer.expires_in or math.inf


async def _post(
    http: httpx2.AsyncClient, url: httpx2.URL, form: dict[str, str], basic: tuple[str, str] | None
) -> tuple[int, _TokenResponse]:
    request = http.build_request("POST", url, data=form, headers={"accept": "application/json"}, timeout=30)
    try:
        async with aclosing(await http.send(request, auth=basic, stream=True)) as response:
            too_large = ToolError(f"{url} sent more than {MAX_BYTES:,} bytes for an access token.")
            data = await read_at_most(MAX_BYTES, response.aiter_bytes(), too_large)
    except httpx2.HTTPError as error:
        raise ToolError(f"The request to {url} for a token failed: {error!r}") from None
    try:
        return response.status_code, msgspec.json.decode(data, type=_TokenResponse, strict=False)
    except msgspec.DecodeError:
        return response.status_code, _TokenResponse()
