"""This module pins imported definitions, so that a server cannot change one after it was reviewed."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from ferrule.core.data import Json, digest, to_data
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask_data
from ferrule.core.resource import Prompt
from ferrule.core.skill import Item, Skill, tool_of
from ferrule.core.tool import Tool
from ferrule.core.transform import Transform, TransformedSkill, with_options
from ferrule.mcp.protocol.objects import prompt_object, resource_object, tool_object
from ferrule.sources.documents import read_document, write_document
from ferrule.system.disk import user_folder

VERSION = 1
_INSTRUCTIONS = "server:instructions"
_REMEDY = "The user can review it with `ferrule check`, and accept it with `ferrule check --pin`."


class Pin(msgspec.Struct):
    sha256: str
    definition: Json
    """The definition, with secrets masked. It is kept only to show a diff."""


class Pins(msgspec.Struct):
    version: int
    skills: dict[str, dict[str, Pin]]


class PinsFile:
    """A PinsFile holds the pins of all the skills of one source, so that the file is read only once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.skills = _read(path).skills

    def hashes(self, skill_name: str) -> dict[str, str]:
        """Return the hash of each pinned definition of a skill."""
        return {key: pin.sha256 for key, pin in self.skills.get(skill_name, {}).items()}

    def save(self, new_pins: dict[str, dict[str, Pin]]) -> None:
        """Replace the pins of some skills. The file is read again, since it may have changed meanwhile."""
        stored = _read(self.path)
        stored.skills |= new_pins
        write_document(self.path, msgspec.json.format(msgspec.json.encode(stored, order="sorted")) + b"\n")


class Pinning(Transform):
    """Pinning disables the tools, prompts and templates of a pinned skill that are new or have changed."""

    def __init__(self, skill_name: str, file: PinsFile) -> None:
        self.file = file
        self.pins = file.skills.get(skill_name)
        """The skill's pins by key, or None if it has never been pinned."""

    def apply(self, item: Item) -> Item:
        if self.pins is None:
            return item
        for key, definition in _definitions([item]).items():
            if change := self._change_in(key, definition):
                return with_options(
                    item, enabled=False, why_disabled=f"It is {change} since pinning. {_REMEDY}"
                )
        if isinstance(item, Tool) and item.value_schema:
            return item.replace(value_schema=None)  # This schema is not pinned, so no model may see it.
        return item

    def instructions(self, text: str) -> str:
        """Return a server's instructions, or an empty string if they are new or have changed."""
        return "" if self._change_in(_INSTRUCTIONS, {"instructions": text}) else text

    def problems(self, items: Sequence[Item]) -> list[str]:
        if self.pins is None:
            if self.file.skills and any(isinstance(item, Tool) for item in items):
                return [f"it has no pins in {self.file.path}. {_REMEDY}"]
            return []
        return self.held_back(_definitions(items))

    def held_back(self, definitions: dict[str, Json]) -> list[str]:
        """Return a problem for each definition that is new or has changed."""
        if self.pins is None:
            return []
        problems = []
        for key, definition in definitions.items():
            change = self._change_in(key, definition)
            if change:
                problems.append(
                    f"{key} is held back: it is {change} since pinning. `ferrule check --pin` accepts this:\n"
                    + _difference(self.pins.get(key), definition)
                )
        return problems

    def accepted_changes(self, definitions: dict[str, Json]) -> list[str]:
        """Return a description of each change that pinning these definitions would accept."""
        changes = {key: self._change_in(key, definition) for key, definition in definitions.items()}
        return [f"{key} ({change})" for key, change in changes.items() if change]

    def _change_in(self, key: str, definition: Json) -> str:
        """Return "new" or "changed", or an empty string if the definition matches its pin."""
        if self.pins is None:
            return ""
        if key not in self.pins:
            return "new"
        return "" if self.pins[key].sha256 == digest(definition) else "changed"


class PinnedSkill(TransformedSkill):
    """A PinnedSkill is a view of an imported skill that holds back whatever differs from its pins."""

    def __init__(self, inner: Skill, file: PinsFile) -> None:
        self.pinning = Pinning(inner.name, file)
        super().__init__(inner, [self.pinning])

    @property
    def instructions(self) -> str:  # type: ignore[override]
        return self.pinning.instructions(self.inner.instructions)

    @property
    def problems(self) -> list[str]:  # type: ignore[override]
        return super().problems + self.pinning.held_back(_instructions_of(self.inner))


