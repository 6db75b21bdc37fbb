"""What a SOURCE on the command line means."""

import re
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path

from msgspec import Struct

from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.runtime.policy import Policy

BUILT_IN = ("files", "shell", "memory", "web", "visualiser", "desktop", "tutorial")
DEFAULT = BUILT_IN[:4]


class Loaded(Struct):
    skills: list[Skill]
    policy: Policy | None = None
    """A config file's."""


def load(*sources: str | Path) -> list[Skill]:
    """The skills that sources name, as the command line reads them."""
    return load_all(map(str, sources)).skills


def load_all(sources: Iterable[str], headers: Mapping[str, str] | None = None) -> Loaded:
    return Loaded([skill for source in [*sources] or DEFAULT for skill in _load(source)])


def _load(source: str) -> list[Skill]:
    if source in BUILT_IN:
        return [import_module(f"ferrule.builtin.{source}").skill()]
    from ferrule.sources.python import python_skills

    if file := re.fullmatch(r"(.+\.py)(?::(\w+))?", source):
        if not Path(file[1]).is_file():
            raise SetupError(f"There is no file {file[1]}.")
        return python_skills(Path(file[1]), file[2] or "")
    if module := re.fullmatch(r"([\w.]+):(\w+)", source):
        return python_skills(module[1], module[2])
    raise SetupError(f"{source!r} is not a file, a URL or a built-in skill.{suggest(source, BUILT_IN)}")
