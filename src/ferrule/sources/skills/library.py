"""This module serves SKILL.md folders as one skill.

A model sees names and descriptions first, and then loads a skill's body and files on request.
"""

import os
from collections.abc import Iterable, Iterator
from mimetypes import guess_type
from pathlib import Path
from typing import Any

from ferrule.core.content import Document, Image
from ferrule.core.context import Context
from ferrule.core.data import Json, as_table, to_text
from ferrule.core.errors import DefinitionError, NotFound, SetupError, ToolError
from ferrule.core.names import legal_name, suggest
from ferrule.core.resource import Prompt, Resource
from ferrule.core.schema.parameter import Parameter
from ferrule.core.skill import Skill
from ferrule.core.subject import Subject
from ferrule.core.tool import Tool
from ferrule.core.verdict import ask
from ferrule.sources.command.definitions import command_tools
from ferrule.sources.documents import read_document
from ferrule.sources.skills.extension import SkillsExtension, skill_uri
from ferrule.sources.skills.folder import MAIN, SkillFolder, is_served
from ferrule.sources.skills.invocation import instructions, is_for_people_only, summary, takes_arguments
from ferrule.sources.skills.needs import unmet_needs
from ferrule.workspace import provenance

MAX_DEPTH = 4
MAX_LISTED_FILES = 100
_HOMES = (".agents/skills", ".claude/skills", ".goose/skills")
_NAME = Parameter(description="The skill's name.")
_ARGUMENTS = Parameter(description="What the skill is to work on, if it takes arguments.", default="")
_READING: Json = {"read_only": True}


def usual_homes(project: str | os.PathLike[str] = ".") -> list[Path]:
    """Return the default skill folders that exist in a project and in the home folder, by precedence."""
    # Whoever types `skills` beside a folder of that name expects to get what it holds.
    homes = [Path(project, home) for home in ("skills", *_HOMES)] + [Path.home() / home for home in _HOMES]
    return [home for home in homes if os.path.isdir(home)]


def skill_folders(*paths: str | os.PathLike[str]) -> Skill:
    """Load the skills in the given folders, or else in the default ones. If names clash, the first wins."""
    return FolderSkills(paths, () if paths else usual_homes(), is_required=bool(paths))


def strict_findings(skill: Skill) -> list[tuple[str, str, str]]:
    """Return the file, problem and fix for each way that a skill's folders break the specification."""
    served = (each for each in skill.extensions if isinstance(each, SkillsExtension))
    folders = (folder for extension in served for folder in extension.loaded)
    return [(str(folder.file), *finding) for folder in folders for finding in folder.findings]


