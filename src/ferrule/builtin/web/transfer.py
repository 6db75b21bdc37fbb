"""One request, to an address that has been checked."""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import aclosing
from functools import cache

import httpx2
from msgspec import Struct

from ferrule import Rule, ToolError, __version__
from ferrule.builtin.web import addresses
from ferrule.system.downloads import read_at_most

MAX_BYTES = 10_000_000
_HEADERS = {
    "User-Agent": f"ferrule/{__version__}",
    "Accept": "text/markdown, text/html;q=0.9, application/json;q=0.9, */*;q=0.5",
    "Accept-Encoding": "gzip",
}
_TIMEOUT = httpx2.Timeout(None, connect=5).as_dict()
_tls = cache(httpx2.create_ssl_context)


class Page(Struct):
    url: str
    status: str
    failed: bool
    content_type: str
    data: bytes = b""
    location: str | None = None
    """Where it redirects to."""


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [*dict.fromkeys(str(each[4][0]) for each in found)]


async def get(url: httpx2.URL, rules: Iterable[Rule]) -> Page:
    try:
        *others, last = found = addresses.literal(url) or await resolve(url.raw_host.decode())
        addresses.check(url, found, rules)
        for address in others:
            try:
                return await _get_from(address, url)
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                continue
        return await _get_from(last, url)
    except (httpx2.HTTPError, OSError, UnicodeError) as error:
        raise ToolError(f"Cannot fetch from {url.host}: {str(error) or type(error).__name__}") from None


async def _get_from(address: str, url: httpx2.URL) -> Page:
    """The name is not looked up again, since a second answer could differ. Nor is a proxy asked to."""
    request = httpx2.Request(
        "GET",
        url.copy_with(host=address),
        headers={"Host": url.netloc.decode(), **_HEADERS},
        extensions={"sni_hostname": url.raw_host.decode(), "timeout": _TIMEOUT},
    )
    # A pool would reuse, for one host, a connection whose certificate was checked for another.
    async with (
        httpx2.AsyncHTTPTransport(verify=_tls()) as transport,
        aclosing(await transport.handle_async_request(request)) as response,
    ):
        status = f"HTTP {response.status_code} {response.reason_phrase}".strip()
        page = Page(str(url), status, not response.is_success, response.headers.get("content-type", ""))
        if response.has_redirect_location:
            page.location = response.headers["location"]
            return page
        too_large = ToolError(f"The page is larger than {MAX_BYTES:,} bytes.")
        # The chunks come decompressed, at most a megabyte at a time.
        page.data = await read_at_most(MAX_BYTES, response.aiter_bytes(), too_large)
        return page
