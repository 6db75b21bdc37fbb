"""This module converts the schemas of any OpenAPI version to JSON Schema 2020-12, fixing common mistakes."""

import math
import re
from typing import Any

from ferrule.core.data import Json, as_table, to_data, to_text
from ferrule.core.schema.patterns import compiles
from ferrule.core.schema.refs import definition_name, reference_of, reference_to
from ferrule.sources.openapi.spec import Spec, as_list
from ferrule.sources.openapi.subtypes import Subtypes, property_name

MAX_SUBTYPES = 100
UNIONS = ("oneOf", "anyOf")
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"file": "string", "int": "integer", "long": "integer", "float": "number", "bool": "boolean"}
_TEXT_KEYWORDS = ("description", "format", "contentEncoding", "contentMediaType")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SUBSCHEMA_KEYWORDS = (
    "items",
    "additionalProperties",
    "propertyNames",
    "contains",
    "not",
    "if",
    "then",
    "else",
)
_NUMBERS = {*_COUNTS, *_BOUNDS}
_CUMULATIVE = {*UNIONS, *_NUMBERS, "pattern", "enum", "not", "items"}
"""If two parts of an `allOf` have one of these keywords, both apply."""
_BESIDE_REF = ("$ref", "description", "default", "nullable", "x-nullable")


