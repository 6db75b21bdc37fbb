"""This module defines `Policy`, which finds the rules that apply to a tool and a caller."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from msgspec.structs import replace

from ferrule.core.errors import DefinitionError
from ferrule.core.names import suggest
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Mode
from ferrule.policy.globs import GlobIndex
from ferrule.policy.rules import Rule, RuleKind

MODES: tuple[Mode, ...] = get_args(Mode)


class Policy:
    """A Policy is a mode and lists of rules. The order of rules never matters.

    Args:
        allow_tainted: Allow these calls even where the taint gate would ask.
        require: Rules such as `deploy by role:admin`. A tool that one names is hidden from, and denied
            to, every other caller. Rules with the same tool or glob are alternatives.
    """

    def __init__(
        self,
        mode: str = "default",
        *,
        allow: Iterable[str] = (),
        ask: Iterable[str] = (),
        deny: Iterable[str] = (),
        allow_tainted: Iterable[str] = (),
        require: Iterable[str] = (),
    ) -> None:
        spelling = "accept_edits" if mode == "acceptEdits" else mode
        if spelling not in MODES:
            raise DefinitionError(
                f"Mode {mode!r}", [f"use one of {', '.join(MODES)}.{suggest(str(mode), MODES)}"]
            )
        self.mode: Mode = spelling
        lists: dict[RuleKind, Iterable[str]]
        lists = {"deny": deny, "ask": ask, "allow": allow, "allow_tainted": allow_tainted, "require": require}
        rules = []
        for kind, texts in lists.items():
            distinct_texts = {texts} if isinstance(texts, str) else set(texts)
            rules += [Rule.parse(kind, text) for text in sorted(distinct_texts)]
        self.rules = tuple(rules)
        self.names_callers = any(rule.caller for rule in self.rules)
        self._by_glob: dict[str, list[Rule]] = {}
        self._hiding_by_glob: dict[str, list[Rule]] = {}
        for rule in self.rules:
            self._by_glob.setdefault(rule.tool, []).append(rule)
            if rule.denies_outright or rule.kind == "require":
                self._hiding_by_glob.setdefault(rule.tool, []).append(rule)
        self._globs = GlobIndex(self._by_glob)

    def texts(self, kind: RuleKind) -> list[str]:
        return [rule.text for rule in self.rules if rule.kind == kind]

    def globs_for(self, tool: str) -> list[str]:
        """Return the globs of the rules that name a tool."""
        return self._globs.matching(tool)

    def rules_on(self, tool: str, former_name: str = "") -> list[Rule]:
        """Return the rules that name a tool, whichever callers they are for."""
        return self._rules_naming(self._by_glob, tool, former_name)

    def rules_for(self, tool: str, caller: Caller, former_name: str = "") -> tuple[Rule, ...]:
        """Return the rules that apply to a caller's calls of a tool. An unmet `require` is a deny rule."""
        return _for_caller(self.rules_on(tool, former_name), caller)

    def hides(self, tool: Tool, caller: Caller) -> bool:
        """Return whether every call of a tool is denied, so that listing it would only mislead the model."""
        if not self._hiding_by_glob:
            return False
        return bool(
            _for_caller(self._rules_naming(self._hiding_by_glob, tool.name, tool.former_name), caller)
        )

    def _rules_naming(self, by_glob: dict[str, list[Rule]], tool: str, former_name: str) -> list[Rule]:
        globs = self.globs_for(tool)
        rules = [rule for glob in globs for rule in by_glob.get(glob, ())]
        if former_name:
            former_globs = [glob for glob in self.globs_for(former_name) if glob not in globs]
            rules += [rule for glob in former_globs for rule in by_glob.get(glob, ()) if rule.restricts]
        return rules


def _for_caller(rules: list[Rule], caller: Caller) -> tuple[Rule, ...]:
    own = [rule for rule in rules if rule.kind != "require" and rule.names(caller)]
    required = [rule for rule in rules if rule.kind == "require"]
    # Each glob has to be met by itself, or `* by role:staff` would undo `deploy by role:admin`.
    met_globs = {rule.tool for rule in required if rule.names(caller)}
    unmet = [rule for rule in required if rule.tool not in met_globs]
    if unmet:
        own.append(replace(unmet[0], kind="deny", is_unmet_requirement=True))
    return tuple(own)


def with_rules(base: Policy, mode: str, more: Mapping[str, Any]) -> Policy:
    """Return a policy in `mode` with the rules of `base`, and those that `more` lists by kind."""
    return Policy(mode, **{kind: base.texts(kind) + more.get(kind, []) for kind in get_args(RuleKind)})
