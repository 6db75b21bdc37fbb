import asyncio
import json
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import Context, DefinitionError, Policy, Result, Runtime, Skill, Tool, ToolError, Transform, ask
from ferrule.core.content import Image, Message, Text
from ferrule.testing import Client, ScriptedApprover


@dataclass
class Card:
    number: str


@pytest.fixture
def skill():
    skill = Skill("s")
    skill.tool(lambda name: f"hello {name}", name="greet", read_only=True)
    skill.tool(lambda: Result("injected", untrusted=True, origin="a page"), name="fetch", read_only=True)
    skill.tool(lambda: "salary", name="secret", read_only=True, private=True)
    skill.tool(lambda: "sent", name="send")
    skill.tool(lambda: {"number": "4111-1111"}, name="card", read_only=True)

    @skill.tool(read_only=True)
    async def relay(ctx: Context, tool: str) -> str:
        return (await ctx.call(tool)).value

    return skill


def new_cache():
    stored = {}

    async def cache(call, call_next):
        key = call.name, json.dumps(call.arguments)
        if key not in stored:
            stored[key] = await call_next(call)
        return stored[key]

    return cache


async def test_the_first_middleware_is_the_outermost(skill):
    def wrap(tag):
        async def middleware(call, call_next):
            result = await call_next(call)
            return result.replace(text=f"{tag}({result.text})")

        return middleware

    async with Client(skill, middleware=[wrap("a"), wrap("b")]) as client:
        assert (await client.call("greet", name="ann")).value == "a(b(hello ann))"


async def test_a_cache_skips_no_rule(skill):
    async with Runtime(skill, middleware=[new_cache()], policy=Policy(deny=["secret by bo"])) as runtime:
        assert (await runtime.session(caller="ann").call("secret")).text == "salary"
        assert (await runtime.session(caller="bo").call("secret")).refused


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("fetch", {}, "untrusted"),
        ("secret", {}, "private"),
        ("relay", {"tool": "fetch"}, "untrusted"),
        ("relay", {"tool": "secret"}, "private"),
    ],
)
async def test_a_cached_result_marks_each_conversation(skill, name, arguments, kind):
    async with Runtime(skill, middleware=[new_cache()]) as runtime:
        for session in (runtime.session(), runtime.session()):
            assert getattr(await session.call(name, arguments), kind)
            assert [label.kind for label in await session.taint()] == [kind]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda result: Result(result.text),
        lambda result: result.replace(untrusted=False),
        lambda result: int(result.text),
        lambda result: result.text,
    ],
)
async def test_middleware_cannot_drop_a_mark(skill, rewrite):
    async def middleware(call, call_next):
        return rewrite(await call_next(call))

    async with Client(skill, middleware=[middleware]) as client:
        assert (await client.call("fetch")).text.startswith("<untrusted-")
        assert "a page" in (await client.call("send")).text


def change_by_copy(call, name):
    return call.replace(arguments={"name": name})


def change_in_place(call, name):
    call.arguments["name"] = name
    return call


@pytest.mark.parametrize("change", [change_by_copy, change_in_place])
async def test_changed_arguments_are_validated_and_judged_again(change, tmp_path):
    skill = Skill("s")

    @skill.tool
    def greet(name: str) -> str:
        return f"hello {name}"

    async def middleware(call, call_next):
        names = {"a": "ann", "b": "root", "c": [], "d": "boss"}
        return await call_next(change(call, names[call.arguments["name"]]))

    person = ScriptedApprover("once")
    options = {"policy": Policy(deny=["greet(root)"], ask=["greet(boss)"]), "audit": tmp_path / "audit"}
    async with Client(skill, approve=person, middleware=[middleware], **options) as client:
        results = [await client.call("greet", name=name) for name in "abcd"]
    assert (results[0].text, results[1].refused, results[3].text) == ("hello ann", True, "hello boss")
    assert "expected string" in results[2].text
    assert [approval.arguments for approval in person.asked] == [{"name": "boss"}]
    assert json.loads((tmp_path / "audit").read_text().splitlines()[0])["arguments"] == {"name": "ann"}


async def test_a_call_that_middleware_held_up_is_judged_again(skill):
    web, may_go = Skill("web"), asyncio.Event()
    web.tool(lambda: "injected", name="browse", read_only=True, untrusted=True)

    async def limit(call, call_next):
        if call.name == "send":
            await may_go.wait()
        return await call_next(call)

    async with Client([skill, web], middleware=[limit]) as client:
        sending = asyncio.create_task(client.call("send"))
        await client.call("browse")
        may_go.set()
        assert (await sending).refused


async def test_a_retry_after_a_timeout_gets_a_fresh_context_and_one_approval():
    skill, attempts = Skill("s"), []

    @skill.tool(timeout=0.05, permission=lambda *_: ask("why"))
    async def flaky(ctx: Context) -> str:
        attempts.append(ctx.cancelled)
        await asyncio.sleep(5 if len(attempts) == 1 else 0)
        return "done"

    async def retry(call, call_next):
        result = await call_next(call)
        return await call_next(call) if result.is_error else result

    async with Client(skill, approve=ScriptedApprover("once"), middleware=[retry]) as client:
        assert (await client.call("flaky")).text == "done"
    assert attempts == [False, False]


def redact_value_in_place(result):
    result.value["number"] = "***"
    return result


