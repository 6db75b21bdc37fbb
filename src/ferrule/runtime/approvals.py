"""Ask a person to approve a call, now or later, and act on the answer."""

import asyncio
import time
from typing import Literal, Protocol
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ferrule.core.approval import Answer, Approval, ApprovalNeeded
from ferrule.core.data import digest, preview
from ferrule.core.errors import Refused, ToolError
from ferrule.core.masking import log
from ferrule.core.taint import Taint
from ferrule.core.verdict import Caller, Verdict
from ferrule.policy.globs import escape
from ferrule.policy.grants import SAVED_ANSWERS, Grant, covering, describe_grant, grant_for, saved_grant_for
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.runtime.approval_prompt import approval_for, printable
from ferrule.runtime.call import Call
from ferrule.runtime.callbacks import ClientCallbacks, Reply
from ferrule.runtime.conversation import ONE_SHOT, Conversation
from ferrule.runtime.grants import held_grants, hold_grant, required_grant, without_own_taint
from ferrule.runtime.judge import subjects_of
from ferrule.runtime.store.approvals import ApprovalStore, AskedCall, StoredAnswer, WaitingApproval, saved_id
from ferrule.runtime.store.database import Database
from ferrule.system.threads import in_thread

Settlement = Answer | Literal["grant"]
"""A Settlement is a person's answer to a call, or `grant` if their answer to an earlier call covers it."""


def refusal(call: Call, verdict: Verdict) -> Refused:
    """Record that a call is denied, and return the error to raise."""
    call.record.verdict = verdict
    return Refused(f"{call.name} is not permitted: {verdict.reason.removesuffix('.')}.")


class TaintedFiles(Protocol):
    """TaintedFiles are the files that were written after untrusted input."""

    def tainted_origins(self, root: str, taint: Taint) -> list[str]:
        """Return the names of the files that some taint labels came from."""

    def trust_files(self, root: str, names: list[str]) -> None:
        """Record that the user trusts some files."""


