"""Rules are judged on each command of a line."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st
from support import program

from ferrule.builtin.shell.syntax import subjects
from ferrule.testing import ScriptedApprover


async def effect(client, command, write=True):
    return (await client.session.explain("bash", {"command": command, "write": write})).effect


async def test_an_allow_rule_covers_only_what_it_names(connect):
    client = await connect("default", allow=["bash(ls*)", "bash(git status*)"])
    covered = ["ls", "ls -l *.md && git  'status' -s", "(ls; ls) | ls 2>&1 >/dev/null # rm", "ls \\\n  -l"]
    covered += ["ls 'a; $(b)' \"c d\"", "if ls; then ls; fi"]
    for command in covered:
        assert await effect(client, command) == "allow", command
    others = [
        "ls && touch x",
        "ls\ntouch x",
        "ls & touch x",
        "ls\n\\touch x",
        "ls $(touch x)",
        "ls `touch x`",
    ]
    others += ["ls > x", "ls <(touch x)", "PATH=. ls", "PATH=.; ls", "ls $X", "ls 'open", "ls() { touch x; }"]
    others += ["for PATH in .; do ls; done", "ls <<E\n`touch x`\nE", "ls\r#; touch x", "./ls", " ", "ls >&x"]
    for command in others:
        assert await effect(client, command) == "ask", command


async def test_a_denied_program_never_runs_unasked(connect):
    client = await connect("bypass", deny=["bash(rm *)"])
    named = [
        "rm x",
        "/bin/rm x",
        "env rm x",
        "env -i A=1 nice /bin/rm x",
        "bash -c 'rm x'",
        "\\rm x",
        "r''m x",
    ]
    named += ["ls; A=1 rm x", "echo $(rm x)", r"find . -exec rm {} \;", "sudo sh -c 'ls; rm x'", "time rm x"]
    for command in named:
        assert await effect(client, command) == "deny", command
    disguised = ["$R x", "/bin/r? x", "{rm,x}", "echo rm x | sh", "ls | xargs rm", "r\\\nm x", "$'rm' x"]
    disguised += [
        "env -S 'rm x'",
        "env /bin/r[m] x",
        "rm >/dev/null x",
        "eval r\\m\\ x",
        ". ./x",
        "sh <<< 'rm x'",
    ]
    for command in disguised:
        assert await effect(client, command) != "allow", command
    for command in [
        "cd docs && grep x *.md",
        "echo rm x",
        "find . -name '*.py'",
        "bash test.sh",
        "grep 'a$' x",
    ]:
        assert await effect(client, command, write=False) == "allow", command


def test_deep_and_long_lines_are_judged():
    assert any(subject.opaque for subject in subjects("$(" * 3000 + "ls" + ")" * 3000))
    assert subjects("read " + "[" * 99_000 + "'$(rm x)'")[0].opaque
    assert [subject.text for subject in subjects("ls && " * 5000 + "rm x")] == ["ls", "rm x"]


PIECES = [
    "aa",
    "bb",
    "aa ",
    "bb ",
    " ",
    " ",
    ";",
    "\n",
    "&&",
    "|",
    "'",
    '"',
    "\\",
    "\\\n",
    "#",
    "(",
    ")",
    "{ ",
    "}",
]
PIECES += ["`", "$", "=", "!", " 2>&1 ", " >/dev/null ", "\t", "''", '""']


@settings(max_examples=400)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=8))
def test_bash_runs_no_command_that_was_not_judged(tmp_path, monkeypatch, pieces):
    monkeypatch.chdir(tmp_path)
    line = "aa " + "".join(pieces)
    judged = subjects(line)
    if not any(subject.opaque for subject in judged):
        # With no PATH, bash can run nothing, and reports each command that it would have run.
        report = "command_not_found_handle() { printf '%s\\0' \"$*\" >&3; }"
        script = f"PATH=/nonexistent; {report}; exec 3>&1 >&2\n{line}"
        ran = subprocess.run([program("bash"), "-c", script], capture_output=True, text=True).stdout
        assert set(ran.split("\0")[:-1]) <= {
            text for subject in judged for text in (subject.text, *subject.aliases)
        }


async def test_a_grant_covers_a_subcommand(connect):
    person = ScriptedApprover("tool", "no", "no")
    client = await connect("default", approve=person)
    for command, is_refused in [("echo one a", False), ("echo one b", False), ("echo two a", True)]:
        assert (await client.call("bash", command=command, write=True)).refused == is_refused
    assert (await client.call("bash", command="echo one a", write=True, network=True)).refused
