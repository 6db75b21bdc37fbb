"""This module decides when a call of `bash` needs approval."""

import os

from ferrule import Context, Verdict, allow, ask, deny
from ferrule.builtin.shell.launch import Request
from ferrule.builtin.shell.plan import Plan
from ferrule.builtin.shell.syntax import subjects
from ferrule.workspace.git_history import summarize_names

UNCONFINED = "it can read and change any file, and use the network"


def verdict_on_flags(request: Request, ctx: Context) -> Verdict:
    risks = [flag for flag in ("write", "network") if getattr(request, flag)]
    if request.write and request.background:
        risks.append("background")
    if request.network and request.write:
        return ask("it can use the network and change the workspace", risks=risks)
    if request.network:
        return ask("it can use the network", risks=risks)
    if request.write and request.background:
        # It could swap a file for a link between another tool's check and its use.
        return ask("it can go on changing the workspace while other calls run", risks=risks)
    if request.write and ctx.mode != "accept_edits":
        return ask("it can change the workspace", risks=risks)
    return allow(risks=risks)


def verdicts_on_git(plan: Plan, ctx: Context) -> list[Verdict]:
    """Return the verdicts on what git will change, and on the history that it will read."""
    if plan.impossible_changes:
        names = _summarize_paths(plan, plan.impossible_changes)
        reason = f"git would stop half way, as a confined command cannot change {names}. Set unconfined=true"
        return [deny(reason)]
    verdicts = []
    if reason := protected_files_reason(plan):
        # A rule or a grant for git is not meant to cover the files that choose which programs run later.
        verdicts.append(ask(reason, every_time=ctx.mode != "bypass"))
    if reason := history_reason(plan):
        # As with a secret file, only a person or a rule can allow this, and never a mode.
        if ctx.mode == "bypass" and not _is_allowed_by_rule(plan.command, ctx):
            advice = "To allow it, the user can pass a rule such as --allow 'bash(git *)'"
            verdicts.append(deny(f"{reason}. {advice}"))
        verdicts.append(ask(reason, risks=["git history"]))
    return verdicts


def protected_files_reason(plan: Plan) -> str:
    """Return what the command can do to protected files, or an empty string if it can do nothing."""
    parts = []
    if plan.protected_changes:
        parts.append(f"read and change the protected {_summarize_paths(plan, plan.protected_changes)}")
    if plan.adds_protected_files:
        parts.append("add protected files, such as .mcp.json, which configure programs that run later")
    return f"it can {', and '.join(parts)}" if parts else ""


def history_reason(plan: Plan) -> str:
    """Return which restricted histories the command can read, or an empty string if there are none."""
    if not (plan.runs_git and plan.restricted_histories):
        return ""
    return f"it can read git's history, and {'; '.join(plan.restricted_histories.values())}"


def _summarize_paths(plan: Plan, paths: set[str]) -> str:
    return summarize_names(sorted(os.path.relpath(path, plan.root) for path in paths))


def _is_allowed_by_rule(command: str, ctx: Context) -> bool:
    rules = [rule for rule in ctx.rules() if not rule.restricts]
    return all(any(rule.matches(subject) for rule in rules) for subject in subjects(command))
