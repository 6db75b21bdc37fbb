"""A command line as the subjects that rules judge: one for each command, and each file it is redirected to.

Only syntax that is plainly understood can be allowed. Everything else is opaque, so a gap in this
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
# These run the command that their later words spell.
_WRAPPERS = {
    *("builtin", "busybox", "chrt", "command", "coproc", "doas", "env", "exec", "find", "ionice", "ltrace"),
    *("nice", "nohup", "setsid", "stdbuf", "strace", "sudo", "taskset", "time", "timeout", "unshare"),
}
_SHELLS = {"ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"}
# These run text as commands, or change what a later word means.
_EVALUATORS = {
    *(".", "alias", "compgen", "enable", "eval", "fc", "flock", "hash", "let", "mapfile", "parallel"),
    *("readarray", "script", "source", "su", "trap", "watch", "xargs"),
}
_ODD_SPACE = re.compile(r"[^\S \t\n]|[\0-\b\x0e-\x1f\ufeff]|\\\n(?<![ \t]\\\n)|(?:^|\s)\\[ \t]")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*+\"""", re.DOTALL)
_HARMLESS_REDIRECT = re.compile(r"\d*[<>]&[\d-]+|(?:\d*|&)(?:<|>>?) ?/dev/null")


def subjects(line: str, depth: int = 0) -> list[Subject]:
    from tree_sitter import Parser

    tree = Parser(_bash()).parse(line.encode())
    found: list[Subject] = []
    waiting = [(tree.root_node, 0)]
    while waiting:
        node, level = waiting.pop()
        # Whatever holds a nested command is opaque already. Looking inside only lets a deny rule name it.
        if level < MAX_LEVELS:
            waiting += [
                (each, level + (node.type not in _STRUCTURE)) for each in reversed(node.named_children)
            ]
        if node.type == "command":
            found += _command(node, depth)
        elif node.type == "file_redirect":
            found += _redirect(node)
        elif level == 0 and node.type not in _STRUCTURE and node.type != "comment":
            is_plain = node.type == "variable_assignment" and _is_literal(node)
            found.append(Subject(_source(node), opaque=not is_plain))
    if not found or tree.root_node.has_error or _ODD_SPACE.search(line):
        found.append(Subject(line.strip(), opaque=True))
    return [*dict.fromkeys(found)]


def runs_git(line: str) -> bool:
    return "git" in line and any(
        alias.split(" ")[0] == "git" for subject in subjects(line) for alias in subject.aliases
    )


def _command(node: "Node", depth: int) -> Iterator[Subject]:
    parts = [each for each in node.children if each.type != "file_redirect"]
    spelt = [_word(each) for each in parts]
    texts = [_source(part) if word is None else word for part, word in zip(parts, spelt, strict=True)]
    words = texts[sum(each.type == "variable_assignment" for each in parts) :] or [""]
    # A wrapper's own options cannot be told from the command that it wraps, so each word may start one.
    is_wrapper = _program(words[0]) in _WRAPPERS | _EVALUATORS
    runs = [words[start:] for start in range(min(len(words), MAX_WRAPPED_WORDS) if is_wrapper else 1)]
    evaluates = _evaluates(words) or any(_evaluates(run) for run in runs if run[0] != ".")
    opaque = (
        None in spelt
        or evaluates
        or not _is_one_line(node)
        or bool(re.search(r"[*?[]", words[0]))
        or (is_wrapper and (len(words) > MAX_WRAPPED_WORDS or _hides_program(words)))
    )
    aliases = {" ".join([name, *run[1:]]) for run in runs for name in (run[0], _program(run[0]))}
    # A grant for `git commit -m x` covers `git commit`. One for any other shape covers that command alone.
    has_subcommand = words == texts and len(words) > 1 and re.fullmatch(r"[a-z][a-z-]*", words[1])
    scope = " ".join(words[:2]) if has_subcommand and not is_wrapper else ""
    yield Subject(" ".join(texts), tuple(sorted(aliases)), opaque=opaque, scope=scope)
    for word in words[1:] if evaluates and depth < MAX_NESTING else ():
        if " " in word:
            yield from subjects(word, depth + 1)


def _evaluates(words: list[str]) -> bool:
    program, first = _program(words[0]), "".join(words[1:2])
    if program in _SHELLS:
        # A script is a program like any other. Options, or no script, mean that commands come from elsewhere.
        return not first.endswith(".sh") or first.startswith(("-", "+"))
    # The builtins that take a variable's name evaluate its subscript.
    takes_names = program in ("printf", "read", "test", "wait")
    return program in _EVALUATORS or (
        takes_names and any(re.search("[$`]", each.partition("[")[2]) for each in words)
    )


def _hides_program(words: list[str]) -> bool:
    """Whether the program that a wrapper runs comes from a glob, a search or a string to split."""
    if _program(words[0]) != "find":
        return any(re.search(r"[*?[]|^-\w*S|^--s", each) for each in words)
    return any(re.match(r"-(exec|ok)", one) and re.search(r"[*?[{]", two) for one, two in pairwise(words))


def _redirect(node: "Node") -> Iterator[Subject]:
    text = " ".join(_source(node).split())
    if not _HARMLESS_REDIRECT.fullmatch(text):
        # The parser takes the arguments that follow a redirection for more destinations.
        targets = node.children_by_field_name("destination")
        target = _word(targets[0]) if len(targets) == 1 and _is_one_line(node) else None
        operator = next(_source(each) for each in node.children if not each.is_named)
        yield Subject(f"{operator} {target}") if target else Subject(text, opaque=True)


def _word(node: "Node") -> str | None:
    """What bash makes of a word, or None if that depends on anything but the word itself."""
    source = _source(node)
    if not _is_literal(node) or re.search(r"[$`]|\{[^{}]*(?:,|\.\.)", _QUOTED.sub("", source)):
        return None
    if "\\\n" in source or ('"' in source and source[0] != "'" and re.search(r"`|\$[^\s\"]", source)):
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
    """The parser runs two commands together when the second starts with a backslash."""
    is_split = any(one.end_byte == two.start_byte for one, two in pairwise(node.named_children))
    return "\n" not in _QUOTED.sub("", _source(node)) and not (is_split and node.type == "command")


def _program(word: str) -> str:
    return word.rpartition("/")[2]


def _source(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


@cache
def _bash() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())
