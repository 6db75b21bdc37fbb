"""Gather what each view of the console shows to one viewer, and do what its buttons ask."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from ferrule.core.approval import Answer
from ferrule.core.content import Image, Link, Part, text_of
from ferrule.core.data import Json
from ferrule.core.errors import NotFound, ToolError
from ferrule.core.masking import mask
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.ext.audit import Entry
from ferrule.ext.console.calls import RecentCalls
from ferrule.ext.console.fields import arguments_from, fields_of
from ferrule.ext.console.login import Viewer
from ferrule.mcp.protocol.objects import estimated_tokens
from ferrule.runtime.grants import source_digest
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session
from ferrule.runtime.store.approvals import SavedGrant, WaitingApproval

MAX_ROWS = 100
MAX_CONVERSATIONS = 20
MAX_SHOWN_CHARACTERS = 100_000
_TRUST_FLAGS = ("untrusted", "private", "open_world")
Form = Mapping[str, str]


class Views:
    """Each public method of Views takes a query or a form, and returns the values for a template."""

    def __init__(self, runtime: BaseRuntime, recent_calls: RecentCalls, viewer: Viewer) -> None:
        self._runtime = runtime
        self._recent_calls = recent_calls
        self._viewer = viewer

    async def approvals(self, form: Form) -> Json:
        return {"waiting": await self._waiting(), "grants": await self._grants()}

    async def answer(self, form: Form) -> Json:
        id = form.get("id", "")
        if not any(waiting.approval.id == id for waiting in await self._waiting()):
            raise NotFound("That approval is not waiting any more.")
        answer = cast(Answer, form.get("answer", ""))
        approval = (await self._runtime.approvals.answer(id, answer)).approval
        if answer == "no":
            return {"message": f"Refused {approval.tool}."}
        if answer == "new_conversation":
            return {"message": "The conversation's taint is cleared at its next call, unless it reads more."}
        return {"message": f"Approved {approval.tool}. It runs when the call is made again."}

    async def revoke(self, form: Form) -> Json:
        id = form.get("id", "")
        if not any(saved.id == id for saved in await self._grants()):
            raise NotFound("That grant is not saved any more.")
        revoked = await self._runtime.approvals.revoke(id)
        return {"message": f"Revoked the grant for {revoked.description}."}

    async def sources(self, form: Form) -> Json:
        await self._runtime.refresh_tools(self._viewer.caller)
        sources = [self._source(skill) for skill in self._runtime.skills.values()]
        return {"sources": [source for source in sources if source["tools"] or self._viewer.is_operator]}

    async def calls(self, form: Form) -> Json:
        entries = [
            entry for entry in await self._recent_calls.newest_first() if self._viewer.sees(entry.caller)
        ]
        words = form.get("filter", "").lower().split()
        matching = [entry for entry in entries if all(word in _searched_text(entry) for word in words)]
        return {
            "calls": matching[:MAX_ROWS],
            "total": len(matching),
            "is_filtered": bool(words),
            "has_audit": bool(self._recent_calls.audit_path),
            "conversations": await self._tainted_conversations(matching),
        }

    async def try_tool(self, form: Form) -> Json:
        await self._runtime.refresh_tools(self._viewer.caller)
        tools = sorted(self._offered_tools(), key=lambda tool: tool.name)
        if not tools:
            return {"names": [], "tool": None, "fields": []}
        chosen = next((tool for tool in tools if tool.name == form.get("tool")), tools[0])
        return {
            "names": [tool.name for tool in tools],
            "tool": _tool_summary(chosen),
            "fields": fields_of(chosen.schema),
        }

    async def verdict(self, form: Form) -> Json:
        await self._runtime.refresh_tools(self._viewer.caller)
        try:
            return {"verdict": await self._session().explain(*self._call_from(form))}
        except ToolError as error:
            return {"problem": mask(str(error))}

    async def run(self, form: Form) -> Json:
        await self._runtime.refresh_tools(self._viewer.caller)
        result = (await self._session().call(*self._call_from(form))).whole
        return {
            "is_error": result.is_error,
            "is_refused": result.refused,
            "flags": [flag for flag in ("untrusted", "private") if getattr(result, flag)],
            "approval": result.approval,
            "parts": [_shown_part(part) for part in result.content],
        }

    async def _waiting(self) -> list[WaitingApproval]:
        viewer = self._viewer
        here = str(self._runtime.root), self._runtime.dispatcher.pipeline.approvals.server_id
        return [
            waiting
            for waiting in await self._runtime.approvals.waiting()
            if viewer.owns_machine or (viewer.sees(waiting.caller) and (waiting.root, waiting.server) == here)
        ]

    async def _grants(self) -> list[SavedGrant]:
        viewer = self._viewer
        return [
            saved
            for saved in await self._runtime.approvals.grants()
            if viewer.owns_machine or (viewer.sees(saved.caller) and self._holds_here(saved))
        ]

    def _holds_here(self, saved: SavedGrant) -> bool:
        runtime, grant = self._runtime, saved.grant
        skill = runtime.skills.get(grant.skill)
        if skill is None or grant.server != runtime.grant_server:
            return False
        # One config can run several servers, whose sources differ by their environment.
        return grant.source == source_digest(skill, runtime.root)

    def _source(self, skill: Skill) -> Json:
        tools = [tool for tool in skill.tools.values() if self._is_offered(tool)]
        state = "running"
        error = skill.failure
        if skill.upstream:
            status = skill.upstream.status()
            state = status.state
            error = status.error or error
        problems = [mask(problem) for problem in dict.fromkeys([error, *skill.problems]) if problem]
        return {
            "name": skill.name,
            "description": skill.description,
            "state": "failed" if skill.failure else state,
            # A server's error output may hold what another caller has sent it.
            "problems": problems if self._viewer.is_operator else [],
            "confinement": skill.confinement,
            "flags": _flags(tools),
            "tokens": estimated_tokens(tools),
            "tools": [_tool_summary(tool) for tool in tools],
        }

    async def _tainted_conversations(self, entries: list[Entry]) -> list[Json]:
        """Return conversations with their taint: from the store, or for another process, from the audit."""
        latest: dict[tuple[str, str], Entry] = {}
        for entry in entries:
            if entry.taint or entry.untrusted or entry.private:
                latest.setdefault((entry.caller, entry.conversation), entry)
        conversations = []
        for entry in list(latest.values())[:MAX_CONVERSATIONS]:
            taint = await self._runtime.session(caller=entry.caller, id=entry.conversation).taint()
            conversations.append({"last_call": entry, "taint": taint or entry.taint, "is_known": bool(taint)})
        return conversations

    def _offered_tools(self) -> list[Tool]:
        return [tool for tool in self._runtime.catalog.tool_list if self._is_offered(tool)]

    def _is_offered(self, tool: Tool) -> bool:
        return self._runtime.catalog.offers(tool, self._viewer.caller)

    def _session(self) -> Session:
        return self._runtime.session(caller=self._viewer.caller, id="console")

    def _call_from(self, form: Form) -> tuple[str, Json]:
        entry = self._runtime.catalog.tools.get(form.get("tool", ""))
        if entry is None or not self._is_offered(entry.item):
            raise NotFound("That tool is not offered any more.")
        typed = {key.removeprefix("."): text for key, text in form.items() if key.startswith(".")}
        return entry.item.name, arguments_from(fields_of(entry.item.schema), typed)


def _tool_summary(tool: Tool) -> Json:
    access = "may write"
    if isinstance(tool.read_only, bool):
        access = "reads" if tool.read_only else "writes"
    return {"name": tool.name, "description": tool.description, "access": access, "flags": _flags([tool])}


def _flags(tools: list[Tool]) -> list[str]:
    return [flag.replace("_", " ") for flag in _TRUST_FLAGS if any(getattr(tool, flag) for tool in tools)]


def _searched_text(entry: Entry) -> str:
    fields: list[Any] = [entry.tool, entry.caller, entry.caller_name, entry.conversation, entry.outcome]
    return msgspec.json.encode([*fields, entry.verdict, entry.arguments]).decode().lower()


def _shown_part(part: Part) -> Json:
    if isinstance(part, Image) and part.mime_type in Image.COMMON_TYPES:
        return {"image": f"data:{part.mime_type};base64,{b64encode(part.data).decode()}"}
    if isinstance(part, Link):
        return {"text": f"{part.name}: {part.uri}"}
    text = text_of(part)
    if text is None:
        return {"text": f"({type(part).__name__.lower()} content, which the console does not show)"}
    if len(text) > MAX_SHOWN_CHARACTERS:
        text = f"{text[:MAX_SHOWN_CHARACTERS]}\n({len(text) - MAX_SHOWN_CHARACTERS:,} more characters)"
    return {"text": text}
