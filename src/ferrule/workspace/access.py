"""Decide from the rules, and from the names of secret files, which workspace paths may be used."""

import os
import re
from collections.abc import Iterable
from shlex import quote

from msgspec import Struct

from ferrule.core.context import Context
from ferrule.core.subject import Subject
from ferrule.core.verdict import Verdict, allow, deny
from ferrule.policy.decide import denial
from ferrule.policy.rules import Rule
from ferrule.workspace.ledger import state_prefixes
from ferrule.workspace.sensitive import is_secret, is_secret_version, looks_secret

_BRACES = re.compile(r"\{([^{}]*)\}")
_WILDCARD_SAMPLES = ("", "x", "json", ".json")


class Access(Struct, frozen=True):
    """Access holds the rules on paths for one call. A rule on one tool holds for all that do its job."""

    root: str
    reading: tuple[Rule, ...]
    writing: tuple[Rule, ...]

    @classmethod
    def of(cls, ctx: Context, own_rules: bool = True) -> "Access":
        """Return a call's access. `own_rules` is false for a tool whose rules are not about paths."""
        reading = ctx.rules("read_file")
        if own_rules:
            reading += ctx.rules()
        writing = ctx.rules("write_file") + ctx.rules("edit_file")
        return cls(str(ctx.root), _on_paths(reading), _on_paths(writing))

    def to_read(self, *names: str) -> Verdict:
        """Return the verdict on reading a path, given its spellings relative to the root."""
        if self.is_state(names[0]):
            return deny(f"{names[0]} is where Ferrule keeps approvals, grants and taint")
        verdict = self.by_rule(self.reading, *names)
        if verdict.effect == "deny":
            return verdict
        for name in names:
            if is_secret(name, self.root) and not self._is_allowed_secret(names[0]):
                flag = f"--allow {quote(f'read_file({names[0]})')}"
                return deny(f"{name} is a secret file. To allow it, the user can pass {flag}")
        return verdict

    def is_state(self, name: str) -> bool:
        """Return whether a path is in Ferrule's state. No rule opens that, or a tool could approve itself."""
        path = f"{self.root.rstrip('/')}/{name}/".replace(os.sep, "/").lower()
        return path.startswith(state_prefixes())

    def hides(self, name: str) -> bool:
        """Return whether searches and commands leave a path out. They cannot stop to ask about a file."""
        return self.to_read(name).effect != "allow"

    def hides_version(self, name: str, data: bytes | None) -> bool:
        """Return whether an earlier version of a file is hidden. `data` is None if it is not known."""
        if self.reading and self.by_rule(self.reading, name).effect != "allow":
            return True
        return is_secret_version(name, data) and not self._is_allowed_secret(name)

    def by_rule(self, rules: tuple[Rule, ...], *names: str) -> Verdict:
        """Return the verdict of the deny and ask rules that match a path, or a folder above it."""
        for kind in ("deny", "ask"):
            for rule in rules:
                if rule.kind == kind and any(rule.matches(self._subject(name)) for name in names):
                    return _verdict(rule)
        return allow()

    def _subject(self, name: str) -> Subject:
        parts = name.split("/")
        folders = ["/".join(parts[:end]) for end in range(1, len(parts))]
        root = os.path.join(self.root, "").replace(os.sep, "/")
        absolute_paths = [root + relative for relative in (*folders, name)]
        return Subject(name, (*folders, *absolute_paths), is_path=True, root=root)

    def _is_allowed_secret(self, name: str) -> bool:
        """Return whether an allow rule names a secret file. A glob such as `**` or `*.json` does not."""
        return any(
            _names_secrets(rule.subject or "") and rule.matches(Subject(name, is_path=True))
            for rule in self.reading
            if not rule.restricts
        )


def _names_secrets(glob: str) -> bool:
    """Return whether a glob names one file, or has a wildcard in a secret kind of name, as `*.key` does."""
    if "*" not in os.path.basename(glob):
        return bool(os.path.basename(glob))
    choices = ",".join(_BRACES.findall(glob)).split(",")
    names = [choice.join(_BRACES.split(glob)[::2]) for choice in choices]
    return any(looks_secret(name.replace("*", sample)) for name in names for sample in _WILDCARD_SAMPLES)


def _on_paths(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    return tuple(dict.fromkeys([rule for rule in rules if rule.subject]))


def _verdict(rule: Rule) -> Verdict:
    if rule.kind == "deny":
        return denial(rule)
    return Verdict("ask", f"the ask rule {rule.text} matches", "rule", rule.text)


def on_every_path(ctx: Context, writes: bool) -> list[Verdict]:
    """Return the verdicts of deny and ask rules with no path, which hold for every tool with the same job."""
    rules = ctx.rules("read_file")
    if writes:
        rules += ctx.rules("write_file") + ctx.rules("edit_file")
    return [_verdict(rule) for rule in rules if rule.restricts and not rule.subject]
