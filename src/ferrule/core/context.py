"""This module defines `Context`, which is what a tool can see and do while it runs."""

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
    """A Record stores strings by key for one conversation. It may drop an entry that is long unused."""

    async def get(self, key: str) -> str | None: ...

    async def put(self, key: str, value: str) -> None: ...


class Context(Protocol):
    """A tool gets its call's context through a parameter of this type, which the model never sees."""

    name: str
    """This is the name of the tool that was called."""

    cancelled: bool
    """This becomes true if the caller cancels or time runs out. A long blocking tool should poll it."""

    @property
    def root(self) -> Path:
        """Return the workspace folder, with symbolic links resolved."""

    @property
    def mode(self) -> Mode: ...

    @property
    def caller(self) -> Caller: ...

    @property
    def headers(self) -> Mapping[str, str]:
        """Return the HTTP request's headers by lower-case name, except `Authorization`.

        The mapping is empty if the call did not come over HTTP.
        """

    @property
    def conversation(self) -> str:
        """Return the session's id."""

    @property
    def is_one_shot(self) -> bool:
        """Return whether this call is the whole conversation, as it is under `ferrule call`."""

    @property
    def in_script(self) -> bool:
        """Return whether a script made this call in code mode. A script gets the value and not the text."""

    @property
    def script_state(self) -> dict[str, str]:
        """Return a dict that lasts as long as the script that made this call, also across an approval."""

    @property
    def tainted(self) -> bool:
        """Return whether the conversation has received untrusted input."""

    @property
    def approved(self) -> bool:
        """Return whether this exact call was shown in an approval prompt and approved.

        A rule, mode or grant does not count. Nor does an approval that was decided without taking into
        account the untrusted input that the call holds.
        """

    @property
    def reviewed(self) -> bool:
        """Return whether the call was `approved` with one of the prompt's answers.

        An approver function that returns a bare True does not count, since no person may have read the call.
        """

    @property
    def shared_folders(self) -> list[str]:
        """Return the `shared_folders` of all the runtime's skills."""

    @property
    def state(self) -> Any:
        """Return the value that the skill's lifespan yielded."""

    @property
    def database(self) -> str | None:
        """Return the URL of the PostgreSQL database that replicas share, if there is one."""

    @property
    def files_read(self) -> Record:
        """Return the record that holds, by path, a fingerprint of each file this conversation has read."""

    def records(self, kind: str) -> Record:
        """Return a record in which a skill can keep its own data about this conversation."""

    def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> Awaitable[None]:
        """Report progress, from any thread. As with `log`, awaiting the result is optional."""

    def log(self, message: str, level: LogLevel = "info") -> Awaitable[None]:
        """Send a line, with secrets masked, to the host's log, from any thread."""

    def address(self, uri: str) -> str:
        """Return the URI at which hosts read a resource of an imported server.

        It can differ from `uri` if another server offers the same URI.
        """

    @property
    def capabilities(self) -> Json:
        """Return the host's capabilities, in MCP's format."""

    def can_ask(self, capability: str = "elicitation") -> bool:
        """Return whether the host accepts a kind of request: `elicitation`, `sampling` or `roots`."""

    @overload
    async def ask(self, message: str, answer: type[T], *, key: str | None = None) -> T: ...

    @overload
    async def ask(self, message: str, answer: Any = str, *, key: str | None = None) -> Any: ...

    async def ask(self, message: str, answer: Any = str, *, key: str | None = None) -> Any:
        """Ask the user for a value of a type or a JSON Schema. Raise `Unanswered` if they decline."""

    async def request(self, method: str, params: Json | None = None, *, key: str | None = None) -> Json:
        """Send an MCP request to the host unchanged, such as `sampling/createMessage` or `roots/list`."""

    async def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Result:
        """Call another tool, with every check. Its taint labels are added to this call's result."""

    async def authorize(self, arguments: Mapping[str, Any], tool: str | None = None) -> None:
        """Check other arguments, such as a redirect's target, against the policy, and ask if needed.

        Raise `Refused` if they are not permitted.
        """

    def rules(self, tool: str | None = None) -> tuple[Rule, ...]:
        """Return the policy's rules that apply to this caller and to `tool`, which defaults to this one."""

    def paused(self) -> AbstractAsyncContextManager[None]:
        """Let other calls run, and pause the timeout, during a long wait for someone else."""

    def aside(self) -> AbstractAsyncContextManager[None]:
        """Do the same as `paused`. This is its name in release 0.1.0."""

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine from a blocking tool and return its result: `ctx.wait(ctx.ask("Which?"))`."""
