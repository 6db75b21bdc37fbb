"""The programs in an earlier release's manual still run."""

import subprocess
import sys

from test_docs import RUNNER, python_blocks


def test_the_manuals_programs_run(release, tmp_path):
    pages = [release.folder / "README.md", *sorted(release.folder.glob("docs/*.md"))]
    programs = {page.stem: blocks for page in pages if (blocks := python_blocks(page))}
    assert len(programs) > 10
    failures = {}
    for name, blocks in programs.items():
        (tmp_path / name).mkdir()
        command = [sys.executable, "-c", RUNNER, *blocks]
        done = subprocess.run(command, cwd=tmp_path / name, input="", capture_output=True, text=True)
        if done.returncode:
            failures[name] = done.stderr
    assert failures == {}
