"""This module loads an OpenAPI description and follows its `$ref`s, including those to other files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask
from ferrule.core.schema import refs
from ferrule.sources.documents import parse_document, read_document

if TYPE_CHECKING:
    import httpx2

MAX_BYTES = 100_000_000
VARIABLE = re.compile(r"\{([^{}]+)\}")
"""This pattern matches a variable in a path or in a server's URL."""


class Unusable(Exception):
    """Unusable says why an operation cannot become a tool."""


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


class Spec:
    """A Spec is an OpenAPI description, with the other files that it refers to."""

    def __init__(
        self, source: str | Path, document: Any, headers: Mapping[str, str], workspace: str | Path
    ) -> None:
        self.is_remote = is_url(str(source))
        self.uri = str(source) if self.is_remote else Path(source).resolve().as_uri()
        self._source = source
        self._headers = headers
        self._workspace = Path(workspace).expanduser().resolve()
        if document is None:
            document = self._download(self.uri) if self.is_remote else read_document(Path(source))
        self.root = as_table(document)
        self.version = str(self.root.get("openapi") or self.root.get("swagger"))
        if not self.version.startswith(("2", "3")):
            raise SetupError(
                f"{mask(str(source))} is not an OpenAPI file: it has no `openapi: 3.x` or `swagger: 2.0`."
            )
        self.is_swagger = self.version.startswith("2")
        self._files: dict[str, Any] = {self.uri: self.root}
        if isinstance(own_uri := self.root.get("$self"), str):
            self._files[urljoin(self.uri, own_uri)] = self.root

    def follow(self, node: Any) -> Json:
        """Return the object at the end of a chain of `$ref`s. Keys beside a `$ref` override its target."""
        try:
            return refs.follow(as_table(node), self.target)
        except refs.BrokenReference as error:
            raise Unusable(str(error)) from None

    def target(self, reference: str) -> Any:
        try:
            return refs.resolve(reference, self._document_at)
        except refs.BrokenReference as error:
            raise Unusable(str(error)) from None

    def _document_at(self, address: str) -> Any:
        if not address:
            return self.root
        uri = urljoin(self.uri, address)
        if uri not in self._files:
            try:
                self._files[uri] = self._read_nearby(uri)
                _make_references_absolute(self._files[uri], uri)
            except SetupError as error:
                self._files[uri] = error
        if isinstance(self._files[uri], SetupError):
            raise Unusable(str(self._files[uri]))
        return self._files[uri]

    def _read_nearby(self, uri: str) -> Any:
        """Read a file that a `$ref` names. The description is untrusted, so only nearby files are allowed."""
        from urllib.request import url2pathname

        from ferrule.workspace.sensitive import looks_secret

        parts = urlsplit(uri)
        if parts[:2] != urlsplit(self.uri)[:2]:
            raise SetupError(f"$ref {uri} is on another host, and is not fetched")
        if self.is_remote:
            return self._download(uri)
        path = Path(url2pathname(parts.path)).resolve()
        folder = Path(self._source).resolve().parent
        if not path.is_relative_to(folder):
            if not (path.is_relative_to(self._workspace) and folder.is_relative_to(self._workspace)):
                raise SetupError(
                    f"$ref {path} is outside the folder of the OpenAPI file. --root can name a wider one"
                )
            segments = path.relative_to(self._workspace).parts
            if any(segment.startswith(".") for segment in segments) or looks_secret("/".join(segments)):
                raise SetupError(f"$ref {path} is hidden or may hold secrets, and is not read")
        return read_document(path)

    def _download(self, url: str) -> Any:
        import httpx2

        from ferrule.mcp.client.errors import Unreachable
        from ferrule.mcp.client.network import blocking_http_client

        try:
            with blocking_http_client() as http:
                status, data = _get(http, url, {})
                # The headers are meant for the API, so the file's host gets them only if it insists.
                if status in (401, 403) and self._headers:
                    status, data = _get(http, url, self._headers)
        except Unreachable as error:
            raise SetupError(mask(f"{url} {error}")) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise SetupError(mask(f"{url} cannot be read: {error}")) from None
        if not 200 <= status < 300:
            raise SetupError(f"{mask(url)} cannot be read: HTTP {status}.")
        return parse_document(data, mask(url.partition("?")[0]))


def _get(http: "httpx2.Client", url: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
    data = bytearray()
    with http.stream("GET", url, headers=headers, follow_redirects=not headers, timeout=30) as response:
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > MAX_BYTES:
                raise SetupError(f"{mask(url)} is larger than {MAX_BYTES:,} bytes.")
    return response.status_code, bytes(data)


def _make_references_absolute(document: Any, uri: str) -> None:
    """Make a file's references absolute, so that its parts mean the same wherever they are used."""
    for node in refs.objects_in(document):
        refs.make_absolute(node, uri)
        mapping = as_table(as_table(node.get("discriminator")).get("mapping"))
        for tag, target in mapping.items():
            # A bare schema name is not a reference, so it stays as it is.
            if isinstance(target, str) and re.search(r"[#/]|\.(json|ya?ml)$", target):
                mapping[tag] = urljoin(uri, target)
