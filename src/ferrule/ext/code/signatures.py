"""Write a tool's schemas as a short Python signature, and any part of them in more detail."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ferrule.core.data import Json, as_sequence, as_table
from ferrule.core.errors import NotFound
from ferrule.core.names import suggest
from ferrule.core.schema.refs import target_of
from ferrule.ext.code.functions import Function

MAX_PARAMETERS, MAX_RETURN_TYPE, MAX_SUMMARY = 600, 300, 250
"""These constants limit the characters in each part of a signature."""
MAX_DESCRIPTION, MAX_FIELD_TYPE, MAX_FIELD_DESCRIPTION = 3000, 200, 400
"""These constants limit the characters in each part of the details."""
PAGE_CHARACTERS = 8000
MAX_DETAILED_VARIANTS = 4
"""A union of more variants is written without their fields."""
MAX_VARIANTS = 100
"""At most this many variants of a union are read."""
_DEPTHS_AND_WIDTHS = ((3, 12), (2, 12), (2, 6), (1, 12), (1, 6), (1, 3), (0, 0))
"""Each pair is a depth and a width at which to write a type, from the fullest form to the shortest."""
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_CONSTRAINTS = ("default", "format", "pattern", "minimum", "maximum", "maxLength", "minItems", "maxItems")


def signature(function: Function) -> str:
    """Return a function's signature and the start of its description, in about 1,200 characters at most."""
    types, node = _result_schema(function)
    returned = types.fitting(node, MAX_RETURN_TYPE)
    header = f"async def {function.name}({_parameters(function)}) -> {returned}"
    summary = _shortened(function.tool.description, MAX_SUMMARY)
    return f'{header}:\n    """{summary}"""' if summary else f"{header}: ..."


def details(function: Function, steps: list[str], offset: int) -> str:
    """Return a page about a function, or about the parameter, result or field at a dotted path's `steps`."""
    lines = _field_lines(function, steps) if steps else _function_lines(function)
    text = "\n".join(lines)
    end = offset + PAGE_CHARACTERS
    if end >= len(text):
        return text[offset:] or f"There are only {len(text):,} characters."
    return f"{text[offset:end]}\n[{len(text) - end:,} more characters. Continue with offset={end}.]"


