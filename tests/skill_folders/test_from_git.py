import json
import subprocess

import pytest
from config.helpers import run, write
from support import program

from ferrule import load


def page(name, body="Count."):
    return f"---\nname: {name}\ndescription: Count the stock.\n---\n{body}\n"


def commit(repository):
    git = [program("git"), "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        subprocess.run([*git, *words], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def skills(*words):
    return run("skills", *words)


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    write(folder / "skills/count/SKILL.md", page("count"))
    write(folder / "skills/count/run.sh", "echo counted").chmod(0o755)
    write(folder / "skills/other/SKILL.md", page("Weigh It"))
    commit(folder)
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(write(tmp_path / "project/README", "").parent)
    return tmp_path / "project/.agents/skills"


def test_add_list_and_remove(repository, home, capfd):
    write(repository / "README", "")
    head = commit(repository)
    assert skills("add", repository.as_uri()) == skills("add", repository.as_uri()) == 0
    assert "- count:" in load("skills")[0].tools["load_skill"].description
    assert subprocess.check_output(["sh", "-c", str(home / "count/run.sh")]) == b"counted\n"
    assert skills("list", "--json") == 0
    listed = [
        (skill["name"], skill["commit"], skill["edited"]) for skill in json.loads(capfd.readouterr().out)
    ]
    assert listed == [("count", head, False), ("weigh-it", head, False)]
    assert skills("remove", "count", "weigh-it") == 0 and not list(home.iterdir())


def test_one_skill_at_one_commit_for_the_user(repository, tmp_path):
    write(repository / "skills/count/SKILL.md", page("count", "Second."))
    second = commit(repository)
    write(repository / "skills/count/SKILL.md", page("count", "Third."))
    commit(repository)
    assert skills("add", "../repository", "count", "--user", "--ref", second) == 0
    assert skills("update", "--user", "--yes") == 0
    [installed] = (tmp_path / "home/.agents/skills").glob("*/SKILL.md")
    assert "Second." in installed.read_text()


def test_an_update_is_shown_before_it_is_applied(repository, home, capfd):
    assert skills("add", repository) == skills("update") == 0
    write(repository / "skills/count/SKILL.md", page("count", "Count twice.\u200b"))
    (repository / "skills/count/run.sh").unlink()
    head = commit(repository)
    assert skills("update") == 3 and "twice" not in (home / "count/SKILL.md").read_text()
    shown = capfd.readouterr().out
    assert "-Count.\n+Count twice.\\u200b" in shown and "count/run.sh is removed." in shown
    assert skills("update", "--yes") == 0 and "twice" in (home / "count/SKILL.md").read_text()
    assert not (home / "count/run.sh").exists() and head in (home / ".sources.json").read_text()


def test_the_users_own_work_is_not_lost(repository, home):
    own = write(home / "weigh-it/SKILL.md", "Mine.")
    assert skills("add", repository) == 2 and not (home / "count").exists()
    assert skills("add", repository, "count") == 0 and skills("remove", "weigh-it") == 2
    notes = write(home / "count/notes.md", "Mine.")
    assert skills("update") == 0
    write(repository / "skills/count/SKILL.md", page("count", "New."))
    commit(repository)
    assert skills("update", "--yes") == 3 and skills("remove", "count") == 2
    assert own.read_text() == notes.read_text() == "Mine."
    assert skills("update", "--yes", "--force") == 0 and not notes.exists()


def test_nothing_runs_and_no_link_leads_out(repository, home, tmp_path, capfd):
    write(repository / "shared.md", "Shared.")
    write(repository / ".gitattributes", "* filter=touch")
    (repository / "skills/count/inside.md").symlink_to("../../shared.md")
    (repository / "skills/count/outside.md").symlink_to(write(tmp_path / "private", "hunter2"))
    commit(repository)
    write(tmp_path / "home/.gitconfig", f'[filter "touch"]\nsmudge = touch {tmp_path}/ran')
    assert skills("add", repository, "count") == 0 and "outside.md" in capfd.readouterr().err
    assert sorted(path.name for path in (home / "count").iterdir()) == ["SKILL.md", "inside.md", "run.sh"]
    assert (home / "count/inside.md").read_text() == "Shared." and not (tmp_path / "ran").exists()


def test_a_repository_that_is_one_skill(tmp_path, home):
    commit(write(tmp_path / "stock.git/SKILL.md", "Count the stock.").parent)
    assert skills("add", tmp_path / "stock.git") == 0
    assert [path.name for path in (home / "stock").iterdir()] == ["SKILL.md"]


def test_mistakes_are_named(repository, home, tmp_path, capfd):
    assert skills("add", tmp_path / "none") == 2 and "cannot be read" in capfd.readouterr().err
    assert skills("add", repository, "cuont") == 2 and "'count'" in capfd.readouterr().err
    origin = dict.fromkeys(("url", "ref", "path", "commit", "sha256"), "")
    write(home / ".sources.json", {"../..": origin})
    assert skills("remove", "../..", "--force") == 2 and "is damaged" in capfd.readouterr().err


def test_an_update_shows_no_file_of_the_users_and_keeps_their_packages(repository, home, capfd):
    assert skills("add", repository.as_uri(), "count") == 0
    package = write(home / "count/node_modules/left/index.js", "installed")
    secret = write(home / "count/.env", "KEY=hush")
    write(repository / "skills/count/SKILL.md", page("count", "Second."))
    commit(repository)
    assert skills("update", "--yes") == 3
    shown = capfd.readouterr().out
    assert "count/.env is removed." in shown and "hush" not in shown
    secret.unlink()
    assert skills("update", "--yes") == 0
    assert "Second." in (home / "count/SKILL.md").read_text() and package.read_text() == "installed"
