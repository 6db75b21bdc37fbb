import os
import subprocess
import sys

import pytest
from files.conftest import client, connect, put, root  # noqa: F401
from support import program


async def bash(client, command, **flags):  # noqa: F811
    return await client.call("bash", command=command, **flags)


@pytest.fixture(autouse=True)
def bubblewrap():
    program("bwrap")


@pytest.fixture
def sh(root, put, monkeypatch):  # noqa: F811
    """Runs the user's own commands, in a repository with one commit."""
    program("git")
    config = put("../home/.gitconfig", "[user]\nname = Tester\nemail = t@example.com\n")
    monkeypatch.setenv("HOME", str(config.parent))
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))

    def sh(command):
        done = subprocess.run(["bash", "-ec", command], cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    sh("git init -qb main && echo plain > a.txt && git add -A && git commit -qm Start")
    return sh
