"""Track the taint of what a script has read but the model has not, and find calls it cannot affect.

A script that was written in an untainted conversation predates any prompt injection. What it reads later can
choose among its calls and fill in their variables, but it cannot change a literal.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from ferrule.core.approval import Approval
from ferrule.core.context import LogLevel
from ferrule.core.data import Json
from ferrule.core.taint import Taint
from ferrule.core.transform import Route
from ferrule.policy.taint import merge_taint
from ferrule.runtime.call import Call, CallRecord
from ferrule.runtime.callbacks import ClientCallbacks, Reply
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.judge import subjects_of
from ferrule.runtime.locks import Lock


class _View(Conversation):
    """A _View shares another conversation's state, such as grants and locks, except its taint."""

    def __init__(self, outer: Conversation) -> None:
        super().__init__(outer.store, outer.caller, outer.id, outer.is_ordered)
        self.client_name = outer.client_name
        self.outer = outer

    def lock(self, name: str) -> Lock:
        return self.outer.lock(name)

    async def forget(self) -> None:
        await self.outer.forget()


class ScriptConversation(_View):
    """A ScriptConversation is a script's view of its conversation.

    The taint from the script's calls stays here until the host is shown something. It survives `forget`,
    since the script still holds what it has read.
    """

    def __init__(self, outer: Conversation) -> None:
        super().__init__(outer)
        self.seen: Taint = ()
        self._state: dict[str, str] = {}

    def script_state(self) -> dict[str, str]:
        return self._state

    async def taint(self) -> Taint:
        return merge_taint(await self.outer.taint(), self.seen)

    async def add_taint(self, taint: Taint) -> None:
        self.seen = merge_taint(self.seen, taint)

    async def share_taint(self) -> None:
        if self.seen:
            await self.outer.add_taint(self.seen)


class LiteralCallConversation(_View):
    """A LiteralCallConversation is the view for one call of a script that predates any untrusted input.

    If the call's subject is a literal, the call is checked without the script's own untrusted labels.

    Args:
        literals: The call's arguments that are literals at its call site.
    """

    def __init__(self, script: ScriptConversation, call: Call, literals: Json) -> None:
        super().__init__(script)
        self._script = script
        self._call = call
        self._literals = literals

    async def taint(self) -> Taint:
        # A hook or middleware may have changed the arguments, so this is worked out at every check.
        is_proven = await self._call.compute(_is_proven, self._call, self._literals)
        taint = await self._script.taint()
        if not is_proven:
            return taint
        ignored = [label for label in self._script.seen if label.kind == "untrusted"]
        return tuple(label for label in taint if label not in ignored)

    async def add_taint(self, taint: Taint) -> None:
        await self._script.add_taint(taint)

    def script_state(self) -> dict[str, str]:
        return self._script.script_state()

    def for_nested_calls(self) -> Conversation:
        # Literal arguments do not fix where a redirect leads, or what the tool itself calls.
        return self._script

    def for_authorizing(self, route: Route) -> Conversation:
        """Count as literals those that the tool passes on to have its call judged as another tool's.

        For instance, `web_fetch(save_to="a.csv")` has its write judged as `write_file(path="a.csv")`.
        """
        skill, tool, arguments = route
        is_all_literal = self._literals == self._call.arguments
        if tool is self._call.tool or not is_all_literal or not isinstance(arguments, dict):
            return self._script
        literals = {name: value for name, value in arguments.items() if value in self._literals.values()}
        record = CallRecord(arguments)
        call = replace(self._call, name=tool.name, skill=skill, tool=tool, arguments=arguments, record=record)
        return LiteralCallConversation(self._script, call, literals)


def _is_proven(call: Call, literals: Json) -> bool:
    """Return whether the literal arguments alone determine what a call acts on."""
    if literals.keys() == call.arguments.keys():
        return True
    subject, arguments = call.tool.subject, call.record.arguments
    if subject is None:
        return False
    if isinstance(subject, str):
        return bool(literals.get(subject)) and literals[subject] == arguments.get(subject)
    # A subject function can read any argument, so compare its answer for the literals alone with its answer
    # for all the arguments.
    try:
        expected = list(subjects_of(replace(call, arguments=literals)))
        actual = list(subjects_of(replace(call, arguments=arguments)))
    except Exception:
        return False
    if expected != actual or any(subject.opaque for subject in actual):
        return False
    return any(subject.text and not subject.incidental for subject in actual)


class ScriptClient(ClientCallbacks):
    """A ScriptClient connects a script's calls to the host.

    The host must not be shown tainted data unless its conversation is tainted too. So this adds the script's
    taint to the conversation before it asks the host anything, and it withholds the text of logs and progress
    reports once the script is tainted.
    """

    def __init__(self, client: ClientCallbacks, conversation: ScriptConversation) -> None:
        self.sets_policy = client.sets_policy
        self.found_nobody_to_ask = False
        self._client = client
        self._conversation = conversation
        self._progress_count = 0

    def can_forget_taint(self) -> bool:
        # No answer makes a script forget what it has read.
        return not self._conversation.seen and self._client.can_forget_taint()

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        """Pass on a call's progress. MCP requires a figure that only rises, so this counts the reports."""
        self._progress_count += 1
        text = None if self._conversation.seen else _progress_text(done, total, message)
        self._client.progress(self._progress_count, None, text)

    def log(self, message: str, level: LogLevel) -> None:
        if not self._conversation.seen:
            self._client.log(message, level)

    @property
    def headers(self) -> Mapping[str, str]:
        return self._client.headers

    @property
    def capabilities(self) -> Json:
        return self._client.capabilities

    def can_ask(self, capability: str) -> bool:
        return self._client.can_ask(capability)

    async def request(self, method: str, params: Json, key: str | None) -> Json:
        await self._conversation.share_taint()
        return await self._client.request(method, params, key)

    async def approve(self, approval: Approval) -> Reply:
        await self._conversation.share_taint()
        reply = await self._client.approve(approval)
        if reply is None:
            self.found_nobody_to_ask = True
        return reply


def _progress_text(done: float, total: float | None, message: str | None) -> str:
    figures = f"{done:,}" if total is None else f"{done:,} of {total:,}"
    return f"{message} ({figures})" if message else figures
