"""Show the verdict on a call and the rule or grant behind it, without running it."""

from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_call, load_sources, read_call, stdout_reserved
from ferrule.cli.output import print_json, print_text
from ferrule.cli.terminal import in_session
from ferrule.core.data import Json
from ferrule.core.verdict import Caller, Verdict
from ferrule.runtime.approval_prompt import printable
from ferrule.runtime.session import Session
from ferrule.sources.load import Loaded


def configure(parser: ArgumentParser) -> None:
    add_call(parser)
    parser.add_argument("--json", action="store_true", help="print the verdict as an object")
    parser.add_argument("--state", metavar="URL|FILE", help="the server's --state, for its saved grants")
    caller = parser.add_argument_group("who calls")
    caller.add_argument("--caller", metavar="ID", default=Caller().id, help="the caller's id")
    for name in ("scope", "role", "group"):
        caller.add_argument(f"--{name}", action="append", default=[], help=f"a {name} that the caller has")
    caller.add_argument("--email", help="the caller's verified address")


def run(options: Namespace) -> int:
    with stdout_reserved():
        loaded = load_sources(options)

    async def explain(session: Session) -> Verdict:
        return await session.explain(*read_call(options, session.runtime.catalog))

    verdict = in_session(options, explain, caller=_caller(options, loaded), loaded=loaded)
    if options.json:
        print_json(_as_json(verdict))
        return DONE
    reason = verdict.reason
    if verdict.step == "tool":
        reason = f"the tool's own answer: {reason}" if reason else "the tool's own answer"
    print_text(f"{verdict.effect}: {reason}")
    for part in verdict.uncovered:
        print_text(f"  no allow rule covers: {printable(part)}")
    return DONE


def _caller(options: Namespace, loaded: Loaded) -> Caller:
    """Return the caller, with what the config's `[auth]` gives them and what the flags add."""
    known = loaded.find_caller(options.caller) if loaded.find_caller else None
    known = known or Caller(options.caller)
    claims = {
        "roles": [*known.claims.get("roles", ()), *options.role],
        "groups": [*known.claims.get("groups", ()), *options.group],
        "email": options.email or known.claims.get("email"),
        "email_verified": True,
    }
    return Caller(known.id, known.scopes.union(options.scope), claims)


def _as_json(verdict: Verdict) -> Json:
    data: Json = {
        "effect": verdict.effect,
        "reason": verdict.reason,
        "step": verdict.step,
        "rule": verdict.rule,
    }
    if verdict.uncovered:
        data["uncovered"] = list(verdict.uncovered)
    return data
