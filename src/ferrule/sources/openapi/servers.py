"""This module finds the base URL for an operation's requests."""

from collections.abc import Mapping
from urllib.parse import urljoin, urlsplit

from ferrule.core.data import Json, as_table
from ferrule.sources.openapi.spec import VARIABLE, Spec, as_list, is_url


def servers_of(spec: Spec, *nodes: Json) -> list[Json]:
    """Return the servers of the first node that has any, or else the file's."""
    for node in (*nodes, spec.root):
        servers = [server for server in as_list(node.get("servers")) if as_table(server).get("url")]
        if servers:
            return servers
    # Swagger 2.0 gives the URL in three parts.
    host = str(spec.root.get("host") or "")
    base_path = str(spec.root.get("basePath") or "")
    if host and not is_url(host):
        host = f"{_swagger_scheme(spec, nodes)}://{host}"
    return [{"url": f"{host.rstrip('/')}/{base_path.lstrip('/')}"}]


def _swagger_scheme(spec: Spec, nodes: tuple[Json, ...]) -> str:
    for node in (*nodes, spec.root):
        if node.get("schemes"):
            schemes = as_list(node["schemes"])
            return "http" if "http" in schemes and "https" not in schemes else "https"
    return urlsplit(spec.uri).scheme if spec.is_remote else "https"


def server_url(spec: Spec, server: Json, variables: Mapping[str, str]) -> str:
    """Return a server's URL with its variables filled in. It is relative if the file gives no host."""
    defaults = {
        name: as_table(variable).get("default")
        for name, variable in as_table(server.get("variables")).items()
    }
    values = {name: str(value) for name, value in (defaults | dict(variables)).items() if value is not None}
    url = VARIABLE.sub(lambda match: values.get(match[1], match[0]), str(server["url"]).strip())
    if spec.is_remote:
        return urljoin(spec.uri, url)
    return f"https:{url}" if url.startswith("//") else url
