"""What a SOURCE on the command line means."""

import re
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

import ferrule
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
    sources = [*sources] or DEFAULT
    folders = [each for each in sources if each not in BUILT_IN and (each == "skills" or Path(each).is_dir())]
    skills = [skill for each in sources if each not in folders for skill in _load(each, headers or None)]
    if folders:
        skills.append(ferrule.skill_folders(*(each for each in folders if each != "skills")))
    return Loaded(skills)


def _load(source: str, headers: Mapping[str, str] | None) -> list[Skill]:
    if source in BUILT_IN:
        return [import_module(f"ferrule.builtin.{source}").skill()]
    if re.match("https?://", source):
        url = urlsplit(source)
        if re.search(r"(\.json|\.ya?ml|openapi|swagger|api-docs)/?$", url.path):
            return [ferrule.openapi(source, headers=headers)]
        return [ferrule.mcp_server("local", url=source, headers=headers)]
    from ferrule.sources.python import python_skills

    if file := re.fullmatch(r"(.+\.py)(?::(\w+))?", source):
        if not Path(file[1]).is_file():
            raise SetupError(f"There is no file {file[1]}.")
        return python_skills(Path(file[1]), file[2] or "")
    if Path(source).is_file():
        from ferrule.sources.documents import read_document

        document = read_document(Path(source))
        if source.endswith(".toml"):
            from ferrule.sources.command import command_tools

            return [
                Skill(name, "", command_tools(table["tools"], Path(source).parent))
                for name, table in document["skills"].items()
            ]
        return [ferrule.openapi(Path(source), document=document, headers=headers)]
    if module := re.fullmatch(r"([\w.]+):(\w+)", source):
        return python_skills(module[1], module[2])
    raise SetupError(f"{source!r} is not a file, a URL or a built-in skill.{suggest(source, BUILT_IN)}")
