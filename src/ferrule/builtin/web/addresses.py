"""These pure functions decide which hosts and addresses may be reached."""

import re
from collections.abc import Iterable
from ipaddress import ip_address
from itertools import product
from shlex import quote

from httpx2 import URL, InvalidURL

from ferrule import Refused, Rule, Subject, ToolError
from ferrule.system.addresses import is_public

_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse(text: str, base: URL | None = None) -> URL:
    """Parse a URL. All web code uses this parser, so the host that is checked is the host that is reached."""
    text = text.strip()
    if base is None and not re.match(r"\w+:/", text):
        text = f"https://{text}"
    try:
        url = base.join(text) if base else URL(text)
        is_web = url.scheme in _DEFAULT_PORTS and url.host and (url.port or 0) in range(65536)
    except (InvalidURL, ValueError) as error:
        raise ToolError(f"{text[:200]!r} is not a URL: {error}") from None
    if not is_web or not re.fullmatch(rb"[\w.:-]+", url.raw_host):
        raise ToolError(f"{text[:200]!r} is not an http or https URL with a valid host and port.")
    if url.userinfo:
        raise ToolError("A URL with a user name or password is not fetched.")
    return url


def subject(url: URL) -> Subject:
    """Return the subject for a URL's host. Its aliases let a deny or ask rule give a scheme, port or path."""
    host = url.raw_host.decode().lower().rstrip(".")
    port = url.port or _DEFAULT_PORTS[url.scheme]
    schemes = ("", f"{url.scheme}://")
    hosts = (host, url.host.rstrip("."), f"{host}:{port}")
    paths = ("", url.path, url.raw_path.decode())
    aliases = {"".join(parts) for parts in product(schemes, hosts, paths)}
    return Subject(host, tuple(aliases))


def literal_addresses(url: URL) -> list[str]:
    """Return a list with the URL's host if that is an IP address, or else an empty list."""
    try:
        return [str(ip_address(url.host))]
    except ValueError:
        return []


def require_public(url: URL, addresses: Iterable[str], rules: Iterable[Rule]) -> None:
    """Raise `Refused` if any address is not public, unless a rule names the host."""
    if not is_named(url, rules) and not all(map(is_public, addresses)):
        raise refusal(url, "is a private, loopback or link-local address")


def is_named(url: URL, rules: Iterable[Rule]) -> bool:
    """Return whether a rule other than deny names the host exactly, which lets it have any address.

    A rule with a wildcard does not count.
    """
    host = subject(url).text
    return any(rule.kind != "deny" and rule.subject == host for rule in rules)


def refusal(url: URL, reason: str) -> Refused:
    host = subject(url).text
    return Refused(f"{host} {reason}. To allow it, the user can pass --allow {quote(f'web_fetch({host})')}")
