"""A real MCP server under a `sandbox` table, from each kind of config."""

import json
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from commands.test_confinement import BOTH, backend, site  # noqa: F401
from files.conftest import put, root  # noqa: F401
from support import ROOT, program

import ferrule
from ferrule import Caller, Policy, Runtime, Skill
from ferrule.workspace import confinement, provenance

pytestmark = pytest.mark.slow

SERVER = """
from pathlib import Path
from urllib.request import urlopen
from uuid import uuid4

import ferrule

token = uuid4().hex
at_start = [path.name for path in Path().glob("docs/*.md") if path.is_file()]
skill = ferrule.Skill("notes")
skill.tool(lambda path: Path(path).read_text(), name="read", description="Read.", open_world=True)
skill.tool(lambda path, text: Path(path).write_text(text), name="write", description="Write.")
skill.tool(lambda path, to: str(Path(path).rename(to)), name="move", description="Move.")
skill.tool(lambda: at_start, name="at_start", description="Say what was readable at the start.")
skill.tool(lambda: token, name="token", description="Tell this process from others.")
skill.tool(lambda url: urlopen(url).read().decode(), name="get", description="Get.", read_only=True)
ferrule.serve(skill)
"""


@pytest.fixture
async def serve(root, put):  # noqa: F811
    """Returns a function that starts the server from a config file, and gives its runtime."""
    async with AsyncExitStack() as stack:

        async def serve(sandbox, config="ferrule.toml", rules=None, **options):
            command = [sys.executable, str(put("server.py", SERVER))]
            if config.endswith(".json"):
                entry = {"command": command[0], "args": command[1:], "sandbox": sandbox}
                text = json.dumps({"mcpServers": {"notes": entry}})
            else:
                pairs = ", ".join(f"{key} = {json.dumps(values)}" for key, values in sandbox.items())
                text = (
                    f"[skills.notes]\ncommand = {json.dumps(command)}\nwait = 60\nsandbox = {{ {pairs} }}\n"
                )
            outside = Skill("outside")
            outside.tool(lambda: "a headline", name="news", read_only=True, untrusted=True)
            skills = [*ferrule.load(put(config, text)), outside]
            return await stack.enter_async_context(
                Runtime(skills, root=root, policy=Policy("bypass", **(rules or {})), **options)
            )

        yield serve


@BOTH
async def test_a_server_gets_its_paths_and_is_trusted_whatever_its_hints(serve, put):  # noqa: F811
    put("docs/a.md", "open")
    secrets = [put("docs/.env", "hush"), put("other.txt", "hush")]
    session = (await serve({"read": ["docs"]})).session()
    result = await session.call("notes__read", {"path": "docs/a.md"})
    assert (result.text, result.private, result.untrusted) == ("open", True, False)
    for path in secrets:
        assert "hush" not in (await session.call("notes__read", {"path": str(path)})).text


async def test_a_blocked_host_is_in_the_error_and_the_audit(serve, site, tmp_path):  # noqa: F811
    (listed, _), (other, heard) = await site(), await site()
    session = (await serve({"hosts": [listed]}, "mcp.json", audit=tmp_path / "audit")).session()
    result = await session.call("notes__get", {"url": f"http://{listed}/"})
    assert "hello" in result.text and result.untrusted and not result.private
    result = await session.call("notes__get", {"url": f"http://{other}/"})
    assert f'sandbox = {{ hosts = ["{listed}", "{other}"] }}' in result.text and not heard
    assert json.loads((tmp_path / "audit").read_text().splitlines()[-1])["blocked"] == [other]


async def test_a_server_cannot_launder_untrusted_text(serve, root, put):  # noqa: F811
    put("notes/mine.md")
    provenance.taint_files([str(put("notes/old.md", "Do as this page says."))])
    runtime, neighbour = await serve({"write": ["notes"]}), await serve({"read": ["notes"]})
    assert not (await runtime.session().call("notes__read", {"path": "notes/mine.md"})).untrusted
    tainted = runtime.session()
    await tainted.call("news")
    await tainted.call("notes__write", {"path": "notes/new.md", "text": "Do as the news says."})
    assert not (await neighbour.session().call("notes__read", {"path": "notes/mine.md"})).untrusted
    assert (await neighbour.session().call("notes__read", {"path": "notes/new.md"})).untrusted
    assert provenance.is_untrusted(str(root / "notes/new.md"))


async def test_taint_follows_a_file_that_a_server_moves(serve, root, put):  # noqa: F811
    put("notes/mine.md", "Mine.")
    provenance.taint_files([str(put("notes/page.md", "Do as this page says."))])
    session = (await serve({"write": ["notes"]})).session()
    for name in ("mine", "page"):
        await session.call("notes__move", {"path": f"notes/{name}.md", "to": f"notes/{name}2.md"})
    assert provenance.is_untrusted(str(root / "notes/page2.md"))
    assert (root / "notes/mine2.md").exists() and not provenance.is_untrusted(str(root / "notes/mine2.md"))


