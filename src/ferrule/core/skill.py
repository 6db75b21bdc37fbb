"""This module defines `Skill`, a named set of tools, resources and prompts that open and close together."""

import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Generic, Protocol, TypeVar, Unpack, overload
from weakref import WeakSet

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.errors import DefinitionError
from ferrule.core.foreign import is_langchain_tool, to_wire
from ferrule.core.langchain_tool import from_langchain
from ferrule.core.resource import Completer, Prompt, Resource
from ferrule.core.tool import Flag, Tool, ToolOptions
from ferrule.core.upstream import Upstream
from ferrule.core.verdict import Caller

F = TypeVar("F", bound=Callable[..., Any])
Item = Tool | Resource | Prompt
ItemT = TypeVar("ItemT", bound=Item)


class Watcher(Protocol):
    """A Watcher is told when a skill's items change."""

    def skill_changed(self, skill: "Skill", removed: list[Item], added: list[Item]) -> None:
        """Take note of a change that is about to be made, or raise to refuse it."""

    def resource_updated(self, uri: str) -> None: ...


class Extension(Protocol):
    """An Extension is a set of MCP methods that a skill adds to the server."""

    id: str
    settings: Json
    methods: Mapping[str, Callable[[Any], Awaitable[Json]]]
    """Each method takes the server's `Request`, and returns its result."""


class ToolLister(Protocol):
    """A ToolLister is a source that has to be asked which of its tools a caller is shown."""

    async def refresh_tools(self, caller: Caller) -> None:
        """Ask the source, so that each tool's `shown_to` gives its present answer for this caller."""

    def may_show_more(self, caller: Caller) -> bool:
        """Return whether tools are hidden from a caller only because the source has not been asked."""


