"""The tools of a runtime, for a command that only describes them."""

from ferrule.cli.terminal import report_problems
from ferrule.core.tool import Tool
from ferrule.runtime import loop
from ferrule.runtime.runtime import Runtime


def offered_tools(runtime: Runtime) -> list[Tool]:
    """Opens the runtime, since a server lists its tools only once it runs, and closes it again."""

    async def listed() -> list[Tool]:
        async with runtime:
            report_problems(runtime)
            return runtime.tools()

    return loop.run(listed())
