"""This module converts the MCP objects that another server sends into Ferrule's own types."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

import msgspec

from ferrule.core.content import Document, Message, Part, Text
from ferrule.core.data import Json, as_sequence, as_table, to_text
from ferrule.core.errors import DefinitionError
from ferrule.core.names import distinct_name, legal_name
from ferrule.core.resource import message_content
from ferrule.core.result import NULL, Result
from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Handler, Tool
from ferrule.mcp.protocol.headers import mirrored
from ferrule.mcp.protocol.messages import SERVER_KEY, UNTRUSTED_KEY, WRAPPED_KEY
from ferrule.sources.servers.items import ServerTool

ItemT = TypeVar("ItemT", bound=Item)
_PASSED_ON = ("title", "icons", "annotations", "size", "_meta")
_PARTS: dict[object, type[Part]] = {kind.__struct_config__.tag: kind for kind in get_args(Part)}
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def import_items(
    listed: list[Any], kind: str, prefix: str, build: Callable[[Json, str], ItemT], problems: list[str]
) -> Iterator[ItemT]:
    """Yield `build(definition, legal name)` for each definition, and add any failures to `problems`."""
    named = [item for item in listed if isinstance(item, dict) and isinstance(item.get("name"), str)]
    if len(named) < len(listed):
        problems.append(f"{len(listed) - len(named)} of its {kind} have no name, and are left out.")
    source_names = {definition["name"] for definition in named}
    name_counts = Counter(legal_name(prefix + source_name) for source_name in source_names)
    legal_prefix = legal_name(prefix) if prefix else ""
    for definition in named:
        source_name = definition["name"]
        name = legal_name(prefix + source_name)
        # `a.b` and `a_b` are different tools upstream but have the same legal name. The one whose spelling
        # had to change gets a distinct name.
        if name_counts[name] > 1 and name != legal_prefix + source_name:
            name = distinct_name(name, source_name)
        try:
            yield build(definition, name)
        except DefinitionError as error:
            problems.append(f"{source_name[:100]!r} is left out. {error}")
        except (LookupError, TypeError, AttributeError) as error:
            problems.append(f"{source_name[:100]!r} is left out. It is malformed ({error!r}).")


def replace_items(skill: Skill, items: list[Item], problems: list[str]) -> None:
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
    read_only = hints.get("readOnlyHint") is True
    is_open = hints.get("openWorldHint") is not False
    schema = {"type": "object"} | _object(definition, "inputSchema")
    _object(schema, "properties")  # This checks its type.
    stated = {hint: value for hint, value in hints.items() if isinstance(value, bool)}
    return ServerTool(
        name,
        to_text(definition.get("description") or ""),
        handler,
        schema,
        output_schema=_object(definition, "outputSchema") or None,
        wraps_output=wraps_output(definition),
        read_only=read_only,
        destructive=None if read_only else stated.get("destructiveHint"),
        idempotent=stated.get("idempotentHint"),
        imported=True,
        source_name=definition["name"],
        extra=_extra(definition),
        **{"open_world": is_open, "untrusted": is_open, **options},
    )


def wraps_output(definition: Json) -> bool:
    """Return whether a tool returns its value as `{"result": value}`, as servers do with a list."""
    schema = as_table(definition.get("outputSchema"))
    # Ferrule's own server adds a property for long text, and requires the others only in its absence.
    names = [name for name in as_table(schema.get("properties")) if not name.startswith("ferrule/")]
    required = schema.get("required") or as_table(schema.get("else")).get("required")
    return names == required == ["result"]


def wrapped_result_from(response: Json) -> Result:
    """Convert the response of a tool that wraps its output. A modern server may send the value bare."""
    result = result_from(response)
    if result.structured is not None and not result.is_error and "result" not in as_table(result.structured):
        result.structured = {"result": result.structured}
    return result


def script_result_from(response: Json) -> Result:
    """Convert the response of a tool with no output schema for a script, which gets the bare value.

    An upstream Ferrule says in `_meta` that it has wrapped the value as `{"result": value}`.
    """
    result = result_from(response)
    if as_table(response.get("_meta")).get(WRAPPED_KEY) is True:
        result.value = unwrapped_value(result)
    return result


def unwrapped_value(result: Result) -> Any:
    """Return the `value` for a result whose structured content, if it has any, is `{"result": value}`."""
    if result.is_error or "result" not in as_table(result.structured):
        return None
    value = result.structured["result"]
    return NULL if value is None else value


def reader_from(definition: Json, name: str, handler: Handler, schema: Json, **options: Any) -> Tool:
    """Return the read-only tool that reads a resource or gets a prompt.

    It is open-world by default, because MCP gives resources and prompts no hint to say otherwise.
    """
    tool = tool_from(definition | {"annotations": None, "inputSchema": schema}, name, handler, **options)
    return tool.replace(read_only=True, concurrency_safe=True, extra=_extra(definition))


def prompt_schema(definition: Json) -> Json:
    """Return the JSON Schema of a prompt's arguments, which are all strings."""
    properties = {}
    required = []
    for argument in definition.get("arguments") or []:
        labels = {key: argument[key] for key in ("title", "description") if argument.get(key)}
        properties[argument["name"]] = {"type": "string"} | labels
        if argument.get("required"):
            required.append(argument["name"])
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def header_arguments(schema: Json) -> list[tuple[str, tuple[str, ...]]]:
    """Return the arguments to mirror in headers. Raises `DefinitionError` if one is declared wrongly.

    MCP requires a client to drop such a tool.
    """
    found = list(mirrored(schema))
    names = {name.lower() for name, _ in found if HEADER_NAME.fullmatch(name)}
    fields = [_field_at(schema, path) for _, path in found]
    if len(names) < _count_headers(schema) or not all(map(_is_primitive, fields)):
        problem = "each x-mcp-header must be a distinct header name, on a string, integer or boolean property"
        raise DefinitionError("Its schema", [problem])
    return found


