"""This module defines how a server's tools, resources and prompts differ from those of a Python skill."""

from collections.abc import Awaitable, Callable
from functools import cached_property, partial

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.resource import Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.schema.validation import Validator
from ferrule.core.tool import Tool
from ferrule.sources.servers.loose_schemas import loose_validator

MAX_LINKS, MAX_LINKING_CALLERS = 1000, 1000
MAX_LINK_LENGTH = 4000
Complete = Callable[[str, Json, Context], Awaitable[Result]]
"""A Complete asks a server for completions, given an argument's name, the input so far and the context."""


class ServerTool(Tool):
    """A ServerTool lists its server's schemas unchanged, and validates against their valid parts."""

    @cached_property
    def validator(self) -> Validator:
        return loose_validator(self.schema)

    @cached_property
    def output_validator(self) -> Validator:
        return loose_validator(self.output_schema or {})


class ServerResource(Resource):
    """A ServerResource gets completions for its variables from the caller's instance of the server."""

    complete_at_server: Complete | None = None

    def completer(self, argument: str) -> Tool:
        return _with_server_completions(self.complete_at_server, argument, super().completer(argument))


class ServerPrompt(Prompt):
    """A ServerPrompt gets completions for its arguments from the caller's instance of the server."""

    complete_at_server: Complete | None = None

    def completer(self, argument: str) -> Tool:
        return _with_server_completions(self.complete_at_server, argument, super().completer(argument))


class Links:
    """Links holds, for each caller, the most recent URIs that a server's results linked to."""

    def __init__(self) -> None:
        self._by_caller: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_caller)

    def __contains__(self, uri: str) -> bool:
        return any(uri in uris for uris in self._by_caller.values())

    def add(self, caller_id: str, uri: str) -> None:
        if len(uri) > MAX_LINK_LENGTH:
            return
        # Removing a key and adding it again moves it to the end, so the first key is the least recent.
        uris = self._by_caller.pop(caller_id, {})
        self._by_caller[caller_id] = uris
        uris.pop(uri, None)
        uris[uri] = None
        if len(uris) > MAX_LINKS:
            del uris[next(iter(uris))]
        if len(self._by_caller) > MAX_LINKING_CALLERS:
            del self._by_caller[next(iter(self._by_caller))]


def _with_server_completions(complete: Complete | None, argument: str, completer: Tool) -> Tool:
    if complete is None:
        return completer
    return completer.replace(handler=partial(complete, argument), blocking=False)
