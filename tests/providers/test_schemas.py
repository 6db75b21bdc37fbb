"""Awkward schemas: exported legally, mapped back, and checked against the original."""

import json

import jsonschema_rs
import pytest
from providers.vendors import ANTHROPIC, CHAT, GEMINI, VENDORS

from ferrule import Runtime, Skill, Tool
from ferrule.cli.export import FORMATS

each_vendor = pytest.mark.parametrize("vendor", VENDORS, ids=repr)
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def record(*required, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def echo(schema, name="echo"):
    return Tool(name, "Echo.", lambda arguments, ctx: arguments, schema)


def exported(vendor, schema):
    """The exported schema and what it lost, once it has been found legal."""
    tools = FORMATS[vendor.name].export([echo(schema)])
    vendor.check(tools)
    return vendor.schemas(tools)["echo"], "; ".join(
        FORMATS[vendor.name].losses([echo(schema)]).get("echo", ())
    )


async def received(vendor, schema, arguments):
    """What the tool gets, or the error, for arguments that fit the exported schema."""
    jsonschema_rs.validate(exported(vendor, schema)[0], arguments)
    async with Runtime(Skill("test", items=[echo(schema)])) as runtime:
        (seen,) = await vendor.turn(runtime.session(), ("echo", arguments))
    return seen.text if seen.is_error else json.loads(seen.text)


@each_vendor
async def test_a_union_at_the_root(vendor):
    schema = {"anyOf": [record("id", id=INTEGER), record("email", email=TEXT)]}
    written, lost = exported(vendor, schema)
    assert "merged" in lost and '{"required":["email"]}' in written["description"]
    unsaid = {"email": None} if vendor.name.startswith("openai") else {}
    assert await received(vendor, schema, {"id": 7, **unsaid}) == {"id": 7}
    assert "Invalid arguments" in await received(vendor, schema, {"id": 7, "email": "a@example.com"})


@each_vendor
async def test_a_bare_array_takes_any_items(vendor):
    arguments = {"rows": [1, "two", {"three": None}]}
    assert await received(vendor, record("rows", rows={"type": "array"}), arguments) == arguments


async def test_nulls_are_dropped_behind_definitions():
    place = record("city", city=TEXT, floor=INTEGER)
    schema = record("home", home=ref("Place") | {"description": "Home."}, past={"items": ref("Place")})
    schema["$defs"] = {"Place": place}
    written, lost = exported(CHAT, schema)
    assert not lost and written["properties"]["home"]["description"] == "Home."
    somewhere = {"city": "Oslo", "floor": None}
    arguments = await received(CHAT, schema, {"home": somewhere, "past": [somewhere]})
    assert arguments == {"home": {"city": "Oslo"}, "past": [{"city": "Oslo"}]}


async def test_a_null_that_means_something_is_neither_forced_nor_dropped():
    schema = record(due={"type": ["string", "null"]}, title=TEXT)
    assert "not strict: 'due' can be null or left out" in exported(CHAT, schema)[1]
    assert await received(CHAT, schema, {"due": None}) == {"due": None}
    assert await received(CHAT, schema, {"title": "New"}) == {"title": "New"}


async def test_a_null_belongs_to_the_branch_that_it_is_in():
    clear = record("kind", "value", kind={"const": "clear"}, value={"type": "null"})
    keep = record("kind", kind={"const": "keep"}, value=TEXT)
    schema = record("edits", edits={"type": "array", "items": {"oneOf": [clear, keep]}})
    edits = [{"kind": "keep", "value": None}, {"kind": "clear", "value": None}]
    assert await received(CHAT, schema, {"edits": edits}) == {"edits": [{"kind": "keep"}, edits[1]]}


@pytest.mark.parametrize("vendor", [ANTHROPIC, GEMINI], ids=repr)
async def test_keys_are_renamed_without_clashes_and_only_where_declared(vendor):
    names = ["$top", "top", "@top", "page[size]", "名前", "", "x" * 70, "x" * 71]
    inner = record(*names, **dict.fromkeys(names, INTEGER))
    schema = record(query=inner, labels={"type": "object", "additionalProperties": TEXT})
    written, lost = exported(vendor, schema)
    keys = list(written["properties"]["query"]["properties"])
    assert keys[1] == "top" and "'page[size]' to page_size" in lost
    arguments = {"query": dict(zip(keys, range(8), strict=True)), "labels": {"page_size": "a"}}
    expected = {"query": dict(zip(names, range(8), strict=True)), "labels": {"page_size": "a"}}
    assert await received(vendor, schema, arguments) == expected


async def test_keys_are_mapped_back_inside_an_object_sent_as_text():
    schema = record(query={"properties": {"$top": INTEGER}}, note=TEXT)
    async with Runtime(Skill("test", items=[echo(schema)])) as runtime:
        (seen,) = await GEMINI.turn(
            runtime.session(), ("echo", dict.fromkeys(["query", "note"], '{"top": 1}'))
        )
    assert json.loads(seen.text) == {"query": {"$top": 1}, "note": '{"top": 1}'}


@each_vendor
async def test_a_recursive_schema(vendor):
    term = {"anyOf": [INTEGER, ref("Sum")]}
    schema = record("term", term=term) | {"$defs": {"Sum": record("left", "right", left=term, right=term)}}
    arguments = {"term": {"left": 1, "right": {"left": 2, "right": 3}}}
    assert await received(vendor, schema, arguments) == arguments
    assert "Invalid arguments" in await received(GEMINI, schema, {"term": {"left": 1}})
    assert "not strict: it is recursive" in exported(ANTHROPIC, schema)[1]


async def test_subtypes_that_name_their_base():
    pet = {"properties": {"name": TEXT}, "required": ["name"], "oneOf": [ref("Cat"), ref("Dog")]}
    kinds = {name: {"allOf": [ref("Pet"), {"properties": {name: INTEGER}}]} for name in ("Cat", "Dog")}
    written, _ = exported(GEMINI, record(pet=ref("Pet")) | {"$defs": {"Pet": pet, **kinds}})
    branches = written["properties"]["pet"]["anyOf"]
    assert [list(branch["properties"]) for branch in branches] == [["name", "Cat"], ["name", "Dog"]]


def test_a_bound_that_cannot_be_a_keyword_is_described():
    schema = record("count", count={"type": "integer", "description": "How many.", "minimum": 1})
    written, lost = exported(ANTHROPIC, schema)
    assert written["properties"]["count"] == {"type": "integer", "description": "How many. (minimum: 1)"}
    assert lost == "only described: minimum"
    assert exported(CHAT, schema) == (schema, "")


def test_properties_may_be_named_like_keywords():
    schema = record("$ref", "type", **{"$ref": TEXT, "type": TEXT}, properties=TEXT, anyOf=TEXT, default=TEXT)
    assert list(exported(CHAT, schema)[0]["properties"]) == list(schema["properties"])


def nested(levels):
    return record("inner", inner=nested(levels - 1)) if levels else TEXT


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (nested(11), "more than 10 levels"),
        (record(code={"enum": [*range(1001)]}), "1,000 enum values"),
        (record(**{f"p{n}": TEXT for n in range(5001)}), "5,000 properties"),
        (record(font={"enum": ['"Times"']}), "quotes"),
        (record(labels={"type": "object"}), "'labels' takes any keys"),
        (record(rows={"items": {}}), "'rows[]' takes any value"),
    ],
)
def test_what_cannot_be_strict_goes_out_loose(schema, reason):
    assert reason in exported(CHAT, schema)[1]
    assert not FORMATS["openai"].export([echo(schema)])[0]["function"]["strict"]


