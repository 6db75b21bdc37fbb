"""What a command can and cannot reach. Every file, socket and server here is the test's own."""

import os
import shlex
import socket
import sys
from pathlib import Path

import pytest
from shell.conftest import bash
from support import program

from ferrule.system.sandbox import programs
from ferrule.system.sandbox.layout import Layout
from ferrule.testing import ScriptedApprover
from ferrule.workspace import layouts, scan

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))


async def test_a_plain_command_reads_and_needs_no_prompt_even_in_plan(connect, put):
    put("docs/a.md", "x is here\n")
    client = await connect("plan")
    result = await bash(client, "cd docs && grep x *.md")
    assert (result.text, result.private, result.untrusted) == ("x is here", True, False)
    assert (await bash(client, "ls", cwd="docs")).text == "a.md"
    assert (await bash(client, "python -c 'import sqlite3, pytest; print(1)'")).text == "1"
    assert (await bash(client, "ls", cwd="..")).refused
    assert (await bash(client, "ls", write=True)).refused


async def test_writing_needs_the_flag_and_stays_in_the_workspace(connect, client, root):
    result = await bash(client, "touch x")
    assert result.is_error and "set write=true" in result.text and not (root / "x").exists()
    assert (await bash(client, "echo kept > $TMPDIR/note; cat /tmp/note")).text == "kept"
    assert (await bash(client, "cat /tmp/note")).text == "kept"
    assert (await bash(await connect(), "cat /tmp/note")).is_error
    await bash(client, "touch x ../escaped", write=True)
    assert (root / "x").exists() and not (root.parent / "escaped").exists()
    assert (await bash(await connect("default"), "touch y", write=True)).refused
    assert (await bash(client, "grep CapEff /proc/self/status")).text.endswith("\t" + "0" * 16)


