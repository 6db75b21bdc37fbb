"""These helpers start the servers that the gateway's tests import."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from ferrule import Policy, Runtime, mcp_server

SERVERS = Path(__file__).with_name("servers")


def plain_command(*habits, state=None):
    command = [sys.executable, "-IS", str(SERVERS / "plain.py"), *habits]
    if state:
        command.append(f"state={state}")
    return command


def plain(*habits, name="up", state=None, **options):
    options.setdefault("wait", 60)
    return mcp_server(name, command=plain_command(*habits, state=state), **options)


def config(folder, **servers):
    entries = {name: {"command": words[0], "args": words[1:]} for name, words in servers.items()}
    (folder / "servers.json").write_text(json.dumps({"mcpServers": entries}))
    return folder / "servers.json"


def patient_source(folder, name, **options):
    """Return a SOURCE for a server that may need more than the usual wait on a busy machine."""
    text = f"from ferrule import mcp_server\nskill = mcp_server({name!r}, wait=60, **{options!r})\n"
    (folder / "source.py").write_text(text)
    return folder / "source.py"


@contextmanager
def listening(*command):
    """Start a server that prints its port, and yield its origin."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@asynccontextmanager
async def opened(*skills, **host):
    """Yield a session in which nothing needs approval."""
    async with Runtime(skills, policy=Policy("bypass")) as runtime:
        yield runtime.session(**host)


async def answer_of(session, tool, **arguments):
    result = await session.call(tool, arguments)
    assert not result.is_error, result.text
    return json.loads(result.value)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def lines(path):
    return path.read_text().split() if path.exists() else []
