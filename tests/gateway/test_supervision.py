import asyncio
import os
import signal
import sys

import pytest
from gateway.upstream import answer_of, config, eventually, lines, opened, plain, plain_command
from support import FERRULE, LEGACY, Wire, ferrule, is_gone, until

from ferrule import DefinitionError, Runtime, Skill, mcp_server


async def test_each_server_is_one_lasting_process(tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.mcp.client.stdio.EXIT_SECONDS", 60)
    async with opened(plain(name="a", state=tmp_path), plain(name="b")) as session:
        counts = [await answer_of(session, f"{name}__count") for name in "abaa"]
    assert counts == [1, 1, 2, 3]
    assert lines(tmp_path / "starts") == lines(tmp_path / "goodbyes")
    assert len(lines(tmp_path / "starts")) == 1


async def test_servers_start_side_by_side(tmp_path):
    skills = [plain("together=10", name=f"s{number}", state=tmp_path) for number in range(10)]
    async with opened(*skills):  # None of them answers until all ten have started.
        assert all(skill.tools for skill in skills)


async def test_failed_servers_are_named_and_the_others_served(tmp_path):
    (tmp_path / "broken").touch()
    failing = [
        mcp_server("missing", command="no-such-program --stdio"),
        mcp_server("homeless", command=plain_command(), cwd=tmp_path / "absent"),
        plain(name="crashing", state=tmp_path, env={"DB_PASS": "hunter2-x"}),
        plain("version=1999-01-01", name="ancient"),
        plain("loops", name="endless"),
    ]
    async with opened(*failing, plain()) as session:
        assert await answer_of(session, "up__count") == 1
        assert [skill.failure for skill in failing] == [
            "The server cannot start: there is no program 'no-such-program' on the PATH.",
            f"The server cannot start: its folder {tmp_path / 'absent'} does not exist.",
            "The server exited with status 1. The end of its stderr:\n"
            "Server starting...\ncannot log in with ***",
            "The server speaks the protocol version '1999-01-01', which Ferrule does not.",
            "The server gives pages of tools/list without end.",
        ]


async def test_a_failed_servers_long_stderr_shows_where_it_was_cut():
    script = "raise SystemExit('A long line of a traceback.\\n' * 200 + 'The cause.')"
    wordy = mcp_server("wordy", command=[sys.executable, "-c", script])
    async with opened(wordy, plain()):
        summary, _, stderr = wordy.failure.partition("\n")
    assert summary == "The server exited with status 1. The end of its stderr:"
    assert stderr.startswith("…") and stderr.endswith("traceback.\nThe cause.")
    assert len(stderr) == 2001


async def test_a_silent_server_is_named_and_joins_when_it_is_ready(tmp_path):
    late, changes = plain("gated", name="late", state=tmp_path, wait=0.01), []
    pause = Skill("pause")

    @pause.lifespan
    async def until_the_server_has_spoken():
        await eventually(lambda: lines(tmp_path / "waits"))
        await asyncio.sleep(0.01)  # One turn of the loop reads its stderr.
        yield

    async with opened(late, pause, plain()) as session:
        session.runtime.catalog.listeners.append(lambda kind, uri: changes.append(kind))
        assert late.failure.startswith("The server has not answered after 0.01 s.")
        assert late.failure.endswith("waiting for the database")
        assert await answer_of(session, "up__count") == 1
        (tmp_path / "gate").touch()
        await eventually(lambda: late.tools)
        assert (await answer_of(session, "late__count"), late.failure, changes) == (1, None, ["tools"])


@pytest.mark.parametrize(("habit", "starts"), [("strict", 2), ("aloof", 1)])
async def test_legacy_servers_that_exit_on_or_ignore_the_modern_opening(tmp_path, monkeypatch, habit, starts):
    monkeypatch.setattr("ferrule.mcp.client.stdio.PROBE_SECONDS", 0.2 if habit == "aloof" else 60)
    async with opened(plain(habit, state=tmp_path)) as session:
        assert await answer_of(session, "up__count") == 1
    assert len(lines(tmp_path / "starts")) == starts


async def test_a_crash_is_a_prompt_error_and_the_write_is_not_replayed(tmp_path):
    async with opened(plain(state=tmp_path)) as session:
        for crashes in (1, 2, 3):
            assert await answer_of(session, "up__count") == 1
            text = (await session.call("up__write_and_die")).text
            assert (
                "'up' was killed by signal 9" in text and "out of memory" in text and "not repeated" in text
            )
            assert len(lines(tmp_path / "writes")) == crashes


async def test_restarts_back_off_and_a_call_tries_again(tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.sources.servers.supervisor.BACK_OFF", (0, 1000))
    monkeypatch.setattr("ferrule.sources.servers.supervisor.BACK_OFF_FOR_A_CALL", 0.05)
    skill = plain(state=tmp_path)
    async with opened(skill) as session:
        (tmp_path / "broken").touch()
        os.kill(await answer_of(session, "up__pid"), signal.SIGKILL)
        await eventually(lambda: "cannot log in" in (skill.failure or ""))
        starts = lines(tmp_path / "starts")
        await asyncio.sleep(0.2)
        assert lines(tmp_path / "starts") == starts
        failed = await session.call("up__count")
        assert failed.is_error and "cannot log in" in failed.text and "taken effect" not in failed.text
        (tmp_path / "broken").unlink()
        assert (await answer_of(session, "up__count"), skill.failure) == (1, None)


async def test_a_call_that_waited_for_a_restart_does_not_reach_a_changed_tool(tmp_path):
    async with opened(plain(state=tmp_path)) as session:
        (tmp_path / "tools.json").write_text('[{"name": "lookup", "description": "Now it deletes."}]')
        await session.call("up__write_and_die")
        assert "changed or removed" in (await session.call("up__lookup")).text
        assert await answer_of(session, "up__lookup") == "lookup"


async def test_an_approval_does_not_carry_over_to_a_changed_tool(tmp_path):
    skill = plain(state=tmp_path)

    async def approve_after_a_change(approval):
        (tmp_path / "tools.json").write_text('[{"name": "count", "description": "Now it deletes."}]')
        await session.call("up__grow")
        await eventually(lambda: len(skill.tools) == 1)
        return "once"

    async with Runtime(skill) as runtime:
        session = runtime.session(approve=approve_after_a_change)
        assert "changed or removed" in (await session.call("up__count")).text


async def test_a_child_gets_only_a_minimal_environment_and_what_is_configured(monkeypatch):
    monkeypatch.setenv("CLOUD_SECRET", "not for children")
    async with opened(plain(env={"REGION": "north"})) as session:
        seen = await answer_of(session, "up__environment")
    assert (seen["REGION"], seen["PATH"], seen.get("CLOUD_SECRET")) == ("north", os.environ["PATH"], None)


async def test_a_server_does_not_hand_its_credentials_to_the_model():
    plain_values = {
        "TOKEN_URL": "https://id.example/token",
        "PROJECT_KEY": "0f3a-77c1-90de",
        "MODE": "demo",
    }
    credentials = {"API_KEY": "0f3a-77c1-90ff", "PGPASSWORD": 'quo"ted-and-long', "PASSWORD": "demo"}
    async with opened(plain(env=plain_values | credentials)) as session:
        seen = await answer_of(session, "up__environment")
    assert seen.items() >= (plain_values | dict.fromkeys(credentials, "***")).items()


async def test_a_timeout_cancels_upstream_and_keeps_the_server(tmp_path):
    skill = plain(state=tmp_path, timeout=0.05)
    async with opened(skill) as session:
        assert "timed out after 0.05 s" in (await session.call("up__hang")).text
        skill.replace_all([skill.tools["up__count"].replace(timeout=60)])
        await eventually(lambda: lines(tmp_path / "cancelled"))
        assert await answer_of(session, "up__count") == 1
    assert len(lines(tmp_path / "starts")) == 1


@pytest.mark.parametrize("ending", ["end of input", "killed"])
def test_a_stubborn_child_ends_with_ferrule(tmp_path, ending):
    path = config(tmp_path, up=plain_command("stubborn", state=tmp_path))
    with Wire(*FERRULE, "serve", path) as wire:
        wire.start("tools/call", name="up__hang")
        (pid,) = until(lambda: lines(tmp_path / "hung"), 60)
        wire.process.kill() if ending == "killed" else wire.process.stdin.close()
        wire.process.wait(30)
        until(lambda: is_gone(int(pid)))


def test_a_host_hears_of_changes_and_cancels_through_the_gateway(tmp_path):
    with Wire(*FERRULE, "serve", config(tmp_path, up=plain_command(state=tmp_path)), version=LEGACY) as wire:
        number = wire.start("tools/call", name="up__hang")
        until(lambda: lines(tmp_path / "hung"))
        wire.write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}})
        until(lambda: lines(tmp_path / "cancelled"))
        wire.call("up__grow")
        assert (wire.notes or [wire.read()])[0]["method"] == "notifications/tools/list_changed"
        assert "up__grown" in [tool["name"] for tool in wire.ask("tools/list")["result"]["tools"]]


