import json
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from config.helpers import UPSTREAM, names, write
from support import data, ferrule, serving

from ferrule import Runtime, SetupError, load, load_all
from ferrule.sources.source import Source

SPEC = {
    "openapi": "3.0.0",
    "servers": [{"url": "http://127.0.0.1:1"}],
    "paths": {"/pets": {"get": {"operationId": "pets"}}},
}


def skill_folder(path):
    return write(path / "SKILL.md", f"---\nname: {path.name}\ndescription: Does it.\n---\nBody").parent


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("memory", "built-in"),
        ("./memory", "folder"),
        ("skills", "folder"),
        ("tools.py", "python"),
        ("tools.py:notes", "python"),
        ("package.tools:notes", "module"),
        ("http://127.0.0.1:1/mcp", "server"),
        ("http://127.0.0.1:1/v3/api-docs", "openapi"),
        ("http://127.0.0.1:1/openapi.json?v=2", "openapi"),
    ],
)
def test_kinds(tmp_path, text, kind):
    (tmp_path / "memory").mkdir()
    (tmp_path / "tools.py").touch()
    assert Source.parse(text, tmp_path).kind == kind


def test_what_is_no_source_says_so(tmp_path):
    with pytest.raises(SetupError, match="Did you mean 'memory'"):
        load("memroy")
    with pytest.raises(SetupError, match="is empty"):
        load(write(tmp_path / "ferrule.toml", "# Nothing"))
    with pytest.raises(SetupError, match="is empty"):
        load(write(tmp_path / "mcp.json", "// Nothing"))
    with pytest.raises(SetupError, match=r"package\.json is not a source.*mcpServers"):
        load(write(tmp_path / "package.json", {"name": "app"}))


def test_a_config_in_the_current_folder_is_not_read(tmp_path, monkeypatch):
    write(tmp_path / "ferrule.toml", "not toml")
    monkeypatch.chdir(tmp_path)
    assert [skill.name for skill in load()] == ["files", "shell", "memory", "web"]


def test_skill_folders_make_one_skill_with_the_default_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    skill_folder(tmp_path / ".agents/skills/third")
    first, second = skill_folder(tmp_path / "first"), skill_folder(tmp_path / "many/second")
    [skill] = load(first / "SKILL.md", second.parent, "skills")
    assert all(name in skill.tools["load_skill"].description for name in ("first", "second", "third"))


def test_an_openapi_file_is_known_by_its_content(tmp_path):
    assert names(Runtime(load(write(tmp_path / "shop", SPEC)))) == ["shop__pets"]


def test_a_url_gets_its_header(monkeypatch):
    monkeypatch.setenv("UPSTREAM_TOKEN", "sesame-sesame-sesame")
    with serving(UPSTREAM, "--token", "sesame-sesame-sesame") as server:
        done = ferrule("list", server.url, "--json", "--header", "Authorization: Bearer ${UPSTREAM_TOKEN}")
    assert json.loads(done.stdout)["tools"][0]["name"].endswith("__lookup")


@pytest.mark.parametrize("sources", [["http://127.0.0.1:1/mcp", "http://127.0.0.1:2/mcp"], ["memory"]])
def test_a_header_goes_to_one_source_only(sources):
    done = ferrule("list", *sources, "--header", "Authorization: Bearer abc")
    assert done.returncode == 2 and "exactly one" in done.stderr


async def test_a_saved_list_keeps_legal_names_and_cannot_be_called(tmp_path):
    tools = [{"name": name, "annotations": None} for name in ("a_b", "a.b", "c d", "a_b")]
    [skill] = load(write(tmp_path / "saved.json", {"tools": [*tools, {}, {"name": "e", "inputSchema": 1}]}))
    async with Runtime([skill]) as runtime:
        first, second, third = names(runtime)
        result = await runtime.session().call("a_b", {})
    assert (first, second[:4], third) == ("a_b", "a_b_", "c_d")
    assert len(skill.problems) == 3
    assert result.is_error and "saved list" in result.text


def test_real_saved_lists_load_whole():
    for path in data("mcp-tools").glob("*.json"):
        [skill] = load(path)
        assert len(skill.tools) == len(json.loads(path.read_text())["tools"]), skill.problems


def test_a_header_is_not_given_to_a_server_in_place_of_an_api(tmp_path):
    with pytest.raises(SetupError, match="exactly one"):
        load_all([write(tmp_path / "shop.json", SPEC), "http://127.0.0.1:1/mcp"], {"X-Key": "abc"})


