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


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, *BLOCKS[page]], cwd=tmp_path, input="", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [each for each in targets if not (page.parent / each).exists()] == []
