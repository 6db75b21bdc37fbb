"""One call on its way through the pipeline. To its tool it is the `Context`."""

from collections.abc import Awaitable, Coroutine, Generator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args
from urllib.parse import unquote

from ferrule.core.context import LogLevel, Record
from ferrule.core.data import Json, to_data
from ferrule.core.errors import Refused, ToolError
from ferrule.core.masking import mask
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.subject import Subject
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Mode, Verdict
from ferrule.policy.rules import Rule
from ferrule.policy.subjects import infer_subjects
from ferrule.policy.taint import Marks, is_tainted
from ferrule.runtime.approvals import permit
from ferrule.runtime.callbacks import Host
from ferrule.runtime.scheduler import Turn

if TYPE_CHECKING:
    from ferrule.runtime.session import Session

T = TypeVar("T")
ONE_SHOT = "command-line"
"""The id of a conversation that a command holds for one call."""


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


_DONE = _Done()


def _number(value: float) -> float:
    """One that JSON can carry, which numpy's are not."""
    return value if type(value) is int else float(value)


class Call:
    """Hooks get one of these: `name`, `arguments`, `tool`, `skill`, and all that a `Context` has."""

    cancelled = False
    verdict = Verdict("deny", "the call was not judged")
    marks: Marks = ()
    """The conversation's, when the call was judged."""
    turn: Turn | None = None
    saw_untrusted = False
    """A tool that this one called gave an untrusted result."""
    new_marks: Marks = ()
    """Those that its result added."""
    approval: str | None = None
    """What the person answered, or `grant` if an earlier answer covered it."""
    uri: str | None = None
    """That of the resource which it reads."""
    task: str | None = None
    """The id of its task, once it is queued."""

    def __init__(
        self, session: "Session", skill: Skill, tool: Tool, arguments: Any, host: Host, parent: "Call | None"
    ) -> None:
        self.session = session
        self.skill = skill
        self.tool = tool
        self.name = tool.name
        self.arguments: Json = arguments
        self.host = host
        self.parent = parent

    @property
    def was_judged(self) -> bool:
        return self.verdict is not Call.verdict

    @property
    def root(self) -> Path:
        return self.session.runtime.root

    @property
    def mode(self) -> Mode:
        return self.session.runtime.policy.mode

    @property
    def caller(self) -> Caller:
        return self.session.caller

    @property
    def conversation(self) -> str:
        return self.session.id

    @property
    def is_one_shot(self) -> bool:
        return self.session.id == ONE_SHOT

    @property
    def tainted(self) -> bool:
        return self.saw_untrusted or is_tainted(self.marks)

    @property
    def state(self) -> Any:
        opened = self.session.runtime.opened.get(self.skill.name)
        return opened and opened.state

    @property
    def database(self) -> str | None:
        return self.session.runtime.state.url

    @property
    def files_read(self) -> Record:
        return self.records("file")

    def records(self, kind: str) -> Record:
        return self.session.records(kind)

    def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> Awaitable[None]:
        if not self.cancelled:
            self.session.runtime.starter.soon(
                self.host.progress, _number(done), total and _number(total), message and mask(message)
            )
        return _DONE

    def log(self, message: str, level: LogLevel = "info") -> Awaitable[None]:
        if level not in get_args(LogLevel):
            raise ValueError(f"A log level is one of {', '.join(get_args(LogLevel))}.")
        if not self.cancelled:
            self.session.runtime.starter.soon(self.host.log, mask(str(message)), level)
        return _DONE

    def address(self, uri: str) -> str:
        return self.session.runtime.catalog.addresses.address(self.skill, uri)

    def can_ask(self, capability: str = "elicitation") -> bool:
        return self.host.can_ask(capability)

    async def ask(self, message: str, answer: Any = str, *, key: str | None = None) -> Any:
        from ferrule.runtime.forms import Form

        form = Form(answer)
        params = {"message": message, "requestedSchema": form.schema}
        return form.read(await self.request("elicitation/create", params, key=key))

    async def request(self, method: str, params: Json | None = None, *, key: str | None = None) -> Json:
        async with self.aside():
            return await self.host.request(method, params or {}, key)

    async def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Result:
        result = await self.session.call_within(self, tool, arguments)
        self.saw_untrusted |= result.untrusted
        return result

    async def authorize(self, arguments: Mapping[str, Any], tool: str | None = None) -> None:
        if tool:
            other = self.session.begin(tool, to_data(arguments), self.host, self)
        else:
            other = Call(self.session, self.skill, self.tool, to_data(arguments), self.host, self)
        other.arguments = other.tool.validator.accept(other.arguments)
        try:
            await permit(other)
        except Refused:
            if self.session.runtime.audit:
                self.session.runtime.audit.record_refusal(other)
            raise

    def rules(self, tool: str | None = None) -> tuple[Rule, ...]:
        return self.session.rules(tool or self.name)

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.cancelled:
            coroutine.close()
            raise ToolError("The call was cancelled.")
        return self.session.runtime.wait(coroutine)

    def aside(self) -> AbstractAsyncContextManager[None]:
        """Hold no lock, and stop the timeout's clock, while a person decides."""
        if self.turn:
            return self.turn.aside()
        return self.parent.aside() if self.parent else nullcontext()

    def subjects(self) -> Sequence[Subject]:
        if self.uri is None:
            return self._own_subjects()
        return [*self._own_subjects(), Subject(self.uri, (unquote(self.uri),), incidental=True)]

    def _own_subjects(self) -> Sequence[Subject]:
        tool, arguments = self.tool, self.tool.defaults | self.arguments
        if not callable(tool.subject):
            own = arguments if tool.subject is None else {tool.subject: arguments.get(tool.subject)}
            return infer_subjects(own, tool.schema, self.root, tool.folder)
        found = tool.subject(arguments, self)
        if isinstance(found, str):
            return [Subject(found)]
        return [found] if isinstance(found, Subject) else found
