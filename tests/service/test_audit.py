import asyncio
import json
import stat
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr
from support import ferrule

from ferrule import Caller, Context, Policy, Runtime, SetupError, Skill, Tool, ToolError, secret


@pytest.fixture
def skill():
    skill = Skill("test")
    skill.tool(lambda: "page", name="fetch", read_only=True, untrusted=True)
    skill.add(Tool("anything", "Takes any arguments.", lambda args, ctx: None, {"type": "object"}))

    @skill.tool
    async def outer(ctx: Context):
        await ctx.call("anything")
        raise ToolError("It broke")

    @skill.tool
    async def hang():
        await asyncio.Event().wait()

    @skill.tool
    def write(path: str, pin: SecretStr | None = None): ...

    return skill


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
async def trail(skill, tmp_path):
    path, policy = tmp_path / "audit.jsonl", Policy(deny=["write(.env)"])
    async with Runtime(skill, policy=policy, audit=path) as runtime:
        session = runtime.session(caller=Caller("first"), approve=lambda _: "conversation")
        for call in [("write", {"path": ".env"}), ("write", {}), ("absent", {}), ("outer", {})]:
            await session.call(*call)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.call("hang"), 0.05)
        await session.run([("fetch", {}), ("write", {"path": "a"}), ("write", {"path": "a"})])
        await runtime.session(caller=Caller("second")).call("fetch")
    return path


def test_every_call_gets_a_line(trail):
    fields = "tool", "verdict", "step", "rule", "approval", "outcome", "parent"
    entries = lines(trail)
    assert [tuple(entry[name] for name in fields) for entry in entries[:-1]] == [
        ("write", "deny", "rule", "write(.env)", None, "refused", None),
        ("write", None, None, None, None, "invalid", None),
        ("absent", None, None, None, None, "invalid", None),
        ("anything", "allow", "tool", None, None, "ok", "outer"),
        ("outer", "allow", "tool", None, None, "error", None),
        ("hang", "allow", "tool", None, None, "cancelled", None),
        ("fetch", "allow", "tool", None, None, "ok", None),
        ("write", "ask", "taint", None, "conversation", "ok", None),
        ("write", "ask", "taint", None, "grant", "ok", None),
    ]
    assert entries[5]["duration_ms"] > 0 and entries[6]["untrusted"]
    assert entries[7]["marks"] == [{"kind": "untrusted", "skill": "test", "origin": "fetch"}]
    assert stat.S_IMODE(trail.stat().st_mode) == 0o600


async def test_secrets_stay_out_and_long_text_is_cut(skill, tmp_path):
    known = secret("known-hunter2")
    arguments = {
        "url": "postgres://app:hunter2@db/x",
        "headers": [{"Authorization": "Basic hunter2", "X-Api-Key": "hunter2", "Accept": "text/html"}],
        "password": ["hunter2"],
        "long": "x" * 1992 + known + "y" * 100_000,
        known: 1,
    }
    async with Runtime(skill, audit=tmp_path / "audit") as runtime:
        await runtime.session().run([("anything", arguments), ("write", {"path": "a", "pin": "hunter2"})])
        await runtime.session().call("write", '{"path": 1, "password": "hunter2"}')
    written = (tmp_path / "audit").read_text()
    assert "hunter2" not in written and "known-" not in written and len(written) < 4000
    assert "text/html" in written and "(102,005 characters)" in written


class Card(BaseModel):
    holder: str
    pin: SecretStr
    spare: "Card | None" = None


async def test_passwords_stay_out_at_any_depth(skill, tmp_path):
    @skill.tool
    def pay(card: Card, codes: list[SecretStr]): ...

    card = {"holder": "first", "pin": "4711", "spare": {"holder": "second", "pin": "4712"}}
    async with Runtime(skill, audit=tmp_path / "audit") as runtime:
        await runtime.session().call("pay", {"card": card, "codes": ["4713"]})
    card = {"holder": "first", "pin": "***", "spare": {"holder": "second", "pin": "***"}}
    assert lines(tmp_path / "audit")[0]["arguments"] == {"card": card, "codes": "***"}


