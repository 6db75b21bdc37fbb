"""This module defines `Tool`, which every source builds and every output reads."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypedDict, Unpack

import msgspec

from ferrule.core.content import Content
from ferrule.core.context import Context
from ferrule.core.data import Json, to_data
from ferrule.core.errors import DefinitionError
from ferrule.core.foreign import options_for
from ferrule.core.names import is_well_formed, legal_name, suggest
from ferrule.core.schema.parameter import Parameter, parameters_schema
from ferrule.core.schema.patterns import compiles, map_patterns
from ferrule.core.schema.signature import Signature, underlying
from ferrule.core.schema.validation import Validator
from ferrule.core.subject import Subject
from ferrule.core.verdict import Caller, Verdict

Flag = bool | Callable[[Json], bool]
Handler = Callable[[Json, Context], Any]
Permission = Callable[[Json, Context], Verdict | Awaitable[Verdict]]
Subjects = str | Callable[[Json, Context], str | Subject | Sequence[Subject]]
Describe = Callable[[Json], str] | Callable[[Json, Context], str]
Render = Callable[[Any], Content | Sequence[Content]]

_FLAGS = ("read_only", "concurrency_safe", "open_world", "untrusted", "private")
_FASTMCP_OPTIONS = {
    "tags": " Tools have no tags. Group them in skills.",
    **dict.fromkeys(("title", "icons", "meta"), " Put such fields in extra={...}."),
}


class ToolOptions(TypedDict, total=False):
    """ToolOptions are the options of `@skill.tool`. `Tool` gives their meanings and defaults."""

    name: str
    description: str
    read_only: Flag
    concurrency_safe: Flag
    destructive: bool
    idempotent: bool
    open_world: Flag
    untrusted: Flag
    private: Flag
    enabled: bool | Callable[[], bool]
    why_disabled: str
    permission: Permission
    subject: Subjects
    describe: Describe
    render: Render
    timeout: float | None
    task: bool | Literal["required"]
    task_ttl: float
    extra: Json
    annotations: Any
    """These are MCP's hints, as a dict or the SDK's `ToolAnnotations`. They set the flags not given."""


class Tool(msgspec.Struct, eq=False, dict=True):
    """A Tool is a function `handler(arguments, ctx)`, with a JSON Schema or `Parameter`s for its arguments.

    A flag such as `read_only` is True, False, or a function that decides for each call. Such functions get
    the validated arguments as JSON data, with defaults filled in.
    """

    name: str
    description: str
    handler: Handler
    schema: Json = {}
    parameters: Mapping[str, Parameter] | None = None
    output_schema: Json | None = None
    wraps_output: bool = False
    """If this is true, the output is `{"result": value}`, because older clients accept only objects."""
    value_schema: Json | None = None
    """This describes the value of a tool that has no output schema. It is never checked or listed."""
    dump: Callable[[Any], Any] = to_data
    """This function converts what the handler returns to the data that the output schema describes."""

    read_only: Flag = False
    concurrency_safe: Flag | None = None
    """If this is true, calls may overlap with others. By default the skill decides, or else `read_only`."""
    destructive: bool | None = None
    idempotent: bool | None = None
    open_world: Flag = False
    """If this is true, a call can send data to a place that its arguments choose."""
    untrusted: Flag = False
    """If this is true, a result may hold text that an outsider wrote, such as a web page."""
    private: Flag = False
    """If this is true, a result may hold data that must not leak."""
    imported: bool = False
    """If this is true, someone else wrote the definition, so a call needs approval unless it is read-only."""

    source_name: str = ""
    """This is the name that the tool's source gave it, before any prefix or change."""
    route: str = ""
    """This is where the tool's source sends calls, such as a URL. A pin covers it with the definition."""
    former_name: str = ""
    """This is the tool's name before a config changed it. Deny and ask rules still match it."""

    folder: str = ""
    """A relative path may start from this folder as well as from the root. Deny and ask rules try both."""
    enabled: bool | Callable[[], bool] = True
    why_disabled: str = ""
    callers: frozenset[str] | None = None
    """If this is set, the tool exists only for these caller ids, whose own instances of a server offer it."""
    shown_to: Callable[[Caller], bool] | None = None
    """This says whether the tool's source lists it for a caller. The source checks its calls itself."""
    shown_now: Callable[[Context], Awaitable[bool]] | None = None
    """This asks the tool's source whether it lists the tool for the client of a call."""
    follows_rules_of: tuple[str, ...] = ()
    """This tool also obeys the rules on these tools, even if they are not loaded."""
    permission: Permission | None = None
    subject: Subjects | None = None
    """This parameter or function gives what a call acts on, which a rule's part in parentheses matches."""
    describe: Describe | None = None
    render: Render | None = None
    timeout: float | None = 120
    task: bool | Literal["required"] = False
    """If this is set, an MCP client that supports tasks gets one. Others wait, or with `required`, fail."""
    task_ttl: float = 24 * 3600
    """A task is stopped and forgotten this many seconds after its creation."""
    blocking: bool | None = None
    """If this is true, the handler runs in a thread. By default it does, unless it is an async function."""
    extra: Json | None = None
    """These are more fields for the MCP tool object, such as `title`, `icons` and `_meta`."""

    def __post_init__(self) -> None:
        if not self.schema:
            self.schema = parameters_schema(self.parameters or {})
        if problems := self._problems():
            raise DefinitionError(f"Tool {self.name!r}", problems)
        self.name = legal_name(self.name)
        if self.blocking is None:
            self.blocking = not inspect.iscoroutinefunction(underlying(self.handler))

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], *, structured: bool = True, **options: Unpack[ToolOptions]
    ) -> Self:
        signature = Signature(function)
        given, problems = fields_for(options)
        problems = signature.problems + problems
        fields: Json = {"name": signature.name, "description": signature.description} | given
        try:
            tool = cls(
                handler=signature.invoke,
                schema=signature.schema,
                **signature.output(promised=structured),
                blocking=not inspect.iscoroutinefunction(underlying(function)),
                **fields,
            )
        except DefinitionError as error:
            problems += error.problems
        if problems:
            raise DefinitionError(f"Tool {fields['name']!r}", problems)
        return tool

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def _problems(self) -> list[str]:
        problems = []
        for flag in (*_FLAGS, "enabled"):
            value = getattr(self, flag)
            is_left_out = flag == "concurrency_safe" and value is None
            if not (is_left_out or isinstance(value, bool) or callable(value)):
                problems.append(f"{flag} must be True, False or a function")
        for option in ("handler", "permission", "describe", "render"):
            value = getattr(self, option)
            if value is not None and not callable(value):
                problems.append(f"{option} must be a function")
        for option in (*_FLAGS, "enabled", "subject", "describe", "render"):
            value = getattr(self, option)
            if callable(value) and inspect.iscoroutinefunction(underlying(value)):
                problems.append(f"{option} cannot be an async function")
        if not is_well_formed(self.name):
            problems.append("a name is letters, digits, _ and -, and starts with a letter or _")
        if self.schema.get("type") != "object":
            self.schema = {"type": "object", **self.schema}
            if self.schema["type"] != "object":
                problems.append("the schema must describe an object")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            problems.append("timeout must be a positive number of seconds, or None")
        if self.task not in (True, False, "required"):
            problems.append('task must be True, False or "required"')
        if not (isinstance(self.task_ttl, int | float) and 0 < self.task_ttl < 1e12):
            problems.append("task_ttl must be a positive number of seconds")
        if self.read_only is True and self.destructive:
            problems.append("it cannot be both read_only and destructive")
        if isinstance(self.subject, str) and self.subject not in self.schema.get("properties", ()):
            problems.append(f"subject {self.subject!r} is not one of its parameters")
        return problems

    @property
    def is_enabled(self) -> bool:
        if isinstance(self.enabled, bool):
            return self.enabled
        try:
            return bool(self.enabled())
        except Exception:
            return False

    def exists_for(self, caller_id: str) -> bool:
        return self.callers is None or caller_id in self.callers

    def is_shown_to(self, caller: Caller) -> bool:
        return self.shown_to is None or self.shown_to(caller)

    @cached_property
    def validator(self) -> Validator:
        if self.imported:  # A pattern in another dialect is left for the tool's own server to check.
            return Validator(map_patterns(lambda pattern: pattern if compiles(pattern) else "", self.schema))
        return Validator(self.schema)

    @cached_property
    def output_validator(self) -> Validator:
        return Validator(self.output_schema or {})

    @cached_property
    def defaults(self) -> Json:
        defaults = {}
        for name, subschema in self.schema.get("properties", {}).items():
            if isinstance(subschema, dict) and "default" in subschema:
                defaults[name] = subschema["default"]
        return defaults

    def flag_value(self, flag: Flag, arguments: Json) -> bool:
        """Return the value of one of this tool's flags for a call with these arguments."""
        return flag if isinstance(flag, bool) else bool(flag(self.defaults | arguments))


def fields_for(options: Mapping[str, Any]) -> tuple[Json, list[str]]:
    """Return the fields of a `Tool` that the options of `@skill.tool` set, and what is wrong with them."""
    known = ToolOptions.__optional_keys__
    problems = [f"unknown option {key!r}.{_hint(key)}" for key in options if key not in known]
    fields = {key: value for key, value in options.items() if key in known}
    if fields.get("task"):
        fields.setdefault("timeout", None)  # A long job is what a task is for.
    try:
        hinted = options_for(fields.pop("annotations", None) or {})
    except ValueError as error:
        return fields, [*problems, str(error)]
    if "extra" in hinted:
        fields["extra"] = hinted["extra"] | (fields.get("extra") or {})
    return hinted | fields, problems


def _hint(option: str) -> str:
    return _FASTMCP_OPTIONS.get(option) or suggest(option, ToolOptions.__optional_keys__)
