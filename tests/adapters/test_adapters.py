import asyncio
import json
import re
import subprocess
import sys
from functools import partial

import pytest
from adapters.drivers import DRIVERS, LangChain, OpenAiAgents, PydanticAi, scripted_chat_model
from adapters.post import post
from providers.desk import PICTURE, desk
from support import ROOT

import ferrule
from ferrule import Policy, Runtime

each_framework = pytest.mark.parametrize("driver", DRIVERS)
READ_THEN_SEND = [[("inbox", {})], [("send", {"to": "ann"})]]


def sent(folder):
    return (folder / "sent").read_text().split() if (folder / "sent").exists() else []


@each_framework
@pytest.mark.parametrize("stream", [False, True])
async def test_calls_take_every_check(driver, stream, tmp_path):
    turn = [("add", {"a": "2"}), ("add", {"c": 1}), ("jam", {}), ("photograph", {}), ("page", {"top": 3})]
    if driver is OpenAiAgents:  # OpenAI takes any key.
        turn[-1] = "page", {"$top": 3}
    async with Runtime(desk, policy=Policy(deny=["tidy"])) as runtime:
        run = driver(runtime.session(), [turn], tmp_path, stream)
        outcome = await run.start()
    assert "read_result" in run.offered and "tidy" not in run.offered
    assert outcome.texts["c0_0"] == "12"
    assert "Invalid arguments" in outcome.texts["c0_1"] and "jammed" in outcome.texts["c0_2"]
    assert outcome.images == [PICTURE]
    assert json.loads(outcome.texts["c0_4"]) == {"$top": 3}


@each_framework
async def test_a_long_result_is_paged_and_tools_can_be_searched(driver, tmp_path):
    turns = [[("search_tools", {"query": "digits"})]]
    turns.append([("call_tool", {"name": "recite", "arguments": {"times": 6000}})])
    async with Runtime(desk, search="lexical") as runtime:
        session = runtime.session()
        first = await driver(session, turns, tmp_path).start()
        assert "recite" in first.texts["c0_0"] and len(first.texts["c1_0"]) < 60_000
        id = re.search(r"id\W+([\w-]+)", first.texts["c1_0"])[1]
        (tmp_path / "next").mkdir()
        second = await driver(
            session, [[("read_result", {"id": id, "offset": 59_990})]], tmp_path / "next"
        ).start()
    assert "0123456789" in second.texts["c0_0"]


