"""How `key=value` pairs become a tool's arguments."""

import json

import pytest
from support import ferrule

SOURCE = """
import ferrule

skill = ferrule.Skill("s")

@skill.tool
def purge(days=30, force=False, name="all", code: str = "0", tags: list[str] = ["old"]):
    return {"days": days, "force": force, "name": name, "code": code, "tags": tags}
"""


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (
            ["days=7", "force=false", "name=7", "code=7"],
            {"days": 7, "force": False, "name": "7", "code": "7"},
        ),
        (["days=week", "tags="], {"days": "week", "tags": []}),
    ],
)
def test_a_value_takes_the_type_of_the_annotation_or_else_of_the_default(tmp_path, pairs, expected):
    (tmp_path / "tools.py").write_text(SOURCE)
    received = json.loads(ferrule("call", tmp_path / "tools.py", "purge", *pairs).stdout)
    assert {key: received[key] for key in expected} == expected
