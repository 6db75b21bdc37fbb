"""This module splits a command line into the subjects that rules match: its commands and its redirections.

A rule can allow only syntax that is fully understood. Every other subject is opaque, so a gap in this
module, or a difference between its parser and bash, costs a prompt and nothing more.
"""

import re
import shlex
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from ferrule import Subject

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_NESTING = 3
MAX_LEVELS = 12
MAX_WRAPPED_WORDS = 100

_STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "redirected_statement"),
    *("negated_command", "if_statement", "elif_clause", "else_clause", "while_statement", "do_group"),
}
_LITERAL = {"word", "number", "raw_string", "string", "string_content", "concatenation", "command_name"}
# These programs run the command that their arguments name.
_WRAPPERS = {
    *("builtin", "busybox", "chrt", "command", "coproc", "doas", "env", "exec", "find", "ionice", "ltrace"),
    *("nice", "nohup", "setsid", "stdbuf", "strace", "sudo", "taskset", "time", "timeout", "unshare"),
}
_SHELLS = {"ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"}
# These programs run text as commands, or change what a later word means.
_EVALUATORS = {
    *(".", "alias", "compgen", "enable", "eval", "fc", "flock", "hash", "let", "mapfile", "parallel"),
    *("readarray", "script", "source", "su", "trap", "watch", "xargs"),
}
# The parser and bash disagree about these spaces, control characters and escapes.
_ODD_SPACE = re.compile(r"[^\S \t\n]|[\0-\b\x0e-\x1f\ufeff]|\\\n(?<![ \t]\\\n)|(?:^|\s)\\[ \t]")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*+\"""", re.DOTALL)
_HARMLESS_REDIRECT = re.compile(r"\d*[<>]&[\d-]+|(?:\d*|&)(?:<|>>?) ?/dev/null")


def subjects(line: str, depth: int = 0) -> list[Subject]:
    """Return a line's subjects. `depth` counts the strings, such as that of `sh -c`, that it lies in."""
    from tree_sitter import Parser

    tree = Parser(_bash()).parse(line.encode())
    found: list[Subject] = []
    waiting = [(tree.root_node, 0)]
    while waiting:
        node, level = waiting.pop()
        # A node with a nested command is opaque anyway. Looking inside only lets a deny rule match that.
        if level < MAX_LEVELS:
            child_level = level if node.type in _STRUCTURE else level + 1
            waiting += [(child, child_level) for child in reversed(node.named_children)]
        if node.type == "command":
            found += _command_subjects(node, depth)
        elif node.type == "file_redirect":
            found += _redirect_subjects(node)
        elif level == 0 and node.type not in _STRUCTURE and node.type != "comment":
            is_plain = node.type == "variable_assignment" and _is_literal(node)
            found.append(Subject(_source(node), opaque=not is_plain))
    if not found or tree.root_node.has_error or _ODD_SPACE.search(line):
        found.append(Subject(line.strip(), opaque=True))
    return list(dict.fromkeys(found))


def runs_git(line: str) -> bool:
    """Return whether a line itself names git as a program. A script that it runs does not count."""
    if "git" not in line:
        return False
    return any(alias.split(" ")[0] == "git" for subject in subjects(line) for alias in subject.aliases)


