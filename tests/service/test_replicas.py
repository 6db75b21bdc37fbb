"""Two replicas with a real PostgreSQL, behind a real nginx."""

import asyncio
import itertools
import math
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import httpx2
import psycopg
import pytest
from service.clients import (
    FORMS,
    TASKS,
    TOOLS,
    Conversation,
    accepted,
    appended,
    ledger,
    messages,
    nginx,
    post,
    text,
    until,
)
from service.postgres import postgres
from support import FERRULE, LEGACY, ferrule, serving

from ferrule import Runtime, SetupError, Skill
from ferrule.runtime.store.database import lock_number


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    with postgres() as database:
        words = TOOLS, "--root", root, "--state", database.url
        with serving(*words) as a, serving(*words) as b, nginx(a, b) as url:
            yield SimpleNamespace(root=root, database=database, words=words, a=a, b=b, url=url)


@contextmanager
def load(step, threads=3, limit=math.inf):
    """Call a function with 0, 1, 2... from several threads, for as long as the block lasts."""
    numbers, stop = itertools.count(), threading.Event()

    def work():
        while not stop.wait(0.05) and (number := next(numbers)) < limit:
            step(number)

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(work) for _ in range(threads)]
        try:
            yield
        finally:
            stop.set()
    for future in running:
        future.result()


def test_modern_requests_reach_both_and_a_legacy_session_stays_with_one(site):
    chat = Conversation(site.url)
    assert {text(chat.call("process")) for _ in range(4)} == {str(site.a.pid), str(site.b.pid)}
    hello = {"method": "initialize", "params": {"protocolVersion": LEGACY}}
    session = post(site.url, {"jsonrpc": "2.0", "id": 1, **hello}, {}).headers["mcp-session-id"]
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "process"}}
    headers = {"mcp-session-id": session, "mcp-protocol-version": LEGACY}
    assert len({text(messages(post(site.url, call, headers))[0]["result"]) for _ in range(4)}) == 1


def test_taint_picked_up_at_one_gates_a_write_at_the_other(site):
    for reader, writer in [(site.a.url, site.b.url), (site.b.url, site.a.url), (site.url, site.url)]:
        chat = Conversation(site.url)
        assert text(chat.call("write", writer, name="untainted")) == "written"
        chat.call("fetch", reader)
        assert "after untrusted input from web" in text(chat.call("write", writer, name="tainted"))
    assert ledger(site.root, "tainted") == []


def test_calls_run_one_at_a_time_across_replicas(site):
    chat = Conversation(site.url)
    with ThreadPoolExecutor(10) as pool:
        assert len({*pool.map(lambda _: text(chat.call("increment")), range(60))}) == 2
    assert (site.root / "counter").read_text() == "60"


def advisory_locks(site, key, name):
    """Return how many replicas hold a conversation's lock, or wait at its gate."""
    with psycopg.connect(site.database.url) as connection:
        rows = connection.execute("SELECT classid, objid FROM pg_locks WHERE locktype = 'advisory'")
        return sum((high << 32 | low) - lock_number(key, name) in (0, 1) for high, low in rows)


def test_reads_overlap_across_replicas_and_a_write_waits_for_them(site):
    chat = Conversation(site.url)
    with ThreadPoolExecutor(3) as pool:
        try:
            for replica in (site.a, site.b):
                pool.submit(chat.call, "look", replica.url, name="looking", release="looked")
            until(lambda: len(ledger(site.root, "looking")) == 2)
            write = pool.submit(chat.call, "write", name="after-reads")
            assert text(Conversation(site.url).call("write", name="unrelated")) == "written"
            assert ledger(site.root, "after-reads") == []
        finally:
            (site.root / "looked").touch()
    assert text(write.result()) == "written"


async def test_a_call_that_gives_up_waiting_leaves_no_lock(site):
    skill, entered, leave = Skill("queue"), asyncio.Event(), asyncio.Event()

    @skill.tool
    async def stay() -> None:
        entered.set()
        await leave.wait()

    async with Runtime(skill, state=site.database.url) as a, Runtime(skill, state=site.database.url) as b:
        session = a.session(id="one")

        def locks_become(count):
            return asyncio.to_thread(
                until, lambda: advisory_locks(site, session.conversation.key, "queue") == count
            )

        holder = asyncio.create_task(session.call("stay"))
        await entered.wait()
        waiter = asyncio.create_task(b.session(id="one").call("stay"))
        await locks_become(2)
        waiter.cancel()
        await locks_become(1)
        leave.set()
        assert not (await holder).is_error
        await locks_become(0)


