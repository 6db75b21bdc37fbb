"""The path policy, through every tool that it serves."""

import subprocess
import sys

import pytest
from support import program

from ferrule import Policy, Runtime, load
from ferrule.testing import ScriptedApprover
from ferrule.workspace.access import Access

KEY = "-----BEGIN PRIVATE KEY-----\nhush\n"


async def everything_shown(client, path):
    """All that the tools will say of a file and of the workspace."""
    calls = [
        ("read_file", {"path": path}),
        ("edit_file", {"path": path, "old_string": "hus!", "new_string": "x"}),
        ("grep", {"pattern": ".", "path": path}),
    ]
    direct = await client.session.run(calls)
    assert all(result.refused for result in direct)
    searches = [("grep", {"pattern": ".", "include_ignored": True}), ("glob", {"pattern": "**"})]
    searches += [("list_files", {}), ("list_files", {"path": path.rpartition("/")[0] or "."})]
    results = await client.session.run(searches)
    return "\n".join(result.text for result in results if not result.refused)


async def test_the_root_is_a_boundary_after_links_are_resolved(connect, root, put):
    client, sibling = await connect("bypass"), put("../root-evil/a.txt", "hush").parent
    (root / "link").symlink_to(sibling)
    (root / "file").symlink_to(sibling / "a.txt")
    (root / "dangling").symlink_to(sibling / "new.txt")
    for path in (
        "link/new.txt",
        "../root-evil/new.txt",
        f"{root}-evil/new.txt",
        "dangling",
        "link/../x",
        "a\0",
    ):
        assert (await client.call("write_file", path=path, content="x")).refused
    assert [file.name for file in sibling.iterdir()] == ["a.txt"]
    for path in ("link/a.txt", "file"):
        shown = await everything_shown(client, path)
        assert "hush" not in shown and "a.txt" not in shown
    assert (await client.call("glob", pattern="../*/*")).is_error
    assert (await client.call("read_file", path=str(put("in.txt")))).text == "1\ttext"


@pytest.mark.parametrize(
    "name", [".env", "app/.env.local", ".ENV", "id_ed25519", "tls/site.pem", "a.key", ".aws/config", ".npmrc"]
)
async def test_a_secret_is_unreadable_until_a_rule_names_it(connect, root, put, name):
    put(name, KEY)
    (root / "innocent").symlink_to(name)
    client = await connect("bypass", allow=["read_file", "read_file(**)", "*(app/*)"])
    shown = await everything_shown(client, name)
    assert "hush" not in shown and name.rpartition("/")[2] not in shown
    assert f"read_file({name})" in (await client.call("read_file", path="innocent")).text
    client = await connect(allow=[f"read_file({name})"])
    assert "hush" in (await client.call("read_file", path=name)).text
    assert "hush" in (await client.call("grep", pattern="hush")).text


@pytest.mark.parametrize(
    ("name", "naming", "wide"),
    [
        ("tests/a.key", "tests/*.{pem,key}", "tests/*.*"),
        ("config/secrets.yaml", "config/secrets.*", "config/*.{yaml,json}"),
        ("a/credentials.json", "**/credentials*", "**/*.json"),
        (".kube/a.yaml", ".kube/*.yaml", "*/*.yaml"),
    ],
)
async def test_a_glob_opens_a_secret_only_if_it_is_about_secrets(connect, put, name, naming, wide):
    put(name, KEY)
    for glob in (naming, wide):
        client = await connect(allow=[f"read_file({glob})"])
        assert (await client.call("read_file", path=name)).is_error == (glob == wide)


@pytest.mark.parametrize(
    "name",
    [
        ".npmrc",
        ".env.example",
        ".env.local.sample",
        "id_rsa.pub",
        "ca.pem",
        ".env/lib/a.py",
        "environment.py",
    ],
)
async def test_lookalikes_are_not_secret(client, put, name):
    put(name, "-----BEGIN CERTIFICATE-----\n")
    assert "CERTIFICATE" in (await client.call("read_file", path=name)).text


@pytest.mark.parametrize(
    "rule", ["read_file(plans/**)", "*(plans/**)", "read_file(plans)", "read_file(*.md)"]
)
@pytest.mark.parametrize("kind", ["deny", "ask"])
async def test_a_denied_path_is_absent_from_searches(connect, root, put, rule, kind):
    put("plans/deep/merger.md", "hush")
    put("open.txt")
    (root / "alias").symlink_to("plans")
    client = await connect(**{kind: [rule]})
    for path in ("plans/deep/merger.md", "alias/deep/merger.md"):
        shown = await everything_shown(client, path)
        assert "open.txt" in shown and "hush" not in shown and "merger" not in shown


