"""What the rules, and the names of secrets, say of the workspace's paths."""

import os
import re
from collections.abc import Iterable
from shlex import quote
from typing import Final

from msgspec import Struct

from ferrule.core.context import Context
from ferrule.core.subject import Subject
from ferrule.core.verdict import Verdict, allow, deny
from ferrule.policy.rules import Rule
from ferrule.workspace.ledger import state_prefixes
from ferrule.workspace.sensitive import is_secret, is_secret_version, looks_secret

_CHOICES = re.compile(r"\{([^{}]*)\}")
_FILLERS = ("", "x", "json", ".json")


class Access(Struct, frozen=True):
    """A rule on one tool holds for all that do its job."""

    root: str
    reading: tuple[Rule, ...]
    writing: tuple[Rule, ...]

    @classmethod
    def of(cls, ctx: Context, own_rules: bool = True) -> "Access":
        """`own_rules` is false for a tool whose rules are not about paths."""
        reading = ctx.rules("read_file") + (ctx.rules() if own_rules else ())
        writing = ctx.rules("write_file") + ctx.rules("edit_file")
        return cls(str(ctx.root), reading and _on_paths(reading), writing and _on_paths(writing))

    def to_read(self, *names: str) -> Verdict:
        """The verdict on a path, given its spellings relative to the root."""
        if self.is_state(names[0]):
            return deny(f"{names[0]} is where Ferrule keeps approvals, grants and marks")
        verdict = self.by_rule(self.reading, *names)
        for name in names if verdict.effect != "deny" else ():
            if is_secret(name, self.root) and not self._is_opened(names[0]):
                flag = f"--allow {quote(f'read_file({names[0]})')}"
                return deny(f"{name} is a secret file. To allow it, the user can pass {flag}")
        return verdict

    def is_state(self, name: str) -> bool:
        """Whether a path is in Ferrule's state. No rule opens that: a tool could approve its own calls."""
        path = f"{self.root.rstrip('/')}/{name}/".replace(os.sep, "/").lower()
        return path.startswith(state_prefixes())

    def hides(self, name: str) -> bool:
        """Whether searches and commands leave a path out, since they cannot stop to ask about each."""
        return self.to_read(name).effect != "allow"

    def hides_version(self, name: str, data: bytes | None) -> bool:
        """The same for what a file once held, which is None if that is not known."""
        if self.reading and self.by_rule(self.reading, name).effect != "allow":
            return True
        return is_secret_version(name, data) and not self._is_opened(name)

    def by_rule(self, rules: tuple[Rule, ...], *names: str) -> Verdict:
        """What deny and ask rules say of a path, or of a folder above it."""
        for kind in ("deny", "ask"):
            for rule in rules:
                if rule.kind == kind and any(rule.matches(self._subject(name)) for name in names):
                    return _verdict(rule)
        return allow()

    def _subject(self, name: str) -> Subject:
        parts = name.split("/")
        above = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
        top = os.path.join(self.root, "").replace(os.sep, "/")
        return Subject(name, (*above[:-1], *(top + each for each in above)), is_path=True, root=top)

    def _is_opened(self, name: str) -> bool:
        """A rule opens a secret by naming it. One such as `**` or `*.json` is not about secrets."""
        return any(
            _names_secrets(rule.subject or "") and rule.matches(Subject(name, is_path=True))
            for rule in self.reading
            if not rule.restricts
        )


def _names_secrets(glob: str) -> bool:
    if "*" not in os.path.basename(glob):
        return bool(os.path.basename(glob))
    choices = ",".join(_CHOICES.findall(glob)).split(",")
    names = [choice.join(_CHOICES.split(glob)[::2]) for choice in choices]
    return any(looks_secret(name.replace("*", filler)) for name in names for filler in _FILLERS)


def _on_paths(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    return tuple(dict.fromkeys([rule for rule in rules if rule.subject]))


def _verdict(rule: Rule) -> Verdict:
    effect: Final = "deny" if rule.kind == "deny" else "ask"
    return Verdict(effect, f"the {effect} rule {rule.text} matches", "rule", rule.text)


def on_every_path(ctx: Context, writes: bool) -> list[Verdict]:
    """What deny and ask rules with no path say. They too hold for every tool that does the same job."""
    rules = ctx.rules("read_file") + (ctx.rules("write_file") + ctx.rules("edit_file") if writes else ())
    return [_verdict(rule) for rule in rules if rule.restricts and not rule.subject]
