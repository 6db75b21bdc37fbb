import pytest
import re2
from hypothesis import given
from hypothesis import strategies as st

from ferrule import Caller, DefinitionError, Policy, Subject, Verdict, allow, ask, deny
from ferrule.core.taint import TaintLabel
from ferrule.policy.decide import Facts, decide
from ferrule.policy.globs import escape, path_pattern
from ferrule.policy.policy import MODES
from ferrule.policy.rules import Rule
from ferrule.policy.subjects import infer_subjects
from ferrule.policy.taint import merge_taint, taint_gate_reason

ALLOW, ASK, DENY = allow(), ask("why"), deny("no")
LS, RM, HIDDEN = Subject("ls"), Subject("/bin/rm x", ("rm x",)), Subject("$cmd", opaque=True)
SCHEMA = {
    "properties": {"typed": {"format": "path"}, "deploy": {"anyOf": [{"$ref": "#/$defs/Deploy"}]}},
    "$defs": {"Deploy": {"properties": {"to": {"default": "prod"}}}},
}


def effect(policy, facts, caller=Caller()):  # noqa: B008
    return decide(policy.mode, policy.rules_for("tool", caller), facts).effect


@pytest.mark.parametrize(
    ("policy", "facts", "expected"),
    [
        (Policy(), Facts(ALLOW, False), "allow"),
        (Policy(), Facts(ASK, False), "ask"),
        (Policy("bypass", allow=["*"]), Facts(DENY, True), "deny"),
        (Policy("bypass", deny=["to*"]), Facts(ALLOW, True), "deny"),
        (Policy(deny=["other"]), Facts(ALLOW, True), "allow"),
        (Policy("plan", allow=["*"]), Facts(ALLOW, False), "deny"),
        (Policy("plan"), Facts(ALLOW, True), "allow"),
        (Policy("bypass", ask=["tool"]), Facts(ALLOW, True), "ask"),
        (Policy("bypass", allow=["*"]), Facts(Verdict("ask", step="rule"), True), "ask"),
        (Policy("bypass"), Facts(ASK, False, taint_reason="t"), "allow"),
        (Policy(allow=["tool"]), Facts(ASK, False), "allow"),
        (Policy(allow=["tool"]), Facts(ALLOW, False, taint_reason="t"), "ask"),
        (Policy(allow_tainted=["tool"]), Facts(ASK, False, taint_reason="t"), "allow"),
        (Policy(), Facts(ALLOW, False, taint_reason="t", own_taint=True), "ask"),
        (Policy(allow=["tool"]), Facts(ASK, False, taint_reason="t", own_taint=True), "allow"),
        (Policy(), Facts(ALLOW, True, taint_reason="t", own_taint=True, imported=True), "allow"),
        (Policy(), Facts(ALLOW, True, taint_reason="t", imported=True), "ask"),
        (Policy(allow=["tool(ls*)"]), Facts(ASK, False, [LS]), "allow"),
        (Policy(allow=["tool(ls*)"]), Facts(ASK, False, [LS, RM]), "ask"),
        (Policy(allow=["tool(ls*)", "tool(/bin/*)"]), Facts(ASK, False, [LS, RM]), "allow"),
        (Policy(allow=["tool(rm *)"]), Facts(ASK, False, [RM]), "ask"),
        (Policy(allow=["tool(*)"]), Facts(ASK, False, [HIDDEN]), "ask"),
        (Policy(allow=["tool(*)"]), Facts(ASK, False, []), "ask"),
        (Policy(deny=["tool(*)"]), Facts(ALLOW, False, []), "deny"),
        (Policy(deny=["tool(rm *)"]), Facts(ALLOW, False, [LS, RM]), "deny"),
        (Policy("bypass", deny=["tool(rm *)"]), Facts(ALLOW, False, [HIDDEN]), "ask"),
    ],
)
def test_the_order_of_decisions(policy, facts, expected):
    assert effect(policy, facts) == expected