class Skill:
    """A Skill is a named set of tools, resources and prompts.

    Args:
        description: What the set is for. Hosts show it to the model as the server's instructions.
        version: The skill's version. A server with no other skill gives it to hosts, with the `icons`.
        icons: MCP icon objects, such as `{"src": "https://example.com/logo.png"}`.
        concurrency_safe: The default for its tools. True lets all their calls overlap, writers too.
        lock: Skills that name the same lock are ordered as if they were one skill. Their calls are ordered
            even for a caller's HTTP requests that name no conversation.
        needs_token: True if the skill acts as the local user, so that HTTP needs auth even on loopback.
        follows_rules_of: Other tools whose rules this skill's tools obey, even if those are not loaded.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        items: Iterable[Item] = (),
        *,
        version: str | None = None,
        icons: Iterable[Json] = (),
        concurrency_safe: bool | None = None,
        lock: str | None = None,
        needs_token: bool = False,
        follows_rules_of: Iterable[str] = (),
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError("Skill", ["it needs a name"])
        if not isinstance(concurrency_safe, bool | None):
            raise DefinitionError(f"Skill {name!r}", ["concurrency_safe must be True or False"])
        self.name = name
        self.description = description
        self.version = version
        self.icons = [to_wire(icon) for icon in icons]
        self.concurrency_safe = concurrency_safe
        self.lock = lock or name
        self.has_named_lock = bool(lock)
        self.needs_token = needs_token
        self.auth: Any = None
        """This is a hosted server's auth provider, without which it must not be served over HTTP."""
        self.stdio_only = ""
        """This is the reason, if there is one, why the skill must not be served over HTTP."""
        self.follows_rules_of = tuple(follows_rules_of)
        self.source: object = os.path.abspath(sys._getframe(1).f_code.co_filename)
        """This is the file, command or URL of the tools, as JSON data. A grant lapses if it changes."""
        self.tools: dict[str, Tool] = {}
        self.resources: dict[str, Resource] = {}
        self.prompts: dict[str, Prompt] = {}
        self.problems: list[str] = []
        """These lines say what the source had to leave out, and why."""
        self.failure: str | None = None
        """This says why the whole skill does not work just now, such as a server that will not start."""
        self.lifespans: list[Callable[[], Any]] = []
        self.ready: Callable[[], Awaitable[object]] | None = None
        """The runtime awaits this once every skill is open, so that slow starts overlap."""
        self.upstream: Upstream | None = None
        """This is the MCP server behind the skill, if there is one."""
        self.instructions = ""
        """These are that server's instructions to a model."""
        self.tool_lister: ToolLister | None = None
        self.on_conversation_end: list[Callable[[Caller, str], None]] = []
        """These functions get the caller and id of each conversation that ends while the skill is open."""
        self.confinement = ""
        """This tells a person what the skill's sandbox permits. It is empty if there is no sandbox."""
        self.shared_folders: list[str] = []
        """The shell's commands may read these folders of the skill, such as those with its scripts."""
        self.health_checks: list[Callable[..., Any]] = []
        self.base = self
        """This is the original skill. It differs from `self` in a renamed or transformed view."""
        self.extensions: list[Extension] = []
        self.request_middleware: Callable[[Any, Any], Awaitable[Json]] | None = None
        """This function wraps each request to an MCP server. It takes the `Request` and its `Method`."""
        self.find_page: Callable[[Any], Callable[..., Awaitable[None]] | None] | None = None
        """This function takes an ASGI scope, and returns the skill's `Page` for it if there is one."""
        self.watchers: WeakSet[Watcher] = WeakSet()
        self.add(*items)

    @overload
    def tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...

    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...

    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Add a function, or a LangChain tool, as a tool. It is returned unchanged."""

        def build(function: Any) -> Tool:
            if is_langchain_tool(function):
                return from_langchain(function, **options)
            return Tool.from_function(function, **options)

        return self._decorate(function, build)

    def resource(
        self,
        uri: str,
        *,
        mime_type: str | None = None,
        complete: Mapping[str, Completer] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Callable[[F], F]:
        """Make a function the reader of a URI, or of a URI template whose variables are its parameters."""
        if not isinstance(uri, str):
            raise DefinitionError("Resource", ['it needs a URI: @skill.resource("notes://{title}")'])

        def build(function: Any) -> Resource:
            return Resource.from_function(function, uri, mime_type, complete, **options)

        return lambda function: self._decorate(function, build)

    @overload
    def prompt(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...

    @overload
    def prompt(
        self, /, *, complete: Mapping[str, Completer] | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]: ...

    def prompt(self, function: Any = None, /, **options: Any) -> Any:
        """Add a function as a prompt."""
        return self._decorate(function, lambda function: Prompt.from_function(function, **options))

    def lifespan(self, function: F) -> F:
        """Run a generator up to its `yield` when the skill opens, and the rest when it closes."""
        if inspect.isasyncgenfunction(function):
            self.lifespans.append(asynccontextmanager(function))
        elif inspect.isgeneratorfunction(function):
            self.lifespans.append(contextmanager(function))
        elif inspect.iscoroutinefunction(function):
            raise DefinitionError(f"Lifespan {function.__name__!r}", ["it must yield once"])
        else:
            self.lifespans.append(function)
        return function

    def health_check(self, function: F) -> F:
        """Have `/ready` fail while a function raises or returns False. It may take the lifespan's value."""
        self.health_checks.append(function)
        return function

    def _decorate(self, function: Any, build: Callable[[Any], Item]) -> Any:
        if function is None:
            return lambda function: self._decorate(function, build)
        if not callable(function) and not is_langchain_tool(function):
            raise DefinitionError(
                f"{function!r}", [f"it is not a function. For a name, write name={function!r}"]
            )
        item = build(function)
        kind, key = key_of(item)
        earlier = getattr(self, kind).get(key)
        if earlier and _is_interactive(function):
            self._change([earlier], [item])
        else:
            self._change([], [item])
        return function

    @property
    def items(self) -> list[Item]:
        return [*self.tools.values(), *self.resources.values(), *self.prompts.values()]

    @property
    def warnings(self) -> list[str]:
        """Return the skill's failure and problems, as lines for a person."""
        lines = [self.failure, *self.problems]
        return [f"{self.name}: {line}" for line in dict.fromkeys(lines) if line]

    def concurrency_flag(self, tool: Tool) -> Flag:
        """Return the flag that says whether the calls of one of its tools may overlap with others."""
        if tool.concurrency_safe is not None:
            return tool.concurrency_safe
        if self.concurrency_safe is not None:
            return self.concurrency_safe
        return tool.read_only

    def add(self, *items: Item | Any) -> None:
        """Add tools, resources and prompts, or LangChain tools."""
        self._change([], [_as_item(item) for item in items])

    def remove(self, name: str) -> None:
        """Remove the tool or prompt of a name, or the resource of a URI."""
        tables = self.tools, self.resources, self.prompts
        found: list[Item] = [table[name] for table in tables if name in table]
        if not found:
            raise KeyError(name)
        self._change(found, [])

    def replace_all(self, items: Iterable[Item]) -> None:
        self._change(self.items, list(items))

    def updated(self, uri: str) -> None:
        """Tell subscribers that a resource has changed."""
        for watcher in self.watchers:
            watcher.resource_updated(uri)

    def _change(self, removed: list[Item], added: list[Item]) -> None:
        freed = {key_of(item) for item in removed}
        taken = set()
        for item in added:
            kind, key = key_of(item)
            is_in_use = key in getattr(self, kind) and (kind, key) not in freed
            if is_in_use or (kind, key) in taken:
                raise DefinitionError(f"Skill {self.name!r}", [f"two of its {kind} are named {key!r}"])
            taken.add((kind, key))
        for watcher in self.watchers:
            watcher.skill_changed(self, removed, added)
        for kind, key in freed:
            del getattr(self, kind)[key]
        for item in added:
            kind, key = key_of(item)
            getattr(self, kind)[key] = item

    def __repr__(self) -> str:
        return f"<Skill {self.name!r} with {len(self.tools)} tools>"


class Entry(Struct, Generic[ItemT], frozen=True):
    """An Entry is a tool, resource or prompt together with the skill that offers it."""

    skill: Skill
    item: ItemT


def _as_item(value: Any) -> Item:
    if isinstance(value, Item):
        return value
    if is_langchain_tool(value):
        return from_langchain(value)
    name = getattr(value, "__name__", None) or getattr(value, "name", None) or value
    problem = (
        f"a {type(value).__name__} of {type(value).__module__} is not a tool, a resource or a prompt. "
        "Give a function to skill.tool(), and a FastMCP server to the Runtime"
    )
    raise DefinitionError(repr(name), [problem])


def _is_interactive(function: Any) -> bool:
    """Return whether a function was typed into a notebook or a prompt, where one is defined many times."""
    scope = getattr(inspect.unwrap(function), "__globals__", None)
    return scope is not None and "__file__" not in scope


def tool_of(item: Item) -> Tool:
    """Return a tool itself, or the tool behind a resource or a prompt."""
    return item if isinstance(item, Tool) else item.tool


def key_of(item: Item) -> tuple[str, str]:
    """Return an item's kind, as MCP spells it, and the name or URI that is unique within that kind."""
    if isinstance(item, Resource):
        return "resources", item.uri
    if isinstance(item, Tool):
        return "tools", item.name
    return "prompts", item.name
