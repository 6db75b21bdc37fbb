"""What each answer covers, and that none covers more risk than was approved."""

import asyncio
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ferrule import Context, Policy, Runtime, Skill, Tool, allow, ask, load, load_all
from ferrule.core.data import digest
from ferrule.core.taint import TaintLabel
from ferrule.policy.grants import Grant, Scope, covering, grant_for, saved_grant_for, taint_sources_of
from ferrule.policy.taint import taint_gate_reason
from ferrule.runtime.grants import source_digest
from ferrule.testing import Client, ScriptedApprover

GRANTING = ["conversation", "tool", "skill", "tool_always", "skill_always"]


def asks(*_):
    return ask("it changes something")


def world():
    """Each tool returns its own name, so a result shows whether it ran."""
    web, vault, diary, notes, mail = map(Skill, ["web", "vault", "diary", "notes", "mail"])
    web.tool(lambda: "fetch", name="fetch", read_only=True, untrusted=True)
    vault.tool(lambda: "secret", name="secret", read_only=True, private=True)
    diary.tool(lambda: "diary", name="diary", read_only=True, private=True)
    notes.tool(lambda path, text="": "write", name="write", subject="path", permission=asks)
    notes.tool(lambda: "erase", name="erase", permission=asks)
    mail.tool(lambda to="": "send", name="send", open_world=True, permission=asks)

    @notes.tool(
        open_world=lambda arguments: arguments["network"],
        permission=lambda arguments, _: ask("it runs", risks=["root"] if arguments["as_root"] else []),
    )
    def run(network: bool = False, as_root: bool = False) -> str:
        return "run"

    return [web, vault, diary, notes, mail]


async def ran(client, name, **arguments):
    return (await client.call(name, arguments)).value == name


@pytest.mark.parametrize(
    ("answer", "covered"),
    [
        ("once", []),
        ("conversation", ["same"]),
        ("tool", ["same", "same folder", "below"]),
        ("tool_always", ["same", "same folder", "below"]),
        ("skill", ["same", "same folder", "below", "longer name", "escape", "other tool"]),
        ("skill_always", ["same", "same folder", "below", "longer name", "escape", "other tool"]),
    ],
)
async def test_what_each_answer_covers(answer, covered, tmp_path):
    calls = {
        "same": ("write", {"path": "docs/a.md"}),
        "same folder": ("write", {"path": "docs/b.md"}),
        "below": ("write", {"path": "docs/api/c.md"}),
        "longer name": ("write", {"path": "docs-private/a.md"}),
        "escape": ("write", {"path": "docs/../app.py"}),
        "other tool": ("erase", {}),
        "other skill": ("send", {}),
    }
    async with Client(world(), approve=ScriptedApprover(answer), root=tmp_path) as client:
        assert await ran(client, "write", path="docs/a.md")
        assert [case for case, (name, given) in calls.items() if await ran(client, name, **given)] == covered
    async with Client(world(), root=tmp_path) as next_day:
        assert await ran(next_day, "write", path="docs/a.md") == answer.endswith("always")
    async with Client(world(), root=tmp_path, caller="another") as another:
        assert not await ran(another, "write", path="docs/a.md")


@pytest.mark.parametrize("answer", GRANTING)
async def test_a_grant_from_an_untainted_conversation_does_not_pass_the_taint_gate(answer):
    async with Client(world(), approve=ScriptedApprover(answer)) as client:
        assert await ran(client, "erase")
        await client.call("fetch")
        assert not await ran(client, "erase")


@pytest.mark.parametrize("answer", GRANTING)
async def test_a_grant_after_untrusted_input_sends_nothing_private_that_is_read_later(answer):
    async with Client(world(), approve=ScriptedApprover(answer, answer)) as client:
        await client.call("fetch")
        assert await ran(client, "send") and await ran(client, "send")
        await client.call("secret")
        assert await ran(client, "send") and await ran(client, "send")
        await client.call("diary")
        assert not await ran(client, "send")


async def test_a_grant_saved_after_untrusted_input_is_not_for_tomorrows():
    async with Client(world(), approve=ScriptedApprover("skill_always")) as client:
        await client.call("fetch")
        assert await ran(client, "erase") and await ran(client, "erase")
        async with Client(world()) as next_day:
            assert await ran(next_day, "erase")
            await next_day.call("fetch")
            assert not await ran(next_day, "erase")
        [saved] = await client.runtime.approvals.grants()
        await client.runtime.approvals.revoke(saved.id)
        assert not await ran(client, "erase")