def test_tasks_run_one_at_a_time_across_replicas_and_pass_one_that_waits_for_a_person(site):
    chat, words = Conversation(site.url, TASKS | FORMS), [str(number) for number in range(10)]
    asking = chat.call("interview")
    handles = [chat.call("append", to=chat.id, word=word) for word in words]
    assert appended(site.root, chat, handles) == words
    holder = chat.call("alone", name="holder", release="held")
    until(lambda: ledger(site.root, "holder"))
    answers = accepted(chat.task(asking, "input_required"), {"value": "resumed"})
    chat.ask("tasks/update", taskId=asking["taskId"], inputResponses=answers)
    assert chat.task(chat.call("once", name="meanwhile"))["status"] == "completed"
    assert chat.ask("tasks/get", taskId=asking["taskId"])["status"] == "working"
    (site.root / "held").touch()
    assert chat.task(holder)["status"] == "completed"
    assert "Allow pay" in str(chat.task(asking, "input_required")["inputRequests"])
    chat.ask("tasks/cancel", taskId=asking["taskId"])


def test_grants_results_and_files_read_are_shared_within_a_conversation(site):
    chat, other = Conversation(site.b.url, FORMS), Conversation(site.b.url, FORMS)
    asked = chat.call("pay", site.a.url, name="granted")
    chat.retry(asked, {"allow": "conversation"}, "pay", site.a.url, name="granted")
    assert text(chat.call("pay", name="granted")) == str(site.b.pid)
    assert other.call("pay", name="granted")["resultType"] == "input_required"

    chat.call("remember", site.a.url, value="finger\0print")
    assert (text(chat.call("remember")), text(other.call("remember"))) == ("finger\0print", "null")

    link = chat.call("fetch", site.a.url, size=20_000)["content"][-1]["uri"]
    assert "page\0é" * 7000 in chat.ask("resources/read", uri=link)["contents"][0]["text"]
    assert "no stored result" in other.ask("resources/read", uri=link)["message"]


def test_questions_answered_at_the_other_replica_complete_the_call(site):
    chat = Conversation(site.b.url, FORMS)
    asked = chat.call("greet", site.a.url, name="greeted")
    assert (
        "another request"
        in Conversation(site.b.url, FORMS).retry(asked, {}, "greet", name="greeted")["message"]
    )
    asked = chat.retry(asked, {"value": "Hello"}, "greet", name="greeted")
    assert text(chat.retry(asked, {"value": "world"}, "greet", name="greeted")) == "Hello world"
    assert len(ledger(site.root, "greeted")) == 1

    asked = chat.call("pay", site.a.url, name="relayed")
    assert text(chat.retry(asked, {}, "pay", None, {"progressToken": 7}, name="relayed")) == str(site.a.pid)
    assert [note["params"]["message"] for note in chat.notes] == ["paid"]


@pytest.mark.parametrize("name", ["raced-1", "raced-2", "raced-3"])
def test_an_approval_is_good_once_even_when_raced(site, name):
    chat, barrier = Conversation(site.url, FORMS), threading.Barrier(8)
    asked = chat.call("pay", name=name)

    def answer(_):
        barrier.wait()
        return chat.retry(asked, {"allow": "once"}, "pay", name=name)

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(answer, range(8)))
    assert sum("content" in reply for reply in replies) == len(ledger(site.root, name)) == 1
    assert sum("has been used" in reply.get("message", "") for reply in replies) == 7


