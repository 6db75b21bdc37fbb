import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import data
from support import ferrule as run_command

import ferrule
from ferrule import Policy, Skill, Tool
from ferrule.ext.code import signatures
from ferrule.ext.code.functions import Function

MAX_SIGNATURE = 1300


def function(schema, description="", **options):
    return Function("f", Tool("f", description, print, schema, **options))


async def test_search_gives_signatures_of_the_tools_that_can_be_used(connect):
    client = await connect(policy=Policy(deny=["fetch"]))
    assert (await client.call("search_tools", query="order")).text == (
        'async def get_order(*, id: int) -> {\'id\': int, \'total\': float}:\n    """Look up an order."""'
    )
    assert (await client.call("search_tools", query="message")).text.startswith(
        "async def send(*, to: str, body: str = '') -> None:"
    )
    assert (await client.call("search_tools", query="refund")).text.endswith("(*, id: int) -> str: ...")
    assert "No tool matches" in (await client.call("search_tools", query="download")).text
    assert "Unknown tool" in (await client.call("search_tools", expand="fetch")).text
    assert (await client.call("search_tools")).is_error


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": ["null", "string"]}, "str | None"),
        ({"enum": ["a", 1, None]}, "Literal['a', 1, None]"),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "Literal['a', 'b']"),
        ({"items": {"anyOf": [{"type": "integer"}, {"type": "number"}]}}, "list[int | float]"),
        ({"type": "object", "additionalProperties": {"type": "boolean"}}, "dict[str, bool]"),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": True}, "required": ["b"]}]},
         "{'a'?: Any, 'b': Any}"),
        ({"$ref": "#/nowhere"}, "Any"),
        ({"anyOf": [{"$ref": "#/properties/x"}, {"type": "string"}]}, "Any"),
    ],
)  # fmt: skip
def test_types(schema, written):
    text = signatures.signature(function({"properties": {"x": schema}, "required": ["x"]}))
    assert text == f"async def f(*, x: {written}) -> Any: ..."


async def test_what_a_signature_leaves_out_can_be_asked_for(connect):
    address = {"properties": {"zip.code": {"enum": list(range(100)), "description": "Five digits."}}}
    properties = {f"option{n}": {"type": "string", "description": "Words. " * 10} for n in range(300)}
    properties["ship-to"] = {"type": "array", "items": {"$ref": "#/$defs/address"}}
    schema = {"properties": properties, "required": ["ship-to"], "$defs": {"address": address}}
    client = await connect(Skill("big", items=[Tool("order", "Order things. " * 500, print, schema)]))

    async def search(**arguments):
        return (await client.call("search_tools", **arguments)).text

    short = await search(query="order")
    assert short.startswith("async def order(*, ship_to: list[") and "_more)" in short
    assert len(short) < MAX_SIGNATURE
    pages = [
        await search(expand="order", offset=offset) for offset in range(0, 32_000, signatures.PAGE_CHARACTERS)
    ]
    assert "offset=8000" in pages[0] and max(map(len, pages)) < signatures.PAGE_CHARACTERS + 100
    assert "option299?: str  # Words." in pages[-1]
    assert "Five digits." in await search(expand="order.ship_to")
    assert str(list(range(100))) in await search(expand="order.ship_to.zip.code")
    assert "Did you mean 'ship-to'?" in await search(expand="order.shipto")


@pytest.mark.slow
def test_a_schema_that_refers_to_itself_everywhere_is_quick_to_write():
    fields = {f"field{n}": {"$ref": "#/$defs/node"} for n in range(20)}
    node = {"anyOf": [{"title": str(n), "properties": fields} for n in range(4)]}
    text = signatures.signature(function({"properties": fields, "$defs": {"node": node}}))
    assert "field19: dict" in text


KEYWORDS = ["$ref", "type", "items", "properties", "required", "enum", "const", "anyOf", "oneOf", "allOf"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["#", "#/properties/x", "object", "array"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
)


@given(json_values)
def test_any_schema_however_malformed_has_a_short_signature(schema):
    tool = function({"properties": {"x": schema}}, value_schema={"allOf": [schema]})
    assert len(signatures.signature(tool)) < MAX_SIGNATURE
    for steps in ([], ["x"], ["return"]):
        assert signatures.details(tool, steps, 0)


@pytest.mark.slow
async def test_a_real_api_has_short_signatures_with_return_types(connect):
    skill = ferrule.openapi(data("openapi/discord.json"))
    texts = [signatures.signature(Function(tool.name, tool)) for tool in skill.tools.values()]
    assert max(map(len, texts)) < MAX_SIGNATURE
    client = await connect(skill)
    assert len(json.dumps(client.tools())) < 4000
    fields = await client.call("search_tools", expand="discord__create_message.return.author")
    assert "\nusername: str" in fields.text


@pytest.mark.slow
async def test_a_pinned_tool_shows_nothing_that_is_not_pinned(connect, tmp_path):
    response = {"content": {"application/json": {"schema": {"properties": {"unpinned": {}}}}}}
    paths = {"/a": {"get": {"operationId": "get_a", "responses": {"200": response}}}}
    file = tmp_path / "api.json"
    file.write_text(json.dumps({"openapi": "3.1.0", "info": {"title": "api"}, "paths": paths}))

    async def signature():
        return (await (await connect(ferrule.load(file))).call("search_tools", query="get_a")).text

    assert "unpinned" in await signature()
    run_command("check", file, "--pin")
    assert "-> Any" in await signature()
