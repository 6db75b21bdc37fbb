"""Answer the calls that wait for approval, in any of your running servers."""

import sys
from argparse import ArgumentParser, Namespace
from datetime import datetime

from ferrule.cli.options import DONE
from ferrule.cli.output import print_json, print_text
from ferrule.core.data import Json
from ferrule.core.errors import NotFound, SetupError
from ferrule.ext.terminal import choose_in_terminal
from ferrule.runtime.approval_prompt import printable
from ferrule.runtime.store.approvals import ApprovalStore, WaitingApproval
from ferrule.runtime.store.sql import open_approvals
from ferrule.system import loop
from ferrule.system.threads import in_thread


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="only this approval")
    parser.add_argument("answer", nargs="?", metavar="ANSWER", help="one of its choices, such as once or no")
    parser.add_argument("--json", action="store_true", help="list the waiting approvals, and answer none")
    parser.add_argument("--state", metavar="URL|FILE", help="the server's --state, if it has one")


def run(options: Namespace) -> int:
    if options.json and options.answer:
        raise SetupError("--json only lists approvals. Leave it out to answer one.")
    # A model that can run commands must not be able to answer for its user.
    if not options.json and not sys.stdin.isatty():
        raise SetupError("A person answers approvals, so this needs a terminal. To list them, use --json.")
    loop.run(_approve(options))
    return DONE


async def _approve(options: Namespace) -> None:
    async with open_approvals(options.state) as store:
        if options.answer:
            waiting = await store.answer(options.id, options.answer)
            print_text(f"{waiting.approval.tool}: {waiting.approval.choices[options.answer]}")
            return
        listed = [waiting for waiting in await store.waiting() if options.id in (None, waiting.approval.id)]
        if options.json:
            print_json([_as_json(waiting) for waiting in listed])
        elif listed:
            for waiting in listed:
                await _ask(store, waiting)
        elif options.id:
            raise NotFound(
                f"No approval with the id {options.id!r} is waiting. It may be answered or expired."
            )
        else:
            print_text("No approvals are waiting.")


async def _ask(store: ApprovalStore, waiting: WaitingApproval) -> None:
    approval = waiting.approval
    asked_at = datetime.fromtimestamp(waiting.added)
    heading = f"{approval.id}, for {waiting.caller_name} in {waiting.root}, at {asked_at:%H:%M:%S}"
    print(f"\n{printable(' '.join(heading.split()))}", end="", file=sys.stderr)
    answer = await in_thread(choose_in_terminal, approval)
    if answer is None:
        print_text("Left waiting.")
        return
    try:
        await store.answer(approval.id, answer)
    except NotFound as error:
        print_text(str(error))
    else:
        print_text("Refused." if answer == "no" else "Approved. The call runs when the model makes it again.")


def _as_json(waiting: WaitingApproval) -> Json:
    approval = waiting.approval
    return {
        "id": approval.id,
        "tool": approval.tool,
        "arguments": approval.arguments,
        "reason": approval.reason,
        "choices": list(approval.choices),
        "caller": waiting.caller,
    }
