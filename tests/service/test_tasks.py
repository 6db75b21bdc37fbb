"""Tasks on one machine, with no set-up."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from service.clients import (
    FORMS,
    TASKS,
    TOOLS,
    Conversation,
    accepted,
    appended,
    ledger,
    text,
)
from service.postgres import free_port
from support import FERRULE, LEGACY, Wire, ferrule, is_listening, serving, until

from ferrule import DefinitionError, Skill
from ferrule.ext.tasks.folder import FolderClaim
from ferrule.ext.tasks.shares import choose
from ferrule.ext.tasks.table import Row


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    words = "--root", root, "--audit", root / "audit", "--token", "a:first", "--token", "b:second"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(root))
        with serving(TOOLS, *words, "--deny", "once(denied)") as server:
            yield SimpleNamespace(root=root, url=server.url, log=server.log)


@pytest.fixture
def chat(site):
    return Conversation(site.url, TASKS | FORMS, "first")


def audited(site):
    return map(json.loads, (site.root / "audit").read_text().splitlines())


def test_a_handle_comes_at_once_then_progress_then_the_result(site, chat):
    handle = chat.call("once", name="plain", release="go")
    assert (handle["resultType"], handle["status"], handle["ttlMs"]) == ("task", "working", 86_400_000)
    until(lambda: chat.task(handle, "working").get("statusMessage") == "1/2: waiting")
    assert text(chat.call("write", name="meanwhile")) == "written"
    (site.root / "go").touch()
    assert [text(chat.task(handle)["result"])] == ledger(site.root, "plain")
    assert [line["outcome"] for line in audited(site) if line["task"] == handle["taskId"]] == ["queued", "ok"]


def test_a_client_without_the_extension_waits(site):
    assert text(Conversation(site.url, token="first").call("once", name="waited")).isdigit()


def test_a_task_is_validated_judged_and_approved_before_it_is_queued(site, chat):
    assert "name" in text(chat.call("once"))
    assert "deny rule" in text(chat.call("once", name="denied"))
    asked = chat.call("guarded", name="approved")
    assert asked["resultType"] == "input_required" and ledger(site.root, "approved") == []
    assert chat.task(chat.retry(asked, {}, "guarded", name="approved"))["status"] == "completed"
    assert "nobody to ask" in text(Conversation(site.url, TASKS, "first").call("guarded", name="denied"))
    assert (len(ledger(site.root, "approved")), ledger(site.root, "denied")) == (1, [])


def test_a_result_is_bounded_and_fenced_and_taints_whoever_reads_it(site, chat):
    handle, reader = chat.call("crawl", size=20_000), Conversation(site.url, TASKS, "first")
    result = reader.task(handle)["result"]
    assert text(result).startswith("<untrusted-") and len(text(result)) < 50_000
    assert "page" in reader.ask("resources/read", uri=result["content"][-1]["uri"])["contents"][0]["text"]
    assert "after untrusted input from web" in text(reader.call("write", name="tainted"))
    assert text(chat.call("write", name="unread")) == "written"
    chat.task(handle)
    assert chat.call("write", name="tainted")["resultType"] == "input_required"


def test_questions_and_a_nested_approval_come_through_the_task(site, chat):
    handle = chat.call("interview")
    for content in ({"value": "nested"}, {"allow": "once"}):
        asked = chat.task(handle, "input_required")
        assert ledger(site.root, "nested") == []
        chat.ask("tasks/update", taskId=handle["taskId"], inputResponses=accepted(asked, content))
    assert text(chat.task(handle)["result"]) == "false"
    assert len(ledger(site.root, "nested")) == 1


def test_cancelling_and_expiring_stop_the_tool(site, chat):
    cancelled = chat.call("once", name="cancelled", release="never")
    expired = chat.call("brief", name="expired", release="never")
    following = chat.call("alone", name="following")
    until(lambda: ledger(site.root, "cancelled"))
    chat.ask("tasks/cancel", taskId=cancelled["taskId"])
    assert chat.task(cancelled)["status"] == "cancelled"
    until(lambda: ledger(site.root, "stopped-cancelled"))
    assert chat.task(following)["status"] == "completed"
    assert "expired" in chat.ask("tasks/get", taskId=expired["taskId"])["message"]
    # On a busy machine it may expire before it starts.
    assert len(ledger(site.root, "stopped-expired")) == len(ledger(site.root, "expired"))
    assert not [line for line in site.log if "Tasks:" in line]


def test_tasks_run_one_at_a_time_in_order_and_hold_up_nothing_else(site, chat):
    first = chat.call("alone", name="first", release="never")
    stale = chat.call("brief", name="stale")
    words = [str(number) for number in range(10)]
    handles = [chat.call("append", to=chat.id, word=word) for word in words]
    until(lambda: ledger(site.root, "first"))
    assert text(chat.call("write", name="ordinary")) == "written"
    assert chat.task(chat.call("once", name="overlapping"))["status"] == "completed"
    other = Conversation(site.url, TASKS, "first")
    assert appended(site.root, other, [other.call("append", to=other.id, word="other")]) == ["other"]
    until(lambda: "expired" in chat.ask("tasks/get", taskId=stale["taskId"]).get("message", ""))
    assert not (site.root / chat.id).exists()
    chat.ask("tasks/cancel", taskId=first["taskId"])
    assert appended(site.root, chat, handles) == words
    assert ledger(site.root, "stale") == []


def test_tasks_sent_in_one_burst_keep_their_order(tmp_path):
    words = [str(number) for number in range(20)]
    with Wire(*FERRULE, "serve", TOOLS, "--root", tmp_path, capabilities=TASKS) as wire:
        for word in words:
            wire.start("tools/call", name="append", arguments={"to": "words", "word": word})
        last = max((wire.read() for _ in words), key=lambda response: response["id"])["result"]
        until(lambda: "result" in wire.ask("tasks/get", taskId=last["taskId"])["result"])
    assert (tmp_path / "words").read_text().split() == words


def test_log_lines_reach_the_client_and_the_servers_log(site, chat):
    handle = chat.call("chatter", release="chattered")
    line = {"number": 1, "level": "warning", "data": "postgres://app:***@db/x is slow"}
    until(lambda: chat.task(handle, "working")["_meta"].get("ferrule/log") == [line])
    until(lambda: f"Task of chatter: {line['data']}" in "".join(site.log))
    (site.root / "chattered").touch()
    lines = chat.task(handle)["_meta"]["ferrule/log"]
    assert (len(lines), lines[-1]) == (100, {"number": 151, "level": "info", "data": "line 149 \\udcff"})


def test_a_reported_failure_completes_and_a_crash_fails_with_secrets_masked(site, chat):
    reported, crashed = (chat.task(chat.call("fail", how=how)) for how in ("reported", "crashed"))
    assert (reported["status"], reported["result"]["isError"]) == ("completed", True)
    assert (crashed["status"], crashed["error"]["code"]) == ("failed", -32603)
    assert "app:***@db" in text(reported["result"])
    reference = crashed["error"]["message"].removesuffix(".").rpartition(" ")[2]
    until(lambda: f"reference {reference}" in "".join(site.log))
    assert "@db" not in crashed["error"]["message"]


@pytest.mark.parametrize("method", ["tasks/get", "tasks/update", "tasks/cancel"])
def test_a_task_is_its_callers_alone(site, chat, method):
    handle = chat.call("once", name="private", release="never")
    assert Conversation(site.url, TASKS, "second").ask(method, taskId=handle["taskId"])["code"] == -32602
    assert chat.ask(method, taskId="x" * 500)["code"] == -32602
    assert chat.ask("tasks/get", taskId=handle["taskId"])["status"] == "working"
    chat.ask("tasks/cancel", taskId=handle["taskId"])


def test_ferrule_call_follows_a_served_task(site):
    flags = "--header", "Authorization: Bearer first", "--mode", "bypass"
    [name] = [word for word in ferrule("list", site.url, *flags).stdout.split() if word.endswith("__once")]
    run = ferrule("call", site.url, name, "name=followed", *flags)
    assert run.stdout.split() == ledger(site.root, "followed")
    assert [line["outcome"] for line in audited(site) if line["arguments"].get("name") == "followed"] == [
        "queued",
        "ok",
    ]


def test_ferrule_call_shows_a_followed_tasks_log(site):
    flags = "--header", "Authorization: Bearer first", "--mode", "bypass"
    [name] = [word for word in ferrule("list", site.url, *flags).stdout.split() if word.endswith("__chatter")]
    assert ferrule("call", site.url, name, "release=.", *flags).stderr.count("line 149") == 1


@pytest.mark.parametrize("stop", ["kill", "close"])
def test_tasks_outlive_a_stdio_server(tmp_path, stop):
    command = *FERRULE, "serve", TOOLS, "--root", tmp_path
    with Wire(*command, capabilities=TASKS) as wire:
        done = wire.call("crawl")
        handles = [wire.call(tool, name=tool, release="go") for tool in ("once", "again")]
        until(lambda: ledger(tmp_path, "once") and ledger(tmp_path, "again"))
        until(lambda: "result" in wire.ask("tasks/get", taskId=done["taskId"])["result"])
        if stop == "kill":
            wire.process.kill()
        else:
            wire.process.stdin.close()
        wire.process.wait(60)
    (tmp_path / "go").touch()
    with Wire(*command, capabilities=TASKS) as wire:

        def ended(handle):
            task = wire.ask("tasks/get", taskId=handle["taskId"])["result"]
            return task["status"] != "working" and task

        once, again = (until(partial(ended, handle)) for handle in handles)
        assert "interrupted" in once["error"]["message"] and len(ledger(tmp_path, "once")) == 1
        assert text(again["result"]) == str(wire.process.pid)
        assert text(wire.call("write", name="untainted")) == "written"
        assert "page" in text(ended(done)["result"])
        assert "after untrusted input" in text(wire.call("write", name="tainted"))


def test_a_task_that_waited_is_refused_by_a_new_deny_rule(tmp_path):
    command = *FERRULE, "serve", TOOLS, "--root", tmp_path
    with Wire(*command, capabilities=TASKS) as wire:
        handle = wire.call("again", name="again", release="go")
        until(lambda: ledger(tmp_path, "again"))
        wire.process.kill()
    (tmp_path / "go").touch()
    with Wire(*command, "--deny", "again", capabilities=TASKS) as wire:
        result = until(lambda: wire.ask("tasks/get", taskId=handle["taskId"])["result"].get("result"))
    assert "deny rule" in text(result) and len(ledger(tmp_path, "again")) == 1


def test_servers_that_run_side_by_side_keep_their_own_tasks_and_delete_expired_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    source = tmp_path / "quick.py"
    source.write_text(
        "import ferrule, ferrule.ext.tasks.worker as worker\n"
        "worker.EXPIRE_SECONDS = 0.1\n"
        "skill = ferrule.Skill('quick')\n"
        "skill.tool(lambda: 1, name='one', task='required', task_ttl=1)\n"
    )
    command = *FERRULE, "serve", source
    with Wire(*command, capabilities=TASKS) as first:
        assert first.call("one")["resultType"] == "task"
        with Wire(*command, version=LEGACY) as second:
            assert second.ask("tools/call", name="one")["error"]["code"] == -32021
        files = sorted(tmp_path.rglob("state.sqlite"))
        assert len(files) == 2
        with closing(sqlite3.connect(files[0])) as connection:
            until(lambda: connection.execute("SELECT count(*) FROM workflow_status").fetchall() == [(0,)])


def test_task_options_are_checked_and_a_task_has_no_timeout_by_default():
    skill = Skill("test")
    skill.tool(lambda: 1, name="long", task=True)
    skill.tool(lambda: 1, name="short", task=True, timeout=5)
    assert [tool.timeout for tool in skill.tools.values()] == [None, 5]
    with pytest.raises(DefinitionError, match=r"(?s)task must be.*task_ttl must be"):
        skill.tool(lambda: 1, name="wrong", task="optional", task_ttl=0)


def test_the_status_of_an_untrusted_task_taints_whoever_reads_it(site, chat):
    handle = chat.call("crawl", release="never")
    reader = Conversation(site.url, TASKS, "first")
    until(lambda: reader.task(handle, "working").get("statusMessage"))
    assert "after untrusted input" in text(reader.call("write", name="injected"))
    chat.ask("tasks/cancel", taskId=handle["taskId"])


def test_a_poll_writes_the_time_of_untrusted_input_only_if_it_shows_something_new(tmp_path):
    with serving(TOOLS, "--root", tmp_path, "--state", tmp_path / "state.db") as server:
        chat = Conversation(server.url, TASKS)

        def records():
            with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
                return connection.execute("SELECT value FROM ferrule_records").fetchall()

        handle = chat.call("crawl", release="go")
        until(lambda: chat.task(handle, "working").get("statusMessage"))
        after_progress = records()
        chat.task(handle, "working")
        assert records() == after_progress != []
        (tmp_path / "go").touch()
        chat.task(handle)
        assert records() != after_progress


def test_the_log_and_the_question_of_a_cancelled_or_asking_task_taint_whoever_reads_them(site, chat):
    handle = chat.call("gossip")
    for status in ("input_required", "cancelled"):
        reader = Conversation(site.url, TASKS, "first")
        assert "rumour" in str(reader.task(handle, status))
        assert "after untrusted input" in text(reader.call("write", name="injected"))
        chat.ask("tasks/cancel", taskId=handle["taskId"])


def test_a_task_takes_no_answer_from_its_caller_with_other_roles(tmp_path):
    config = tmp_path / "ferrule.toml"
    config.write_text("[auth]\ntokens.ann = { token = 'with-role', roles = ['dev'] }\n")
    with serving(TOOLS, config, "--root", tmp_path, "--token", "ann:without-role") as server:
        chat = Conversation(server.url, TASKS | FORMS, "with-role")
        handle = chat.call("interview")
        asked = chat.task(handle, "input_required")
        update = {"taskId": handle["taskId"], "inputResponses": accepted(asked, {"value": "answered"})}
        assert (
            "other roles"
            in Conversation(server.url, TASKS, "without-role").ask("tasks/update", **update)["message"]
        )
        assert chat.task(handle, "input_required")["inputRequests"] == asked["inputRequests"]
        chat.ask("tasks/update", **update)
        assert "Allow pay" in str(chat.task(handle, "input_required")["inputRequests"])
        chat.ask("tasks/cancel", taskId=handle["taskId"])


def test_free_slots_go_to_the_callers_who_hold_the_fewest_and_a_question_holds_none():
    def rows(owner, count):
        return [Row(f"{owner}-{number}", "skill:jobs", owner) for number in range(count)]

    ann = rows("ann", 200)
    assert choose(ann[64:] + rows("bo", 2), ann[:64], asking=()) == ["bo-0", "bo-1"]
    assert choose(ann[64:], ann[:64], asking={"ann-3"}) == ["ann-64"]
    crowd = [row for owner in "wxyz" for row in rows(owner, 64)]
    assert choose(crowd[:4] + rows("bo", 5), crowd[4:], asking=()) == [f"bo-{number}" for number in range(4)]
    assert choose(rows("bo", 5), crowd, asking=()) == ["bo-0"]


def test_a_caller_with_many_running_tasks_holds_up_no_other(site, chat):
    handles = [chat.call("once", name="crowd", release="disperse") for _ in range(66)]
    until(lambda: len(ledger(site.root, "crowd")) >= 60)
    other = Conversation(site.url, TASKS, "second")
    assert other.task(other.call("once", name="other"))["status"] == "completed"
    assert len(ledger(site.root, "crowd")) <= 64
    (site.root / "disperse").touch()
    assert {chat.task(handle)["status"] for handle in handles} == {"completed"}


def test_a_task_that_was_refused_does_not_run_when_the_database_recovers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    settings = tmp_path / "impatient.py"
    settings.write_text(
        "import ferrule, ferrule.ext.tasks.engine as engine\n"
        "engine.ENGINE_SECONDS = 2\n"
        "skill = ferrule.Skill('impatient')\n"
    )
    with Wire(*FERRULE, "serve", TOOLS, settings, "--root", tmp_path, capabilities=TASKS) as wire:
        wire.ask("tools/list")
        with closing(sqlite3.connect(next(tmp_path.rglob("state.sqlite")), timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            assert wire.call("alone", name="refused")["isError"]
            connection.rollback()
            until(lambda: connection.execute("SELECT 1 FROM workflow_status").fetchall())
        # With so short a limit, a busy machine can fail these requests too.
        id = until(lambda: wire.call("alone", name="retried").get("taskId"))
        until(lambda: "result" in wire.ask("tasks/get", taskId=id).get("result", {}))
    assert (len(ledger(tmp_path, "retried")), ledger(tmp_path, "refused")) == (1, [])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_server_that_starts_while_the_last_is_stopping_has_its_tasks(tmp_path, workers):
    words, port = (TOOLS, "--root", tmp_path, "--workers", workers), free_port()
    with serving(*words, port=port) as old:
        chat = Conversation(old.url, TASKS)
        handles = [chat.call("again", name="slow", release="go"), chat.call("once", name="quick")]
        until(lambda: ledger(tmp_path, "slow"))
        chat.task(handles[1])
        old.terminate()
        until(lambda: not is_listening(port))
        with serving(*words, port=port):
            (tmp_path / "go").touch()
            assert [chat.task(handle)["status"] for handle in handles] == ["completed", "completed"]


def test_a_server_goes_back_to_the_folder_that_its_address_had(tmp_path):
    first, second = (FolderClaim(tmp_path, ["jobs"], address) for address in ("host:1", "host:2"))
    first.release()
    second.release()
    assert FolderClaim(tmp_path, ["jobs"], "host:2").folder == second.folder != first.folder


def test_a_worker_leaves_alone_the_tasks_of_a_tool_that_it_lacks(tmp_path):
    old, new = tmp_path / "old.py", tmp_path / "new.py"
    old.write_text("import ferrule\ns = ferrule.Skill('s')\ns.tool(lambda: 1, name='old', task=True)\n")
    new.write_text(old.read_text() + "s.tool(lambda: 2, name='new', task=True)\n")

    def status_with_worker(source, handle):
        with subprocess.Popen([*FERRULE, "worker", source]) as worker:
            try:
                return chat.task(handle)["status"]
            finally:
                worker.terminate()

    with serving(new, "--queue-only") as server:
        chat = Conversation(server.url, TASKS)
        stranded = chat.call("new")
        assert status_with_worker(old, Conversation(server.url, TASKS).call("old")) == "completed"
        assert chat.ask("tasks/get", taskId=stranded["taskId"])["status"] == "working"
        assert status_with_worker(new, stranded) == "completed"


@contextmanager
def working(config, log):
    """Run `ferrule worker` in a config's folder."""
    command = [*FERRULE, "worker", config.name]
    with log.open("w") as file, subprocess.Popen(command, cwd=config.parent, stderr=file) as worker:
        try:
            yield worker
        finally:
            worker.terminate()