@pytest.mark.parametrize("answer", GRANTING[1:])
async def test_a_grant_covers_neither_the_network_nor_a_risk_that_its_call_lacked(answer):
    async with Client(world(), approve=ScriptedApprover(answer)) as client:
        assert await ran(client, "run")
        assert not await ran(client, "run", network=True)
        assert not await ran(client, "run", as_root=True)


async def test_a_skill_may_continue_after_its_own_results_but_not_send_its_own_secrets():
    browser = Skill("browser")
    browser.tool(lambda: "click", name="click", untrusted=True, open_world=True, permission=asks)
    browser.tool(lambda: "cookies", name="cookies", read_only=True, private=True)
    async with Client(browser, approve=ScriptedApprover("skill")) as client:
        assert await ran(client, "click") and await ran(client, "click")
        await client.call("cookies")
        assert not await ran(client, "click")


async def test_no_grant_outranks_a_rule():
    person = ScriptedApprover("skill_always", "conversation")
    policy = Policy(deny=["write(secrets/**)"], ask=["erase"])
    async with Client(world(), approve=person, policy=policy) as client:
        assert await ran(client, "write", path="a")
        assert not await ran(client, "write", path="secrets/a")
        assert await ran(client, "erase") and await ran(client, "erase")
    assert [approval.tool for approval in person.asked] == ["write", "erase"]
    assert list(person.asked[1].choices) == ["no", "once", "conversation"]


async def test_a_saved_grant_lapses_with_its_source():
    async with Client(world(), approve=ScriptedApprover("skill_always")) as client:
        assert await ran(client, "erase")
    moved = world()
    moved[3].source = "/elsewhere/notes.py"
    async with Client(moved) as client:
        assert not await ran(client, "erase")


@pytest.mark.parametrize("policy", [Policy("bypass"), Policy(allow=["*"], allow_tainted=["*"]), Policy()])
async def test_a_tool_can_insist_on_a_person_every_time(policy):
    skill = Skill("shell")

    def permission(arguments, _):
        return ask("it is unconfined", every_time=True) if arguments["unconfined"] else allow()

    @skill.tool(permission=permission)
    def run(ctx: Context, unconfined: bool) -> bool:
        return ctx.approved

    person = ScriptedApprover("once", "skill")
    async with Client(skill, approve=person, policy=policy) as client:
        assert (await client.call("run", unconfined=False)).value is False
        assert (await client.call("run", unconfined=True)).value is True
        assert (await client.call("run", unconfined=True)).refused
    assert list(person.asked[0].choices) == ["no", "once"]


async def test_one_answer_covers_the_calls_that_are_queued_behind_it():
    asked = []

    async def approve(approval):
        asked.append(approval)
        await asyncio.sleep(0.01)
        return "tool"

    async with Client(world(), approve=approve) as client:
        assert all(await asyncio.gather(*(ran(client, "send", to=str(number)) for number in range(5))))
    assert len(asked) == 1


async def test_a_grant_that_0_1_0_stored_still_covers_its_call():
    async with Runtime(world()) as runtime:
        session = runtime.session()
        await session.conversation.records("grant").put(digest(["erase", {}]), "granted")
        assert (await session.call("erase")).text == "erase"


words = st.frozensets(st.sampled_from("abc"))
folders = st.lists(st.sampled_from(["a", "ab", "b"]), max_size=3).map(lambda parts: "/" + "/".join(parts))
scopes = st.none() | st.lists(st.builds(Scope, folders, st.booleans()), max_size=2).map(tuple)
names = st.sampled_from("xy")
needs = st.builds(Grant, names, names, names, names, scopes, words, words, st.sampled_from(["", "rule"]))
answers = st.sampled_from(GRANTING)


@given(needs, answers)
def test_an_answer_covers_the_call_that_it_was_given_for(need, answer):
    is_offered = answer == "conversation" or not need.rule
    assert bool(covering([grant_for(answer, need)], need)) == is_offered


@given(needs, answers, words, words, names, names)
def test_a_grant_covers_nothing_riskier_and_nothing_foreign(approved, answer, risks, taint, source, skill):
    later = replace(approved, risks=risks, taint_sources=taint, source=source, skill=skill, rule="")
    is_same_skill = (source, skill) == (approved.source, approved.skill)
    is_within = is_same_skill and risks <= approved.risks
    assert bool(covering([grant_for(answer, approved)], later)) == (
        is_within and taint <= approved.taint_sources
    )
    assert bool(covering([saved_grant_for(answer, approved)], later)) == (is_within and not taint)


