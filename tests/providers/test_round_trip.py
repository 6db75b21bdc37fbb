"""Arguments that are valid under an exported schema map back to the original's shape."""

from random import Random

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from providers.vendors import ANTHROPIC, CHAT, GEMINI
from support import data

import ferrule
from ferrule import Tool
from ferrule.cli.export import FORMATS
from ferrule.providers import openai
from ferrule.providers.arguments import restore

each_vendor = pytest.mark.parametrize("vendor", [CHAT, ANTHROPIC, GEMINI], ids=repr)
KEYS = ["a", "b", "$top", "top", "page[size]", "page_size", "x-y", "x.y", "1st", "type", "é"]
SCALARS = {
    "string": ["", "a", "7", "null", "{}", "[1]", "{", "é\0\n"],
    "integer": [0, 1, -7, 2**70],
    "boolean": [False, True],
    "null": [None],
    "number": [0.0, 2.0, -8.5, 1e-300],
}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "pattern"}
BOUNDS |= {"minItems", "maxItems", "uniqueItems", "multipleOf", "not"}


@st.composite
def records(draw, inner):
    properties = draw(st.dictionaries(st.sampled_from(KEYS), inner, min_size=1, max_size=4))
    required = [key for key in properties if draw(st.booleans())]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def compounds(inner):
    return st.one_of(
        records(inner),
        st.builds(lambda items: {"type": "array", "items": items}, inner),
        st.builds(lambda values: {"type": "object", "additionalProperties": values}, inner),
        st.builds(lambda *branches: {"anyOf": list(branches)}, records(inner), records(inner) | inner),
        st.builds(lambda only: {"allOf": [only], "description": "Wrapped."}, inner),
        st.builds(lambda only: {"anyOf": [only, {"type": "null"}], "default": None}, inner),
    )


LEAVES = [{"type": kind} for kind in SCALARS] + [{"enum": ["on", 2]}, {"type": ["string", "null"]}]
PLAIN = st.recursive(st.sampled_from(LEAVES), compounds, max_leaves=4)
REFERRING = st.recursive(st.sampled_from([*LEAVES, *[{"$ref": "#/$defs/S"}] * 3]), compounds, max_leaves=8)
SCHEMAS = st.builds(lambda root, shared: root | {"$defs": {"S": shared}}, records(REFERRING), records(PLAIN))


def written_by_a_model(random, schema, node, depth=0):
    """A value that has the types and keys of an exported schema, and only the keys that it lists."""
    if "$ref" in node:
        return written_by_a_model(random, schema, schema["$defs"][node["$ref"].rpartition("/")[2]], depth)
    if "anyOf" in node:
        branch = node["anyOf"][-1] if depth > 6 else random.choice(node["anyOf"])
        return written_by_a_model(random, schema, branch, depth)
    if "enum" in node:
        return random.choice(node["enum"])
    kind = node.get("type", "string")
    kind = random.choice(kind) if isinstance(kind, list) else kind
    if kind == "array":
        count = random.randint(0, 2 * (depth < 5))
        return [written_by_a_model(random, schema, node["items"], depth + 1) for _ in range(count)]
    if kind != "object":
        return random.choice(SCALARS[kind])
    chosen = {
        key: child
        for key, child in node["properties"].items()
        if key in node.get("required", ()) or random.choice([False, True])
    }
    if isinstance(node.get("additionalProperties"), dict):
        chosen |= dict.fromkeys(random.sample(KEYS, random.randint(0, 2)), node["additionalProperties"])
    return {key: written_by_a_model(random, schema, child, depth + 1) for key, child in chosen.items()}


def leaves(value):
    if isinstance(value, dict | list):
        return [
            leaf for child in (value.values() if isinstance(value, dict) else value) for leaf in leaves(child)
        ]
    return [] if value is None else [value]


def round_trips(vendor, tool, random):
    """The exported schema, and five pairs of what a model wrote for it and what that maps back to."""
    format = FORMATS[vendor.name]
    tools = format.export([tool])
    vendor.check(tools)
    schema = vendor.schemas(tools)[tool.name]
    pairs = []
    for _ in range(5):
        written = written_by_a_model(random, schema, schema)
        restored = restore(tool.schema, format.strict or format.non_strict, written)
        assert leaves(restored) == leaves(written)
        pairs.append((written, restored))
    return schema, pairs


@each_vendor
@settings(max_examples=150)
@given(original=SCHEMAS, seed=st.integers())
def test_on_generated_schemas(vendor, original, seed):
    schema, pairs = round_trips(vendor, Tool("tool", "", print, original), Random(seed))
    exported, source = map(jsonschema_rs.validator_for, (schema, original))
    for written, restored in pairs:
        exported.validate(written)
        source.validate(restored)


def without_bounds(node, is_keys=False):
    """A schema's shape alone. The values that the test draws take no notice of bounds."""
    if isinstance(node, list):
        return [without_bounds(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        "anyOf" if key == "oneOf" else key: without_bounds(child, key == "properties" and not is_keys)
        for key, child in node.items()
        if is_keys or key not in BOUNDS
    }


@pytest.fixture(scope="module")
def real_tools():
    skills = ferrule.load(*sorted(data("mcp-tools").glob("*.json")))
    return [tool for skill in skills for tool in skill.tools.values()]


@each_vendor
def test_on_real_servers_tools(vendor, real_tools):
    for tool in real_tools:
        shape = jsonschema_rs.validator_for(without_bounds(tool.schema), validate_formats=False)
        for _, restored in round_trips(vendor, tool, Random(tool.name))[1]:
            shape.validate(restored)


def test_a_null_is_kept_where_the_model_was_free_to_leave_it_out():
    optional = {"type": ["string", "null"], "default": None}
    schema = {"type": "object", "properties": {"title": optional, "note": optional}}
    assert restore(schema, openai.CHAT.strict, {"title": None}) == {"title": None}
    assert restore(schema, openai.CHAT.strict, {"title": None, "note": "a"}) == {"note": "a"}
