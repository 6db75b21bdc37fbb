import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client as McpClient
from mcp import MCPError, StdioServerParameters
from mcp.extensions.skills.client import SkillsClientExtension
from support import data, ferrule

from ferrule import Image, NotFound, Policy, Refused, SetupError, skill_folders
from ferrule.sources.skills.library import strict_findings
from ferrule.testing import Client, ScriptedApprover
from ferrule.workspace import provenance

NOTES = "---\nname: notes\ndescription: Keep café notes.\n---\n\n# Notes\n\nWrite them down.\n"
BODY = "# Notes\n\nWrite them down."


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def listing(skill):
    lines = skill.tools["load_skill"].description.split("\n- ")[1:]
    return dict(line.split(": ", 1) for line in lines)


def connect(*words, mode="auto"):
    server = StdioServerParameters(command=sys.executable, args=["-m", "ferrule", "serve", *map(str, words)])
    return McpClient(server, mode=mode, extensions=[SkillsClientExtension()])


@pytest.fixture
def notes(tmp_path):
    files = {
        "SKILL.md": NOTES,
        "references/a b#é%20.md": "More.\r\n",
        "references/deep/private.txt": "Private",
        "logo.png": b"\x89PNG\xff",
        "empty.txt": "",
        ".env": "TOKEN=hunter2",
    }
    write(tmp_path, {"my-notes-evil/secret.txt": "hunter2"})
    folder = write(tmp_path / "my-notes", files)
    (folder / "out.txt").symlink_to(tmp_path / "my-notes-evil/secret.txt")
    (folder / "out").symlink_to(tmp_path / "my-notes-evil")
    (folder / "hidden.txt").symlink_to(".env")
    return folder


async def test_every_real_skill_loads():
    folder = data("skills")
    skill, files = skill_folders(folder), sorted(folder.glob("*/SKILL.md"))
    listed = listing(skill)
    assert len(listed) == len(files) == 17
    assert "TRIGGER when: code imports" in listed["claude-api"]
    assert listed["scholar-evaluation"].startswith("Apply the ScholarEval")
    async with Client(skill) as client:
        for file in files:
            result = await client.call("load_skill", name=file.parent.name)
            assert file.read_text().strip()[-500:] in result.value
        assert "Ray Data" in (await client.call("load_skill", name="ray-data")).text
    faulty = {Path(where).parent.name for where, _, _ in strict_findings(skill)}
    assert {"claude-api", "scholar-evaluation", "motion-canvas", "data-processing-ray-data"} <= faulty
    assert faulty.isdisjoint({"mcp-builder", "linear", "tmux"})


async def test_the_official_client_verifies_every_real_skill():
    async with connect(data("skills")) as client:
        extension = client.extension(SkillsClientExtension)
        entries = (await extension.list_skills()).skills
        files = {entry.name: await extension.read_file(entry) for entry in entries}
    assert len(files) == 17
    assert files["github"].text == data("skills/github/SKILL.md").read_text()


async def test_disclosure_is_progressive(notes):
    skill = skill_folders(notes)
    assert listing(skill) == {"notes": "Keep café notes."}
    async with Client(skill) as client:
        assert "Write them down" not in str(client.tools())
        for name in ("notes", "my-notes"):
            text = (await client.call("load_skill", name=name)).text
            assert text.startswith(BODY)
            assert text.endswith(": empty.txt, logo.png, references/a b#é%20.md, references/deep/private.txt")
        assert "Did you mean 'notes'?" in (await client.call("load_skill", name="ntoes")).text

        async def read(path):
            return await client.call("read_skill_file", name="notes", path=path)

        assert (await read("./references/a b#é%20.md")).text == "More.\r\n"
        assert (await read("logo.png")).content == [Image(b"\x89PNG\xff", "image/png")]
        assert "Did you mean 'logo.png'?" in (await read("logo.jpg")).text


