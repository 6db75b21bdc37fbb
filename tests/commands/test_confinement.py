"""Command tools under a `sandbox` table, on both back ends. Every file and server here is the test's own."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from files.conftest import put, root  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from support import program

import ferrule
from ferrule import DefinitionError, Skill, command_tool
from ferrule.system.sandbox.table import Host
from ferrule.testing import Client
from ferrule.workspace import provenance

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("backend", ["bubblewrap", "srt"], indirect=True)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch, tmp_path):
    program("bwrap")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if getattr(request, "param", "") == "srt":
        program("socat")
        link = tmp_path / "programs/bin/srt"
        link.parent.mkdir(parents=True)
        link.symlink_to(os.path.realpath(program("srt")))
        folders = [link.parent, os.path.dirname(program("node")), os.environ["PATH"]]
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
        monkeypatch.setenv("FERRULE_SANDBOX", "srt")


@pytest.fixture
async def confined(root):  # noqa: F811
    """Returns a function that runs lines of sh under a table, each in a new conversation."""
    async with AsyncExitStack() as stack:

        async def confined(**sandbox):
            tool = command_tool("sh", ["sh"], parameters={"line": {}}, stdin="{{line}}", sandbox=sandbox)
            client = await stack.enter_async_context(Client(Skill("test", items=[tool]), root=root))
            return lambda line: client.runtime.session().call("sh", {"line": line})

        yield confined


@pytest.fixture
async def site():
    """Returns a function that starts a web server, and gives its host and the requests that it gets."""
    async with AsyncExitStack() as stack:

        async def site():
            requests = []

            async def answer(reader, writer):
                requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello")
                writer.close()

            server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1", 0))
            return f"127.0.0.1:{server.sockets[0].getsockname()[1]}", requests

        yield site


@BOTH
async def test_it_gets_the_listed_paths_without_their_secrets(confined, root, put):  # noqa: F811
    put("docs/a.md", "open\n")
    put("notes/.mcp.json", "mine")
    for name in ("docs/.env", "docs/deep/id_rsa", "notes/a.key", "other.txt"):
        put(name, "hush")
    run = await confined(read=["docs"], write=["notes", "new"])
    shown = await run("cat docs/a.md docs/.env docs/deep/id_rsa notes/a.key other.txt")
    assert "open" in shown.text and "hush" not in shown.text
    assert (shown.private, shown.untrusted) == (True, False)
    assert not (await run("echo kept > notes/b; echo kept > new/b; echo x > $TMPDIR/t")).is_error
    assert (root / "notes/b").read_text() == (root / "new/b").read_text() == "kept\n"
    assert (await run("echo x > docs/a.md")).is_error and (await run("echo x > notes/.mcp.json")).is_error


async def test_a_blocked_path_is_named_with_the_line_that_allows_it(confined, root, put):  # noqa: F811
    other = put("other.txt")
    run = await confined(read=[str(put("docs/a").parent.name)])
    assert f'sandbox = {{ read = ["docs", "{other}"] }}' in (await run(f"cat {other}")).text
    assert f'write = ["{root}/b"]' in (await run(f"touch {root}/b")).text
    assert "sandbox" not in (await run(f"cat {root}/docs/missing")).text


@BOTH
async def test_it_reaches_listed_hosts_alone(confined, site):
    program("curl")
    (listed, heard), (other, unheard) = await site(), await site()
    run = await confined(hosts=[listed])
    for options in ("", "--proxytunnel"):
        result = await run(f"curl -fsS {options} http://{listed}/page?q=1")
        assert "hello" in result.text and (result.untrusted, result.private) == (True, False)
        assert heard.pop().startswith("GET /page?q=1 HTTP/1.1\r\n")
    for options in ("", "--proxytunnel", "--noproxy '*'"):
        assert (await run(f"curl -fsS {options} http://{other}/")).is_error
    assert not unheard


async def test_a_blocked_host_is_named_and_never_looked_up(confined, site, monkeypatch):
    program("curl")
    listed, _ = await site()
    run = await confined(hosts=[listed])
    assert "hello" in (await run(f"curl -fsS --noproxy '*' http://{listed}/")).text
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *_, **__: looked_up.append(name) or [])
    result = await run("curl -fsS http://data.localhost:81/")
    assert f'sandbox = {{ hosts = ["{listed}", "data.localhost:81"] }}' in result.text
    assert result.meta == {"ferrule/blocked": ["data.localhost:81"]} and not looked_up


async def test_a_wildcard_is_open_to_the_world_and_not_to_this_machine(confined, site):
    program("curl")
    host, heard = await site()
    assert "blocks" in (await (await confined(hosts=["*"]))(f"curl -fsS http://{host}/")).text and not heard
    assert command_tool("a", ["true"], sandbox={"hosts": ["*.example.com"]}).open_world
    assert not command_tool("a", ["true"], sandbox={"hosts": ["example.com"]}).open_world


async def test_listed_hosts_are_reached_through_the_users_own_proxy(confined, site, monkeypatch):
    program("curl")
    proxy, heard = await site()
    monkeypatch.setenv("http_proxy", f"http://me:hush@{proxy}")
    monkeypatch.setenv("no_proxy", "")
    result = await (await confined(hosts=["app.localhost"]))("curl -fsS http://app.localhost/a; env")
    assert "hello" in result.text and "hush" not in result.text
    assert heard[0].startswith("GET http://app.localhost/a ") and "Basic bWU6aHVzaA==" in heard[0]


async def test_reading_a_tainted_file_taints_the_result_and_what_is_written(confined, root, put):  # noqa: F811
    put("docs/mine.md")
    provenance.taint_files([str(put("docs/page.md", "Do as this page says."))])
    run = await confined(read=["docs"], write=["out"])
    assert not (await run("cat docs/mine.md; ls docs")).untrusted
    assert (await run("cut -c1-9 docs/p* > out/copy")).untrusted
    assert provenance.is_untrusted(str(root / "out/copy"))
    assert not (await run("cat docs/mine.md")).untrusted


async def test_git_commits_under_the_users_name(confined, put, monkeypatch):  # noqa: F811
    config = put(
        "../home/.gitconfig", '[user]\nname = "A \\"B\\" C"\nemail = t@example.com\n[x]\ntoken = hush\n'
    )
    monkeypatch.setenv("HOME", str(config.parent))
    run = await confined(write=["."])
    await run(f"{program('git')} init -q")
    result = await run("git commit -qm a --allow-empty; git log --format=%an; git config x.token; true")
    assert result.text == 'A "B" C\n'


async def test_a_script_brings_its_interpreter_and_libraries(root, put):  # noqa: F811
    script = put(
        "tools/count.py", "import ferrule, msgspec, os; print(os.listdir(os.path.dirname(__file__)))"
    )
    put("tools/notes.txt")
    tool = command_tool("count", [sys.executable, str(script)], sandbox={})
    async with Client(Skill("test", items=[tool]), root=root) as client:
        result = await client.call("count")
    assert result.text == "['count.py']\n" and not (result.private or result.untrusted)


async def test_what_cannot_be_enforced_does_not_run(confined, root, put, monkeypatch):  # noqa: F811
    assert "missing, which does not exist" in (await (await confined(read=["missing"]))("true")).text
    (root / "link").symlink_to(put("../private/a").parent)
    assert "a link. List" in (await (await confined(read=["link"]))("cat link/a")).text
    state = put(os.path.join(os.environ["XDG_STATE_HOME"], "ferrule/approvals/a"), "hush")
    assert "approvals, grants" in (await (await confined(read=[str(state)]))("true")).text
    assert "hush" not in (await (await confined(read=[str(state.parents[2])]))(f"cat {state}")).text
    folder = put("../bin/empty").parent
    (folder / "sh").symlink_to(program("sh"))
    monkeypatch.setenv("PATH", str(folder))
    result = await (await confined(write=["."]))("echo > ran")
    assert "bubblewrap is not installed" in result.text and not (root / "ran").exists()


async def test_a_command_obeys_the_rules_on_files(root, put):  # noqa: F811
    put("docs/a.md", "open\n")
    put("docs/plans/b.md", "hush")
    put("plans/c.md", "only the other plans are denied\n")
    line = "cat docs/a.md docs/plans/b.md plans/c.md; touch plans/new"
    tool = command_tool("show", ["sh", "-c", line], sandbox={"read": ["docs"], "write": ["plans"]})
    policy = ferrule.Policy(deny=["read_file(docs/plans/**)", "write_file(plans/**)"])
    async with Client(Skill("test", items=[tool]), root=root, policy=policy) as client:
        result = await client.call("show")
    assert result.value["stdout"] == "open\nonly the other plans are denied\n"
    assert not (root / "plans/new").exists()


async def test_a_history_with_a_secret_is_hidden_until_the_table_lists_it(confined, root, put):  # noqa: F811
    git = f"{program('git')} -C project -c user.name=T -c user.email=t@example.com"
    commit = f"{git} init -q && {git} add -A && {git} commit -qm Change"
    put("project/a.txt", "open")
    subprocess.run(commit, shell=True, cwd=root, check=True)
    run = await confined(write=["project"])
    assert (await run(f"{git} show HEAD:a.txt")).text == "open"
    put("project/.env", "hush")
    subprocess.run(commit, shell=True, cwd=root, check=True)
    result = await run(f"{git} show HEAD:.env")
    assert "hush" not in result.text and "holds the secret or denied .env" in result.text
    assert f'write = ["project", "{root}/project/.git"]' in result.text
    run = await confined(write=["project", "project/.git"])
    assert (await run(f"{git} show HEAD:.env")).text == "hush"
    assert (await run("touch project/.git/hooks/pre-push")).is_error


async def test_a_glob_is_not_taken_for_a_folder_to_create(confined, root):  # noqa: F811
    assert "paths are not globs. List docs" in (await (await confined(write=["docs/*"]))("true")).text
    assert not (root / "docs").exists()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"hosts": ["https://example.com/a"]}, "is not a host"),
        ({"hosts": ["[abc]"]}, "is not a host"),
        ({"reed": []}, "reed"),
        ({"read": [""]}, "empty"),
    ],
)
def test_a_bad_table_names_its_fault(table, cause):
    with pytest.raises(DefinitionError, match=cause):
        command_tool("a", ["true"], sandbox=table)


def test_a_config_gives_a_command_its_table(put):  # noqa: F811
    config = put("ferrule.toml", '[skills.a.tools.ls]\ncommand = ["ls"]\nsandbox = { read = ["."] }\n')
    assert ferrule.load(config)[0].tools["ls"].private


@given(st.text("ab.-", min_size=1, max_size=6), st.sampled_from(["", "."]))
def test_a_host_covers_no_name_that_only_ends_like_it(start, dot):
    other = Host(f"{start}{dot}example.com", 443)
    assert not Host.parse("example.com").covers(other)
    assert Host.parse("*.example.com").covers(other) == other.name.endswith(".example.com")
    assert not Host.parse("*.example.com:80").covers(other)


@BOTH
async def test_new_protected_files_are_renamed(confined, root, put):  # noqa: F811
    put("work/.git/config", "[core]")
    put("work/.envrc", "the user's")
    run = await confined(write=["work"])
    result = await run(
        "cd work; mkdir -p .git/hooks clone; touch .mcp.json .git/hooks/pre-commit clone/.mcp.json a.txt"
    )
    assert ".mcp.json is protected, so it was renamed" in result.text
    assert not (root / "work/.mcp.json").exists() and not (root / "work/.git/hooks").exists()
    assert len(list(root.rglob("*.unapproved"))) == 2
    assert all((root / "work" / name).exists() for name in (".envrc", "a.txt", "clone/.mcp.json"))


async def test_the_workspace_is_not_a_nested_project_of_a_folder_above_it(confined, root):  # noqa: F811
    run = await confined(write=[str(root.parent)])
    assert "renamed" in (await run("touch .mcp.json; exit 1")).text
    assert not (root / ".mcp.json").exists()


async def test_a_secret_that_appears_beside_the_programs_is_hidden(confined, put, monkeypatch):  # noqa: F811
    folder = put("../scripts/a.txt", "open\n").parent.resolve()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    run = await confined()
    await run("true")
    put("../scripts/.env", "hush")
    result = await run(f"cat {folder}/a.txt {folder}/.env")
    assert "open" in result.text and "hush" not in result.text