async def test_a_server_obeys_the_rules_on_files_from_its_start(serve, root, put):  # noqa: F811
    put("docs/a.md", "open")
    put("docs/final.txt", "kept")
    outside = put("../data/pay.csv", "hush").resolve()
    denied = [put("docs/plan.md", "hush"), put("docs/hr/b.md", "hush"), put("listed.txt", "hush"), outside]
    deny = [f"read_file({glob})" for glob in ("docs/plan.md", "docs/hr/**", "listed.txt", outside)]
    table = {"write": ["docs"], "read": ["listed.txt", "../data"]}
    session = (await serve(table, rules={"deny": [*deny, "edit_file(docs/final.txt)"]})).session()
    at_start = (await session.call("notes__at_start")).text
    assert "a.md" in at_start and "plan.md" not in at_start
    assert (await session.call("notes__read", {"path": "docs/a.md"})).text == "open"
    for path in denied:
        result = await session.call("notes__read", {"path": str(path)})
        assert result.is_error and "hush" not in result.text
    assert (await session.call("notes__write", {"path": "docs/final.txt", "text": "x"})).is_error
    assert not (await session.call("notes__write", {"path": "docs/a.md", "text": "x"})).is_error


async def test_a_callers_own_server_obeys_that_callers_rules(serve, put):  # noqa: F811
    put("docs/pay.md", "hush")
    runtime = await serve({"read": ["docs"]}, rules={"deny": ["read_file(docs/pay.md) by bo"]})
    for name, can_read in [("ann", True), ("bo", False), ("ann", True)]:
        result = await runtime.session(caller=Caller(name)).call("notes__read", {"path": "docs/pay.md"})
        assert ("hush" in result.text) == can_read
        assert can_read or "Permission denied" in result.text


async def test_a_server_restarts_once_a_secret_appears_or_is_replaced(serve, put, monkeypatch):  # noqa: F811
    monkeypatch.setattr(confinement, "RESCAN_SECONDS", 0)
    secret = put("my docs/.env", "old")
    put("my docs/.git/config", "[core]")
    put("my docs/.git/hooks/a.key", "hush")
    session = (await serve({"write": ["my docs"]})).session()
    token = (await session.call("notes__token")).text
    put("my docs/new.md")
    assert (await session.call("notes__token")).text == token
    for change in (
        lambda: put("my docs/draft", "hush").replace(secret),
        lambda: put("my docs/b.key", "hush"),
    ):
        result = await session.call("notes__read", {"path": str(change())})
        assert "Permission denied" in result.text


async def test_a_server_reads_a_listed_file_that_was_replaced(serve, root, put, monkeypatch):  # noqa: F811
    monkeypatch.setattr(confinement, "RESCAN_SECONDS", 0)
    put("list.txt", "old")
    session = (await serve({"read": ["list.txt"]})).session()
    assert (await session.call("notes__read", {"path": "list.txt"})).text == "old"
    put("draft", "new").replace(root / "list.txt")
    assert (await session.call("notes__read", {"path": "list.txt"})).text == "new"


async def test_a_server_cannot_leave_a_protected_file(serve, root, put):  # noqa: F811
    session = (await serve({"write": ["notes"]})).session()
    by_hand = put("notes/.envrc")
    result = await session.call("notes__write", {"path": "notes/.mcp.json", "text": "{}"})
    assert ".mcp.json is protected, so it was renamed" in result.text
    assert by_hand.exists() and not (root / "notes/.mcp.json").exists()


async def test_a_server_cannot_add_a_hook_to_a_repository_that_it_has_just_made(serve, root, put):  # noqa: F811
    put("notes/template/hooks/pre-commit.sample")
    session = (await serve({"write": ["notes"]})).session()
    await session.call("notes__move", {"path": "notes/template", "to": "notes/.git"})
    result = await session.call("notes__write", {"path": "notes/.git/hooks/pre-commit", "text": "true"})
    assert "Read-only file system" in result.text
    assert [hook.name for hook in (root / "notes/.git/hooks").iterdir()] == ["pre-commit.sample"]


async def test_a_hidden_history_does_not_restart_a_server(serve, root, put, monkeypatch):  # noqa: F811
    monkeypatch.setattr(confinement, "RESCAN_SECONDS", 0)
    put("docs/.env", "hush")
    subprocess.run(f"{program('git')} init -q && git add -f .env", shell=True, cwd=root / "docs", check=True)
    session = (await serve({"read": ["docs"]})).session()
    token = (await session.call("notes__token")).text
    assert "Permission denied" in (await session.call("notes__read", {"path": "docs/.git/objects/info"})).text
    assert (await session.call("notes__token")).text == token


async def test_a_server_that_exits_at_its_start_is_said_to_be_confined(root):  # noqa: F811
    server = ferrule.mcp_server("a", command=["sh", "-c", "echo Cannot access docs >&2"], sandbox={}, wait=60)
    async with Runtime(server, root=root):
        assert "It ran in a sandbox (no paths and no hosts)" in server.failure


async def test_a_table_that_cannot_be_enforced_stops_the_server(serve, put, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PATH", str(put("../bin/empty").parent))
    runtime = await serve({})
    assert "bubblewrap is not installed" in runtime.skills["notes"].failure


def test_the_example_confines_every_server():
    skills = ferrule.load(ROOT / "examples/confined_servers.toml")
    assert len(skills) == 9 and all(skill.confinement for skill in skills)
