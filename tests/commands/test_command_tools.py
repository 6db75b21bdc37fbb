import asyncio
import json
import subprocess
import sys
import tomllib

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FERRULE, ROOT, Wire, ferrule, program, until

from ferrule import DefinitionError, Parameter, Policy, Runtime, Skill, ask, command_tool
from ferrule.sources.command.definitions import command_tools
from ferrule.sources.command.line import CommandLine
from ferrule.testing import Client, ScriptedApprover

TEXT, OPTIONAL, LIST = Parameter(), Parameter(required=False), Parameter("array", items=Parameter())
RIPGREP = ROOT / "examples" / "ripgrep.toml"


async def call(tool, arguments=None, **options):
    async with Client(Skill("test", items=[tool]), **options) as client:
        return await client.call(tool.name, arguments)


def echo(*words, **options):
    """A tool that prints each argument it got, with a NUL after it."""
    return command_tool("echo", ["printf", r"%s\0", "start", *words], **options)


async def received(tool, **arguments):
    result = await call(tool, arguments)
    assert not result.is_error, result.text
    return result.value["stdout"].split("\0")[1:-1]


@pytest.mark.parametrize("value", ["two words", "'\"", "$(touch x) `y` $HOME; *", "{{other}}", "é\n日本", ""])
async def test_a_value_is_one_literal_argument(value):
    tool = echo("{{value}}", "--other={{other}}", parameters={"value": TEXT, "other": TEXT})
    assert await received(tool, value=value, other="{{value}}") == [value, "--other={{value}}"]


def test_any_text_arrives_as_it_was_or_is_refused():
    tool = echo("{{first}}", "--", "{{second}}", parameters={"first": TEXT, "second": TEXT})
    texts = st.text("-= a{}$\0\n") | st.text()

    @given(texts, texts)
    def check(first, second):
        result = session.call_sync("echo", {"first": first, "second": second})
        assert result.is_error == (first.startswith("-") or "\0" in first + second)
        assert result.is_error or result.value["stdout"] == f"start\0{first}\0--\0{second}\0"

    with Runtime(Skill("test", items=[tool])) as runtime:
        session = runtime.session()
        check()


async def test_absent_values_flags_pairs_and_lists():
    tool = echo(
        "--count={{count}}",
        {"if": "all", "then": "--all"},
        ["--author", "{{author}}"],
        ["-e", "{{patterns}}"],
        "{{files}}",
        parameters={
            "count": {"type": "integer", "default": 10},
            "all": {"type": "boolean"},
            "author": OPTIONAL,
            "patterns": {"type": "array"},
            "files": LIST,
        },
    )
    assert tool.schema["required"] == ["files"]
    assert await received(tool, files=[], all=False, author=None) == ["--count=10"]
    assert await received(tool, count=0.0, all=True, author="A B", patterns=["x", 2], files=["a", "b c"]) == [
        *("--count=0", "--all", "--author", "A B", "-e", "x", "-e", "2", "a", "b c")
    ]


async def test_other_types_and_other_braces():
    parameters = {"on": Parameter("boolean"), "data": Parameter("object")}
    tool = echo(
        "{{on}}", '{"a":{{ data }}}', "{{.Name}} {{json .}}{{!end}}", "${HOME}", parameters=parameters
    )
    words = await received(tool, on=False, data={"b": 1.5})
    assert words == ["false", '{"a":{"b":1.5}}', "{{.Name}} {{json .}}{{end}}", "${HOME}"]


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["{{x}}"], "-v"),
        (["{{x}}"], "--"),
        (["{{x}}"], -5),
        (["{{x}}"], ["fine", "--bad"]),
        (["{{x}}.txt"], "-o"),
        (["{{x}}-v"], ""),
        (["--{{x}}"], "output=f"),
        (["-{{x}}"], "o"),
        (["-n{{x}}"], ""),
        ([["--author", "{{x}}"]], "-v"),
        ([{"if": "absent", "then": "--"}, "{{x}}"], "-v"),
        (["{{x}}", "--"], "-v"),
    ],
)
async def test_a_value_cannot_act_as_an_option(words, value):
    parameters = {"x": Parameter({str: "string", int: "integer", list: "array"}[type(value)])}
    parameters |= {"absent": OPTIONAL} if "absent" in str(words) else {}
    result = await call(echo(*words, parameters=parameters), {"x": value})
    assert result.is_error
    assert "x: " in result.text
    assert "would act as an option of printf" in result.text


async def test_where_a_dash_is_allowed():
    assert await received(echo("--", "{{x}}", parameters={"x": TEXT}), x="-v") == ["--", "-v"]
    assert await received(echo("--a={{x}}", parameters={"x": TEXT}), x="-v") == ["--a=-v"]
    assert await received(echo("{{x}}", parameters={"x": TEXT}, allow_options=["x"]), x="-v") == ["-v"]
    assert await received(echo("{{x}}", parameters={"x": Parameter(enum=["-v"])}), x="-v") == ["-v"]
    assert await received(echo("-{{x}}", parameters={"x": Parameter("integer")}), x=20) == ["-20"]


