"""This module predicts which files the git commands in a command line will change.

If git cannot change a file, it only warns, and moves to the other commit anyway. So the repository is
queried beforehand, with commands that change nothing. A prediction only ever leads to a prompt or a refusal.
A protected file that it misses stays read-only.
"""

import os
import shlex
from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from ferrule.builtin.shell.syntax import subjects

MAX_NAMES = 10
_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree")
_DIFF = "git diff --name-only --no-relative --no-renames --no-ext-diff -z"
_LIST = "git ls-files --full-name -z"
_CONFIG = """printf '%s/config\\0' "$(git rev-parse --path-format=absolute --git-common-dir)\""""
_MOVES_HEAD = ("checkout", "switch", "reset", "merge", "rebase", "cherry-pick", "revert", "pull")
_CAN_CHANGE_ONLY_INDEX = ("reset", "restore", "rm", "apply", "read-tree", "update-index")
# Each of these subcommands writes to the repository's config if it has one of these arguments.
_WRITES_CONFIG = {
    "remote": {"add", "remove", "rm", "rename", "set-url", "set-branches"},
    "branch": {
        "-m",
        "-M",
        "--move",
        "-c",
        "--copy",
        "-u",
        "-t",
        "--track",
        "--set-upstream-to",
        "--unset-upstream",
    },
    "push": {"-u", "--set-upstream"},
    "submodule": {"add", "init", "deinit", "sync", "--init"},
    "config": {"set", "unset", "--unset", "--unset-all", "--remove-section"},
}


