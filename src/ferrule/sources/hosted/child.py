"""This program serves a server on stdio, for a server that cannot run in Ferrule's own process."""

import asyncio
import sys
from contextlib import suppress
from functools import partialmethod
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ferrule.sources.hosted import libraries
from ferrule.sources.hosted.script import main_block, server_in
from ferrule.sources.script import load_module


def main(kind: str, where: str, name: str, *arguments: str) -> None:
    sys.argv = [where, *arguments]
    for module_name, class_name in (libraries.FASTMCP, libraries.SDK, libraries.OLD_SDK):
        with suppress(ImportError):
            server_class = getattr(import_module(module_name), class_name)
            server_class.run = partialmethod(_run_on_stdio, server_class.run)
    module = load_module(Path(where) if kind == "file" else where)
    found: Any = getattr(module, name) if name else _default_entry_point(module)
    if not libraries.is_server(found):
        found = found()  # The function either serves or returns a server.
        if asyncio.iscoroutine(found):
            found = asyncio.run(found)
    if libraries.is_a(found, libraries.LOW_LEVEL):
        asyncio.run(_serve_low_level(found))
    elif libraries.is_server(found):
        found.run()


def _default_entry_point(module: ModuleType) -> Any:
    """Return the function that runs a module's main block, or else the module's server."""
    return main_block(module) or server_in(module)


def _run_on_stdio(server: Any, run: Any, *arguments: Any, **options: Any) -> None:
    run(server, "stdio")


async def _serve_low_level(server: Any) -> None:
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


if __name__ == "__main__":
    main(*sys.argv[1:])