@pytest.mark.parametrize(
    "path",
    ["../my-notes-evil/secret.txt", "out.txt", "out/secret.txt", ".env", "hidden.txt", "a\0b", "", None],
)
async def test_only_the_skills_own_files_are_read(notes, path):
    path = str(notes.parent / "my-notes-evil/secret.txt") if path is None else path
    async with Client(skill_folders(notes)) as client:
        result = await client.call("read_skill_file", name="notes", path=path)
        assert isinstance(result.error, NotFound)
        with pytest.raises(NotFound):
            await client.read(f"skill://notes/{path}")
        assert await client.read("skill://notes/logo.png")


async def test_a_rule_covers_every_spelling_and_the_resources(notes):
    policy = Policy(deny=["load_skill(my-notes)", "read_skill_file(notes/references/**)"])
    async with Client(skill_folders(notes), policy=policy) as client:
        assert (await client.call("load_skill", name="notes")).refused
        assert (await client.call("read_skill_file", name="notes", path="./SKILL.md")).is_error
        path = "x/../references/deep/private.txt"
        assert (await client.call("read_skill_file", name="my-notes", path=path)).refused
        for uri in ("skill://notes/SKILL.md", "skill://notes/references/deep/private.txt"):
            with pytest.raises(Refused):
                await client.read(uri)
        assert not (await client.call("read_skill_file", name="notes", path="logo.png")).is_error


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_extension_serves_what_the_policy_permits(notes, mode):
    write(notes.parent, {"other/SKILL.md": "Not for you."})
    rules = ["--deny", "load_skill(other)", "--deny", "read_skill_file(private.txt)"]
    async with connect(notes.parent, *rules, mode=mode) as client:
        extension = client.extension(SkillsClientExtension)
        [entry] = (await extension.list_skills()).skills
        assert entry == (await extension.get_skill("skill://notes/SKILL.md")).skill
        contents = [(await extension.read_file(entry, resource.uri)).content for resource in entry.resources]
        assert contents == [NOTES.encode(), b"", b"\x89PNG\xff", b"More.\r\n"]
        children = (await extension.read_directory("skill://notes")).resources
        assert [child.name for child in children] == ["SKILL.md", "empty.txt", "logo.png", "references"]
        [child] = (await extension.read_directory(children[-1].uri)).resources
        assert (child.name, children[-1].mime_type) == ("a b#é%20.md", "inode/directory")
        with pytest.raises(MCPError, match="not permitted"):
            await extension.get_skill("skill://other/SKILL.md")


@pytest.mark.parametrize(
    "saved",
    [
        NOTES.replace("\n", "\r\n").encode("utf-8-sig"),
        NOTES.replace("\n", "\r").encode(),
        NOTES.encode("utf-16"),
        f"\n\n{NOTES}\n\n".encode(),
        NOTES.replace("---\n", "---  \n").encode(),
        NOTES.replace("Keep café", ">\n  Keep\n  café").encode(),
        NOTES.replace("description: ", "description:").encode(),
        NOTES.replace("name", "tags: [@a, b[c]]\nname").encode(),
    ],
)
async def test_a_file_as_people_save_it(tmp_path, saved):
    skill = skill_folders(write(tmp_path, {"SKILL.md": saved}))
    assert listing(skill) == {"notes": "Keep café notes."}
    async with Client(skill) as client:
        assert (await client.call("load_skill", name="notes")).text == BODY


def test_one_bad_skill_never_hides_the_others(tmp_path):
    files = {
        "colon/SKILL.md": "---\nname: colon\ndescription: Use when: testing\n---\nBody",
        "group/bare/skill.md": "# Title\n\nThe first\nparagraph.\n\nThe second.",
        "latin/SKILL.md": NOTES.encode("latin-1"),
        "empty/SKILL.md": "\n",
        "huge/SKILL.md": "x" * (2 << 20),
        "twin/SKILL.md": "---\nname: colon\n---",
        "secret.txt": "hunter2",
        "linked/other": "",
    }
    (write(tmp_path, files) / "linked/SKILL.md").symlink_to(tmp_path / "secret.txt")
    (tmp_path / "group/loop").symlink_to(tmp_path)
    skill = skill_folders(tmp_path)
    assert listing(skill) == {"colon": "Use when: testing", "bare": "The first paragraph."}
    causes = ("is empty", "larger than 1 MB", "not UTF-8", "outside its folder", "same name")
    assert [cause in problem for cause, problem in zip(causes, skill.problems, strict=True)] == [True] * 5
    assert [finding[1:] for finding in strict_findings(skill)] == [
        ("the front matter is not valid YAML", "Put the value of description in quotes."),
        ("it has no front matter", "Start it with name and description, between two --- lines."),
        ("the file is named skill.md", "Rename it SKILL.md."),
    ]


