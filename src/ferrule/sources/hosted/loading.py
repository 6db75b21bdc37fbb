"""This module loads a server's file or entry point as a skill, in this process or in a child."""

import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ferrule.core.errors import SetupError
from ferrule.core.names import legal_name
from ferrule.core.skill import Item, Skill, tool_of
from ferrule.core.transform import Transform, TransformedSkill, with_options
from ferrule.sources.hosted import hosted_skill, libraries
from ferrule.sources.hosted.items import own_flags
from ferrule.sources.hosted.script import Started, builds_http_app, main_block, server_in, stopping_at_start
from ferrule.sources.servers.server import mcp_server

START_SECONDS = 30
_HTTP_GUARDS = "it builds or wraps its own HTTP app, whose checks Ferrule would leave out"


def skill_of_file(module: ModuleType, path: Path) -> Skill | None:
    """Return the skill for the server that `python server.py` would start, if there is one."""
    run_main = main_block(module)
    if run_main:
        try:
            with stopping_at_start():
                run_main()
        except Started as started:
            return skill_of_start(started, path, "", module)
        except (Exception, SystemExit) as error:
            raise SetupError(
                f"{path} failed before it started its server: {type(error).__name__}: {error}\n"
                f"To take the server without running the file's main block, name it: {path.name}:NAME."
            ) from error
    server = server_in(module)
    return skill_of_server(server, path, "") if server else None


def skill_of_start(started: Started, where: str | Path, name: str, module: ModuleType | None) -> Skill:
    """Return the skill for a program that was stopped as it began to serve."""
    server = started.server
    if server is None and module:
        server = server_in(module)
    if server is None:
        raise SetupError(f"{where} starts a web server, and holds no MCP server to take from it.")
    folder = Path(inspect.getfile(module) if module else where).resolve().parent
    is_global = module is not None and any(value is server for value in vars(module).values())
    # A low-level server always starts inside the block that opens its transport.
    needs_no_cleanup = is_global and libraries.is_a(server, libraries.LOW_LEVEL)
    if started.has_run_cleanup(folder) and not needs_no_cleanup:
        skill = _child_skill(server, where, name, "it starts inside a `with` or a `try` with `finally`")
    else:
        skill = skill_of_server(server, where, name)
    if started.has_http_guards:
        skill.stdio_only = _HTTP_GUARDS
    return skill


def skill_of_server(server: Any, where: str | Path, name: str) -> Skill:
    if libraries.can_run_in_process():
        skill = hosted_skill(server)
    else:
        skill = _child_skill(server, where, name, "the installed mcp package is older than version 2")
    if isinstance(where, Path) and not name and builds_http_app(where):
        skill.stdio_only = f"{_HTTP_GUARDS}. To take the server without them, name it: {where.name}:NAME"
    return skill


class _AsUsersOwn(Transform):
    """This transform gives a child's items their own names and the trust of the user's own code."""

    def __init__(self, warnings: list[str]) -> None:
        self._warnings = warnings

    def apply(self, item: Item) -> Item:
        tool = tool_of(item)
        name = legal_name(tool.source_name or tool.name)
        item = with_options(item, name=name, **own_flags(tool))
        item.name = name
        return item

    def problems(self, items: Any) -> list[str]:
        return self._warnings


def _child_skill(server: Any, where: str | Path, name: str, reason: str) -> Skill:
    kind = "file" if isinstance(where, Path) else "module"
    # While a source loads, `sys.argv` holds the arguments that are meant for it.
    command = [sys.executable, "-m", "ferrule.sources.hosted.child", kind, str(where), name, *sys.argv[1:]]
    child = mcp_server(server.name, command=command, env=dict(os.environ), wait=START_SECONDS, shared=True)
    # The child gets the whole environment, which must not be part of what a grant is tied to.
    child.source = [os.path.abspath(where), name, *sys.argv[1:]]
    child.concurrency_safe = True
    child.description = server.instructions or ""
    # FastMCP's checks on single tools cannot be seen from here, and it skips them on stdio.
    if libraries.has_sdk_auth(server) or libraries.is_a(server, libraries.FASTMCP):
        child.stdio_only = (
            f"it runs as a child process on stdio, without any auth of its own, because {reason}"
        )
    warnings = [f"It runs as a child process, because {reason}."]
    if paths := libraries.custom_paths(server):
        warnings.append(f"Its own HTTP routes are not served: {', '.join(paths)}.")
    return TransformedSkill(child, [_AsUsersOwn(warnings)])
