"""Write a small skill, with a test that passes, into a new folder."""

import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ferrule.cli.options import DONE
from ferrule.cli.output import print_text
from ferrule.core.errors import SetupError

SKILL = '''\
import ferrule
from ferrule import Skill, ToolError

skill = Skill("{name}", "Greet people")


@skill.tool(read_only=True)
def greet(name: str, shout: bool = False) -> str:
    """Write a greeting for one person. Fails if the name is blank.

    Args:
        name: Who to greet.
        shout: Whether to use capitals.
    """
    if not name.strip():
        raise ToolError("The name is blank.")
    greeting = f"Hello, {{name}}!"
    return greeting.upper() if shout else greeting


if __name__ == "__main__":
    ferrule.serve(skill)
'''

TEST = """\
from pathlib import Path

import pytest

import ferrule


@pytest.fixture
def session():
    skills = ferrule.load(Path(__file__).with_name("{module}.py"))
    with ferrule.Runtime(skills) as runtime:
        yield runtime.session()


def test_greets_by_name(session):
    assert session.call_sync("greet", {{"name": "world"}}).text == "Hello, world!"


def test_a_blank_name_is_an_error(session):
    result = session.call_sync("greet", {{"name": " "}})
    assert result.is_error
    assert "blank" in result.text
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=Path, help="the folder to make, which names the skill")


def run(options: Namespace) -> int:
    folder: Path = options.name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", folder.name):
        raise SetupError(f"{folder.name!r} is not a name: use a letter, then letters, digits, _ and -.")
    module = folder.name.lower().replace("-", "_")
    # Python looks in a script's own folder first, so `email.py` there would hide the real module.
    if module in sys.stdlib_module_names or module in sys.modules or module in ("pytest", "conftest"):
        module += "_skill"
    skill, test = folder / f"{module}.py", folder / f"test_{module}.py"
    try:
        if folder.exists() and any(folder.iterdir()):
            raise SetupError(f"{folder} exists and is not empty.")
        folder.mkdir(parents=True, exist_ok=True)
        skill.write_text(SKILL.format(name=folder.name), encoding="utf-8")
        test.write_text(TEST.format(module=module), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{folder} cannot be written: {error.strerror}.") from None
    print_text(f"{skill}\n{test}")
    steps = [
        ["ferrule", "call", str(skill), "greet", "name=world"],
        ["ferrule", "check", str(skill)],
        ["pytest", str(test)],
    ]
    print("\nTry:", *map(shlex.join, steps), sep="\n  ", file=sys.stderr)
    return DONE