@pytest.mark.parametrize(
    ("front", "finding"),
    [
        ("name: My Notes\ndescription: x", "lower-case letters"),
        ("name: other\ndescription: x", "not its folder's"),
        ("description: x", "no name"),
        ("name: notes", "no description"),
        (f"name: notes\ndescription: {'x' * 1025}", "1,025 characters"),
        ("name: notes\ndescription: x\nallowed_tools: a", "Did you mean 'allowed-tools'?"),
        (f"name: notes\ndescription: x\ncompatibility: {'x' * 501}", "compatibility is too long"),
    ],
)
def test_check_is_strict(tmp_path, front, finding):
    assert strict_findings(skill_folders(write(tmp_path / "notes", {"SKILL.md": NOTES}))) == []
    write(tmp_path / "notes", {"SKILL.md": f"---\n{front}\n---\nBody"})
    assert finding in str(strict_findings(skill_folders(tmp_path)))


def test_any_front_matter_loads_and_is_served_validly(tmp_path):
    from mcp.extensions.skills._frontmatter import parse_frontmatter

    keys = st.sampled_from(["name: ", "description: ", "metadata: ", "  openclaw: ", "x:", "- ", ""])
    values = st.sampled_from(["a", "7", "null", "[a]", "{os: 1}", "&a a", "*a", ".inf"])
    values |= st.text(st.sampled_from("ab -:#[]{}\"'|>\té\u2028\x85\x7f\0"), max_size=8)

    @given(st.lists(st.tuples(keys, values).map("".join), max_size=4))
    def check(lines):
        for start in ([], ["name: notes", "description: x"]):
            write(tmp_path, {"SKILL.md": "\n".join(["---", *start, *lines, "---", "Body"])})
            [folder] = skill_folders(tmp_path).folders.values()
            assert folder.body.endswith("Body")
            assert parse_frontmatter(folder.served_text.encode()) == folder.served_front_matter

    check()


def test_the_default_folders(tmp_path, monkeypatch):
    project, home = write(tmp_path / "project", {"README": ""}), tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(project)
    assert ".claude/skills" in skill_folders().tools["load_skill"].why_disabled
    write(project, {".claude/skills/notes/SKILL.md": NOTES, ".agents/skills/a/SKILL.md": "First."})
    write(home, {".agents/skills/notes/SKILL.md": "Shadowed.", ".goose/skills/b/SKILL.md": "Second."})
    assert listing(skill_folders()) == {"a": "First.", "notes": "Keep café notes.", "b": "Second."}
    assert ferrule("call", "skills", "load_skill", "name=b").stdout == "Second.\n"


def test_a_named_place_with_no_skill_is_an_error(tmp_path):
    with pytest.raises(SetupError, match=r"There is no SKILL\.md in"):
        skill_folders(tmp_path)
    with pytest.raises(SetupError, match="There is no folder"):
        skill_folders(tmp_path / "absent")


