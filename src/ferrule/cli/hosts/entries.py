"""This module builds the config entry that connects a host to Ferrule."""

import os
import shlex
import sys
from collections.abc import Sequence

from ferrule.cli.hosts.edits import HostEdits
from ferrule.cli.hosts.known import Host
from ferrule.cli.options import stdout_reserved
from ferrule.core.data import Json, as_sequence, as_table
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask
from ferrule.core.names import is_well_formed
from ferrule.sources.config.launch import runs_ferrule
from ferrule.sources.config.loader import Entry
from ferrule.sources.load import Loader
from ferrule.sources.source import Source

_URL_KEYS = ("url", "uri", "httpUrl")
_CONNECTION_KEYS = (
    *_URL_KEYS,
    *("type", "command", "cmd", "args", "env", "envs", "env_vars", "env_keys", "cwd", "oauth", "auth"),
    *("headers", "http_headers", "env_http_headers", "bearer_token_env_var"),
)


def local_entry(host: Host, serve_words: list[str], variables: list[str]) -> Json:
    """Return the fields that run `ferrule serve` with these arguments from any folder."""
    # Without -P, a module in the host's open project could shadow one of Ferrule's.
    words = ["-P", "-m", "ferrule", "serve", *serve_words]
    entry = host.stdio_fields | {host.program_key: sys.executable, "args": words}
    if variables:
        entry |= host.forward(variables)
    return entry


def variables_of(sources: list[Source], flags: Sequence[str | None] = ()) -> list[str]:
    """Return the environment variables that the configs, the flags and OpenAPI credentials come from."""
    loader = Loader()
    loader.variables.note(flags)
    for source in sources:
        if source.kind == "document":
            with stdout_reserved():
                loader.build(source, Entry())
    return sorted(loader.variables.used | {name for name in os.environ if name.startswith("FERRULE_AUTH_")})


def advice_on_variables(host: Host, variables: list[str]) -> list[str]:
    """Return a note on the variables that the user must set, unless the entry passes them on itself."""
    if not variables or host.forward(variables):
        return []
    place = f"{host.name}'s environment, or under {host.env_key!r} in the entry"
    return [f"Your sources read {', '.join(variables)}. Set each in {place}."]


def add_entry(edits: HostEdits, section: Sequence[str], name: str, entry: Json) -> None:
    """Add an entry, or update one of Ferrule's. The fields that the user added to it are kept."""
    path = edits.file.path
    if not isinstance(edits.file.get(section) or {}, dict):
        raise SetupError(f"{path} is not a config with a mapping of servers under {section[-1]!r}.")
    old = edits.file.get([*section, name]) or {}
    if not (old or is_well_formed(name)):
        raise SetupError("A --name is letters, digits, _ and -, and starts with a letter or _.")
    was_remote = bool(_url_of(old)) and (name in edits.entry_names or _url_of(old) == _url_of(entry))
    if old and not (was_remote or starts_ferrule(old)):
        raise SetupError(f"{path} has another server called {name!r}. Choose a different --name.")
    if old and (_url_of(old) != _url_of(entry) or not set(arguments_of(old)) <= set(arguments_of(entry))):
        replaced = mask(_target_of(old))
        edits.notes.append(f"That replaces `{replaced}`. To have both, install each with its own --name.")
    if _url_of(old) != _url_of(entry):  # One server's credentials must not go to another.
        old = {key: value for key, value in old.items() if key not in _CONNECTION_KEYS}
    edits.put_entry([*section, name], edits.host.defaults(name) | _merged(old, entry))


def starts_ferrule(entry: object) -> bool:
    return runs_ferrule([as_table(entry).get(key) for key in ("command", "cmd", "args")])


def entries_serving(section: object, source: str) -> Json:
    """Return the entries in a host's section that run `ferrule serve` on a source, by name."""
    return {
        name: entry
        for name, entry in as_table(section).items()
        if source in arguments_of(entry) and starts_ferrule(entry)
    }


def arguments_of(entry: object) -> list[str]:
    return list(map(str, as_sequence(as_table(entry).get("args") or [])))


def _url_of(entry: object) -> str:
    fields = as_table(entry)
    for key in _URL_KEYS:
        if key in fields:
            return str(fields[key])
    return ""


def _target_of(entry: Json) -> str:
    """Return the URL or the command that an entry serves, to show to the user."""
    line = shlex.join(arguments_of(entry))
    return _url_of(entry) or line.removeprefix("-P ").removeprefix("-m ferrule ")


def _merged(old: Json, entry: Json) -> Json:
    """Return the new entry with what the user added to the old one. Only `args` is replaced whole."""
    new = old | entry
    for key in (old.keys() & entry.keys()) - {"args"}:
        if key in ("env", "envs") and isinstance(old[key], dict):
            new[key] = _merged_environment(old[key], entry[key])
        elif isinstance(old[key], dict):
            new[key] = old[key] | entry[key]
        elif isinstance(old[key], list):
            new[key] = old[key] + [item for item in entry[key] if item not in old[key]]
    return new


def _merged_environment(old: Json, ours: Json) -> Json:
    """Merge environments. The user's values win, but Ferrule's folder goes first in PYTHONPATH."""
    new = ours | old
    if "PYTHONPATH" in ours:
        folders = [ours["PYTHONPATH"], *str(new["PYTHONPATH"]).split(os.pathsep)]
        new["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return new
