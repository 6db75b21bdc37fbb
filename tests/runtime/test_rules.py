"""Rules that mean what they say: named arguments, commands' flags, and reports of those that cannot match."""

import json
from fnmatch import fnmatchcase

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from ferrule import Policy, Runtime, Skill, Subject, allow, ask
from ferrule.policy import globs
from ferrule.policy.decide import Facts, decide
from ferrule.policy.globs import GlobIndex
from ferrule.policy.rules import Rule
from ferrule.testing import Client


def tools():
    skill = Skill("disk")

    @skill.tool(permission=lambda *_: ask("it copies"))
    def copy(path: str, target: str, force: bool = False) -> str:
        return "copied"

    @skill.tool(subject="path")
    def write(path: str, content: str = "") -> str:
        return "written"

    @skill.tool
    def sync() -> str:
        return "synced"

    return skill


async def effect(policy, name, root, **arguments):
    async with Client(tools(), policy=policy, root=root) as client:
        return (await client.session.explain(name, arguments)).effect


@pytest.mark.parametrize(
    ("rule", "path", "target", "expected"),
    [
        ("copy(docs/**)", "docs/a", "docs/b", "allow"),
        ("copy(docs/**)", "docs/a", "Makefile", "ask"),
        ("copy(docs/**)", "docs/a", "docs/link/b", "ask"),
        ("copy(path=docs/**)", "docs/a", "Makefile", "allow"),
        ("copy(path=docs/**)", "docs/../a", "docs/b", "ask"),
        ("copy(path=docs/**, target=out/**)", "docs/a", "out/b", "allow"),
        ("copy(path=docs/**, target=out/**)", "docs/a", "docs/b", "ask"),
        ("copy(path={docs,out}/**, force=false)", "out/a", "b", "allow"),
        ("copy(force=true)", "a", "b", "ask"),
        ("copy(paht=**)", "a", "b", "ask"),
    ],
)
async def test_an_allow_rule_covers_every_string_or_what_it_names(rule, path, target, expected, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/link").symlink_to(tmp_path.parent)
    assert await effect(Policy(allow=[rule]), "copy", tmp_path, path=path, target=target) == expected


async def test_a_deny_rule_can_name_an_argument_beside_the_subject(tmp_path):
    policy = Policy(deny=["write(content=*password*)"])
    assert await effect(policy, "write", tmp_path, path="a", content="my password\nis") == "deny"
    assert await effect(policy, "write", tmp_path, path="a", content="hello") == "allow"


@pytest.mark.parametrize(("path", "expected"), [("etc/keys", "deny"), ("etc", "ask"), ("et", "allow")])
async def test_a_denied_folder_cannot_be_moved_by_itself_or_with_its_parent(path, expected, tmp_path):
    assert await effect(Policy(deny=["*(etc/keys/**)"]), "write", tmp_path, path=path) == expected


@pytest.mark.parametrize(
    ("glob", "line", "expected"),
    [
        ("rm -rf *", "rm -fr x", "deny"),
        ("rm -rf *", "rm -v -f x -R", "deny"),
        ("rm -r -f *", "rm -rfv x", "deny"),
        ("rm -rf *", "rm --recursive --force x", "ask"),
        ("rm -rf *", "rm -f x", "allow"),
        ("rm -rf /", "rm -fr /", "deny"),
        ("rm -rf /", "rm -fr build", "allow"),
        ("git push*", "git -C . --no-pager push origin", "deny"),
        ("git push:*", "git -c a=b push", "deny"),
        ("git push*", "git commit -m push", "allow"),
        ("git push*", "git stash push", "allow"),
        ("git push --force*", "git push origin main --force-with-lease", "deny"),
        ("git push --force*", "git push -uf origin", "ask"),
        ("git push --force*", "git push origin main", "allow"),
        ("git reset --hard*", "git reset HEAD --har", "ask"),
        ("find * -delete", "find . -depth -ls -type d", "allow"),
    ],
)
def test_a_deny_rule_holds_however_the_flags_are_written(glob, line, expected):
    facts = Facts(allow(), False, [Subject(line)])
    assert decide("bypass", [Rule.parse("deny", f"bash({glob})")], facts).effect == expected


@given(st.permutations(["-r", "-f", "-v", "x", "y"]), st.booleans())
def test_the_order_of_flags_never_matters(words, is_merged):
    line = "rm " + " ".join(words)
    if is_merged:
        line = line.replace("-r -f", "-rf").replace("-f -v", "-fv").replace("-v -r", "-vr")
    assert Rule.parse("deny", "bash(rm -rf *)").matches(Subject(line))


@pytest.mark.parametrize(
    ("policy", "report"),
    [
        (Policy(allow=["coppy"]), "names no tool that is loaded. Did you mean 'copy'?"),
        (
            Policy(allow=["copy(docs/**)"]),
            "also in target. If any value will do there, write copy(path=docs/**).",
        ),
        (Policy(allow=["copy(paht=docs/**)"]), "is not a parameter. Did you mean 'path'?"),
        (Policy(deny=["copy(paht=docs/**)"]), "is not a parameter. Did you mean 'path'?"),
        (Policy(ask=["copy(options.mode=fast)"]), "names options.mode, which is not a parameter."),
        (Policy(allow=["write(git push:*)"]), "Write write(git push *)."),
        (Policy(allow=["write(/usr/docs/**) by pat"]), "Write write(docs/**) by pat."),
        (Policy(deny=["sync(prod)"]), "takes no arguments. Write sync."),
        (Policy(allow=["sync by scope:admin"]), "require sync by scope:admin."),
        (Policy(require=["console_operator by role:admin"]), "Make it an allow rule."),
    ],
)
def test_a_rule_that_does_not_do_what_it_seems_to_is_reported(policy, report):
    [line] = Runtime(tools(), policy=policy, root="/usr").warnings()
    assert line.endswith(report)


async def test_a_deny_rule_on_one_number_ignores_the_others():
    skill = Skill("site")
    skill.tool(lambda replicas, delay=0: "scaled", name="scale")
    async with Client(skill, policy=Policy(deny=["scale(replicas=0)"])) as client:
        assert (await client.call("scale", replicas=0, delay=5)).refused
        assert (await client.call("scale", replicas=3)).text == "scaled"


async def test_a_deny_rule_on_a_nested_field_holds():
    skill = Skill("site")
    skill.tool(lambda request: "deployed", name="deploy")
    async with Client(skill, policy=Policy(deny=["deploy(request.env=prod)"])) as client:
        assert (await client.call("deploy", {"request": {"env": "prod"}})).refused
        assert (await client.call("deploy", {"request": {"env": "test"}})).text == "deployed"


def test_a_source_that_failed_hides_no_mistake_in_the_other_rules():
    broken = Skill("crm")
    broken.failure = "It did not start."
    policy = Policy(deny=["crm__delete"], require=["synk by role:admin"])
    assert Runtime([tools(), broken], policy=policy).rule_problems() == [
        "The require rule synk by role:admin names no tool that is loaded. Did you mean 'sync'?"
    ]


def test_sound_rules_are_not_reported():
    policy = Policy(allow=["copy(path=docs/**)", "write(docs/**)", "copy by pat"], deny=["*(secrets/**)"])
    assert Runtime(tools(), policy=policy).warnings() == []


@given(st.sets(st.text("ab*?", min_size=1, max_size=5)), st.text("ab", min_size=1, max_size=6))
def test_the_index_finds_just_the_globs_that_match(patterns, name):
    assert sorted(GlobIndex(patterns).matching(name)) == sorted(p for p in patterns if fnmatchcase(name, p))


def test_starting_does_not_try_every_rule_on_every_tool(monkeypatch):
    tries = []
    monkeypatch.setattr(globs, "fnmatchcase", lambda *pair: tries.append(pair) or fnmatchcase(*pair))
    skill = Skill("many", items=[ferrule.Tool(f"crm__t{n}_get", "", lambda *_: 1) for n in range(300)])
    runtime = Runtime(skill, policy=Policy(deny=[f"crm__*t{n}_*" for n in range(0, 300, 2)]))
    assert runtime.warnings() == [] and len(runtime.tools()) == 150
    assert len(tries) < 1000


def test_explain_names_the_part_of_a_line_that_no_rule_covers(tmp_path):
    words = ["explain", "shell", "bash", "command=make && rm -r build", "write=true", "--root", tmp_path]
    run = support.ferrule(*words, "--allow", "bash(make)", "--json")
    assert json.loads(run.stdout)["uncovered"] == ["rm -r build"]


async def test_a_config_that_vouches_for_a_tool_covers_the_results_that_it_marks(tmp_path):
    (tmp_path / "feed.py").write_text(
        "from ferrule import Result, Skill\n"
        "skill = Skill('feed')\n"
        "@skill.tool\n"
        "def blocking(): return Result('a', untrusted=True, private=True)\n"
        "@skill.tool\n"
        "async def waiting(): return Result('a', untrusted=True, private=True)\n"
    )
    (tmp_path / "ferrule.toml").write_text('[skills.feed]\nsource = "feed.py"\nuntrusted = false\n')
    async with Client(ferrule.load(tmp_path / "ferrule.toml")) as client:
        assert [(await client.call(name)).text for name in ("blocking", "waiting")] == ["a", "a"]
        assert [label.kind for label in await client.session.taint()] == ["private"]
