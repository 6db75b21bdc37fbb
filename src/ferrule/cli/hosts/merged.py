"""This module writes the ferrule.toml for `ferrule import`. It only ever adds tables and rules."""

import json
import os
import re
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit

from ferrule.cli.hosts.limits import LIMITING_RULES, extended_rules, inherited_settings
from ferrule.cli.hosts.secrets import Secrets
from ferrule.core.data import Json, as_sequence, as_table, digest
from ferrule.core.errors import SetupError
from ferrule.core.masking import may_hold_credential
from ferrule.core.names import legal_name
from ferrule.sources.config.settings import server_identity
from ferrule.sources.config.variables import REFERENCE, substitute
from ferrule.sources.documents import parse_document, read_text, write_document
from ferrule.sources.source import path_from
from ferrule.system.disk import user_folder

_CONNECTION_KEYS = ("command", "cwd", "env", "url", "headers", "oauth")
_URL_HOST = re.compile(r"://(?:\S*@)?+([\w.-]+(?::\d+)?)(?=[/?\s]|$)")


class MergedConfig:
    """A MergedConfig is the ferrule.toml that an import adds servers to. Nothing is written before `save`."""

    def __init__(self, path: Path, new_tables: list[Json]) -> None:
        if path.suffix.lower() != ".toml":
            raise SetupError("--output must name a .toml file.")
        self.path = path
        self._text = read_text(path) if path.exists() else ""
        document = parse_document(self._text.encode(), str(path))
        if document.keys() - {"skills", "policy", "auth", "env_file"}:
            raise SetupError(f"{path} is not a ferrule.toml. Choose another --output.")
        self.tables = dict(as_table(document.get("skills")))
        self._earlier_names = list(self.tables)
        self._policy = as_table(document.get("policy"))
        self.relatives: dict[str, list[str]] = {}
        """Each new table, with the earlier ones that have its server's name or settings."""
        self._inherited: list[str] = []
        self._names_by_prefix = {legal_name(name): name for name in self.tables}
        """Two tables cannot give their tools the same prefix, even if their names differ."""
        self._new_texts: list[str] = []
        self._has_env_file = "env_file" in document
        # Secrets are not stored beside the config, where they could be committed or read by a tool.
        default = user_folder("state") / "secrets" / f"{path.stem}-{digest(str(path))[:8]}.env"
        env_file = Path(path_from(path.parent, str(document.get("env_file", default))))
        new_variables = _variables_in(json.dumps(new_tables))
        self.secrets = Secrets(env_file, new_variables | _variables_in(self._text))
        if hidden := sorted(new_variables & self.secrets.values.keys()):
            raise SetupError(
                f"A server reads {hidden[0]} from the environment, and would get another server's secret. "
                f"Rename that variable in {path} and {env_file}."
            )

    def add(self, name: str, table: Json, host_name: str) -> str:
        """Add a server unless it is there already, and return the name of its table."""
        public = self.secrets.take_from(name, table)
        chosen = name
        numbers = count(2)
        namesakes = []
        while (taken := self._names_by_prefix.get(legal_name(chosen))) is not None:
            if self._is_same(taken, public):
                return taken
            namesakes.append(taken)
            chosen = f"{name}_{host_name}" if chosen == name else f"{name}_{next(numbers)}"
        self.relatives[chosen] = [
            earlier
            for earlier in self._earlier_names
            if earlier in namesakes or self._connection(self.tables[earlier]) == self._connection(public)
        ]
        for earlier in self.relatives[chosen]:
            if settings := inherited_settings(public, as_table(self.tables[earlier])):
                public |= settings
                self._inherited.append(f"{chosen} takes its {' and '.join(settings)} from {earlier}.")
        self.tables[chosen] = public
        self._names_by_prefix[legal_name(chosen)] = chosen
        lines = [f"[skills.{tomlkit.key(chosen).as_string()}]", *_assignments(public)]
        if "command" in table and "sandbox" not in public:
            lines.append(f"# sandbox = {_inline(_proposed_sandbox(table, public))}")
        self._new_texts.append("\n".join(lines))
        return chosen

    def is_enabled(self, name: str) -> bool:
        return as_table(self.tables[name]).get("enabled") is not False

    def notes(self) -> list[str]:
        """Return a line for each limit that a new table has been given."""
        notes = list(self._inherited)
        for kind, rules in self._new_rules().items():
            notes += [f"The [policy] now has the {kind} rule {rule} too." for rule in rules]
        return notes

    def text(self) -> str:
        text = self._text
        if new_rules := self._new_rules():
            document: Any = tomlkit.parse(text)
            for kind, rules in new_rules.items():
                if isinstance(self._policy[kind], list):
                    document["policy"][kind].extend(rules)
                else:
                    document["policy"][kind] = [self._policy[kind], *rules]
            text = document.as_string()
        if self._new_texts:
            text = "\n\n".join(filter(None, [text.rstrip(), *self._new_texts])) + "\n"
        if self._has_env_file or not self.secrets.values:
            return text
        file = self.secrets.file
        if file.is_relative_to(Path.home()):
            file = "~" / file.relative_to(Path.home())
        return f"env_file = {_inline(file.as_posix())}\n\n{text}"

    def save(self) -> None:
        data = self.text().encode()
        # This fails if tables were appended to a file with an inline `skills = {...}`.
        parse_document(data, str(self.path))
        self.secrets.save()
        write_document(self.path, data)

    def _new_rules(self) -> dict[str, list[str]]:
        new_rules = {}
        for kind in LIMITING_RULES:
            if rules := extended_rules(map(str, as_sequence(self._policy.get(kind, []))), self.relatives):
                new_rules[kind] = rules
        return new_rules

    def _connection(self, table: Any) -> Any:
        """Return the settings that say which server a table reaches, with its secrets in place."""
        settings = [as_table(table).get(key) for key in ("command", "env", "url", "headers")]
        return substitute(settings, self.secrets.values)

    def _is_same(self, name: str, table: Json) -> bool:
        known = as_table(self.tables[name])
        if name in self._earlier_names:  # The user may have given it a sandbox or filters since.
            return all(known.get(key) == table.get(key) for key in _CONNECTION_KEYS)
        return server_identity(known) == server_identity(table)


def _variables_in(text: str) -> set[str]:
    return {reference[2] for reference in REFERENCE.finditer(text)}


def _assignments(table: Json) -> list[str]:
    lines = []
    for key, value in table.items():
        if isinstance(value, dict):
            lines += [
                f"{key}.{tomlkit.key(name).as_string()} = {_inline(item)}" for name, item in value.items()
            ]
        else:
            lines.append(f"{key} = {_inline(value)}")
    return lines


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + " }"
    return str(tomlkit.item(value).as_string())


def _proposed_sandbox(table: Json, public: Json) -> Json:
    """Return a draft sandbox for the user to edit, with the paths and hosts in the server's settings."""
    paths = []
    for word in [*public["command"][1:], *public.get("env", {}).values()]:
        path = word.partition("=")[2] if word.startswith("-") else word
        is_anchored = os.path.isabs(path) or path.startswith("~")
        if path and os.path.exists(path_from(Path(public["cwd"]), path)):
            paths.append(path if is_anchored else f"{public['cwd']}/{path}")
    settings = " ".join([*table["command"], *table.get("env", {}).values()])
    hosts = [host for host in _URL_HOST.findall(settings) if not may_hold_credential(host)]
    return {"read": list(dict.fromkeys(paths)), "write": [], "hosts": list(dict.fromkeys(hosts))}