class Schemas:
    """Schemas converts each definition of one OpenAPI file once, however many tools use it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._subtypes = Subtypes(spec)
        self._names: dict[int, str] = {}
        """The name of each definition, keyed by the id of its unconverted schema."""
        self._targets: dict[str, Any] = {}
        """The unconverted schema of each definition."""
        self._extensions: dict[str, Json] = {}
        """The `allOf` nodes that became definitions, keyed by their JSON text."""
        self._converted: dict[str, tuple[Json, set[str]]] = {}
        """The converted schema of each definition, and the names of the definitions that it uses."""

    def standalone(self, raw: Json) -> Json:
        """Return a converted schema with only the definitions that it uses."""
        pending: set[str] = set()
        schema = self._convert(raw, pending)
        definitions = {}
        while pending:
            name = pending.pop()
            if name not in self._converted:
                uses: set[str] = set()
                definition = self._convert(self.with_subtypes(self._targets[name]), uses)
                self._converted[name] = definition, uses
            definitions[name], uses = self._converted[name]
            pending.update(used for used in uses if used not in definitions)
        if definitions:
            schema["$defs"] = dict(sorted(definitions.items()))
        return schema

    def merged(self, raw: Any) -> Json:
        """Return an unconverted schema with its `$ref` and `allOf` parts merged into it."""
        parts: dict[int, Json] = {}
        self._collect_parts(raw, parts, set())
        if len(parts) == 1:
            return {key: value for key, value in parts.popitem()[1].items() if key not in ("$ref", "allOf")}
        whole: Json = {}
        for part in parts.values():
            for key, value in part.items():
                # A parent's union of its children adds no constraint to one of those children.
                if key in ("$ref", "allOf") or (key in UNIONS and self._refers_to_any(value, parts)):
                    continue
                if key == "properties":
                    whole[key] = _merged_properties(whole.get(key, {}), as_table(value))
                elif key == "required":
                    whole[key] = whole.get(key, []) + as_list(value)
                elif key in _CUMULATIVE and whole.get(key, value) != value and not isinstance(value, bool):
                    whole.setdefault("allOf", []).append({key: value})
                else:
                    whole[key] = value
        return whole

    def with_subtypes(self, raw: Any) -> Json:
        """Return `merged`, with the fields of any subtypes as optional ones that say when they apply."""
        schema = self.merged(raw)
        if "discriminator" not in schema or schema.keys() & set(UNIONS):
            return schema
        subtypes = self._subtypes.of(raw, schema["discriminator"])
        if len(subtypes) > MAX_SUBTYPES:  # The root of a whole API's types would fill the model's context.
            return schema | {"additionalProperties": True}
        selector = property_name(schema["discriminator"])
        inherited = as_table(schema.get("properties"))
        variants: dict[str, list[Any]] = {}
        tags_by_field: dict[str, list[str]] = {}
        for subtype in subtypes:
            subtype_schema = self.merged(subtype.schema)
            required = required_names(subtype_schema)
            for name, field in as_table(subtype_schema.get("properties")).items():
                if name in inherited or name == selector or self.is_read_only(field):
                    continue
                if field not in variants.setdefault(name, []):
                    variants[name].append(field)
                suffix = " (required)" if name in required else ""
                tags_by_field.setdefault(name, []).extend(tag + suffix for tag in subtype.tags)
        properties = dict(inherited)
        for name, fields in variants.items():
            field = {"anyOf": fields} if len(fields) > 1 else as_table(fields[0])
            note = f"Only where {selector} is {', '.join(tags_by_field[name])}."
            properties[name] = _with_note(field, note)
            if field.get("required") is True:
                del properties[name]["required"]
        tags = [tag for subtype in subtypes for tag in subtype.tags]
        if tags:
            field = as_table(inherited.get(selector, {"type": "string"}))
            properties[selector] = _with_note(field, f"Selects a subtype: {', '.join(tags)}.")
        return schema | {"properties": properties}

    def _collect_parts(self, raw: Any, parts: dict[int, Json], seen: set[int]) -> None:
        """Add a schema to `parts`, after all that it includes through `$ref` and `allOf`."""
        if not isinstance(raw, dict) or id(raw) in seen:
            return
        seen.add(id(raw))
        node = self._effective_keywords(raw)
        if (reference := reference_of(node)) is not None:
            self._collect_parts(self.spec.target(reference), parts, seen)
        for part in as_list(node.get("allOf")):
            self._collect_parts(part, parts, seen)
        parts[id(raw)] = node

    def _refers_to_any(self, branches: Any, parts: dict[int, Json]) -> bool:
        references = filter(None, map(reference_of, as_list(branches)))
        return any(id(self.spec.target(reference)) in parts for reference in references)

    def _effective_keywords(self, raw: Json) -> Json:
        """Return the keywords that apply. Before OpenAPI 3.1, constraints beside a `$ref` are ignored."""
        if "$ref" in raw and self.spec.version < "3.1":
            return {key: raw[key] for key in _BESIDE_REF if key in raw}
        return raw

    def is_read_only(self, raw: Any) -> bool:
        node = self.spec.follow(raw)
        parts = as_list(node.get("allOf"))
        if len(parts) == 1:  # OpenAPI 3.0 annotates a `$ref` this way.
            node = self.spec.follow(parts[0]) | node
        return node.get("readOnly") is True

    def _convert(self, raw: Any, uses: set[str]) -> Json:
        """Return a schema as JSON Schema 2020-12, and add the definitions that it refers to to `uses`."""
        if not isinstance(raw, dict):
            return {"not": {}} if raw is False else {}
        node = self._effective_keywords(raw)
        if "allOf" in node and self._extends_closed_part(node):
            # The node becomes a definition, which is merged. Its text is the key, as merging copies nodes.
            node = self._extensions.setdefault(to_text(node), node)
            return {"$ref": self._define(node, "merged", uses)}
        schema = _plain_keywords(node)
        if (reference := reference_of(node)) is not None:
            schema["$ref"] = self._define(self.spec.target(reference), definition_name(reference), uses)
        self._add_subschemas(node, schema, uses)
        self._add_properties(node, schema, uses)
        if "allOf" in node:
            self._unrequire_read_only(node, schema)
        if "enum" in schema:
            _repair_enum(schema)
        if True in (node.get("nullable"), node.get("x-nullable")):
            return _or_null(schema)
        return schema

    def _add_subschemas(self, node: Json, schema: Json, uses: set[str]) -> None:
        for key in _SUBSCHEMA_KEYWORDS:
            if key not in node:
                continue
            child = node[key]
            if isinstance(child, dict):
                schema[key] = self._convert(child, uses)
            elif isinstance(child, bool):
                schema[key] = child
            elif key == "items" and child and isinstance(child, list):
                schema[key] = self._convert({"anyOf": child}, uses)
        for key in ("allOf", "prefixItems", *UNIONS):
            if node.get(key) in (None, []):
                continue
            children = [self._convert(child, uses) for child in as_list(node[key])]
            if key not in UNIONS:
                schema[key] = children
            elif "anyOf" in schema:
                schema.setdefault("allOf", []).append({"anyOf": children})
            else:
                # The branches of a real `oneOf` often overlap, and then it refuses every value.
                schema["anyOf"] = children
        for pattern, child in as_table(node.get("patternProperties")).items():
            if _is_pattern(pattern):
                schema.setdefault("patternProperties", {})[pattern] = self._convert(child, uses)

    def _add_properties(self, node: Json, schema: Json, uses: set[str]) -> None:
        required = dict.fromkeys(required_names(node))
        for name, child in as_table(node.get("properties")).items():
            if self.is_read_only(child):  # Only the server sends read-only properties.
                required.pop(name, None)
            else:
                schema.setdefault("properties", {})[str(name)] = self._convert(child, uses)
        if required:
            schema["required"] = list(required)

    def _unrequire_read_only(self, node: Json, schema: Json) -> None:
        """Stop requiring a property in one part of an `allOf` if another part declares it read-only."""
        parts = [part for part in (schema, *schema.get("allOf", ())) if "required" in part]
        if parts:
            properties = as_table(self.merged(node).get("properties"))
            for part in parts:
                names = part["required"]
                part["required"] = [name for name in names if not self.is_read_only(properties.get(name))]

    def _extends_closed_part(self, node: Json) -> bool:
        """Return whether a closed part of an `allOf` would refuse the properties of another part."""
        parts: dict[int, Json] = {}
        self._collect_parts(node, parts, set())
        closed = {key for key, part in parts.items() if part.get("additionalProperties") is False}
        with_properties = {key for key, part in parts.items() if "properties" in part}
        return any(with_properties - {key} for key in closed)

    def _define(self, target: Any, wanted_name: str, uses: set[str]) -> str:
        """Make a schema a definition with a unique name, add that to `uses`, and return a reference."""
        if id(target) not in self._names:
            stem = re.sub(r"[^\w.-]+", "_", wanted_name, flags=re.ASCII) or "schema"
            name = stem
            number = len(self._targets)
            while name in self._targets:
                name = f"{stem}_{number}"
                number += 1
            self._names[id(target)] = name
            self._targets[name] = target
        name = self._names[id(target)]
        uses.add(name)
        return reference_to(name)


def required_names(node: Json) -> list[str]:
    """Return the names of required properties. Many files put `required: true` on the property itself."""
    listed = [name for name in as_list(node.get("required")) if isinstance(name, str)]
    properties = as_table(node.get("properties")).items()
    return listed + [name for name, field in properties if as_table(field).get("required") is True]


def _with_note(schema: Json, note: str) -> Json:
    return schema | {"description": f"{schema.get('description') or ''} {note}".strip()}


def _merged_properties(inherited: Json, own: Json) -> Json:
    """Return the properties of two parts of an `allOf`. A property in both gets both constraints."""
    properties = inherited | own
    for name in inherited.keys() & own.keys():
        first, second = as_table(inherited[name]), as_table(own[name])
        if first != second:
            is_simple = not {"$ref", "properties"} & {*first, *second}
            properties[name] = first | second if is_simple else {"allOf": [first, second]}
    return properties


def _plain_keywords(node: Json) -> Json:
    """Return the keywords that hold no subschema and have usable values."""
    schema: Json = {}
    for key, value in node.items():
        if key in _NUMBERS or (key == "default" and node.get("type") in ("integer", "number")):
            value = _unquote_number(value)
        usable = _usable_value(key, value)
        if usable is not None or key == "const":
            schema[key] = usable
    # Before OpenAPI 3.1, `exclusiveMinimum` is a flag on `minimum`.
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def _usable_value(key: str, value: Any) -> Any:
    """Return a keyword's value in a form that JSON Schema accepts, or None if it has no such form."""
    if key == "type":
        return _json_types(value)
    if key in _TEXT_KEYWORDS and isinstance(value, str):
        return value.strip() or None
    if key in _NUMBERS and type(value) in (int, float) and abs(value) < math.inf:
        if key in _COUNTS:
            return int(value) if value >= 0 else None
        return value if key != "multipleOf" or value > 0 else None
    if key in ("const", "default") or (key == "enum" and isinstance(value, list) and value):
        return to_data(value)
    if key in ("uniqueItems", "deprecated") and value is True:
        return value
    if key == "pattern" and isinstance(value, str) and _is_pattern(value):
        return value
    return None


