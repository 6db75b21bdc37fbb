"""The Python in the manual runs, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from support import ROOT


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S)


PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {page: python_blocks(page) for page in PAGES}
RUNNER = """
import ast, asyncio, sys, types
module = sys.modules["page"] = types.ModuleType("page")
with asyncio.Runner() as runner:
    for block in sys.argv[1:]:
        if pending := eval(compile(block, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module)):
            runner.run(pending)
"""


def as_parameter(page):
    needs_dev_extra = page.name == "frameworks.md"
    return pytest.param(page, id=page.name, marks=pytest.mark.slow if needs_dev_extra else ())


@pytest.mark.parametrize("page", [as_parameter(page) for page in PAGES if BLOCKS[page]])
def test_examples_run(page, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, *BLOCKS[page]], cwd=tmp_path, input="", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 15
    assert [path for path in paths if not (ROOT / "src/ferrule" / path).exists()] == []
