"""A sandbox that is set up in advance behaves like a new one."""

import asyncio
import gc
import os

import psutil
import pytest
from commands.test_confinement import backend  # noqa: F401
from files.conftest import put, root  # noqa: F401
from support import until

import ferrule
from ferrule import Parameter, Runtime, Skill, command_tool
from ferrule.system.sandbox import standby
from ferrule.testing import Client

pytestmark = pytest.mark.slow


def waiting_shells():
    shells = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.cmdline()[:2] == ["/bin/bash", "-pc"]:
                shells.append(process)
        except psutil.Error:
            continue
    return shells


def sh_tool():
    parameters = {"line": Parameter(), "words": Parameter("array", items=Parameter(), required=False)}
    command = ["sh", "-c", "{{line}}", "--", "{{words}}"]
    return command_tool("sh", command, parameters=parameters, allow_options=["line"], sandbox={"read": ["."]})


@pytest.fixture(params=["the shell", "a command tool"])
async def run(request, root, monkeypatch):  # noqa: F811
    """Returns a function that runs a line of sh once a sandbox is waiting, after calling `meanwhile`."""
    monkeypatch.setattr(standby, "SETTLED_NS", 0)
    async with Client([*ferrule.load("shell"), Skill("test", items=[sh_tool()])], root=root) as client:

        async def call(line):
            if request.param == "the shell":
                return await client.call("bash", command=line)
            return await client.call("sh", line=line)

        async def run(line, meanwhile=lambda: None):
            for _ in range(2):
                await call("true")
            await asyncio.to_thread(until, waiting_shells)
            meanwhile()
            return await call(line)

        yield run


async def test_a_command_runs_in_the_waiting_sandbox_and_is_confined(run, root, put):  # noqa: F811
    put("a.txt", "open\n")
    put(".env", "hush")
    namespaces = []

    def note_namespace():
        namespaces.append(os.readlink(f"/proc/{waiting_shells()[0].pid}/ns/mnt"))

    line = "readlink /proc/self/ns/mnt; test -c /dev/stdin && cat a.txt .env; touch b; exit 3"
    result = await run(line, note_namespace)
    assert result.text.startswith(f"{namespaces[0]}\nopen\n") and result.is_error
    assert "hush" not in result.text and not (root / "b").exists()


async def test_a_secret_that_was_saved_or_created_meanwhile_is_hidden(run, root, put):  # noqa: F811
    put("a.txt", "open\n")
    secret = put(".env", "old")

    def recreate():
        secret.unlink()
        secret.write_text("hush")

    for change in (lambda: put("draft", "hush").replace(secret), recreate, lambda: put("new.key", "hush")):
        result = await run("cat a.txt .env new.key", change)
        assert "open" in result.text and "hush" not in result.text


async def test_an_unused_sandbox_ends(run, monkeypatch):
    await run("true", lambda: monkeypatch.setattr(standby, "IDLE_SECONDS", 0))
    await asyncio.to_thread(until, lambda: not waiting_shells())


async def test_arguments_arrive_as_they_are(root):  # noqa: F811
    async with Client(Skill("test", items=[sh_tool()]), root=root) as client:
        for words in [["a"], ["b"], ["", "'\"\\", "$(touch x) *", "é\n\x01\x7f", "-n"], ["x" * 50_000]]:
            result = await client.call("sh", line='printf "%s\\0" "$@"', words=words)
            assert result.value["stdout"].split("\0")[:-1] == words


def test_a_waiting_sandbox_ends_with_the_runtime(root):  # noqa: F811
    with Runtime([*ferrule.load("shell"), Skill("test", items=[sh_tool()])], root=root) as runtime:
        session = runtime.session()
        for _ in range(2):
            session.call_sync("sh", {"line": "true"})
            session.call_sync("bash", {"command": "true"})
        until(lambda: len(waiting_shells()) == 2)
    until(lambda: not waiting_shells())
    gc.collect()  # A task or a pipe that was left behind would warn now.
