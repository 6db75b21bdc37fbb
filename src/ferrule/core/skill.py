"""A named set of tools, resources and prompts that open and close together."""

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
    def skill_changed(self, skill: "Skill", removed: list[Item], added: list[Item]) -> None:
        """Raising here refuses the change."""

    def resource_updated(self, uri: str) -> None: ...


class Extension(Protocol):
    """An MCP extension that a skill brings to the server."""

    id: str
    settings: Json
    methods: Mapping[str, Callable[[Any], Awaitable[Json]]]
    """Each takes the server's `Request` and gives its result."""


class Skill:
    """A set of tools.

    Args:
        description: What the set is for. Hosts show it to the model as the server's instructions.
        version: Its version, which a server of this skill alone gives to hosts, as it does its `icons`.
        icons: MCP icon objects, such as `{"src": "https://example.com/logo.png"}`.
        concurrency_safe: The default for its tools. True lets all their calls overlap, writers too.
        lock: Skills that name the same lock take turns with each other, as a skill does with itself. They
            do so even for a caller's HTTP requests that name no conversation.
        needs_token: The skill acts as the user on this machine, so HTTP needs auth even on loopback.
        follows_rules_of: Other tools whose rules its own tools obey, also when those are not loaded.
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
        """The auth provider of a hosted server, which must not be served over HTTP without it."""
        self.stdio_only = ""
        """Why it must not be served over HTTP, such as a guard of its own that would be lost."""
        self.follows_rules_of = tuple(follows_rules_of)
        self.source: object = os.path.abspath(sys._getframe(1).f_code.co_filename)
        """The file, command or URL that its tools come from, as JSON data. A grant lapses if it changes."""
        self.tools: dict[str, Tool] = {}
        self.resources: dict[str, Resource] = {}
        self.prompts: dict[str, Prompt] = {}
        self.problems: list[str] = []
        """What a source had to leave out, and why."""
        self.failure: str | None = None
        """Why the skill as a whole does not work just now, such as a server that will not start."""
        self.lifespans: list[Callable[[], Any]] = []
        self.ready: Callable[[], Awaitable[object]] | None = None
        """Awaited once every skill is open, so that slow starts overlap."""
        self.upstream: Upstream | None = None
        """The MCP server behind the skill, if there is one. Its `status()` says how it is doing."""
        self.instructions = ""
        """What that server tells a model about its tools."""
        self.on_conversation_end: list[Callable[[Caller, str], None]] = []
        """Functions that get the caller and the id of each conversation that ends while the skill is open."""
        self.confinement = ""
        """What a sandbox lets its processes reach, for a person to read. It is empty if there is none."""
        self.shared_folders: list[str] = []
        """Folders of its own that the shell's commands may read, such as those that hold its scripts."""
        self.health_checks: list[Callable[..., Any]] = []
        self.base = self
        """The skill itself, also where this is a renamed or transformed view of it."""
        self.extensions: list[Extension] = []
        self.request_middleware: Callable[[Any, Any], Awaitable[Json]] | None = None
        """A function round each request of an MCP server, which takes the `Request` and its `Method`."""
        self.watchers: WeakSet[Watcher] = WeakSet()
        self.add(*items)

    @overload
    def tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...

    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...

    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Make a function, or a LangChain tool, a tool. It stays usable as it was."""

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
        return lambda function: self._decorate(
            function, lambda it: Resource.from_function(it, uri, mime_type, complete, **options)
        )

    @overload
    def prompt(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...

    @overload
    def prompt(
        self, /, *, complete: Mapping[str, Completer] | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]: ...

    def prompt(self, function: Any = None, /, **options: Any) -> Any:
        """Make a function a prompt."""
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
        self._change([earlier] if earlier and _is_interactive(function) else [], [item])
        return function

    @property
    def items(self) -> list[Item]:
        return [*self.tools.values(), *self.resources.values(), *self.prompts.values()]

    @property
    def warnings(self) -> list[str]:
        """Its failure and its problems, as lines for a person."""
        return [
            f"{self.name}: {each}" for each in dict.fromkeys(filter(None, [self.failure, *self.problems]))
        ]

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
        found: list[Item] = [
            each[name] for each in (self.tools, self.resources, self.prompts) if name in each
        ]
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
        freed, taken = {key_of(item) for item in removed}, set()
        for kind, key in map(key_of, added):
            if (kind, key) in taken or (key in getattr(self, kind) and (kind, key) not in freed):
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
    """A tool itself, or the one behind a resource or a prompt."""
    return item if isinstance(item, Tool) else item.tool


def key_of(item: Item) -> tuple[str, str]:
    """The kind of an item, as MCP spells it, and what makes it unique within that kind."""
    if isinstance(item, Resource):
        return "resources", item.uri
    return "tools" if isinstance(item, Tool) else "prompts", item.name
