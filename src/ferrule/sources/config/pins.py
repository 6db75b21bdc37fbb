"""Pins: a record of imported definitions, so that a server cannot change a tool after it was reviewed."""

import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ferrule.core.data import Json, digest, to_data
from ferrule.core.errors import SetupError
from ferrule.core.objects import tool_object
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.runtime.masking import mask_data
from ferrule.sources.config.view import View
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
    """An imported skill. Once it has pins, a tool that is new or has changed is disabled."""

    def __init__(self, inner: Skill, origin: str) -> None:
        self.file = _file_for(origin)
        stored = _read(self.file).skills
        self.pins = stored.get(inner.name)
        self._has_pinned_neighbours = bool(stored)
        super().__init__(inner, inner.name)

    def adapt(self, item: Item) -> Item:
        if isinstance(item, Tool) and (change := self.change(item)):
            return item.replace(enabled=False, why_disabled=f"It is {change} since pinning. {_REMEDY}")
        return item

    def change(self, tool: Tool) -> str:
        if self.pins is None:
            return ""
        if tool.name not in self.pins:
            return "new"
        return "" if self.pins[tool.name].sha256 == digest(_definition(tool)) else "changed"

    @property
    def problems(self) -> list[str]:  # type: ignore[override]
        if self.pins is None:
            unpinned = self._has_pinned_neighbours and self.inner.tools
            return [
                *self.inner.problems,
                *([f"it has no pins in {self.file}. {_REMEDY}"] if unpinned else []),
            ]
        return self.inner.problems + [
            f"{tool.name} is held back: it is {change} since pinning. `ferrule check --pin` accepts this:\n"
            + _difference(self.pins.get(tool.name), tool)
            for tool in self.inner.tools.values()
            if (change := self.change(tool))
        ]

    def pin(self) -> str:
        tools = self.inner.tools.values()
        if self.failure or not tools:
            return f"{self.name}: it has listed no tools, so its pins stay as they were."
        accepted = [f"{tool.name} ({change})" for tool in tools if (change := self.change(tool))]
        stored = _read(self.file)
        stored.skills[self.name] = pins = {
            tool.name: Pin(digest(_definition(tool)), mask_data(_definition(tool))) for tool in tools
        }
        write_document(self.file, msgspec.json.format(msgspec.json.encode(stored, order="sorted")) + b"\n")
        self.pins = pins
        self.refresh()
        line = f"{self.name}: pinned {len(pins)} tool{'s' * (len(pins) != 1)} in {self.file}"
        return f"{line}, accepting {', '.join(accepted)}." if accepted else f"{line}."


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


def _definition(tool: Tool) -> Json:
    definition: Json = to_data(tool_object(tool))
    return definition


def _difference(old: Pin | None, tool: Tool) -> str:
    from difflib import unified_diff

    # Escaped to ASCII, so that invisible characters show.
    before, after = (
        json.dumps(each, indent=1, sort_keys=True).splitlines() if each else []
        for each in (old and old.definition, mask_data(_definition(tool)))
    )
    lines = [*unified_diff(before, after, n=2, lineterm="")][3:]
    return "\n".join(f"  {'…' if line.startswith('@@') else line}" for line in lines)
