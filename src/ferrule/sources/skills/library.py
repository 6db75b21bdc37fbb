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
from ferrule.sources.skills.requirements import unmet_requirements
from ferrule.workspace import provenance

MAX_DEPTH = 4
MAX_LISTED_FILES = 100
_DEFAULT_FOLDERS = (".agents/skills", ".claude/skills", ".goose/skills")
_NAME = Parameter(description="The skill's name.")
_ARGUMENTS = Parameter(description="What the skill is to work on, if it takes arguments.", default="")


def default_folders(project: str | os.PathLike[str] = ".") -> list[Path]:
    """Return the default skill folders that exist in a project and in the home folder, by precedence."""
    # Whoever types `skills` beside a folder of that name expects to get what it holds.
    folders = [Path(project, name) for name in ("skills", *_DEFAULT_FOLDERS)]
    folders += [Path.home() / name for name in _DEFAULT_FOLDERS]
    return [folder for folder in folders if os.path.isdir(folder)]


def skill_folders(*paths: str | os.PathLike[str]) -> Skill:
    """Load the skills in the given folders, or else in the default ones. If names clash, the first wins."""
    return FolderSkills(paths, () if paths else default_folders(), is_required=bool(paths))


def strict_findings(skill: Skill) -> list[tuple[str, str, str]]:
    """Return the file, problem and fix for each way that a skill's folders break the specification."""
    findings = []
    for extension in skill.extensions:
        if isinstance(extension, SkillsExtension):
            for folder in extension.loaded:
                findings += [(str(folder.file), problem, fix) for problem, fix in folder.findings]
    return findings


