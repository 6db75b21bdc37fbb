"""Run the tasks that servers of the same sources queue, and serve nothing."""

import asyncio
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from ferrule.cli.options import DONE, add_service, add_sources, build_runtime
from ferrule.core.errors import SetupError
from ferrule.runtime.runtime import Runtime
from ferrule.runtime.store.shared import SharedState
from ferrule.runtime.store.sqlite import Sqlite, local_folder
from ferrule.system import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    add_service(parser)


def run(options: Namespace) -> int:
    runtime = build_runtime(options)
    runtime.is_served = True
    if not options.state:
        runtime.state = SharedState(Sqlite(local_folder(runtime)))
    loop.run(_work(runtime))
    return DONE


async def _work(runtime: Runtime) -> None:
    stopping = asyncio.Event()
    with suppress(NotImplementedError):  # Windows.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with runtime:
        if runtime.tasks is None:
            raise SetupError("These sources have no tool with task=True, so there is nothing to run.")
        print(f"Running the tasks of {', '.join(runtime.tasks.skills)}", file=sys.stderr, flush=True)
        await stopping.wait()
        await runtime.tasks.close(drain=True)
