"""Find faults in tool definitions, and say how to fix each. Exits with 1 on an error or a warning."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import get_args

from msgspec import Struct

from ferrule.assembly import Runtime
from ferrule.cli.export import FORMATS
from ferrule.cli.findings import LEVELS, Finding, Level, shortlist, tool_findings
from ferrule.cli.leaks import leak_findings
from ferrule.cli.options import DONE, FAILED, USAGE, add_sources, build_runtime, load_sources, stdout_reserved
from ferrule.cli.output import print_json, print_table, print_text
from ferrule.cli.visibility import tools_for_other_callers
from ferrule.core.data import to_data
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask, mask_data
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.mcp.protocol.objects import estimated_tokens
from ferrule.providers.formats import Losses
from ferrule.sources.config.pins import pin
from ferrule.sources.load import Loaded
from ferrule.sources.skills.library import strict_findings
from ferrule.system import loop

PROVIDERS = {name: FORMATS[name] for name in ("openai", "anthropic", "gemini")}


class Cost(Struct):
    name: str
    tools: int
    tokens: int


class Report(Struct):
    findings: list[Finding]
    skills: list[Cost]
    losses: dict[str, Losses]


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument(
        "--json", action="store_true", help="print the findings, costs and losses as an object"
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE[:GLOB]", help="drop a kind of finding"
    )
    parser.add_argument("--strict", action="store_true", help="fail on the wording of imported tools too")
    parser.add_argument("--pin", action="store_true", help="accept imported tools as they are now defined")


def run(options: Namespace) -> int:
    ignored = _read_ignored(options.ignore)
    with stdout_reserved():
        loaded = load_sources(options)
        report = loop.run(_inspect(build_runtime(options, loaded), options.pin, options.strict))
        report.findings += _auth_findings(loaded)
    failed_sources = sum(finding.code == "failed-source" for finding in report.findings)
    report.findings = [finding for finding in report.findings if not _is_ignored(finding, ignored)]
    if options.json:
        findings = [_as_json(finding) for finding in report.findings]
        print_json(mask_data(to_data(report) | {"findings": findings}))
    else:
        _print(report)
    if failed_sources and failed_sources == len(report.skills):
        return USAGE
    return FAILED if any(finding.level != "note" for finding in report.findings) else DONE


def _read_ignored(texts: list[str]) -> list[tuple[str, str]]:
    """Return the code and the glob of each `--ignore`."""
    ignored = []
    for text in texts:
        code, _, glob = text.partition(":")
        if code not in LEVELS:
            raise SetupError(f"No finding has the code {code!r}.{suggest(code, LEVELS)}")
        ignored.append((code, glob or "*"))
    return ignored


def _is_ignored(finding: Finding, ignored: list[tuple[str, str]]) -> bool:
    return any(finding.code == code and fnmatchcase(finding.where, glob) for code, glob in ignored)


async def _inspect(runtime: Runtime, should_pin: bool, strict: bool) -> Report:
    async with runtime:
        if should_pin:
            for line in pin(runtime.skills.values()):
                print(mask(line), file=sys.stderr)
        tools = runtime.tools() + tools_for_other_callers(runtime.catalog)
        losses = {name: provider.losses(tools) for name, provider in PROVIDERS.items()}
        report = Report([], [], losses)
        offered = set(tools)
        for skill in runtime.skills.values():
            skill_tools = [tool for tool in skill.tools.values() if tool in offered]
            report.findings += _skill_findings(skill)
            # A tool that is disabled here for lack of a program or a display may be offered elsewhere.
            disabled = [tool for tool in skill.tools.values() if not tool.is_enabled]
            for tool in skill_tools + disabled:
                report.findings += tool_findings(tool, strict)
            report.skills.append(Cost(skill.name, len(skill_tools), estimated_tokens(skill_tools)))
        for problem in runtime.rule_problems():
            report.findings.append(
                Finding("rule-problem", "policy", problem, "Correct the rule, or take it out.")
            )
        report.findings += leak_findings(runtime.skills.values(), runtime.policy)
        report.findings += _provider_findings(len(tools), losses)
        return report


def _auth_findings(loaded: Loaded) -> Iterator[Finding]:
    """Build the config's login as an HTTP server would."""
    if not (loaded.build_auth or loaded.token_lists):
        return
    from ferrule.cli.logins import login_methods
    from ferrule.mcp.server.http.login import Login

    try:
        Login(login_methods(loaded))
    except SetupError as error:
        yield Finding("invalid-auth", "auth", str(error), "Correct it, or `serve --http` will not start.")


def _skill_findings(skill: Skill) -> Iterator[Finding]:
    if skill.failure:
        yield Finding("failed-source", skill.name, skill.failure, "Correct the source, or take it out.")
    for problem in dict.fromkeys(skill.problems):
        if problem != skill.failure:
            yield Finding("source-problem", skill.name, problem, "Supply or correct what it names.")
    for finding in strict_findings(skill):
        yield Finding("skill-format", *finding)
    for tool in skill.tools.values():
        if not tool.is_enabled:
            what = f"It is disabled. {tool.why_disabled}".strip()
            yield Finding("disabled", tool.name, what, "No model sees it until that changes.")


def _provider_findings(count: int, losses: dict[str, Losses]) -> Iterator[Finding]:
    for name, provider in PROVIDERS.items():
        if provider.max_tools and count >= provider.max_tools:
            what = f"It takes at most {provider.max_tools} tools. There are {count}, plus read_result."
            yield Finding("too-many-tools", name, what, "Use --search or search=True, or deny some tools.")
        if lines := [f"{tool}: {'; '.join(lost)}" for tool, lost in losses[name].items()]:
            yield Finding(
                "provider-loss",
                name,
                "\n".join(shortlist(lines)),
                "Simplify the schema, or leave it: Ferrule checks each call against the original.",
            )


def _as_json(finding: Finding) -> dict[str, str]:
    return {
        "level": finding.level,
        "code": finding.code,
        "where": finding.where,
        "what": finding.what,
        "mend": finding.fix,
    }


def _print(report: Report) -> None:
    third_party: dict[str, Counter[str]] = {}
    for finding in report.findings:
        if finding.is_third_party:
            skill_name = finding.where.partition("__")[0]
            third_party.setdefault(skill_name, Counter())[finding.code] += 1
            continue
        lines = f"{finding.what}\nTo fix: {finding.fix}".splitlines()
        heading = f"{finding.where}: {finding.level} [{finding.code}]"
        print_text(mask("\n  ".join([heading, *lines]) + "\n\n"))
    for skill_name, codes in third_party.items():
        counted = ", ".join(f"{count} {code}" for code, count in codes.items())
        print_text(f"{skill_name}: notes on its authors' wording: {counted}. --strict shows each.\n\n")
    rows = [(cost.name, str(cost.tools), f"about {cost.tokens:,}") for cost in report.skills]
    print_table(["SKILL", "TOOLS", "TOKENS"], rows)
    counts = Counter(finding.level for finding in report.findings)
    totals = []
    for level in get_args(Level):
        noun = level if counts[level] == 1 else f"{level}s"
        totals.append(f"{counts[level]} {noun}")
    print_text(f"\n{', '.join(totals)}")
