"""What each vendor's API refuses in a list of tools. It shares no code with the exporter that it judges."""

import re
from collections import Counter

import jsonschema_rs

FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
COMMON = {"type", "title", "description", "enum", "properties", "required", "additionalProperties", "items"}
COMMON |= {"anyOf", "$ref", "$defs", "format", "minItems"}
OPENAI_STRICT = COMMON | {"maxItems", "pattern", "multipleOf", "minimum", "maximum"}
OPENAI_STRICT |= {"exclusiveMinimum", "exclusiveMaximum"}
ANTHROPIC_STRICT = COMMON | {"default"}
GEMINI = COMMON | {"maxItems", "minimum", "maximum"}


def children(node):
    inner = [*node.get("properties", {}).values(), *node.get("anyOf", ()), *node.get("$defs", {}).values()]
    inner += [node.get("items"), node.get("additionalProperties")]
    return [child for child in inner if isinstance(child, dict)]


def nodes(schema):
    found = [schema]
    for node in found:
        found += children(node)
    return found


def target(schema, node):
    return schema["$defs"][node["$ref"].removeprefix("#/$defs/")]


def expanded(schema, node, inside=(), level=0):
    """Each node with its level, following references. Where one loops, the node is None."""
    if "$ref" in node:
        if node["$ref"] in inside:
            yield None, level
        else:
            yield from expanded(schema, target(schema, node), (*inside, node["$ref"]), level)
        return
    level += node.get("type") in ("object", "array")
    yield node, level
    for child in children({**node, "$defs": {}}):
        yield from expanded(schema, child, inside, level)


def check_schema(schema, keys=".*", keywords=None):
    jsonschema_rs.meta.validate(schema)
    assert schema["type"] == "object" and isinstance(schema["properties"], dict)
    assert not {"anyOf", "oneOf", "allOf", "not", "if", "enum", "$ref"} & schema.keys()
    for node in nodes(schema):
        assert keywords is None or node.keys() <= keywords, node
        assert all(re.fullmatch(keys, key, re.DOTALL) for key in node.get("properties", ())), node
        assert set(node.get("required", ())) <= set(node.get("properties", ())), node
        assert node.get("type") != "array" or isinstance(node.get("items"), dict), node
        assert "$ref" not in node or (len(node) == 1 and target(schema, node)), node
        assert node.get("anyOf") != [] and node.get("enum") != [], node


def check_closed(schema, formats):
    for node in nodes(schema):
        assert len({"type", "anyOf", "$ref"} & node.keys()) == 1, node
        assert node.get("type") != "object" or node["additionalProperties"] is False, node
        assert node.get("format", "date") in formats, node


def check_names(functions, limit=None):
    names = [function["name"] for function in functions]
    assert len(set(names)) == len(names) <= (limit or len(names))
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names), names


def check_responses(tools):
    check_names(tools, 128)
    for tool in tools:
        assert tool.keys() == {"type", "name", "description", "parameters", "strict"}
        schema = tool["parameters"]
        check_schema(schema, keywords=OPENAI_STRICT if tool["strict"] else None)
        assert not any(re.search(r"\(\?<?[=!]", node.get("pattern", "")) for node in nodes(schema))
        if tool["strict"]:
            check_closed(schema, FORMATS)
            objects = [node for node in nodes(schema) if node.get("type") == "object"]
            assert all(node["required"] == list(node["properties"]) for node in objects)
            assert sum(len(node["properties"]) for node in objects) <= 5000
            values = [value for node in nodes(schema) for value in node.get("enum", ())]
            assert len(values) <= 1000 and not any(re.search('["\n]', str(value)) for value in values)
            assert all(level <= 10 for _, level in expanded(schema, schema))


def check_chat(tools):
    assert all(tool.keys() == {"type", "function"} for tool in tools)
    check_responses([{"type": tool["type"], **tool["function"]} for tool in tools])


def check_anthropic(tools):
    check_names(tools)
    used = Counter()
    for tool in tools:
        assert tool.keys() - {"strict"} == {"name", "description", "input_schema"}
        schema = tool["input_schema"]
        check_schema(schema, "[a-zA-Z0-9_.-]{1,64}", ANTHROPIC_STRICT if tool.get("strict") else None)
        if tool.get("strict"):
            check_closed(schema, FORMATS | {"uri"})
            used["tools"] += 1
            for node, _ in expanded(schema, schema):
                assert node is not None, "a strict schema is recursive"
                assert node.get("minItems", 0) <= 1
                used["optional"] += len(node.get("properties", {}).keys() - set(node.get("required", ())))
                used["unions"] += "anyOf" in node or isinstance(node.get("type"), list)
    assert used <= Counter(tools=20, optional=24, unions=16), used


def check_gemini(tools):
    (functions,) = [tool["functionDeclarations"] for tool in tools]
    check_names(functions, 512)
    for function in functions:
        assert function.keys() == {"name", "description", "parametersJsonSchema"}
        schema = function["parametersJsonSchema"]
        check_schema(schema, "[A-Za-z_][A-Za-z0-9_]{0,63}", GEMINI)
        for name, definition in schema.get("$defs", {}).items():
            assert f"#/$defs/{name}" not in required_references(schema, definition), "a required loop"


def required_references(schema, start):
    found, pending = set(), [start]
    for node in pending:
        if "$ref" in node and node["$ref"] not in found:
            found.add(node["$ref"])
            pending.append(target(schema, node))
        pending += [node["properties"][key] for key in node.get("required", ())] + node.get("anyOf", [])
        pending += [node["items"]] if node.get("minItems") else []
    return found
