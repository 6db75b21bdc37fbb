"""Each earlier release, unpacked from git and ready to run beside this checkout."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from support import ROOT, program

RELEASES = {"0.1.0": "dd5a8d6"}


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A release's `folder`, and the words of its `ferrule` command. It uses this environment's libraries."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        [program("git"), "archive", RELEASES[request.param]], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs git's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    libraries = [Path(msgspec.__file__).parent.parent, *site.getsitepackages()]
    (packages / "release.pth").write_text("\n".join(map(str, [folder / "src", *libraries])))
    python = str(environment / "bin" / "python")
    imported = subprocess.check_output([python, "-c", "import ferrule; print(ferrule.__file__)"], text=True)
    assert imported.startswith(str(folder))
    return SimpleNamespace(folder=folder, python=python, ferrule=[python, "-m", "ferrule"])
