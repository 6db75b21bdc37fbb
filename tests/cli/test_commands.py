import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import httpx2
import pytest
from support import FERRULE, FIXTURES, ROOT, ferrule, serving, until

from ferrule.cli.main import COMMANDS

UNRULY = FIXTURES / "unruly.py"


def test_list():
    assert json.loads(ferrule("list", UNRULY, "--json").stdout)["tools"][0]["name"] == "add"
    table = ferrule("list", f"{UNRULY}:skill", "--deny", "delete").stdout
    assert table.splitlines()[1].split() == ["add", "a", "[b]", "reads", "Add", "two", "integers."]
    assert "notes://{title}" in table
    assert "review" in table
    assert "delete" not in table


@pytest.mark.parametrize(
    ("words", "output"),
    [
        (["call", "add", "a=2", "--args", '{"b": 5}'], "7\n"),
        (["call", "join", "words=a"], "a\n"),
        (["call", "join", "words=a=1", "words=2"], "a=1+2\n"),
        (["call", "join", 'words=["a", "b"]'], "a+b\n"),
        (["call", "noisy"], "quiet\n"),
        (["call", "big", "size=100000"], "x" * 100_000 + "\n"),
        (["call", "delete", "--allow", "delete(a*)", "title=ab"], "deleted\n"),
        (["explain", "delete", "title=a"], "ask: the tool's own answer: it deletes\n"),
        (["explain", "add", "a=1", "--deny", "a*"], "deny: the deny rule a* matches\n"),
        (["read", "notes://plan"], "The plan\n"),
        (["prompt", "review", "tone=kind"], "[user]\nBe kind: 3 points\n[assistant]\nReady\n"),
    ],
    ids=range(11),
)
def test_only_data_goes_to_stdout(words, output):
    done = ferrule(words[0], UNRULY, *words[1:])
    assert (done.returncode, done.stdout) == (0, output)


def test_a_file_that_ends_by_serving_can_be_a_source():
    assert ferrule("call", ROOT / "benchmarks/server.py", "add", "a=1", "b=2").stdout == "3\n"


def test_an_imported_tool_can_go_by_its_short_name(tmp_path):
    config = {"mcpServers": {"far": {"command": sys.executable, "args": [str(UNRULY)]}}}
    (tmp_path / "mcp.json").write_text(json.dumps(config))
    assert ferrule("call", tmp_path / "mcp.json", "add", "a=1").stdout == "2\n"


def test_the_default_skills_get_a_token_and_a_line_to_paste(tmp_path):
    (tmp_path / "hello.txt").touch()
    with serving(cwd=tmp_path) as server:
        line = until(lambda: next((line for line in server.log if line.startswith("Try: ")), None))
        assert "hello.txt" in ferrule(*shlex.split(line)[2:]).stdout
        assert httpx2.post(server.url).status_code == 401


def test_every_listed_command_has_help():
    for name in COMMANDS:
        assert ferrule(name, "--help").stdout.startswith(f"usage: ferrule {name}")


def test_json_and_media(tmp_path):
    result = json.loads(ferrule("call", UNRULY, "add", "--json", "--args", "-", input='{"a": 1}').stdout)
    assert result == {
        "content": [{"type": "text", "text": "2"}],
        "isError": False,
        "structuredContent": {"result": 2},
    }
    saved = ferrule("call", UNRULY, "media", cwd=tmp_path).stdout.splitlines()[1]
    assert (tmp_path / saved).read_bytes() == b"\x89PNG"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["call", UNRULY, "add", "a=x"], 1, "a: expected integer"),
        (["call", UNRULY, "ad"], 1, "Did you mean 'add'?"),
        (["call", UNRULY, "leave"], 1, "SystemExit"),
        (["read", UNRULY, "no://thing"], 1, "not found"),
        (["call", UNRULY, "add", "a"], 2, "key=value"),
        (["call", UNRULY, "add", "--args", "[1]"], 2, "not a JSON object"),
        (["list", "absent.py"], 2, "absent.py"),
        (["list", "broken.py"], 2, "at line 2: ZeroDivisionError"),
        (["list", f"{UNRULY}:skil"], 2, "Did you mean 'skill'?"),
        (["list", UNRULY, "--mode", "paln"], 2, "Did you mean 'plan'?"),
        (["lsit"], 2, "Did you mean 'list'?"),
        (["call", UNRULY, "delete", "title=a"], 3, "--allow delete"),
        (["call", UNRULY, "noisy", "--mode", "plan"], 3, "plan mode"),
    ],
)
def test_mistakes_get_a_status_and_no_traceback(words, status, message, tmp_path):
    (tmp_path / "broken.py").write_text("\n1 / 0")
    done = ferrule(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def on_a_terminal(*words, typed=""):
    ours, theirs = pty.openpty()
    command, environment = [*FERRULE, *map(str, words)], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        os.write(ours, typed.encode())
        screen = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    return process.returncode, screen.decode()


@pytest.mark.parametrize(
    ("words", "typed", "status", "shown"),
    [
        (["call", UNRULY, "delete", "title=a"], "y\n", 0, 'Allow delete(title="a")?'),
        (["call", UNRULY, "delete", "title=a"], "\n", 3, "did not approve"),
        (["call", UNRULY, "interview"], "Ann\n30\n", 0, "Ann is 31 next year"),
        (["call", UNRULY, "nap", "seconds=0.3"], "", 0, "50%"),
        (["list", UNRULY], "", 0, "Add two integers."),
    ],
)
def test_a_person_at_a_terminal(words, typed, status, shown):
    returned, screen = on_a_terminal(*words, typed=typed)
    assert returned == status
    assert shown in screen


def test_an_answer_typed_twice_approves_one_call():
    script = (
        "import ferrule\n"
        "skill = ferrule.Skill('test')\n"
        "skill.tool(lambda: 'ran', name='wipe')\n"
        "with ferrule.Runtime(skill, policy=ferrule.Policy(ask='wipe')) as runtime:\n"
        "    session = runtime.session(approve=ferrule.approve_in_terminal)\n"
        "    print([session.call_sync('wipe').is_error for _ in range(2)])\n"
    )
    ours, theirs = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], stdin=theirs, **pipes) as process:
        for typed in (b"y\ny\n", b"n\n"):
            while process.stderr.read(1) not in b">":
                pass
            os.write(ours, typed)
        assert process.stdout.read() == b"[False, True]\n"
    os.close(ours)
    os.close(theirs)


def test_serving_imports_nothing_that_it_does_not_need():
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "serve", UNRULY]
    log = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "msgspec" in imported
    assert not imported & {
        "pydantic",
        "rich",
        "httpx2",
        "uvicorn",
        "yaml",
        "joserfc",
        "psutil",
        "sqlite3",
        "mcp",
    }