def test_a_base_url_goes_to_the_one_api(tmp_path):
    shop = write(tmp_path / "shop.json", SPEC)
    config = write(tmp_path / "ferrule.toml", "[skills.memory]")
    write(tmp_path / "site/v2/pets", "a cat")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as site:
        Thread(target=site.handle_request, daemon=True).start()
        done = ferrule("call", shop, "shop__pets", "--base-url", f"http://127.0.0.1:{site.server_port}/v2")
    assert done.returncode == 0, done.stderr
    assert len(load_all([config, shop], base_url="http://127.0.0.1:2").skills) == 2
    for sources in ([config], [shop, write(tmp_path / "other.json", SPEC)], ["http://127.0.0.1:1/mcp"]):
        with pytest.raises(SetupError, match="--base-url is for exactly one"):
            load_all(sources, base_url="http://127.0.0.1:2")


def test_the_default_folders_are_in_the_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for path in ("project/skills/first", "project/.claude/skills/second", "home/skills/not-a-home"):
        skill_folder(tmp_path / path)
    [skill] = load_all(["skills"], root=tmp_path / "project").skills
    assert list(skill.folders) == ["first", "second"]


def test_a_folder_with_no_skill_is_named(tmp_path):
    empty, good = write(tmp_path / "empty/notes.txt", "").parent, skill_folder(tmp_path / "good")
    config = write(tmp_path / "ferrule.toml", '[skills.memory]\n[skills.guides]\nsource = "empty"')
    problem = f"There is no SKILL.md in {empty}."
    assert {skill.name: skill.problems for skill in load(config)} == {"memory": [], "guides": [problem]}
    assert [skill.problems for skill in load(good, empty)] == [[problem]]
    with pytest.raises(SetupError, match=r"no SKILL\.md"):
        load("memory", empty)


SAYS = (
    "from ferrule import Skill\n{imports}\nskill = Skill({name!r})\nskill.tool(lambda: WORD, name={name!r})\n"
)


@pytest.mark.parametrize(
    ("imports", "module"),
    [
        ("import os, settings\nWORD = settings.WORD", "settings.py"),
        ("from lib.words import WORD", "lib/words.py"),
    ],
)
def test_two_files_never_share_a_module_that_each_has_its_own_of(tmp_path, imports, module):
    for name in ("one", "two"):
        write(tmp_path / name / "tools.py", SAYS.format(name=name, imports=imports))
        write(tmp_path / name / module, f"WORD = {name!r}")
    done = ferrule("list", "one/tools.py", "two/tools.py", cwd=tmp_path)
    assert done.returncode == 2 and "imports its own" in done.stderr
    write(tmp_path / "two/tools.py", SAYS.format(name="two", imports="import types\nWORD = 'two'"))
    for name in ("one", "two"):
        write(tmp_path / name / "types.py", "")
    assert ferrule("list", "one/tools.py", "two/tools.py", cwd=tmp_path).returncode == 0


def test_a_file_in_a_package_can_import_from_it(tmp_path):
    write(tmp_path / "app/__init__.py", "WORD = 'inside'")
    write(tmp_path / "app/tools.py", SAYS.format(name="say", imports="from . import WORD"))
    assert ferrule("call", tmp_path / "app/tools.py", "say").stdout == "inside\n"
    assert "Did you mean 'app/tools.py'?" in ferrule("list", "app/tools", cwd=tmp_path).stderr


def test_a_file_that_stands_alone_does_not_run_the_package_around_it(tmp_path):
    write(tmp_path / "app/__init__.py", "import missing")
    path = write(tmp_path / "app/tools.v2.py", SAYS.format(name="say", imports="WORD = 'alone'"))
    assert ferrule("call", path, "say").stdout == "alone\n"


def test_a_script_that_never_serves_has_no_policy_to_lose(tmp_path):
    script = SAYS.format(name="reserve", imports="import ferrule\nWORD = 'said'")
    script += "def observe():\n    ferrule.Runtime(skill, policy=ferrule.Policy(mode='bypass'))\n"
    assert ferrule("call", write(tmp_path / "hotel.py", script), "reserve").stdout == "said\n"


def test_the_policy_of_a_script_is_never_dropped_silently(tmp_path):
    script = SAYS.format(name="say", imports="import ferrule\nWORD = 'said'")
    script += "if __name__ == '__main__':\n    ferrule.serve(skill, policy=ferrule.Policy(deny='say'))\n"
    path = write(tmp_path / "guarded.py", script)
    refused = ferrule("call", path, "say")
    assert (
        refused.returncode == 2 and "with policy=, which only `python guarded.py` applies" in refused.stderr
    )
    assert ferrule("call", f"{path}:skill", "say").stdout == "said\n"
