"""The runtime: a set of open skills under one policy."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar
from weakref import WeakSet, WeakValueDictionary

from ferrule.core.context import LogLevel
from ferrule.core.errors import DefinitionError, SetupError, require_extra
from ferrule.core.names import suggest
from ferrule.core.skill import Skill, tool_of
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.runtime import tracing
from ferrule.runtime.callbacks import Answerer, Approver, Callbacks
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.lifespans import OpenSkill
from ferrule.runtime.pipeline import AfterHook, BeforeHook, Executor, contained
from ferrule.runtime.scheduler import Lock, Locks, batches
from ferrule.runtime.session import Session
from ferrule.runtime.store.memory import State
from ferrule.system.eager import Starter
from ferrule.system.loop import new_loop

if TYPE_CHECKING:
    from ferrule.ext.audit import Audit
    from ferrule.ext.tasks.service import Tasks

T = TypeVar("T")
REMOVE_SECONDS = 10
WIND_DOWN_SECONDS = 0.5


class Runtime:
    """Open it with `async with`, or with `with` in a synchronous program, and make a session to call tools.

    Args:
        root: The workspace folder. Left out, it is the current one.
        before: Hooks that see each valid call. One may return new arguments, or `deny(reason)`.
        after: Hooks that see each call that ran, with its result. One may return a new result.
        search: Show a model a way to search the tools, in place of the tools.
        state: The URL of a PostgreSQL database in which replicas share what they remember.
        audit: A file that gets a line of JSON for each call.
        run_tasks: False leaves the tasks that this server queues to `ferrule worker`.
    """

    def __init__(
        self,
        skills: Iterable[Skill] | Skill = (),
        *,
        policy: Policy | None = None,
        root: str | os.PathLike[str] = ".",
        before: Iterable[BeforeHook] = (),
        after: Iterable[AfterHook] = (),
        search: bool | Literal["lexical", "semantic"] = False,
        state: State | str | None = None,
        audit: str | os.PathLike[str] | None = None,
        run_tasks: bool = True,
    ) -> None:
        self.policy = policy or Policy()
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise SetupError(f"The root {root} is not a folder.")
        self.before, self.after = list(before), list(after)
        if isinstance(state, str):
            from ferrule.runtime.store.shared import from_url

            state = from_url(state)
        self.state = state or State()
        self.audit = None if audit is None else _audit(audit)
        self.run_tasks = run_tasks
        self.is_served = False
        """Set before it opens, by a server or a worker. Only they need the queue of tasks."""
        self.tasks: Tasks | None = None
        self.is_traced = False
        self.executor: Executor = contained
        self._locks: WeakValueDictionary[str, Locks] = WeakValueDictionary()
        self.catalog = Catalog(self.policy)
        if search:
            from ferrule.ext.search.catalog import SearchCatalog

            self.catalog = SearchCatalog(self.policy, None if search is True else search)
        self.skills: dict[str, Skill] = {}
        self.opened: dict[str, OpenSkill] = {}
        self.running: dict[asyncio.Future[Any], Skill | None] = {}
        """Handlers that have not finished, also those that their callers gave up on."""
        self.withdrawn: WeakSet[Skill] = WeakSet()
        self.has_cut_calls = False
        self._starter: Starter | None = None
        for skill in [skills] if isinstance(skills, Skill) else skills:
            self._register(skill)

    def tools(self, caller: Caller | None = None) -> list[Tool]:
        """The tools to show a model: those that are enabled and not denied outright."""
        return self.catalog.listed(caller or Caller())

    def troubles(self) -> list[str]:
        """For a person: what the sources left out, and the restricting rules that name no tool."""
        lines = [line for skill in self.skills.values() for line in skill.troubles]
        if any(skill.failure for skill in self.skills.values()):
            return lines
        tools = [tool_of(item) for skill in self.skills.values() for item in skill.items]
        names = {name for tool in tools for name in (tool.name, tool.former_name) if name}
        names.update(*(skill.heeds for skill in self.skills.values()))
        return lines + [
            f"The {rule.kind} rule {rule.text} names no tool that is loaded.{suggest(rule.tool, names)}"
            for rule in self.policy.rules
            if rule.restricts
            and rule.tool not in names
            and not any(fnmatchcase(name, rule.tool) for name in names)
        ]

    def session(
        self,
        *,
        approve: Approver | None = None,
        answer: Answerer | None = None,
        progress: Callable[[float, float | None, str | None], object] | None = None,
        log: Callable[[str, LogLevel], object] | None = None,
        caller: Caller | str | None = None,
        id: str | None = None,
    ) -> Session:
        """Start a conversation, or with `id`, go on with one.

        Args:
            approve: Puts an `Approval` to the person. Without it, a call that has to ask is refused.
            answer: Puts a tool's `Question` to the person, and returns the fields or None.
        """
        host = Callbacks(approve, answer, progress, log)
        caller = Caller(caller) if isinstance(caller, str) else caller or Caller()
        return Session(self, host, caller, os.urandom(16).hex() if id is None else id)

    def locks(self, conversation: str) -> Locks:
        """Sessions of one conversation share these, for as long as any of them is in use."""
        return self._locks.setdefault(conversation, Locks(conversation, self._new_lock))

    def _new_lock(self, conversation: str, name: str) -> Lock:
        return self.state.new_lock(conversation, name)  # Workers replace the state after sessions are made.

    @property
    def starter(self) -> Starter:
        if self._starter is None:
            raise RuntimeError("The runtime is not open. Use `async with Runtime(...) as runtime:`.")
        return self._starter

    async def add(self, skill: Skill) -> None:
        """Open a skill and offer its tools."""
        if self._starter is None:
            self._register(skill)
            return
        self._check_name(skill)
        opened = OpenSkill(skill)
        await opened.open()
        try:
            if skill.ready:
                await skill.ready()
            self._register(skill)
        except BaseException:
            await opened.close()
            raise
        self.opened[skill.name] = opened

    async def remove(self, skill: Skill | str) -> None:
        """Withdraw a skill's tools, let its running calls finish, and close it."""
        skill = self.skills.pop(skill if isinstance(skill, str) else skill.name)
        skill.watchers.discard(self.catalog)
        self.catalog.skill_changed(skill, skill.items, [])
        self.withdrawn.add(skill)
        own = asyncio.current_task()
        if busy := [each for each, owner in self.running.items() if owner is skill and each is not own]:
            for late in (await asyncio.wait(busy, timeout=REMOVE_SECONDS))[1]:
                late.cancel()
        if skill.name in self.opened:
            await self.opened.pop(skill.name).close()

    def _check_name(self, skill: Skill) -> None:
        if not isinstance(skill, Skill):
            problem = "a runtime takes skills: put a tool in one with @skill.tool, or use ferrule.load"
            raise DefinitionError(f"{skill!r}", [problem])
        if skill.name in self.skills:
            raise DefinitionError(f"Skill {skill.name!r}", ["another skill has that name"])

    def _register(self, skill: Skill) -> None:
        self._check_name(skill)
        self.catalog.skill_changed(skill, [], skill.items)
        skill.watchers.add(self.catalog)
        self.withdrawn.discard(skill)
        self.skills[skill.name] = skill

    async def __aenter__(self) -> Self:
        if self._starter:
            raise RuntimeError("The runtime is already open.")
        await self.state.open()
        self._starter = Starter()
        try:
            for name, skill in [*self.skills.items()]:
                self.opened[name] = OpenSkill(skill)
                await self.opened[name].open()
            await asyncio.gather(*(skill.ready() for skill in self.skills.values() if skill.ready))
            self._observe()
            if self.is_served and any(entry.item.task for entry in self.catalog.tools.values()):
                await self._open_tasks()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    def _observe(self) -> None:
        self.executor = partial(self.audit.observe, contained) if self.audit else contained
        self.is_traced = tracing.is_on()  # Only now, since a lifespan may have configured the SDK.
        if self.is_traced:
            from ferrule.runtime import spans

            self.executor = partial(spans.observe, self.executor)

    async def _open_tasks(self) -> None:
        require_extra("tasks", "dbos")
        from ferrule.ext.tasks.service import Tasks

        self.tasks = Tasks(self)
        await self.tasks.open()

    async def __aexit__(self, *_: object) -> None:
        if self.tasks:
            await self.tasks.close()
        for each in self.running:
            each.cancel()
        if self.running:
            await asyncio.wait(self.running, timeout=WIND_DOWN_SECONDS)
        opened, self.opened = [*reversed(self.opened.values())], {}
        # Skills that started side by side depend on no order among themselves, and may be slow to stop.
        for batch in batches(opened, lambda each: bool(each.skill.ready)):
            await asyncio.gather(*(each.close() for each in batch))
        await self.state.close()
        starter, self._starter = self.starter, None
        await starter.close()

    def __enter__(self) -> Self:
        self._loop = new_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="ferrule-loop", daemon=True)
        self._thread.start()
        try:
            return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop).result()
        except BaseException:
            self._stop_loop()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self.wait(self.__aexit__())
        finally:
            self._stop_loop()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the runtime's loop from synchronous code, and return its result."""
        if self._starter is None or self._starter.is_here():
            coroutine.close()
            raise RuntimeError("Blocking calls need `with Runtime(...)`. In async code, use await.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._starter.loop)
        try:
            return future.result()
        finally:
            future.cancel()


def _audit(path: str | os.PathLike[str]) -> "Audit":
    from ferrule.ext.audit import Audit

    return Audit(path)