@pytest.mark.parametrize("by", ["*@contractor.example", "scope:role:*", "ann,bo@*"])
def test_a_deny_rule_finds_its_caller(by):
    policy, bo = Policy(deny=f"tool by {by}"), Caller("Bo@Contractor.example", frozenset({"role:guest"}))
    assert [effect(policy, Facts(ALLOW, False), each) for each in (bo, Caller("cy"))] == ["deny", "allow"]


def test_rules_see_the_caller():
    policy = Policy(allow=["tool by *@example.com", "tool by scope:admin"])
    callers = [Caller("ann@example.com"), Caller("bo", frozenset({"admin"})), Caller("scope:admin")]
    assert [effect(policy, Facts(ASK, False), each) for each in callers] == ["allow", "allow", "ask"]


@pytest.mark.parametrize(
    ("glob", "path", "matches"),
    [
        ("docs/**", "docs/a/b.md", True),
        ("docs/**", "./docs/a.md", True),
        ("docs/**", "docs/../secret", False),
        ("docs/**", "docs/link/x", False),
        ("docs/**", "docs-evil/a", False),
        ("docs/*", "docs/a/b.md", False),
        ("docs/", "docs/a/b.md", True),
        ("**/*.md", "a.md", True),
        ("**/*.md", "a/b/c.md", True),
        ("**", "../outside", False),
        ("{**,docs}", "../outside", False),
        ("docs/*.{md,{txt,rst}}", "docs/a.rst", True),
        ("docs/*.{md,txt}", "docs/a.py", False),
        ("{docs/**,src}", "docs/a/b", True),
        ("docs/[a-c].md", "docs/b.md", True),
        ("docs/[!a-c].md", "docs/b.md", False),
        ("app/[id]/*", "app/[id]/page.tsx", True),
        ("app/[user-id]/*", "app/[user-id]/page.tsx", True),
        ("app/[user-id]/*", "app/u/page.tsx", False),
        ("{{name}}/*", "{{name}}/setup.py", True),
    ],
)
def test_path_globs_judge_the_real_path(tmp_path, glob, path, matches):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/link").symlink_to(tmp_path.parent)
    assert Rule.parse("allow", f"t({glob})").matches(Subject.path(path, tmp_path.resolve())) == matches


@pytest.mark.parametrize(
    "glob",
    ["/secrets/**", '"secrets/**"', "path=secrets/**", "docs/**, secrets/**", " secrets/** ", "secrets/"],
)
def test_a_deny_rule_holds_however_people_spell_it(tmp_path, glob):
    rule = Rule.parse("deny", f"t({glob})")
    assert rule.matches(Subject.path("secrets/a", tmp_path.resolve()))
    assert not rule.matches(Subject.path("src/a", tmp_path.resolve()))


def test_the_folders_above_the_root_are_no_part_of_a_path_inside_it(tmp_path):
    root = tmp_path.resolve() / "data/project"
    by_name, from_the_top = Rule.parse("deny", "t(data/)"), Rule.parse("deny", f"t({root.parent}/)")
    paths = [Subject.path(each, root) for each in ("a", "src/a", "src/data/a", "../other/a", "caf\udce9")]
    assert [*map(by_name.matches, paths)] == [False, False, True, True, False]
    assert all(map(from_the_top.matches, paths))
    for glob in (
        "**/project/src/**",
        "**/DATA/project/src",
        f"{{{root}/src,/x}}/**",
        "data/, **/project/src/",
    ):
        assert [*map(Rule.parse("deny", f"t({glob})").matches, paths[:2])] == [False, True]


def test_a_deny_rule_reads_claude_codes_spellings():
    push = Rule.parse("deny", "t(git push:*)")
    assert [push.matches(Subject(each)) for each in ("git push", "git push -f", "git pull")] == [
        True,
        True,
        False,
    ]
    assert Rule.parse("deny", "t(domain:example.com)").matches(Subject.host("https://example.com/a"))


@pytest.mark.parametrize("path", ["a.key", "deep/b.PEM", "c.key/inside"])
def test_a_deny_rule_takes_the_choices_that_a_search_does(tmp_path, path):
    assert Rule.parse("deny", "t(*.{key,pem})").matches(Subject.path(path, tmp_path.resolve()))


