"""Make one HTTP request, to an address that has been checked."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import aclosing, suppress

import httpx2
from msgspec import Struct

from ferrule import Rule, ToolError, __version__
from ferrule.builtin.web import addresses, network
from ferrule.system.downloads import read_at_most
from ferrule.system.threads import in_thread

MAX_BYTES = 10_000_000
_HEADERS = {
    "User-Agent": f"ferrule/{__version__}",
    "Accept": "text/markdown, text/html;q=0.9, application/json;q=0.9, */*;q=0.5",
    "Accept-Encoding": "gzip",
}
_TIMEOUT = httpx2.Timeout(None, connect=5).as_dict()


class Page(Struct):
    """A Page is one HTTP response."""

    url: str
    status: str
    failed: bool
    content_type: str
    data: bytes = b""
    location: str | None = None
    """This is the target of a redirect, or None if the response is not one."""


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in found))


async def get(url: httpx2.URL, rules: Sequence[Rule]) -> Page:
    proxy = await in_thread(network.proxy_for, url)
    try:
        *others, last = await _destinations(url, rules, has_proxy=proxy is not None)
        for destination in others:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
                return await _get_from(destination, url, proxy)
        return await _get_from(last, url, proxy)
    except httpx2.ProxyError as error:
        raise ToolError(f"The proxy refused to connect to {last}: {error}") from None
    except (httpx2.HTTPError, OSError, UnicodeError) as error:
        route = " through the proxy" if proxy else ""
        raise ToolError(
            f"Cannot fetch from {url.host}{route}: {str(error) or type(error).__name__}"
        ) from None


async def _destinations(url: httpx2.URL, rules: Sequence[Rule], has_proxy: bool) -> list[str]:
    """Return what to connect to: the addresses that were checked, since a second lookup could differ.

    A proxy is given the host name only if a rule lets the host have any address.
    """
    host = url.raw_host.decode()
    found = addresses.literal_addresses(url)
    if not found and has_proxy:
        if addresses.is_named(url, rules):
            return [host]
        # A proxy would use the address as the Host header, and so fetch another site.
        if url.scheme == "http":
            raise addresses.refusal(url, "cannot have its address checked through a proxy, except over https")
    try:
        found = found or await resolve(host)
    except socket.gaierror:
        if has_proxy:
            raise addresses.refusal(url, "has no address that can be checked from behind the proxy") from None
        raise
    addresses.require_public(url, found, rules)
    return found


async def _get_from(address: str, url: httpx2.URL, proxy: httpx2.Proxy | None) -> Page:
    request = httpx2.Request(
        "GET",
        url.copy_with(host=address),
        headers={"Host": url.netloc.decode(), **_HEADERS},
        extensions={"sni_hostname": url.raw_host.decode(), "timeout": _TIMEOUT},
    )
    # A pool would reuse, for one host, a connection whose certificate was checked for another.
    async with (
        httpx2.AsyncHTTPTransport(verify=network.tls(), proxy=proxy) as transport,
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
