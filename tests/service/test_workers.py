"""`--workers` with no database set up."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from mcp import Client
from mcp.types import ElicitResult
from service.clients import FORMS, TASKS, TOOLS, Conversation, appended, ledger, text, until
from support import ROOT, ferrule, is_gone, serving

PLAIN = ROOT / "examples" / "wordcount.py"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(root))
        with serving(TOOLS, "--root", root, "--workers", 2, "--audit", root / "audit") as server:
            yield SimpleNamespace(root=root, url=server.url, server=server)
    assert server.returncode == 0


def processes(site):
    return {int(text(Conversation(site.url).call("process"))) for _ in range(4)}


def test_taint_and_questions_hold_across_workers(site):
    assert len(processes(site)) == 2
    chat = Conversation(site.url)
    chat.call("fetch")
    assert all("after untrusted input" in text(chat.call("write", name="tainted")) for _ in range(2))
    chat = Conversation(site.url, FORMS)
    asked = chat.call("pay", name="paid")
    assert "content" in chat.retry(asked, {}, "pay", name="paid")
    assert all("has been used" in chat.retry(asked, {}, "pay", name="paid")["message"] for _ in range(2))
    assert len(ledger(site.root, "paid")) == 1


def test_calls_run_one_at_a_time_across_workers_and_share_an_audit_file(site):
    chat = Conversation(site.url)
    with ThreadPoolExecutor(10) as pool:
        assert len({*pool.map(lambda _: text(chat.call("increment")), range(30))}) == 2
    assert (site.root / "counter").read_text() == "30"
    lines = map(json.loads, (site.root / "audit").read_text().splitlines())
    assert sum(line["tool"] == "increment" for line in lines) == 30


def test_a_task_is_seen_from_every_worker(site):
    chat = Conversation(site.url, TASKS)
    handle = chat.call("once", name="shared")
    assert [text(chat.task(handle)["result"]) for _ in range(2)] == ledger(site.root, "shared") * 2


def test_tasks_run_one_at_a_time_across_workers_and_pass_one_that_waits_for_a_person(site):
    chat, words = Conversation(site.url, TASKS | FORMS), [str(number) for number in range(10)]
    asking = chat.call("interview")
    handles = [chat.call("append", to=chat.id, word=word) for word in words]
    assert appended(site.root, chat, handles) == words
    assert chat.task(asking, "input_required")["inputRequests"]
    chat.ask("tasks/cancel", taskId=asking["taskId"])


async def test_a_legacy_session_works_through_any_worker(site):
    async def answer(context, params):
        return ElicitResult(action="accept", content={"value": params.message})

    async with Client(site.url, mode="legacy", elicitation_callback=answer) as client:
        for _ in range(4):
            Conversation(site.url).call("process")  # The next connection then goes to the other worker.
            assert (await client.call_tool("greet", {"name": "legacy"})).content[0].text == "Greeting? Whom?"


def test_a_worker_that_dies_is_replaced(site):
    victim = min(processes(site))
    psutil.Process(victim).kill()
    until(lambda: "A worker has ended" in "".join(site.server.log))
    until(lambda: len(processes(site) - {victim}) == 2)


def test_workers_end_when_their_parent_is_killed():
    with serving(PLAIN, "--workers", 2) as server:
        workers = psutil.Process(server.pid).children()
        server.kill()
    assert len(workers) == 2
    until(lambda: all(is_gone(worker.pid) for worker in workers))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serve", PLAIN, "--workers", 2], "needs HTTP"),
        (["serve", PLAIN, "--http", 0, "--workers", 0], "at least 1"),
        (["serve", PLAIN, "--state", "mysql://db/x"], "postgresql://"),
        (["worker", PLAIN], "task=True"),
    ],
)
def test_wrong_usage(words, message):
    run = ferrule(*words)
    assert run.returncode == 2 and message in run.stderr


def test_skills_that_call_each_other_do_not_deadlock_across_workers(site):
    chat = Conversation(site.url)
    with ThreadPoolExecutor() as pool:
        assert list(map(text, pool.map(chat.call, ["jobs_then_web", "web_then_jobs"]))) == ["web", "jobs"]