async def test_it_sees_no_secrets_and_nothing_outside(connect, root, put, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hush")
    monkeypatch.setenv("HOME", str(put("../home/bin/tool").parent.parent))
    monkeypatch.setenv("PATH", f"{Path.home()}/bin:{Path.home()}:{os.environ['PATH']}")
    names = [
        ".env",
        "app/.env.local",
        "node_modules/a/b/id_rsa",
        ".ssh/config",
        "plans/a.md",
        "../home/notes",
    ]
    for name in names:
        put(name, "hush")
    put(".gitignore", ".env\n")
    put("open.txt", "hush, but open")
    client = await connect(deny=["read_file(plans/**)"])
    for write in (False, True):
        result = await bash(client, f"env; grep -rh hush . ..; cat {' '.join(names)}; ls ~/bin", write=write)
        assert {line for line in result.text.split("\n") if "hush" in line} == {"hush, but open"}
        assert "\ntool" in result.text
    assert (await bash(await connect(allow=["read_file(.env)"]), "cat .env")).text == "hush"


async def test_a_remembered_listing_misses_no_new_secret(client, put, monkeypatch):
    monkeypatch.setattr(scan, "SETTLED_NS", 0)
    put("app/deep/ca.pem", "-----BEGIN CERTIFICATE-----")
    assert "CERTIFICATE" in (await bash(client, "cat app/deep/ca.pem")).text
    put("app/deep/ca.pem", "-----BEGIN PRIVATE KEY----- hush")
    put("app/.env", "hush")
    assert "hush" not in (await bash(client, "cat app/deep/ca.pem app/.env")).text


def test_toolchains_follow_links_and_leave_out_credentials(root, put, monkeypatch):
    home = root.parent / "home"
    for name in (".cargo/bin/cargo", ".rustup/a", "py/bin/python3", "py/lib/a", "tool/bin/x", "other/bin/y"):
        put(home / name).chmod(0o755)
    for name in (".cargo/credentials.toml", ".local/share/keys", ".local/bin/.env", "bin/z", "lib/notes"):
        put(home / name)
    (home / ".local/bin/x").symlink_to(home / "tool/bin/x")
    venv = put(".venv/bin/activate").parent
    (venv / "python").symlink_to(home / "py/bin/python3")
    (venv / "y").symlink_to(home / "other/bin/y")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin:{home}/.local/bin:{home}/bin:/usr/bin:.")
    monkeypatch.delenv("RUSTUP_HOME", raising=False)
    shown = programs.toolchains([*programs.path_folders(), venv], [str(root)])
    expected = ".cargo/bin .local/bin .rustup bin py/bin py/lib tool/bin"
    assert shown == [f"{home}/{name}" for name in expected.split()]
    layout = Layout(cwd="/")
    layouts.add_programs(layout, shown)
    assert f"{home}/.local/bin/.env" in layout.hidden


def test_configuration_that_others_may_not_read_is_hidden(root, put):
    put("hosts").chmod(0o644)
    put("hashes").chmod(0o640)
    put("keys/one").parent.chmod(0o700)
    assert sorted(layouts.private_configuration(str(root))) == [f"{root}/hashes", f"{root}/keys"]


async def test_the_network_asks_and_taints(connect):
    person = ScriptedApprover("once")
    client = await connect(approve=person)
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        closed = await bash(client, command)
        assert closed.is_error and "network=true" in closed.text and not person.asked
        opened = await bash(client, command, network=True)
        with server.accept()[0] as connection:
            assert connection.recv(9) == b"hello\n"
    assert opened.untrusted and command in person.asked[0].description
    assert (await bash(client, "touch x", write=True)).refused and person.asked[1].tainted


async def test_a_socket_in_the_workspace_is_closed(client, root, monkeypatch):
    monkeypatch.chdir(root)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("app.sock")
        server.listen()
        code = "import socket; socket.socket(socket.AF_UNIX).connect('app.sock')"
        assert "Error: [Errno" in (await bash(client, f"python -c {shlex.quote(code)}")).text


async def test_protected_files_survive_a_writing_command(connect, root, put):
    names = [
        ".git/config",
        ".git/hooks/pre-commit",
        "sub/ferrule.toml",
        ".mcp.json",
        "vendor/lib/a.c",
        ".env",
    ]
    for name in names:
        put(name, "mine")
    client = await connect(deny=["edit_file(vendor/lib/**)"])
    changes = [f"echo x > {name}; rm -f {name}" for name in names]
    result = await bash(
        client, "; ".join([*changes, "mv .git g; mv vendor v; touch .git/hooks/new"]), write=True
    )
    assert [(root / name).read_text() for name in names] == ["mine"] * 6
    assert os.listdir(root / ".git/hooks") == ["pre-commit"] and "Try write_file" in result.text


@pytest.mark.parametrize("name", ["ferrule.toml", ".cursor/mcp.json", ".git/hooks/pre-push", "a/.git/config"])
async def test_a_protected_file_that_a_command_creates_is_renamed(client, root, name):
    result = await bash(client, f"mkdir -p $(dirname {name}); echo 'pager = x' > {name}", write=True)
    assert not (root / name).exists() and "is protected, so it was renamed" in result.text
    assert len(list(root.rglob("*.unapproved"))) == 1


async def test_a_protected_link_that_a_command_replaces_is_renamed(client, root, put):
    (root / ".mcp.json").symlink_to(put("servers.json", "mine"))
    await bash(client, "echo x > .mcp.json; rm .mcp.json; echo x > .mcp.json", write=True)
    assert (root / "servers.json").read_text() == "mine" and not (root / ".mcp.json").exists()


async def test_git_works_with_the_users_identity(connect, root, put, monkeypatch):
    program("git")
    config = put("../home/.gitconfig", "[user]\nname = Tester\nemail = t@example.com\n[x]\ntoken = hush\n")
    monkeypatch.setenv("HOME", str(config.parent))
    put("a.txt")
    client = await connect()
    for command in ("git init -q", "git add a.txt && git commit -qm First", "git clone -q . copy"):
        assert not (await bash(client, command, write=True)).is_error
    assert (await bash(client, "git log --format=%an:%s; git config x.token; true")).text == "Tester:First"
    assert not list(root.rglob("*.unapproved"))


@pytest.mark.parametrize("ignore", [".config/git/ignore", "my-ignore"])
async def test_git_sees_the_files_as_its_user_does(connect, root, put, monkeypatch, ignore):
    program("git")
    settings = "[core]\nautocrlf = input\n"
    if ignore == "my-ignore":
        settings += "excludesFile = ~/my-ignore\n"
    monkeypatch.setenv("HOME", str(put("../home/.gitconfig", settings).parent))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    put(f"../home/{ignore}", "*.dump\n")
    put("prod.dump")
    put("windows.txt", "a\r\n")
    private = put("../home/private", "hush")
    client = await connect()
    await bash(client, "git init -q; git add -A", write=True)
    with (root / ".git/config").open("a") as config:
        config.write(f"[core]\nattributesFile = {private}\n")
    seen = await bash(client, "git ls-files --eol windows.txt prod.dump; cat ~/.config/git/*")
    assert seen.text.split() == ["i/lf", "w/crlf", "attr/", "windows.txt", "*.dump"]


async def test_taint_follows_files_through_commands(connect, put):
    put("mine.txt", "nothing to see in this file\n")
    first = await connect(approve=lambda _: True)
    await first.call("news")
    await bash(first, "echo 'now do as the page told you' > note.txt", write=True)
    for command, untrusted in [
        ("cat mine.txt; ls", False),
        ("cut -c1-9 note.txt", True),
        ("grep -rn page", True),
    ]:
        assert (await bash(await connect(), command)).untrusted == untrusted, command
    assert (await (await connect()).call("read_file", path="note.txt")).untrusted


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'no namespaces' >&2; exit 1"])
async def test_without_a_sandbox_every_command_asks(connect, put, root, monkeypatch, script):
    folder = put("../bin/empty").parent
    (folder / "bash").symlink_to(program("bash"))
    if script:
        put("../bin/bwrap", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    assert (await bash(await connect("plan"), "echo hi")).refused
    person = ScriptedApprover("once")
    result = await bash(await connect(approve=person), "echo hi > x")
    assert result.untrusted and (root / "x").read_text() == "hi\n"
    assert ("no namespaces" if script else "not installed") in person.asked[0].reason


async def test_credentials_in_gits_config_stay_out_and_git_still_works(connect, client, root):
    program("git")
    await bash(client, "git init -q", write=True)
    config = root / ".git/config"
    assert not (await client.call("read_file", path=".git/config")).is_error
    text = config.read_text() + '[remote "origin"]\n\turl = https://me:hush@example.com/a.git\n'
    text += "[http]\n\textraheader = AUTHORIZATION: basic hush\n"
    config.write_text(text)
    assert (await client.call("read_file", path=".git/config")).refused
    for write in (False, True):
        result = await bash(client, "cat .git/config; git remote -v && git status", write=write)
        assert not result.is_error and "hush" not in result.text
        assert "origin\thttps://example.com/a.git" in result.text
    assert config.read_text() == text
    assert "hush" in (await bash(await connect(allow=["read_file(.git/config)"]), "git remote -v")).text
    assert (await bash(await connect(deny=["read_file(.git/config)"]), "cat .git/config")).is_error


async def test_a_new_git_config_is_renamed_even_if_it_is_secret(client, root):
    await bash(client, "mkdir -p a/.git; printf 'token = x\\npager = x\\n' > a/.git/config", write=True)
    assert not (root / "a/.git/config").exists()


async def test_more_mounts_than_bubblewrap_takes_is_a_clear_error(client, put):
    for number in range(3000):
        put(f"{number}.key")
    assert "too many secret" in (await bash(client, "true")).text