@each_framework
@pytest.mark.parametrize(("yes", "stream"), [(True, False), (True, True), (False, False)])
async def test_an_approval_pauses_the_run(driver, yes, stream, tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        run = driver(runtime.session(), READ_THEN_SEND, tmp_path, stream)
        paused = await run.start()
        assert len(paused.waiting) == 1 and not sent(tmp_path)
        assert paused.texts["c0_0"].startswith("<untrusted-")
        done = await run.resume(paused, yes)
        assert not await runtime.approvals.waiting()
    assert not done.waiting and sent(tmp_path) == (["ann"] if yes else [])


@each_framework
async def test_a_run_cannot_be_resumed_in_a_session_that_lacks_its_taint(driver, tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        paused = await driver(runtime.session(id="one"), READ_THEN_SEND, tmp_path).start()
        with pytest.raises(Exception, match="Resume it in the same session"):
            await driver(runtime.session(), READ_THEN_SEND, tmp_path).resume(paused, True)
        assert not sent(tmp_path)
        await driver(runtime.session(id="one"), READ_THEN_SEND, tmp_path).resume(paused, True)
    assert sent(tmp_path) == ["ann"]


async def test_pydantic_ais_own_approvals_work_over_the_toolset():
    from pydantic_ai import Agent, DeferredToolRequests
    from pydantic_ai.models.test import TestModel

    async with Runtime(desk) as runtime:
        toolsets = [ferrule.pydantic_ai.toolset(runtime.session()).approval_required()]
        agent = Agent(
            TestModel(call_tools=["add"]), toolsets=toolsets, output_type=[str, DeferredToolRequests]
        )
        paused = await agent.run("Add.")
        answers = paused.output.build_results(approve_all=True)
        done = await agent.run(message_history=paused.all_messages(), deferred_tool_results=answers)
    assert json.loads(done.output) == {"add": "10"}


@each_framework
async def test_a_sessions_own_approver_is_asked_in_place_of_a_pause(driver, tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        done = await driver(runtime.session(approve=lambda approval: True), READ_THEN_SEND, tmp_path).start()
    assert not done.waiting and sent(tmp_path) == ["ann"]


@each_framework
async def test_one_approval_is_for_one_call(driver, tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        run = driver(runtime.session(), [[("telegram", {"to": "ann"})]] * 2, tmp_path)
        again = await run.resume(await run.start(), True)
    assert again.waiting and sent(tmp_path) == ["ann"]


@each_framework
async def test_two_equal_calls_that_are_both_approved_both_run(driver, tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        run = driver(runtime.session(), [[("telegram", {"to": "ann"})] * 2], tmp_path)
        outcome = await run.resume(await run.start(), True)
    assert not outcome.waiting and sent(tmp_path) == ["ann", "ann"]


@pytest.mark.parametrize("driver", [PydanticAi, LangChain])
async def test_a_denied_script_tells_the_model_what_had_already_run(driver, tmp_path):
    script = "await send(to='ann')\nawait telegram(to='bo')"
    async with Runtime(post, root=tmp_path, code=True, search="lexical") as runtime:
        run = driver(runtime.session(), [[("run_code", {"code": script})]], tmp_path)
        done = await run.resume(await run.start(), False)
    assert done.texts["c0_0"].count('send(to="ann")') == 1 and sent(tmp_path) == ["ann"]


@each_framework
async def test_an_approval_does_not_cover_what_was_read_after_it(driver, tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        session = runtime.session()
        run = driver(session, [[("telegram", {"to": "ann"})]], tmp_path)
        paused = await run.start()
        await session.call("inbox")
        assert paused.waiting
        await run.resume(paused, True)
    assert not sent(tmp_path)


@each_framework
async def test_another_process_resumes_the_run(driver, tmp_path):
    async with Runtime(post, root=tmp_path, state=tmp_path / "state.db") as runtime:
        paused = await driver(runtime.session(id="one"), READ_THEN_SEND, tmp_path).start()
    assert not sent(tmp_path)
    command = [sys.executable, "-m", "adapters.post", driver.__name__, tmp_path]
    given = json.dumps([READ_THEN_SEND, vars(paused)])
    output = subprocess.check_output(command, input=given, text=True, cwd=ROOT / "tests")
    assert json.loads(output)["c1_0"] == "Sent to ann." and sent(tmp_path) == ["ann"]


@each_framework
async def test_the_runtime_may_be_on_another_loop(driver, tmp_path):
    with Runtime(post, root=tmp_path) as runtime:
        run = driver(runtime.session(), READ_THEN_SEND, tmp_path)
        await run.resume(await run.start(), True)
    assert sent(tmp_path) == ["ann"]


async def test_always_approve_is_a_grant_and_stops_at_the_taint_gate(tmp_path):
    turns = [[("telegram", {"to": to})] for to in ("ann", "bo")] + [
        [("inbox", {})],
        [("telegram", {"to": "eve"})],
    ]
    async with Runtime(post, root=tmp_path) as runtime:
        run = OpenAiAgents(runtime.session(), turns, tmp_path)
        done = await run.resume(await run.start(), True, always_approve=True)
    assert sent(tmp_path) == ["ann", "bo"] and "needs approval" in done.texts["c3_0"]


async def test_an_inner_call_that_openai_agents_cannot_pause_for_names_its_approval(tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        done = await OpenAiAgents(runtime.session(), [[("forward", {"to": "ann"})]], tmp_path).start()
    assert "ferrule approve" in done.texts["c0_0"] and not sent(tmp_path)


async def test_each_call_of_a_langchain_model_turn_has_its_own_interrupt(tmp_path):
    async with Runtime(post, root=tmp_path) as runtime:
        run = LangChain(runtime.session(), [[("telegram", {"to": to}) for to in ("ann", "bo")]], tmp_path)
        paused = await run.start()
        assert len(paused.waiting) == 2
        await run.resume(paused, True)
    assert sorted(sent(tmp_path)) == ["ann", "bo"]


def test_in_one_blocking_node_only_the_call_that_was_shown_runs(tmp_path):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    message = scripted_chat_model([[("telegram", {"to": to}) for to in ("ann", "bo", "cy")]]).invoke("Work.")
    config = {"configurable": {"thread_id": "1"}}
    with Runtime(post, root=tmp_path) as runtime:
        builder = StateGraph(MessagesState).add_node(ToolNode(ferrule.langchain.tools(runtime.session())))
        graph = builder.set_entry_point("tools").compile(InMemorySaver())
        (shown,) = graph.invoke({"messages": [message]}, config)["__interrupt__"]
        graph.invoke(Command(resume="once"), config)
    assert sent(tmp_path) == [shown.value["arguments"]["to"]]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_resumed_node_does_not_repeat_the_calls_beside_the_one_that_asked(tmp_path, is_async):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    turn = [("send", {"to": "ann"}), ("send", {"to": "ann"}), ("telegram", {"to": "bo"})]
    message = scripted_chat_model([turn]).invoke("Work.")
    config = {"configurable": {"thread_id": "1"}}
    async with Runtime(post, root=tmp_path) as runtime:
        builder = StateGraph(MessagesState).add_node(ToolNode(ferrule.langchain.tools(runtime.session())))
        graph = builder.set_entry_point("tools").compile(InMemorySaver())
        invoke = graph.ainvoke if is_async else partial(asyncio.to_thread, graph.invoke)
        assert "__interrupt__" in await invoke({"messages": [message]}, config)
        done = await invoke(Command(resume=True), config)
    assert [answer.text for answer in done["messages"][1:]] == ["Sent to ann.", "Sent to ann.", "Sent to bo."]
    assert sorted(sent(tmp_path)) == ["ann", "ann", "bo"]


async def test_no_answer_makes_a_paused_graph_forget_its_conversation(tmp_path):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    model = scripted_chat_model([[("inbox", {})], [("send", {"to": "ann"}), ("send", {"to": "bo"})]])
    config = {"configurable": {"thread_id": "1"}}
    async with Runtime(post, root=tmp_path) as runtime:
        session = runtime.session()
        agent = create_agent(model, ferrule.langchain.tools(session), checkpointer=InMemorySaver())
        first, second = (await agent.ainvoke({"messages": ["Work."]}, config))["__interrupt__"]
        assert "new_conversation" not in first.value["choices"]
        await agent.ainvoke(Command(resume={first.id: "new_conversation"}), config)
        await agent.ainvoke(Command(resume={second.id: True}), config)
        assert await session.taint()
    assert sent(tmp_path) == [second.value["arguments"]["to"]]


def test_a_langchain_tool_works_outside_a_graph():
    with Runtime(desk) as runtime:
        tools = {tool.name: tool for tool in ferrule.langchain.tools(runtime.session())}
        assert tools["add"].invoke({"a": 1}) == "11"
        assert tools["add"].invoke({"a": 2}, {"configurable": {"checkpoint_ns": "elsewhere"}}) == "12"
        refused = tools["shred"].invoke({"type": "tool_call", "id": "a", "name": "shred", "args": {}})
    assert refused.status == "error" and "needs approval" in refused.text
