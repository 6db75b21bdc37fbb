"""Pins: a record of imported definitions, so that a server cannot change one after it was reviewed."""

import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ferrule.core.data import Json, digest, to_data
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask_data
from ferrule.core.resource import Prompt
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.mcp.protocol.objects import prompt_object, resource_object, tool_object
from ferrule.sources.config.view import View, changed
from ferrule.sources.documents import read_document, write_document
from ferrule.system.disk import user_folder

VERSION = 1
_REMEDY = "The user can review it with `ferrule check`, and accept it with `ferrule check --pin`."


class Pin(msgspec.Struct):
    sha256: str
    definition: Json
    """With secrets masked. It is kept only to show a difference."""


class Pins(msgspec.Struct):
    version: int
    skills: dict[str, dict[str, Pin]]


class Pinned(View):
    """An imported skill. Once it has pins, a tool, prompt or template that is new or changed is disabled."""

    def __init__(self, inner: Skill, origin: str) -> None:
        self.file = _file_for(origin)
        stored = _read(self.file).skills
        self.pins = stored.get(inner.name)
        self._has_pinned_neighbours = bool(stored)
        super().__init__(inner, inner.name)

    def adapt(self, item: Item) -> Item:
        for key, definition in _definitions([item] if self.pins is not None else []).items():
            if change := self._change_in(key, definition):
                return changed(item, enabled=False, why_disabled=f"It is {change} since pinning. {_REMEDY}")
        return item

    @property
    def problems(self) -> list[str]:  # type: ignore[override]
        if self.pins is None:
            is_forgotten = self._has_pinned_neighbours and self.inner.tools
            return self.inner.problems + [f"it has no pins in {self.file}. {_REMEDY}"] * bool(is_forgotten)
        return self.inner.problems + [
            f"{key} is held back: it is {change} since pinning. `ferrule check --pin` accepts this:\n"
            + _difference(self.pins.get(key), definition)
            for key, definition in _definitions(self.inner.items).items()
            if (change := self._change_in(key, definition))
        ]

    def pin(self) -> str:
        definitions = _definitions(self.inner.items)
        if self.failure or not definitions:
            return f"{self.name}: it has listed nothing, so its pins stay as they were."
        changes = {key: self._change_in(key, each) for key, each in definitions.items()}
        stored = _read(self.file)
        stored.skills[self.name] = {
            key: Pin(digest(each), mask_data(each)) for key, each in definitions.items()
        }
        write_document(self.file, msgspec.json.format(msgspec.json.encode(stored, order="sorted")) + b"\n")
        self.pins = stored.skills[self.name]
        self.refresh()
        line = f"{self.name}: pinned {len(changes)} definition{'s' * (len(changes) != 1)} in {self.file}"
        accepted = ", ".join(f"{key} ({change})" for key, change in changes.items() if change)
        return f"{line}, accepting {accepted}." if accepted else f"{line}."

    def _change_in(self, key: str, definition: Json) -> str:
        if self.pins is None:
            return ""
        if key not in self.pins:
            return "new"
        return "" if self.pins[key].sha256 == digest(definition) else "changed"


def pin(skills: Iterable[Skill]) -> list[str]:
    """Record the present definitions of open skills. Returns lines to print."""
    lines = []
    for skill in skills:
        while isinstance(skill, View) and not isinstance(skill, Pinned):
            skill = skill.inner
        if isinstance(skill, Pinned):
            lines.append(skill.pin())
    return lines or ["Nothing was pinned: no source is an MCP server, an OpenAPI file or a tool list."]


def _file_for(origin: str) -> Path:
    """Pins lie beside their file, so they move with it, and hold in whatever environment a host gives."""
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
    """By the key of each one's pin. Plain resources have none: they are data, which comes and goes."""
    definitions = {}
    for item in items:
        if isinstance(item, Tool):
            definitions[item.name] = tool_object(item) | ({"route": item.route} if item.route else {})
        elif isinstance(item, Prompt):
            definitions[f"prompt:{item.name}"] = prompt_object(item)
        elif item.template:
            definitions[f"template:{item.uri}"] = resource_object(item)
    return {key: to_data(each) for key, each in definitions.items()}


def _difference(old: Pin | None, definition: Json) -> str:
    from difflib import unified_diff

    # Escaped to ASCII, so that invisible characters show.
    before, after = (
        json.dumps(each, indent=1, sort_keys=True).splitlines() if each else []
        for each in (old and old.definition, mask_data(definition))
    )
    lines = [*unified_diff(before, after, n=2, lineterm="")][3:]
    return "\n".join(f"  {'…' if line.startswith('@@') else line}" for line in lines)
