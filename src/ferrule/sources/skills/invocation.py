"""This module implements hosts' additions to Agent Skills: who may start a skill, and body variables."""

import re
from pathlib import Path

from ferrule.core.data import as_sequence, as_table, to_text
from ferrule.core.errors import SetupError
from ferrule.sources.documents import read_document
from ferrule.sources.skills.folder import MAX_DESCRIPTION, SkillFolder
from ferrule.sources.source import split_command

_PLACEHOLDER = re.compile(r"\$\{CLAUDE_\w+\}|\{baseDir\}|(?<!\\)\$(?:ARGUMENTS\[\d+\]|\w+)")


def is_for_people_only(skill: SkillFolder) -> bool:
    """Return whether a model must not start the skill. Codex sets this in a separate file."""
    if to_text(skill.front_matter.get("disable-model-invocation")).lower() in ("true", "yes", "on", "1"):
        return True
    codex_file = skill.locate("agents/openai.yaml")
    if codex_file is None or not codex_file.is_file():
        return False
    try:
        policy = as_table(as_table(read_document(codex_file)).get("policy"))
    except SetupError:
        return False  # Codex also ignores a file that it cannot read.
    return policy.get("allow_implicit_invocation") is False


def summary(skill: SkillFolder) -> str:
    """Return the description that a model reads to choose the skill."""
    when = " ".join(to_text(skill.front_matter.get("when_to_use") or "").split())
    return f"{skill.description} {when[:MAX_DESCRIPTION]}".strip()


def takes_arguments(skill: SkillFolder) -> bool:
    return "$ARGUMENTS" in skill.body or bool(skill.front_matter.keys() & {"arguments", "argument-hint"})


def instructions(skill: SkillFolder, arguments: str, workspace: Path) -> str:
    """Return the body with its variables filled in, in one pass. Any other `$` stays as it is."""
    plugin = next((folder for folder in skill.folder.parents if (folder / ".claude-plugin").is_dir()), None)
    folders = {
        "${CLAUDE_SKILL_DIR}": skill.folder,
        "{baseDir}": skill.folder,
        "${CLAUDE_PLUGIN_ROOT}": plugin or skill.folder,
        "${CLAUDE_PROJECT_DIR}": workspace,
    }
    argument_values = _argument_values(skill, arguments)
    values = argument_values | {name: str(folder) for name, folder in folders.items()}
    body = _PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), skill.body)
    if arguments and argument_values.keys().isdisjoint(_PLACEHOLDER.findall(skill.body)):
        return f"{body}\n\nARGUMENTS: {arguments}"
    return body


def _argument_values(skill: SkillFolder, arguments: str) -> dict[str, str]:
    try:
        words = split_command(arguments)
    except ValueError:  # An apostrophe opens a quotation that never ends.
        words = arguments.split()
    values = {"$ARGUMENTS": arguments}
    for index, word in enumerate(words):
        values[f"${index}"] = values[f"$ARGUMENTS[{index}]"] = word
    names = " ".join(map(to_text, as_sequence(skill.front_matter.get("arguments") or ()))).split()
    for index, name in enumerate(names):
        values[f"${name}"] = words[index] if index < len(words) else ""
    return values
