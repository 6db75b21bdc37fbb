"""This module converts the schemas of any OpenAPI version to JSON Schema 2020-12, fixing common mistakes."""

import re
from typing import Any

from ferrule.core.data import Json, as_table, to_data, to_text
from ferrule.core.schema.patterns import compiles
from ferrule.core.schema.refs import definition_name, reference_to
from ferrule.sources.openapi.spec import Spec, listing
from ferrule.sources.openapi.subtypes import Subtypes, property_name

MAX_SUBTYPES = 100
UNIONS = ("oneOf", "anyOf")
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"file": "string", "int": "integer", "long": "integer", "float": "number", "bool": "boolean"}
_TEXTS = ("description", "format", "contentEncoding", "contentMediaType")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_CHILDREN = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_NUMBERS = {*_COUNTS, *_BOUNDS}
_CUMULATIVE = {*UNIONS, *_NUMBERS, "pattern", "enum", "not", "items"}
_BESIDE_REF = ("$ref", "description", "default", "nullable", "x-nullable")


class Schemas:
    """Schemas converts each definition of one OpenAPI file once, however many tools use it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._subtypes = Subtypes(spec)
        self._names: dict[int, str] = {}
        self._targets: dict[str, Any] = {}
        self._extensions: dict[str, Json] = {}
        self._converted: dict[str, tuple[Json, set[str]]] = {}

    def standalone(self, raw: Json) -> Json:
        """Return a converted schema with only the definitions that it uses."""
        pending: set[str] = set()
        schema, definitions = self._convert(raw, pending), {}
        while pending:
            name = pending.pop()
            if name not in self._converted:
                uses: set[str] = set()
                self._converted[name] = self._convert(self.with_subtypes(self._targets[name]), uses), uses
            definitions[name], uses = self._converted[name]
            pending.update(each for each in uses if each not in definitions)
        return schema | {"$defs": dict(sorted(definitions.items()))} if definitions else schema

    def merged(self, raw: Any) -> Json:
        """Return an unconverted schema with its `$ref` and `allOf` parts merged into it."""
        parts: dict[int, Json] = {}
        self._gather(raw, parts, set())
        if len(parts) == 1:
            return {key: value for key, value in parts.popitem()[1].items() if key not in ("$ref", "allOf")}
        whole: Json = {}
        for part in parts.values():
            for key, value in part.items():
                # A parent's union of its children adds no constraint to one of those children.
                if key in ("$ref", "allOf") or (key in UNIONS and self._lists_any(value, parts)):
                    continue
                if key == "properties":
                    whole[key] = _extended(whole.get(key, {}), as_table(value))
                elif key == "required":
                    whole[key] = whole.get(key, []) + listing(value)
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
        selector, inherited = property_name(schema["discriminator"]), as_table(schema.get("properties"))
        shapes: dict[str, list[Any]] = {}
        uses: dict[str, list[str]] = {}
        for subtype in subtypes:
            own = self.merged(subtype.schema)
            for name, field in as_table(own.get("properties")).items():
                if name in inherited or name == selector or self.is_read_only(field):
                    continue
                if field not in shapes.setdefault(name, []):
                    shapes[name].append(field)
                need = " (required)" if name in required_names(own) else ""
                uses.setdefault(name, []).extend(tag + need for tag in subtype.tags)
        properties = dict(inherited)
        for name, fields in shapes.items():
            field = {"anyOf": fields} if len(fields) > 1 else as_table(fields[0])
            properties[name] = _with_note(field, f"Only where {selector} is {', '.join(uses[name])}.")
            if field.get("required") is True:
                del properties[name]["required"]
        if tags := [tag for subtype in subtypes for tag in subtype.tags]:
            field = as_table(inherited.get(selector, {"type": "string"}))
            properties[selector] = _with_note(field, f"Selects a subtype: {', '.join(tags)}.")
        return schema | {"properties": properties}

    def _gather(self, raw: Any, parts: dict[int, Json], seen: set[int]) -> None:
        if not isinstance(raw, dict) or id(raw) in seen:
            return
        seen.add(id(raw))
        node = self._in_force(raw)
        if isinstance(node.get("$ref"), str):
            self._gather(self.spec.target(node["$ref"]), parts, seen)
        for each in listing(node.get("allOf")):
            self._gather(each, parts, seen)
        parts[id(raw)] = node

    def _lists_any(self, branches: Any, parts: dict[int, Json]) -> bool:
        refs = (as_table(each).get("$ref") for each in listing(branches))
        return any(id(self.spec.target(ref)) in parts for ref in refs if isinstance(ref, str))

    def _in_force(self, raw: Json) -> Json:
        """Return the keywords that apply. Before OpenAPI 3.1, constraints beside a `$ref` are ignored."""
        if "$ref" in raw and self.spec.version < "3.1":
            return {key: raw[key] for key in _BESIDE_REF if key in raw}
        return raw

    def is_read_only(self, raw: Any) -> bool:
        node = self.spec.follow(raw)
        if len(parts := listing(node.get("allOf"))) == 1:  # OpenAPI 3.0 annotates a `$ref` this way.
            node = self.spec.follow(parts[0]) | node
        return node.get("readOnly") is True

    def _convert(self, raw: Any, uses: set[str]) -> Json:
        if not isinstance(raw, dict):
            return {"not": {}} if raw is False else {}
        node = self._in_force(raw)
        if "allOf" in node and self._extends_closed_part(node):
            # The node becomes a definition, which is merged. Its text is the key, as merging copies nodes.
            node = self._extensions.setdefault(to_text(node), node)
            uses.add(name := self._name(node, "merged"))
            return {"$ref": reference_to(name)}
        schema = _plain_keywords(node)
        if isinstance(ref := node.get("$ref"), str):
            uses.add(name := self._name(self.spec.target(ref), definition_name(ref)))
            schema["$ref"] = reference_to(name)
        for key in _CHILDREN:
            if isinstance(child := node.get(key), dict):
                schema[key] = self._convert(child, uses)
            elif isinstance(child, bool):
                schema[key] = child
            elif key == "items" and child and isinstance(child, list):
                schema[key] = self._convert({"anyOf": child}, uses)
        for key in ("allOf", "prefixItems", *UNIONS):
            if children := [self._convert(each, uses) for each in listing(node.get(key))]:
                # The branches of a real `oneOf` often overlap, and then it refuses every value.
                if key in UNIONS and "anyOf" in schema:
                    schema.setdefault("allOf", []).append({"anyOf": children})
                else:
                    schema["anyOf" if key in UNIONS else key] = children
        for pattern, child in as_table(node.get("patternProperties")).items():
            if _is_pattern(pattern):
                schema.setdefault("patternProperties", {})[pattern] = self._convert(child, uses)
        self._add_properties(node, schema, uses)
        if "allOf" in node:
            self._unrequire_read_only(node, schema)
        if "enum" in schema:
            _mend_enum(schema)
        return _or_null(schema) if True in (node.get("nullable"), node.get("x-nullable")) else schema

    def _add_properties(self, node: Json, schema: Json, uses: set[str]) -> None:
        required = dict.fromkeys(required_names(node))
        for name, child in as_table(node.get("properties")).items():
            if self.is_read_only(child):  # Only the server sends read-only properties.
                required.pop(name, None)
            else:
                schema.setdefault("properties", {})[str(name)] = self._convert(child, uses)
        if required:
            schema["required"] = [*required]

    def _unrequire_read_only(self, node: Json, schema: Json) -> None:
        """Stop requiring a property in one part of an `allOf` if another part declares it read-only."""
        if parts := [each for each in (schema, *schema.get("allOf", ())) if "required" in each]:
            properties = as_table(self.merged(node).get("properties"))
            for part in parts:
                names = part["required"]
                part["required"] = [name for name in names if not self.is_read_only(properties.get(name))]

    def _extends_closed_part(self, node: Json) -> bool:
        """Return whether a closed part of an `allOf` would refuse the properties of another part."""
        parts: dict[int, Json] = {}
        self._gather(node, parts, set())
        closed = {key for key, part in parts.items() if part.get("additionalProperties") is False}
        return bool(closed) and any("properties" in part and closed - {key} for key, part in parts.items())

    def _name(self, target: Any, wanted: str) -> str:
        if id(target) not in self._names:
            name = stem = re.sub(r"[^\w.-]+", "_", wanted, flags=re.ASCII) or "schema"
            number = len(self._targets)
            while name in self._targets:
                name, number = f"{stem}_{number}", number + 1
            self._names[id(target)], self._targets[name] = name, target
        return self._names[id(target)]


def required_names(node: Json) -> list[str]:
    """Return the names of required properties. Many files put `required: true` on the property itself."""
    listed = [name for name in listing(node.get("required")) if isinstance(name, str)]
    properties = as_table(node.get("properties")).items()
    return listed + [name for name, each in properties if as_table(each).get("required") is True]


def _with_note(schema: Json, note: str) -> Json:
    return schema | {"description": f"{schema.get('description') or ''} {note}".strip()}


def _extended(inherited: Json, own: Json) -> Json:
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
        wants_number = key in _NUMBERS or (key == "default" and node.get("type") in ("integer", "number"))
        if wants_number and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?", value):
            value = float(value) if "." in value else int(value)
        is_number = type(value) in (int, float) and abs(value) < float("inf")
        if key == "type":
            names = [_TYPES.get(to_text(each).lower()) for each in listing(value)]
            if names and all(names):
                schema[key] = [*dict.fromkeys(names)] if names[1:] else names[0]
        elif key in _TEXTS and isinstance(value, str) and value.strip():
            schema[key] = value.strip()
        elif key in _COUNTS and is_number and value >= 0:
            schema[key] = int(value)
        elif key in _BOUNDS and is_number and (value > 0 or key != "multipleOf"):
            schema[key] = value
        elif (
            key == "const"
            or (key == "default" and value is not None)
            or (key == "enum" and isinstance(value, list) and value)
        ):
            schema[key] = to_data(value)
        elif (key in ("uniqueItems", "deprecated") and value is True) or (
            key == "pattern" and isinstance(value, str) and _is_pattern(value)
        ):
            schema[key] = value
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def _is_pattern(pattern: str) -> bool:
    """Return whether a pattern is usable. One in another dialect, or between slashes, misleads the model."""
    return compiles(pattern) and not re.fullmatch(r"/\^.*|/.*\$/[a-z]*", pattern)


def _mend_enum(schema: Json) -> None:
    """Reconcile an `enum` with a type that contradicts it, since otherwise no value would be valid."""
    kind, options = schema.get("type"), schema["enum"]
    if kind == "string":
        schema["enum"] = [each if each is None else to_text(each) for each in options]
    elif kind == "array" and not any(isinstance(each, list) for each in options):
        schema["items"] = {"enum": schema.pop("enum")} | as_table(schema.get("items"))
    elif kind in ("integer", "number", "boolean") and all(isinstance(each, str) for each in options):
        del schema["type"]


def _or_null(schema: Json) -> Json:
    if schema.keys() & {"$ref", "allOf", "anyOf", "const"}:
        notes: Json = {key: schema.pop(key) for key in ("description", "default") if key in schema}
        return {"anyOf": [schema, {"type": "null"}], **notes}
    if "type" in schema and "null" not in listing(schema["type"]):
        schema["type"] = [*listing(schema["type"]), "null"]
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"].append(None)
    return schema
