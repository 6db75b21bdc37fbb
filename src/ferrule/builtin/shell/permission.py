"""What a call of `bash` has to ask for."""

import os

from ferrule import Context, Verdict, allow, ask, deny
from ferrule.builtin.shell.git.history import listed
from ferrule.builtin.shell.launch import Request
from ferrule.builtin.shell.plan import Plan
from ferrule.builtin.shell.syntax import subjects

UNCONFINED = "it can read and change any file, and use the network"


def by_flags(request: Request, ctx: Context) -> Verdict:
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


def by_plan(plan: Plan, ctx: Context) -> list[Verdict]:
    """Return the verdicts on what git will change, and on the history that it will read."""
    if plan.out_of_reach:
        names = _names(plan, plan.out_of_reach)
        return [
            deny(f"git would stop half way, as a confined command cannot change {names}. Set unconfined=true")
        ]
    verdicts = []
    if reason := unlocking(plan):
        # A rule or a grant for git is not meant to open the files that say which programs run later.
        verdicts.append(ask(reason, every_time=ctx.mode != "bypass"))
    if reason := history_concern(plan):
        # Like a secret file, history is opened by a person or a rule, and never by a mode.
        if ctx.mode == "bypass" and not _is_allowed(plan.command, ctx):
            verdicts.append(
                deny(f"{reason}. To allow it, the user can pass a rule such as --allow 'bash(git *)'")
            )
        verdicts.append(ask(reason, risks=["git history"]))
    return verdicts


def unlocking(plan: Plan) -> str:
    parts = []
    if plan.to_unlock:
        parts.append(f"read and change the protected {_names(plan, plan.to_unlock)}")
    if plan.takes_new_files:
        parts.append("add protected files, such as .mcp.json, which configure programs that run later")
    return f"it can {', and '.join(parts)}" if parts else ""


def history_concern(plan: Plan) -> str:
    if not (plan.runs_git and plan.concerns):
        return ""
    return f"it can read git's history, and {'; '.join(plan.concerns.values())}"


def _names(plan: Plan, paths: set[str]) -> str:
    return listed(sorted(os.path.relpath(path, plan.root) for path in paths))


def _is_allowed(command: str, ctx: Context) -> bool:
    rules = [rule for rule in ctx.rules() if not rule.restricts]
    return all(any(rule.matches(subject) for rule in rules) for subject in subjects(command))
