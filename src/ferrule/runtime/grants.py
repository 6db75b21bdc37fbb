"""Work out the grant that a call needs, and store the grants that its conversation holds."""

import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ferrule.core.data import digest, without_surrogates
from ferrule.core.masking import mask
from ferrule.core.skill import Skill
from ferrule.core.subject import Subject
from ferrule.core.verdict import Caller, Verdict
from ferrule.policy.grants import CHANGES, OPEN_WORLD, Grant, Scope, taint_sources_of
from ferrule.policy.taint import is_inner_data
from ferrule.runtime.call import Call
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.judge import subjects_of

MAX_SCOPES = 8
MAX_SCOPE_LENGTH = 300
"""A scope has to fit in the label of an answer."""
MAX_GRANTS_PER_RECORD = 200
MAX_ORIGIN_LENGTH = 300
_URL = re.compile(r"(://)(?:\S*@)?([^\s/?#]+)\S*")
"""Only a URL's scheme and host are shown, because its login, path or query may be secret."""


def required_grant(call: Call, verdict: Verdict, server: str) -> Grant:
    """Return the narrowest grant that would cover a call which a server has just judged."""
    tool, skill = call.tool, call.skill
    read_only = tool.flag_value(tool.read_only, call.arguments)
    open_world = tool.flag_value(tool.open_world, call.arguments)
    risks = set(verdict.risks)
    if not read_only:
        risks.add(CHANGES)
    if open_world:
        risks.add(OPEN_WORLD)
    if verdict.every_time:
        risks.add("needs a person every time")
    return Grant(
        source=source_digest(skill, call.context.root),
        skill=skill.name,
        tool=call.name,
        arguments=digest([call.name, call.arguments]),
        scopes=_scopes(call),
        risks=frozenset(risks),
        taint_sources=taint_sources_of(call.record.taint, skill.name, read_only, open_world),
        rule=verdict.rule if verdict.step == "rule" else "",
        origin=without_surrogates(_origin(skill, call.context.root)),
        server=server_for(call.caller.id, server),
    )


def server_for(caller_id: str, server: str) -> str:
    """Return the server that a caller's grants are tied to. The local user is the same person on all."""
    return "" if caller_id == Caller().id else server


def source_digest(skill: Skill, root: Path) -> str:
    """Return the digest that ties a grant to a skill. The grant lapses when this changes."""
    # What a skill that acts as the user may do in one workspace says nothing about another.
    workspace = str(root) if skill.needs_token else ""
    return digest([skill.source, workspace])


def _origin(skill: Skill, root: Path) -> str:
    """Return the workspace, command, URL or file that a skill's grants are for, with no secret in it."""
    if skill.needs_token:
        return f"the workspace {root}"
    text = mask(" ".join(_words_in(skill.source)))
    return _URL.sub(r"\1\2", text)[:MAX_ORIGIN_LENGTH]


def _words_in(source: object) -> list[str]:
    """Return the text in a skill's source. Its tables, such as a server's environment, are left out."""
    if isinstance(source, list):
        return [word for part in source for word in _words_in(part)]
    return [source] if isinstance(source, str) else []


def without_own_taint(call: Call, required: Grant) -> Grant:
    """Return a required grant without the taint that came from the call's own skill, where that is safe.

    Like an allow rule, a grant lets a skill continue after its own results: a browser may click on the page
    that it opened. It does not let a skill send out what it has read with another of its tools.
    """
    taint = call.record.taint
    if any(label.skill != call.skill.name for label in taint):
        return required
    if "private" in required.taint_sources and (not call.tool.imported or any(map(is_inner_data, taint))):
        return required
    return replace(required, taint_sources=frozenset())


async def held_grants(conversation: Conversation, required: Grant) -> list[Grant]:
    """Return a conversation's grants for the skill of a call, and for that exact call."""
    records = conversation.records("grant")
    grants = _decode(await records.get(_key(replace(required, arguments=None))))
    exact = await records.get(_key(required))
    if exact == "granted":  # Ferrule 0.1.0 did not note what had been read, so it counts as nothing.
        return [*grants, replace(required, taint_sources=frozenset())]
    return grants + _decode(exact)


async def hold_grant(conversation: Conversation, grant: Grant) -> None:
    """Add a grant to a conversation."""
    records = conversation.records("grant")
    others = [other for other in _decode(await records.get(_key(grant))) if other != grant]
    grants = [*others, grant][-MAX_GRANTS_PER_RECORD:]
    await records.put(_key(grant), msgspec.json.encode(grants).decode())


def _key(grant: Grant) -> str:
    return grant.arguments or f"skill {grant.skill}"


def _decode(record: str | None) -> list[Grant]:
    if record is None or record == "granted":
        return []
    return msgspec.json.decode(record, type=list[Grant])


def _scopes(call: Call) -> tuple[Scope, ...] | None:
    """Return the folders, hosts or commands that a call acts on, or None if a prompt cannot list them."""
    if not call.tool.subject:
        return None
    subjects = [subject for subject in subjects_of(call) if not subject.incidental]
    if any(subject.opaque for subject in subjects):
        return None
    scopes = tuple(dict.fromkeys(map(_scope, subjects)))
    if len(scopes) > MAX_SCOPES or any(len(scope.text) > MAX_SCOPE_LENGTH for scope in scopes):
        return None
    return scopes


def _scope(subject: Subject) -> Scope:
    if subject.scope or not (subject.is_path and subject.root):
        return Scope(subject.scope or subject.text)
    path = os.path.normpath(os.path.join(subject.root, subject.text))
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return Scope(without_surrogates(folder.replace(os.sep, "/")), is_folder=True)
