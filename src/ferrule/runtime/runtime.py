"""This module defines the runtime's kernel, which holds a set of open skills under one policy."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

from ferrule.core.approval import Answer
from ferrule.core.context import LogLevel
from ferrule.core.data import Json, digest
from ferrule.core.errors import SetupError
from ferrule.core.masking import log
from ferrule.core.names import legal_name
from ferrule.core.skill import Skill, tool_of
from ferrule.core.tool import Tool
from ferrule.core.transform import Transform
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.runtime.approvals import TaintedFiles
from ferrule.runtime.call import Middleware
from ferrule.runtime.callbacks import Answerer, Approver, FunctionCallbacks
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.dispatcher import Dispatcher
from ferrule.runtime.lifespans import OpenSkills
from ferrule.runtime.session import Session
from ferrule.runtime.store.approvals import ApprovalStore
from ferrule.runtime.store.protocol import Store
from ferrule.system.loop import LoopThread

T = TypeVar("T")
REMOVE_SECONDS = 10
DRAIN_SECONDS = 120
WIND_DOWN_SECONDS = 0.5
_NOT_REFRESHED = "%s may have more tools for %r. To list them, `await runtime.refresh_tools(caller)` first."


class BaseRuntime:
    """A BaseRuntime opens skills and makes sessions. Its arguments are the seams that extensions use.

    `ferrule.Runtime` is the subclass that turns options such as `search` and `audit` into these.
    `Dispatcher` describes the three places for middleware.
    """

    def __init__(
        self,
        skills: Iterable[Skill],
        *,
        policy: Policy,
        root: str | os.PathLike[str],
        store: Store,
        transforms: Iterable[Transform] = (),
        early_middleware: Iterable[Middleware] = (),
        middleware: Iterable[Middleware] = (),
        config_files: Iterable[str] = (),
    ) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise SetupError(f"The root {root} is not a folder.")
        self.catalog = Catalog(policy, transforms)
        self._store = store
        self._shared_database = getattr(store, "database", None)
        self._early_middleware = tuple(early_middleware)
        self._middleware = tuple(middleware)
        self._open_skills = OpenSkills(self._share_workspace)
        self.tainted_files: TaintedFiles | None = None
        self._config_files = sorted(config_files)
        self._first_sources: Json | None = None
        self._dispatcher: Dispatcher | None = None
        self._loop_thread: LoopThread | None = None
        self._skill_checks: list[Callable[[Skill], None]] = []
        self._skill_listeners: list[Callable[[], None]] = []
        for skill in skills:
            self.catalog.add(skill)
        _check_tools_cannot_write(getattr(store, "file", None), self.root, self.skills.values())

    def _share_workspace(self, skill: Skill) -> None:
        """Tell a server the rules on the workspace's paths, since it starts before it has any call."""
        if skill.upstream:
            skill.upstream.set_workspace(self.root, lambda tool: self.catalog.rules(tool, Caller()))

    @property
    def policy(self) -> Policy:
        return self.catalog.policy

    @property
    def skills(self) -> dict[str, Skill]:
        return self.catalog.skills

    @property
    def store(self) -> Store:
        return self._store

    @property
    def is_open(self) -> bool:
        return self._dispatcher is not None

    @property
    def dispatcher(self) -> Dispatcher:
        if self._dispatcher is None:
            raise RuntimeError("The runtime is not open. Use `async with Runtime(...) as runtime:`.")
        return self._dispatcher

    @property
    def approvals(self) -> ApprovalStore:
        """Return the store of waiting approvals and saved grants."""
        return self.dispatcher.pipeline.approvals.store

    @property
    def grant_server(self) -> str:
        """Return the id that ties logged-in callers' saved grants to this server, also after a restart.

        Shared state needs none: it belongs to one server, whose replicas may differ in their paths.
        """
        if self._shared_database:
            return ""
        # A config goes by its path, so that editing one table does not end the grants for the others.
        return digest([str(self.root), self._config_files or self._first_sources or self._sources()])

    def _sources(self) -> Json:
        return {name: skill.source for name, skill in self.skills.items()}

    def build_observers(self) -> list[Middleware]:
        """Return the middleware that sees every call. The dispatcher asks for it at the first call."""
        return []

    def tools(self, caller: Caller | None = None) -> list[Tool]:
        """Return the tools to show a model: those that are enabled, and neither hidden nor denied outright.

        In async code this cannot wait for a hosted server to say what it hides. See `refresh_tools`.
        """
        caller = caller or Caller()
        listers = {name: skill.tool_lister for name, skill in self.skills.items() if skill.tool_lister}
        if listers and self._can_block():
            self.wait(self.refresh_tools(caller))
        for name, lister in listers.items():
            if lister.may_show_more(caller):
                log.warning(_NOT_REFRESHED, name, caller.id)
        return self.catalog.list_tools(caller)

    async def refresh_tools(self, caller: Caller | None = None) -> None:
        """Ask each hosted server which tools it shows a caller.

        Until then, `tools` in async code gives only those that the server shows without a login.
        """
        if not self.dispatcher.loop.is_current():
            raise RuntimeError("The runtime runs on another loop. Under `with`, tools() refreshes by itself.")
        await self.catalog.refresh_tools(caller or Caller())

    def _can_block(self) -> bool:
        """Return whether the runtime is open on a thread of its own, and this is another thread."""
        return bool(self._loop_thread and self._dispatcher and not self._dispatcher.loop.is_current())

    def session(
        self,
        *,
        approve: Approver | None = None,
        answer: Answerer | None = None,
        progress: Callable[[float, float | None, str | None], object] | None = None,
        log: Callable[[str, LogLevel], object] | None = None,
        caller: Caller | str | None = None,
        id: str | None = None,
        ordered: bool = True,
    ) -> Session:
        """Start a conversation, or continue the one that has this `id`.

        Args:
            approve: A function that asks the user for an `Approval`. Without it, a call that needs one is
                refused, and its `result.approval` waits for `answer`.
            answer: A function that asks the user a tool's `Question`, and returns the fields or None.
            ordered: False means that unrelated clients share the session, so its calls all overlap.
        """
        if not (approve is None or callable(approve)):
            raise TypeError("approve is a function that takes an Approval, such as approve_in_terminal.")
        if isinstance(caller, str):
            caller = Caller(caller)
        if id is None:
            id = os.urandom(16).hex()
        client = FunctionCallbacks(approve, answer, progress, log)
        return Session(self, client, caller or Caller(), id, ordered)

    async def answer(self, id: str, answer: Answer | bool) -> None:
        """Answer a waiting approval, here or in any process that shares the state.

        The call runs when it is made again. Raises `NotFound` if the approval does not wait any more,
        and `Invalid` if the answer is not among its choices.
        """
        await self.approvals.answer(id, answer)

    def warnings(self) -> list[str]:
        """Return lines for a person: what the sources left out, and the rules that seem mistaken."""
        return [line for skill in self.skills.values() for line in skill.warnings] + self.rule_problems()

    def rule_problems(self) -> list[str]:
        """Return a line for each rule that can never match, or that covers less than it seems to."""
        skills = self.skills.values()
        if not self.policy.rules:
            return []
        from ferrule.policy.lint import rule_problems

        tools = [tool_of(item) for skill in skills for item in skill.items]
        other_names = {name for skill in skills for name in skill.follows_rules_of}
        other_names |= {name for tool in tools for name in tool.follows_rules_of}
        failed_prefixes = tuple(legal_name(f"{skill.name}__") for skill in skills if skill.failure)
        if not self.is_open and any(skill.upstream for skill in skills):
            failed_prefixes = ("",)  # A server that has not been started may have a tool of any name.
        return list(rule_problems(self.policy, tools, other_names, failed_prefixes, str(self.root)))

    def check_added_skills(self, check: Callable[[Skill], None]) -> None:
        """Have a function check each skill that `add` is given. It raises to refuse the skill."""
        self._skill_checks.append(check)

    def on_skill_added(self, listener: Callable[[], None]) -> None:
        """Have a function called each time that `add` has opened a skill."""
        self._skill_listeners.append(listener)

    async def add(self, skill: Skill) -> None:
        """Open a skill and offer its tools."""
        for check in self._skill_checks:
            check(skill)
        if self._dispatcher is None:
            self.catalog.add(skill)
            return
        self.catalog.check_new(skill)
        opened = await self._open_skills.open([skill])
        try:
            self.catalog.add(skill)
        except BaseException:
            await self._open_skills.close(opened)
            raise
        for listener in self._skill_listeners:
            listener()

    async def remove(self, skill: Skill | str) -> None:
        """Withdraw a skill's tools, let its running calls finish, and close it."""
        removed = self.catalog.remove(skill if isinstance(skill, str) else skill.name)
        if self._dispatcher:
            await self._dispatcher.pipeline.handlers.finish(removed, REMOVE_SECONDS)
        if not self.catalog.has_view_of(removed):
            await self._open_skills.close([removed])

    async def replace_skills(
        self, skills: list[Skill], policy: Policy, before_swap: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Offer other skills under another policy, without failing a call. On an error nothing changes.

        A skill that is already open is not opened again. The skills that are no longer offered stay open
        for their calls, until `close_unused_skills`. `before_swap` runs once the new ones have started.
        """
        opened = await self._open_skills.open(skills)
        try:
            await asyncio.gather(*(self._check_once_started(skill) for skill in opened))
            if before_swap:
                await before_swap()
            self.catalog.replace(skills, policy)
        except BaseException:
            await self._open_skills.close(opened)
            raise

    async def close_unused_skills(self) -> None:
        """Close each skill that is open but no longer offered, once its calls have ended."""
        unused = [skill for skill in self._open_skills.skills if not self.catalog.has_view_of(skill)]
        await asyncio.gather(*(self._close_when_idle(skill) for skill in unused))

    def check_replacement(self, skill: Skill) -> None:
        """Raise `SetupError` if a source that has failed would replace one that works."""
        present = self.skills.get(skill.name)
        if skill.failure and present and not present.failure:
            raise SetupError(f"{skill.name}: {skill.failure}")

    async def _check_once_started(self, skill: Skill) -> None:
        if skill.upstream:
            await skill.upstream.started()
        self.check_replacement(skill)

    async def _close_when_idle(self, skill: Skill) -> None:
        await self.dispatcher.pipeline.handlers.wait_until_idle(skill, DRAIN_SECONDS)
        if self.catalog.has_view_of(skill):  # A later change has brought it back.
            return
        self.catalog.withdraw(skill)
        closing = asyncio.create_task(self._open_skills.close([skill]))
        try:
            await asyncio.shield(closing)
        finally:
            await closing  # It must finish even if the server is stopping, since nothing else will close it.

    async def open(self, store: Store | None = None) -> None:
        """Open the store and the skills. `async with` does this.

        Args:
            store: A store to use in place of the runtime's own. The workers of one server share one.
        """
        if self._dispatcher:
            raise RuntimeError("The runtime is already open.")
        self._store = store or self._store
        await self._store.open()
        self._dispatcher = Dispatcher(
            self.catalog,
            self.root,
            self._open_skills,
            self.build_observers,
            self._early_middleware,
            self._middleware,
        )
        self._first_sources = self._sources()
        self._dispatcher.pipeline.approvals.open(
            self._shared_database, self.grant_server, self._first_sources, self.tainted_files
        )
        try:
            await self._open_skills.open(list(self.skills.values()))
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Cancel the calls that still run, and close the skills in reverse order."""
        await self.dispatcher.pipeline.handlers.cancel_all(WIND_DOWN_SECONDS)
        await self._open_skills.close(self._open_skills.skills)
        await self.approvals.close()
        await self._store.close()
        self._dispatcher = None

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the runtime's loop from synchronous code, and return its result."""
        if self._dispatcher is None:
            coroutine.close()
            raise RuntimeError("Blocking calls need `with Runtime(...)`. In async code, use await.")
        return self._dispatcher.loop.run(coroutine)

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        loop_thread = LoopThread()
        try:
            loop_thread.run(self.open())
        except BaseException:
            loop_thread.stop()
            raise
        self._loop_thread = loop_thread
        return self

    def __exit__(self, *_: object) -> None:
        loop_thread = self._loop_thread
        assert loop_thread
        self._loop_thread = None
        try:
            loop_thread.run(self.close())
        finally:
            loop_thread.stop()


def _check_tools_cannot_write(state_file: Path | None, root: Path, skills: Iterable[Skill]) -> None:
    """Raise `SetupError` if a tool could write the state file, and so answer its own approvals."""
    if state_file and state_file.is_relative_to(root):
        for skill in skills:
            if skill.lock == "workspace":
                raise SetupError(f"The {skill.name} skill could change the state. Keep it outside {root}.")
