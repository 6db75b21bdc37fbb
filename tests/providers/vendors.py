"""Each vendor's wire format, from the model's side, and a loopback server that plays a scripted model."""

import json
import os
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

from providers import limits
from support import ROOT

import ferrule


@dataclass
class Seen:
    """A result as the model gets it."""

    id: str
    text: str
    is_error: bool
    files: list = field(default_factory=list)
    """Each is a MIME type and base64 data."""


def as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def from_url(url):
    return tuple(url.removeprefix("data:").split(";base64,"))


class Vendor:
    """`reply` takes calls as (id, name, arguments). `seen` reads and checks the messages that answer them."""

    def __repr__(self):
        return self.name

    def respell(self, fields):
        return fields

    def tools(self, runtime, **options):
        return self.module.tools(runtime, **options)

    async def turn(self, session, *calls):
        reply = self.reply([(f"call_{position}", *call) for position, call in enumerate(calls)])
        answer = await self.module.respond(session, reply)
        return self.seen(answer if isinstance(answer, list) else [answer])


class Chat(Vendor):
    name, example, history, module = "openai", "agent_openai", "messages", ferrule.openai
    check = staticmethod(limits.check_chat)

    def schemas(self, tools):
        return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}

    def reply(self, calls):
        tool_calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}
            for id, name, arguments in calls
        ]
        message = {"role": "assistant", **({"tool_calls": tool_calls} if calls else {"content": "Done."})}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        return {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}

    def seen(self, messages):
        found = {}
        for message in messages:
            if message["role"] == "tool":
                text, id = message["content"], message["tool_call_id"]
                found[id] = Seen(id, text.removeprefix("Error: "), text.startswith("Error: "))
            elif message["role"] == "user":
                assert message is messages[-1], "a user message comes between tool messages"
                for part in message["content"]:
                    if part["type"] == "text":
                        (owner,) = [seen for id, seen in found.items() if f" {id} " in part["text"]]
                    else:
                        url = part["file"]["file_data"] if "file" in part else part["image_url"]["url"]
                        owner.files.append(from_url(url))
        return list(found.values())


class Responses(Vendor):
    name, example, history, module = "openai-responses", "agent_openai_responses", "input", ferrule.openai
    check = staticmethod(limits.check_responses)

    def tools(self, runtime, **options):
        return self.module.tools(runtime, api="responses", **options)

    def schemas(self, tools):
        return {tool["name"]: tool["parameters"] for tool in tools}

    def reply(self, calls):
        items = [
            {"type": "function_call", "call_id": id, "name": name, "arguments": as_text(arguments)}
            for id, name, arguments in calls
        ]
        text = {"type": "output_text", "text": "Done.", "annotations": []}
        items = items or [{"type": "message", "id": "m", "role": "assistant", "content": [text]}]
        return {
            "id": "1",
            "object": "response",
            "output": [{"type": "reasoning", "id": "r", "summary": []}, *items],
        }

    def seen(self, items):
        found = []
        for item in (entry for entry in items if entry["type"] == "function_call_output"):
            first, *rest = [{"text": item["output"]}] if isinstance(item["output"], str) else item["output"]
            files = [
                from_url(part["image_url" if part["type"] == "input_image" else "file_data"]) for part in rest
            ]
            text = first["text"]
            found.append(
                Seen(item["call_id"], text.removeprefix("Error: "), text.startswith("Error: "), files)
            )
        return found


