"""What a server lists, as a skill's tools, resources and prompts, whose handlers call that server."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import msgspec

from ferrule.core.content import Document, Embedded, Link, Message, Part
from ferrule.core.context import Context
from ferrule.core.data import Json, preview
from ferrule.core.errors import DefinitionError, Invalid, NotFound, ToolError, Unanswered
from ferrule.core.names import distinct_name, legal_name
from ferrule.core.resource import Completer, Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Tool
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.client.errors import Disconnected, Undelivered
from ferrule.mcp.client.results import final_result
from ferrule.mcp.headers import encode_value, value_at
from ferrule.mcp.messages import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, MODERN, ProtocolError
from ferrule.sources import mcp_objects
from ferrule.sources.supervisor import Endpoint, Supervisor


class Gateway:
    """Fills a skill from a server, for as long as the skill is open."""

    def __init__(
        self, skill: Skill, endpoint: Endpoint, *, over_http: bool, private: bool, timeout: float, wait: float
    ) -> None:
        self._skill, self._endpoint = skill, endpoint
        self._over_http, self._private, self._timeout = over_http, private, timeout
        self._supervisor = Supervisor(skill, endpoint, wait, self._publish)
        self._problems: list[str] = []
        skill.lifespans.append(self._supervisor.lifespan)
        skill.ready = self._supervisor.ready

    def _publish(self) -> None:
        self._private |= self._endpoint.logs_in
        problems = [f"{method} failed. {why}" for method, why in self._supervisor.unlisted.items()]
        items = [
            *self._import("tools", self._tool, problems),
            *self._import("resources", partial(self._resource, "uri"), problems),
            *self._import("resourceTemplates", partial(self._resource, "uriTemplate"), problems),
            *self._import("prompts", self._prompt, problems),
        ]
        try:
            self._skill.replace_all(items)
        except DefinitionError:
            self._skill.replace_all([])
            for item in items:  # One clash must not cost the rest.
                try:
                    self._skill.add(item)
                except DefinitionError as error:
                    problems.append(f"{key_of(item)[1]} is left out. {error}")
        self._skill.problems[:] = [
            each for each in self._skill.problems if each not in self._problems
        ] + problems
        self._problems = problems

    def _import(self, kind: str, build: Callable[[Json, str], Item], problems: list[str]) -> Iterator[Item]:
        listed = self._supervisor.listing.get(kind, [])
        named = [each for each in listed if isinstance(each, dict) and isinstance(each.get("name"), str)]
        if len(named) < len(listed):
            problems.append(f"{len(listed) - len(named)} of its {kind} have no name, and are left out.")
        takers = Counter(map(self._name, {each["name"] for each in named}))
        for definition in named:
            own, name = definition["name"], self._name(definition["name"])
            # `a.b` and `a_b` are two tools upstream. The one that had to be respelt gives way.
            name = distinct_name(name, own) if takers[name] > 1 and not name.endswith(own) else name
            try:
                yield build(definition, name)
            except (DefinitionError, LookupError, TypeError, AttributeError) as error:
                why = error if isinstance(error, DefinitionError) else f"It is malformed ({error!r})."
                problems.append(f"{own[:100]!r} is left out. {why}")

    def _name(self, upstream: str) -> str:
        return legal_name(f"{self._skill.name}__{upstream}")

    def _options(self) -> Json:
        return {"timeout": self._timeout, "private": self._private}

    def _finished(self, result: Result, ctx: Context) -> Result:
        for part in result.content:
            _readdress(part, ctx)
        # A server may ask for a login only at a call, when its tools are already listed as not private.
        result.private = self._endpoint.logs_in and not self._private
        return result

    def _tool(self, definition: Json, name: str) -> Tool:
        async def call(arguments: Json, ctx: Context) -> Result:
            values = ((header, value_at(arguments, path)) for header, path in mirrored)
            headers = {f"mcp-param-{name}": encode_value(each) for name, each in values if each is not None}
            params = {"name": definition["name"], "arguments": arguments, **as_task}
            result = await self._result("tools/call", params, ctx, headers, definition)
            return self._finished(mcp_objects.result_from(result), ctx)

        tool = mcp_objects.tool_from(definition, name, call, **self._options())
        is_modern = self._endpoint.connection is not None and self._endpoint.connection.version == MODERN
        mirrored = mcp_objects.checked_headers(tool.schema) if self._over_http and is_modern else []
        must_be_task = not is_modern and value_at(definition, ("execution", "taskSupport")) == "required"
        as_task: Json = {"task": {}} if must_be_task else {}
        return tool

    def _resource(self, key: str, definition: Json, name: str) -> Resource:
        async def read(arguments: Json, ctx: Context) -> Result:
            result = await self._result("resources/read", arguments, ctx)
            return self._finished(Result(*msgspec.convert(result["contents"], list[Document])), ctx)

        uri, schema = definition[key], {"properties": {"uri": {"type": "string"}}}
        tool = mcp_objects.reader_from(definition, name, read, schema, **self._options())
        resource = Resource(uri, tool, definition.get("mimeType"), pass_uri=True)
        resource.follow = self._supervisor.updates.follow
        variables = resource.template.in_path + resource.template.in_query if resource.template else []
        resource.complete = self._completers({"type": "ref/resource", "uri": uri}, variables)
        return resource

    def _prompt(self, definition: Json, name: str) -> Prompt:
        async def get(arguments: Json, ctx: Context) -> Result:
            result = await self._result(
                "prompts/get", {"name": definition["name"], "arguments": arguments}, ctx
            )
            parts = [mcp_objects.part_from(each["content"]) for each in result["messages"]]
            roles = [each["role"] for each in result["messages"]]
            return self._finished(Result(*parts, value=[*map(Message, parts, roles)]), ctx)

        schema = mcp_objects.prompt_schema(definition)
        tool = mcp_objects.reader_from(definition, name, get, schema, **self._options())
        reference = {"type": "ref/prompt", "name": definition["name"]}
        return Prompt(tool, self._completers(reference, [*schema["properties"]]))

    def _completers(self, reference: Json, names: list[str]) -> dict[str, Completer]:
        async def complete(name: str, typed: str, others: Json) -> list[str]:
            argument = {"name": name, "value": typed}
            params = {"ref": reference, "argument": argument, "context": {"arguments": others}}
            return list((await self._result("completion/complete", params, None))["completion"]["values"])

        can_complete = self._endpoint.connection and "completions" in self._endpoint.connection.capabilities
        return {name: partial(complete, name) for name in names if can_complete}

    async def _result(
        self,
        method: str,
        params: Json,
        ctx: Context | None,
        headers: Headers | None = None,
        tool: Json | None = None,
    ) -> Json:
        """The result of a request, or a `ToolError` that names the server."""
        server = f"The server {self._skill.name!r}"
        try:
            return await final_result(partial(self._request, ctx, headers, tool), method, params, ctx)
        except ProtocolError as error:
            data = "" if error.data is None else f" {preview(error.data, 2000)}"
            raise _kind(method, error.code)(
                f"{error} (error {error.code} from {self._skill.name}){data}"
            ) from None
        except Unanswered:
            raise
        except Disconnected as error:
            doubt = (
                ""
                if isinstance(error, Undelivered)
                else "\nThe call was not repeated. It may have taken effect."
            )
            raise ToolError(f"{server} {error}{doubt}") from None
        except ToolError as error:
            raise ToolError(f"{server} {error}") from None

    async def _request(
        self, ctx: Context | None, headers: Headers | None, tool: Json | None, method: str, params: Json
    ) -> Json:
        """A request is sent a second time only when the server is known not to have taken it."""
        if connection := self._supervisor.live:
            with suppress(Undelivered):
                return await connection.request(method, params, ctx, headers)
        connection = await self._supervisor.connected()
        if method == "tools/call" and tool not in self._supervisor.listing.get("tools", ()):
            raise ToolError("restarted with this tool changed or gone, so the call was not made.")
        return await connection.request(method, params, ctx, headers)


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
