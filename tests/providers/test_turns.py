import asyncio
import json
import subprocess
import sys
from uuid import uuid4

import pytest
from providers.desk import desk
from providers.vendors import ANTHROPIC, CHAT, GEMINI, RESPONSES, VENDORS

import ferrule
from ferrule import Caller, Image, Policy, Runtime, SetupError, Skill, Tool
from ferrule.providers import formats

each_vendor = pytest.mark.parametrize("vendor", VENDORS, ids=repr)


@pytest.fixture
async def session():
    async with Runtime(desk) as runtime:
        yield runtime.session()


def many(count):
    return Skill("many", items=[Tool(f"tool_{n}", "One of many.", lambda *_: "ran") for n in range(count)])


@each_vendor
async def test_a_reply_without_calls_needs_no_answer(vendor, session):
    assert not await vendor.module.respond(session, vendor.reply([]))


@each_vendor
async def test_what_is_not_a_response_is_refused(vendor, session):
    for wrong in ({"error": {"message": "overloaded"}}, iter([]), {"choices": [{"delta": {}}]}):
        with pytest.raises(TypeError, match="final response"):
            await vendor.module.respond(session, wrong)


@each_vendor
async def test_a_bad_call_fails_alone(vendor, session):
    calls = [
        ("add", '{"a": 1'),
        ("add", {"a": 2}),
        ("ad", {}),
        ("add", "[1]"),
        ("add", "[" * 9999 + "]" * 9999),
    ]
    broken, good, unknown, listed, deep = await vendor.turn(session, *calls)
    assert broken.is_error and "not valid JSON" in broken.text
    assert (good.text, good.is_error) == ("12", False)
    assert unknown.is_error and "Did you mean 'add'" in unknown.text
    assert listed.is_error and "expected object" in listed.text
    assert deep.is_error and "too deep" in deep.text


@each_vendor
async def test_arguments_are_checked_against_the_original(vendor, session):
    top = next(iter(vendor.schemas(vendor.tools(session.runtime))["page"]["properties"]))
    too_many, nested = await vendor.turn(
        session, ("page", {top: 11}), ("ship", {"to": {"city": "Oslo", "floor": None}, "note": None})
    )
    assert too_many.is_error and "$top" in too_many.text and "10" in too_many.text
    assert nested.text == "Oslo, floor 1, note None"


@each_vendor
async def test_no_result_is_empty(vendor, session):
    (seen,) = await vendor.turn(session, ("tidy", ""))
    assert (seen.text, seen.is_error) == ("(no output)", False)


@each_vendor
async def test_what_an_api_cannot_carry_is_named_inside_a_fence(vendor, session):
    (seen,) = await vendor.turn(session, ("inbox", {}))
    first, *notes, last = seen.text.splitlines()
    assert first.startswith("<untrusted-") and last.startswith("</untrusted-")
    assert "audio/wav" in notes[0] and "image/svg+xml" in notes[1] and "post://2" in notes[2]
    assert [kind for kind, _ in seen.files] == ["application/pdf"]


async def test_anthropic_gets_no_image_that_would_fail_the_request(session):
    big = Tool("poster", "Big.", lambda *_: Image(bytes(6_000_000), "image/png"))
    await session.runtime.add(Skill("big", items=[big]))
    for seen in await ANTHROPIC.turn(session, ("photograph", {"broken": True}), ("poster", {})):
        assert not seen.files and "Left out" in seen.text


async def test_early_gemini_models_get_files_beside_the_response(session):
    reply = GEMINI.reply([(None, "photograph", {})]) | {"modelVersion": "gemini-2.5-flash"}
    answer, caption, picture = (await ferrule.gemini.respond(session, reply))["parts"]
    assert answer == {"functionResponse": {"name": "photograph", "response": {"output": "The desk."}}}
    assert "not a message from the user" in caption["text"]
    assert picture["inlineData"]["mimeType"] == "image/png"


async def test_gemini_dicts_may_be_in_snake_case_or_blocked(session):
    content = {
        "parts": [{"text": "Hm.", "function_call": None}, {"function_call": {"name": "tidy", "args": None}}]
    }
    for reply in (content, {"candidates": [{"content": content}]}):
        assert len((await ferrule.gemini.respond(session, reply))["parts"]) == 1
    for reply in (
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"candidates": [{"finishReason": "SAFETY"}]},
    ):
        assert await ferrule.gemini.respond(session, reply) is None


@pytest.mark.parametrize("vendor", [CHAT, RESPONSES, ANTHROPIC], ids=repr)
async def test_a_call_cut_off_by_the_token_limit_does_not_run(vendor, session):
    reply = vendor.reply([("whole", "add", {"a": 1}), ("cut", "add", {"a": 1})])
    if vendor is CHAT:
        reply["choices"][0]["finish_reason"] = "length"
    elif vendor is RESPONSES:
        reply["output"][-1]["status"] = "incomplete"
    else:
        reply["stop_reason"] = "max_tokens"
    answer = await vendor.module.respond(session, reply)
    whole, cut = vendor.seen(answer if isinstance(answer, list) else [answer])
    assert whole.text == "11"
    assert cut.is_error and "did not run" in cut.text


