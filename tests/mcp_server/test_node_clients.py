import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import FIXTURES, LEGACY, MODERN, PATH, TOOLS, program, serving


@pytest.fixture(scope="module")
def url():
    with serving(FIXTURES / "unruly.py") as server:
        yield server.url


def run(*command, home):
    environment = os.environ | {"PATH": PATH, "HOME": str(home)}
    return json.loads(subprocess.check_output(command, env=environment, timeout=60))


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_the_inspector(url, era, tmp_path):
    words = ["--protocol-era", era, "--method", "tools/call", "--tool-name", "add", "--tool-arg", "a=2"]
    assert run(program("mcp-inspector"), "--cli", url, *words, home=tmp_path)["structuredContent"] == {
        "result": 3
    }


@pytest.mark.parametrize(("mode", "version"), [("legacy", LEGACY), ("auto", MODERN)])
def test_the_typescript_client(url, mode, version, tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "node_modules")
    script = shutil.copy(Path(__file__).with_name("client.mjs"), tmp_path)
    seen = run(program("node"), script, url, mode, home=tmp_path)
    assert seen == {"version": version, "sum": 3, "approved": "deleted", "note": "The plan"}


@pytest.mark.parametrize("mode", ["v1", "legacy", "auto"])
def test_the_typescript_clients_accept_every_type(mode, tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "node_modules")
    script = shutil.copy(Path(__file__).with_name("every_tool.mjs"), tmp_path)
    with serving(FIXTURES / "typed.py", "--deny", "read_result") as server:
        seen = run(program("node"), script, server.url, mode, home=tmp_path)
    assert seen["failures"] == {}
    assert seen["promised"] > 35
