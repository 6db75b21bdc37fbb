"""This module judges a call: it gathers the facts, and has the policy decide on them."""

from collections.abc import Sequence
from urllib.parse import unquote

from msgspec.structs import replace

from ferrule.core.errors import ToolError
from ferrule.core.subject import Subject
from ferrule.core.template import normal_uri
from ferrule.core.verdict import Mode, Verdict, allow, ask, deny
from ferrule.policy.decide import Facts, decide
from ferrule.policy.rules import Rule
from ferrule.policy.subjects import infer_subjects
from ferrule.policy.taint import is_inner_data, taint_gate_reason
from ferrule.runtime.call import Call
from ferrule.runtime.catalog import Catalog
from ferrule.system.tasks import maybe_await

_ALLOW = allow()
_IMPORTED_WRITE = ask("it is an imported tool that is not read-only")


async def judge(call: Call, catalog: Catalog) -> Verdict:
    """Return the verdict on a valid call as things stand now. A check that fails denies the call."""
    tool, record = call.tool, call.record
    try:
        taint = await call.conversation.taint()
        record.taint = taint
        read_only = tool.flag_value(tool.read_only, call.arguments)
        facts = Facts(_ALLOW, read_only)
        if tool.permission:
            facts.answer = await maybe_await(tool.permission(tool.defaults | call.arguments, call.context))
            if not isinstance(facts.answer, Verdict):
                raise TypeError(f"permission returned {facts.answer!r}, not allow(), ask() or deny()")
        elif tool.imported and not read_only:
            facts.answer = _IMPORTED_WRITE
        if taint:
            facts.taint_reason = taint_gate_reason(
                taint, read_only, tool.flag_value(tool.open_world, call.arguments)
            )
            facts.own_taint = all(label.skill == call.skill.name for label in taint)
            facts.imported = tool.imported and not any(map(is_inner_data, taint))
        mode = catalog.policy.mode
        rules = catalog.rules(tool.name, call.conversation.caller)
        if rules and any(rule.subject for rule in rules):
            record.verdict = await call.compute(_decide_with_subjects, call, mode, rules, facts)
        else:
            record.verdict = decide(mode, rules, facts)
        if record.verdict.effect == "ask":
            record.verdict = _with_all_risks(record.verdict, facts)
    except ToolError as error:
        record.verdict = deny(str(error))
    except (Exception, SystemExit) as error:
        record.verdict = deny(f"a check failed with {type(error).__name__}: {error}")
    return record.verdict


def _with_all_risks(verdict: Verdict, facts: Facts) -> Verdict:
    """Add the other steps' reasons and risks to a verdict of `ask`, so that the prompt shows them all."""
    reasons = [verdict.reason]
    if verdict.step == "rule" or verdict.every_time:
        reasons.append(facts.taint_reason)
    if facts.answer.risks:
        reasons.append(facts.answer.reason)
    reason = "; ".join(dict.fromkeys(filter(None, reasons)))
    return replace(verdict, reason=reason, risks=facts.answer.risks)


def _decide_with_subjects(call: Call, mode: Mode, rules: Sequence[Rule], facts: Facts) -> Verdict:
    facts.subjects = subjects_of(call)
    parameters = call.tool.schema.get("properties", ())
    names = {name for rule in rules for name, _ in rule.arguments if name in parameters}
    facts.arguments = {name: _subjects_in_parameter(call, name) for name in names}
    return decide(mode, rules, facts)


def subjects_of(call: Call) -> Sequence[Subject]:
    """Return what a call acts on, which the part of a rule in parentheses is matched against."""
    subjects = _subjects_in_arguments(call)
    if call.uri is None:
        return subjects
    return [*subjects, Subject(call.uri, (unquote(call.uri), normal_uri(call.uri)), incidental=True)]


def _subjects_in_parameter(call: Call, name: str) -> Sequence[Subject]:
    tool = call.tool
    value = (tool.defaults | call.arguments).get(name)
    if isinstance(value, bool):
        return [Subject("true" if value else "false")]
    return infer_subjects({name: value}, tool.schema, call.context.root, tool.folder)


def _subjects_in_arguments(call: Call) -> Sequence[Subject]:
    tool, context = call.tool, call.context
    arguments = tool.defaults | call.arguments
    if callable(tool.subject):
        found = tool.subject(arguments, context)
        if isinstance(found, str):
            return [Subject(found)]
        if isinstance(found, Subject):
            return [found]
        return found
    if tool.subject is not None:
        arguments = {tool.subject: arguments.get(tool.subject)}
    return infer_subjects(arguments, tool.schema, context.root, tool.folder)
