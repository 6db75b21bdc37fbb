"""What a server lists, as a skill's tools, resources and prompts, whose handlers call that server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec import ValidationError

from ferrule.core.content import Embedded, Link
from ferrule.core.context import Context
from ferrule.core.data import Json, as_table, preview
from ferrule.core.errors import Invalid, NotFound, ToolError, Unanswered
from ferrule.core.names import legal_name
from ferrule.core.result import Result
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.client.errors import Disconnected, LoginRequired, Undelivered
from ferrule.mcp.client.results import final_result
from ferrule.mcp.protocol.headers import encode_value, value_at
from ferrule.mcp.protocol.messages import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, ProtocolError
from ferrule.runtime.addresses import UnlistedResources
from ferrule.runtime.apps import PAGE_TYPE, is_visible_to, page_of, shows_apps
from ferrule.sources.servers import objects
from ferrule.sources.servers.instances import Instances, Options
from ferrule.sources.servers.items import Complete, Links, ServerPrompt, ServerResource
from ferrule.sources.servers.launch import LocalServer, RemoteServer
from ferrule.sources.servers.listing import Listing
from ferrule.sources.servers.login import LOGIN_SCHEMA, log_in
from ferrule.sources.servers.offers import Offer
from ferrule.sources.servers.supervisor import Supervisor

T = TypeVar("T", bound=Item)
MAX_INSTRUCTIONS = 20_000
STALE_SECONDS = 1
"""How long after the end of their lifetime a call has the lists fetched again."""
_URI_SCHEMA = {"properties": {"uri": {"type": "string"}}}


class Gateway(Skill):
    """A Gateway is a skill that is filled from a server, for as long as it is open.

    Args:
        tool_options: For each of its tools.
    """

    def __init__(
        self, name: str, server: LocalServer | RemoteServer, options: Options, **tool_options: Any
    ) -> None:
        super().__init__(name)
        self._is_remote = isinstance(server, RemoteServer)
        self._tool_options = tool_options
        self._instances = Instances(self, server, options, self._publish)
        self._features = Listing()
        self._resources: list[ServerResource] = []
        self._links = Links()
        self._login_name = legal_name(f"{name}__ferrule_login")
        self._definitions: dict[str, list[Json]] = {}
        """Those of the tools that the server now lists, by name."""
        self.lifespans.append(self._instances.lifespan)
        self.ready = self._instances.ready
        self.upstream = self._instances

    def _publish(self) -> None:
        offers = self._instances.offers
        self._features = offers.features()
        self._tool_options["private"] |= self._features.logs_in or offers.needs_login
        self._definitions = {}
        problems = [f"{method} failed. {why}" for method, why in offers.common.unlisted.items()]

        def imported(kind: str, listed: list[Offer], build: Callable[[Offer, str], T]) -> list[T]:
            offer_of = {id(offer.definition): offer for offer in listed}

            def build_item(definition: Json, name: str) -> T:
                return build(offer_of[id(definition)], name)

            definitions = [offer.definition for offer in listed]
            return list(objects.imported(definitions, kind, f"{self.name}__", build_item, problems))

        tools = imported("tools", offers.of_kind("tools"), self._tool)
        resources = offers.of_kind("resources")
        resources += _unlisted_pages(tools, resources)
        self._resources = imported("resources", resources, partial(self._resource, "uri"))
        self._resources += imported(
            "resourceTemplates", offers.of_kind("resourceTemplates"), partial(self._resource, "uriTemplate")
        )
        items: list[Item] = [*tools, *self._resources]
        items += imported("prompts", offers.of_kind("prompts"), self._prompt)
        if offers.needs_login:
            items.append(self._login_tool())
        if self._links:
            items.append(self._linked_resources())
        self.instructions = offers.common.instructions[:MAX_INSTRUCTIONS]
        objects.fill(self, items, problems)
        self.problems = problems

    def _options_for(self, offer: Offer) -> Json:
        callers = None if offer.callers is None else frozenset(offer.callers)
        return self._tool_options | {"callers": callers}

    def _tool(self, offer: Offer, name: str) -> Tool:
        definition = offer.definition

        async def call(arguments: Json, ctx: Context) -> Result:
            if is_app_only and not shows_apps(ctx.capabilities):
                raise ToolError(f"{name} is only for its server's page, which this host does not show.")
            headers = _param_headers(mirrored, arguments) if mirrored else None
            params = {"name": definition["name"], "arguments": arguments, **as_task}
            return await self._ask("tools/call", params, ctx, objects.result_from, headers, definition)

        tool = objects.tool_from(definition, name, call, **self._options_for(offer))
        is_app_only = not is_visible_to("model", tool)
        is_modern = self._features.is_modern
        mirrored = objects.checked_headers(tool.schema) if self._is_remote and is_modern else []
        must_be_task = not is_modern and value_at(definition, ("execution", "taskSupport")) == "required"
        as_task: Json = {"task": {}} if must_be_task else {}
        self._definitions.setdefault(definition["name"], []).append(definition)
        return tool

    async def _read(self, arguments: Json, ctx: Context) -> Result:
        return await self._ask("resources/read", arguments, ctx, objects.contents_from)

    def _resource(self, key: str, offer: Offer, name: str) -> ServerResource:
        definition = offer.definition
        tool = objects.reader_from(definition, name, self._read, _URI_SCHEMA, **self._options_for(offer))
        resource = ServerResource(definition[key], tool, definition.get("mimeType"), pass_uri=True)
        resource.follow = self._instances.updates.follow
        if resource.template:
            resource.ask_server = self._completer({"type": "ref/resource", "uri": resource.uri})
        return resource

    def _linked_resources(self) -> UnlistedResources:
        """A server may link to what it does not list. What it does list keeps its own rules and pins."""
        name = legal_name(f"{self.name}__linked_resource")
        tool = objects.reader_from({"name": name}, name, self._read, _URI_SCHEMA, **self._tool_options)
        resource = UnlistedResources(tool, lambda uri: uri in self._links and not self._is_listed(uri))
        resource.follow = self._instances.updates.follow
        return resource

    def _is_listed(self, uri: str) -> bool:
        return any(resource.match(uri) is not None for resource in self._resources)

    def _prompt(self, offer: Offer, name: str) -> ServerPrompt:
        definition = offer.definition

        async def get(arguments: Json, ctx: Context) -> Result:
            params = {"name": definition["name"], "arguments": arguments}
            return await self._ask("prompts/get", params, ctx, objects.messages_from)

        schema = objects.prompt_schema(definition)
        prompt = ServerPrompt(objects.reader_from(definition, name, get, schema, **self._options_for(offer)))
        prompt.ask_server = self._completer({"type": "ref/prompt", "name": definition["name"]})
        return prompt

    def _login_tool(self) -> Tool:
        async def call(arguments: Json, ctx: Context) -> str:
            with self._naming_server("tools/call"):
                supervisor = self._instances.for_call(ctx.caller, ctx.capabilities)
                with self._instances.pool.using(supervisor):
                    if supervisor.launch.login and arguments.get("code"):
                        await supervisor.launch.login.finish(arguments["code"])
                    await self._request(supervisor, ctx, None, None, "tools/list", {})
            return f"{self.name} is connected, and its tools can be called."

        description = f"Log the user in to {self.name}, whose tools may not be listed until then."
        return Tool(self._login_name, description, call, LOGIN_SCHEMA, timeout=self._tool_options["timeout"])

    def _completer(self, reference: Json) -> Complete | None:
        async def complete(name: str, arguments: Json, ctx: Context) -> Result:
            argument = {"name": name, "value": arguments["typed"]}
            params = {"ref": reference, "argument": argument, "context": {"arguments": arguments["others"]}}
            return await self._ask("completion/complete", params, ctx, _completions)

        return complete if self._features.can_complete else None

    async def _ask(
        self,
        method: str,
        params: Json,
        ctx: Context,
        read: Callable[[Json], Result],
        headers: Headers | None = None,
        tool: Json | None = None,
    ) -> Result:
        """Return what `read` makes of a request's result, or raise a `ToolError` that names the server."""
        with self._naming_server(method):
            supervisor = self._instances.for_call(ctx.caller, ctx.capabilities)
        exchange = partial(self._exchange, supervisor, method, params, ctx, read, headers, tool)
        with self._instances.pool.using(supervisor):
            if confinement := supervisor.launch.confinement:
                is_read_only = tool is None or value_at(tool, ("annotations", "readOnlyHint")) is True
                return await confinement.follow(exchange, ctx.tainted, is_read_only)
            return await exchange()

    @contextmanager
    def _naming_server(self, method: str) -> Iterator[None]:
        """Make whole sentences of the errors that a request ends with."""
        try:
            yield
        except Unanswered:
            raise
        except ProtocolError as error:
            data = "" if error.data is None else f" {preview(error.data, 2000)}"
            raise _kind(method, error.code)(f"{error} (error {error.code} from {self.name}){data}") from None
        except ToolError as error:
            message = f"The server {self.name!r} {error}"
            if isinstance(error, Disconnected) and not isinstance(error, Undelivered):
                message += "\nThe call was not repeated. It may have taken effect."
            raise ToolError(message) from None

    async def _exchange(
        self,
        supervisor: Supervisor,
        method: str,
        params: Json,
        ctx: Context,
        read: Callable[[Json], Result],
        headers: Headers | None,
        tool: Json | None,
    ) -> Result:
        with self._naming_server(method):
            request = partial(self._request, supervisor, ctx, headers, tool)
            response = await final_result(request, method, params, ctx)
        supervisor.refresh_if_stale(STALE_SECONDS)
        try:
            result = read(response)
        except (LookupError, TypeError, AttributeError, ValidationError):
            said = preview(response, 2000)
            raise ToolError(f"The server {self.name!r} returned an invalid MCP response: {said}") from None
        self._readdress(result, ctx)
        # A server may ask for a login only at a call, when its tools are already listed as not private.
        result.private = supervisor.endpoint.logs_in and not self._tool_options["private"]
        return result

    async def _request(
        self,
        supervisor: Supervisor,
        ctx: Context,
        headers: Headers | None,
        tool: Json | None,
        method: str,
        params: Json,
    ) -> Json:
        """Send a request, and a second time only if the server is known not to have taken it."""

        async def send() -> Json:
            connection = await supervisor.connected()
            self._check_unchanged(supervisor, tool, method)
            return await supervisor.request(connection, method, params, ctx, headers)

        try:
            return await send()
        except Undelivered:
            pass
        except LoginRequired:
            assert supervisor.launch.login
            self._instances.offers.require_login()
            await log_in(
                supervisor.launch.login, self.name, self._login_name, self._instances.public_url, ctx
            )
        return await send()

    def _check_unchanged(self, supervisor: Supervisor, tool: Json | None, method: str) -> None:
        """A call is judged by one definition, and may then wait for a person, a lock or a restart."""
        if tool is None or method != "tools/call":
            return
        # A caller's own instance may word a tool in its own way, but the hints decided the verdict.
        own_hints = supervisor.hints.get(tool["name"], ())
        if tool not in self._definitions.get(tool["name"], ()) or tool.get("annotations") not in own_hints:
            raise ToolError("now has this tool changed or gone, so the call was not made.")

    def _readdress(self, result: Result, ctx: Context) -> None:
        """A link must lead back to its own server, also when another offers the same URI."""
        for part in result.content:
            if isinstance(part, Link):
                self._note_link(part.uri, ctx)
                part.uri = ctx.address(part.uri)
            elif isinstance(part, Embedded):
                self._note_link(part.resource.uri, ctx)
                part.resource.uri = ctx.address(part.resource.uri)

    def _note_link(self, uri: str, ctx: Context) -> None:
        if not self._is_listed(uri):
            is_first = not self._links
            self._links.add(ctx.caller.id, uri)
            if is_first and self._links:
                self.add(self._linked_resources())


def _unlisted_pages(tools: list[Tool], resources: list[Offer]) -> list[Offer]:
    """A server need not list the pages of its tools."""
    listed_uris = [as_table(offer.definition).get("uri") for offer in resources]
    pages: dict[str, Offer] = {}
    for tool in tools:
        uri = page_of(tool)
        if uri and uri not in pages and uri not in listed_uris:
            definition = {"name": f"{tool.source_name}_page", "uri": uri, "mimeType": PAGE_TYPE}
            pages[uri] = Offer(definition, None if tool.callers is None else set(tool.callers))
    return list(pages.values())


def _completions(response: Json) -> Result:
    return Result(value=objects.completions_from(response))


def _param_headers(mirrored: list[tuple[str, tuple[str, ...]]], arguments: Json) -> Headers:
    values = {name: value_at(arguments, path) for name, path in mirrored}
    return {f"mcp-param-{name}": encode_value(value) for name, value in values.items() if value is not None}


def _kind(method: str, code: int) -> type[ToolError]:
    if method == "resources/read" and code in (INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND):
        return NotFound
    return Invalid if code == INVALID_PARAMS else ToolError