class FolderSkills(Skill):
    """FolderSkills is the skill that serves all SKILL.md folders.

    A `named` folder without a skill is reported as a problem, but `homes` may be empty. With `is_required`,
    finding no skill at all raises `SetupError`.
    """

    def __init__(
        self, named: Iterable[str | os.PathLike[str]], homes: Iterable[Path], is_required: bool
    ) -> None:
        super().__init__("skills")
        self.folders: dict[str, SkillFolder] = {}
        files = [file for place in named for file in self._named_files(Path(place).expanduser())]
        files += [file for home in homes for file in _find(home)]
        distinct: dict[Path, Path] = {}
        for file in files:
            distinct.setdefault(file.resolve(), file)
        for file in distinct.values():
            self._take(file)
        self.source = sorted(map(str, distinct))
        if is_required and not self.folders:
            raise SetupError("\n".join(self.problems))
        folders = self.folders.values()
        self.shared_folders = [str(place) for folder in folders for place in folder.places]
        self._by_name = {each.folder_name: each for each in folders} | self.folders
        self._by_name |= {each.name: each for each in folders}
        self._for_model = {
            slug: folder for slug, folder in self.folders.items() if not is_for_people_only(folder)
        }
        self._add_readers()
        self.extensions.append(SkillsExtension(self._for_model, list(folders)))
        for folder in folders:
            self.problems += [f"{folder.name}: {need}" for need in unmet_needs(folder)]
        self._commands = {folder: self._add_commands(folder) for folder in folders}

    def _named_files(self, place: Path) -> list[Path]:
        if not place.exists():
            raise SetupError(f"There is no folder {place}.")
        files = [*_find(place)]
        if not files:
            self.problems.append(f"There is no {MAIN} in {place}.")
        return files

    def _take(self, file: Path) -> None:
        try:
            folder = SkillFolder(file)
        except SetupError as error:
            self.problems.append(str(error))
            return
        first = self.folders.setdefault(folder.slug, folder)
        if first is not folder:
            self.problems.append(f"{file} is left out, because {first.file} has the same name.")

    def _add_readers(self) -> None:
        listing = "".join(f"\n- {folder.name}: {summary(folder)}" for folder in self._for_model.values())
        state: Json = {} if self.folders else {"enabled": False, "why_disabled": _nothing_found()}
        parameters = {"name": _NAME}
        if any(map(takes_arguments, self._for_model.values())):
            parameters["arguments"] = _ARGUMENTS
        load = Tool(
            "load_skill",
            f"Load a skill's instructions. Do so before you start a task that one of these fits:\n{listing}",
            self._load,
            parameters=parameters,
            subject=self._subject,
            **_READING | state,
        )
        read = Tool(
            "read_skill_file",
            "Read a file that belongs to a skill, when its instructions point to one.",
            self._read,
            parameters={"name": _NAME, "path": Parameter(description="The path from the skill's folder.")},
            untrusted=self._is_untrusted,
            subject=self._subject,
            **_READING | state,
        )
        # Each resource keeps its tool's name, so that one rule covers both ways of reading.
        files = read.replace(handler=self._document, extra={"name": "skill-file"})
        self.add(load, read, Resource("skill://{name}/{+path}", files))
        for slug, folder in self.folders.items():
            if slug not in self._for_model:
                self.add(self._prompt(folder))
                continue
            main = load.replace(
                description=folder.published_front["description"],
                handler=lambda values, _: self._folder(values).published,
                schema={},
                parameters={"name": Parameter(default=folder.name)},
                extra={"name": folder.slug},
            )
            self.add(Resource(skill_uri(folder), main, "text/markdown"))

    def _prompt(self, folder: SkillFolder) -> Prompt:
        """Return the prompt with which a person starts a skill.

        Its tool is named `load_skill`, so that the same rules apply.
        """
        hint = to_text(folder.front.get("argument-hint") or _ARGUMENTS.description)
        tool = Tool(
            "load_skill",
            folder.description,
            lambda values, ctx: self._instructions(folder, values, ctx),
            parameters={"arguments": Parameter(description=hint, default="")},
            subject=lambda _, ctx: self._subject({"name": folder.name}, ctx),
            extra={"name": folder.slug},
            **_READING,
        )
        prompt = Prompt(tool)
        prompt.name = folder.slug
        return prompt

    def _add_commands(self, folder: SkillFolder) -> list[Tool]:
        # Somebody else wrote the skill, so its claim that a command is read-only is not trusted.
        verdict, tools = ask(f"it runs a command that the skill {folder.name} declares"), []
        for name, fields in self._declared(folder):
            try:
                [tool] = command_tools(
                    {legal_name(name): fields}, folder.folder, folder.bundled, permission=lambda *_: verdict
                )
                self.add(tool)
                tools.append(tool)
            except DefinitionError as error:
                self.problems.append(f"{folder.name}: {error}")
        return tools

    def _declared(self, folder: SkillFolder) -> Iterator[tuple[str, Any]]:
        holders, beside = [folder.metadata("ferrule")], folder.folder / "ferrule.toml"
        if beside.is_file():
            try:
                config = read_document(beside)
                holders += [config, *map(as_table, as_table(config.get("skills")).values())]
            except SetupError as error:
                self.problems.append(f"{folder.name}: {error}")
        for tools in (holder.get("tools", {}) for holder in holders):
            if not isinstance(tools, dict):
                self.problems.append(f"{folder.name}: tools must hold a table for each tool, under its name.")
            yield from as_table(tools).items()

    def _folder(self, values: Json) -> SkillFolder:
        name = values["name"]
        if name not in self._by_name:
            raise NotFound(f"There is no skill {name[:100]!r}.{suggest(name, self._by_name)}")
        return self._by_name[name]

    def _subject(self, values: Json, ctx: Context) -> Subject:
        """Return the subject that rules match, `name` or `name/path`, with an alias for each spelling."""
        folder = self._by_name.get(values["name"])
        if folder is None:
            return Subject(values["name"])
        names = (folder.name, folder.folder_name, folder.slug)
        if "path" not in values:
            return Subject(folder.name, names)
        file = folder.locate(values["path"]) or folder.folder
        place = next((place for place in folder.places if file.is_relative_to(place)), folder.folder)
        path = Subject.path(place / values["path"], place)
        spellings = tuple(f"{name}/{each}" for name in names for each in (path.text, *path.aliases))
        return Subject(spellings[0], spellings, is_path=True)

    def _is_untrusted(self, values: Json) -> bool:
        folder = self._by_name.get(values["name"])
        real = folder and folder.locate(values["path"])
        return bool(real and provenance.is_untrusted(str(real)))

    def _load(self, values: Json, ctx: Context) -> str:
        folder = self._folder(values)
        if folder.slug not in self._for_model:
            raise ToolError(f"Only the user can start the skill {folder.name}, with its prompt.")
        return self._instructions(folder, values, ctx)

    def _instructions(self, folder: SkillFolder, values: Json, ctx: Context) -> str:
        body = instructions(folder, values.get("arguments", ""), ctx.root)
        notes = unmet_needs(folder)
        if commands := [tool.name for tool in self._commands[folder] if tool.is_enabled]:
            notes.append(f"Its tools: {', '.join(commands)}.")
        if files := folder.files():
            listing = ", ".join(files[:MAX_LISTED_FILES]) + ", …" * (len(files) > MAX_LISTED_FILES)
            notes.append(f"Its files, in {folder.folder}, for read_skill_file: {listing}")
        return "\n".join([body, "", "---", "About this skill:", *notes]) if notes else body

    def _document(self, values: Json, ctx: Context) -> Document:
        data, mime_type = self._folder(values).read(values["path"]), guess_type(values["path"])[0]
        try:
            return Document("", data.decode(), mime_type=mime_type or "text/plain")
        except UnicodeDecodeError:
            return Document("", blob=data, mime_type=mime_type or "application/octet-stream")

    def _read(self, values: Json, ctx: Context) -> str | Image:
        document = self._document(values, ctx)
        if document.blob is None:
            return document.text or ""
        if document.mime_type in Image.COMMON_TYPES:
            return Image(document.blob, document.mime_type)
        where = self._folder(values).locate(values["path"])
        return f"{where} is not UTF-8 text. It has {len(document.blob):,} bytes."


def _find(place: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """Yield the SKILL.md files under a folder. A skill's own subfolders are not searched."""
    if place.is_file():
        yield place
        return
    _, folders, names = next(os.walk(place), ("", [], []))
    if mains := [name for name in names if name.lower() == MAIN.lower() and (place / name).is_file()]:
        yield place / min(mains)
    elif depth:
        for name in filter(is_served, sorted(folders)):
            yield from _find(place / name, depth - 1)


def _nothing_found() -> str:
    return f"There is no {MAIN} under {', '.join(_HOMES)}, in this folder or the home folder."