def test_a_line_cut_within_a_character_is_reported_and_hides_no_other(tmp_path):
    program = """if True:
        import ferrule, pathlib, resource
        with ferrule.Runtime(audit="audit") as runtime:
            runtime.session().call_sync("é" * 50)
            written = pathlib.Path("audit").read_bytes()
            _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(written) + written.index("é".encode()) + 1, most))
            runtime.session().call_sync("é" * 50)
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
            runtime.session().call_sync("after")
    """
    run = subprocess.run([sys.executable, "-B", "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "missing from the audit file" in run.stderr
    run = ferrule("log", tmp_path / "audit", "--json")
    assert [json.loads(line)["tool"] for line in run.stdout.splitlines()] == ["é" * 50, "after"]
    assert run.returncode == 1 and "line 2" in run.stderr


@given(st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.text()), max_size=4))
def test_any_arguments_make_one_line(tmp_path_factory, arguments):
    path = tmp_path_factory.mktemp("audit") / "audit"
    with Runtime(audit=path) as runtime:
        runtime.session().call_sync("a\nb", arguments)
    assert [line["tool"] for line in lines(path)] == ["a\nb"]


async def test_a_rotated_file_is_made_again_and_an_unwritable_one_is_refused(skill, tmp_path):
    async with Runtime(skill, audit=tmp_path / "audit") as runtime:
        (tmp_path / "audit").rename(tmp_path / "old")
        await runtime.session().call("fetch")
    assert len(lines(tmp_path / "audit")) == 1
    with pytest.raises(SetupError, match="audit file"):
        Runtime(skill, audit=tmp_path / "absent" / "audit")


@pytest.mark.parametrize(
    ("flags", "tools"),
    [
        (["--caller", "sec*"], ["fetch"]),
        (["--verdict", "ask", "--since", "1h"], ["write", "write"]),
        (["--outcome", "invalid", "--tool", "a*"], ["absent"]),
        (["--last", "2"], ["write", "fetch"]),
        (["--since", "2999-01-01"], []),
    ],
)
def test_log_filters(trail, flags, tools):
    run = ferrule("log", trail, "--json", *flags)
    assert (run.returncode, [json.loads(line)["tool"] for line in run.stdout.splitlines()]) == (0, tools)


def test_log_shows_a_table_and_names_a_line_that_it_cannot_read(trail):
    trail.write_bytes(b'{"version": 1, "ti\n' + trail.read_bytes())
    run = ferrule("log", trail)
    assert "deny by write(.env)" in run.stdout and len(run.stdout.splitlines()) == 11
    assert run.returncode == 1 and "line 1" in run.stderr
    assert ferrule("log", trail.with_name("absent")).returncode == 2


async def test_arguments_that_are_refused_midway_get_a_line(tmp_path):
    skill = Skill("s")

    @skill.tool
    async def visit(ctx: Context, place: str) -> None:
        await ctx.authorize({"place": "vault"})

    async with Runtime(skill, policy=Policy(deny="visit(vault)"), audit=tmp_path / "audit") as runtime:
        await runtime.session().call("visit", {"place": "hall"})
    inner, outer = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert (inner["arguments"], inner["rule"], inner["parent"]) == (
        {"place": "vault"},
        "visit(vault)",
        "visit",
    )
    assert inner["outcome"] == outer["outcome"] == "refused"


async def test_credentials_are_known_in_the_shapes_that_they_come_in(skill, tmp_path):
    arguments = {"privateKey": "hush", "pwd": "hush", "body": '{"password": "hush"}', "monkey": "seen"}
    arguments |= {
        "issueKey": "seen-1",
        "key": "reports/2026/seen.csv",
        "stripe_key": "sk_hush4eC39HqLyjWDarj",
    }
    arguments["headers"] = [{"name": "X-Api-Key", "value": "hush"}, {"name": "Accept", "value": "seen"}]
    async with Runtime(skill, audit=tmp_path / "audit") as runtime:
        await runtime.session().call("anything", arguments)
    line = (tmp_path / "audit").read_text()
    assert (line.count("hush"), line.count("seen")) == (0, 4)


async def test_a_line_that_an_earlier_process_left_unfinished_does_not_spoil_the_next(skill, tmp_path):
    (tmp_path / "audit").write_text('{"tool": "cut sh')
    for _ in range(2):
        async with Runtime(skill, audit=tmp_path / "audit") as runtime:
            await runtime.session().call("fetch")
    _, *lines = (tmp_path / "audit").read_text().splitlines()
    assert [json.loads(line)["tool"] for line in lines] == ["fetch", "fetch"]