class _Types:
    """_Types writes the parts of one schema as Python types."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._parts_left = 0
        """Writing a type stops after this many more of its parts. `fitting` sets it."""

    def fitting(self, node: Any, room: int) -> str:
        """Return the fullest form of a type that fits in `room` characters."""
        for depth, width in _DEPTHS_AND_WIDTHS:
            self._parts_left = room  # A type with more parts cannot fit, and writing it could take long.
            text = self._text(node, depth, width)
            if len(text) <= room and self._parts_left >= 0:
                return text
        return "Any"

    def _text(self, node: Any, depth: int, width: int) -> str:
        """Return a type, down to `depth` levels and with at most `width` fields or choices at each."""
        self._parts_left -= 1
        if self._parts_left < 0:
            return "Any"
        variants = self.variants(node)
        if len(variants) > MAX_DETAILED_VARIANTS:
            depth = 0
        forms = dict.fromkeys(self._form(variant, depth, width) for variant in variants)
        if "Any" in forms:
            return "Any"
        return " | ".join(sorted(forms, key=lambda form: form == "None"))

    def variants(self, node: Any) -> list[Json]:
        """Return the variants of a schema, each with its references and `allOf` merged in."""
        variants = []
        pending = [self.merged(node)]
        for _ in range(MAX_VARIANTS):  # A union can contain itself.
            variant = pending.pop(0)
            branches = variant.pop("anyOf", None) or variant.pop("oneOf", None)
            if isinstance(branches, list) and all("const" in as_table(branch) for branch in branches):
                variants.append(variant | {"enum": [branch["const"] for branch in branches]})
            elif isinstance(branches, list):
                pending += [self.merged({"allOf": [variant, branch]}) for branch in branches[:MAX_VARIANTS]]
            elif isinstance(variant.get("type"), list) and "enum" not in variant:
                variants += [variant | {"type": kind} for kind in variant["type"]]
            else:
                variants.append(variant)
            if not pending:
                return variants or [_any_schema()]
        return [*variants, _any_schema()]

    def merged(self, node: Any) -> Json:
        """Return a schema with its references and `allOf` merged in. It has `properties` and `required`."""
        merged: Json = {}
        properties: Json = {}
        required: list[Any] = []
        seen = set()
        pending = [node]
        while pending:
            part = pending.pop(0)
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            merged = part | merged
            for name, field in as_table(part.get("properties")).items():
                properties.setdefault(name, field)
            required += as_sequence(part.get("required"))
            pending += as_sequence(part.get("allOf"))
            pending.append(target_of(part, self._root))
        merged.pop("$ref", None)
        merged.pop("allOf", None)
        properties = {str(name): field for name, field in properties.items()}
        return merged | {"properties": properties, "required": required}

    def contents(self, node: Any) -> list[Json]:
        """Return the variants of a schema, with the items of a list in place of the list."""
        found = []
        for variant in self.variants(node):
            if "items" in variant:
                found += self.variants(variant["items"])
            else:
                found.append(variant)
        return found

    def _form(self, schema: Json, depth: int, width: int) -> str:
        kind = schema.get("type")
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list) and choices and depth:
            return f"Literal[{_listing(map(repr, choices), width)}]"
        if kind == "array" or "items" in schema:
            items = self._text(schema.get("items"), depth - 1, width) if depth else "Any"
            if items == "dict" and depth == 1:  # A list of records is more useful with its fields.
                items = self._text(schema["items"], depth, width)
            return "list" if items == "Any" else f"list[{items}]"
        if kind == "object" or schema["properties"]:
            return self._object(schema, depth, width) if depth else "dict"
        return _SCALARS.get(str(kind), "Any")

    def _object(self, schema: Json, depth: int, width: int) -> str:
        if not schema["properties"]:
            values = self._text(schema.get("additionalProperties"), depth - 1, width)
            return "dict" if values == "Any" else f"dict[str, {values}]"
        return "{" + _listing(self._fields(schema, depth, width), width) + "}"

    def _fields(self, schema: Json, depth: int, width: int) -> Iterator[str]:
        for name, field in schema["properties"].items():
            suffix = "" if name in schema["required"] else "?"
            yield f"{name!r}{suffix}: {self._text(field, depth - 1, width)}"


def _any_schema() -> Json:
    return {"properties": {}, "required": []}


def _parameters(function: Function) -> str:
    """Write the parameters, the required ones first. The types are shortened before any is left out."""
    schema = function.tool.schema
    types = _Types(schema)
    required = as_sequence(schema.get("required"))
    keywords = sorted(function.parameters, key=lambda keyword: function.parameters[keyword] not in required)
    parameters: list[str] = []
    for room in (MAX_FIELD_TYPE, 80, 30):
        parameters = []
        for keyword in keywords:
            name = function.parameters[keyword]
            default = "" if name in required else f" = {_default(function.tool.defaults, name)}"
            parameter = f"{keyword}: {types.fitting(schema['properties'][name], room)}{default}"
            if len(", ".join([*parameters, parameter])) > MAX_PARAMETERS:
                break
            parameters.append(parameter)
        if len(parameters) == len(keywords):
            return ", ".join(["*", *parameters]) if parameters else ""
    return ", ".join(["*", *parameters, f"**{len(keywords) - len(parameters)}_more"])


def _default(defaults: Json, name: str) -> str:
    if name in defaults and len(repr(defaults[name])) <= 30:
        return repr(defaults[name])
    return "..."


def _result_schema(function: Function) -> tuple[_Types, Any]:
    tool = function.tool
    schema = tool.output_schema or tool.value_schema or {}
    if tool.output_schema and tool.wraps_output:
        return _Types(schema), schema["properties"]["result"]
    return _Types(schema), schema


def _function_lines(function: Function) -> list[str]:
    schema = function.tool.schema
    types = _Types(schema)
    lines = [function.name, function.tool.description[:MAX_DESCRIPTION].strip(), ""]
    for keyword, name in function.parameters.items():
        is_required = name in as_sequence(schema.get("required"))
        lines.append(_field_line(types, keyword, schema["properties"][name], is_required))
    types, node = _result_schema(function)
    return [*lines, _field_line(types, "return", node, is_required=True)]


def _field_lines(function: Function, steps: list[str]) -> list[str]:
    if steps[0] == "return":
        types, node = _result_schema(function)
        path = steps[1:]
    else:
        types, node = _Types(function.tool.schema), function.tool.schema
        path = [function.parameters.get(steps[0], steps[0]), *steps[1:]]
    while path:
        fields = {name: field for part in types.contents(node) for name, field in part["properties"].items()}
        step = ".".join(path)  # A name can have a dot in it.
        if step not in fields:
            step = path[0]
        if step not in fields:
            raise NotFound(f"{function.name} has no {step[:100]!r} there.{suggest(step, fields)}")
        node = fields[step]
        path = path[step.count(".") + 1 :]
    description = str(types.merged(node).get("description", ""))
    lines = [f"{steps[-1]}: {types.fitting(node, MAX_FIELD_TYPE)}", description]
    for part in types.contents(node):
        if "enum" in part:
            lines.append(f"One of {part['enum']!r}")
        for name, field in part["properties"].items():
            lines.append(_field_line(types, name, field, name in part["required"]))
    return list(dict.fromkeys(filter(None, lines)))


def _field_line(types: _Types, name: str, node: Any, is_required: bool) -> str:
    schema = types.merged(node)
    notes = [_shortened(str(schema.get("description", "")), MAX_FIELD_DESCRIPTION)]
    notes += [f"{key}={_shortened(repr(schema[key]), 80)}" for key in _CONSTRAINTS if key in schema]
    suffix = "" if is_required else "?"
    line = f"{name}{suffix}: {types.fitting(node, MAX_FIELD_TYPE)}"
    comment = " ".join(filter(None, notes))
    return f"{line}  # {comment}" if comment else line


def _listing(items: Iterable[str], width: int) -> str:
    shown = list(islice(items, width + 1))
    if len(shown) > width:
        shown[-1] = "..."
    return ", ".join(shown)


def _shortened(text: str, room: int) -> str:
    text = " ".join(text[: 4 * room].split())
    return text if len(text) <= room else f"{text[:room]}…"
