import subprocess
import sys

import pytest
from support import ferrule


@pytest.mark.parametrize(("name", "file"), [("my-Tools", "my_tools.py"), ("email", "email_skill.py")])
def test_a_new_skill_runs_and_passes_its_test_and_the_check(name, file, tmp_path):
    done = ferrule("new", name, cwd=tmp_path)
    assert done.stdout.split() == [f"{name}/{file}", f"{name}/test_{file}"]
    tested = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed" in tested.stdout
    assert ferrule("call", tmp_path / name / file, "greet", "name=world").stdout == "Hello, world!\n"
    assert "0 errors, 0 warnings, 0 notes" in ferrule("check", tmp_path / name / file).stdout


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes").mkdir()
    for name, path in (("notes", tmp_path / "notes" / "notes.py"), ("plain", tmp_path / "plain")):
        path.write_text("mine")
        assert ferrule("new", name, cwd=tmp_path).returncode == 2
        assert path.read_text() == "mine"


def test_a_bad_name_is_refused(tmp_path):
    done = ferrule("new", 'say "hi"', cwd=tmp_path)
    assert done.returncode == 2 and "not a name" in done.stderr
    assert not list(tmp_path.iterdir())
