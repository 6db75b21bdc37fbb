"""Check where an HTTP request comes from, by its Host and Origin headers and its address."""

from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from ferrule.mcp.server.http.exchange import Headers, HttpError, is_loopback


class HostCheck:
    """A HostCheck rejects web pages, which can reach loopback by DNS rebinding.

    If the server has no auth, it also rejects other machines.
    """

    def __init__(self, has_auth: bool, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._has_auth = has_auth
        self._hosts = {_hostname(f"//{host}") for host in hosts}
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self.check = lru_cache(maxsize=256)(self._check)

    def cors_headers(self, request_headers: dict[bytes, bytes]) -> Headers:
        """Return the headers that let a web page call the server, or none if its origin is not listed."""
        origin = request_headers[b"origin"]
        if origin.decode("latin-1").lower() not in self._origins:
            return []
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", request_headers.get(b"access-control-request-headers", b"")),
            (b"access-control-expose-headers", b"Mcp-Session-Id, WWW-Authenticate"),
            (b"vary", b"Origin"),
        ]

    def _check(self, host: bytes, origin: bytes | None, address: str) -> None:
        """Raise `HttpError` unless a request with these headers may be served at this local address."""
        if not self._has_auth and is_network_address(address) and not is_loopback(address):
            raise HttpError(403, "Serving beyond loopback needs auth.")
        name = _hostname(f"//{host.decode('latin-1')}")
        # A rebound page has no token, so with auth any name will do unless some are listed.
        accepts_any_name = self._has_auth and not self._hosts
        if not (accepts_any_name or is_loopback(name) or name in self._hosts):
            raise HttpError(
                403, "The Host header does not name this server. To add one, use --host or `hosts`."
            )
        if origin is None:
            return
        page = origin.decode("latin-1").lower()
        is_local_page = is_loopback(name) and is_loopback(_hostname(page))
        if not (is_local_page or page in self._origins):
            raise HttpError(
                403, "Requests from this Origin are not accepted. To add one, use --origin or `origins`."
            )


def is_network_address(address: str) -> bool:
    """Return whether an ASGI server address is an IP address, rather than a socket's path or a name."""
    return address[:1].isdigit() or ":" in address


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
