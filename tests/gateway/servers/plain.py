"""A legacy stdio server with no SDK, which starts quickly and has the habits that real ones have.

Its words choose habits. `state=FOLDER` is where it notes starts and writes, and looks for `tools.json`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

habits = dict(word.partition("=")[::2] for word in sys.argv[1:])
state = Path(habits.get("state", os.devnull))
READS = {"annotations": {"readOnlyHint": True}}
NAMES = "environment pid lookup hang ask reply refuse grow huge raw freeze offered arguments flood"
TOOLS = [{"name": name, "inputSchema": {"type": "object"}, **READS} for name in NAMES.split()]
TOOLS += [{"name": name, "inputSchema": {"type": "object"}} for name in ("count", "write_and_die")]
count, asking, host = 0, {}, {}


def note(name, text=""):
    if state.is_dir():
        with (state / name).open("a") as file:
            print(text or os.getpid(), file=file)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def say(id, value):
    send(result={"content": [{"type": "text", "text": json.dumps(value)}]}, id=id)


def call(id, name, arguments):
    global count
    if name == "count":
        count += 1
        say(id, count)
    elif name == "write_and_die":
        note("writes")
        print("out of memory", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    elif name == "hang":
        note("hung")
    elif name == "ask":
        asking[f"q{id}"] = id
        send(id=f"q{id}", **arguments)
    elif name == "reply":
        send(result=arguments, id=id)
    elif name == "refuse":
        send(error=arguments, id=id)
    elif name == "grow":
        TOOLS.append({"name": "grown", "inputSchema": {"type": "object"}})
        send(method="notifications/tools/list_changed")
        say(id, "grown")
    elif name == "huge":
        say(id, "x" * 33 * 2**20)
    elif name == "raw":
        os.write(1, arguments["text"].replace("ID", str(id)).encode("latin-1"))
    elif name == "freeze":
        if arguments.get("close"):
            os.close(1)
        time.sleep(1000)
    elif name == "flood":
        say(id, "flooding")
        while True:
            print(arguments["line"])
    else:
        facts = {"environment": dict(os.environ), "pid": os.getpid(), "offered": host, "arguments": sys.argv}
        say(id, facts.get(name, habits.get("label", name)))


def resources(id, action, uri):
    uris = habits["resources"].split()
    if action == "list" and uris == ["broken"]:
        send(id=id, error={"code": -32603, "message": "the index is corrupt"})
    elif action == "list":
        send(
            id=id, result={"resources": [{"name": "it", "uri": known} for known in uris if "{" not in known]}
        )
    elif action == "templates/list":
        templates = [{"name": "it", "uriTemplate": known} for known in uris if "{" in known]
        send(id=id, result={"resourceTemplates": templates})
    elif action == "read":
        send(id=id, result={"contents": [{"uri": uri, "text": habits["label"], "mimeType": "text/csv"}]})
    else:
        note(action, uri)
        send(id=id, result={})
        if action == "subscribe":
            send(method="notifications/resources/updated", params={"uri": uri})


def handle(id, method, params):
    if method == "initialize":
        offered = {"tools": {"listChanged": True}}
        offered |= {"resources": {"subscribe": True}, "completions": {}} if "resources" in habits else {}
        host.update(params["capabilities"])
        hello = {"protocolVersion": habits.get("version", "2025-06-18"), "capabilities": offered}
        if (state / "instructions").exists():
            hello["instructions"] = (state / "instructions").read_text()
        send(id=id, result=hello)
    elif method == "tools/list" and "endless" in habits:
        send(id=id, result={"tools": [{"name": "it", "description": "d" * 2**20}], "nextCursor": str(id)})
    elif method == "tools/list":
        tools = json.loads((state / "tools.json").read_text()) if (state / "tools.json").exists() else TOOLS
        start = 0 if "loops" in habits else int(params.get("cursor", 0))
        more = {"nextCursor": str(start + 5)} if tools[start + 5 :] else {}
        send(id=id, result={"tools": tools[start : start + 5], **more})
        if "restless" in habits:
            note("lists")
            send(method="notifications/tools/list_changed")
    elif method == "tools/call":
        call(id, params["name"], params["arguments"])
    elif method.startswith("resources/"):
        resources(id, method.removeprefix("resources/"), params.get("uri"))
    elif method == "completion/complete":
        send(id=id, result={"completion": {"values": [habits["label"]]}})
    elif method == "notifications/cancelled":
        note("cancelled", str(params["requestId"]))
    elif method == "server/discover" and "strict" in habits:
        sys.exit("expected initialize")
    elif id is not None and "aloof" not in habits:
        send(id=id, error={"code": -32601, "message": "Method not found"})


note("starts")
print("Server starting...", flush=True)
if "stubborn" in habits:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "gated" in habits:
    print("waiting for the database", file=sys.stderr, flush=True)
    note("waits")
    while not (state / "gate").exists():
        time.sleep(0.02)
if (state / "broken").exists():
    sys.exit(f"cannot log in with {os.environ.get('DB_PASS')}")
while "together" in habits and len((state / "starts").read_text().split()) < int(habits["together"]):
    time.sleep(0.02)
for line in sys.stdin:
    message = json.loads(line)
    if "method" in message:
        handle(message.get("id"), message["method"], message.get("params") or {})
    else:
        say(asking.pop(message["id"]), message.get("result", message.get("error")))
note("goodbyes")
while "stubborn" in habits:
    time.sleep(1)
