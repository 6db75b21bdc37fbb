"""A server that is a child process."""

import asyncio
import os
import re
import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import mask
from ferrule.mcp.client.connection import Connection, Headers
from ferrule.mcp.client.errors import Disconnected, Unreachable
from ferrule.mcp.client.handshake import initialize, negotiate
from ferrule.mcp.protocol.messages import Lines, ProtocolError, decode, encode, leading_id
from ferrule.system.process import Child, minimal_environment

PROBE_SECONDS = 3
BUSY_REQUESTS = 2
EXIT_SECONDS, TERMINATE_SECONDS = 0.8, 0.3
KEPT_BYTES, SHOWN_CHARACTERS = 16_000, 2000
_RESPONSE = re.compile(rb'\s*\{.{0,80}"(result|error)"\s*:')
_TRAILING_ID = re.compile(rb'"id"\s*:\s*(\d+)\s*\}\s*$')


class Program:
    """How to start a server."""

    logs_in = logging_in = False

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        self.command, self.env, self.cwd = command, env, cwd
        self.connection: Connection | None = None

    async def connect(self) -> Connection:
        connection = await self._start()
        try:
            await negotiate(connection, PROBE_SECONDS)
        except Disconnected:
            # Some legacy servers exit when the first message is not `initialize`.
            await connection.close()
            connection = await self._start()
            await initialize(connection)
        return connection

    async def _start(self) -> Connection:
        self.connection = connection = StdioConnection(self)
        await connection.start()
        return connection


class StdioConnection(Connection):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._child: Child | None = None
        self._lines = Lines()
        self._unsent: list[bytes] = []
        self._said = bytearray()

    async def start(self) -> None:
        (name, *arguments), env, cwd = self._program.command, self._program.env, self._program.cwd
        if cwd and not cwd.is_dir():
            raise Unreachable(f"cannot start: its folder {cwd} does not exist.")
        # On Windows this also finds `npx.cmd` for `npx`.
        folders = minimal_environment(env).get("PATH")
        path = name if os.path.dirname(name) else shutil.which(name, path=folders)
        if path is None:
            raise Unreachable(f"cannot start: there is no program {name!r} on the PATH.")
        try:
            self._child = await Child.start([path, *arguments], self._read, cwd=cwd, env=env)
        except (OSError, ValueError) as error:
            raise Unreachable(f"cannot start {name}: {getattr(error, 'strerror', error)}.") from None
        self._child.exited.add_done_callback(self._exited)

    def send(self, message: Json, headers: Headers | None = None) -> None:
        self._unsent.append(encode(message))
        # A write costs more than the rest of a call, so a busy server gets a burst in one.
        if len(self._pending) <= BUSY_REQUESTS:
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        lines, self._unsent = self._unsent, []
        if lines and self._child and not self._child.stdin.is_closing():
            self._child.stdin.write(b"\n".join([*lines, b""]))

    def last_words(self) -> str:
        # Masked before it is cut, so that the cut cannot leave half a secret.
        text = mask(self._said.decode(errors="replace")).strip()[-SHOWN_CHARACTERS:]
        return f" The end of its stderr:\n{text}" if text else ""

    async def close(self) -> None:
        child = self._child
        try:
            await super().close()
            if child:
                self._flush()
                child.stdin.close()
                await asyncio.wait([child.exited], timeout=EXIT_SECONDS)
            if child and not child.exited.done():
                with suppress(OSError):
                    os.kill(child.pid, signal.SIGTERM)
                await asyncio.wait([child.exited], timeout=TERMINATE_SECONDS)
        finally:
            if child:
                child.kill()
                await asyncio.shield(child.exited)

    def _exited(self, exited: asyncio.Future[int]) -> None:
        status = exited.result()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self.lose(Disconnected(f"{how}.{self.last_words()}"))

    def _read(self, fd: int, data: bytes) -> None:
        if fd == 2:
            return self._keep(data)
        for line in self._lines.feed(data):
            if isinstance(line, ProtocolError):
                self._unreadable(line, line.id)
                continue
            try:
                self.receive(decode(line))
            except ProtocolError as error:
                if not _RESPONSE.match(line):
                    self._keep(line + b"\n")  # A banner or a stray `print`.
                    continue
                trailing = _TRAILING_ID.search(line[-40:])
                self._unreadable(error, leading_id(line) or (int(trailing[1]) if trailing else None))
        return None

    def _unreadable(self, error: ProtocolError, id: int | str | None) -> None:
        """Fail the request that an answer was for, or else all that it could be for, so that none hangs."""
        failure = ToolError(f"sent an answer that cannot be read. {error}")
        if id is None:
            self.fail_all(failure)
        else:
            self.settle(id, failure)

    def _keep(self, data: bytes) -> None:
        self._said += data
        del self._said[:-KEPT_BYTES]
