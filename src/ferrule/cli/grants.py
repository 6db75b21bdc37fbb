"""List the grants that were saved by answering `tool_always` or `skill_always`, or revoke one."""

from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime

from ferrule.cli.options import DONE, add_sources, build_runtime, stdout_reserved
from ferrule.cli.output import print_json, print_table, print_text
from ferrule.cli.terminal import report_problems
from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.runtime.approval_prompt import printable
from ferrule.runtime.grants import server_for, source_digest
from ferrule.runtime.store.approvals import SavedGrant
from ferrule.runtime.store.sql import open_approvals
from ferrule.system import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser, default_help="list every grant; with sources, list theirs and show which have lapsed")
    parser.add_argument("--revoke", metavar="ID", help="delete this grant; running servers obey at once")
    parser.add_argument("--json", action="store_true", help="print the grants as a list")
    parser.add_argument("--state", metavar="URL|FILE", help="the server's --state, if it has one")


def run(options: Namespace) -> int:
    if options.revoke is not None:
        if options.sources:
            raise SetupError("--revoke takes only a grant's id. Leave the sources out.")
        loop.run(_revoke(options.state, options.revoke))
        return DONE
    grants = loop.run(_saved_grants(options.state))
    statuses = {}
    if options.sources:
        statuses = _statuses(grants, options)
        grants = [saved for saved in grants if saved.id in statuses]
    if options.json:
        print_json([_as_json(saved, statuses.get(saved.id)) for saved in grants])
    elif grants:
        _print(grants, statuses)
    else:
        print_text("No grants are saved for these sources." if options.sources else "No grants are saved.")
    return DONE


async def _revoke(state: str | None, id: str) -> None:
    async with open_approvals(state) as store:
        revoked = await store.revoke(id)
    print_text(printable(f"Revoked the grant for {revoked.description}."))


async def _saved_grants(state: str | None) -> list[SavedGrant]:
    async with open_approvals(state) as store:
        return await store.grants()


def _statuses(grants: list[SavedGrant], options: Namespace) -> dict[str, str]:
    """Return `holds`, `lapsed` or `elsewhere` for each grant that names a skill of the sources, by its id."""
    with stdout_reserved():
        runtime = build_runtime(options)
        report_problems(runtime)
    statuses = {}
    for saved in grants:
        skill = runtime.skills.get(saved.grant.skill)
        if skill is None or skill.failure:
            continue
        if saved.grant.server != server_for(saved.caller, runtime.grant_server):
            statuses[saved.id] = "elsewhere"
        elif saved.grant.source != source_digest(skill, runtime.root):
            statuses[saved.id] = "lapsed"
        else:
            statuses[saved.id] = "holds"
    return statuses


def _print(grants: list[SavedGrant], statuses: dict[str, str]) -> None:
    headings = ["ID", "SAVED", "CALLER", "COVERS", "GIVEN FOR"]
    if statuses:
        headings.insert(1, "STATUS")
    rows = []
    for saved in grants:
        day = f"{datetime.fromtimestamp(saved.added):%Y-%m-%d}"
        row = [saved.id, day, *map(printable, (saved.caller, saved.description, saved.grant.origin))]
        if statuses:
            row.insert(1, statuses[saved.id])
        rows.append(row)
    print_table(headings, rows)


def _as_json(saved: SavedGrant, status: str | None) -> Json:
    return {
        "id": saved.id,
        "caller": saved.caller,
        "skill": saved.grant.skill,
        "tool": saved.grant.tool,
        "covers": saved.description,
        "origin": saved.grant.origin,
        "status": status,
        "saved": datetime.fromtimestamp(saved.added, UTC).isoformat(timespec="seconds"),
    }