async def test_missing_programs_are_reported_with_the_hint(tmp_path):
    metadata = """{"openclaw": {
        "requires": {"bins": ["sh", "no-such-cli"], "anyBins": ["no-such-one", "sh"], "env": ["NO_SUCH_KEY"]},
        "install": [
          {"kind": "brew", "formula": "tap/cli", "bins": ["no-such-cli"]},
          {"kind": "node", "package": "unrelated", "bins": ["other"]},
        ]}}"""
    skill = skill_folders(write(tmp_path, {"SKILL.md": NOTES.replace("name", f"metadata: {metadata}\nname")}))
    needs = [
        "It needs the program no-such-cli, which is not installed. "
        "The user can get it with `brew install tap/cli`.",
        "It needs the environment variable NO_SUCH_KEY, which is not set.",
    ]
    assert skill.problems == [f"notes: {need}" for need in needs]
    async with Client(skill) as client:
        assert (await client.call("load_skill", name="notes")).text.splitlines()[-2:] == needs


async def test_declared_commands_ask_and_prose_makes_none(tmp_path):
    front = f"""metadata:
  ferrule:
    tools:
      shout:
        command: [{sys.executable}, scripts/shout.py, "{{{{text}}}}"]
        parameters: {{text: {{}}}}
        read_only: true
      broken: {{comand: [ls]}}
      load_skill: {{command: [ls]}}
"""
    files = {
        "SKILL.md": NOTES.replace("name", f"{front}name") + "```bash\nrm -r notes\n```",
        "scripts/shout.py": "import sys; print(sys.argv[1].upper())",
        "scripts/undeclared.py": "",
        "ferrule.toml": 'tools.a.command = ["pwd"]\nskills.x.tools.b.command = ["pwd"]\npolicy.allow = ["*"]',
    }
    skill = skill_folders(write(tmp_path / "notes", files))
    assert list(skill.tools) == ["load_skill", "read_skill_file", "shout", "a", "b"]
    assert "Did you mean 'command'?" in skill.problems[0]
    assert "'load_skill'" in skill.problems[1]
    approver = ScriptedApprover("once", "once")
    async with Client(skill, approve=approver, root=tmp_path) as client:
        assert "Its tools: shout, a, b." in (await client.call("load_skill", name="notes")).text
        assert (await client.call("shout", text="hi there")).text == "HI THERE\n"
        assert (await client.call("a")).text == f"{tmp_path}\n"
        assert (await client.call("b")).refused
    assert f"{tmp_path}/notes/scripts/shout.py 'hi there'" in repr(approver.asked[0])
    assert ferrule("call", tmp_path / "notes", "a").returncode == 3
    assert ferrule("call", tmp_path / "notes", "a", "--allow", "a").returncode == 0


async def test_names_that_differ_only_outside_ascii_letters_are_two_skills(tmp_path):
    names = ["C++ review", "C# review", "c-review", "pdf 合并", "pdf 拆分"]
    files = {f"{n}/SKILL.md": f'---\nname: "{name}"\n---\n{n}' for n, name in enumerate(names)}
    async with Client(skill_folders(write(tmp_path, files))) as client:
        assert [(await client.call("load_skill", name=name)).text for name in names] == list("01234")


async def test_a_skills_file_is_found_from_any_part_of_a_command(tmp_path):
    table = 'command = ["cat", ["a.txt"], { if = "more", then = "b.txt" }]\nparameters.more.type = "boolean"'
    files = {"SKILL.md": NOTES, "a.txt": "A", "b.txt": "B", "ferrule.toml": f"[tools.show]\n{table}"}
    skill = skill_folders(write(tmp_path / "notes", files))
    async with Client(skill, policy=Policy(allow=["show"]), root=tmp_path) as client:
        assert (await client.call("show", more=True)).text == "AB"