def test_what_is_at_the_limit_is_strict():
    for schema in (nested(10), record(), record(code={"enum": [*range(1000)]})):
        assert FORMATS["openai"].export([echo(schema)])[0]["function"]["strict"]


@pytest.mark.parametrize(
    ("schema", "strict", "limit"),
    [
        (record("a", a=TEXT), 20, "20 tools"),
        (record(a=TEXT, b=TEXT), 12, "24 optional"),
        (record("a", a={"type": ["string", "integer"]}), 16, "16 union"),
    ],
)
def test_anthropic_gets_as_many_strict_tools_as_it_takes(schema, strict, limit):
    tools = [echo(schema, f"tool_{n}") for n in range(21)]
    written, losses = FORMATS["anthropic"].export(tools), FORMATS["anthropic"].losses(tools)
    ANTHROPIC.check(written)
    assert ["strict" in tool for tool in written] == [n < strict for n in range(21)]
    assert list(losses) == [tool.name for tool in tools[strict:]]
    assert limit in losses["tool_20"][0]


ODD = [
    {"type": "string", "pattern": "^(?!x).+$", "format": "uri"},
    {"type": "string", "pattern": "(", "required": True, "minLength": "1"},
    {"type": "file", "enum": "none", "description": 7, "properties": []},
    {"type": "number", "minimum": 0, "exclusiveMinimum": True},
    {"type": "array", "items": [TEXT, INTEGER], "additionalItems": False},
    {"type": "array", "prefixItems": [TEXT, ref("missing")], "items": False},
    {"type": "array", "items": False},
    {"enum": [1, 1.5, "a", None, True, [1], {"a": 1}]},
    {"enum": []},
    {"type": "string", "enum": [1]},
    {"$ref": "https://example.com/schema.json"},
    {"$ref": "#"},
    {"$ref": "#/properties/odd"},
    {"anyOf": [{"$ref": "#/properties/odd"}, TEXT]},
    {"type": "array", "items": {"$ref": "#/properties/odd"}},
    {"patternProperties": {"^x-": ref("missing")}, "propertyNames": {"maxLength": 3}},
    {"not": {"$ref": "#"}, "if": TEXT, "then": {"minLength": 1}},
    {"required": ["unlisted", 1]},
    True,
    False,
    None,
]


