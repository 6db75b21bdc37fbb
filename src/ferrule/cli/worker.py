"""Run the tasks that servers of the same sources queue, and serve nothing."""

import asyncio
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from ferrule.assembly import Runtime
from ferrule.cli.options import DONE, add_service, add_sources, build_runtime
from ferrule.core.errors import SetupError
from ferrule.runtime.store.sql import SqlStore
from ferrule.runtime.store.sqlite import Sqlite, local_folder
from ferrule.serving import open_server
from ferrule.system import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    add_service(parser)


def run(options: Namespace) -> int:
    runtime = build_runtime(options)
    store = None
    if not options.state:
        store = SqlStore(Sqlite(local_folder(runtime.root, runtime.skills)))
    loop.run(_work(runtime, store))
    return DONE


async def _work(runtime: Runtime, store: SqlStore | None) -> None:
    stopping = asyncio.Event()
    with suppress(NotImplementedError):  # Windows has no signal handlers on the loop.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with open_server(runtime, store=store, drain_tasks=True):
        skills = sorted({entry.skill.name for entry in runtime.catalog.tools.values() if entry.item.task})
        if not skills:
            raise SetupError("These sources have no tool with task=True, so there is nothing to run.")
        print(f"Running the tasks of {', '.join(skills)}", file=sys.stderr, flush=True)
        await stopping.wait()