class Approvals:
    """Approvals settles each call whose verdict is `ask`: by a grant, by a person, or by storing it."""

    def __init__(self) -> None:
        self.store = ApprovalStore()
        self.files: TaintedFiles | None = None
        self._server: object = None
        self._grant_server = ""
        self._prompt_locks: WeakKeyDictionary[ClientCallbacks, asyncio.Lock] = WeakKeyDictionary()

    def open(
        self, database: Database | None, grant_server: str, sources: object, files: TaintedFiles | None = None
    ) -> None:
        """Keep approvals in the shared state, or else in the user's store, apart from other servers'."""
        self.files = files
        self._grant_server = grant_server
        if database:
            self.store = ApprovalStore(database)
        else:
            self._server = [grant_server, sources]

    @property
    def server_id(self) -> str:
        """Return the id that tells this server's approvals from those of the user's other servers."""
        return digest(self._server)

    async def recall(self, call: Call, verdict: Verdict) -> Settlement | None:
        """Return what people have already said about a call, if anything. Raises `Refused` if it is no."""
        required = without_own_taint(call, await self._required_grant(call, verdict))
        answer = await self._take_stored_answers(call, required)
        if answer in ("no", "once", "new_conversation"):
            return _recorded(call, answer)
        call.record.grant = await self._describe_covering_grants(call, required)
        if call.record.grant is None:
            return None
        if answer:
            return _recorded(call, answer)
        call.record.approval = call.record.approval or "grant"
        return "grant"

    async def ask(self, call: Call, verdict: Verdict) -> Settlement:
        """Ask a person, and act on the answer. Raises `Refused` if it is no, or if nobody can be asked."""
        # A client gets one prompt at a time, so that an answer can cover the calls queued behind it.
        prompt_lock = self._prompt_locks.setdefault(call.client, asyncio.Lock())
        async with call.paused(), prompt_lock:
            settlement = await self.recall(call, verdict)
            if settlement:
                return settlement
            required = await self._required_grant(call, verdict)
            approval = await call.compute(approval_for, call, verdict, required)
            reply = await self._prompt(call, approval)
            if reply is None:
                raise await self._leave_waiting(call, verdict, approval, required)
            call.record.is_unreviewed = reply is True
            answer: Answer = "once" if reply is True else reply
            if answer in SAVED_ANSWERS:
                answer = await self._save(call, answer, required)
            await _apply(call, answer, required)
        return _recorded(call, answer)

    async def _prompt(self, call: Call, approval: Approval) -> Reply:
        """Ask the client. If tainted files are the reason, offer this machine's user to trust them."""
        if self.files is None or not approval.tainted or not _is_local_user(call):
            return await call.client.approve(approval)
        root = str(call.context.root)
        names = self.files.tainted_origins(root, call.record.taint)
        if names:
            label = printable(f"Yes, once, and trust {', '.join(names)} in later conversations")
            approval = replace(approval, choices={**approval.choices, "trust": label})
        reply = await call.client.approve(approval)
        if reply != "trust":
            return reply
        await in_thread(self.files.trust_files, root, names)
        return "once"

    async def explain(self, call: Call, verdict: Verdict) -> Verdict:
        """Return the verdict on a call once grants are counted. It uses up no answer."""
        if verdict.effect != "ask":
            return verdict
        required = await self._required_grant(call, verdict)
        grants = await self._describe_covering_grants(call, without_own_taint(call, required))
        if grants is None:
            return verdict
        return Verdict("allow", f"it is covered by {grants}", "grant")

    async def hand_over(self, conversation: Conversation) -> None:
        """Let the same client make a waiting call again in its next conversation, since this one is over."""
        try:
            await self.store.move(self.conversation_key(conversation), self.client_key(conversation))
        except ToolError as error:
            log.warning("A waiting approval ends with its conversation: %s", error)

    def conversation_key(self, conversation: Conversation) -> str:
        """Return the key under which a conversation's approvals are stored."""
        return digest([self._server, conversation.key])

    def client_key(self, conversation: Conversation) -> str:
        """Return the key that all conversations of one caller and one MCP client share."""
        return digest([self._server, conversation.caller.id, conversation.client_name])

    async def _required_grant(self, call: Call, verdict: Verdict) -> Grant:
        return await call.compute(required_grant, call, verdict, self._grant_server)

    async def _describe_covering_grants(self, call: Call, required: Grant) -> str | None:
        """Return a description of the grants that cover a call, or None if it is not covered."""
        try:
            saved = await self.store.saved_for(call.caller.id, required)
        except ToolError as error:
            log.warning("Saved grants are left out: %s", error)
            saved = []
        saved_ids = {grant.saved_as for grant in saved}
        held = []
        for grant in await held_grants(call.conversation, required):
            is_revoked = grant.saved_as and grant.saved_as not in saved_ids
            if not is_revoked:
                held.append(grant)
        names = []
        for grant in covering(saved + held, required):
            kind = f"the saved grant {grant.saved_as}" if grant.saved_as else "this conversation's grant"
            names.append(f"{kind} for {describe_grant(grant)}")
        return " and ".join(names) or None

    async def _take_stored_answers(self, call: Call, required: Grant) -> Answer | None:
        """Act on what people have answered for this conversation, and return the answer to this call."""
        for stored in await self._stored_answers(call.conversation, required):
            offered = stored.asked.grant
            is_same_call = (offered.source, offered.arguments) == (required.source, required.arguments)
            if stored.answer in ("no", "once") and not is_same_call:
                continue
            if not await self.store.take(stored.id):
                continue
            if stored.answer == "new_conversation":
                if not await _has_read_more_since(call, stored.asked):
                    await call.conversation.forget()
                    return stored.answer
                continue
            if stored.answer == "once" and stored.asked.definition != _definition(call):
                continue
            await _apply(call, stored.answer, offered)
            if is_same_call and (stored.answer == "no" or covering([grant_for("once", offered)], required)):
                return stored.answer
        return None

    async def _stored_answers(self, conversation: Conversation, required: Grant) -> list[StoredAnswer]:
        """Return a conversation's unused answers, and those to this call in its client's earlier ones."""
        try:
            answers = await self.store.answered(self.conversation_key(conversation))
            if conversation.client_name is not None:
                inherited = await self.store.answered(self.client_key(conversation))
                answers += [
                    stored for stored in inherited if stored.asked.grant.arguments == required.arguments
                ]
        except ToolError as error:
            log.warning("Stored answers are left out: %s", error)
            return []
        return answers

    async def _leave_waiting(
        self, call: Call, verdict: Verdict, approval: Approval, required: Grant
    ) -> Refused:
        """Store an approval that nobody can be asked for now, and return the error to raise."""
        message = f"{call.name} needs approval, and there is nobody to ask: {approval.reason}."
        caller = call.caller
        root = str(call.context.root)
        waiting = WaitingApproval(approval, caller.id, caller.name, root, time.time(), self.server_id)
        is_shared_state = self.store.database.is_shared_state
        outlives_process = is_shared_state or call.conversation.id == ONE_SHOT
        try:
            id = await self.store.add(
                self.conversation_key(call.conversation),
                waiting,
                AskedCall(required, call.record.taint, waiting.added, _definition(call)),
                outlives_process,
            )
        except ToolError as error:
            log.warning("A call of %s cannot wait for approval: %s", call.name, error)
            return Refused(f"{message} It cannot wait for an answer either, and the log says why.")
        command = f"ferrule approve {id}"
        if is_shared_state:
            command += " --state STATE"
        if _is_local_user(call):
            message += f" Ask the user to run `{command}` in a terminal, and then make the same call again."
            if call.client.sets_policy and not verdict.every_time:
                message += " " + await call.compute(_remedy, call, verdict)
        else:
            advice = f"have the server's operator run `{command}`"
            if call.client.headers:  # The call came over HTTP, and every HTTP server has a console.
                advice = f"answer it at /console on this server, or to {advice}"
            message += f" Ask the user to {advice}, and then make the same call again."
        return ApprovalNeeded(message, replace(approval, id=id))

    async def _save(self, call: Call, answer: Answer, required: Grant) -> Answer:
        """Save a grant, and return the answer that has taken effect."""
        try:
            await self.store.save(call.caller.id, saved_grant_for(answer, required))
        except ToolError as error:
            log.warning("The grant for %s holds only for this conversation: %s", call.name, error)
            return "tool" if answer == "tool_always" else "skill"
        return answer