async def test_a_value_cannot_become_shell_code(tmp_path):
    tool = command_tool("greet", ["sh", "-c", "echo hi {{name}}"], parameters={"name": TEXT})
    assert (await call(tool, {"name": "there"})).text == "hi there\n"
    assert "shell code" in (await call(tool, {"name": "; touch x"}, root=tmp_path)).text
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="shell code"):
        CommandLine("a.cmd", ["{{x}}"], [], [], {"x": []}).arguments({"x": "a&b"}, is_batch_file=True)


async def test_streams_and_exit_codes():
    command = ["sh", "-c", "echo out; printf err >&2; exit {{code}}"]
    tool = command_tool("run", command, parameters={"code": Parameter("integer")}, ok_exit_codes=[1])
    results = [await call(tool, {"code": code}) for code in range(3)]
    assert [result.is_error for result in results] == [False, False, True]
    assert results[2].value == results[2].structured == {"stdout": "out\n", "stderr": "err", "exit_code": 2}
    assert results[2].text == "out\n[stderr]\nerr\n[exit code 2]"
    assert (await call(command_tool("quiet", ["true"]))).text == "[no output]"


async def test_a_command_does_not_hand_its_credentials_to_the_model():
    script = 'echo "> Authorization: $API_TOKEN" >&2; echo "$API_TOKEN $PAGE_TOKEN"'
    env = {"API_TOKEN": "0f3a-77c1-90ff", "PAGE_TOKEN": "{{page}}"}
    tool = command_tool("verbose", ["sh", "-c", script], parameters={"page": TEXT}, env=env)
    result = await call(tool, {"page": "the-second-page"})
    assert result.value == {
        "stdout": "*** the-second-page\n",
        "stderr": "> Authorization: ***\n",
        "exit_code": 0,
    }