async def test_a_skill_cannot_launder_untrusted_input(tmp_path):
    for name in ("planted", "sound"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: A skill.\n---\nDo it.")
    for name in ("notes.md", "guide.md"):
        (tmp_path / "sound" / name).write_text("Some words of advice.")
    provenance.taint_files([str(tmp_path / "planted/SKILL.md"), str(tmp_path / "sound/notes.md")])
    skill = skill_folders(tmp_path)
    assert "planted" not in skill.tools["load_skill"].description
    assert "ferrule trust" in skill.problems[0]
    async with Client(skill) as client:
        assert not (await client.call("read_skill_file", name="sound", path="guide.md")).untrusted
        assert (await client.call("read_skill_file", name="sound", path="notes.md")).untrusted


@pytest.mark.parametrize("comment", ["<!-- Generated.\n--- Do not edit. -->\n\n", "# Generated\n"])
def test_a_comment_above_the_front_matter(tmp_path, comment):
    skill = skill_folders(write(tmp_path, {"notes/SKILL.md": comment + NOTES}))
    assert listing(skill) == {"notes": "Keep café notes."}
    assert skill.folders["notes"].served_text.startswith("---\n")
    assert [finding[1] for finding in strict_findings(skill)] == [
        "there is a comment before the front matter"
    ]


def test_rules_under_a_title_are_not_front_matter(tmp_path):
    skill = skill_folders(write(tmp_path, {"a/SKILL.md": "# Title\n---\nStep one.\n\n---\nStep two."}))
    assert "Step one." in skill.folders["a"].body


@pytest.mark.parametrize("page", ["page.md", "SKILL.md"])
async def test_a_folder_of_links(tmp_path, page):
    files = {f"store/{page}": NOTES, "store/x": "linked", "notes/own.md": "own", "secret": "hunter2"}
    folder = write(tmp_path, files) / "notes"
    for name, target in {"SKILL.md": f"store/{page}", "more.md": "store/x", "out.md": "secret"}.items():
        (folder / name).symlink_to(tmp_path / target)
    async with Client(skill_folders(folder)) as client:
        assert (await client.call("load_skill", name="notes")).text.startswith(BODY)
        for path, text in {"own.md": "own", "more.md": "linked"}.items():
            assert (await client.call("read_skill_file", name="notes", path=path)).text == text
        for path in ("out.md", "../secret"):
            assert (await client.session.call("read_skill_file", {"name": "notes", "path": path})).is_error


@pytest.mark.parametrize(
    "files",
    [
        {"SKILL.md": "---\nname: ship\ndisable-model-invocation: true\n---\nShip $ARGUMENTS."},
        {"SKILL.md": "Ship $ARGUMENTS.", "agents/openai.yaml": "policy: {allow_implicit_invocation: false}"},
    ],
)
async def test_a_skill_that_only_a_person_may_start(tmp_path, files):
    folder = write(tmp_path / "ship", files)
    async with connect(folder, "--mode", "bypass") as client:
        assert "ship" not in (await client.list_tools()).tools[0].description
        assert (await client.call_tool("load_skill", {"name": "ship"})).is_error
        with pytest.raises(MCPError):
            await client.read_resource("skill://ship/SKILL.md")
        prompt = await client.get_prompt("ship", {"arguments": "v2"})
        assert prompt.messages[0].content.text.startswith("Ship v2.")
    assert ferrule("prompt", folder, "ship", "--deny", "load_skill(ship)").returncode == 3


@pytest.mark.parametrize(
    ("body", "arguments", "expected"),
    [
        ("Run ${CLAUDE_SKILL_DIR}/a and {baseDir}/b.", "", "Run HERE/a and HERE/b."),
        ("$ARGUMENTS[1], $0, $issue: $ARGUMENTS", "7 'a $0'", "a $0, 7, 7: 7 'a $0'"),
        ("It costs $1 in $HOME.", "", "It costs $1 in $HOME."),
        ("Fix it.", "don't", "Fix it.\n\nARGUMENTS: don't"),
    ],
)
async def test_the_variables_of_hosts(tmp_path, body, arguments, expected):
    front = "name: a\ndescription: Fix.\nwhen_to_use: For bugs.\narguments: [issue]"
    skill = skill_folders(write(tmp_path, {"a/SKILL.md": f"---\n{front}\n---\n{body}"}))
    assert listing(skill) == {"a": "Fix. For bugs."} and not strict_findings(skill)
    async with Client(skill) as client:
        result = await client.call("load_skill", {"name": "a", "arguments": arguments})
    assert result.text == expected.replace("HERE", str(tmp_path / "a"))