def _is_local_user(call: Call) -> bool:
    return call.caller.id == Caller().id


async def _has_read_more_since(call: Call, asked: AskedCall) -> bool:
    """Return whether the conversation has read something that the person was not asked to forget."""
    has_new_labels = not set(call.record.taint) <= set(asked.taint)
    return has_new_labels or await call.conversation.last_untrusted_at() > asked.asked_at


async def _apply(call: Call, answer: Answer, required: Grant) -> None:
    """Apply an answer to the conversation."""
    if answer == "new_conversation":
        await call.conversation.forget()
    elif answer in ("conversation", "tool", "skill"):
        await hold_grant(call.conversation, grant_for(answer, required))
    elif answer in SAVED_ANSWERS and required.taint_sources:
        # The saved grant leaves out what this conversation has read. Revoking it ends this one too.
        saved_as = saved_id(call.caller.id, saved_grant_for(answer, required))
        await hold_grant(call.conversation, replace(grant_for(answer, required), saved_as=saved_as))


def _definition(call: Call) -> str:
    """Return a digest of the tool. Its schema holds the defaults, which an approval's arguments omit."""
    return digest([call.tool.description, call.tool.schema])


def _recorded(call: Call, answer: Answer) -> Answer:
    """Record an answer for the audit, and return it. Raises `Refused` if it is no."""
    call.record.approval = answer
    if answer == "no":
        raise Refused(f"The user did not approve this call of {call.name}.")
    return answer


def _remedy(call: Call, verdict: Verdict) -> str:
    """Return advice that names the rule or flag that would let a call run without approval."""
    from shlex import quote

    if verdict.step == "rule":
        return f"To allow it, the user can remove the rule {quote(verdict.rule)}."
    kind: RuleKind = "allow_tainted" if verdict.step == "taint" else "allow"
    rules = _narrowest_rules(call)
    flags = " ".join(f"{flag_for(kind)} {quote(rule)}" for rule in rules)
    return f"To allow it, the user can pass {flags}, or set {kind}={preview(rules, 1000)} in the policy."


def _narrowest_rules(call: Call) -> list[str]:
    if call.tool.subject:
        subjects = [subject for subject in subjects_of(call) if not subject.incidental]
        are_readable = all(0 < len(subject.text) < 200 and not subject.opaque for subject in subjects)
        if 0 < len(subjects) < 5 and are_readable:
            return [f"{call.name}({escape(subject.text)})" for subject in subjects]
    return [call.name]