@given(st.text("ab/*?[]{},!^-\\", min_size=1, max_size=12))
def test_every_path_glob_compiles_and_an_escaped_one_is_literal(text):
    pattern = re2.compile(path_pattern(escape(text)))
    assert pattern.fullmatch(text)
    assert not pattern.fullmatch(text.replace("*", "a").replace("?", "a") + "a" * ("*" not in text))
    if "*" not in text and "\\" not in text and "[" not in text:
        assert re2.compile(path_pattern(text)).fullmatch(text)
    else:
        re2.compile(path_pattern(text))


@pytest.mark.parametrize("path", [".env", "./.env", "a/../.env", ".ENV", "sub/.env", "alias"])
def test_a_denied_file_name_is_denied_under_every_spelling(tmp_path, path):
    (tmp_path / "alias").symlink_to(".env")
    assert Rule.parse("deny", "t(.env)").matches(Subject.path(path, tmp_path.resolve()))


@pytest.mark.parametrize(
    ("glob", "arguments", "denied", "allowed"),
    [
        ("docs/**", {"path": "./docs/a", "content": "any text", "mode": 3}, True, False),
        ("docs/**", {"path": "./docs/a", "mode": 3}, True, True),
        ("docs/**", {"path": "docs/a", "target": "Makefile"}, True, False),
        ("**", {"path": "docs/a", "target": "/srv/My Files/a"}, True, False),
        ("*.python.org", {"link": "https://bad.example/x.python.org"}, True, False),
        ("https://a.example/api/**", {"url": "https://a.example/api/%2e%2e/admin"}, True, False),
        ("https://*.a.example/**", {"url": "https://bad.example#.a.example/"}, True, False),
        ("docs/**", {"target": "./" * 3000 + "docs/a"}, True, True),
        ("docs/**", {"target": "x/../" * 3000 + "docs/a"}, True, False),
        ("docs/**", {"target": "x\n/../docs/a"}, True, False),
        ("docs/**", {"target": "docs"}, True, True),
        ("docs/**", {"target": "./docs/a"}, True, True),
        ("docs/**", {"target": "docs/../x"}, True, False),
        ("docs/**", {"typed": "./docs/a"}, True, True),
        ("docs/**", {"path": "docs/a", "destination": "secrets/k"}, True, False),
        ("docs/**", {"path": "docs/a", "more": [{"outFile": "k"}]}, True, False),
        ("docs", {"request": {"files": ["./docs/k"]}}, True, False),
        ("*.python.org", {"webhook_url": "https://a@Docs.Python.org./x"}, True, True),
        ("*.python.org", {"url": "https://bad.example/x.python.org"}, True, False),
        ("https://bad.example/*", {"url": "https://bad.example/x"}, True, True),
        ("git status*", {"cmd": "git status; rm x"}, True, False),
        ("a*", {"profile": "a/prod"}, True, True),
        ("users", {"table": " users"}, True, False),
        ("1", {"pid": 1.0}, True, True),
        ("plan", {"title": "other", "lines": 3}, False, False),
        ("docs/**", {"files": {"docs/a": "text"}}, True, False),
        ("docs/**", {"files": {"src/a": "docs/a"}}, True, False),
        ("docs/**", {"changes": {"Makefile": "docs/a"}}, True, False),
        ("docs/**", {"target": "./docs/tax return.pdf"}, True, True),
        ("docs/**", {"target": "./docs/[id].txt"}, True, True),
        ("/etc/**", {"target": "file:///etc/a%20b"}, True, True),
        ("docs/**", {"path": "docs/a", "content_type": "text/plain", "branch": "fix/it"}, True, False),
        ("docs/**", {"text": "https://example.com：8080", "link": "file://[x"}, False, False),
        ("prod", {"deploy": {}}, True, True),
        ("prod", {"deploy": {"to": "test"}}, False, False),
        ("to", {"deploy": {"to": "test"}}, False, False),
    ],
)
def test_rules_on_a_tool_that_declares_no_subject(tmp_path, glob, arguments, denied, allowed):
    subjects = infer_subjects(arguments, SCHEMA, tmp_path.resolve())
    assert (effect(Policy(deny=[f"tool({glob})"]), Facts(ALLOW, False, subjects)) == "deny") == denied
    assert (effect(Policy(allow=[f"tool({glob})"]), Facts(ASK, False, subjects)) == "allow") == allowed