@each_vendor
def test_odd_and_broken_schemas_never_fail_the_request(vendor):
    for odd in ODD:
        assert "fine" in exported(vendor, record("odd", odd=odd, fine=TEXT))[0]["properties"]
        exported(vendor, {"allOf": [odd]})


@each_vendor
def test_size_follows_the_schema_and_not_its_expansion(vendor):
    doubling = {f"D{n}": record(a=ref(f"D{n + 1}"), b=ref(f"D{n + 1}")) for n in range(200)}
    chain = {f"D{n}": record(a=ref(f"D{n + 1}")) for n in range(2000)}
    branching = {f"D{n}": {"anyOf": [ref(f"D{n + 1}"), ref(f"D{n + 1}")]} for n in range(200)}
    for definitions in (doubling, chain, branching):
        schema = record(top=ref("D0")) | {"$defs": definitions}
        assert len(json.dumps(exported(vendor, schema)[0])) < 2 * len(json.dumps(schema))


@each_vendor
def test_a_long_union_keeps_its_values(vendor):
    zones = {"oneOf": [{"const": f"zone{n}"} for n in range(400)]}
    schema = exported(vendor, record("zone", zone=zones))[0]
    assert jsonschema_rs.is_valid(schema, {"zone": "zone399"})
    assert not jsonschema_rs.is_valid(schema, {"zone": "zone400"})


def test_unions_whose_every_combination_fails_are_not_all_tried():
    unions = [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(60)]
    assert "too large" in exported(GEMINI, record(a={"allOf": [*unions, {"anyOf": [False]}]}))[1]


def test_enums_that_hold_together_leave_their_common_values():
    both = {"allOf": [{"enum": ["a", "b", [1], {"c": 1}]}, {"enum": ["b", "c", [2]]}]}
    assert exported(GEMINI, record(a=both))[0]["properties"]["a"] == {"type": "string", "enum": ["b"]}