def test_killing_a_replica_under_load_loses_no_task_and_repeats_none_that_must_not_be(site):
    handles = {}
    with serving(*site.words) as victim, nginx(site.a, victim) as url:
        chat = Conversation(url, TASKS | FORMS)
        asked = chat.call("pay", victim.url, name="orphaned")

        def submit(number):
            tool = ("once", "again")[number % 3 % 2]
            with suppress(httpx2.TransportError):  # Not acknowledged.
                handles[f"{tool}-{number}"] = chat.call(tool, name=f"{tool}-{number}", release="killed")

        def on_victim(tool):
            names = [name for name in list(handles) if name.startswith(tool)]
            return [name for name in names if str(victim.pid) in ledger(site.root, name)]

        with load(submit, limit=60):
            until(lambda: on_victim("once") and on_victim("again"))
            victim.kill()
            victim.wait()
            count = len(handles)
            until(lambda: len(handles) >= min(count + 6, 55))
        # The database takes a moment to notice that a process has gone.
        until(lambda: "has stopped" in chat.retry(asked, {}, "pay", site.a.url, name="orphaned")["message"])

    with serving(*site.words) as restarted, nginx(site.a, restarted) as chat.url:
        (site.root / "killed").touch()
        tasks = {name: chat.task(handle) for name, handle in handles.items()}
    for name, task in tasks.items():
        if name.startswith("once") and task["status"] == "failed":
            assert "interrupted" in task["error"]["message"]
            assert ledger(site.root, name) in ([], [str(victim.pid)])
        else:
            assert text(task["result"]) == ledger(site.root, name)[-1]
            assert len(ledger(site.root, name)) == 1 + (name in on_victim("again"))
    assert {tasks[name]["status"] for name in on_victim("once")} == {"failed"}
    assert ledger(site.root, "orphaned") == []


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_the_database_is_stopped_and_started_under_load(site, mode):
    tainted, untainted, patient = (
        Conversation(site.url),
        Conversation(site.url),
        Conversation(site.url, TASKS),
    )
    tainted.call("fetch")
    # The write starts first. Reading the crawl's progress taints the conversation, which would refuse it.
    outlasts = patient.call("once", name=f"outlasts-{mode}", release=f"up-{mode}")
    until(lambda: patient.task(outlasts, "working").get("statusMessage"))
    ends_meanwhile = patient.call("crawl", release=f"down-{mode}")
    until(lambda: patient.task(ends_meanwhile, "working").get("statusMessage"))
    replies = []

    def has_recovered(replica):
        polls = [patient.ask("tasks/get", replica.url, taskId=outlasts["taskId"]) for _ in range(12)]
        return all(poll.get("status") == "working" for poll in polls)

    def step(number):
        assert tainted.call("write", name="waved-through")["isError"]
        replies.append(text(untainted.call("write", name=f"load-{mode}")))

    with load(step):
        until(lambda: "written" in replies)
        site.database.stop(mode)
        try:
            (site.root / f"down-{mode}").touch()
            until(lambda: sum("cannot be reached" in reply for reply in replies) > 20)
            assert "cannot be reached" in patient.ask("tasks/get", taskId=outlasts["taskId"])["message"]
            assert patient.call("once", name="unqueued")["isError"]
        finally:
            site.database.start()
        until(lambda: replies[-4:] == ["written"] * 4)
    for replica in (site.a, site.b):  # Each has several connections to renew, in its own time.
        until(partial(has_recovered, replica))
    assert len(ledger(site.root, f"load-{mode}")) == replies.count("written")
    assert ledger(site.root, "waved-through") == ledger(site.root, "unqueued") == []

    assert "page" in text(patient.task(ends_meanwhile)["result"])
    assert "after untrusted input" in text(patient.call("write", name="waved-through"))
    (site.root / f"up-{mode}").touch()
    assert [text(patient.task(outlasts)["result"])] == ledger(site.root, f"outlasts-{mode}")
    fresh = Conversation(site.url, TASKS)
    assert fresh.task(fresh.call("once", name="afterwards"))["status"] == "completed"


def test_a_server_with_a_running_task_stops_while_the_database_is_down(tmp_path):
    source = tmp_path / "hasty.py"
    source.write_text(
        f"{TOOLS.read_text()}\nimport ferrule.ext.tasks.service as service\nservice.DRAIN_SECONDS = 1\n"
    )
    with postgres() as database, serving(source, "--root", tmp_path, "--state", database.url) as server:
        Conversation(server.url, TASKS).call("once", name="stranded", release="never")
        until(lambda: ledger(tmp_path, "stranded"))
        database.stop()
        until(lambda: "is away" in "".join(server.log))
    assert server.returncode == 0 and ledger(tmp_path, "stopped-stranded")
    assert "Traceback" not in "".join(server.log)


def test_a_worker_runs_what_a_server_only_queues(site):
    with psycopg.connect(site.database.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE queued")
    words = [*map(str, site.words[:-1]), site.database.url.removesuffix("postgres") + "queued"]
    with serving(*words, "--queue-only") as server:
        chat = Conversation(server.url, TASKS)
        handle = chat.call("once", name="elsewhere")
        with subprocess.Popen([*FERRULE, "worker", *words]) as worker:
            try:
                assert text(chat.task(handle)["result"]) == str(worker.pid)
            finally:
                worker.terminate()
    assert worker.returncode == 0


async def test_a_stored_format_of_another_version_is_refused(site):
    with psycopg.connect(site.database.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE newer")
    url = site.database.url.removesuffix("postgres") + "newer"
    async with Runtime(state=url) as runtime:
        await runtime.store.database.query("UPDATE ferrule_format SET version = 2")
    with pytest.raises(SetupError, match="format 2"):
        await Runtime(state=url).__aenter__()


@pytest.mark.parametrize("more", [[], ["--workers", "2"]])
def test_a_database_that_cannot_be_used_is_named_without_its_password(site, more):
    url = site.database.url.replace("ferrule@", "ferrule:hunter2@") + "_absent"
    run = ferrule("serve", TOOLS, "--http", "0", "--state", url, *more)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert '"postgres_absent" does not exist' in run.stderr and "hunter2" not in run.stderr


def test_skills_that_call_each_other_do_not_deadlock_across_replicas(site):
    chat = Conversation(site.url)
    with ThreadPoolExecutor() as pool:
        results = pool.map(chat.call, ["jobs_then_web", "web_then_jobs"], [site.a.url, site.b.url])
        assert [text(result) for result in results] == ["web", "jobs"]