def result_from(result: Json) -> Result:
    meta = {key: value for key, value in (result.get("_meta") or {}).items() if key != SERVER_KEY}
    meta.pop(WRAPPED_KEY, None)
    is_untrusted = meta.pop(UNTRUSTED_KEY, None) is True  # An upstream Ferrule leaves the fence to this one.
    return Result(
        *map(part_from, as_sequence(result.get("content") or ())),
        structured=result.get("structuredContent"),
        is_error=result.get("isError") is True,
        untrusted=is_untrusted,
        meta=meta or None,
    )


def contents_from(result: Json) -> Result:
    return Result(*msgspec.convert(result["contents"], list[Document]))


def messages_from(result: Json) -> Result:
    messages = [Message(part_from(message["content"]), message["role"]) for message in result["messages"]]
    return Result(*message_content(messages), value=messages)


def completions_from(result: Json) -> list[str]:
    return list(result["completion"]["values"])


def part_from(part: Any) -> Part:
    try:
        return msgspec.convert(part, _PARTS[part["type"]])
    except (msgspec.ValidationError, KeyError, TypeError):
        return Text(to_text(part))  # The call has already run, so an unknown content type is kept as text.


def _extra(definition: Json) -> Json:
    """Return the fields of a definition that hosts are given as the server wrote them."""
    extra = {key: definition[key] for key in _PASSED_ON if definition.get(key) is not None}
    return extra | {key: _object(definition, key) for key in ("annotations", "_meta") if key in extra}


def _object(owner: Json, key: str) -> Json:
    """Return a field that must be an object, without the nulls that many servers write for absent values."""
    value = owner.get(key) or {}
    if not isinstance(value, dict):
        raise DefinitionError(f"Its {key}", ["it must be an object"])
    return {name: field for name, field in value.items() if field is not None}


def _field_at(schema: Json, path: tuple[str, ...]) -> Json:
    for name in path:
        schema = schema["properties"][name]
    return schema


def _count_headers(schema: Any) -> int:
    """Return how often `x-mcp-header` occurs anywhere in a schema."""
    if isinstance(schema, list):
        return sum(map(_count_headers, schema))
    if not isinstance(schema, dict):
        return 0
    own = 1 if isinstance(schema.get("x-mcp-header"), str) else 0
    return own + _count_headers(list(schema.values()))


def _is_primitive(field: Json) -> bool:
    types = [name for name in as_sequence(field.get("type")) if name != "null"]
    return bool(types) and all(name in ("string", "integer", "boolean") for name in types)
