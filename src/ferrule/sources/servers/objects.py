"""This module converts the MCP objects that another server sends into Ferrule's own types."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

import msgspec

from ferrule.core.content import Document, Message, Part, Text
from ferrule.core.data import Json, as_sequence, to_text
from ferrule.core.errors import DefinitionError
from ferrule.core.names import distinct_name, legal_name
from ferrule.core.result import Result
from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Handler, Tool
from ferrule.mcp.protocol.headers import mirrored, value_at
from ferrule.mcp.protocol.messages import SERVER_KEY
from ferrule.sources.servers.items import ServerTool

ItemT = TypeVar("ItemT", bound=Item)
_PASSED_ON = ("title", "icons", "annotations", "size", "_meta")
_PARTS: dict[object, type[Part]] = {kind.__struct_config__.tag: kind for kind in get_args(Part)}
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def imported(
    listed: list[Any], kind: str, prefix: str, build: Callable[[Json, str], ItemT], problems: list[str]
) -> Iterator[ItemT]:
    """Yield `build(definition, legal name)` for each definition, and add any failures to `problems`."""
    named = [each for each in listed if isinstance(each, dict) and isinstance(each.get("name"), str)]
    if len(named) < len(listed):
        problems.append(f"{len(listed) - len(named)} of its {kind} have no name, and are left out.")
    takers = Counter(legal_name(prefix + own) for own in {each["name"] for each in named})
    for definition in named:
        own = definition["name"]
        name = legal_name(prefix + own)
        # `a.b` and `a_b` are different tools upstream but have the same legal name. The one whose spelling
        # had to change gets a distinct name.
        if takers[name] > 1 and name != (prefix and legal_name(prefix)) + own:
            name = distinct_name(name, own)
        try:
            yield build(definition, name)
        except (DefinitionError, LookupError, TypeError, AttributeError) as error:
            why = error if isinstance(error, DefinitionError) else f"It is malformed ({error!r})."
            problems.append(f"{own[:100]!r} is left out. {why}")


def fill(skill: Skill, items: list[Item], problems: list[str]) -> None:
    """Replace all of a skill's items. An item whose name clashes is left out, and the rest are kept."""
    try:
        skill.replace_all(items)
    except DefinitionError:
        skill.replace_all([])
        for item in items:
            try:
                skill.add(item)
            except DefinitionError as error:
                problems.append(f"{key_of(item)[1]} is left out. {error}")


def tool_from(definition: Json, name: str, handler: Handler, **options: Any) -> Tool:
    """Convert an MCP tool definition to a `Tool`. Raises `DefinitionError`.

    A missing hint is assumed to have its least safe value.
    """
    hints = _object(definition, "annotations")
    read_only, is_open = hints.get("readOnlyHint") is True, hints.get("openWorldHint") is not False
    schema = {"type": "object"} | _object(definition, "inputSchema")
    _object(schema, "properties")
    stated = {hint: value for hint, value in hints.items() if isinstance(value, bool)}
    return ServerTool(
        name,
        to_text(definition.get("description") or ""),
        handler,
        schema,
        output_schema=_object(definition, "outputSchema") or None,
        read_only=read_only,
        destructive=None if read_only else stated.get("destructiveHint"),
        idempotent=stated.get("idempotentHint"),
        imported=True,
        source_name=definition["name"],
        extra=_extra(definition),
        **{"open_world": is_open, "untrusted": is_open, **options},
    )


def reader_from(definition: Json, name: str, handler: Handler, schema: Json, **options: Any) -> Tool:
    """Return the read-only tool that reads a resource or gets a prompt.

    It is open-world by default, because MCP gives resources and prompts no hint to say otherwise.
    """
    tool = tool_from(definition | {"annotations": None, "inputSchema": schema}, name, handler, **options)
    return tool.replace(read_only=True, concurrency_safe=True, extra=_extra(definition))


def prompt_schema(definition: Json) -> Json:
    arguments = definition.get("arguments") or []
    properties = {
        each["name"]: {"type": "string"}
        | {key: each[key] for key in ("title", "description") if each.get(key)}
        for each in arguments
    }
    required = [each["name"] for each in arguments if each.get("required")]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def checked_headers(schema: Json) -> list[tuple[str, tuple[str, ...]]]:
    """Return the arguments to mirror in headers. Raises `DefinitionError` if one is declared wrongly.

    MCP requires a client to drop such a tool.
    """
    found = [*mirrored(schema)]
    names = {name.lower() for name, _ in found if HEADER_NAME.fullmatch(name)}
    fields = [
        value_at(schema, tuple(step for key in path for step in ("properties", key))) for _, path in found
    ]
    if len(names) < _count_headers(schema) or not all(map(_is_primitive, fields)):
        problem = "each x-mcp-header must be a distinct header name, on a string, integer or boolean property"
        raise DefinitionError("Its schema", [problem])
    return found


def result_from(result: Json) -> Result:
    meta = {key: each for key, each in (result.get("_meta") or {}).items() if key != SERVER_KEY}
    return Result(
        *map(part_from, as_sequence(result.get("content") or ())),
        structured=result.get("structuredContent"),
        is_error=result.get("isError") is True,
        meta=meta or None,
    )


def contents_from(result: Json) -> Result:
    return Result(*msgspec.convert(result["contents"], list[Document]))


def messages_from(result: Json) -> Result:
    parts = [part_from(each["content"]) for each in result["messages"]]
    roles = [each["role"] for each in result["messages"]]
    return Result(*parts, value=[*map(Message, parts, roles)])


def completions_from(result: Json) -> list[str]:
    return list(result["completion"]["values"])


def part_from(part: Any) -> Part:
    try:
        return msgspec.convert(part, _PARTS[part["type"]])
    except (msgspec.ValidationError, KeyError, TypeError):
        return Text(to_text(part))  # The call has already run, so an unknown content type is kept as text.


def _extra(definition: Json) -> Json:
    extra = {key: definition[key] for key in _PASSED_ON if definition.get(key) is not None}
    return extra | {key: _object(definition, key) for key in ("annotations", "_meta") if key in extra}


def _object(owner: Json, key: str) -> Json:
    """Return a field that must be an object, without the nulls that many servers write for absent values."""
    value = owner.get(key) or {}
    if not isinstance(value, dict):
        raise DefinitionError(f"Its {key}", ["it must be an object"])
    return {name: each for name, each in value.items() if each is not None}


def _count_headers(schema: Any) -> int:
    if isinstance(schema, dict):
        return isinstance(schema.get("x-mcp-header"), str) + sum(map(_count_headers, schema.values()))
    return sum(map(_count_headers, schema)) if isinstance(schema, list) else 0


def _is_primitive(field: Json) -> bool:
    kinds = field.get("type")
    named = [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "null"]
    return bool(named) and all(kind in ("string", "integer", "boolean") for kind in named)