def _command_subjects(node: "Node", depth: int) -> Iterator[Subject]:
    parts = [child for child in node.children if child.type != "file_redirect"]
    values = [_literal_value(part) for part in parts]
    texts = [_source(part) if value is None else value for part, value in zip(parts, values, strict=True)]
    assignments = [part for part in parts if part.type == "variable_assignment"]
    words = texts[len(assignments) :] or [""]
    # A wrapper's own options cannot be told from the command that it wraps, so each word may start one.
    is_wrapper = _program(words[0]) in _WRAPPERS | _EVALUATORS
    start_count = min(len(words), MAX_WRAPPED_WORDS) if is_wrapper else 1
    commands = [words[start:] for start in range(start_count)]
    evaluates = _evaluates(words) or any(_evaluates(command) for command in commands if command[0] != ".")
    opaque = (
        None in values
        or evaluates
        or not _is_one_line(node)
        or bool(re.search(r"[*?[]", words[0]))
        or (is_wrapper and (len(words) > MAX_WRAPPED_WORDS or _hides_program(words)))
    )
    aliases = set()
    for program, *arguments in commands:
        aliases.add(" ".join([program, *arguments]))
        aliases.add(" ".join([_program(program), *arguments]))
    # A grant for `git commit -m x` covers `git commit`. A grant for any other shape covers only itself.
    has_subcommand = words == texts and len(words) > 1 and re.fullmatch(r"[a-z][a-z-]*", words[1])
    scope = " ".join(words[:2]) if has_subcommand and not is_wrapper else ""
    yield Subject(" ".join(texts), tuple(sorted(aliases)), opaque=opaque, scope=scope)
    if evaluates and depth < MAX_NESTING:
        for word in words[1:]:
            if " " in word:
                yield from subjects(word, depth + 1)


def _evaluates(words: list[str]) -> bool:
    """Return whether a command runs text as further commands."""
    program = _program(words[0])
    if program in _SHELLS:
        # A script is a program like any other. Options, or no script, mean that commands come from elsewhere.
        first = words[1] if len(words) > 1 else ""
        return not first.endswith(".sh") or first.startswith(("-", "+"))
    if program in ("printf", "read", "test", "wait"):
        # These builtins take a variable's name, and evaluate its subscript.
        return any(re.search("[$`]", word.partition("[")[2]) for word in words)
    return program in _EVALUATORS


def _hides_program(words: list[str]) -> bool:
    """Return whether the program that a wrapper runs comes from a glob, a search or a string to split."""
    if _program(words[0]) != "find":
        return any(re.search(r"[*?[]|^-\w*S|^--s", word) for word in words)
    programs = [word for option, word in pairwise(words) if re.match(r"-(exec|ok)", option)]
    return any(re.search(r"[*?[{]", program) for program in programs)


def _redirect_subjects(node: "Node") -> Iterator[Subject]:
    text = " ".join(_source(node).split())
    if _HARMLESS_REDIRECT.fullmatch(text):
        return
    # The parser mistakes the arguments that follow a redirection for more destinations.
    targets = node.children_by_field_name("destination")
    target = _literal_value(targets[0]) if len(targets) == 1 and _is_one_line(node) else None
    if target:
        operator = next(_source(child) for child in node.children if not child.is_named)
        yield Subject(f"{operator} {target}")
    else:
        yield Subject(text, opaque=True)


def _literal_value(node: "Node") -> str | None:
    """Return the value that bash gives a word, or None if that depends on anything but the word itself."""
    source = _source(node)
    if not _is_literal(node) or re.search(r"[$`]|\{[^{}]*(?:,|\.\.)", _QUOTED.sub("", source)):
        return None
    has_double_quotes = '"' in source and not source.startswith("'")
    if "\\\n" in source or (has_double_quotes and re.search(r"`|\$[^\s\"]", source)):
        return None
    try:
        [word] = shlex.split(source)
    except ValueError:
        return None
    return word


def _is_literal(node: "Node") -> bool:
    is_plain = node.type in _LITERAL or node.type in ("variable_assignment", "variable_name")
    return is_plain and all(map(_is_literal, node.named_children))


def _is_one_line(node: "Node") -> bool:
    """Return whether a node is one line. The parser joins two if the second starts with a backslash."""
    has_split_word = any(left.end_byte == right.start_byte for left, right in pairwise(node.named_children))
    if has_split_word and node.type == "command":
        return False
    return "\n" not in _QUOTED.sub("", _source(node))


def _program(word: str) -> str:
    return word.rpartition("/")[2]


def _source(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


@cache
def _bash() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())
