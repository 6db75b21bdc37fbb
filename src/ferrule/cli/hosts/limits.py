"""This module extends the limits on a table to a new one that may be the same server under another name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise

from ferrule.core.data import Json, as_sequence, to_text
from ferrule.core.names import legal_name
from ferrule.sources.config.variables import REFERENCE

LIMITING_RULES = ("deny", "ask", "require")
CARRIED_FLAGS = tuple(f"--{kind}=" for kind in LIMITING_RULES)
"""An import writes each rule as one word that starts with one of these. `install` writes two words."""
Relatives = Mapping[str, Sequence[str]]
"""Relatives maps each new table to the earlier tables that have its server's name or settings."""

_RULE_ON_A_SERVER = re.compile(r"\s*([^\s(]+?__)(.*)", re.DOTALL)


def extended_rules(rules: Iterable[str], relatives: Relatives) -> list[str]:
    """Return the rules to add, so that those on a table's tools also hold for its new relatives."""
    rules = list(rules)
    added = []
    for rule in rules:
        for name, earlier_names in relatives.items():
            prefix = legal_name(f"{name}__")
            for earlier_name in earlier_names:
                rest = _after_prefix(rule, legal_name(f"{earlier_name}__"))
                if rest is not None and _after_prefix(rule, prefix) is None:
                    added.append(prefix + rest)
    return [rule for rule in dict.fromkeys(added) if rule not in rules]


def _after_prefix(rule: str, prefix: str) -> str | None:
    """Return the rest of a rule that starts with a server's prefix, or with a glob for it."""
    if rule.startswith(prefix):
        return rule.removeprefix(prefix)
    match = _RULE_ON_A_SERVER.fullmatch(rule)
    return match[2] if match and fnmatchcase(prefix, match[1]) else None


def extended_flags(words: Sequence[str], relatives: Relatives) -> list[str]:
    """Return the flags to add to the arguments of `ferrule serve`, as `extended_rules` does for rules."""
    flags = []
    for kind in LIMITING_RULES:
        flag = f"--{kind}"
        rules = [word.removeprefix(f"{flag}=") for word in words if word.startswith(f"{flag}=")]
        rules += [word for previous, word in pairwise(words) if previous == flag]
        flags += [f"{flag}={rule}" for rule in extended_rules(rules, relatives)]
    return flags


def inherited_settings(table: Json, earlier: Json) -> Json:
    """Return the limits of an earlier table that its new relative lacks."""
    settings: Json = {}
    own_excluded = table.get("exclude", [])
    if excluded := [tool for tool in as_sequence(earlier.get("exclude", [])) if tool not in own_excluded]:
        settings["exclude"] = [*own_excluded, *excluded]
    # These would break a different program.
    if _program_of(table) == _program_of(earlier):
        settings |= {
            key: earlier[key] for key in ("include", "sandbox") if key in earlier and key not in table
        }
    return settings


def _program_of(table: Json) -> str:
    """Return a table's command or URL without its variables, which may hold a token."""
    return REFERENCE.sub("", to_text(table.get("command") or table.get("url")))
