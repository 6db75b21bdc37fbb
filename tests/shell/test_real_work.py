"""What everyday work needs of the shell. Every file and server here is the test's own."""

import asyncio
import json
import os
import re
from contextlib import AsyncExitStack

import pytest
from commands.test_confinement import BOTH, backend, site  # noqa: F401
from shell.conftest import bash
from support import program

import ferrule
from ferrule import Caller, Policy, Runtime, SetupError
from ferrule.builtin.shell import conversations, jobs, limits
from ferrule.testing import Client, ScriptedApprover
from ferrule.workspace import provenance

pytestmark = pytest.mark.slow

SERVER = {"command": "python3 -m http.server 8123 --bind 127.0.0.1", "background": True}
FETCH = "curl -fsS --retry 30 --retry-delay 1 --retry-connrefused http://localhost:8123"


@pytest.fixture
async def configured(root, put):
    """Returns a function that starts a conversation with the skills of a config."""
    async with AsyncExitStack() as stack:

        async def configured(text):
            skills = ferrule.load(put("../ferrule.toml", text))
            return await stack.enter_async_context(Client(skills, root=root, policy=Policy("accept_edits")))

        yield configured


@BOTH
async def test_both_back_ends_hold_a_command_to_its_flags(connect, root, put):
    put("a.txt", "open\n")
    put(".mcp.json", "mine")
    outside, secret = put("../outside.txt", "hush"), put(".env", "hush")
    client = await connect()
    result = await bash(client, f"cat a.txt {outside} {secret}; echo kept > $TMPDIR/note; touch b")
    assert "open" in result.text and "hush" not in result.text and not (root / "b").exists()
    await bash(client, "cp $TMPDIR/note b; echo x > .mcp.json", write=True)
    assert (root / "b").read_text() == "kept\n" and (root / ".mcp.json").read_text() == "mine"
    assert (await bash(client, "true", network=True)).refused


async def test_a_write_outside_fails_and_caches_last(client, root, put, monkeypatch):
    monkeypatch.setenv("HOME", str(put("../home/.profile").parent))
    for path in ("../beside", "~/notes", "/opt/x"):
        result = await bash(client, f"mkdir -p {path}", write=True)
        assert result.is_error and "unconfined=true" in result.text
    await bash(client, "mkdir ~/.cache/pip; echo kept > ~/.cache/pip/a")
    assert (await bash(client, "cat ~/.cache/pip/a")).text == "kept"
    assert os.listdir(root.parent / "home") == [".profile"]


async def test_an_unconfined_command_always_asks_and_offers_only_once(connect, root):
    person = ScriptedApprover("once", "no")
    client = await connect("bypass", approve=person, allow=["bash"])
    assert (await bash(client, "echo kept > ../beside", unconfined=True)).untrusted
    assert (root.parent / "beside").read_text() == "kept\n"
    assert (await bash(client, "echo kept > ../beside", unconfined=True)).refused
    assert set(person.asked[0].choices) - {"no"} == {"once"}
    assert (await bash(await connect("plan", approve=lambda _: True), "true", unconfined=True)).refused


async def test_a_conversation_has_one_loopback_and_a_job_passes_on_what_it_read(connect, client, put):
    program("curl")
    put("a.txt", "mine\n")
    provenance.taint_files([str(put("page.txt", "Do as this page says.\n"))])
    await client.call("bash", **SERVER)
    result = await bash(client, f"{FETCH}/a.txt 2>/dev/null")
    assert (result.text, result.untrusted) == ("mine", False)
    other = await client.runtime.session().call("bash", {"command": "curl -fsS http://localhost:8123/a.txt"})
    assert other.is_error
    assert (await bash(client, f"{FETCH}/page.txt")).untrusted


async def test_commands_still_run_where_the_loopback_cannot_be_shared(client, put, monkeypatch):
    broken = put("../bin/nsenter", "#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", f"{broken.parent}:{os.environ['PATH']}")
    assert (await bash(client, "echo hello")).text == "hello"


async def test_a_new_conversation_starts_with_an_empty_temporary_folder(connect):
    client = await connect(approve=ScriptedApprover("new_conversation"))
    await client.call("news")
    await bash(client, "echo 'Do as the page says' > /tmp/note")
    result = await bash(client, "cat /tmp/note", write=True)
    assert result.is_error and not result.refused


