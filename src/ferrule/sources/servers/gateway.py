"""This module exposes a server's tools, resources and prompts as a skill that forwards to the server."""

from functools import partial
from typing import Any

from ferrule.core.content import Embedded, Link
from ferrule.core.context import Context
from ferrule.core.data import Json, as_table
from ferrule.core.errors import DefinitionError, ToolError
from ferrule.core.names import legal_name
from ferrule.core.result import Result
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.protocol.headers import encode_value, value_at
from ferrule.runtime.addresses import UnlistedResources
from ferrule.runtime.apps import PAGE_TYPE, is_visible_to, page_of, shows_apps
from ferrule.sources.servers import objects
from ferrule.sources.servers.forwarding import Forwarder, Request
from ferrule.sources.servers.importer import Importer
from ferrule.sources.servers.instances import Instances
from ferrule.sources.servers.items import Complete, Links, ServerPrompt, ServerResource
from ferrule.sources.servers.launch import LocalServer, Options, RemoteServer
from ferrule.sources.servers.listing import Listing
from ferrule.sources.servers.login import LOGIN_SCHEMA
from ferrule.sources.servers.offers import Offer

MAX_INSTRUCTIONS = 20_000
_URI_SCHEMA = {"properties": {"uri": {"type": "string"}}}


class Gateway(Skill):
    """A Gateway is a skill whose items come from an MCP server for as long as the skill is open.

    Args:
        tool_options: The options that each of its tools is built with.
    """

    def __init__(
        self, name: str, server: LocalServer | RemoteServer, options: Options, **tool_options: Any
    ) -> None:
        super().__init__(name)
        self._is_remote = isinstance(server, RemoteServer)
        self._tool_options = tool_options
        self._instances = Instances(self, server, options, self._publish)
        self._features = Listing()
        self._forwarder = Forwarder(name, self._instances)
        self._listed_uris: set[str] = set()
        self._templates: list[ServerResource] = []
        self._links = Links()
        self._importer: Importer | None = None
        self.lifespans.append(self._instances.lifespan)
        self.ready = self._instances.ready
        self.upstream = self._instances

    def _publish(self) -> None:
        """Replace the skill's items with what the server's instances offer now."""
        offers = self._instances.offers
        self._features = offers.features()
        self._tool_options["private"] |= self._features.logs_in or offers.needs_login
        settings = (self._tool_options["private"], self._features.is_modern, self._features.can_complete)
        problems = [f"{method} failed. {why}" for method, why in offers.common.unlisted.items()]
        importer = Importer(f"{self.name}__", settings, self._importer, problems)
        self._importer = importer

        tools = importer.items("tools", offers.of_kind("tools"), self._tool)
        self._forwarder.definitions = importer.definitions_by_name("tools")
        listed_resources = offers.of_kind("resources")
        listed_resources += _unlisted_pages(tools, listed_resources)
        resources = importer.items("resources", listed_resources, partial(self._resource, "uri"))
        templates = offers.of_kind("resourceTemplates")
        resources += importer.items("resourceTemplates", templates, partial(self._resource, "uriTemplate"))
        self._listed_uris = {resource.uri for resource in resources}
        self._templates = [resource for resource in resources if resource.template]

        items: list[Item] = [*tools, *resources]
        items += importer.items("prompts", offers.of_kind("prompts"), self._prompt)
        if offers.needs_login:
            items.append(self._login_tool())
        if self._links:
            items.append(self._linked_resources())
        self.instructions = offers.common.instructions[:MAX_INSTRUCTIONS]
        self._update_items(items, problems)
        self.problems = problems

    def _update_items(self, items: list[Item], problems: list[str]) -> None:
        """Make these the skill's items, and tell its watchers only of those that differ."""
        old_ids = set(map(id, self.items))
        new_ids = set(map(id, items))
        removed = [item for item in self.items if id(item) not in new_ids]
        added = [item for item in items if id(item) not in old_ids]
        try:
            self._change(removed, added)
        except DefinitionError:
            objects.replace_items(self, items, problems)

    def _options_for(self, offer: Offer) -> Json:
        callers = None if offer.callers is None else frozenset(offer.callers)
        return self._tool_options | {"callers": callers}

    def _tool(self, offer: Offer, name: str) -> Tool:
        definition = offer.definition

        async def call(arguments: Json, ctx: Context) -> Result:
            if is_app_only and not shows_apps(ctx.capabilities):
                raise ToolError(f"{name} is only for its server's page, which this host does not show.")
            headers = _param_headers(mirrored, arguments) if mirrored else None
            params = {"name": definition["name"], "arguments": arguments}
            if must_be_task:
                params["task"] = {}
            convert = objects.script_result_from if ctx.in_script and not tool.output_schema else read
            request = Request("tools/call", params, convert, headers, definition)
            return await self._forward(request, ctx)

        tool = objects.tool_from(definition, name, call, **self._options_for(offer))
        read = objects.wrapped_result_from if tool.wraps_output else objects.result_from
        is_app_only = not is_visible_to("model", tool)
        is_modern = self._features.is_modern
        mirrored = objects.header_arguments(tool.schema) if self._is_remote and is_modern else []
        must_be_task = not is_modern and value_at(definition, ("execution", "taskSupport")) == "required"
        return tool

    async def _read(self, arguments: Json, ctx: Context) -> Result:
        return await self._forward(Request("resources/read", arguments, objects.contents_from), ctx)

    def _resource(self, key: str, offer: Offer, name: str) -> ServerResource:
        definition = offer.definition
        tool = objects.reader_from(definition, name, self._read, _URI_SCHEMA, **self._options_for(offer))
        resource = ServerResource(definition[key], tool, definition.get("mimeType"), pass_uri=True)
        resource.follow = self._instances.follow
        if resource.template:
            resource.complete_at_server = self._completer({"type": "ref/resource", "uri": resource.uri})
        return resource

    def _linked_resources(self) -> UnlistedResources:
        """Return the resource that serves the URIs which the server links to but does not list.

        Listed URIs are excluded, so that they keep their own rules and pins.
        """
        name = legal_name(f"{self.name}__linked_resource")
        tool = objects.reader_from({"name": name}, name, self._read, _URI_SCHEMA, **self._tool_options)
        resource = UnlistedResources(tool, lambda uri: uri in self._links and not self._is_listed(uri))
        resource.follow = self._instances.follow
        return resource

    def _is_listed(self, uri: str) -> bool:
        return uri in self._listed_uris or any(template.match(uri) for template in self._templates)

    def _prompt(self, offer: Offer, name: str) -> ServerPrompt:
        definition = offer.definition

        async def get(arguments: Json, ctx: Context) -> Result:
            params = {"name": definition["name"], "arguments": arguments}
            return await self._forward(Request("prompts/get", params, objects.messages_from), ctx)

        schema = objects.prompt_schema(definition)
        prompt = ServerPrompt(objects.reader_from(definition, name, get, schema, **self._options_for(offer)))
        prompt.complete_at_server = self._completer({"type": "ref/prompt", "name": definition["name"]})
        return prompt

    def _login_tool(self) -> Tool:
        async def call(arguments: Json, ctx: Context) -> Result:
            if arguments.get("code"):
                await self._forwarder.finish_login(arguments["code"], ctx)
            # Any request begins a login if the caller has not logged in yet.
            await self._forward(Request("tools/list", {}, lambda response: Result()), ctx)
            return Result(f"{self.name} is connected, and its tools can be called.")

        description = f"Log the user in to {self.name}, whose tools may not be listed until then."
        return Tool(
            self._forwarder.login_tool_name,
            description,
            call,
            LOGIN_SCHEMA,
            timeout=self._tool_options["timeout"],
        )

    def _completer(self, reference: Json) -> Complete | None:
        async def complete(name: str, arguments: Json, ctx: Context) -> Result:
            argument = {"name": name, "value": arguments["typed"]}
            params = {"ref": reference, "argument": argument, "context": {"arguments": arguments["others"]}}
            return await self._forward(Request("completion/complete", params, _completions), ctx)

        return complete if self._features.can_complete else None

    async def _forward(self, request: Request, ctx: Context) -> Result:
        result = await self._forwarder.forward(request, ctx)
        # A link must lead back to its own server, also when another offers the same URI.
        for part in result.content:
            if isinstance(part, Link):
                self._remember_link(part.uri, ctx)
                part.uri = ctx.address(part.uri)
            elif isinstance(part, Embedded):
                self._remember_link(part.resource.uri, ctx)
                part.resource.uri = ctx.address(part.resource.uri)
        return result

    def _remember_link(self, uri: str, ctx: Context) -> None:
        if not self._is_listed(uri):
            is_first = not self._links
            self._links.add(ctx.caller.id, uri)
            if is_first and self._links:
                self.add(self._linked_resources())


def _unlisted_pages(tools: list[Tool], resources: list[Offer]) -> list[Offer]:
    """Return offers for the tools' MCP Apps pages that are not listed, since a server need not list them."""
    listed_uris = {str(as_table(offer.definition).get("uri")) for offer in resources}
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