class GitCommand(Struct):
    """A GitCommand is one git subcommand, with its arguments and the folder in which it runs."""

    folder: str
    name: str
    arguments: list[str]
    is_unpredictable: bool
    """Its arguments cannot be read from the line, or it acts on commits that have yet to be fetched."""
    follows_commit: bool
    """It comes after a commit, so the uncommitted changes will be in HEAD when it runs."""

    @property
    def names(self) -> list[str]:
        """Return its revisions and paths, which cannot be told apart."""
        names = [word for word in self.arguments if word == "-" or not word.startswith("-")]
        return ["@{-1}" if name == "-" else name for name in names[:MAX_NAMES]]

    def has(self, *words: str) -> bool:
        return any(argument.partition("=")[0] in words for argument in self.arguments)

    @property
    def may_change_anything(self) -> bool:
        return self.name in _MOVES_HEAD and self.is_unpredictable

    @property
    def may_change_only_index(self) -> bool:
        """Return whether it may be meant to change the index and leave the files as they are."""
        return self.name in _CAN_CHANGE_ONLY_INDEX and not self.has("--hard")

    def worktree(self) -> str:
        """Return the worktree that it adds, moves or removes, or an empty string."""
        positional = []
        for previous, argument in pairwise(["", *self.arguments]):
            if not argument.startswith("-") and previous not in ("-b", "-B", "--reason"):
                positional.append(argument)
        if self.name == "worktree" and len(positional) > 1 and positional[0] in ("add", "move", "remove"):
            return os.path.realpath(os.path.join(self.folder, os.path.expanduser(positional[1])))
        return ""

    def clones_into(self, folder: str) -> bool:
        if self.name != "clone" or len(self.names) < 2:
            return False
        return os.path.realpath(os.path.join(self.folder, self.names[-1])) == folder

    def prediction_script(self) -> str:
        """Return a script that prints the work tree and the paths that will change, each ended by NUL."""
        queries = [*self._work_tree_queries(), *self._config_queries()]
        if not queries:
            return ""
        find_work_tree = f"cd {shlex.quote(self.folder)} && top=$(git rev-parse --show-toplevel) || exit"
        return "\n".join([find_work_tree, """printf '%s\\0' "$top\"""", *queries])

    def _work_tree_queries(self) -> Iterator[str]:
        paths = shlex.join(self.names)
        if self.may_change_anything:
            yield f"{_LIST} :/"
        elif self.name in _MOVES_HEAD and (self.name != "reset" or self.has("--hard", "--merge", "--keep")):
            yield from self._commit_queries()
            if self.follows_commit:
                yield f"{_DIFF} HEAD; {_LIST} --others --exclude-standard :/"
            elif self.has("--hard", "-f", "--force", "--discard-changes", "--autostash", "--abort"):
                yield f"{_DIFF} HEAD"
            elif self.name == "checkout" and paths:
                yield f"{_DIFF} HEAD -- {paths}"
        elif self.name == "restore" and (self.has("--worktree", "-W") or not self.has("--staged", "-S")):
            sources = [word.partition("=")[2] for word in self.arguments if word.startswith("--source=")]
            for source in ["HEAD", *sources, *self.names]:
                yield f"{_DIFF} {shlex.quote(source)} -- {paths}"
        elif self.name == "stash" and self.has("pop", "apply", "branch"):
            stash = shlex.join(self.names[1:])
            yield f"git stash show --include-untracked --name-only --no-renames -z {stash}"
        elif self.name == "stash" and not self.has("list", "show", "drop", "clear"):
            yield f"{_DIFF} HEAD"
            if self.has("-u", "--include-untracked"):
                yield f"{_LIST} --others --exclude-standard :/"
        elif self.name == "clean" and not self.has("-n", "--dry-run"):
            yield f"{_LIST} --others --exclude-standard -- {paths}"
        elif self.name in ("rm", "mv") and paths and not self.has("--cached"):
            sources = self.names[:-1] if self.name == "mv" else self.names
            yield f"{_LIST} -- {shlex.join(sources)}"

    def _commit_queries(self) -> Iterator[str]:
        names = self.names
        if self.has("--continue", "--abort", "--skip"):
            names = ["ORIG_HEAD"]
        elif not names and self.name in ("merge", "rebase"):
            names = ["@{upstream}"]
        for name in map(shlex.quote, names):
            if self.name in ("cherry-pick", "revert"):
                yield f"git show --format= --name-only --no-renames -z {name} --"
            elif self.name == "rebase":
                yield f"git log --format= --name-only --no-renames -z HEAD...{name} --"
            elif self.name == "merge":
                yield f"{_DIFF} HEAD...{name} --"
            elif self.has("--"):
                yield f"{_DIFF} {name} -- {shlex.join(self.names)}"
            else:
                yield f"{_DIFF} HEAD {name} -- || {_DIFF} HEAD origin/{name} --"

    def _config_queries(self) -> Iterator[str]:
        sets_value = (
            self.name == "config" and len(self.names) > 1 and not self.has("get", "--get", "--get-regexp")
        )
        if sets_value or self.has(*_WRITES_CONFIG.get(self.name, ())):
            if not self.has("--global", "--file", "-f"):
                yield _CONFIG
        elif self.name == "branch" and self.has("-d", "-D", "--delete"):
            for name in map(shlex.quote, self.names):
                yield f"git config branch.{name}.merge >/dev/null && {_CONFIG}"
        elif self.name in ("checkout", "switch", "branch", "worktree") and not self.has("--no-track", "--"):
            # A branch that is created from a remote one tracks it, which is recorded in the config.
            makes_branch = self.name == "branch" or self.has("-b", "-B", "-c", "-C", "-t", "--track")
            for name in map(shlex.quote, self.names):
                if makes_branch:
                    yield f"git show-ref -q --verify refs/remotes/{name} && {_CONFIG}"
                elif self.name != "branch":
                    is_local = f"git show-ref -q --verify refs/heads/{name}"
                    yield f"! {is_local} && git show-ref -q --verify refs/remotes/origin/{name} && {_CONFIG}"


def git_commands(line: str, cwd: str) -> Iterator[GitCommand]:
    """Yield the git commands of a line, with the folder in which each one will apparently run."""
    has_fetched = False
    has_committed = False
    for subject in subjects(line):
        for alias in subject.aliases:
            program, *words = alias.split(" ")
            if program == "cd" and words:
                cwd = os.path.join(cwd, os.path.expanduser(words[0]))
            if program != "git":
                continue
            folder = cwd
            while words and words[0].startswith("-"):
                option = words.pop(0)
                if option in _OPTIONS_WITH_VALUES and words:
                    value = words.pop(0)
                    if option == "-C":
                        folder = os.path.join(folder, value)
            if not words:
                continue
            name, *arguments = words
            if name in ("fetch", "pull"):
                has_fetched = True
            yield GitCommand(folder, name, arguments, subject.opaque or has_fetched, has_committed)
            if name == "commit":
                has_committed = True