@given(folders, folders)
def test_a_folder_holds_just_what_lies_below_it(outer, inner):
    parts = [part for part in outer.split("/") if part]
    is_below = [part for part in inner.split("/") if part][: len(parts)] == parts
    assert Scope(outer, True).holds(Scope(inner, True)) == is_below


labels = st.builds(TaintLabel, st.sampled_from(["untrusted", "private"]), names)


@given(st.lists(labels, max_size=4).map(tuple), st.booleans(), st.booleans())
def test_a_call_has_taint_exactly_when_the_gate_asks(taint, read_only, open_world):
    is_gated = bool(taint_gate_reason(taint, read_only, open_world))
    assert bool(taint_sources_of(taint, "x", read_only, open_world)) == is_gated


@pytest.mark.parametrize("answer", [None, *GRANTING])
async def test_one_local_server_cannot_send_out_the_file_that_it_has_read(answer):
    def imported(name, **flags):
        return Tool(name, "", lambda *_: name, imported=True, private=True, **flags)

    outward = {"open_world": True, "untrusted": True}
    tools = [imported("fetch", read_only=True, **outward), imported("post", **outward)]
    server = Skill("desk", items=[*tools, imported("read", read_only=True)])
    async with Client(server, approve=ScriptedApprover(answer)) as client:
        assert await ran(client, "fetch") and await ran(client, "fetch")
        assert await ran(client, "post") == bool(answer)
        assert await ran(client, "read")
        assert not await ran(client, "fetch") and not await ran(client, "post")


async def test_the_taint_gate_does_not_hide_the_risk_that_a_tool_names():
    person = ScriptedApprover()
    async with Client(world(), approve=person) as client:
        await client.call("fetch")
        await client.call("run", as_root=True)
    assert person.asked[0].reason.endswith("after untrusted input from web (fetch); it runs")
    assert person.asked[0].choices["tool"] == "Yes to run (root), in this conversation"


@pytest.mark.parametrize(
    ("caller", "has_state", "holds"), [("bo", False, False), ("bo", True, True), ("local", False, True)]
)
async def test_whose_saved_grant_holds_under_another_root(caller, has_state, holds, tmp_path):
    state = tmp_path / "state.db" if has_state else None

    async def erases(folder, approve=None):
        (tmp_path / folder).mkdir(exist_ok=True)
        async with Runtime(world(), root=tmp_path / folder, state=state) as runtime:
            return await ran(runtime.session(caller=caller, approve=approve), "erase")

    assert await erases("staging", ScriptedApprover("tool_always"))
    assert await erases("staging")
    assert await erases("prod") == holds


@pytest.mark.parametrize(
    ("first", "second", "holds"),
    [
        ("", "", True),
        ("cwd = '${workspaceFolder}'", "cwd = '${workspaceFolder}'", True),
        ("cwd = '/srv/a'\nenv.TOKEN = 'first-token'", "cwd = '/srv/a'\nenv.TOKEN = 'second-token'", True),
        ("cwd = '/srv/a'", "cwd = '/srv/b'", False),
        ("cwd = '${workspaceFolder}/a'", "cwd = '${workspaceFolder}/b'", False),
        ("cwd = '.'", "cwd = '.'", False),
        ("", "cwd = '/srv/a'", False),
    ],
)
def test_a_grant_holds_in_another_project_unless_its_table_gives_another_cwd(first, second, holds, tmp_path):
    def source(project, lines):
        project.mkdir()
        (project / "ferrule.toml").write_text(f"[skills.db]\ncommand = ['mcp-server-db']\n{lines}")
        [skill] = load_all([project / "ferrule.toml"], root=project).skills
        return source_digest(skill, project)

    assert (source(tmp_path / "one", first) == source(tmp_path / "two", second)) == holds


async def test_a_grant_holds_in_a_workspace_whose_name_is_not_utf8(tmp_path):
    root = tmp_path / os.fsdecode(b"caf\xe9")
    root.mkdir()
    person = ScriptedApprover("tool")
    async with Client(load("files"), root=root, approve=person) as client:
        for name in "ab":
            assert not (await client.call("write_file", path=name, content="text")).is_error
    assert len(person.asked) == 1
