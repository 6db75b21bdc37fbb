"""List the grants that were saved by answering `tool_always` or `skill_always`, or revoke one."""

from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime

from ferrule.cli.options import DONE
from ferrule.cli.output import print_json, print_table, print_text
from ferrule.core.data import Json
from ferrule.runtime.approval_prompt import printable
from ferrule.runtime.store.approvals import SavedGrant
from ferrule.runtime.store.sql import open_approvals
from ferrule.system import loop


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--revoke", metavar="ID", help="delete this grant; running servers obey at once")
    parser.add_argument("--json", action="store_true", help="print the grants as a list")
    parser.add_argument("--state", metavar="URL|FILE", help="the server's --state, if it has one")


def run(options: Namespace) -> int:
    loop.run(_manage(options))
    return DONE


async def _manage(options: Namespace) -> None:
    async with open_approvals(options.state) as store:
        if options.revoke is not None:
            revoked = await store.revoke(options.revoke)
            print_text(printable(f"Revoked the grant for {revoked.description}."))
            return
        grants = await store.grants()
    if options.json:
        print_json([_as_json(saved) for saved in grants])
    elif grants:
        print_table(["ID", "SAVED", "CALLER", "COVERS"], [_row(saved) for saved in grants])
    else:
        print_text("No grants are saved.")


def _row(saved: SavedGrant) -> list[str]:
    day = f"{datetime.fromtimestamp(saved.added):%Y-%m-%d}"
    return [saved.id, day, printable(saved.caller), printable(saved.description)]


def _as_json(saved: SavedGrant) -> Json:
    return {
        "id": saved.id,
        "caller": saved.caller,
        "skill": saved.grant.skill,
        "tool": saved.grant.tool,
        "covers": saved.description,
        "saved": datetime.fromtimestamp(saved.added, UTC).isoformat(timespec="seconds"),
    }
