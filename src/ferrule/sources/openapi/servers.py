"""This module finds the base URL for an operation's requests."""

from collections.abc import Mapping
from urllib.parse import urljoin, urlsplit

from ferrule.core.data import Json, as_table
from ferrule.sources.openapi.operation import VARIABLE
from ferrule.sources.openapi.spec import Spec, is_url, listing


def servers_of(spec: Spec, *nodes: Json) -> list[Json]:
    """Return the servers of the first node that has any, or else the file's."""
    for node in (*nodes, spec.root):
        if servers := [each for each in listing(node.get("servers")) if as_table(each).get("url")]:
            return servers
    host, base = str(spec.root.get("host") or ""), str(spec.root.get("basePath") or "")
    if host and not is_url(host):
        own = urlsplit(spec.uri).scheme if spec.is_remote else "https"
        schemes = next(
            (listing(node["schemes"]) for node in (*nodes, spec.root) if node.get("schemes")), [own]
        )
        host = f"{'http' if 'http' in schemes and 'https' not in schemes else 'https'}://{host}"
    return [{"url": f"{host.rstrip('/')}/{base.lstrip('/')}"}]


def server_url(spec: Spec, server: Json, variables: Mapping[str, str]) -> str:
    """Return a server's URL with its variables filled in. It is relative if the file gives no host."""
    defaults = {
        name: as_table(each).get("default") for name, each in as_table(server.get("variables")).items()
    }
    values = {name: str(value) for name, value in (defaults | dict(variables)).items() if value is not None}
    url = VARIABLE.sub(lambda match: values.get(match[1], match[0]), str(server["url"]).strip())
    if spec.is_remote:
        return urljoin(spec.uri, url)
    return f"https:{url}" if url.startswith("//") else url
