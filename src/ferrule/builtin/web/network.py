"""Read the user's settings for proxies and certificates."""

import os
import ssl
from functools import cache
from urllib.request import getproxies, proxy_bypass

import httpx2

from ferrule import ToolError

# httpx2 itself reads SSL_CERT_FILE and SSL_CERT_DIR.
_MORE_CERTIFICATES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def proxy_for(url: httpx2.URL) -> httpx2.Proxy | None:
    """Return the proxy that the environment or the system sets for a URL. On macOS this may block."""
    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or proxy_bypass(url.netloc.decode()) or proxy_bypass(url.raw_host.decode()):
        return None
    try:
        proxy = httpx2.URL(address if "://" in address else f"http://{address}")
    except httpx2.InvalidURL:
        proxy = httpx2.URL()
    if proxy.scheme not in ("http", "https"):
        # The address is not quoted, since it may hold a password.
        raise ToolError(f"The proxy that is set for {url.scheme} is not an http or https URL.")
    return httpx2.Proxy(proxy, ssl_context=tls() if proxy.scheme == "https" else None)


@cache
def tls() -> ssl.SSLContext:
    context = httpx2.create_ssl_context()
    for variable in _MORE_CERTIFICATES:
        path = os.environ.get(variable, "")
        if os.path.isfile(path):
            try:
                context.load_verify_locations(path)
            except OSError as error:
                raise ToolError(f"Cannot load the certificates that {variable} names: {error}") from None
    return context