def redact_text_in_place(result):
    result.content[0].text = "***"
    return result


@pytest.mark.parametrize(
    "redact",
    [
        redact_value_in_place,
        redact_text_in_place,
        lambda result: result.replace(text="***"),
        lambda result: result.replace(content=["***"]),
        lambda result: result.replace(value={"number": "***"}),
        lambda result: result.replace(structured={"number": "***"}),
        lambda result: Result("***", value=result.value),
    ],
)
async def test_a_redaction_reaches_every_form_of_a_result_also_from_a_cache(skill, redact):
    async with Client(skill, after=[lambda _, result: redact(result)], middleware=[new_cache()]) as client:
        result = await client.call("card")
        assert "***" in result.text and "4111-1111" not in str(vars(result))
        result = await client.call("card")
        assert "***" in result.text and "4111-1111" not in str(vars(result))


async def test_a_redaction_that_finds_nothing_leaves_a_typed_result_whole():
    skill = Skill("s")

    @skill.tool
    def card() -> Card:
        return Card("none")

    def redact(call, result):
        return result.replace(text=result.text.replace("4111-1111", "***"))

    async with Client(skill, after=[redact]) as client:
        result = await client.call("card")
    assert (result.is_error, result.value, result.structured) == (False, Card("none"), {"number": "none"})


async def test_a_redaction_keeps_the_messages_of_a_prompt_and_the_types_of_resources():
    skill = Skill("s")

    @skill.prompt
    def chat():
        return [
            "My card is\n4111-1111.",
            Message(Image(b"png", "image/png")),
            Message("4111-1111?", "assistant"),
        ]

    @skill.resource("data://card")
    def card():
        return {"number": "4111-1111"}

    @skill.resource("data://logo")
    def logo():
        return b"\0"

    def redact(call, result):
        return result.replace(text=result.text.replace("4111-1111", "***"))

    async with Client(skill, after=[redact]) as client:
        assert await client.session.prompt("chat") == [
            Message(Text("My card is\n***.")),
            Message(Image(b"png", "image/png")),
            Message(Text("***?"), "assistant"),
        ]
        [as_json], [as_bytes] = (
            await client.session.read("data://card"),
            await client.session.read("data://logo"),
        )
    assert (as_json.text, as_json.mime_type) == ('{"number":"***"}', "application/json")
    assert (as_bytes.blob, as_bytes.text) == (b"\0", None)


@given(st.lists(st.text("a\n") | st.just(Image(b"png", "image/png")), max_size=4), st.text("b\n"))
def test_a_result_has_exactly_the_text_that_replaced_its_own(content, text):
    replaced = Result(*content).replace(text=text)
    assert replaced.text == text
    images = [part for part in replaced.content if isinstance(part, Image)]
    assert images == [item for item in content if isinstance(item, Image)]


async def test_new_text_is_the_new_value_of_a_tool_that_promises_a_string():
    skill = Skill("s")

    @skill.tool
    def card() -> Literal["4111-1111", "***"]:
        return "4111-1111"

    schema = {"type": "object", "properties": {"result": {"type": "string"}}}
    skill.add(Tool("imported", "", lambda arguments, ctx: {"result": "4111-1111"}, output_schema=schema))
    async with Client(skill, after=[lambda call, result: result.replace(text="***")]) as client:
        result, imported = await client.call("card"), await client.call("imported")
    assert (result.is_error, result.value, result.structured) == (False, "***", {"result": "***"})
    assert (imported.is_error, imported.structured) == (False, {"result": "***"})


def test_replace_refuses_a_key_that_it_does_not_know():
    with pytest.raises(TypeError, match=r"no field 'is_eror'\. Did you mean 'is_error'"):
        Result("a").replace(is_eror=True)


async def test_an_error_of_middleware_reaches_the_model(skill):
    async def refuse(call, call_next):
        raise ToolError("Too many calls.")

    async with Client(skill, middleware=[refuse]) as client:
        assert (await client.call("send")).text == "Too many calls."
    with pytest.raises(DefinitionError, match=r"middleware=\[function\]"):
        Runtime(skill, middleware=refuse)


async def test_tools_call_each_other_only_to_a_stated_depth():
    skill = Skill("s")

    @skill.tool
    async def recurse(ctx: Context, depth: int) -> str:
        result = await ctx.call("recurse", {"depth": depth + 1})
        return f"{depth}: {result.text}" if result.is_error else result.text

    async with Client(skill) as client:
        text = (await client.call("recurse", depth=0)).text
    assert text == "16: recurse was not called: tools can call each other 16 deep."


async def test_transforms_compose_with_search_and_follow_changes(skill):
    class Rename(Transform):
        def apply(self, item):
            return item.replace(name=f"my_{item.name}") if isinstance(item, Tool) else item

    class HideSend(Transform):
        def apply(self, item):
            return None if item.name == "my_send" else item

    async with Client(skill, transforms=[Rename(), HideSend()], search="lexical") as client:
        skill.tool(lambda: "late", name="send_later")
        found = (await client.call("search_tools", query="send")).value["tools"]
        assert [tool["name"] for tool in found] == ["my_send_later"]
        assert (await client.call("call_tool", name="my_send_later")).text == "late"
        assert (await client.call("call_tool", name="my_send")).is_error
    assert "send" in skill.tools