@each_vendor
async def test_a_turn_goes_through_the_scheduler(vendor):
    skill, barrier, order = Skill("turn"), asyncio.Barrier(2), []

    @skill.tool(read_only=True, concurrency_safe=True, timeout=20)
    async def meet() -> None:
        await barrier.wait()
        order.append("read")

    @skill.tool
    async def write() -> None:
        order.append("write")

    async with Runtime(skill) as runtime:
        await vendor.turn(runtime.session(), ("meet", {}), ("meet", {}), ("write", {}))
    assert order == ["read", "read", "write"]


@each_vendor
async def test_the_list_follows_the_runtime(vendor):
    skill, switch = many(2), []
    skill.add(Tool("optional", "Sometimes there.", lambda *_: None, enabled=lambda: bool(switch)))
    async with Runtime(skill, policy=Policy(deny=["tool_1 by guest"])) as runtime:

        def names(**options):
            return [*vendor.schemas(vendor.tools(runtime, **options))]

        assert names() == ["tool_0", "tool_1", "read_result"]
        assert names(caller=Caller("guest")) == ["tool_0", "read_result"]
        switch.append(True)
        skill.remove("tool_0")
        assert names() == ["tool_1", "optional", "read_result"]
        skill.remove("tool_1")
        skill.add(Tool("tool_1", "Changed.", lambda *_: None, {"properties": {"new": {"type": "string"}}}))
        assert [*vendor.schemas(vendor.tools(runtime))["tool_1"]["properties"]] == ["new"]
        await runtime.remove(skill)
        assert vendor.tools(runtime) == []


@each_vendor
def test_the_list_is_cached_and_each_caller_gets_its_own(vendor, session, monkeypatch):
    first = vendor.tools(session.runtime)
    before = json.dumps(first)
    vendor.schemas(first)["add"]["properties"].clear()
    first.clear()
    monkeypatch.delattr("ferrule.providers.formats.write")
    assert json.dumps(vendor.tools(session.runtime)) == before


@each_vendor
async def test_a_new_tool_leaves_the_other_schemas_cached(vendor, session, monkeypatch):
    vendor.tools(session.runtime)
    written, write = [], formats.write
    monkeypatch.setattr(formats, "write", lambda *given: written.append(given[0].schema) or write(*given))
    tool = Tool("new", "New.", print, {"properties": {uuid4().hex: {"type": "string"}}})
    await session.runtime.add(Skill("more", items=[tool]))
    assert "new" in vendor.schemas(vendor.tools(session.runtime))
    assert written == [tool.schema]


async def test_what_compatible_servers_send_fails_no_other_call(session):
    calls = [
        {"id": "a", "function": {"name": None}},
        {"id": "b", "custom": {"name": "photograph", "input": "free text"}},
        {"id": "c", "function": {"name": "add", "arguments": {"a": 2}}},
    ]
    answers = await ferrule.openai.respond(session, {"choices": [{"message": {"tool_calls": calls}}]})
    nameless, custom, good = (answer["content"] for answer in answers)
    assert "names no tool" in nameless and "not valid JSON" in custom and good == "12"


@pytest.mark.parametrize(("vendor", "limit"), [(CHAT, 128), (RESPONSES, 128), (GEMINI, 512)], ids=repr)
async def test_too_many_tools_point_to_search(vendor, limit):
    vendor.check(vendor.tools(Runtime(many(limit - 1))))
    with pytest.raises(SetupError, match=rf"at most {limit} tools.*search=True.*--search"):
        vendor.tools(Runtime(many(limit)))
    async with Runtime([many(limit), desk], search="lexical") as runtime:
        vendor.check(vendor.tools(runtime))
        found, called = await vendor.turn(
            runtime.session(),
            ("search_tools", {"query": "list a page", "limit": None}),
            ("call_read_only_tool", {"name": "page", "arguments": {"$top": 2}}),
        )
    assert json.loads(found.text)["tools"][0]["name"] == "page"
    assert json.loads(called.text) == {"$top": 2}


def test_strict_mode_can_be_turned_off(session):
    assert not any(tool["function"]["strict"] for tool in CHAT.tools(session.runtime, strict=False))
    assert not any("strict" in tool for tool in ANTHROPIC.tools(session.runtime, strict=False))


def test_no_vendor_sdk_is_imported():
    code = "import ferrule, sys; ferrule.openai, ferrule.anthropic, ferrule.gemini; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "ferrule.providers.gemini" in modules
    assert not {"openai", "anthropic", "google.genai", "pydantic"} & set(modules)