def test_a_host_with_another_spelling_is_not_waved_through():
    facts = Facts(ALLOW, False, [Subject.host("https://bad。example/")])
    assert effect(Policy(deny=["tool(bad.example)"]), facts) == "ask"


def test_a_path_that_is_dressed_as_a_url_is_not_waved_through(tmp_path):
    facts = Facts(ALLOW, True, infer_subjects({"source": "x://../secrets/key"}, {}, tmp_path.resolve()))
    assert effect(Policy(deny=["tool(secrets/**)"]), facts) == "ask"


def test_mistakes_are_named():
    assert Policy("acceptEdits").mode == "accept_edits"
    with pytest.raises(DefinitionError, match="Did you mean 'plan'"):
        Policy("paln")
    with pytest.raises(DefinitionError, match="bash"):
        Policy(deny=["bash(rm"])
    with pytest.raises(DefinitionError, match="read_file"):
        Policy(deny=["read_file(~\0/a)"])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_an_escaped_subject_matches_itself_alone(text):
    rule = Rule.parse("allow", f"t({escape(text)})")
    assert rule.matches(Subject(text))
    assert not rule.matches(Subject(text + "x"))


TEXTS = st.sampled_from(["tool", "*", "other", "tool(ls*)", "tool(rm *)", "*(*)", "tool(/bin/*)"])
RULES = st.lists(
    st.builds(Rule.parse, st.sampled_from(["allow", "ask", "deny", "allow_tainted"]), TEXTS), max_size=6
)
FACTS = st.builds(
    Facts,
    st.sampled_from([ALLOW, ASK, DENY]),
    st.booleans(),
    st.lists(st.sampled_from([LS, RM, HIDDEN]), max_size=3),
    st.sampled_from(["", "tainted"]),
    st.booleans(),
    st.booleans(),
)
STRICTNESS = ["allow", "ask", "deny"].index
TAINTS = st.lists(
    st.builds(
        TaintLabel, st.sampled_from(["untrusted", "private"]), st.sampled_from("ab"), st.text(max_size=2)
    )
).map(tuple)


@given(st.sampled_from(MODES), RULES, FACTS, st.randoms())
def test_rule_order_does_not_matter(mode, rules, facts, random):
    assert decide(mode, rules, facts) == decide(mode, random.sample(rules, len(rules)), facts)


@given(st.sampled_from(MODES), RULES, FACTS, TEXTS)
def test_a_new_deny_never_widens_access(mode, rules, facts, text):
    before, after = decide(mode, rules, facts), decide(mode, [*rules, Rule.parse("deny", text)], facts)
    assert STRICTNESS(after.effect) >= STRICTNESS(before.effect)


@given(TAINTS, TAINTS, st.booleans(), st.booleans())
def test_marks_never_shrink_and_the_gate_never_opens(old, new, read_only, open_world):
    taint = merge_taint(old, new)
    assert set(old) <= set(taint)
    assert {(each.kind, each.skill) for each in new} <= {(each.kind, each.skill) for each in taint}
    assert bool(taint_gate_reason(taint, read_only, open_world)) >= bool(
        taint_gate_reason(old, read_only, open_world)
    )


@pytest.mark.parametrize(
    ("kinds", "read_only", "open_world", "asks"),
    [
        ([], False, True, False),
        (["private"], False, True, False),
        (["untrusted"], True, True, False),
        (["untrusted"], False, False, True),
        (["untrusted", "private"], True, False, False),
        (["untrusted", "private"], True, True, True),
    ],
)
def test_the_gate(kinds, read_only, open_world, asks):
    assert (
        bool(taint_gate_reason(tuple(TaintLabel(kind, "s") for kind in kinds), read_only, open_world)) == asks
    )
