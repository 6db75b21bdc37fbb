"""The operations of an OpenAPI or Swagger file, as a skill."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec import Struct

from ferrule.core.context import Context
from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.names import distinct_name, legal_name, suggest
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.runtime.masking import is_secret_name, secret
from ferrule.sources.openapi.auth import Auth
from ferrule.sources.openapi.operation import VARIABLE, Operation
from ferrule.sources.openapi.schemas import Schemas
from ferrule.sources.openapi.servers import server_url, servers_of
from ferrule.sources.openapi.spec import Spec, Unusable, is_url, listing
from ferrule.sources.openapi.uploads import Uploads

if TYPE_CHECKING:
    from ferrule.sources.openapi.client import Client

READS = ("GET", "HEAD")
IDEMPOTENT = (*READS, "PUT", "DELETE", "OPTIONS", "TRACE")
METHODS = (*IDEMPOTENT, "POST", "PATCH")


class _Entry(Struct):
    """An operation as the file has it."""

    method: str
    path: str
    item: Json
    node: Json
    name: str = ""

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def tags(self) -> list[str]:
        return [str(tag).lower() for tag in listing(self.node.get("tags"))]

    def matches(self, globs: list[str]) -> bool:
        spellings = (
            self.name,
            self.name.partition("__")[2],
            self.node.get("operationId"),
            self.path,
            self.route,
        )
        return any(fnmatchcase(str(each), glob) for glob in globs for each in spellings if each)


def openapi(
    spec: str | Path,
    *,
    name: str | None = None,
    document: Any = None,
    base_url: str | None = None,
    variables: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    credentials: Mapping[str, str] | None = None,
    tags: Iterable[str] = (),
    methods: Iterable[str] = (),
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    timeout: float | None = 60,
) -> Skill:
    """A skill with a tool for each operation. What cannot be imported is named in its `problems`.

    Args:
        spec: A file or URL.
        name: The skill's name, which starts each tool's. Left out, it is the file's stem.
        document: The file's content, if it is already parsed.
        base_url: Where requests go, in place of every server that the file names.
        variables: Values for the variables in the servers' URLs.
        headers: Sent with every request.
        credentials: By the name of a security scheme. Otherwise from `FERRULE_AUTH_<SKILL>_<SCHEME>`.
        include: Globs on an operation's name or path. `tags`, `methods` and `exclude` narrow it further.
    """
    headers, variables = {key: str(value) for key, value in (headers or {}).items()}, variables or {}
    for header, value in headers.items():
        if header.lower() in ("authorization", "cookie") or is_secret_name(header.replace("-", "_")):
            secret(value)
            secret(value.rpartition(" ")[2])
    if base_url and not _is_base_url(base_url):
        raise SetupError("base_url must start with http:// or https://, name a host, and have no query.")
    file = Spec(spec, document, headers)
    name = name or Path(urlsplit(file.uri).path if file.is_remote else spec).stem or "api"
    skill = Skill(name, str(as_table(file.root.get("info")).get("title") or ""))
    skill.lifespan(_connections)
    schemas, auth = Schemas(file), Auth(file, name, credentials)
    entries = _named([*_entries(file, skill.problems)], name)
    urls = (server["url"] for each in entries for server in servers_of(file, each.node, each.item))
    _check_known(
        "server variable", variables, (found for url in urls for found in VARIABLE.findall(str(url)))
    )
    private = auth.has_credentials or bool(headers) or "@" in urlsplit(base_url or "").netloc
    tags, methods, include, exclude = map(_words, (tags, methods, include, exclude))
    for glob in (*include, *exclude):
        if not any(each.matches([glob]) for each in entries):
            skill.problems.append(f"The filter {glob!r} matches no operation.")
    for entry in _selected(entries, tags, methods, include, exclude):
        try:
            operation = Operation(entry.path, entry.item, entry.node, schemas, auth, headers)
            server = base_url or server_url(file, servers_of(file, entry.node, entry.item)[0], variables)
        except Unusable as error:
            skill.problems.append(f"{entry.route} is skipped: {error}")
        except (TypeError, ValueError, AttributeError, LookupError, RecursionError) as error:
            skill.problems.append(f"{entry.route} is skipped: it is malformed ({error})")
        else:
            skill.add(_tool(entry, operation, server.rstrip("/"), private, timeout))
    return skill


def _is_base_url(text: str) -> bool:
    try:
        return is_url(text) and bool(urlsplit(text).hostname) and not {"?", "#"} & set(text)
    except ValueError:
        return False


def _entries(file: Spec, problems: list[str]) -> Iterator[_Entry]:
    for path, raw in (as_table(file.root.get("paths")) | as_table(file.root.get("x-ms-paths"))).items():
        try:
            item = {} if str(path).startswith("x-") else file.follow(raw)
        except Unusable as error:
            problems.append(f"{path} is skipped: {error}")
            continue
        for key, node in item.items():
            if (method := str(key).upper()) in METHODS:
                try:
                    if key != method.lower() and method.lower() in item:
                        raise Unusable(f"{key} repeats {method.lower()}")
                    if not isinstance(node, dict):
                        raise Unusable("it is not an object")
                    yield _Entry(method, str(path), item, file.follow(node))
                except Unusable as error:
                    problems.append(f"{method} {path} is skipped: {error}")


def _named(entries: list[_Entry], skill: str) -> list[_Entry]:
    """Names depend neither on the order of the file nor on the filters: all who share one give it up."""
    for each in entries:
        own = _tidy(str(each.node.get("operationId") or "")) or _tidy(f"{each.method.lower()} {each.path}")
        each.name = legal_name(f"{skill}__{own}")
    for each in _clashing(entries):
        each.name = legal_name(f"{each.name}_{_tidy(f'{each.method.lower()} {each.path}')}")
    for each in _clashing(entries):
        each.name = distinct_name(each.name, each.route)
    return entries


def _clashing(entries: list[_Entry]) -> list[_Entry]:
    counts = Counter(each.name for each in entries)
    return [each for each in entries if counts[each.name] > 1]


def _tidy(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")


def _words(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else [*values]


def _selected(
    entries: list[_Entry], tags: list[str], methods: list[str], include: list[str], exclude: list[str]
) -> list[_Entry]:
    tags, methods = [tag.lower() for tag in tags], [method.upper() for method in methods]
    _check_known("tag", tags, (tag for each in entries for tag in each.tags))
    _check_known("method", methods, METHODS)
    return [
        each
        for each in entries
        if (not tags or any(tag in tags for tag in each.tags))
        and (not methods or each.method in methods)
        and (not include or each.matches(include))
        and not each.matches(exclude)
    ]


def _check_known(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = set(known) if given else set()
    for each in given:
        if each not in names:
            raise SetupError(f"The API has no {what} {each!r}.{suggest(each, names)}")


def _tool(entry: _Entry, operation: Operation, server: str, private: bool, timeout: float | None) -> Tool:
    method = entry.method
    # A retry needs time to be answered in, and the last response says more than a timeout does.
    retry_within = 0.8 * (timeout or 60) if method in IDEMPOTENT else 0

    async def call(arguments: Json, ctx: Context) -> Result:
        if unset := VARIABLE.findall(server):
            raise ToolError(
                f"The server's URL needs {unset[0]!r}. The user can pass --base-url, or set `variables`."
            )
        if not is_url(server):
            raise ToolError(
                "The OpenAPI file names no server. The user can pass --base-url, or set `base_url`."
            )
        uploads = Uploads(ctx)
        request = await operation.request(arguments, uploads)
        result: Result = await ctx.state.client.call(
            method, server, request, operation.security, retry_within
        )
        return result.replace(origin=urlsplit(server).hostname, private=uploads.read_workspace)

    notes = [str(entry.node.get(key) or "").strip() for key in ("summary", "description")]
    description = "\n\n".join(dict.fromkeys(filter(None, notes))) or entry.route
    return Tool(
        entry.name,
        f"Deprecated. {description}" if entry.node.get("deprecated") is True else description,
        call,
        operation.schema,
        read_only=method in READS,
        concurrency_safe=method in READS,
        destructive=True if method == "DELETE" else None,
        idempotent=method in IDEMPOTENT,
        untrusted=True,
        private=private,
        imported=True,
        timeout=timeout,
        blocking=False,
        source_name=str(entry.node.get("operationId") or ""),
    )


class _Connections:
    """Listing tools should not pay for importing an HTTP client."""

    @cached_property
    def client(self) -> "Client":
        from ferrule.sources.openapi.client import Client

        return Client()


async def _connections() -> AsyncIterator[_Connections]:
    connections = _Connections()
    try:
        yield connections
    finally:
        if "client" in vars(connections):
            await connections.client.http.aclose()
