"""These targets parse what decides whether a call runs: rules, grants, callers' values and git commands."""

import asyncio
import os
import shlex
from typing import Any

import msgspec
from fuzz.target import Unsuitable, as_json, as_text, target

import ferrule
from ferrule.builtin.shell.git.prediction import git_commands
from ferrule.builtin.shell.syntax import subjects
from ferrule.core.masking import mask
from ferrule.policy.grants import Grant, covering, describe_grant, grant_for
from ferrule.policy.lint import rule_problems
from ferrule.sources.servers import placeholders

skill = ferrule.Skill("fuzz")


@skill.tool
def copy(path: str, url: str = "", command: str = "", force: bool = False) -> None:
    """Do nothing."""


@target(
    "bash(git [*]st?*) by scope:a\nenv A=1 git status | cat > x && bash -c 'rm $(ls)'",
    "*(~/**/a.{md,txt})\nb://u:p@h",
    "copy(path=docs/**, url=https://*.example.com/v1/**, force=false)\nhttps://a.example.com/v1/../x",
    'copy("a/**, b/**")\n../a/b',
    refusals=[ferrule.DefinitionError],
)
def rules(data, folder):
    text, _, subject = as_text(data).partition("\n")
    mask(subject)
    policy = ferrule.Policy(allow=[text], deny=[text])
    list(rule_problems(policy, skill.tools.values(), (), (), str(folder)))
    candidates = [ferrule.Subject(subject), ferrule.Subject(subject, is_path=True), *subjects(subject)]
    for rule in policy.rules:
        rule.names(ferrule.Caller(subject))
        for candidate in candidates:
            rule.matches(candidate)
            rule.might_match(candidate, read_only=False)


CLAIMS = {"roles": ["admin"], "groups": "ops", "email": "a@example.com", "email_verified": True}


@target(
    ["role:admin, group:ops, email:*@example.com", "pat", CLAIMS],
    ["ci-*, a[:]b, scope:x, role:{a,b}", "ci-1", {"realm_access": {"roles": ["a"]}, "cognito:groups": ["b"]}],
    refusals=[ferrule.DefinitionError],
)
def callers(data, folder):
    names, caller_id, claims = as_json(data, tuple[str, str, dict[str, Any]])
    caller = ferrule.Caller(caller_id, claims=claims)
    [allow] = ferrule.Policy(allow=[f"copy by {names}"]).rules
    [deny] = ferrule.Policy(deny=[f"copy by {names}"]).rules
    if allow.names(caller):
        assert deny.names(caller), "A rule that restricts must match whenever one that allows does."


@target(["auth0|pat", {"team": "red"}], ["../a", {"team": ["~", 1]}], refusals=[ferrule.ToolError])
def caller_values(data, folder):
    caller_id, claims = as_json(data, tuple[str, dict[str, Any]])
    caller = ferrule.Caller(caller_id, claims=claims)
    values = placeholders.values_of(caller, ["caller.id", "caller.claims.team"])
    path = placeholders.fill_placeholders("/notes/${caller.claims.team}/${caller.id}", values, is_path=True)
    assert os.path.normpath(path) == path and path.count("/") == 3
    assert not placeholders.fill_argument("${caller.id}", values).startswith("-")


GRANT = {
    "source": "a",
    "skill": "files",
    "tool": "write_file",
    "scopes": [{"text": "/a/b", "is_folder": True}, {"text": "git commit"}],
    "risks": ["changes", "purge"],
}


@target([GRANT, GRANT], [GRANT | {"arguments": "c", "rule": "write_*"}, GRANT | {"scopes": None}])
def grants(data, folder):
    approved, later = as_json(data, tuple[Grant, Grant])
    assert msgspec.json.decode(msgspec.json.encode(approved), type=Grant) == approved
    assert covering([grant_for("conversation", approved)], approved)
    for answer in ("conversation", "tool", "skill"):
        grant = grant_for(answer, approved)
        describe_grant(grant)
        if covering([grant], later):
            assert later.skill == approved.skill and later.risks <= approved.risks


@target({"path": "docs/a.md", "url": "https://example.com/", "more": [1.5, None, {"a": "\x1b[2J"}]})
def approvals(data, folder):
    """Store the approval of any arguments, answer it, and check that the answer is good exactly once."""
    arguments = as_json(data, dict[str, Any])
    tool = ferrule.Tool("send", "Do nothing.", lambda args, ctx: "sent", schema={"type": "object"})
    policy = ferrule.Policy(ask=["send"])

    async def approve_late():
        mail = ferrule.Skill("mail", items=[tool])
        async with ferrule.Runtime(mail, policy=policy, state=folder / "state.db") as runtime:
            session = runtime.session()
            result = await session.call("send", arguments)
            if result.text.startswith("Invalid arguments"):
                raise Unsuitable
            assert result.approval, result.text
            assert "\x1b" not in result.approval.text
            await runtime.answer(result.approval.id, "once")
            assert (await session.call("send", arguments)).text == "sent"
            assert (await session.call("send", arguments)).refused

    asyncio.run(approve_late())


@target(
    "cd ~/a && git -C b fetch && git checkout -b 'c d' origin/c -- e",
    "git commit -am x; git rebase main; git stash pop 1; git restore --source=HEAD~1 a",
    "git worktree add -b x ../y; git clone a .; git branch -D x; git mv a b; git clean -fd",
)
def git_predictions(data, folder):
    line = as_text(data)
    if "\0" in line:
        raise Unsuitable  # No command line can hold a NUL.
    for command in git_commands(line, str(folder)):
        command.worktree()
        command.clones_into(str(folder))
        shlex.split(command.prediction_script())  # This raises if a word was left unquoted and holds a quote.