async def test_folder_environment_and_stdin(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.setenv("MY_TOKEN", "{{who}}-h2")
    tool = command_tool(
        "run",
        ["sh", "-c", 'pwd; echo "$WHO $GIVEN ${UNSET-unset} ${MY_TOKEN-unset}"; cat'],
        parameters={"who": TEXT, "absent": OPTIONAL},
        cwd="sub",
        env={"WHO": "{{who}}", "GIVEN": "${MY_TOKEN}", "UNSET": "{{absent}}"},
        stdin="to {{who}}",
        permission=lambda *_: ask("test"),
    )
    approver = ScriptedApprover("once")
    result = await call(tool, {"who": "${MY_TOKEN}"}, root=tmp_path, approve=approver)
    assert result.text == f"{tmp_path}/sub\n${{MY_TOKEN}} {{{{who}}}}-h2 unset unset\nto ${{MY_TOKEN}}"
    assert "-h2" not in repr(approver.asked)
    assert '< "to ${MY_TOKEN}" (in sub)' in repr(approver.asked)
    assert "sub" in (await call(tool, {"who": ""}, root=tmp_path / "sub", policy=Policy("bypass"))).text


async def test_a_timeout_keeps_what_was_printed():
    result = await call(command_tool("slow", ["sh", "-c", "echo begun; sleep 300"], timeout=0.5))
    assert (result.is_error, result.text) == (True, "begun\n[timed out after 0.5 s]")


async def test_cancelling_a_call_ends_the_group(tmp_path):
    tool = command_tool("slow", ["sh", "-c", "sleep 300 & echo $! > new; mv new pid; wait"])
    task = asyncio.create_task(call(tool, root=tmp_path))
    while not (tmp_path / "pid").exists():
        await asyncio.sleep(0.01)
    grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
    task.cancel()
    await asyncio.wait([task])
    grandchild.wait(10)
    assert not grandchild.is_running()


def test_a_host_that_hangs_up_leaves_no_child(tmp_path):
    command = '["sh", "-c", "sleep 300 & echo $! > new; mv new pid; wait"]'
    (tmp_path / "ferrule.toml").write_text(f"skills.slow.tools.hang.command = {command}")
    with Wire(*FERRULE, "serve", "ferrule.toml", cwd=tmp_path) as wire:
        wire.start("tools/call", name="hang")
        until((tmp_path / "pid").exists, 30)
        grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
        wire.process.stdin.close()
        assert wire.process.wait(10) == 0
    grandchild.wait(10)


async def test_long_output_is_bounded_for_the_model():
    result = await call(command_tool("many", ["seq", "500000"]))
    assert len(result.text) < 50_000
    assert result.structured is None
    assert result.value["stdout"].count("\n") == 500_000


def test_a_tool_that_cannot_run_is_disabled_and_says_why(tmp_path):
    script = tmp_path / "run.sh"
    [tool] = command_tools({"run": {"command": ["./run.sh"]}}, tmp_path)
    assert (tool.is_enabled, tool.why_disabled) == (False, f"The program {script} does not exist.")
    script.write_text("#!/bin/sh\n")
    assert "chmod +x" in command_tool("run", [str(script)]).why_disabled
    script.chmod(0o755)
    assert tool.is_enabled
    assert "no-such-program is not installed" in command_tool("run", ["no-such-program"]).why_disabled
    unset = command_tool("run", ["true"], env={"A": "${NO_SUCH_VARIABLE}"})
    assert not unset.is_enabled
    assert "NO_SUCH_VARIABLE" in unset.why_disabled


async def test_a_files_paths_start_beside_it(tmp_path):
    (tmp_path / "where.py").write_text("import os; print(os.getcwd(), end='')")
    command = [sys.executable, "./where.py"]
    plain, beside = command_tools(
        {"a": {"command": command}, "b": {"command": command, "cwd": "."}}, tmp_path
    )
    assert (await call(plain, root=ROOT)).text == str(ROOT)
    assert (await call(beside, root=ROOT)).text == str(tmp_path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('command = "git log"', "write a list"),
        ("command = []", "program's fixed name"),
        ('command = ["{{x}}"]\nparameters.x = {}', "program's fixed name"),
        ('description = "x"', "command: is required"),
        ('comand = ["a"]', "comand: unknown key. Did you mean 'command'?"),
        ('command = ["a"]\nreadonly = true', "Did you mean 'read_only'?"),
        ('command = ["a"]\nread_only = "yes"', "read_only: expected boolean"),
        ('command = ["a", "{{x}}"]\nparameters.x = { defualt = 1 }', "Did you mean 'default'?"),
        ('command = ["a", "{{x}}"]\nparameters.x = { type = "int" }', "Did you mean 'integer'?"),
        ('command = ["a", "{{x}}"]\nparameters.x = { default = 1 }', "default of 'x'"),
        ('command = ["a"]\nparameters = { x = {}, y = "string" }', "parameters.y: expected object"),
        ('command = ["a", { if = "x", than = "-x" }]', "Did you mean 'then'?"),
        ('command = ["a", "{{cuont}}"]\nparameters.count = {}', "Did you mean 'count'?"),
        ('command = ["a"]\nparameters.count = {}', "'count' is never used"),
        ('command = ["a"]\ncwd = "{{x}}"\nparameters.x = {}', "cwd cannot take a parameter"),
        ('command = ["a"]\ntimeout = 0', "timeout must be a positive"),
        (
            'command = ["a", "{{x}}{{y}}"]\nparameters = { x.type = "array", y.type = "array" }',
            "cannot be spread together",
        ),
    ],
)
def test_a_bad_table_names_its_fault(table, message, tmp_path):
    with pytest.raises(DefinitionError, match="Tool 'bad'") as caught:
        command_tools({"bad": tomllib.loads(table)}, tmp_path)
    assert message in str(caught.value)


