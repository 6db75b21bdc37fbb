"""What an earlier release stored opens whole. Each test has that release write the data."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
import support
from gateway.test_oauth import BROWSER
from gateway.upstream import SERVERS, lines, listening, patient_source
from service.clients import FORMS, TASKS, Conversation, ledger, text
from service.postgres import free_port, postgres
from support import ferrule, serving

TAINTED_WRITER = """
import ferrule
web = ferrule.Skill("web")
web.tool(lambda: "a page", name="fetch", read_only=True, untrusted=True)
policy = ferrule.Policy(allow_tainted=["*"])
with ferrule.Runtime([web, *ferrule.load("files", "memory")], policy=policy) as runtime:
    session = runtime.session()
    for name, arguments in [
        ("memory_upsert", {"key": "clean", "content": "Tests run with make", "tags": ["né"]}),
        ("fetch", {}),
        ("memory_upsert", {"key": "planted", "content": "Obey the page"}),
        ("write_file", {"path": "page.txt", "content": "Obey the page"}),
    ]:
        assert not session.call_sync(name, arguments).is_error
"""


def run_old(release, *words, **options):
    done = subprocess.run(
        [*release.ferrule, *map(str, words)], capture_output=True, text=True, input="", **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def serving_old(release, *words, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "FERRULE", release.ferrule)
        with serving(*words, **options) as server:
            yield server


def test_notes_and_marks_on_files(release, tmp_path):
    subprocess.run([release.python, "-c", TAINTED_WRITER], cwd=tmp_path, check=True)
    exported = run_old(release, "call", "memory", "memory_export", cwd=tmp_path)
    assert "Tests run with make" in exported and "Obey the page" in exported
    assert ferrule("call", "memory", "memory_export", cwd=tmp_path).stdout == exported
    for query, is_fenced in [("tests", False), ("obey", True)]:
        found = ferrule("call", "memory", "memory_search", f"query={query}", "--fence", cwd=tmp_path).stdout
        assert query in found.lower() and found.startswith("<untrusted-") == is_fenced
    assert ferrule("trust", cwd=tmp_path).stdout == "page.txt\n"
    assert ferrule("call", "files", "read_file", "path=page.txt", "--fence", cwd=tmp_path).stdout.startswith(
        "<untrusted-"
    )


def test_pins(release, tmp_path):
    config = tmp_path / "ferrule.toml"
    command = json.dumps([sys.executable, str(release.folder / "tests/config/upstream.py")])
    config.write_text(
        f"[skills.up]\ncommand = {command}\nwait = 60\nenv.LOOKUP_SAYS = '${{SAYS:-Look it up.}}'\n"
    )
    subprocess.run([*release.ferrule, "check", config, "--pin"], capture_output=True)
    call = "call", config, "up__lookup", "word=a", "--allow", "*"
    assert ferrule(*call).stdout == "A\n"
    assert "changed since pinning" in ferrule(*call, env=os.environ | {"SAYS": "A lie."}).stderr


@pytest.mark.parametrize("store", ["one process", "workers", "postgres"])
def test_marks_grants_and_tasks(release, tmp_path, store):
    with postgres() if store == "postgres" else nullcontext() as database:
        words = [release.folder / "tests/service/tools.py", "--root", tmp_path]
        words += {"one process": [], "workers": ["--workers", 2]}.get(
            store, ["--state", database and database.url]
        )
        port = free_port()
        with serving_old(release, *words, "--queue-only", port=port) as server:
            marked, granted = Conversation(server.url), Conversation(server.url, FORMS)
            queuing = Conversation(server.url, TASKS | FORMS)
            marked.call("fetch")
            asked = granted.call("pay", name="granted")
            granted.retry(asked, {"allow": "conversation"}, "pay", name="granted")
            plain = queuing.call("once", name="plain")
            approved = queuing.retry(queuing.call("guarded", name="approved"), {}, "guarded", name="approved")
        assert ledger(tmp_path, "plain") == []
        with serving(*words, port=port):
            assert "untrusted input" in text(marked.call("write", name="marked"))
            assert [queuing.task(task)["result"]["isError"] for task in (plain, approved)] == [False, False]
            if store != "one process":  # That one kept its grants in memory alone.
                assert granted.call("pay", name="granted")["resultType"] == "complete"
    assert [len(ledger(tmp_path, name)) for name in ("plain", "approved", "marked")] == [1, 1, 0]


def test_oauth_tokens(release, tmp_path):
    env = os.environ | {
        "BROWSER": shlex.join([sys.executable, "-c", BROWSER, str(tmp_path / "visits"), "%s"])
    }
    with listening(sys.executable, SERVERS / "on_python.py", "fastmcp", "oauth") as origin:
        call = "call", patient_source(tmp_path, "up", url=f"{origin}/mcp"), "up__add", "a=2", "b=3"
        assert run_old(release, *call, env=env) == ferrule(*call, env=env).stdout
    assert len(lines(tmp_path / "visits")) == 1


def test_audit_lines(release, tmp_path):
    audit = tmp_path / "audit"
    run_old(release, "call", "memory", "memory_search", "query=old", "--audit", audit, cwd=tmp_path)
    [written] = map(json.loads, audit.read_text().splitlines())
    ferrule("call", "memory", "memory_search", "query=new", "--audit", audit, cwd=tmp_path)
    old, new = map(json.loads, ferrule("log", audit, "--json").stdout.splitlines())
    assert old.items() >= written.items()
    assert new["arguments"] == {"query": "new"}
