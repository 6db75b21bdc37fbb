"""This package turns the operations of an OpenAPI or Swagger file into a skill."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ferrule.core.context import Context
from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.masking import Credentials, secret_settings
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.sources.openapi.app import APP_URL, App, Asgi, name_of, running
from ferrule.sources.openapi.auth import Auth
from ferrule.sources.openapi.entries import IDEMPOTENT, READS, Entry, check_known, entries_of, selected
from ferrule.sources.openapi.operation import Operation
from ferrule.sources.openapi.routes import Routes
from ferrule.sources.openapi.schemas import Schemas
from ferrule.sources.openapi.servers import server_url, servers_of
from ferrule.sources.openapi.spec import VARIABLE, Spec, Unusable, is_url
from ferrule.sources.openapi.uploads import Uploads

if TYPE_CHECKING:
    from ferrule.sources.openapi.client import Client


def openapi(
    spec: str | Path | App,
    *,
    name: str | None = None,
    document: Any = None,
    base_url: str | None = None,
    variables: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    credentials: Mapping[str, str] | None = None,
    oauth: Mapping[str, Any] | None = None,
    tags: Iterable[str] | None = None,
    methods: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] = (),
    timeout: float | None = 60,
    root: str | Path = ".",
    lifespan: bool = True,
) -> Skill:
    """Return a skill with a tool for each operation. Its `problems` name what could not be imported.

    Args:
        spec: A file or URL, or a FastAPI app, which is then called in this process.
        name: The skill's name, which starts each tool's. The default is the file's stem or the app's title.
        document: The file's content, if it is already parsed.
        base_url: Where requests go, in place of every server that the file names.
        variables: Values for the variables in the servers' URLs.
        headers: Headers to send with every request.
        credentials: A value for each security scheme. The default is `FERRULE_AUTH_<SKILL>_<SCHEME>`.
        oauth: A `client_id` and `client_secret` to get tokens with; maybe `token_url`, `scopes`, `audience`.
        include: Globs on an operation's name or path. `tags`, `methods` and `exclude` narrow it further.
        root: The workspace, within which a `$ref` may lead to other files.
        lifespan: Whether to run an app's lifespan. False suits an app that a web server is running too.
    """
    headers = {key: str(value) for key, value in (headers or {}).items()}
    variables = variables or {}
    secret_settings((), headers.items())
    if base_url and not _is_base_url(base_url):
        raise SetupError("base_url must start with http:// or https://, name a host, and have no query.")
    app = None
    if not isinstance(spec, str | os.PathLike):
        if not (callable(spec) and hasattr(spec, "openapi")):
            raise SetupError(f"openapi takes a file, a URL or a FastAPI app, not a {type(spec).__name__}.")
        app = spec
        document = document or app.openapi()
        name = name or name_of(app)
        base_url = base_url or APP_URL
        spec = name
    file = Spec(spec, document, headers, root)
    name = name or Path(urlsplit(file.uri).path if file.is_remote else spec).stem or "api"
    skill = Skill(name, str(as_table(file.root.get("info")).get("title") or ""))
    skill.source = [file.uri, base_url, dict(variables)]
    schemas = Schemas(file)
    auth = Auth(file, name, credentials, oauth)
    skill.lifespan(partial(_connections, Credentials(headers.items(), auth.secrets), app, lifespan))
    entries = entries_of(file, name, skill.problems)
    check_known("server variable", variables, _server_variables(file, entries))
    private = bool(auth.secrets or headers) or "@" in urlsplit(base_url or "").netloc
    routes = Routes(entries)
    filters = {"tags": tags, "methods": methods, "include": include, "exclude": exclude}
    for entry in selected(entries, filters, skill.problems):
        try:
            operation = Operation(entry.path, entry.item, entry.node, schemas, auth, headers)
            server = base_url or server_url(file, servers_of(file, entry.node, entry.item)[0], variables)
        except Unusable as error:
            skill.problems.append(f"{entry.route} is skipped: {error}")
        except (TypeError, ValueError, AttributeError, LookupError, RecursionError) as error:
            skill.problems.append(f"{entry.route} is skipped: it is malformed ({error})")
        else:
            route = entry.route if base_url else f"{entry.route} at {server}"
            server = server.rstrip("/")
            skill.add(_tool(entry, operation, routes, server, route=route, private=private, timeout=timeout))
    return skill


def _server_variables(spec: Spec, entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        for server in servers_of(spec, entry.node, entry.item):
            yield from VARIABLE.findall(str(server["url"]))


def _is_base_url(text: str) -> bool:
    try:
        return is_url(text) and bool(urlsplit(text).hostname) and not {"?", "#"} & set(text)
    except ValueError:
        return False


def _tool(entry: Entry, operation: Operation, routes: Routes, server: str, **options: Any) -> Tool:
    method = entry.method
    # Retries stop before the deadline, because the last response says more than a timeout would.
    retry_within = 0.8 * (options["timeout"] or 60) if method in IDEMPOTENT else 0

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
        routes.check(entry, request.target)
        client: Client = ctx.state.client()
        result = await client.call(method, server, request, operation.security, retry_within)
        return result.replace(origin=urlsplit(server).hostname, private=uploads.read_workspace)

    notes = [str(entry.node.get(key) or "").strip() for key in ("summary", "description")]
    description = "\n\n".join(dict.fromkeys(filter(None, notes))) or entry.route
    return Tool(
        entry.name,
        f"Deprecated. {description}" if entry.node.get("deprecated") is True else description,
        call,
        operation.schema,
        value_schema=operation.response_schema(),
        read_only=method in READS,
        destructive=True if method == "DELETE" else None,
        idempotent=method in IDEMPOTENT,
        untrusted=True,
        imported=True,
        blocking=False,
        source_name=str(entry.node.get("operationId") or ""),
        **options,
    )


class _Connections:
    """_Connections creates the HTTP client on first use, so that listing tools does not import it."""

    def __init__(self, credentials: Credentials, app: Asgi | None) -> None:
        self._credentials = credentials
        self._app = app
        self.opened: Client | None = None

    def client(self) -> "Client":
        if self.opened is None:
            from ferrule.sources.openapi.client import Client

            self.opened = Client(self._credentials, self._app)
        return self.opened


async def _connections(
    credentials: Credentials, app: App | None, lifespan: bool
) -> AsyncIterator[_Connections]:
    async with running(app, lifespan) if app else nullcontext() as asgi:
        connections = _Connections(credentials, asgi)
        try:
            yield connections
        finally:
            if connections.opened:
                await connections.opened.close()
