"""The example programs, with the vendors' real SDKs, against a scripted model."""

import json
import re
import subprocess
from base64 import b64encode

import pytest
from providers import desk
from providers.vendors import ANTHROPIC, CHAT, RESPONSES, VENDORS, run_example, scripted_model
from support import program


@pytest.mark.parametrize("vendor", VENDORS, ids=repr)
def test_a_whole_loop(vendor):
    top, size = ("$top", "page[size]") if vendor in (CHAT, RESPONSES) else ("top", "page_size")
    first = [
        ("add", {"a": 1, "b": None}),
        ("page", {top: 3, size: 5}),
        ("photograph", {}),
        ("jam", {}),
        ("shred", {}),
        ("shred", {}),
        ("recite", {"times": 6000}),
        ("inbox", {}),
    ]

    def read_on(results):
        id = re.search(r'read_result with id "(\w+)"', results[0][6].text)[1]
        return [("read_result", {"id": id, "offset": 59_995})]

    with scripted_model(vendor, first, read_on) as model:
        done = run_example(vendor.example, model, "Work.", desk.__file__, input="n\ny\n")
    assert done.stdout == "Done.\n"
    assert [*model.schemas["page"]["properties"]] == [top, size]
    (added, page, photograph, jam, declined, shredded, _, inbox), (rest,) = model.results
    assert (added.text, added.is_error) == ("11", False)
    assert json.loads(page.text) == {"$top": 3, "page[size]": 5}
    assert photograph.files == [("image/png", b64encode(desk.PICTURE).decode())]
    assert (jam.text, jam.is_error) == ("The printer is jammed.", True)
    assert declined.is_error and "did not approve" in declined.text
    assert shredded.text == "Shredded."
    assert inbox.files == [("application/pdf", b64encode(b"%PDF-1.7").decode())]
    assert rest.text == "56789"


def test_a_loop_that_edits_a_repository(tmp_path):
    code, workflow = tmp_path / "area.py", tmp_path / ".github" / "ci.yml"
    workflow.parent.mkdir()
    workflow.write_text("on: push\n")
    code.write_text("def area(width, height):\n    return width + height\n")
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run([program("git"), *words], cwd=tmp_path, check=True)
    mend = ("edit_file", {"path": "area.py", "old_string": "width + height", "new_string": "width * height"})
    turns = [
        [("grep", {"pattern": "def area"}), mend],
        [("read_file", {"path": "area.py"}), mend, ("write_file", {"path": "NEWS", "content": "Fixed.\n"})],
        [("write_file", {"path": ".github/new.yml", "content": "x"}), ("git_diff", {})],
    ]
    with scripted_model(ANTHROPIC, *turns) as model:
        run_example("agent_edit_repository", model, tmp_path, "Mend area().")
    (found, unread), changes, (barred, diff) = model.results
    assert "area.py:1:" in found.text
    assert unread.is_error and not any(change.is_error for change in changes)
    assert code.read_text() == "def area(width, height):\n    return width * height\n"
    assert (tmp_path / "NEWS").read_text() == "Fixed.\n"
    assert barred.is_error and list(workflow.parent.iterdir()) == [workflow]
    assert "+    return width * height" in diff.text
