"""What a server lists, as a skill's tools, resources and prompts, whose handlers call that server."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec import ValidationError

from ferrule.core.content import Embedded, Link, Part
from ferrule.core.context import Context
from ferrule.core.data import Json, preview
from ferrule.core.errors import Invalid, NotFound, ToolError, Unanswered
from ferrule.core.resource import Completer, Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.client.errors import Disconnected, Undelivered
from ferrule.mcp.client.results import final_result
from ferrule.mcp.protocol.headers import encode_value, value_at
from ferrule.mcp.protocol.messages import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, MODERN, ProtocolError
from ferrule.sources.credentials import Credentials
from ferrule.sources.servers import objects
from ferrule.sources.servers.supervisor import Endpoint, Supervisor

T = TypeVar("T")


class Gateway(Skill):
    """A skill that is filled from a server, for as long as it is open."""

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        credentials: Credentials,
        *,
        over_http: bool,
        wait: float,
        **options: Any,
    ) -> None:
        """`options` are for each of its tools."""
        super().__init__(name)
        self._endpoint, self._over_http, self._options = endpoint, over_http, options
        self._credentials = credentials
        self._supervisor = Supervisor(self, endpoint, wait, self._publish)
        self._definitions: dict[str, list[Json]] = {}
        """Those of the tools that the server now lists, by name."""
        self.lifespans.append(self._supervisor.lifespan)
        self.ready = self._supervisor.ready

    def _publish(self) -> None:
        self._options["private"] |= self._endpoint.logs_in
        self._definitions = {}
        problems = [f"{method} failed. {why}" for method, why in self._supervisor.unlisted.items()]
        builders: dict[str, Callable[[Json, str], Item]] = {
            "tools": self._tool,
            "resources": partial(self._resource, "uri"),
            "resourceTemplates": partial(self._resource, "uriTemplate"),
            "prompts": self._prompt,
        }
        items: list[Item] = []
        for kind, build in builders.items():
            listed = self._supervisor.listing.get(kind, [])
            items += objects.imported(listed, kind, f"{self.name}__", build, problems)
        objects.fill(self, items, problems)
        self.problems = problems

    def _finished(self, result: Result, ctx: Context) -> Result:
        for part in result.content:
            _readdress(part, ctx)
        # A server may ask for a login only at a call, when its tools are already listed as not private.
        result.private = self._endpoint.logs_in and not self._options["private"]
        return result

    def _tool(self, definition: Json, name: str) -> Tool:
        async def call(arguments: Json, ctx: Context) -> Result:
            headers = _param_headers(mirrored, arguments) if mirrored else None
            params = {"name": definition["name"], "arguments": arguments, **as_task}
            result = await self._ask("tools/call", params, ctx, objects.result_from, headers, definition)
            return self._finished(result, ctx)

        tool = objects.tool_from(definition, name, call, **self._options)
        is_modern = self._endpoint.connection is not None and self._endpoint.connection.version == MODERN
        mirrored = objects.checked_headers(tool.schema) if self._over_http and is_modern else []
        must_be_task = not is_modern and value_at(definition, ("execution", "taskSupport")) == "required"
        as_task: Json = {"task": {}} if must_be_task else {}
        self._definitions.setdefault(definition["name"], []).append(definition)
        return tool

    def _resource(self, key: str, definition: Json, name: str) -> Resource:
        async def read(arguments: Json, ctx: Context) -> Result:
            result = await self._ask("resources/read", arguments, ctx, objects.contents_from)
            return self._finished(result, ctx)

        uri, schema = definition[key], {"properties": {"uri": {"type": "string"}}}
        tool = objects.reader_from(definition, name, read, schema, **self._options)
        resource = Resource(uri, tool, definition.get("mimeType"), pass_uri=True)
        resource.follow = self._supervisor.updates.follow
        variables = resource.template.in_path + resource.template.in_query if resource.template else []
        resource.complete = self._completers({"type": "ref/resource", "uri": uri}, variables)
        return resource

    def _prompt(self, definition: Json, name: str) -> Prompt:
        async def get(arguments: Json, ctx: Context) -> Result:
            params = {"name": definition["name"], "arguments": arguments}
            return self._finished(await self._ask("prompts/get", params, ctx, objects.messages_from), ctx)

        schema = objects.prompt_schema(definition)
        tool = objects.reader_from(definition, name, get, schema, **self._options)
        reference = {"type": "ref/prompt", "name": definition["name"]}
        return Prompt(tool, self._completers(reference, [*schema["properties"]]))

    def _completers(self, reference: Json, names: list[str]) -> dict[str, Completer]:
        async def complete(name: str, typed: str, others: Json) -> list[str]:
            argument = {"name": name, "value": typed}
            params = {"ref": reference, "argument": argument, "context": {"arguments": others}}
            return await self._ask("completion/complete", params, None, objects.completions_from)

        can_complete = self._endpoint.connection and "completions" in self._endpoint.connection.capabilities
        return {name: partial(complete, name) for name in names if can_complete}

    async def _ask(
        self,
        method: str,
        params: Json,
        ctx: Context | None,
        read: Callable[[Json], T],
        headers: Headers | None = None,
        tool: Json | None = None,
    ) -> T:
        """What `read` makes of a request's result, or a `ToolError` that names the server."""
        name = self.name
        try:
            result = await final_result(partial(self._request, ctx, headers, tool), method, params, ctx)
        except Unanswered:
            raise
        except ProtocolError as error:
            data = "" if error.data is None else f" {preview(error.data, 2000)}"
            raise _kind(method, error.code)(f"{error} (error {error.code} from {name}){data}") from None
        except ToolError as error:
            may_have_run = isinstance(error, Disconnected) and not isinstance(error, Undelivered)
            doubt = "\nThe call was not repeated. It may have taken effect." if may_have_run else ""
            raise ToolError(f"The server {name!r} {error}{doubt}") from None
        try:
            return read(self._credentials.hidden_in(result))
        except (LookupError, TypeError, AttributeError, ValidationError):
            said = preview(result, 2000)
            raise ToolError(f"The server {name!r} gave an answer that is not as MCP has it: {said}") from None

    async def _request(
        self, ctx: Context | None, headers: Headers | None, tool: Json | None, method: str, params: Json
    ) -> Json:
        """A request is sent a second time only when the server is known not to have taken it."""
        connection = self._supervisor.live
        try:
            if connection:
                self._check_unchanged(tool, method)
                return await connection.request(method, params, ctx, headers)
        except Undelivered:
            pass
        connection = await self._supervisor.connected()
        self._check_unchanged(tool, method)
        return await connection.request(method, params, ctx, headers)

    def _check_unchanged(self, tool: Json | None, method: str) -> None:
        """A call is judged by one definition, and may then wait for a person, a lock or a restart."""
        if tool and method == "tools/call" and tool not in self._definitions.get(tool["name"], ()):
            raise ToolError("now has this tool changed or gone, so the call was not made.")


def _param_headers(mirrored: list[tuple[str, tuple[str, ...]]], arguments: Json) -> Headers:
    values = {name: value_at(arguments, path) for name, path in mirrored}
    return {f"mcp-param-{name}": encode_value(each) for name, each in values.items() if each is not None}


def _readdress(part: Part, ctx: Context) -> None:
    """A link must lead back to its own server, also when another offers the same URI."""
    if isinstance(part, Link):
        part.uri = ctx.address(part.uri)
    elif isinstance(part, Embedded):
        part.resource.uri = ctx.address(part.resource.uri)


def _kind(method: str, code: int) -> type[ToolError]:
    if method == "resources/read" and code in (INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND):
        return NotFound
    return Invalid if code == INVALID_PARAMS else ToolError
