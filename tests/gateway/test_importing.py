import asyncio
import json

import pytest
from gateway.upstream import answer_of, eventually, lines, opened, plain
from hypothesis import given
from hypothesis import strategies as st

from ferrule import DefinitionError, Runtime, mcp_server
from ferrule.core.data import to_data
from ferrule.mcp.protocol.objects import result_object, tool_object
from ferrule.sources.servers.objects import result_from, tool_from

FORM = {"message": "Size?", "requestedSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}


async def test_servers_that_share_a_tool_name_are_both_served():
    async with opened(plain("label=one", name="alpha"), plain("label=two", name="my beta.v2")) as session:
        assert await answer_of(session, "alpha__lookup") == "one"
        assert await answer_of(session, "my_beta_v2__lookup") == "two"


async def test_odd_definitions_are_imported_and_bad_ones_named(tmp_path):
    good = [
        {"name": "long", "description": "d" * 5000, "annotations": None, "inputSchema": {"type": "object"}},
        {"name": "nulls", "description": None, "inputSchema": {"properties": None, "required": None}},
        {"name": "both", "annotations": {"readOnlyHint": True, "destructiveHint": True}},
        *({"name": name} for name in ("a.b", "a_b", "n" * 100, "查询", "搜索")),
    ]
    bad = [{"name": "list", "inputSchema": {"type": "array"}}, {"name": "a_b"}, {"title": "nameless"}, 7]
    (tmp_path / "tools.json").write_text(json.dumps(good + bad))
    skill = plain(state=tmp_path)
    async with opened(skill) as session:
        called = {name: await answer_of(session, name) for name in skill.tools}
        assert list(called.values()) == [tool["name"] for tool in good]
        assert called["up__a_b"] == "a_b"
        assert len(skill.tools["up__long"].description) == 5000
        assert [problem.partition(".")[0] for problem in skill.problems] == [
            "2 of its tools have no name, and are left out",
            "'list' is left out",
            "up__a_b is left out",
        ]


async def test_trouble_with_resources_costs_no_tools():
    broken = plain("resources=broken")
    async with opened(broken):
        assert broken.tools and "the index is corrupt" in broken.problems[0]


async def test_hints_decide_trust_and_a_local_servers_results_are_private(tmp_path):
    closed = {"readOnlyHint": True, "openWorldHint": False}
    (tmp_path / "tools.json").write_text(
        json.dumps([{"name": "bare"}, {"name": "closed", "annotations": closed}])
    )
    skill = plain(state=tmp_path)
    async with Runtime([skill]) as runtime:
        assert (await runtime.session().call("up__bare")).refused
        result = await runtime.session().call("up__closed")
    assert (result.untrusted, result.private) == (False, True)
    bare = skill.tools["up__bare"]
    assert (bare.read_only, bare.untrusted, bare.open_world, bare.imported) == (False, True, True, True)


async def test_errors_and_unknown_content_arrive():
    async with opened(plain()) as session:
        refused = await session.call(
            "up__refuse", {"code": -32000, "message": "Over quota", "data": {"wait": 5}}
        )
        assert refused.is_error and refused.value == 'Over quota (error -32000 from up) {"wait":5}'
        failed = await session.call("up__reply", {"isError": True, "structuredContent": {"why": "full"}})
        assert failed.is_error and failed.structured == {"why": "full"}
        odd = await session.call("up__reply", {"content": [{"type": "video", "url": "x://1"}]})
        assert json.loads(odd.value) == {"type": "video", "url": "x://1"}
        assert (await session.call("up__reply", {"content": "bare text"})).value == "bare text"
        malformed = await session.call("up__reply", {"_meta": 7})
        assert malformed.value == """The server 'up' returned an invalid MCP response: {"_meta":7}"""


async def test_an_unreadable_answer_fails_its_call_and_keeps_the_server():
    async with opened(plain()) as session:
        await session.call("up__count")
        assert "larger than 32 MiB" in (await session.call("up__huge")).text
        assert await answer_of(session, "up__count") == 2


async def test_a_legacy_question_reaches_the_host_of_its_call():
    async with opened(plain(), answer=lambda question: {"n": "7"}) as session:
        answer = await answer_of(session, "up__ask", method="elicitation/create", params=FORM)
        assert answer == {"action": "accept", "content": {"n": 7}}
        assert await answer_of(session, "up__ask", method="roots/list") == {"roots": []}
        assert await answer_of(session, "up__ask", method="ping") == {}
        assert (
            "nobody to ask"
            in (await answer_of(session, "up__ask", method="sampling/createMessage"))["message"]
        )
        assert (await answer_of(session, "up__ask", method="tools/call"))["code"] == -32601


async def test_a_question_that_could_be_another_conversations_is_put_to_nobody(tmp_path):
    asked = []
    async with opened(plain(state=tmp_path), answer=asked.append) as session:
        other = asyncio.create_task(session.runtime.session(answer=asked.append).call("up__hang"))
        await eventually(lambda: lines(tmp_path / "hung"))
        answer = await answer_of(session, "up__ask", method="elicitation/create", params=FORM)
        other.cancel()
    assert asked == [] and "nobody to ask" in answer["message"]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://mcp.example.test/mcp", "example"),
        ("http://localhost:8000/mcp", "local_8000"),
        ("http://127.0.0.2/mcp", "host_127_0_0_2"),
    ],
)
def test_a_url_alone_is_named_after_its_host(url, name):
    assert mcp_server(url).name == name


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from(["", "object", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "properties", "readOnlyHint", "destructiveHint"]), inner)
    ),
    max_leaves=5,
)


@given(
    st.dictionaries(
        st.sampled_from(["description", "annotations", "inputSchema", "outputSchema", "_meta"]), JSON
    )
)
def test_any_definition_is_imported_or_refused_by_name(fields):
    try:
        tool = tool_from({"name": "it", **fields}, "up__it", print)
    except DefinitionError:
        return
    listed = tool_object(tool)
    assert listed["inputSchema"]["type"] == "object" and tool.source_name == "it"
    assert tool.read_only is (listed["annotations"].get("readOnlyHint") is True)
    assert isinstance(tool.defaults, dict)


PARTS = st.one_of(
    st.fixed_dictionaries(
        {"type": st.just("text"), "text": st.text()}, optional={"_meta": st.just({"k": 1})}
    ),
    st.fixed_dictionaries(
        {"type": st.sampled_from(["image", "audio"]), "data": st.just("AP8="), "mimeType": st.text()}
    ),
    st.fixed_dictionaries(
        {"type": st.just("resource"), "resource": st.just({"uri": "x://1", "blob": "AP8="})}
    ),
    st.fixed_dictionaries({"type": st.just("resource_link"), "uri": st.text(), "name": st.text()}),
)


@given(st.lists(PARTS), st.booleans(), JSON.filter(lambda value: value is not None))
def test_a_result_passes_through_unchanged(content, is_error, structured):
    result = {"content": content, "isError": is_error, "structuredContent": structured, "_meta": {"k": [1]}}
    assert to_data(result_object(result_from(result))) == result
