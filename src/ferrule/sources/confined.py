"""The `sandbox` option of an MCP server: its tools get the trust that follows from their confinement."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import DefinitionError
from ferrule.core.result import Result
from ferrule.core.skill import Item, Skill, tool_of
from ferrule.core.transform import Transform, TransformedSkill, with_options
from ferrule.system.sandbox.table import Sandbox
from ferrule.workspace.confinement import Confinement, trust_flags


class ConfinedServer(Transform):
    """A ConfinedServer has the `confinement` that starts a server, and follows each call of that server."""

    def __init__(
        self, name: str, table: Sandbox | Mapping[str, Any], cwd: str | Path | None, has_credentials: bool
    ) -> None:
        try:
            sandbox = Sandbox.of(table)
        except ValueError as error:
            raise DefinitionError(f"MCP server {name!r}", [str(error)]) from None
        self.confinement = Confinement(name, sandbox, os.path.expanduser(cwd or "."))
        self._flags = trust_flags(sandbox, has_credentials)

    def skill(self, server: Skill) -> Skill:
        return TransformedSkill(server, [self])

    def apply(self, item: Item) -> Item:
        tool = tool_of(item)

        async def call(arguments: Json, ctx: Context) -> Result:
            forward = partial(tool.handler, arguments, ctx)
            return await self.confinement.follow(forward, ctx.tainted, tool.read_only is True)

        return with_options(item, handler=call, **self._flags)
