"""Run the tasks that servers of the same sources queue, and serve nothing."""

import asyncio
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from ferrule.assembly import Runtime
from ferrule.cli.options import DONE, add_service, add_sources, build_runtime
from ferrule.cli.reloading import ReloadableSources
from ferrule.core.errors import SetupError
from ferrule.ext.tasks.folder import ServerFolders
from ferrule.mcp.server.reloading import ConfigSource, Reloader
from ferrule.mcp.server.sighup import hold_sighup
from ferrule.runtime.store.sql import SqlStore
from ferrule.runtime.store.sqlite import Sqlite
from ferrule.serving import open_server
from ferrule.system import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    add_service(parser)


def run(options: Namespace) -> int:
    hold_sighup()
    sources = ReloadableSources(options)
    runtime = build_runtime(options, sources.load())
    source = sources.for_runtime(runtime)
    store = None
    if not options.state:
        store = SqlStore(Sqlite(ServerFolders(runtime.root, runtime.skills, source.names).join_first()))
    loop.run(_work(runtime, store, source))
    return DONE


async def _work(runtime: Runtime, store: SqlStore | None, source: ConfigSource) -> None:
    stopping = asyncio.Event()
    with suppress(NotImplementedError):  # Windows has no signal handlers on the loop.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with open_server(runtime, store=store, drain_tasks=True) as server:
        skills = sorted({entry.skill.name for entry in runtime.catalog.tools.values() if entry.item.task})
        if not skills:
            raise SetupError("These sources have no tool with task=True, so there is nothing to run.")
        print(f"Running the tasks of {', '.join(skills)}", file=sys.stderr, flush=True)
        async with Reloader(runtime, source, lambda _: server.rebuild_middleware).running_with_sighup():
            await stopping.wait()
