"""This module sends an API's requests, with retries and redirects, and converts responses to results."""

import asyncio
import logging
import re
import time
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2
import msgspec

from ferrule import __version__
from ferrule.core.content import Audio, Document, Image
from ferrule.core.errors import ToolError
from ferrule.core.masking import MASK, Credentials, log
from ferrule.core.result import NULL, Result
from ferrule.mcp.client.errors import Unreachable
from ferrule.mcp.client.network import http_client
from ferrule.sources.openapi.app import MAX_BYTES, Asgi
from ferrule.sources.openapi.auth import Scheme, satisfied_schemes, unauthorized_hint
from ferrule.sources.openapi.operation import Request
from ferrule.sources.openapi.styles import escaped
from ferrule.sources.openapi.tokens import Tokens
from ferrule.system.decoding import DecodingError, decode
from ferrule.system.downloads import read_at_most
from ferrule.system.threads import in_thread

MAX_REDIRECTS = 5
BACKOFF_SECONDS = (0.25, 1.0)
_TRANSIENT = (429, 502, 503, 504)
_TEXT_TYPE = re.compile(r"text/.*|.*[/+]xml")
_SHOWN = re.compile(r"location|link|content-range|.*\b(next|total|cursor|continuation)\b.*")
_CONTROLS = re.compile(r"[\0-\b\n-\x1f\x7f]")

# httpx2 logs each URL, and a URL can hold a key.
logging.getLogger("httpx2").filters += log.filters


class Client:
    """A Client sends one API's requests: over the network, or to an `app` in this process."""

    def __init__(self, credentials: Credentials, app: Asgi | None = None) -> None:
        self._credentials = credentials
        try:
            self._network = self.http = http_client()
        except Unreachable as error:
            raise ToolError(f"The API {error}") from None
        if app:
            self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
        # Callers share the connections, so one caller's cookies must not be kept for the next.
        self._network.cookies = self.http.cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self._tokens = Tokens(self._network, self.http)

    async def close(self) -> None:
        await self.http.aclose()
        await self._network.aclose()

    async def call(
        self, method: str, server: str, request: Request, security: list[list[Scheme]], retry_within: float
    ) -> Result:
        """Send a request, and return its response as a result.

        `retry_within` is the number of seconds that retries may take. It is 0 if the request is not
        idempotent.
        """
        deadline = time.monotonic() + retry_within
        schemes = satisfied_schemes(security)
        query_keys = [scheme for scheme in schemes if scheme.location == "query"]
        client = next((scheme.client for scheme in schemes if scheme.client), None)
        token = await self._tokens.get(client, server) if client else ""
        response, data = await self._send(method, server, request, token, query_keys, deadline)
        if client and response.status_code == 401:  # The request was not applied, so it may be sent again.
            token = await self._tokens.get(client, server, rejected=token)
            response, data = await self._send(method, server, request, token, query_keys, deadline)

        def masked(text: bytes) -> bytes:
            text = self._credentials.mask_bytes(_without_keys(text, query_keys))
            return Credentials((), [token]).mask_bytes(text) if token else text

        response.headers = httpx2.Headers([(name, masked(value)) for name, value in response.headers.raw])
        hint = unauthorized_hint(security) if response.status_code in (401, 403) else ""
        return await _result(response, masked(data), hint)

    async def _send(
        self,
        method: str,
        server: str,
        request: Request,
        token: str,
        query_keys: list[Scheme],
        deadline: float,
    ) -> tuple[httpx2.Response, bytes]:
        headers = {"user-agent": f"ferrule/{__version__}", "accept-encoding": "gzip"} | request.headers
        if token:
            headers["authorization"] = f"Bearer {token}"
        for name, value in headers.items():
            if _CONTROLS.search(value):
                raise ToolError(f"The header {name} cannot hold a line break or a control character.")
        try:
            outgoing = httpx2.Request(
                method,
                server + request.target,
                headers={name.encode(): value.strip().encode() for name, value in headers.items()},
                content=request.content,
                extensions={"timeout": httpx2.Timeout(None, connect=10).as_dict()},
            )
            return await self._send_with_retries(outgoing, query_keys, deadline)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ToolError(f"The request to {server} failed: {str(error) or type(error).__name__}") from None

    async def _send_with_retries(
        self, request: httpx2.Request, query_keys: list[Scheme], deadline: float
    ) -> tuple[httpx2.Response, bytes]:
        for pause in BACKOFF_SECONDS:
            try:
                response, data = await self._send_with_redirects(request, query_keys)
            except (httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ConnectTimeout):
                if time.monotonic() + pause >= deadline:
                    raise
            else:
                pause = _retry_after(response) or pause
                if response.status_code not in _TRANSIENT or time.monotonic() + pause >= deadline:
                    return response, data
            await asyncio.sleep(pause)
        return await self._send_with_redirects(request, query_keys)

    async def _send_with_redirects(
        self, request: httpx2.Request, query_keys: list[Scheme]
    ) -> tuple[httpx2.Response, bytes]:
        """Follow redirects on the API's own host. No other host gets a request, so none gets a credential."""
        for _ in range(MAX_REDIRECTS + 1):
            async with aclosing(await self.http.send(request, stream=True)) as response:
                too_large = ToolError(f"HTTP {response.status_code}, with more than {MAX_BYTES:,} bytes.")
                data = await read_at_most(MAX_BYTES, response.aiter_bytes(), too_large)
            redirect = response.next_request
            if redirect is None or _why_not_followed(response):
                return response, data
            if "cookie" in request.headers:
                redirect.headers["cookie"] = request.headers["cookie"]
            for key in query_keys:
                redirect.url = redirect.url.copy_set_param(key.name, key.value)
            request = redirect
        raise ToolError(f"The server redirected more than {MAX_REDIRECTS} times.")


