import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from providers import desk
from providers.vendors import CHAT, VENDORS
from support import ferrule


def saved(path, count):
    tools = [{"name": f"tool_{n}", "inputSchema": {"type": "object", "properties": {}}} for n in range(count)]
    path.write_text(json.dumps({"tools": tools}))
    return path


@pytest.mark.parametrize("vendor", VENDORS, ids=repr)
def test_a_format_goes_to_stdout_and_its_losses_to_stderr(vendor):
    done = ferrule("export", vendor.name, desk.__file__, "--deny", "shred")
    vendor.check(tools := json.loads(done.stdout))
    assert vendor.schemas(tools).keys() == desk.desk.tools.keys() - {"shred"}
    assert ("page: " in done.stderr) == (not vendor.name.startswith("openai"))
    assert "read-only" in done.stderr


def test_the_report_names_the_tools_that_are_not_strict(tmp_path):
    done = ferrule("export", "anthropic", saved(tmp_path / "list.json", 21))
    assert [tool["name"] for tool in json.loads(done.stdout) if not tool.get("strict")] == ["tool_20"]
    assert re.fullmatch(r"tool_20: not strict: .* at most 20 tools\n", done.stderr)
    assert "strict" not in ferrule("export", "anthropic", tmp_path / "list.json", "--no-strict").stdout


@pytest.mark.parametrize("flag", ["--search", "--code"])
@pytest.mark.slow
def test_ferrules_own_tools_are_not_in_the_report(tmp_path, flag):
    done = ferrule("export", "openai", saved(tmp_path / "list.json", 1), flag)
    assert "search_tools" in done.stdout and done.stderr == ""


def test_too_many_tools_point_to_search(tmp_path):
    done = ferrule("export", "openai", saved(tmp_path / "list.json", 129))
    assert (done.returncode, done.stdout) == (2, "") and "--search" in done.stderr
    tools = json.loads(ferrule("export", "openai", tmp_path / "list.json", "--search").stdout)
    assert "search_tools" in CHAT.schemas(tools)


def test_an_exported_skill_is_valid_and_its_commands_work_from_anywhere(tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    (project / "desk.py").write_text(Path(desk.__file__).read_text())
    (project / "ferrule.toml").write_text('[policy]\ndeny = ["add"]\n[skills.files]\n')
    (project / "note.txt").write_text("A note.\n")
    done = ferrule(
        "export", "skill", "desk.py", "ferrule.toml", "--root", "../my project", "-o", "out", cwd=project
    )
    folder = project / done.stdout.strip()
    page = (folder / "SKILL.md").read_text()
    front = yaml.safe_load(page.split("---\n")[1])
    assert front["name"] == folder.name == "desk-files" and "Things on a desk" in front["description"]
    assert "  - `times` (integer, required)" in page
    assert "skill-format" not in ferrule("check", folder).stdout
    definitions = map(json.loads, (folder / "references" / "tools.jsonl").read_text().splitlines())
    assert {"recite", "read_file"} <= {definition["name"] for definition in definitions}

    def shell(command, call):
        env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        return subprocess.run(
            f"{command} {call}", shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
        )

    for_desk, for_files = re.findall(r"^    (ferrule call .*) TOOL", page, re.MULTILINE)
    assert shell(for_desk, "recite times=1").stdout == "0123456789\n"
    assert "A note." in shell(for_files, "read_file path=note.txt").stdout
    assert shell(for_desk, "add a=1").returncode == 3


def test_a_skill_of_many_tools_stays_within_the_specification(tmp_path):
    ferrule("export", "skill", saved(tmp_path / "My_List.json", 600), cwd=tmp_path)
    page = (tmp_path / "my-list" / "SKILL.md").read_text()
    assert page.count("\n") <= 500 and "`tool_599`" in page
    assert len(yaml.safe_load(page.split("---\n")[1])["description"]) == 1024


def test_an_exported_api_keeps_its_base_url(tmp_path):
    (tmp_path / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": {"/a": {"get": {}}}}))
    ferrule("export", "skill", "api.json", "--base-url", "http://127.0.0.1:8000/v2", cwd=tmp_path)
    assert " --base-url=http://127.0.0.1:8000/v2 " in (tmp_path / "api" / "SKILL.md").read_text()


def test_a_rule_is_exported_as_it_was_written(tmp_path):
    ferrule("export", "skill", "web", "--deny", "web_fetch(*?key=*)", cwd=tmp_path)
    assert "'--deny=web_fetch(*?key=*)'" in (tmp_path / "web" / "SKILL.md").read_text()


@pytest.mark.parametrize("flags", [[], ["--root", "."], ["--deny", "read_file(src/private/**)"]])
def test_the_workspace_is_fixed_if_it_is_named_or_a_rule_depends_on_it(flags, tmp_path):
    ferrule("export", "skill", "files", *flags, cwd=tmp_path)
    assert (f"--root={tmp_path.resolve()}" in (tmp_path / "files/SKILL.md").read_text()) == bool(flags)


def test_a_skill_is_replaced_only_when_forced(tmp_path):
    page = tmp_path / "desk" / "SKILL.md"
    page.parent.mkdir()
    page.write_text("mine")
    assert ferrule("export", "skill", desk.__file__, cwd=tmp_path).returncode == 2
    assert page.read_text() == "mine"
    assert ferrule("export", "skill", desk.__file__, "--force", cwd=tmp_path).returncode == 0
    assert "recite" in page.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["skill", "files", "--header", "Authorization: Bearer abc"], "config file"),
        (["skill", "files", "--base-url", "http://me:secret@127.0.0.1"], "config file"),
        (["skill", "files", "web", "--base-url", "http://127.0.0.1"], "export one source"),
        (["skill", "files", "--name", "../up"], "such as up"),
        (["openai", "files", "--output", "tools.json"], "--output does not apply"),
    ],
)
def test_wrong_usage_writes_nothing(words, message, tmp_path):
    done = ferrule("export", *words, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert not list(tmp_path.iterdir())
