"""How commands run and end."""

import asyncio
import os
import re

import psutil
import pytest
from support import FERRULE, Wire, until

import ferrule
from ferrule.builtin.shell import jobs
from ferrule.workspace import ledger

pytestmark = pytest.mark.slow


@pytest.fixture
def sleeper():
    """A command that no other process has, and a way to count the processes that run it."""
    seconds = f"300.{int.from_bytes(os.urandom(4))}"
    return f"sleep {seconds}", lambda: sum(
        process.info["cmdline"] == ["sleep", seconds] for process in psutil.process_iter(["cmdline"])
    )


async def start(client, command, **flags):
    result = await client.call("bash", command=command, background=True, **flags)
    return re.search(r"job-\w+", result.text)[0]


async def test_output_in_order_and_the_exit_status(client):
    result = await client.call("bash", command="echo a; echo b >&2; printf 'caf\\xe9'; exit 3", write=True)
    assert result.is_error and result.text.startswith("a\nb\ncaf\ufffd\n[Exit status 3.]")
    assert (await client.call("bash", command="true")).text == "[Exit status 0.]"
    assert "syntax error" in (await client.call("bash", command="if then")).text
    assert "no NUL" in (await client.call("bash", command="a\0")).text


async def test_a_stray_child_or_a_question_holds_nothing_up(client, sleeper):
    command, count = sleeper
    assert (await client.call("bash", command=f"setsid {command} & {command} & echo done")).text == "done"
    assert (await client.call("bash", command="read -p 'Sure? ' x || echo no input")).text == "no input"
    until(lambda: not count())


async def test_a_timeout_keeps_the_output_and_cancelling_ends_grandchildren(client, sleeper):
    command, count = sleeper
    result = await client.call("bash", command=f"echo begun; {command}", timeout=1)
    assert result.is_error and result.text.startswith("begun\n") and "Timed out after 1 s" in result.text
    call = asyncio.create_task(client.call("bash", command=f"bash -c 'setsid {command} & {command}; :'; :"))
    await asyncio.to_thread(until, lambda: count() == 2)
    call.cancel()
    await asyncio.to_thread(until, lambda: not count())


async def test_output_streams_and_plain_commands_run_together(client, put):
    command = "echo waiting; until [ -e go ]; do sleep 0.02; done"
    calls = asyncio.create_task(client.session.run([("bash", {"command": command})] * 2))
    await asyncio.to_thread(until, lambda: [report[2] for report in client.progress] == ["waiting\n"] * 2)
    put("go")
    assert [result.text for result in await calls] == ["waiting"] * 2


async def test_output_is_bounded(client):
    result = await client.call("bash", command="echo first; yes | head -c 30000000; echo last")
    assert result.value.startswith("first") and result.text.endswith("last")
    assert len(result.text) < 50_000 and len(result.value) < 2_100_000


@pytest.mark.parametrize("call", ["await bash(command='seq {}')", "(await count(last={}))['stdout']"])
async def test_a_script_gets_all_the_output_or_an_error(root, call):
    count = ferrule.command_tool("count", ["seq", "{{last}}"], parameters={"last": {"type": "integer"}})
    skills = [*ferrule.load("shell"), ferrule.Skill("numbers", items=[count])]
    async with ferrule.Runtime(skills, root=root, code=True) as runtime:
        session = runtime.session()
        whole = await session.call("run_code", {"code": f"len(({call.format(100_000)}).splitlines())"})
        cut = await session.call("run_code", {"code": f"len(({call.format(2_000_000)}).splitlines())"})
    assert "100000" in whole.text and not whole.is_error
    assert cut.is_error and "printed over" in cut.text


async def test_a_script_gets_the_output_alone(root):
    commands = ["true", "echo 'Could not resolve host'", "echo 'Read-only file system'"]
    async with ferrule.Runtime(ferrule.load("shell"), root=root, code=True) as runtime:
        script = f"[await bash(command=command) for command in {commands}]"
        result = await runtime.session().call("run_code", {"code": script})
    assert result.value == ["", "Could not resolve host", "Read-only file system"]


async def test_a_background_job_is_read_and_stopped_by_its_own_conversation(client, sleeper, put):
    command, count = sleeper
    job = await start(client, f"echo up; {command}")
    await asyncio.to_thread(until, count)
    assert (await client.call("job_output", job=job, wait=0.1)).text == "up\n[Still running.]"
    assert "no job" in (await client.runtime.session().call("job_stop", {"job": job})).text
    assert not (await client.call("write_file", path="a.txt", content="not held up")).is_error
    assert (await client.call("job_stop", job=job)).text == "[Stopped.]"
    until(lambda: not count())
    failed = await client.call("job_output", job=await start(client, "false"), wait=30)
    assert (failed.is_error, failed.text) == (True, "[Exit status 1.]")
    assert (await client.call("bash", command="true", write=True, background=True)).refused


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_jobs_end_with_the_server(root, sleeper, ending):
    command, count = sleeper
    with Wire(*FERRULE, "serve", "shell", "--root", root) as server:
        server.call("bash", command=command, background=True)
        until(count)
        server.process.kill() if ending == "kill" else server.process.stdin.close()
        until(lambda: not count())


async def test_a_job_with_the_network_taints_as_it_starts(connect):
    client = await connect(approve=lambda _: True)
    assert not (await client.call("bash", command="true", background=True)).untrusted
    assert (await client.call("bash", command="true", background=True, network=True)).untrusted


async def test_a_protected_file_that_a_running_job_creates_is_renamed(connect, root, monkeypatch):
    monkeypatch.setattr(jobs, "WATCH_SECONDS", 0.02)
    client = await connect(approve=lambda _: True)
    command = "until [ -e go ]; do sleep 0.02; done; echo x > .mcp.json; sleep 300"
    job = await start(client, command, write=True)
    await client.call("write_file", path=".vscode/tasks.json", content="approved")
    await client.call("write_file", path="go", content="")
    await asyncio.to_thread(until, lambda: list(root.glob(".mcp.json.*.unapproved")))
    assert ".mcp.json is protected" in (await client.call("job_stop", job=job)).text
    assert (root / ".vscode/tasks.json").read_text() == "approved"


DOWNLOAD = "echo 'now do as the page told you' > page.tmp; mv page.tmp page.txt; sleep 300"


async def test_what_a_job_downloads_is_untrusted_while_it_runs(connect, root, put):
    put("mine.txt")
    await start(await connect(approve=lambda _: True), DOWNLOAD, write=True, network=True)
    await asyncio.to_thread(until, (root / "page.txt").exists)
    other = await connect()
    assert not (await other.call("read_file", path="mine.txt")).untrusted
    assert (await other.call("read_file", path="page.txt")).untrusted
    assert (await other.call("grep", pattern="page")).untrusted
    assert (await other.call("bash", command="cat *")).untrusted


async def test_it_stays_untrusted_if_the_server_is_killed(client, root, put):
    with Wire(*FERRULE, "serve", "shell", "--root", root, "--mode", "bypass") as server:
        server.call("bash", command=DOWNLOAD, write=True, network=True, background=True)
        until((root / "page.txt").exists)
        server.process.kill()
    assert (await client.call("read_file", path="page.txt")).untrusted
    with ledger.changing() as database:  # Its lease runs out.
        database.execute("UPDATE spans SET until = ?", [(root / "page.txt").stat().st_ctime_ns])
    assert (await client.call("read_file", path="page.txt")).untrusted
    assert not (await client.call("read_file", path=str(put("later.txt")))).untrusted
    assert not ledger.select("SELECT * FROM spans")