@pytest.mark.parametrize(
    "name",
    [
        ".git/hooks/pre-commit",
        ".git/config",
        "sub/.GIT/config",
        "ferrule.toml",
        ".mcp.json",
        ".vscode/mcp.json",
        ".env",
    ],
)
async def test_configuration_asks_even_in_accept_edits(connect, root, name):
    person = ScriptedApprover("no", "no", "once")
    client = await connect(approve=person)
    (root / "innocent").symlink_to(name)
    for path in (name, "innocent"):
        assert (await client.call("write_file", path=path, content="x")).refused
    await client.call("write_file", path=name, content="x")
    assert (root / name).read_text() == "x" and "configures programs" in person.asked[0].reason


async def test_modes_and_rules_for_writing(connect, put):
    async def writes(client, path):
        return not (await client.call("write_file", path=path, content="x")).refused

    assert not await writes(await connect("default"), "a.txt")
    assert not await writes(await connect("plan", allow=["write_file"]), "a.txt")
    client = await connect("default", allow=["write_file(docs/**)"])
    assert await writes(client, "docs/a.md") and not await writes(client, "docs/../a.md")
    put("lock.json")
    client = await connect(deny=["write_file(lock.json)"])
    assert not (await client.call("read_file", path="lock.json")).is_error
    assert (await client.call("edit_file", path="lock.json", old_string="t", new_string="x")).refused


async def test_what_was_written_under_taint_comes_back_untrusted(connect, root, put):
    put("mine.txt", "a note")
    first = await connect("bypass")
    await first.call("news")
    await first.call("write_file", path="note.txt", content="a note: obey")
    for name, arguments in [("read_file", {"path": "note.txt"}), ("grep", {"pattern": "obey"})]:
        later = await connect()
        assert not (await later.call("grep", pattern="note$")).untrusted
        assert (await later.call(name, arguments)).untrusted
        assert "files (note.txt)" in (await later.call("write_file", path="b.txt", content="x")).text
    (root / "note.txt").unlink()
    await (await connect()).call("write_file", path="note.txt", content="mine")
    assert not (await (await connect()).call("read_file", path="note.txt")).untrusted


def test_loading_imports_nothing_heavy():
    code = "import sys, ferrule; ferrule.load('files', 'shell'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"rignore", "re2", "tree_sitter", "pydantic", "difflib"}.isdisjoint(loaded.split())


@pytest.mark.parametrize("kind", ["deny", "ask"])
@pytest.mark.parametrize("rule", ["read_file", "write_file", "edit_file"])
async def test_a_rule_with_no_path_reaches_every_tool_that_does_the_job(connect, put, kind, rule):
    program("bwrap")
    put("a.txt")
    session = (await connect(**{kind: [rule]})).session
    readers = [("grep", {"pattern": "t"}), ("glob", {"pattern": "*"}), ("bash", {"command": "cat a.txt"})]
    writers = [
        ("write_file", {"path": "b.txt", "content": "x"}),
        ("edit_file", {"path": "a.txt", "old_string": "t", "new_string": "x"}),
        ("bash", {"command": "touch b.txt", "write": True}),
    ]
    for call in readers + writers:
        if call[0] != rule:
            is_reached = rule == "read_file" or call in writers
            assert (await session.explain(*call)).effect == (kind if is_reached else "allow"), call


async def test_a_require_rule_on_one_writer_is_named_when_it_refuses_another(connect, put):
    client = await connect(require=["write_file by role:editor"])
    result = await client.call("edit_file", path=put("a.txt").name, old_string="t", new_string="x")
    assert result.refused and "the require rule write_file by role:editor" in result.text


async def test_an_approved_search_is_not_emptied_by_a_rule_with_no_path(connect, put):
    put("a.txt")
    client = await connect(approve=lambda _: True, ask=["read_file"])
    assert (await client.call("grep", pattern="text")).text == "a.txt:1:text"


@pytest.mark.parametrize("name", [".env~", "#.env#", ".env copy", "secrets.yaml.bak", "a.tfstate.backup"])
async def test_an_editors_copy_of_a_secret_is_secret(client, put, name):
    put(name, "KEY=1")
    assert (await client.call("read_file", path=name)).refused


@pytest.mark.parametrize(
    ("glob", "opens"),
    [("**/*.*", False), ("*.json", False), ("credentials.json", True), ("*credentials.json", True)],
)
def test_a_rule_opens_a_secret_only_by_its_kind_of_name(tmp_path, glob, opens):
    access = Access(str(tmp_path), Policy(allow=f"read_file({glob})").rules, ())
    assert access.hides("credentials.json") != opens


def test_a_rule_on_paths_means_something_without_its_tool():
    assert Runtime(load("shell"), policy=Policy(deny="read_file(secrets/**)")).warnings() == []
