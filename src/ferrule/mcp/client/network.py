"""This module applies the user's proxy and certificate settings to servers that Ferrule starts or calls."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from ferrule.mcp.client.errors import Unreachable

if TYPE_CHECKING:
    from ssl import SSLContext

    import httpx2

ClientT = TypeVar("ClientT")

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_EXTRA_BUNDLES = ("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_TRUST_STORE = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_SWITCHES = ("NODE_USE_ENV_PROXY", "NODE_USE_SYSTEM_CA", "UV_NATIVE_TLS")
_LOOPBACK = ("all://localhost", "all://127.0.0.1", "all://[::1]")


def network_variables() -> dict[str, str]:
    """Return the proxy and certificate variables that a program needs to reach the network."""
    names = (*_PROXIES, *map(str.lower, _PROXIES), *_EXTRA_BUNDLES, *_TRUST_STORE, *_SWITCHES)
    return {name: os.environ[name] for name in names if name in os.environ}


def http_client() -> "httpx2.AsyncClient":
    """Return an HTTP client that follows the proxy and certificate variables."""
    import httpx2

    return _configured(httpx2.AsyncClient)


def blocking_http_client() -> "httpx2.Client":
    import httpx2

    return _configured(httpx2.Client)


def _configured(client_type: Callable[..., ClientT]) -> ClientT:
    """Build an HTTP client. Loopback addresses bypass the proxy, which could not reach this machine."""
    import httpx2

    settings = tuple((name, os.environ.get(name, "")) for name in (*_TRUST_STORE, *_EXTRA_BUNDLES))
    try:
        return client_type(
            verify=_ssl_context(settings),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
            mounts=dict.fromkeys(_LOOPBACK),
        )
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        raise Unreachable(f"cannot be reached with the proxy that the environment names: {error}") from None


@cache
def _ssl_context(settings: tuple[tuple[str, str], ...]) -> "SSLContext":
    """Return the SSL context for these settings. It is cached, as loading certificates takes milliseconds."""
    import httpx2

    name = "SSL_CERT_FILE"
    try:
        context = httpx2.create_ssl_context()
        # These variables often all name one large bundle, which takes tens of milliseconds to load.
        loaded = {dict(settings)["SSL_CERT_FILE"]}
        for name, path in settings:
            # A missing bundle is skipped, as it is by Node.
            if name in _EXTRA_BUNDLES and path not in loaded and os.path.isfile(path):
                context.load_verify_locations(path)
                loaded.add(path)
    except OSError as error:
        raise Unreachable(f"cannot be reached: the certificates in {name} cannot be read: {error}") from None
    return context