@pytest.mark.parametrize("then", ["restart", "restart with workers", "worker"])
def test_tasks_outlast_a_change_to_the_skills_of_a_config(tmp_path, then):
    config, port = tmp_path / "ferrule.toml", free_port()
    config.write_text(f"[skills.jobs]\nsource = '{TOOLS}:jobs'\n")
    with serving(config, "--root", tmp_path, "--queue-only", port=port) as server:
        config.write_text(config.read_text() + "[skills.memory]\n")
        server.send_signal(signal.SIGHUP)
        until(lambda: "is reloaded" in "".join(server.log))
        chat = Conversation(server.url, TASKS)
        handle = chat.call("once", name="kept")
        if then == "worker":
            with working(config, tmp_path / "log"):
                assert chat.task(handle)["status"] == "completed"
    with serving(config, "--root", tmp_path, "--workers", 2 if "workers" in then else 1, port=port):
        assert [text(chat.task(handle)["result"])] == ledger(tmp_path, "kept")


def test_a_folder_is_found_by_its_sources_or_by_the_skills_that_they_last_had(tmp_path):
    def folder(skills, sources):
        claim = FolderClaim(tmp_path, skills, sources=sources)
        claim.release()
        return claim.folder

    first = folder(["jobs"], ["a.toml"])
    assert folder(["jobs", "more"], ["a.toml"]) == folder(["jobs", "more"], ["renamed.toml"]) == first
    assert first not in (folder(["other"], ["b.toml"]), folder(["jobs"], ["c.toml"]))
    shared = folder(["mail"], ["d.toml"])
    assert folder(["mail"], ["e.toml"]) == folder(["mail", "more"], ["e.toml"]) == shared
    assert folder(["mail"], ["d.toml"]) != shared


def test_a_worker_reloads_on_sighup_and_finishes_its_task(tmp_path):
    config, log = tmp_path / "ferrule.toml", tmp_path / "log"
    config.write_text(f"[skills.jobs]\nsource = '{TOOLS}:jobs'\n")
    with serving(config, "--root", tmp_path, "--queue-only") as server, working(config, log) as worker:
        chat = Conversation(server.url, TASKS)
        running = chat.call("once", name="running", release="go")
        until(lambda: ledger(tmp_path, "running"))
        config.write_text(config.read_text() + "[policy]\ndeny = ['again']\n")
        worker.send_signal(signal.SIGHUP)
        until(lambda: "is reloaded" in log.read_text())
        (tmp_path / "go").touch()
        assert text(chat.task(running)["result"]) == str(worker.pid)
        assert "deny rule" in text(chat.task(chat.call("again", name="denied"))["result"])