class Anthropic(Vendor):
    name, example, history, module = "anthropic", "agent_anthropic", "messages", ferrule.anthropic
    check = staticmethod(limits.check_anthropic)

    def schemas(self, tools):
        return {tool["name"]: tool["input_schema"] for tool in tools}

    def reply(self, calls):
        blocks = [{"type": "tool_use", "id": id, "name": name, "input": input} for id, name, input in calls]
        return {
            "id": "1",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": [{"type": "text", "text": "On it." if calls else "Done."}, *blocks],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    def seen(self, messages):
        assert messages[-1]["role"] == "user"
        found = []
        for block in messages[-1]["content"]:
            first, *rest = block["content"]
            assert block["type"] == "tool_result" and first["text"].strip()
            assert not (block["is_error"] and rest), "an error result holds more than text"
            files = [(part["source"]["media_type"], part["source"]["data"]) for part in rest]
            found.append(Seen(block["tool_use_id"], first["text"], block["is_error"], files))
        return found


class Gemini(Vendor):
    name, example, history, module = "gemini", "agent_gemini", "contents", ferrule.gemini
    check = staticmethod(limits.check_gemini)

    def respell(self, fields):
        """The API takes either case, and its SDK sends these in snake case."""
        camel = {
            "parameters_json_schema": "parametersJsonSchema",
            "inline_data": "inlineData",
            "mime_type": "mimeType",
        }
        return {camel.get(key, key): value for key, value in fields.items()}

    def schemas(self, tools):
        return {tool["name"]: tool["parametersJsonSchema"] for tool in tools[0]["functionDeclarations"]}

    def reply(self, calls):
        parts = [{"functionCall": {"id": id, "name": name, "args": args}} for id, name, args in calls]
        content = {"role": "model", "parts": parts or [{"text": "Done."}]}
        return {
            "candidates": [{"content": content, "finishReason": "STOP"}],
            "modelVersion": "gemini-3.5-flash",
        }

    def seen(self, contents):
        assert contents[-1]["role"] == "user"
        found = []
        for answer in (part["functionResponse"] for part in contents[-1]["parts"]):
            ((key, text),) = answer["response"].items()
            blobs = [part["inlineData"] for part in answer.get("parts", ())]
            files = [(blob["mimeType"], blob["data"].translate({45: "+", 95: "/"})) for blob in blobs]
            found.append(Seen(answer["id"], text, {"error": True, "output": False}[key], files))
        return found


VENDORS = CHAT, RESPONSES, ANTHROPIC, GEMINI = Chat(), Responses(), Anthropic(), Gemini()


@contextmanager
def mock_api(respond):
    """Serve POST requests on the loopback address. `respond` takes a body, and returns a status and a reply.

    A reply that is a list goes out as a stream of events, and any other as JSON.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = respond(self.rfile.read(int(self.headers["Content-Length"])))
            content_type, text = "application/json", json.dumps(reply)
            if isinstance(reply, list):
                content_type = "text/event-stream"
                text = "".join(f"data: {json.dumps(event)}\n\n" for event in reply)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def scripted_model(vendor, *turns):
    """Play model turns, each a list of (name, arguments), and answer 400 where the vendor would."""

    def respond(body):
        try:
            return 200, step(json.loads(body, object_hook=vendor.respell))
        except Exception:
            return 400, {"error": {"message": traceback.format_exc()}}

    def step(request):
        vendor.check(request["tools"])
        server.schemas, history = vendor.schemas(request["tools"]), request[vendor.history]
        if server.calls:
            server.results.append(vendor.seen(history[server.length :]))
            assert [seen.id for seen in server.results[-1]] == [id for id, _, _ in server.calls]
        number, server.length = len(server.results), len(history)
        turn = turns[number] if number < len(turns) else []
        turn = turn(server.results) if callable(turn) else turn
        server.calls = [(f"call_{number}_{position}", *call) for position, call in enumerate(turn)]
        return vendor.reply(server.calls)

    with mock_api(respond) as server:
        server.calls, server.results = [], []
        yield server


def run_example(name, server, *words, **options):
    """An example program, with every SDK pointed at the scripted model."""
    url = f"http://127.0.0.1:{server.server_port}"
    env = {key: os.environ[key] for key in os.environ if key in ("PATH", "HOME") or key.startswith("XDG_")}
    env |= dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"], url)
    env |= dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"], "scripted")
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *words]
    options.setdefault("input", "")
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done
