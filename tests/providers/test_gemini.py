"""Gemini's streams and its Interactions API, through its real SDK."""

import json
from contextlib import contextmanager

import pytest
from google import genai
from providers.desk import desk
from providers.vendors import GEMINI, mock_api, run_example

import ferrule


@contextmanager
def replaying(*replies):
    """Serve the replies in order, and keep the requests."""

    def respond(body):
        server.requests.append(json.loads(body))
        return 200, replies[len(server.requests) - 1]

    with mock_api(respond) as server:
        server.requests = []
        yield server


def client_of(server):
    return genai.Client(
        api_key="scripted", http_options={"base_url": f"http://127.0.0.1:{server.server_port}"}
    )


def chunk(*parts, **ending):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **ending}]}


def call_step(id, name, arguments):
    return {"type": "function_call", "id": id, "name": name, "arguments": arguments}


@pytest.fixture
async def session():
    async with ferrule.Runtime(desk) as runtime:
        yield runtime.session()


async def test_a_stream_is_answered_and_joined_for_the_history(session):
    first = {"functionCall": {"id": "a", "name": "add", "args": {"a": 1}}, "thoughtSignature": "c2ln"}
    second = {"functionCall": {"id": "b", "name": "add", "args": {"a": 2}}}
    stream = [
        chunk({"text": "On it."}),
        chunk(first),
        chunk(second, finishReason="STOP"),
        {"usageMetadata": {}},
    ]
    with replaying(stream, chunk({"text": "Done."})) as server, client_of(server) as client:
        chunks = list(client.models.generate_content_stream(model="m", contents="Add."))
        results = await ferrule.gemini.respond(session, chunks)
        client.models.generate_content(model="m", contents=[ferrule.gemini.model_turn(chunks), results])
    turn, answers = server.requests[1]["contents"]
    assert turn == {"role": "model", "parts": [{"text": "On it."}, first, second]}
    assert [seen.text for seen in GEMINI.seen([answers])] == ["11", "12"]


@pytest.mark.parametrize("rest", [[], [chunk(finishReason="SAFETY")]])
async def test_a_stream_that_breaks_off_runs_nothing(session, rest):
    stream = [chunk({"functionCall": {"id": "a", "name": "add", "args": {"a": 1}}}), *rest]
    with replaying(stream) as server, client_of(server) as client:
        chunks = list(client.models.generate_content_stream(model="m", contents="Add."))
    (seen,) = GEMINI.seen([await ferrule.gemini.respond(session, chunks)])
    assert seen.is_error and "did not run" in seen.text


async def test_a_call_that_is_split_over_chunks_is_refused(session):
    chunks = [chunk({"functionCall": {"name": "tidy", "willContinue": True}}, finishReason="STOP")]
    with pytest.raises(TypeError, match="stream_function_call_arguments"):
        await ferrule.gemini.respond(session, chunks)


def test_the_interactions_example_runs_its_calls():
    steps = [call_step("a", "add", {"a": 1}), call_step("b", "photograph", {}), call_step("c", "jam", {})]
    done = [{"type": "model_output", "content": [{"type": "text", "text": "Done."}]}]
    replies = {"id": "1", "status": "requires_action", "steps": steps}, {"status": "completed", "steps": done}
    with replaying(*replies) as server:
        source = __file__.replace("test_gemini.py", "desk.py")
        assert run_example("agent_gemini_interactions", server, "Work.", source).stdout == "Done.\n"
    first, second = server.requests
    assert (first["tools"][0]["name"], first["tools"][0]["parameters"]["required"]) == ("add", ["a"])
    added, photographed, jammed = second["input"]
    assert second["previous_interaction_id"] == "1"
    assert (added["call_id"], added["result"]) == ("a", [{"type": "text", "text": "11"}])
    assert photographed["result"][1]["mime_type"] == "image/png"
    assert jammed["is_error"] and not added["is_error"]


async def test_a_stored_interaction_does_not_run_its_answered_calls_again(session):
    answer = {"type": "function_result", "call_id": "a", "result": "11"}
    steps = [call_step("a", "add", {"a": 1}), answer, call_step("b", "add", {"a": 2})]
    results = await ferrule.gemini.respond(session, {"status": "requires_action", "steps": steps})
    assert [result["call_id"] for result in results] == ["b"]


@pytest.mark.parametrize(("status", "text"), [("requires_action", "15"), ("failed", "did not run")])
async def test_a_streamed_interaction_is_put_together(session, status, text):
    events = [{"event_type": "step.start", "index": 0, "step": call_step("a", "add", {})}]
    for fragment in ('{"a"', ": 5}"):
        delta = {"type": "arguments_delta", "arguments": fragment}
        events.append({"event_type": "step.delta", "index": 0, "delta": delta})
    events.append({"event_type": "interaction.completed", "interaction": {"id": "1", "status": status}})
    with replaying(events) as server, client_of(server) as client:
        received = list(client.interactions.create(model="m", input="Add.", stream=True))
    (result,) = await ferrule.gemini.respond(session, received)
    assert text in result["result"][0]["text"]
