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


def unmet_needs(skill: SkillFolder) -> list[str]:
    """Return a sentence for each of the skill's requirements that this machine does not meet."""
    declared = skill.metadata("openclaw")
    requires = as_table(declared.get("requires"))
    unmet = [] if _fits_system(declared) else [f"It is made for {' and '.join(_names(declared['os']))}."]
    # Any one program of a set will do.
    for programs in [*([each] for each in _names(requires.get("bins"))), _names(requires.get("anyBins"))]:
        if programs and not any(map(shutil.which, programs)):
            hint = _install_hint(declared, programs)
            unmet.append(f"It needs the program {' or '.join(programs)}, which is not installed.{hint}")
    return unmet + [
        f"It needs the environment variable {name}, which is not set."
        for name in _names(requires.get("env"))
        if not os.environ.get(name)
    ]


def _install_hint(declared: Json, programs: list[str]) -> str:
    ways = [
        f"`{verb} {shlex.quote(str(way[key]))}`"
        for way in map(as_table, as_sequence(declared.get("install")))
        if _fits_system(way) and not set(programs).isdisjoint(_names(way.get("bins")) or programs)
        for (kind, key), verb in _INSTALLERS.items()
        if way.get("kind") == kind and key in way
    ]
    return f" The user can get it with {' or '.join(ways)}." if ways else ""


def _fits_system(declared: Json) -> bool:
    return sys.platform in (_names(declared.get("os")) or [sys.platform])


def _names(value: Any) -> list[str]:
    return [each for each in as_sequence(value) if isinstance(each, str) and each.isprintable()]
