"""This module translates each host's syntax for variables and OAuth clients into that of ferrule.toml."""

import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ferrule.core.data import Json, as_table, to_text
from ferrule.core.errors import SetupError
from ferrule.sources.config.variables import as_literal, environment_name

Dialect = Literal["codex", "gemini", "goose", "common"]
Field = Literal["command", "env", "url", "headers", "oauth"]

_BARE_REFERENCE = re.compile(r"\$\{[^{}]*\}|\$([A-Za-z_]\w*)")
_BARE_WORD = re.compile(r"(?<!\S)\$([A-Za-z_]\w*)(?!\S)")
_WINDOWS_REFERENCE = re.compile(r"%([A-Za-z_]\w*)%")
_EDITOR_REFERENCE = re.compile(r"(?<!\$)\$\{(workspaceFolder|config|command):(?!-)([^{}]+)\}")
_WORKSPACE_ALIAS = re.compile(r"(?<!\$)\$\{(?:workspaceRoot|workspacePath|CLAUDE_PROJECT_DIR)(?::-[^{}]*)?\}")
_OAUTH_KEYS = {
    "clientid": "client_id",
    "clientsecret": "client_secret",
    "issuer": "issuer",
    "scopes": "scopes",
    "redirecturi": "redirect_uri",
    "callbackurl": "redirect_uri",
}


def dialect_of(document: Json, path: Path) -> Dialect:
    if "mcp_servers" in document:
        return "codex"
    if not document.keys() & {"mcpServers", "servers", "mcp", "projects"}:
        return "goose"
    if ".gemini" in path.parts or path.name == "gemini-extension.json":
        return "gemini"
    return "common"


def host_variables(document: Json, path: Path) -> dict[str, str]:
    """Return the variables that hosts define, apart from those for the workspace."""
    variables = {
        "userHome": str(Path.home()),
        "pathSeparator": os.sep,
        "/": os.sep,
        "CLAUDE_PLUGIN_ROOT": str(path.parent),
        "extensionPath": str(path.parent),
    }
    inputs = document.get("inputs")
    if isinstance(inputs, list):
        for prompt in map(as_table, inputs):
            name = f"input:{prompt.get('id')}"
            if "default" in prompt and environment_name(name) not in os.environ:
                variables[name] = to_text(prompt["default"])
    return variables


def with_standard_variables(
    text: str, field: Field, dialect: Dialect, known: Collection[str], workspace: Path
) -> str:
    """Return a string of a host's entry with its variables written as `${NAME}`."""
    if dialect == "codex":
        return as_literal(text)  # Codex has no variables, so a `${NAME}` is meant for the program.
    text = _EDITOR_REFERENCE.sub(lambda match: _editor_variable(match, workspace), text)
    text = _WORKSPACE_ALIAS.sub("${workspaceFolder}", text)

    def reference_if_known(match: re.Match[str]) -> str:
        return f"${{{match[1]}}}" if match[1] in known else match[0]

    if dialect == "gemini":
        if field == "env" and sys.platform == "win32":
            text = _WINDOWS_REFERENCE.sub(r"$\1", text)
        return _BARE_REFERENCE.sub(lambda match: _gemini_variable(match, field), text)
    if dialect == "goose" and field in ("url", "headers"):
        return _BARE_REFERENCE.sub(reference_if_known, text)
    if field in ("env", "headers"):
        return _BARE_WORD.sub(reference_if_known, text)
    return text


def _gemini_variable(match: re.Match[str], field: Field) -> str:
    """Translate a Gemini CLI `$NAME`. If it is unset, it becomes empty in `env` and stays as is elsewhere."""
    if match[1] is None:
        return match[0]
    default = "" if field == "env" else match[0]
    return f"${{{match[1]}:-{default}}}"


def _editor_variable(match: re.Match[str], workspace: Path) -> str:
    if match.groups() == ("workspaceFolder", workspace.name):
        return "${workspaceFolder}"
    raise SetupError(f"Only VS Code knows the value of {match[0]}. Write the value in its place.")


def oauth_settings(entry: Json, dialect: Dialect) -> Json:
    """Return the `oauth` table for an entry. Cursor calls it `auth`, and Codex has `scopes` beside it."""
    written = as_table(entry.get("auth")) | as_table(entry.get("oauth"))
    written = {key.replace("_", "").lower(): value for key, value in written.items()}
    if written.get("enabled") is False:
        return {}
    settings = {_OAUTH_KEYS[key]: value for key, value in written.items() if key in _OAUTH_KEYS}
    if "scopes" in entry:
        settings.setdefault("scopes", entry["scopes"])
    if "oauth_resource" in entry:
        settings["resource"] = entry["oauth_resource"]
    if "callbackport" in written:
        # A client is registered with its exact redirect URI, so this is the one that its host uses.
        host = "127.0.0.1" if dialect == "codex" else "localhost"
        settings.setdefault("redirect_uri", f"http://{host}:{written['callbackport']}/callback")
    return settings
