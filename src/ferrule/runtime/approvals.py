"""Putting a call to a person, now or later, and acting on what they answer."""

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
from ferrule.runtime.callbacks import UNREVIEWED, ClientCallbacks
from ferrule.runtime.conversation import ONE_SHOT, Conversation
from ferrule.runtime.grants import held_grants, hold_grant, need_of, need_to_cover
from ferrule.runtime.judge import subjects_of
from ferrule.runtime.store.approvals import ApprovalStore, Need, Waiting, saved_id
from ferrule.runtime.store.database import Database

Settlement = Answer | Literal["grant"]
"""A person's answer to a call, or `grant` if their answer to an earlier one covers it."""


def refusal(call: Call, verdict: Verdict) -> Refused:
    """Record that a call is denied, and return the error to raise."""
    call.record.verdict = verdict
    return Refused(f"{call.name} is not permitted: {verdict.reason.removesuffix('.')}.")


class TaintedFiles(Protocol):
    """MarkedFiles are the files that were written after untrusted input."""

    def tainted_origins(self, root: str, taint: Taint) -> list[str]:
        """Return the names of those that some marks have come from."""

    def vouch(self, root: str, names: list[str]) -> None: ...


class Approvals:
    """Approvals settle the calls that ask: by a grant, by a person, or by leaving them to wait."""

    def __init__(self) -> None:
        self.store = ApprovalStore()
        self.files: TaintedFiles | None = None
        self._server: object = None
        self._turns: WeakKeyDictionary[ClientCallbacks, asyncio.Lock] = WeakKeyDictionary()

    def open(self, database: Database | None, server: object, files: TaintedFiles | None = None) -> None:
        """Keep approvals in the shared state, or else in the user's store, apart from other servers'."""
        self.files = files
        if database:
            self.store = ApprovalStore(database)
        else:
            self._server = server

    @property
    def server_id(self) -> str:
        """What tells this server's approvals from those of the user's other servers."""
        return digest(self._server)

    async def recall(self, call: Call, verdict: Verdict) -> Settlement | None:
        """Return what people have already said about a call, if anything. Raises `Refused` if it is no."""
        need = need_to_cover(call, await call.compute(need_of, call, verdict))
        answer = await self._take_stored_answers(call, need)
        if answer in ("no", "once", "new_conversation"):
            return _recorded(call, answer)
        call.record.grant = await self._name_grants(call, need)
        if call.record.grant is None:
            return None
        if answer:
            return _recorded(call, answer)
        call.record.approval = call.record.approval or "grant"
        return "grant"

    async def ask(self, call: Call, verdict: Verdict) -> Settlement:
        """Put a call to a person, and act on the answer. Raises `Refused` if it is no, or has to wait."""
        # One client's calls ask in turn, so that an answer can cover those that are queued behind it.
        turn = self._turns.setdefault(call.client, asyncio.Lock())
        async with call.paused(), turn:
            if settlement := await self.recall(call, verdict):
                return settlement
            need = await call.compute(need_of, call, verdict)
            approval = await call.compute(approval_for, call, verdict, need)
            answer = await self._put_to_person(call, approval)
            if answer is None:
                raise await self._leave_waiting(call, verdict, approval, need)
            call.record.is_unreviewed = answer is UNREVIEWED
            if answer in SAVED_ANSWERS:
                answer = await self._save(call, answer, need)
            await _apply(call, answer, need)
        return _recorded(call, answer)

    async def _put_to_person(self, call: Call, approval: Approval) -> Answer | None:
        """Ask, with an offer to trust the marked files that are the reason. Only this machine's user can."""
        if self.files is None or "new_conversation" not in approval.choices or call.caller.id != Caller().id:
            return await call.client.approve(approval)
        root = str(call.context.root)
        names = self.files.tainted_origins(root, call.record.taint)
        if names:
            label = printable(f"Yes, once, and trust {', '.join(names)} in later conversations")
            approval = replace(approval, choices={**approval.choices, "trust": label})
        answer = await call.client.approve(approval)
        if answer != "trust":
            return answer
        await asyncio.to_thread(self.files.vouch, root, names)
        return "once"

    async def explain(self, call: Call, verdict: Verdict) -> Verdict:
        """Return the verdict on a call once grants are counted. It uses up no answer."""
        if verdict.effect != "ask":
            return verdict
        grants = await self._name_grants(
            call, need_to_cover(call, await call.compute(need_of, call, verdict))
        )
        if grants is None:
            return verdict
        return Verdict("allow", f"it is covered by {grants}", "grant")

    async def hand_over(self, conversation: Conversation) -> None:
        """Let the same client make a waiting call again in its next conversation, since this one is over."""
        try:
            await self.store.move(self._conversation_key(conversation), self._client_key(conversation))
        except ToolError as error:
            log.warning("A waiting approval ends with its conversation: %s", error)

    async def _name_grants(self, call: Call, need: Grant) -> str | None:
        """Name the grants that cover a call, if any do."""
        try:
            saved = await self.store.saved_for(call.caller.id, need)
        except ToolError as error:
            log.warning("Saved grants are left out: %s", error)
            saved = []
        standing = {"", *(grant.saved_as for grant in saved)}
        held = [grant for grant in await held_grants(call.conversation, need) if grant.saved_as in standing]
        names = []
        for grant in covering(saved + held, need):
            kind = f"the saved grant {grant.saved_as}" if grant.saved_as else "this conversation's grant"
            names.append(f"{kind} for {describe_grant(grant)}")
        return " and ".join(names) or None

    async def _take_stored_answers(self, call: Call, need: Grant) -> Answer | None:
        """Act on what people have answered for this conversation, and return the answer to this call."""
        try:
            answers = await self.store.answered(self._conversation_key(call.conversation))
            if call.conversation.client_name is not None:
                inherited = await self.store.answered(self._client_key(call.conversation))
                answers += [stored for stored in inherited if stored.need.grant.arguments == need.arguments]
        except ToolError as error:
            log.warning("Stored answers are left out: %s", error)
            return None
        for stored in answers:
            asked = stored.need.grant
            is_same_call = (asked.source, asked.arguments) == (need.source, need.arguments)
            if stored.answer in ("no", "once") and not is_same_call:
                continue
            if not await self.store.take(stored.id):
                continue
            if stored.answer == "new_conversation":
                # The person has not vouched for anything that was read after they were asked.
                has_read_since = await call.conversation.last_untrusted_at() > stored.need.asked_at
                if set(call.record.taint) <= set(stored.need.taint) and not has_read_since:
                    await call.conversation.forget()
                    return stored.answer
                continue
            if stored.answer == "once" and stored.need.definition != _definition(call):
                continue
            await _apply(call, stored.answer, asked)
            if is_same_call and (stored.answer == "no" or covering([grant_for("once", asked)], need)):
                return stored.answer
        return None

    async def _leave_waiting(self, call: Call, verdict: Verdict, approval: Approval, need: Grant) -> Refused:
        """Store an approval that nobody can be asked for now, and return the error to raise."""
        message = f"{call.name} needs approval, and there is nobody to ask: {approval.reason}."
        caller = call.caller
        root = str(call.context.root)
        waiting = Waiting(approval, caller.id, caller.name, root, time.time(), self.server_id)
        outlives_process = self.store.is_shared_state or call.conversation.id == ONE_SHOT
        try:
            id = await self.store.add(
                self._conversation_key(call.conversation),
                waiting,
                Need(need, call.record.taint, waiting.added, _definition(call)),
                outlives_process,
            )
        except ToolError as error:
            log.warning("A call of %s cannot wait for approval: %s", call.name, error)
            return Refused(f"{message} It cannot wait for an answer either, and the log says why.")
        command = f"ferrule approve {id}"
        if self.store.is_shared_state:
            command += " --state STATE"
        if caller.id == Caller().id:
            message += f" Ask the user to run `{command}` in a terminal, and then make the same call again."
            if call.client.sets_policy and not verdict.every_time:
                message += " " + await call.compute(_remedy, call, verdict)
        else:
            message += (
                f" Ask the user to have the server's operator run `{command}`,"
                " and then make the same call again."
            )
        return ApprovalNeeded(message, replace(approval, id=id))

    async def _save(self, call: Call, answer: Answer, need: Grant) -> Answer:
        """Save a grant, and return the answer that has taken effect."""
        try:
            await self.store.save(call.caller.id, saved_grant_for(answer, need))
        except ToolError as error:
            log.warning("The grant for %s holds only for this conversation: %s", call.name, error)
            return "tool" if answer == "tool_always" else "skill"
        return answer

    def _conversation_key(self, conversation: Conversation) -> str:
        return digest([self._server, conversation.key])

    def _client_key(self, conversation: Conversation) -> str:
        return digest([self._server, conversation.caller.id, conversation.client_name])


async def _apply(call: Call, answer: Answer, need: Grant) -> None:
    """Give an answer its effect on the conversation."""
    if answer == "new_conversation":
        await call.conversation.forget()
    elif answer in ("conversation", "tool", "skill"):
        await hold_grant(call.conversation, grant_for(answer, need))
    elif answer in SAVED_ANSWERS and need.taint_sources:
        # The saved grant leaves out what this conversation has read. Revoking it ends this one too.
        saved_as = saved_id(call.caller.id, saved_grant_for(answer, need))
        await hold_grant(call.conversation, replace(grant_for(answer, need), saved_as=saved_as))


def _definition(call: Call) -> str:
    """The schema holds the defaults, which an approval's arguments leave out."""
    return digest([call.tool.description, call.tool.schema])


def _recorded(call: Call, answer: Answer) -> Answer:
    call.record.approval = answer
    if answer == "no":
        raise Refused(f"The user did not approve this call of {call.name}.")
    return answer


def _remedy(call: Call, verdict: Verdict) -> str:
    """Name the rule or flag that would let a call run unasked."""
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
