"""Which HTTP requests may reach the server at all."""

from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from ferrule.mcp.server.http.exchange import Headers, HttpError, is_loopback


class Gate:
    """Stops web pages, which can reach loopback by DNS rebinding, and without auth, other machines."""

    def __init__(self, has_auth: bool, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._has_auth = has_auth
        self._hosts = {_hostname(f"//{host}") for host in hosts}
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self.check = lru_cache(maxsize=256)(self._check)

    def cors(self, origin: bytes, wanted_headers: bytes) -> Headers:
        """What a browser needs before it lets a page call, for the origins that were listed."""
        if origin.decode("latin-1").lower() not in self._origins:
            return []
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", wanted_headers),
            (b"access-control-expose-headers", b"Mcp-Session-Id, WWW-Authenticate"),
            (b"vary", b"Origin"),
        ]

    def _check(self, host: bytes, origin: bytes | None, address: str) -> None:
        """`address` is the one that the request arrived at."""
        if not self._has_auth and is_network_address(address) and not is_loopback(address):
            raise HttpError(403, "Serving beyond loopback needs auth.")
        name = _hostname(f"//{host.decode('latin-1')}")
        # A rebound page has no token, so with auth any name will do unless some are listed.
        if not (is_loopback(name) or name in self._hosts or (self._has_auth and not self._hosts)):
            raise HttpError(
                403, "The Host header does not name this server. To add one, use --host or `hosts`."
            )
        if origin is None:
            return
        page = origin.decode("latin-1").lower()
        if page not in self._origins and not (is_loopback(name) and is_loopback(_hostname(page))):
            raise HttpError(
                403, "Requests from this Origin are not accepted. To add one, use --origin or `origins`."
            )


def is_network_address(address: str) -> bool:
    return address[:1].isdigit() or ":" in address


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