def pin(skills: Iterable[Skill]) -> list[str]:
    """Pin the current definitions of open skills, and return lines to print."""
    lines = []
    new_pins: dict[PinsFile, dict[str, dict[str, Pin]]] = {}
    pinned = []
    for skill in _pinned_skills(skills):
        name, file = skill.inner.name, skill.pinning.file
        definitions = _definitions(skill.inner.items) | _instructions_of(skill.inner)
        if skill.inner.failure or not definitions:
            lines.append(f"{name}: it has listed nothing, so its pins stay as they were.")
            continue
        pins = {
            key: Pin(digest(definition), mask_data(definition)) for key, definition in definitions.items()
        }
        new_pins.setdefault(file, {})[name] = pins
        pinned.append((skill, pins))
        noun = "definition" if len(pins) == 1 else "definitions"
        line = f"{name}: pinned {len(pins)} {noun} in {file.path}"
        if accepted := skill.pinning.accepted_changes(definitions):
            line += f", accepting {', '.join(accepted)}"
        lines.append(f"{line}.")
    for file, pins_by_skill in new_pins.items():
        file.save(pins_by_skill)
    for skill, pins in pinned:
        skill.pinning.pins = pins
        skill.refresh()
    return lines or ["Nothing was pinned: no source is an MCP server, an OpenAPI file or a tool list."]


def _pinned_skills(skills: Iterable[Skill]) -> Iterator[PinnedSkill]:
    """Yield the `PinnedSkill` in each skill that has one. A config's transforms may be wrapped around it."""
    for skill in skills:
        while isinstance(skill, TransformedSkill):
            if isinstance(skill, PinnedSkill):
                yield skill
            skill = skill.inner


def pins_file(origin: str) -> Path:
    """Return the path of the pins file for a source file or URL.

    A file's pins are stored beside it, so they move with it and apply in any environment that a host sets.
    """
    if "://" not in origin:
        return Path(f"{Path(origin).resolve()}.pins")
    return user_folder("data") / "pins" / f"{digest(origin.rstrip('/'))[:32]}.pins"


def _read(file: Path) -> Pins:
    if not file.exists():
        return Pins(VERSION, {})
    document = read_document(file)
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise SetupError(f"{file} is in version {version} of the format, which needs a newer Ferrule.")
    try:
        return msgspec.convert(document, Pins)
    except msgspec.ValidationError as error:
        raise SetupError(f"{file} is damaged ({error}). Restore it, or delete it and pin again.") from None


def _definitions(items: Iterable[Item]) -> dict[str, Json]:
    """Return the definitions to pin, by pin key. Plain resources are left out, as they are changing data."""
    definitions = {}
    for item in items:
        if not tool_of(item).imported:  # Ferrule defined this item itself, such as a server's login tool.
            continue
        if isinstance(item, Tool):
            definitions[item.name] = dict(tool_object(item))
            if item.route:
                definitions[item.name]["route"] = item.route
        elif isinstance(item, Prompt):
            definitions[f"prompt:{item.name}"] = prompt_object(item)
        elif item.template:
            definitions[f"template:{item.uri}"] = resource_object(item)
    return {key: to_data(definition) for key, definition in definitions.items()}


def _instructions_of(skill: Skill) -> dict[str, Json]:
    return {_INSTRUCTIONS: {"instructions": skill.instructions}} if skill.instructions else {}


def _difference(old: Pin | None, definition: Json) -> str:
    from difflib import unified_diff

    before = _json_lines(old.definition) if old else []
    after = _json_lines(mask_data(definition))
    lines = list(unified_diff(before, after, n=2, lineterm=""))[3:]  # The first three are headers.
    return "\n".join("  …" if line.startswith("@@") else f"  {line}" for line in lines)


def _json_lines(definition: Json) -> list[str]:
    # The text is escaped to ASCII, so that invisible characters show.
    return json.dumps(definition, indent=1, sort_keys=True).splitlines()