def test_git_log_from_a_config_file(tmp_path):
    git = [program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (
        ["init", "-q"],
        *(["commit", "-q", "--allow-empty", "-m", message] for message in ("one", "two")),
    ):
        subprocess.run([*git, *words], cwd=tmp_path, check=True)
    (tmp_path / "ferrule.toml").write_text(
        """
        [skills.git.tools.git_log]
        description = "Show recent commits"
        command = ["git", "log", "--format=%s", "--max-count={{count}}", "{{ref}}"]
        read_only = true
        parameters.count = { type = "integer", default = 10 }
        parameters.ref = { type = "string" }
        """
    )
    done = ferrule("call", "ferrule.toml", "git_log", "ref=HEAD", "count=1", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["structuredContent"] == {"stdout": "two\n", "stderr": "", "exit_code": 0}
    refused = ferrule("call", "ferrule.toml", "git_log", "ref=--output=x.txt", cwd=tmp_path)
    assert (refused.returncode, "would act as an option" in refused.stderr) == (1, True)
    assert not (tmp_path / "x.txt").exists()


async def test_the_ripgrep_example(tmp_path):
    program("rg")
    [tool] = command_tools(tomllib.loads(RIPGREP.read_text())["skills"]["search"]["tools"], RIPGREP.parent)
    root, sibling = tmp_path / "root", tmp_path / "root-evil"
    for folder in (root, sibling):
        folder.mkdir()
        (folder / "a.txt").write_text("Needle\n--version\n")
    (root / ".env").write_text("needle=secret\n")
    (root / "link").symlink_to(sibling)

    async def search(query, **arguments):
        return await call(tool, {"query": query, **arguments}, root=root, policy=Policy(deny="ripgrep(.env)"))

    assert (await search("needle", ignore_case=True)).text == "./a.txt:1:Needle\n"
    assert (await search("--version")).text == "./a.txt:2:--version\n"
    assert [(await search(query)).is_error for query in ("absent", "(")] == [False, True]
    for path in ("../root-evil", "link", str(sibling), "link/../root-evil", ".env"):
        assert (await search("eedle", path=path)).refused


async def test_a_path_is_refused_where_the_file_tools_would_refuse_to_read_it(tmp_path):
    show = command_tool("show", ["cat", "{{path}}"], parameters={"path": TEXT}, paths=["path"])
    for name in (".env", "salaries.csv", "open.txt"):
        (tmp_path / name).write_text("KEY=value")
    (tmp_path / "link").symlink_to(".env")

    async def is_refused(path, **rules):
        return (await call(show, {"path": path}, root=tmp_path, policy=Policy(**rules))).refused

    assert [await is_refused(path) for path in (".env", "link", "open.txt")] == [True, True, False]
    assert await is_refused("salaries.csv", deny=["read_file(salaries.csv)"])
    assert not await is_refused(".env", allow=["show(.env)"])
    assert not await is_refused(".env", allow=["read_file(.env)"])


@pytest.mark.parametrize("argument", ["docs/{{path}}.md", "--file=docs/{{path}}.md", "-Idocs/{{path}}.md"])
async def test_a_path_is_checked_as_the_program_gets_it(tmp_path, argument):
    show = echo(argument, parameters={"path": TEXT}, paths=["path"])
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/link.md").symlink_to(tmp_path.parent / "outside")
    policy = Policy(deny=["read_file(docs/private/**)", "echo(docs/pay.md)"])
    async with Client(Skill("test", items=[show]), root=tmp_path, policy=policy) as client:
        refusals = [
            (await client.call("echo", path=path)).refused for path in ("link", "private/a", "pay", "a")
        ]
        assert refusals == [True, True, True, False]
        assert client.runtime.warnings() == []


async def test_a_path_may_follow_a_folder_that_its_author_chose_outside_the_workspace():
    show = echo("/var/log/{{path}}", parameters={"path": TEXT}, paths=["path"])
    assert await received(show, path="app.log") == ["/var/log/app.log"]
    assert (await call(show, {"path": "../../etc/passwd"})).refused


async def test_in_a_table_only_what_says_so_is_required(tmp_path):
    tables = tomllib.loads("""
        [log]
        command = ["printf", "[%s]", "--max-count={{count}}", "{{ref}}", "{{where}}", "{{text}}"]
        parameters.count = { type = "integer", default = 10 }
        parameters.ref = { type = "string" }
        parameters.where = { type = "object", properties = { a = {}, b = { required = true } } }
        parameters.text = { required = true }
    """)
    [tool] = command_tools(tables, tmp_path)
    assert tool.schema["required"] == ["text"] and tool.schema["properties"]["where"]["required"] == ["b"]
    assert (await call(tool, {"text": "a"})).text == "[--max-count=10][a]"


async def test_no_other_value_takes_the_place_of_an_absent_path(tmp_path):
    parameters = {"file": OPTIONAL, "label": OPTIONAL, "text": OPTIONAL}
    tool = echo("{{file}}", ["--label", "{{label}}"], "{{text}}", parameters=parameters, paths=["file"])
    assert await received(tool, file="a", text="b") == ["a", "b"]
    assert await received(tool, label="c") == ["--label", "c"]
    result = await call(tool, {"text": str(tmp_path / "outside")})
    assert result.is_error and "file: is required, or text would take its place" in result.text


async def test_a_value_cannot_have_the_program_read_a_file(tmp_path):
    (tmp_path / "key").write_text("secret")
    tool = echo("{{text}}", parameters={"text": OPTIONAL}, cwd=tmp_path)
    for value in ("@key", f"@{tmp_path}/key", "field=@key;type=text/plain"):
        assert "read that file" in (await call(tool, {"text": value})).text
    for value in ("@scope/package", "@{upstream}", "ann@example.com"):
        assert await received(tool, text=value) == [value]


@pytest.mark.parametrize("options", ["-c", "-ce", "-Eeuc", "-c --", "-c -o pipefail", "-eco pipefail -u"])
async def test_a_script_is_known_whatever_options_come_before_it(options):
    parameters = {"text": OPTIONAL}
    inline = command_tool("run", ["bash", *options.split(), "echo {{text}}"], parameters=parameters)
    assert "read as shell code" in (await call(inline, {"text": "a; echo b"})).text
    passed = command_tool("run", ["bash", *options.split(), 'echo "$0"', "={{text}}"], parameters=parameters)
    assert (await call(passed, {"text": "a; echo b"})).text == "=a; echo b\n"
