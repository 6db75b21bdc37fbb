"""The one definition of a tool, which every source builds and every output reads."""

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
from ferrule.core.verdict import Verdict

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
    """The options of `@skill.tool`. `Tool` gives their meanings and defaults."""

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
    """MCP's hints, as a dict or the SDK's `ToolAnnotations`. They set the flags that are not given."""


class Tool(msgspec.Struct, eq=False, dict=True):
    """A tool: `handler(arguments, ctx)` behind a JSON Schema, or behind `Parameter` values.

    The functions among the options get the validated arguments as JSON data, with defaults filled in.
    """

    name: str
    description: str
    handler: Handler
    schema: Json = {}
    parameters: Mapping[str, Parameter] | None = None
    output_schema: Json | None = None
    wraps_output: bool = False
    """The output schema is of `{"result": value}`, because older clients accept only objects."""
    value_schema: Json | None = None
    """What the value should be, where no output schema promises it. It is never checked or listed."""
    dump: Callable[[Any], Any] = to_data
    """From what the handler returns to the data that the output schema describes."""

    read_only: Flag = False
    concurrency_safe: Flag | None = None
    """Its calls may overlap with others. Left out, its skill decides, or else it is `read_only`."""
    destructive: bool | None = None
    idempotent: bool | None = None
    open_world: Flag = False
    """The call can send data to a place that its arguments choose."""
    untrusted: Flag = False
    private: Flag = False
    imported: bool = False
    """Someone else wrote the definition, so the tool asks unless it is read-only."""

    source_name: str = ""
    """What its source called it, before any prefix or change."""
    route: str = ""
    """Where its source says that calls go. It is pinned with the definition."""
    former_name: str = ""
    """Its name before a config changed it, which deny and ask rules still match."""

    folder: str = ""
    """Where its relative paths may start, other than at the root. Deny and ask rules try both."""
    enabled: bool | Callable[[], bool] = True
    why_disabled: str = ""
    callers: frozenset[str] | None = None
    """The ids of the only callers for whom it exists, since their own instances of a server offer it."""
    permission: Permission | None = None
    subject: Subjects | None = None
    """What the brackets of a rule match: the name of a parameter, or a function."""
    describe: Describe | None = None
    render: Render | None = None
    timeout: float | None = 120
    task: bool | Literal["required"] = False
    """An MCP client that can follow a task gets a handle at once. Others wait, unless it is `required`."""
    task_ttl: float = 24 * 3600
    """Seconds from a task's creation until it is stopped and forgotten."""
    blocking: bool | None = None
    """The handler runs in a thread. Left out, it does unless it is an async function."""
    extra: Json | None = None
    """More fields for the MCP tool object, such as `title`, `icons` and `_meta`."""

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
        problems = [
            f"{flag} must be True, False or a function"
            for flag in (*_FLAGS, "enabled")
            if not _is_flag(getattr(self, flag)) and (flag, getattr(self, flag)) != ("concurrency_safe", None)
        ]
        problems += [
            f"{option} must be a function"
            for option in ("handler", "permission", "describe", "render")
            if getattr(self, option) is not None and not callable(getattr(self, option))
        ]
        problems += [
            f"{option} cannot be an async function"
            for option in (*_FLAGS, "enabled", "subject", "describe", "render")
            if callable(getattr(self, option))
            and inspect.iscoroutinefunction(underlying(getattr(self, option)))
        ]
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
        try:
            return self.enabled is True or (callable(self.enabled) and bool(self.enabled()))
        except Exception:
            return False

    def exists_for(self, caller_id: str) -> bool:
        return self.callers is None or caller_id in self.callers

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
        properties = self.schema.get("properties", {}).items()
        return {
            name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each
        }

    def holds(self, flag: Flag, arguments: Json) -> bool:
        """The value of one of this tool's flags for a call."""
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


def _is_flag(value: object) -> bool:
    return isinstance(value, bool) or callable(value)


def _hint(option: str) -> str:
    return _FASTMCP_OPTIONS.get(option) or suggest(option, ToolOptions.__optional_keys__)
