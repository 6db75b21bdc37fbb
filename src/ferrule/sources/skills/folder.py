"""This module reads one skill folder leniently, and records violations of the specification for `check`."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ferrule.core.data import Json, as_table, digest, to_text
from ferrule.core.errors import NotFound, SetupError, ToolError
from ferrule.core.names import suggest
from ferrule.sources.documents import parse_yaml, read_text
from ferrule.workspace import provenance

MAIN = "SKILL.md"
MAX_MAIN_BYTES = 1 << 20
# MCP's skills extension sets these limits on a whole skill.
MAX_FILES, MAX_BYTES = 512, 16 << 20
MAX_NAME, MAX_DESCRIPTION, MAX_COMPATIBILITY = 64, 1024, 500
UNSERVED = ("node_modules", "__pycache__")

_FIELDS = ("name", "description", "license", "compatibility", "metadata", "allowed-tools")
# Hosts read these at the top level, so they must not be moved under metadata.
_HOST_FIELDS = (
    *("disable-model-invocation", "user-invocable", "when_to_use", "argument-hint", "arguments"),
    *("model", "effort", "context", "agent", "hooks", "paths", "shell"),
)
# Generators put a comment above the front matter.
_FRONT_MATTER = re.compile(
    r"((?:\s++|<!--(?:(?!-->).)*+-->|#[^\n]*+)*+)---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE
)
_IDENTITY = re.compile(r"""^[ \t{]*+["']?(?:name|description)["']?[ \t]*:""", re.MULTILINE)
_ENTRY_START = re.compile(r"^(?=[\w-]+[ \t]*:)", re.MULTILINE)
# Hosts refuse what YAML parsers disagree about: aliases, tags, infinity and some characters.
_ADVANCED_YAML = re.compile(r"[:,\[{-][ \t]*+(?:[&*!]|\.(?:inf|nan)\b)", re.IGNORECASE)
_UNSAFE = re.compile("[\r\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_CUT_DESCRIPTION = re.compile(r"""^description:[ \t]++[^"'|>\n].* #\S""", re.MULTILINE)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9 _.:/-]+")
_PARAGRAPH = re.compile(r"^[^\s#<`|!\[-].*(?:\n[^\s#].*)*", re.MULTILINE)


class SkillFolder:
    """A SkillFolder is one SKILL.md and its files. Raises `SetupError` if SKILL.md cannot be used at all."""

    def __init__(self, file: Path) -> None:
        self.file = file
        # A dotfile manager links each file of a folder, so SKILL.md may really lie somewhere else.
        target = file.resolve()
        self._roots = list(dict.fromkeys([file.parent.resolve(), target.parent]))
        self.file_folders = self._roots if target.name.lower() == MAIN.lower() else self._roots[:1]
        """The folders that hold the skill's other files."""
        self.folder = self.file_folders[-1]
        self.folder_name = os.path.basename(os.path.abspath(file.parent))
        self.findings: list[tuple[str, str]] = []
        """Each violation of the specification, as the problem and how to fix it."""
        # The file's text would reach a model as instructions.
        if provenance.is_untrusted(str(file.resolve())):
            raise SetupError(
                f"{file} was written after untrusted input. Read it, and then run `ferrule trust` on it."
            )
        self._text = _read_text(file)
        if not self._text.strip():
            raise SetupError(f"{file} is empty.")
        self.front_matter, self.body = self._split_front_matter(re.sub(r"\r\n?", "\n", self._text))
        if target.parent not in self.file_folders and not {"name", "description"} <= self.front_matter.keys():
            # Somebody else may have made the link in order to expose a private file.
            raise SetupError(
                f"{file} is a link to a file outside its folder that has no name and description."
            )
        self.name = _one_line(self.front_matter.get("name")) or self.folder_name
        first_paragraph = _PARAGRAPH.search(self.body)
        description = self.front_matter.get("description")
        if not description and first_paragraph:
            description = first_paragraph[0]
        self.description = _one_line(description or "")[:MAX_DESCRIPTION] or self.name
        self._check_identity()
        self._has_valid_identity = not self.findings
        self._check_other_fields()

    @cached_property
    def slug(self) -> str:
        """The skill's name, adjusted to fit the specification."""
        plain = _slug(self.name)
        if plain and _PLAIN_NAME.fullmatch(self.name):
            return plain
        # A hash keeps "C++ review" and "C# review" distinct, and likewise names in a non-Latin script.
        stem = plain or _slug(self.folder_name) or "skill"
        return _slug(f"{stem[: MAX_NAME - 9]}-{digest(self.name)[:8]}")

    @cached_property
    def served_front_matter(self) -> Json:
        corrections = {} if self._has_valid_identity else {"name": self.slug, "description": self.description}
        # The trip through JSON text replaces infinity, which JSON does not have.
        return as_table(msgspec.json.decode(to_text(self.front_matter | corrections)))

    @cached_property
    def served_text(self) -> str:
        """The SKILL.md text served to hosts. Front matter that a strict host would reject is rewritten."""
        block = _FRONT_MATTER.match(self._text.replace("\r\n", "\n"))
        if (
            self._has_valid_identity
            and block
            and not (_ADVANCED_YAML.search(block[2]) or _UNSAFE.search(block[2]))
        ):
            return self._text
        front = json.dumps(self.served_front_matter, indent=2, ensure_ascii=False)
        front = _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], front)
        return f"---\n{front}\n---\n\n{self.body}\n"

    def metadata(self, key: str) -> Json:
        return as_table(as_table(self.front_matter.get("metadata")).get(key))

    def files(self) -> list[str]:
        """Return the relative paths of the other files. A list longer than `MAX_FILES` was cut short."""
        paths: set[str] = set()
        for folder in self.file_folders:
            paths.update(islice(self._walk(folder), MAX_FILES + 1))
        return sorted(paths)

    def read(self, path: str) -> bytes:
        """Return the contents of one of the skill's other files. Raises `ToolError`."""
        real = self.locate(path)
        if real is None:
            raise NotFound(f"{path[:200]!r} is outside the skill {self.name}, or hidden.")
        if not os.path.isfile(real):
            files = self.files()
            hint = suggest(path, files) or f" Its files: {', '.join(files[:50]) or 'none'}."
            raise NotFound(f"The skill {self.name} has no file {path[:200]!r}.{hint}")
        if real.samefile(self.file):
            raise NotFound(f"That is the skill's {MAIN}. Read it with load_skill.")
        if real.stat().st_size > MAX_BYTES:
            raise ToolError(f"{path} is larger than {MAX_BYTES >> 20} MB.")
        return real.read_bytes()

    def locate(self, path: str) -> Path | None:
        """Resolve a path in the skill. Return None if it leads outside or to a hidden file, such as .env."""
        if "\0" in path:
            return None
        found = []
        for folder in self.file_folders:
            real = Path(os.path.realpath(folder / path))
            is_named_inside = Path(os.path.normpath(folder / path)).is_relative_to(folder)
            # A link inside the skill may lead to the folder that holds the real SKILL.md.
            roots = self._roots if is_named_inside else self.file_folders
            if any(_is_served_in(root, real) for root in roots):
                found.append(real)
        existing = [real for real in found if os.path.exists(real)]
        return next(iter(existing or found), None)

    def bundled(self, word: str) -> str:
        """Return a word of a command as a full path if it names one of the skill's files.

        A skill names its scripts relative to its own folder, but they run in another.
        """
        real = self.locate(word)
        return str(real) if real and os.path.isfile(real) else word

    def _walk(self, folder: Path) -> Iterator[str]:
        main = self.file.resolve()
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(filter(is_served, folders))
            for name in filter(is_served, sorted(names)):
                path = Path(parent, name).relative_to(folder).as_posix()
                real = self.locate(path)
                if path.isprintable() and real and real != main and real.is_file():
                    yield path

    def _split_front_matter(self, text: str) -> tuple[Json, str]:
        block = _FRONT_MATTER.match(text)
        if not block or (block[1].strip() and not _IDENTITY.search(block[2])):
            self._add_finding(
                "it has no front matter", "Start it with name and description, between two --- lines."
            )
            return {}, text.strip()
        if block[1]:
            above = "a comment" if block[1].strip() else "space"
            self._add_finding(f"there is {above} before the front matter", "Make --- the first line.")
        keys = Counter(entry.partition(":")[0] for entry in _ENTRY_START.split(block[2])[1:])
        for key, count in keys.items():
            if count > 1:
                self._add_finding(f"{key} is given twice, and the last one counts", "Keep one.")
        return self._parse_front_matter(block[2]), text[block.end() :].strip()

    def _parse_front_matter(self, text: str) -> Json:
        try:
            return as_table(parse_yaml(text))
        except ValueError:
            pass
        # Each entry is parsed alone, so that a bad one (`description: Use when: testing`) loses no other.
        front: Json = {}
        unread = []
        for entry in _ENTRY_START.split(text)[1:]:
            key, _, value = map(str.strip, entry.partition(":"))
            try:
                front |= as_table(parse_yaml(entry)) or {key: _one_line(value)}
            except ValueError:
                front[key] = _one_line(value)
                unread.append(key)
        keys = " and ".join(unread)
        fix = f"Put the value of {keys} in quotes." if keys else "Write `key: value` lines."
        self._add_finding("the front matter is not valid YAML", fix)
        return front

    def _check_identity(self) -> None:
        name, description = self.front_matter.get("name"), self.front_matter.get("description")
        if not self.front_matter and self.findings:
            return
        if name is None:
            self._add_finding("it has no name", f"Add `name: {self.slug}`.")
        elif name != self.slug:
            rule = f"1 to {MAX_NAME} lower-case letters, digits and single hyphens"
            self._add_finding(f"the name {name!r} is not text of {rule}", f'Write `name: "{self.slug}"`.')
        if not isinstance(description, str) or not description.strip():
            self._add_finding("it has no description, as text", "Say what the skill does and when to use it.")
        elif len(description) > MAX_DESCRIPTION:
            self._add_finding(
                f"the description has {len(description):,} characters", f"Cut it to {MAX_DESCRIPTION:,}."
            )

    def _check_other_fields(self) -> None:
        if self.file.name != MAIN:
            self._add_finding(f"the file is named {self.file.name}", f"Rename it {MAIN}.")
        if self.name != self.folder_name:
            self._add_finding(f"the name {self.name!r} is not its folder's", "Rename one of the two.")
        if unknown := [key for key in self.front_matter if key not in (*_FIELDS, *_HOST_FIELDS)]:
            hints = "".join(suggest(key, (*_FIELDS, *_HOST_FIELDS)) for key in unknown[:20])
            self._add_finding(
                f"the specification has no field {', '.join(unknown)}", f"Put extras under metadata.{hints}"
            )
        if len(to_text(self.front_matter.get("compatibility"))) > MAX_COMPATIBILITY:
            self._add_finding("compatibility is too long", f"Cut it to {MAX_COMPATIBILITY} characters.")
        if not isinstance(self.front_matter.get("metadata", {}), dict):
            self._add_finding("metadata is not a mapping, and is ignored", "Write it as keys and values.")
        above_body = self._text.partition(self.body)[0] if self.body else self._text
        if _CUT_DESCRIPTION.search(above_body):
            self._add_finding("YAML ends the description at its #", "Put the description in quotes.")
        if not self.body:
            self._add_finding("it has no instructions", "Write them below the front matter.")

    def _add_finding(self, problem: str, fix: str) -> None:
        self.findings.append((problem, fix))


def is_served(name: str) -> bool:
    return not name.startswith(".") and name not in UNSERVED


def _is_served_in(folder: Path, path: Path) -> bool:
    return path.is_relative_to(folder) and all(map(is_served, path.relative_to(folder).parts))


def _read_text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_MAIN_BYTES:
            raise SetupError(f"{file} is larger than {MAX_MAIN_BYTES >> 20} MB. Move details to other files.")
    except OSError as error:
        raise SetupError(f"{file} cannot be read: {error.strerror}.") from None
    return read_text(file)


def _one_line(value: Any) -> str:
    return "" if value is None else " ".join(to_text(value).split())


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:MAX_NAME].strip("-")
