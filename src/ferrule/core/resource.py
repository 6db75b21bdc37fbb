"""This module defines resources and prompts. Each wraps a read-only tool, to get the same checks."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Self, Unpack

from msgspec.structs import replace

from ferrule.core.content import Content, Document, Embedded, Message, Part, text_of, to_part
from ferrule.core.context import Context
from ferrule.core.data import Json, as_sequence, as_table, to_text
from ferrule.core.errors import DefinitionError
from ferrule.core.result import Result
from ferrule.core.schema.refs import target_of
from ferrule.core.template import UriTemplate, normal_uri
from ferrule.core.tool import Tool, ToolOptions
from ferrule.core.verdict import Caller

Completer = Iterable[str] | Callable[[str, Json], Iterable[str] | Awaitable[Iterable[str]]]
"""A Completer lists an argument's choices, or computes them from the typed text and other arguments."""

_TRUST_FLAGS = ("untrusted", "private", "open_world", "imported")
_ROLE_KEY = "ferrule/role"


class _Completable:
    """A _Completable wraps a tool, and can list values for its arguments."""

    def __init__(self, tool: Tool, complete: Mapping[str, Completer] | None = None) -> None:
        self.tool = tool
        self.name = tool.name
        self.complete = dict(complete or {})

    def completer(self, argument: str) -> Tool:
        """Return a tool that lists an argument's values. It has the wrapped tool's name and trust flags."""
        schema = self.tool.schema.get("properties", {}).get(argument, {})
        schema = as_table(target_of(schema, self.tool.schema) or schema)
        source: Completer = self.complete.get(argument) or schema.get("enum", ())

        def choices(arguments: Json, ctx: Context) -> Any:
            if callable(source):
                return source(arguments["typed"], arguments["others"])
            typed = arguments["typed"].lower()
            return [str(choice) for choice in source if str(choice).lower().startswith(typed)]

        flags: Json = {flag: getattr(self.tool, flag) is not False for flag in _TRUST_FLAGS}
        return _as_read_only(Tool(self.name, "", choices, {"type": "object"}, render=lambda _: (), **flags))


class Resource(_Completable):
    """A Resource is content that can be read at a URI, or at each URI that matches a template.

    The tool's arguments are the template's variables. With `pass_uri`, its one argument is `uri`.
    """

    follow: Callable[[str, Callable[[], None], Caller], Callable[[], None]] | None = None
    """This function subscribes to a source that reports updates only on request.

    It takes a URI, a callback and the caller, and returns a function that ends the subscription.
    """

    def __init__(
        self,
        uri: str,
        tool: Tool,
        mime_type: str | None = None,
        complete: Mapping[str, Completer] | None = None,
        pass_uri: bool = False,
    ) -> None:
        super().__init__(tool, complete)
        self.uri = uri
        self.mime_type = mime_type
        self.pass_uri = pass_uri
        self.template = UriTemplate(uri) if "{" in uri else None

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        uri: str,
        mime_type: str | None = None,
        complete: Mapping[str, Completer] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Self:
        tool = _as_read_only(Tool.from_function(function, structured=False, **options))
        if tool.render is None:
            tool = tool.replace(render=partial(_file_content, tool.dump))
        resource = cls(uri, tool, mime_type, complete)
        template = resource.template or UriTemplate(uri)
        problems = []
        if ":" not in uri:
            problems.append("a URI starts with a scheme, as notes://plan does")
        for name in template.in_path + template.in_query:
            if name not in tool.schema["properties"]:
                problems.append(f"{{{name}}} is not a parameter of {tool.name}")
        for name in tool.schema.get("required", ()):
            if name not in template.in_path:
                problems.append(f"parameter {name!r} needs a default, or a place in the path")
        if problems:
            raise DefinitionError(f"Resource {uri!r}", problems)
        return resource

    def match(self, uri: str) -> Json | None:
        """Return the arguments that read a URI, or None if it is not this resource's."""
        if self.template is None:
            if uri != self.uri and normal_uri(uri) != normal_uri(self.uri):
                return None
            return {"uri": self.uri} if self.pass_uri else {}
        variables = self.template.match(uri, self._list_parameters)
        if variables is None:
            return None
        if self.pass_uri:
            return {"uri": uri}
        is_complete = all(name in variables for name in self.tool.schema.get("required", ()))
        return variables if is_complete else None

    @cached_property
    def _list_parameters(self) -> list[str]:
        names = []
        for name, schema in self.tool.schema.get("properties", {}).items():
            branches = as_table(schema).get("anyOf", [schema])
            if any("array" in as_sequence(as_table(branch).get("type")) for branch in branches):
                names.append(name)
        return names

    def document(self, uri: str, part: Part) -> Document:
        """Convert a part of the tool's result into the contents of the URI that was read."""
        if isinstance(part, Embedded):
            document = part.resource
            mime_type = document.mime_type
            if not document.uri:  # `_file_content` made it, so the resource's own type comes first.
                mime_type = self.mime_type or mime_type
            return Document(document.uri or uri, document.text, document.blob, mime_type, document.meta)
        mime_type = getattr(part, "mime_type", None) or self.mime_type or "text/plain"
        return Document(uri, text_of(part), getattr(part, "data", None), mime_type)


class Prompt(_Completable):
    """A Prompt gives a user messages to start from. Its tool returns content, a `Message` or a list."""

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        complete: Mapping[str, Completer] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Self:
        return cls(_as_read_only(Tool.from_function(function, structured=False, **options)), complete)

    def __init__(self, tool: Tool, complete: Mapping[str, Completer] | None = None) -> None:
        super().__init__(tool.replace(render=message_content), complete)

    def messages(self, result: Result) -> list[Message]:
        """Return the messages in a result's content, which middleware may have rewritten."""
        return [_message_from(part) for part in result.content]


def _as_read_only(tool: Tool) -> Tool:
    return tool.replace(read_only=True, concurrency_safe=True)


def _file_content(dump: Callable[[Any], Any], value: Any) -> list[Content]:
    if isinstance(value, bytes):
        return [Document("", blob=value, mime_type="application/octet-stream")]
    items = as_sequence(value)
    if isinstance(value, str) or any(isinstance(item, Part | Document) for item in items):
        return list(items)
    return [Document("", to_text(dump(value)), mime_type="application/json")]


def message_content(value: Any) -> list[Part]:
    """Return a part for each message. It carries the role, which so survives what middleware changes."""
    parts = []
    for message in _messages(value):
        part = to_part(message.content)
        if message.role != "user":
            part = replace(part, meta=(part.meta or {}) | {_ROLE_KEY: message.role})
        parts.append(part)
    return parts


def _message_from(part: Part) -> Message:
    meta = dict(part.meta or {})
    role = meta.pop(_ROLE_KEY, "user")
    return Message(replace(part, meta=meta or None), role)


def _messages(value: Any) -> list[Message]:
    """Convert a prompt's return value to messages. A dict has the form that model providers' APIs use."""
    items = (Message(**item) if isinstance(item, dict) else item for item in as_sequence(value))
    return [item if isinstance(item, Message) else Message(item) for item in items]
