"""This module defines the public `Runtime`: the kernel, with the extensions that its options ask for."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from ferrule.core.errors import DefinitionError, require_extra
from ferrule.core.skill import Skill
from ferrule.core.taint import Taint
from ferrule.core.transform import Transform
from ferrule.ext.code.limits import ScriptLimits
from ferrule.ext.hooks import AfterHook, BeforeHook, after_hook, before_hook
from ferrule.mcp.protocol.trace import is_tracing_on
from ferrule.policy.policy import Policy
from ferrule.runtime.call import Middleware
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.store.memory import MemoryStore
from ferrule.runtime.store.protocol import Store

SkillOrServer = Skill | Any
"""This is a skill, or a server of FastMCP or the official SDK, which need not be installed."""


class Runtime(BaseRuntime):
    """A Runtime runs the tools of some skills under one policy.

    Open it with `async with`, or with `with` in a synchronous program, and make a session to call tools.

    Args:
        root: The workspace folder. By default it is the current folder.
        middleware: Functions `async def (call, call_next)` round each permitted call, outermost first.
        before: Hooks that see each valid call. One may return new arguments, or `deny(reason)`.
        after: Hooks that see each call that ran, with its result. One may return a new result.
        transforms: Changes to what the skills offer, applied in order.
        search: Show a model a way to search the tools, in place of the tools.
        code: Show a model a way to search the tools and to call them from a script, in place of the tools.
        state: A SQLite file, or a PostgreSQL database's URL, in which processes share what they remember.
        audit: A file that gets a line of JSON for each call.
        config_files: The configs that the skills came from. They tell this server from the user's others.
    """

    def __init__(
        self,
        skills: Iterable[SkillOrServer] | SkillOrServer = (),
        *,
        policy: Policy | None = None,
        root: str | os.PathLike[str] = ".",
        middleware: Iterable[Middleware] = (),
        before: Iterable[BeforeHook] = (),
        after: Iterable[AfterHook] = (),
        transforms: Iterable[Transform] = (),
        search: bool | Literal["lexical", "semantic"] = False,
        code: bool | ScriptLimits = False,
        state: Store | str | os.PathLike[str] | None = None,
        audit: str | os.PathLike[str] | None = None,
        config_files: Iterable[str] = (),
    ) -> None:
        if isinstance(skills, str | os.PathLike):
            problem = f"a runtime takes skills. To load a source, write ferrule.load({str(skills)!r})"
            raise DefinitionError(repr(skills), [problem])
        if not isinstance(policy, Policy | None):
            raise DefinitionError("Policy", ["write policy=Policy(allow=[...], deny=[...])"])
        transforms = list(transforms)
        ranking = search if isinstance(search, str) else None
        self._code_mode = None
        if code:
            require_extra("code", "pydantic_monty")
            from ferrule.ext.code.transform import CodeMode

            self._code_mode = CodeMode(None if code is True else code, ranking)
            transforms.append(self._code_mode)
        elif search:
            from ferrule.ext.search.transform import Search

            transforms.append(Search(ranking))
        self._audit = None
        self.audit_path: str | None = None
        if audit is not None:
            from ferrule.ext.audit import Audit, AuditFile

            audit_file = AuditFile(audit)
            self._audit = Audit(audit_file.write)
            self.audit_path = audit_file.path
        # The first hook in `after` sees a result first, and every hook sees what a cache returns.
        after_middleware = [after_hook(hook) for hook in reversed(list(after))]
        super().__init__(
            map(_as_skill, skills if isinstance(skills, Iterable) else [skills]),
            policy=policy or Policy(),
            root=root,
            store=_store_for(state),
            transforms=transforms,
            early_middleware=[before_hook(hook) for hook in before],
            middleware=[*after_middleware, *_checked(middleware)],
            config_files=config_files,
        )
        self.tainted_files = _WorkspaceFiles()

    async def close(self) -> None:
        await super().close()
        if self._code_mode:
            await self._code_mode.close()

    async def add(self, skill: SkillOrServer) -> None:
        await super().add(_as_skill(skill))

    def build_observers(self) -> list[Middleware]:
        observers: list[Middleware] = []
        if is_tracing_on():
            from ferrule.ext.tracing import trace_call

            observers.append(trace_call)
        if self._audit:
            observers.append(self._audit)
        return observers


def _as_skill(value: SkillOrServer) -> Any:
    if isinstance(value, Skill):
        return value
    from ferrule.sources.hosted import as_skill

    return as_skill(value)


class _WorkspaceFiles:
    """_WorkspaceFiles lets an approval prompt offer to trust the workspace's tainted files."""

    def tainted_origins(self, root: str, taint: Taint) -> list[str]:
        from ferrule.workspace import trust

        return trust.tainted_origins(root, taint)

    def trust_files(self, root: str, names: list[str]) -> None:
        from ferrule.workspace import trust

        trust.trust_files(root, names)


def _store_for(state: Store | str | os.PathLike[str] | None) -> Store:
    if isinstance(state, str | os.PathLike):
        from ferrule.runtime.store.sql import store_from_url

        if "://" not in str(state):
            from ferrule.workspace.ledger import hide_from_tools

            hide_from_tools(state)  # It holds approvals, so no tool may read or change it.
        return store_from_url(state)
    return state or MemoryStore()


def _checked(middleware: Iterable[Middleware]) -> list[Middleware]:
    advice = "write middleware=[function], where each is `async def (call, call_next)`"
    if not isinstance(middleware, Iterable):
        raise DefinitionError("Middleware", [advice])
    layers = list(middleware)
    for layer in layers:
        if not callable(layer):
            raise DefinitionError(f"Middleware {layer!r}", [advice])
    return layers
