"""Parse and match the list of callers that follows `by` in a rule."""

import re
from fnmatch import fnmatchcase

from ferrule.core.names import suggest
from ferrule.core.verdict import Caller

PREFIXES = ("scope", "role", "group", "email")
_PREFIXED = re.compile(r"([\w.-]+):(.*)")
_MISWRITTEN_PREFIX = re.compile(rf"(?:{'|'.join(PREFIXES)})s?=|\W+(?:{'|'.join(PREFIXES)}):", re.IGNORECASE)
CALLER_SYNTAX = "`by` takes scope:, role:, group:, email: or a caller's id, in which a colon is written [:]."


def split_callers(text: str) -> list[tuple[str, str]]:
    """Return each prefix and glob of a list such as `role:admin,pat`. An id has the empty prefix."""
    callers = []
    for item in text.split(","):
        match = _PREFIXED.fullmatch(item.strip())
        callers.append((match[1], match[2]) if match else ("", item.strip()))
    return callers


def caller_problems(text: str) -> list[str]:
    """Return what is wrong with a list of callers. A slip that read as an id would name nobody."""
    problems = []
    for prefix, glob in split_callers(text):
        if glob.startswith("!"):
            problems.append("`by` has no negation. To deny everyone else, put the rule under `require`")
        elif not glob:
            problems.append("a name is missing after `by`")
        elif prefix and prefix not in PREFIXES:
            problems.append(f"{CALLER_SYNTAX} It does not take {prefix}:.{suggest(prefix, PREFIXES)}")
        elif not prefix and _MISWRITTEN_PREFIX.match(glob):
            problems.append(f"{CALLER_SYNTAX} It does not take {glob}.")
    return problems


def names_caller(text: str, caller: Caller, ignores_case: bool) -> bool:
    """Return whether a rule's list of callers includes the given caller."""
    for prefix, glob in split_callers(text):
        names = [name for kind, name in caller.identities if kind == prefix]
        if ignores_case or prefix == "email":
            glob, names = glob.lower(), [name.lower() for name in names]
        if any(fnmatchcase(name, glob) for name in names):
            return True
    return False
