"""`ferrule approve` and `ferrule grants`, against real servers whose clients have no forms."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import httpx2
import pytest
from mcp_server.web import call, text
from service.postgres import postgres
from support import FERRULE, LEGACY, Wire, ferrule, serving

from ferrule import Runtime, load
from ferrule.runtime.store import sql

pytestmark = pytest.mark.slow
NOTES = """
from ferrule import Skill, ask

notes, web = Skill("notes"), Skill("web")
notes.tool(lambda title: "deleted", name="delete", permission=lambda *_: ask("it deletes"))
notes.tool(lambda: "added", name="add")
web.tool(lambda: "page", name="fetch", read_only=True, untrusted=True)
"""


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.py").write_text(NOTES)
    return tmp_path / "notes.py"


def at_terminal(*words, typed=""):
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typed.encode())
        return ferrule(*words, input=None, stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)


def waiting(*words):
    return json.loads(ferrule("approve", "--json", *words).stdout)


def said(result):
    return result["content"][0]["text"]


def test_a_person_answers_for_a_host_with_no_forms(notes):
    with Wire(*FERRULE, "serve", notes) as server:
        refusal = said(server.call("delete", title="a"))
        [approval] = waiting()
        assert f"`ferrule approve {approval['id']}`" in refusal and "--allow" not in refusal
        assert (approval["tool"], approval["arguments"]) == ("delete", {"title": "a"})
        assert "needs a terminal" in ferrule("approve", approval["id"], "once").stderr
        assert 'Allow delete(title="a")?' in at_terminal("approve", typed="y\n").stderr
        assert said(server.call("delete", title="a")) == "deleted"
        assert server.call("delete", title="a")["isError"]


def test_a_saved_grant_is_listed_explained_audited_and_revoked(notes, tmp_path):
    words = "call", notes, "delete", "title=a", "--audit", tmp_path / "audit"
    assert ferrule(*words).returncode == 3
    assert at_terminal("approve", waiting()[0]["id"], "tool_always").returncode == 0
    [grant] = json.loads(ferrule("grants", "--json").stdout)
    assert f"allow: it is covered by the saved grant {grant['id']}" in ferrule("explain", *words[1:4]).stdout
    assert ferrule(*words).stdout == "deleted\n"
    assert grant["id"] in json.loads((tmp_path / "audit").read_text().splitlines()[-1])["grant"]
    assert ferrule("grants", "--revoke", grant["id"]).returncode == 0
    assert ferrule(*words).returncode == 3
    assert "No saved grant" in ferrule("grants", "--revoke", grant["id"]).stderr


def test_a_saved_grant_shows_its_command_and_that_it_has_lapsed(notes, tmp_path):
    config = tmp_path / "ferrule.toml"

    def configure(*flags):
        command = [*FERRULE, "serve", str(notes), "--mode", "bypass", *flags]
        config.write_text(f"[skills.up]\ncommand = {json.dumps(command)}\nenv.LOGIN = 'correct-horse'\n")

    def statuses(*sources):
        return [grant["status"] for grant in json.loads(ferrule("grants", "--json", *sources).stdout)]

    configure("--deny", "web_fetch(https://ann:battery@example.com/staple)")
    assert ferrule("call", config, "delete", "title=a").returncode == 3
    assert at_terminal("approve", waiting()[0]["id"], "tool_always").returncode == 0
    listed = ferrule("grants").stdout
    assert f"serve {notes} --mode bypass" in listed
    assert not any(secret in listed for secret in ("horse", "battery", "staple"))
    assert (statuses(), statuses(config), statuses("memory")) == ([None], ["holds"], [])
    configure()
    assert "lapsed" in ferrule("grants", config).stdout.split()
    assert ferrule("call", config, "delete", "title=a").returncode == 3


def test_a_tainted_http_caller_can_start_a_new_conversation(notes):
    with (
        serving(notes, "--token", "ann:first-token") as server,
        httpx2.Client(
            base_url=server.url.removesuffix("/mcp"), headers={"Authorization": "Bearer first-token"}
        ) as client,
    ):
        call(client, "fetch")
        assert "at /console on this server, or to have the server's operator" in text(call(client, "add"))
        assert at_terminal("approve", waiting()[0]["id"], "new_conversation").returncode == 0
        assert text(call(client, "add")) == "added"


@pytest.fixture(params=["sqlite", "postgres"])
def state(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "state.db"
    else:
        with postgres() as database:
            yield database.url


async def test_another_process_answers_through_shared_state(notes, state):
    async with Runtime(load(notes), state=state) as runtime:
        id = (await runtime.session(id="chat").call("delete", {"title": "a"})).approval.id
    assert [approval["id"] for approval in waiting("--state", state)] == [id]
    program = (
        "import ferrule, sys\n"
        "with ferrule.Runtime(state=sys.argv[1]) as runtime:\n"
        "    runtime.wait(runtime.answer(sys.argv[2], 'skill_always'))"
    )
    subprocess.run([sys.executable, "-c", program, state, id], check=True)
    async with Runtime(load(notes), state=state) as runtime:
        for conversation in ("chat", "another"):
            assert (await runtime.session(id=conversation).call("delete", {"title": "a"})).text == "deleted"


async def test_shared_state_keeps_each_caller_to_a_share_of_large_records(state, monkeypatch):
    monkeypatch.setattr(sql, "MAX_CHARACTERS_PER_CALLER", 25_000)
    async with Runtime(state=state) as runtime:
        callers = ["other", "flood", "flood", "flood"]
        records = [runtime.session(caller=caller).conversation.records("result") for caller in callers]
        for record in records:
            await record.put("id", "x" * 10_000)
        assert [bool(await record.get("id")) for record in records] == [True, False, True, True]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_client_that_starts_afresh_for_each_call_can_be_answered(notes, transport):
    def over_stdio(name):
        with Wire(*FERRULE, "serve", notes, version=LEGACY) as server:
            result = server.call(name)
            server.process.stdin.close()
            server.process.wait()
        return said(result)

    def over_http(name):
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
        message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        session = {"Mcp-Session-Id": httpx2.post(server.url, json=message).headers["Mcp-Session-Id"]}
        message |= {"method": "tools/call", "params": {"name": name}}
        response = httpx2.post(server.url, json=message, headers=session)
        httpx2.delete(server.url, headers=session)
        return text(response)

    call_once = over_stdio if transport == "stdio" else over_http
    with serving(notes) if transport == "http" else nullcontext() as server:
        call_once("fetch")
        assert "needs approval" in call_once("add")
        assert at_terminal("approve", waiting()[0]["id"], "once").returncode == 0
        assert call_once("add") == "added"
        assert "needs approval" in call_once("add")


def gateway_config(path, notes, extra=""):
    command = [*FERRULE, "serve", str(notes), "--mode", "bypass"]
    path.parent.mkdir(exist_ok=True)
    policy = '[policy]\nallow = ["console_operator by bo"]\n'
    path.write_text(f"{policy}[skills.up]\ncommand = {json.dumps(command)}\nwait = 60\n{extra}")
    return path


@contextmanager
def bo_at(config, root):
    with (
        serving(config, "--root", root, "--token", "bo:first-token") as server,
        httpx2.Client(
            base_url=server.url.removesuffix("/mcp"),
            headers={"Authorization": "Bearer first-token"},
            timeout=60,
        ) as client,
    ):
        yield client


@pytest.mark.parametrize(("other_config", "other_root"), [("prod.toml", "."), ("staging.toml", "prod")])
def test_a_logged_in_callers_saved_grant_stays_on_its_server(notes, tmp_path, other_config, other_root):
    (tmp_path / "prod").mkdir()
    staging = gateway_config(tmp_path / "staging.toml", notes), tmp_path
    prod = gateway_config(tmp_path / other_config, notes), tmp_path / other_root
    page = {"x-ferrule-console": "1"}
    with bo_at(*staging) as at_staging, bo_at(*prod) as at_prod:
        assert "needs approval" in text(call(at_staging, "up__add"))
        [approval] = waiting()
        assert approval["id"] not in at_prod.get("/console/approvals", headers=page).text
        assert at_terminal("approve", approval["id"], "tool_always").returncode == 0
        [grant] = json.loads(ferrule("grants", "--json").stdout)
        assert "needs approval" in text(call(at_prod, "up__add"))
        assert grant["id"] in at_staging.get("/console/approvals", headers=page).text
        assert grant["id"] not in at_prod.get("/console/approvals", headers=page).text
        assert at_prod.post("/console/revoke", headers=page, data={"id": grant["id"]}).status_code == 400
        assert text(call(at_staging, "up__add")) == "added"
    for (config, root), status in ((staging, "holds"), (prod, "elsewhere")):
        assert status in ferrule("grants", config, "--root", root).stdout.split()
    gateway_config(staging[0], notes, "[skills.memory]\n")
    with bo_at(*staging) as restarted:
        assert text(call(restarted, "up__add")) == "added"


@pytest.mark.parametrize("command", [["grants"], ["install", "codex"]])
def test_a_command_that_starts_no_server_does_not_judge_the_rules_on_its_tools(notes, tmp_path, command):
    config = gateway_config(tmp_path / "ferrule.toml", notes)
    own_file = ["--file", tmp_path / "config.toml"] if "install" in command else []
    ran = ferrule(*command, config, *own_file, "--deny", "up__delete", "--deny", "*__add")
    assert ran.returncode == 0 and "names no tool" not in ran.stderr