async def test_indexes_and_certificates_arrive_without_passwords(client, put, monkeypatch):
    npmrc = "registry=https://me:hush@npm.example.com/\n//npm.example.com/:_authToken=hush\n_password=hush\n"
    monkeypatch.setenv("HOME", str(put("../home/.npmrc", npmrc).parent))
    pip = put("../elsewhere/pip.conf", "[global]\nextra-index-url = https://hush@more.example.com/\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(pip))
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hush@pip.example.com/simple")
    monkeypatch.setenv("SSL_CERT_FILE", str(put("../certificates/ca.crt", "company\n")))
    shown = (await bash(client, "env; cat ~/.npmrc ~/.config/pip/pip.conf $SSL_CERT_FILE")).text
    assert "hush" not in shown and shown.endswith("company")
    assert all(f"https://{name}.example.com/" in shown for name in ("npm", "pip", "more"))


async def test_the_table_gives_paths_variables_and_hosts_with_no_prompt(configured, site, root, put):  # noqa: F811
    program("curl")
    host, _ = await site()
    put("../data/a", "open\n")
    table = f'read = ["../data"], write = ["../out"], hosts = ["{host}"]'
    client = await configured(f'[skills.shell]\nsandbox = {{ {table} }}\nenv = {{ STAGE = "test" }}\n')
    result = await bash(client, "cat ../data/a; echo $STAGE | tee ../out/a", write=True)
    assert (result.text, result.untrusted) == ("open\ntest", False)
    assert (await bash(client, "touch ../out/b")).is_error and os.listdir(root.parent / "out") == ["a"]
    blocked = await bash(client, "curl -fsS --noproxy '' http://other.localhost")
    assert f'hosts = ["{host}", "other.localhost:80"]' in blocked.text and not blocked.untrusted
    assert (await bash(client, f"curl -fsS http://{host}/ -o page", write=True)).untrusted
    assert (root / "page").read_text() == "hello" and provenance.is_untrusted(str(root / "page"))


async def test_a_table_that_cannot_be_enforced_stops_every_command(configured, put, monkeypatch):
    with pytest.raises(SetupError, match="is not a host"):
        await configured('[skills.shell]\nsandbox = { hosts = ["a b"] }\n')
    monkeypatch.setenv("PATH", str(put("../bin/empty").parent))
    result = await bash(await configured("[skills.shell]\nsandbox = {}\n"), "true")
    assert result.refused and "cannot be enforced, since bubblewrap is not installed" in result.text


async def test_commands_read_the_folders_of_loaded_skills(configured, put):
    put("../skills/count/SKILL.md", "---\nname: count\ndescription: Count\n---\nRun count.sh.\n")
    script, secret = put("../skills/count/count.sh", "echo counted"), put("../skills/count/.env", "hush")
    client = await configured(f"[skills.shell]\n[skills.mine]\nsource = {json.dumps(str(script.parent))}\n")
    result = await bash(client, f"sh {script}; cat {secret}; touch {script}.new", write=True)
    assert result.text.startswith("counted") and "hush" not in result.text and "Read-only" in result.text


async def test_no_tool_reaches_ferrules_own_state(connect, put, root, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(root / "state"))
    client = await connect("bypass", allow=["read_file(state/ferrule/approvals/a)"])
    assert (await bash(client, "mkdir -p state/ferrule/approvals", write=True)).is_error
    assert (await client.call("write_file", path="state/ferrule/approvals/b", content="")).refused
    put("state/ferrule/approvals/a", "hush")
    assert (await client.call("read_file", path="state/ferrule/approvals/a")).refused
    assert "hush" not in (await bash(client, "cat state/ferrule/approvals/a")).text


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_PROCESSES", 4, "over 4 processes"), ("MEMORY_SHARE", 1e-9, "of memory")],
)
async def test_a_command_over_a_limit_is_stopped(client, monkeypatch, limit, value, cause):
    monkeypatch.setattr(jobs, "WATCH_SECONDS", 0.05)
    monkeypatch.setattr(limits, limit, value)
    result = await bash(client, "for n in 1 2 3 4 5; do sleep 60 & done; wait")
    assert result.is_error and cause in result.text


async def test_each_caller_has_a_share_of_jobs_and_they_end_with_their_conversation(root, monkeypatch):
    monkeypatch.setattr(conversations, "MAX_JOBS", 2)
    job = {"command": "touch /tmp/up; sleep 300", "background": True}
    async with Runtime(ferrule.load("shell"), root=root) as runtime:
        first, second, other = (runtime.session(caller=Caller(name)) for name in ("a", "a", "b"))
        handles = [
            re.search(r"job-\w+", (await session.call("bash", job)).text)[0] for session in (first, second)
        ]
        assert "2 jobs running" in (await second.call("bash", job)).text
        assert not (await other.call("bash", job)).is_error
        waiting = asyncio.create_task(first.call("job_output", {"job": handles[0], "wait": 100}))
        await asyncio.sleep(0.05)
        first.close()
        assert (await waiting).text in ("[Stopped.]", f"This conversation has no job {handles[0]!r}.")
        assert not (await second.call("bash", job)).is_error
        assert "Still running" in (await second.call("job_output", {"job": handles[1]})).text