def _json_types(value: Any) -> Any:
    names = [_TYPES.get(to_text(name).lower()) for name in as_list(value)]
    if not names or None in names:
        return None
    return names[0] if len(names) == 1 else list(dict.fromkeys(names))


def _unquote_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?", value):
        return float(value) if "." in value else int(value)
    return value


def _is_pattern(pattern: str) -> bool:
    """Return whether a pattern is usable. One in another dialect, or between slashes, misleads the model."""
    return compiles(pattern) and not re.fullmatch(r"/\^.*|/.*\$/[a-z]*", pattern)


def _repair_enum(schema: Json) -> None:
    """Reconcile an `enum` with a type that contradicts it, since otherwise no value would be valid."""
    kind, options = schema.get("type"), schema["enum"]
    if kind == "string":
        schema["enum"] = [option if option is None else to_text(option) for option in options]
    elif kind == "array" and not any(isinstance(option, list) for option in options):
        schema["items"] = {"enum": schema.pop("enum")} | as_table(schema.get("items"))
    elif kind in ("integer", "number", "boolean") and all(isinstance(option, str) for option in options):
        del schema["type"]


def _or_null(schema: Json) -> Json:
    """Return a schema that also accepts null."""
    if schema.keys() & {"$ref", "allOf", "anyOf", "const"}:
        notes: Json = {key: schema.pop(key) for key in ("description", "default") if key in schema}
        return {"anyOf": [schema, {"type": "null"}], **notes}
    if "type" in schema and "null" not in as_list(schema["type"]):
        schema["type"] = [*as_list(schema["type"]), "null"]
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"].append(None)
    return schema
