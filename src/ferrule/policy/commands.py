"""Match a deny or ask rule against a command whose flags are written in another way."""

from collections.abc import Callable
from typing import Literal

Likeness = Literal["same", "maybe", "other"]
WordMatcher = Callable[[str, str], bool]
MAX_MERGED_FLAGS = 4
"""A word with more letters than this after one dash is a single flag, such as `find`'s `-delete`."""


def compare_command(glob: str, line: str, matches: WordMatcher) -> Likeness:
    """Compare a command with a rule's glob, whatever the order of its flags and however they are merged.

    The result is `maybe` if a flag only might be an abbreviation, as `-f` might be of `--force`.

    Args:
        matches: A function that returns whether one word of a glob matches one word of the command.
    """
    program, *wanted = glob.lower().split()
    words = line.lower().split()
    if not (wanted and words and matches(program, words[0])):
        return "other"
    if not _has_operands(wanted, words[1:], matches):
        return "other"
    flags = [word for word in words if _is_flag(word)]
    found = {_find_flag(flag, flags, matches) for word in wanted for flag in _single_flags(word)}
    if "other" in found:
        return "other"
    return "maybe" if "maybe" in found else "same"


def _has_operands(wanted: list[str], words: list[str], matches: WordMatcher) -> bool:
    """Return whether the command has the glob's operands (the words that are not flags), in order.

    An extra word after a flag is tolerated, since it may be that flag's value.
    """
    operands = [word for word in wanted if not _is_flag(word) and word != "*"]
    is_open_ended = wanted[-1].endswith("*")
    # In `git push`, nothing but flags can come before `push`. `git commit -m push` is another command.
    awaits_subcommand = bool(operands) and operands[0] == wanted[0]
    follows_flag = False
    for word in words:
        if operands and matches(operands[0], word):
            del operands[0]
            awaits_subcommand = False
        elif not (_is_flag(word) or follows_flag) and (awaits_subcommand or not is_open_ended):
            return False
        follows_flag = _is_flag(word)
    return not operands


def _single_flags(word: str) -> list[str]:
    """Split `-rf` into `-r` and `-f`."""
    if not _is_flag(word):
        return []
    letters = word.removesuffix("*")[1:]
    if letters.isalnum() and len(letters) <= MAX_MERGED_FLAGS:
        return [f"-{letter}" for letter in letters]
    return [word]


def _find_flag(wanted: str, flags: list[str], matches: WordMatcher) -> Likeness:
    likeness: Likeness = "other"
    for flag in flags:
        name = flag.partition("=")[0]
        if matches(wanted, flag) or matches(wanted, name):
            return "same"
        if len(wanted) == 2 and not name.startswith("--") and wanted[1] in name[1:]:
            return "same"
        if _is_abbreviation(name, wanted) or (len(wanted) == 2 and _is_abbreviation(wanted, name)):
            likeness = "maybe"
    return likeness


def _is_abbreviation(short: str, long: str) -> bool:
    """Return whether `short` could stand for the flag `long`, as `--forc` or `-uf` could for `--force`."""
    if not long.startswith("--") or len(long) < 3:
        return False
    if short.startswith("--"):
        return len(short) > 2 and long.startswith(short)
    return long[2] in short


def _is_flag(word: str) -> bool:
    return word.startswith("-") and len(word) > 1