class FolderSkills(Skill):
    """FolderSkills is the skill that serves all SKILL.md folders.

    A `named` folder without a skill is reported as a problem, but the `defaults` may be empty. With
    `is_required`, finding no skill at all raises `SetupError`.
    """

    def __init__(
        self, named: Iterable[str | os.PathLike[str]], defaults: Iterable[Path], is_required: bool
    ) -> None:
        super().__init__("skills")
        self.folders: dict[str, SkillFolder] = {}
        files = [file for location in named for file in self._named_files(Path(location).expanduser())]
        files += [file for default in defaults for file in _find_skill_files(default)]
        distinct: dict[Path, Path] = {}
        for file in files:
            distinct.setdefault(file.resolve(), file)
        for file in distinct.values():
            self._add_folder(file)
        self.source = sorted(map(str, distinct))
        if is_required and not self.folders:
            raise SetupError("\n".join(self.problems))
        folders = self.folders.values()
        self.shared_folders = [str(location) for folder in folders for location in folder.file_folders]
        self._by_name = {folder.folder_name: folder for folder in folders} | self.folders
        self._by_name |= {folder.name: folder for folder in folders}
        self._for_model = {
            slug: folder for slug, folder in self.folders.items() if not is_for_people_only(folder)
        }
        self._add_readers()
        self.extensions.append(SkillsExtension(self._for_model, list(folders)))
        for folder in folders:
            self.problems += [f"{folder.name}: {need}" for need in unmet_requirements(folder)]
        self._commands = {folder: self._add_commands(folder) for folder in folders}

    def _named_files(self, location: Path) -> list[Path]:
        if not location.exists():
            raise SetupError(f"There is no folder {location}.")
        files = list(_find_skill_files(location))
        if not files:
            self.problems.append(f"There is no {MAIN} in {location}.")
        return files

    def _add_folder(self, file: Path) -> None:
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
        options: Json = {"read_only": True, "subject": self._subject}
        if not self.folders:
            options["enabled"] = False
            options["why_disabled"] = (
                f"There is no {MAIN} under {', '.join(_DEFAULT_FOLDERS)}, in this folder or the home folder."
            )
        parameters = {"name": _NAME}
        if any(map(takes_arguments, self._for_model.values())):
            parameters["arguments"] = _ARGUMENTS
        load = Tool(
            "load_skill",
            f"Load a skill's instructions. Do so before you start a task that one of these fits:\n{listing}",
            self._load_skill,
            parameters=parameters,
            **options,
        )
        read = Tool(
            "read_skill_file",
            "Read a file that belongs to a skill, when its instructions point to one.",
            self._read_skill_file,
            parameters={"name": _NAME, "path": Parameter(description="The path from the skill's folder.")},
            untrusted=self._is_untrusted,
            **options,
        )
        # Each resource keeps its tool's name, so that one rule covers both ways of reading.
        files = read.replace(handler=self._file_as_document, extra={"name": "skill-file"})
        self.add(load, read, Resource("skill://{name}/{+path}", files))
        for slug, folder in self.folders.items():
            if slug not in self._for_model:
                self.add(self._prompt(folder))
                continue
            main = load.replace(
                description=folder.served_front_matter["description"],
                handler=lambda values, _: self._folder_named_in(values).served_text,
                schema={},
                parameters={"name": Parameter(default=folder.name)},
                extra={"name": folder.slug},
            )
            self.add(Resource(skill_uri(folder), main, "text/markdown"))

    def _prompt(self, folder: SkillFolder) -> Prompt:
        """Return the prompt with which a person starts a skill.

        Its tool is named `load_skill`, so that the same rules apply.
        """
        hint = to_text(folder.front_matter.get("argument-hint") or _ARGUMENTS.description)
        tool = Tool(
            "load_skill",
            folder.description,
            lambda values, ctx: self._instructions(folder, values, ctx),
            parameters={"arguments": Parameter(description=hint, default="")},
            subject=lambda _, ctx: self._subject({"name": folder.name}, ctx),
            extra={"name": folder.slug},
            read_only=True,
        )
        prompt = Prompt(tool)
        prompt.name = folder.slug
        return prompt

    def _add_commands(self, folder: SkillFolder) -> list[Tool]:
        # Somebody else wrote the skill, so its claim that a command is read-only is not trusted.
        verdict = ask(f"it runs a command that the skill {folder.name} declares")
        tools = []
        for name, fields in self._declared_commands(folder):
            try:
                [tool] = command_tools(
                    {legal_name(name): fields}, folder.folder, folder.bundled, permission=lambda *_: verdict
                )
                self.add(tool)
                tools.append(tool)
            except DefinitionError as error:
                self.problems.append(f"{folder.name}: {error}")
        return tools

    def _declared_commands(self, folder: SkillFolder) -> Iterator[tuple[str, Any]]:
        """Yield the name and table of each command in the front matter or in a ferrule.toml beside it."""
        sections = [folder.metadata("ferrule")]
        config_file = folder.folder / "ferrule.toml"
        if config_file.is_file():
            try:
                config = read_document(config_file)
                sections += [config, *map(as_table, as_table(config.get("skills")).values())]
            except SetupError as error:
                self.problems.append(f"{folder.name}: {error}")
        for section in sections:
            tools = section.get("tools", {})
            if isinstance(tools, dict):
                yield from tools.items()
            else:
                self.problems.append(f"{folder.name}: tools must hold a table for each tool, under its name.")

    def _folder_named_in(self, values: Json) -> SkillFolder:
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
        location = next(
            (location for location in folder.file_folders if file.is_relative_to(location)), folder.folder
        )
        path = Subject.path(location / values["path"], location)
        spellings = tuple(f"{name}/{alias}" for name in names for alias in (path.text, *path.aliases))
        return Subject(spellings[0], spellings, is_path=True)

    def _is_untrusted(self, values: Json) -> bool:
        folder = self._by_name.get(values["name"])
        if folder is None:
            return False
        file = folder.locate(values["path"])
        return file is not None and provenance.is_untrusted(str(file))

    def _load_skill(self, values: Json, ctx: Context) -> str:
        folder = self._folder_named_in(values)
        if folder.slug not in self._for_model:
            raise ToolError(f"Only the user can start the skill {folder.name}, with its prompt.")
        return self._instructions(folder, values, ctx)

    def _instructions(self, folder: SkillFolder, values: Json, ctx: Context) -> str:
        body = instructions(folder, values.get("arguments", ""), ctx.root)
        notes = unmet_requirements(folder)
        if commands := [tool.name for tool in self._commands[folder] if tool.is_enabled]:
            notes.append(f"Its tools: {', '.join(commands)}.")
        if files := folder.files():
            listing = ", ".join(files[:MAX_LISTED_FILES])
            if len(files) > MAX_LISTED_FILES:
                listing += ", …"
            notes.append(f"Its files, in {folder.folder}, for read_skill_file: {listing}")
        return "\n".join([body, "", "---", "About this skill:", *notes]) if notes else body

    def _file_as_document(self, values: Json, ctx: Context) -> Document:
        data = self._folder_named_in(values).read(values["path"])
        mime_type = guess_type(values["path"])[0]
        try:
            return Document("", data.decode(), mime_type=mime_type or "text/plain")
        except UnicodeDecodeError:
            return Document("", blob=data, mime_type=mime_type or "application/octet-stream")

    def _read_skill_file(self, values: Json, ctx: Context) -> str | Image:
        document = self._file_as_document(values, ctx)
        if document.blob is None:
            return document.text or ""
        if document.mime_type in Image.COMMON_TYPES:
            return Image(document.blob, document.mime_type)
        where = self._folder_named_in(values).locate(values["path"])
        return f"{where} is not UTF-8 text. It has {len(document.blob):,} bytes."


def _find_skill_files(location: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """Yield the SKILL.md files under a folder. A skill's own subfolders are not searched."""
    if location.is_file():
        yield location
        return
    _, folders, names = next(os.walk(location), ("", [], []))
    if mains := [name for name in names if name.lower() == MAIN.lower() and (location / name).is_file()]:
        yield location / min(mains)
    elif depth:
        for name in filter(is_served, sorted(folders)):
            yield from _find_skill_files(location / name, depth - 1)
