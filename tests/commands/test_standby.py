"""A sandbox that is set up in advance behaves like a new one."""

import asyncio
import gc
import os
import shutil

import psutil
import pytest
from commands.test_confinement import backend  # noqa: F401
from files.conftest import put, root  # noqa: F401
from support import until

import ferrule
from ferrule import Parameter, Policy, Runtime, Skill, command_tool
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


def sh_tool(name="sh", access="read", folder=".", **options):
    parameters = {"line": Parameter(), "words": Parameter("array", items=Parameter(), required=False)}
    command = ["sh", "-c", "{{line}}", "--", "{{words}}"]
    sandbox = {access: [str(folder)]}
    return command_tool(
        name, command, parameters=parameters, allow_options=["line"], sandbox=sandbox, **options
    )


@pytest.fixture(params=["the shell", "a command tool"])
async def run(request, root, monkeypatch):  # noqa: F811
    """Returns a function that runs a line of sh once a sandbox is waiting, after calling `meanwhile`."""
    monkeypatch.setattr(standby, "SETTLED_NS", 0)
    (root / "build").mkdir()
    tools = [sh_tool(), sh_tool("write", "write"), sh_tool("build", folder=root, cwd=root / "build")]
    skills = [*ferrule.load("shell"), Skill("test", items=tools)]
    async with Client(skills, root=root, policy=Policy("bypass")) as client:

        async def call(line, write=False, cwd="."):
            if request.param == "the shell":
                return await client.call("bash", command=line, write=write, cwd=cwd)
            if cwd == "build":
                return await client.call("build", line=line)
            return await client.call("write" if write else "sh", line=line)

        async def run(line, meanwhile=lambda: None, **options):
            for _ in range(3):  # The first creates the caches.
                await call("true", **options)
            await asyncio.to_thread(until, waiting_shells)
            meanwhile()
            return await call(line, **options)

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


@pytest.mark.parametrize("reuses_inode", [False, True])
async def test_a_secret_stays_hidden_when_a_folder_above_it_is_replaced(run, root, put, reuses_inode):  # noqa: F811
    put("a/b/.env", "hush")
    put("a/b/c.txt", "open\n")

    def replace_folder():
        (root / "a/b").rename(root / "b")
        if reuses_inode:
            (root / "a").rmdir()
        else:
            (root / "a").rename(root / "old")
        (root / "a").mkdir()
        (root / "b").rename(root / "a/b")

    result = await run("cat a/b/c.txt a/b/.env", replace_folder, write=True)
    assert "open" in result.text and "hush" not in result.text


async def test_a_command_starts_in_the_folder_that_has_its_path_now(run, root, put):  # noqa: F811
    put("build/a.txt", "old")

    def rebuild():
        shutil.rmtree(root / "build")
        put("build/a.txt", "new")

    assert (await run("cat a.txt", rebuild, cwd="build")).text == "new"


async def test_a_command_can_use_its_cache_after_the_user_deleted_it(root, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(standby, "SETTLED_NS", 0)
    async with Client(Skill("test", items=[sh_tool()]), root=root) as client:
        for _ in range(3):
            await client.call("sh", line="true")
        await asyncio.to_thread(until, waiting_shells)
        shutil.rmtree(tmp_path / "cache/ferrule/sandboxes")
        result = await client.call("sh", line="echo kept > ~/.cache/a && cat ~/.cache/a")
        assert result.value["stdout"] == "kept\n", result.text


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
        for _ in range(3):
            session.call_sync("sh", {"line": "true"})
            session.call_sync("bash", {"command": "true"})
        until(lambda: len(waiting_shells()) == 2)
    until(lambda: not waiting_shells())
    gc.collect()  # A task or a pipe that was left behind would warn now.