def _why_not_followed(response: httpx2.Response) -> str:
    request, redirect = response.request, response.next_request
    if redirect is None:
        return ""
    old, new = request.url, redirect.url
    if (old.host, old.port) != (new.host, new.port) or new.scheme not in (old.scheme, "https"):
        return "A redirect to another host is not followed."
    # The response to the GET would be mistaken for that of a write that may never have happened.
    if redirect.method != request.method and response.status_code != 303:
        return f"This redirect is not followed, as it drops the {request.method}. Check if that took effect."
    return ""


def _without_keys(data: bytes, keys: list[Scheme]) -> bytes:
    """Mask the API keys that were sent in the query.

    Links to further pages repeat the query, and a link to a login page repeats it in escaped form.
    """
    for key in keys:
        pair = f"{key.name}={escaped(key.value)}"
        for spelling in (pair, escaped(pair)):
            data = data.replace(spelling.encode(), f"{key.name}={MASK}".encode())
    return data


def _retry_after(response: httpx2.Response) -> float:
    value = response.headers.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0


async def _result(response: httpx2.Response, data: bytes, hint: str) -> Result:
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    text = data.decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
    is_garbled = text.count("\ufffd") > data.count("\ufffd".encode())
    if is_garbled and not response.charset_encoding and _TEXT_TYPE.fullmatch(media_type):
        with suppress(DecodingError):
            text = (await in_thread(decode, data)).text
    if not response.is_success or not data:
        return _status_result(response, text, hint)
    # These headers say where a new thing is, or that one page is not the whole list.
    notes = [f"[{name}: {value}]" for name, value in response.headers.items() if _SHOWN.fullmatch(name)]
    if "json" in media_type:
        with suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(text)
            return Result(text, *notes, value=NULL if value is None else value)
    if media_type.startswith("image/") and not media_type.endswith("xml"):
        return Result(Image(data, media_type), value=data)
    if media_type.startswith("audio/") and not media_type.endswith("xml"):
        return Result(Audio(data, media_type), value=data)
    if media_type.startswith("text/") or not ("\ufffd" in text or "\0" in text):
        return Result(text, *notes, value=data if is_garbled else text)
    uri = str(response.url.copy_with(query=None, userinfo=b""))
    return Result(Document(uri, blob=data, mime_type=media_type or None), value=data)


def _status_result(response: httpx2.Response, text: str, hint: str) -> Result:
    """Return the result for a response that failed or has no body."""
    shown_headers = ["location", "retry-after"]
    if response.is_success and response.request.method in ("HEAD", "OPTIONS"):
        shown_headers = [name for name in response.headers if name != "set-cookie"]
    lines = [f"HTTP {response.status_code} {response.reason_phrase}".strip()]
    lines += [f"{name}: {response.headers[name]}" for name in shown_headers if name in response.headers]
    lines += [_why_not_followed(response), text, hint]
    # 303 and 304 say that the request did what it should.
    failed = not response.is_success and response.status_code not in (303, 304)
    return Result("\n".join(filter(None, lines)), is_error=failed)
