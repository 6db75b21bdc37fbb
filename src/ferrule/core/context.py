"""What a tool can see and do while it runs."""

from collections.abc import Awaitable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, overload

from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.core.verdict import Caller, Mode
from ferrule.policy.rules import Rule

T = TypeVar("T")
LogLevel = Literal["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]


class Record(Protocol):
    """Strings by key, kept for one conversation. An entry that is long unused may be forgotten."""

    async def get(self, key: str) -> str | None: ...

    async def put(self, key: str, value: str) -> None: ...


class Context(Protocol):
    """A tool gets its call's context through a parameter of this type, which the model never sees."""

    name: str
    """The name of the tool."""

    cancelled: bool
    """The caller gave up, or time ran out. A long blocking tool should poll this."""

    @property
    def root(self) -> Path:
        """The workspace folder, with links resolved."""

    @property
    def mode(self) -> Mode: ...

    @property
    def caller(self) -> Caller: ...

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP request's headers but for `Authorization`, by their names in lower case, or else none."""

    @property
    def conversation(self) -> str:
        """The session's id."""

    @property
    def is_one_shot(self) -> bool:
        """The conversation is this one call, as under `ferrule call`."""

    @property
    def tainted(self) -> bool:
        """Whether the conversation has had untrusted input."""

    @property
    def approved(self) -> bool:
        """Whether a person was shown this very call and approved it. A rule, mode or grant does not count.

        Nor does an approval that was judged without the untrusted input which the call holds.
        """

    @property
    def reviewed(self) -> bool:
        """Whether it was `approved` by a choice among the prompt's answers, and not by a function's True."""

    @property
    def shared_folders(self) -> list[str]:
        """The `shared_folders` of all the runtime's skills."""

    @property
    def state(self) -> Any:
        """What the skill's lifespan yielded."""

    @property
    def database(self) -> str | None:
        """The URL of the PostgreSQL database that replicas share, if there is one."""

    @property
    def files_read(self) -> Record:
        """A fingerprint for each file that this conversation has read, by path."""

    def records(self, kind: str) -> Record:
        """A place for a skill's own notes about this conversation."""

    def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> Awaitable[None]:
        """Report progress, from any thread. Like `log`, it needs no `await`, and allows one."""

    def log(self, message: str, level: LogLevel = "info") -> Awaitable[None]:
        """Send a line, with secrets masked, to the host's log, from any thread."""

    def address(self, uri: str) -> str:
        """The URI at which hosts read a resource of an imported server, should another offer the same."""

    @property
    def capabilities(self) -> Json:
        """The host's capabilities, as MCP spells them."""

    def can_ask(self, capability: str = "elicitation") -> bool:
        """Whether the host takes questions of a kind: `elicitation`, `sampling` or `roots`."""

    @overload
    async def ask(self, message: str, answer: type[T], *, key: str | None = None) -> T: ...

    @overload
    async def ask(self, message: str, answer: Any = str, *, key: str | None = None) -> Any: ...

    async def ask(self, message: str, answer: Any = str, *, key: str | None = None) -> Any:
        """Ask the user for a value of a type, or of a JSON Schema. Raises `Unanswered` if they decline."""

    async def request(self, method: str, params: Json | None = None, *, key: str | None = None) -> Json:
        """Put an MCP request to the host as it is, such as `sampling/createMessage` or `roots/list`."""

    async def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Result:
        """Call another tool, through every check. Its marks pass to this call's result."""

    async def authorize(self, arguments: Mapping[str, Any], tool: str | None = None) -> None:
        """Have other arguments judged and approved, such as where a redirect leads. Raises `Refused`."""

    def rules(self, tool: str | None = None) -> tuple[Rule, ...]:
        """The policy's rules that apply to this caller and to this tool, or to another."""

    def paused(self) -> AbstractAsyncContextManager[None]:
        """Let other calls run, and stop the timeout's clock, during a long wait for someone else."""

    def aside(self) -> AbstractAsyncContextManager[None]:
        """Do the same as `paused`."""

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await from a blocking tool: `ctx.wait(ctx.ask("Which one?"))`."""
