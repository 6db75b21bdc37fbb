"""This module checks the requirements that a skill declares in OpenClaw's format. It installs nothing."""

import os
import shlex
import shutil
import sys
from typing import Any

from ferrule.core.data import Json, as_sequence, as_table
from ferrule.sources.skills.folder import SkillFolder

_INSTALLERS = {
    ("brew", "formula"): "brew install",
    ("brew", "cask"): "brew install --cask",
    ("apt", "package"): "apt install",
    ("node", "package"): "npm install -g",
    ("uv", "package"): "uv tool install",
    ("go", "module"): "go install",
    ("download", "url"): "download",
}


def unmet_requirements(skill: SkillFolder) -> list[str]:
    """Return a sentence for each of the skill's requirements that this machine does not meet."""
    declared = skill.metadata("openclaw")
    requires = as_table(declared.get("requires"))
    unmet = []
    if not _fits_system(declared):
        unmet.append(f"It is made for {' and '.join(_names(declared['os']))}.")
    # One program of each of these lists is needed.
    alternatives = [[program] for program in _names(requires.get("bins"))]
    alternatives.append(_names(requires.get("anyBins")))
    for programs in alternatives:
        if programs and not any(map(shutil.which, programs)):
            hint = _install_hint(declared, programs)
            unmet.append(f"It needs the program {' or '.join(programs)}, which is not installed.{hint}")
    for name in _names(requires.get("env")):
        if not os.environ.get(name):
            unmet.append(f"It needs the environment variable {name}, which is not set.")
    return unmet


def _install_hint(declared: Json, programs: list[str]) -> str:
    commands = []
    for installer in map(as_table, as_sequence(declared.get("install"))):
        provided = _names(installer.get("bins")) or programs
        if not _fits_system(installer) or set(programs).isdisjoint(provided):
            continue
        for (kind, key), command in _INSTALLERS.items():
            if installer.get("kind") == kind and key in installer:
                commands.append(f"`{command} {shlex.quote(str(installer[key]))}`")
    return f" The user can get it with {' or '.join(commands)}." if commands else ""


def _fits_system(declared: Json) -> bool:
    systems = _names(declared.get("os"))
    return not systems or sys.platform in systems


def _names(value: Any) -> list[str]:
    return [name for name in as_sequence(value) if isinstance(name, str) and name.isprintable()]