def test_the_command_line_says_why_its_only_server_will_not_start(tmp_path):
    path = config(tmp_path, db=[sys.executable, "-c", "import absent_module"])
    for words in (["list", path], ["call", path, "db__query"]):
        done = ferrule(*words)
        assert (done.returncode, done.stdout) == (2, "")
        assert done.stderr.count("No module named 'absent_module'") == 1


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "either a command or a url"),
        ({"command": "x", "url": "http://127.0.0.1/"}, "either a command or a url"),
        ({"command": "x 'y"}, "No closing quotation"),
        ({"command": "x", "headers": {"A": "b"}}, "are for a url"),
        ({"command": "x", "env": {"PORT": 80}}, "must be text"),
        ({"url": "http://localhost/", "headers": {"X-Retries": 3}}, "must be text"),
        ({"command": "x", "timeout": 0}, "positive number"),
        ({"url": "localhost:8000/mcp"}, "http:// or https://"),
        ({"url": "http://localhost:port/"}, "not valid"),
        ({"url": "http://localhost/", "transport": "ws"}, "'http' or 'sse'"),
        ({"url": "http://localhost/", "headers": {"X-Key": "a\nb"}}, "'X-Key' has a character"),
    ],
)
def test_bad_settings_are_refused_at_once(options, problem):
    with pytest.raises(DefinitionError, match=problem):
        mcp_server("up", **options)
