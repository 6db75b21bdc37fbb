"""This module implements the stdio transport, for a server that is a child process."""

import asyncio
import json
import os
import re
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ferrule.core.data import Json
from ferrule.core.masking import mask
from ferrule.mcp.client.client import Client
from ferrule.mcp.client.connection import Connection, Headers
from ferrule.mcp.client.errors import Disconnected, Unreachable, unreadable
from ferrule.mcp.client.handshake import initialize, negotiate
from ferrule.mcp.protocol.messages import MAX_MESSAGE_BYTES, Lines, Message, ProtocolError, decode, encode
from ferrule.system.process import Child, minimal_environment

PROBE_SECONDS = 3
"""A server has this long to answer `server/discover` before the legacy handshake is tried."""
BUSY_REQUESTS = 2
"""With more pending requests than this, messages are written in batches."""
EXIT_SECONDS = 0.8
TERMINATE_SECONDS = 0.3
KEPT_BYTES = 16_000
"""This much of the end of a server's stderr is kept, and its last SHOWN_CHARACTERS go into errors."""
SHOWN_CHARACTERS = 2000
MAX_UNREAD_BYTES = 8 * MAX_MESSAGE_BYTES
BYTES_PER_MESSAGE = 2000
"""This many bytes of other output count as one unsolicited message."""
MAX_ATTEMPTS = 32
"""Each attempt to find a message in a line may scan to its end, so this bounds the time for one line."""
STDOUT, STDERR = 1, 2
_MESSAGE_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error|method|params)"\s*:')


class Confinement(Protocol):
    """A Confinement starts a server in a sandbox."""

    async def start(
        self,
        command: Sequence[str],
        on_output: Callable[[int, bytes], object],
        *,
        env: Mapping[str, str],
        kind: type[Child],
    ) -> Child: ...

    def explain(self, error_text: str) -> str:
        """Return a note on what the sandbox blocked, judging by an error's text, or an empty string."""


class Program:
    """A Program starts a server as a child process and connects to it."""

    logs_in = False
    is_logging_in = False

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path | None,
        confinement: Confinement | None,
    ) -> None:
        self.command = command
        self.env = env
        self.cwd = cwd
        self.confinement = confinement
        self.connection: Connection | None = None

    async def connect(self, client: Client) -> Connection:
        connection = await self._start(client)
        try:
            await negotiate(connection, PROBE_SECONDS)
        except Disconnected:
            # Some legacy servers exit when the first message is not `initialize`.
            await connection.close()
            connection = await self._start(client)
            await initialize(connection)
        return connection

    async def _start(self, client: Client) -> Connection:
        connection = StdioConnection(self, client)
        self.connection = connection
        await connection.start()
        return connection


class _ServerProcess(Child):
    """A _ServerProcess is a child process that reports the end of its stdout as empty output."""

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == STDOUT:
            self.pipe_data_received(fd, b"")
        super().pipe_connection_lost(fd, exc)


class StdioConnection(Connection):
    """A StdioConnection exchanges lines of JSON with a child process, and keeps the end of its stderr."""

    def __init__(self, program: Program, client: Client) -> None:
        super().__init__(client)
        self._program = program
        self._child: Child | None = None
        self._lines = Lines()
        self._unsent: list[bytes] = []
        self._output_tail = bytearray()

    async def start(self) -> None:
        name, *arguments = self._program.command
        env, cwd, confinement = self._program.env, self._program.cwd, self._program.confinement
        if cwd and not cwd.is_dir():
            raise Unreachable(f"cannot start: its folder {cwd} does not exist.")
        # On Windows this also finds `npx.cmd` for `npx`.
        folders = minimal_environment(env).get("PATH")
        path = name if os.path.dirname(name) else shutil.which(name, path=folders)
        if path is None:
            raise Unreachable(f"cannot start: there is no program {name!r} on the PATH.")
        try:
            if confinement:
                self._child = await confinement.start(
                    [path, *arguments], self._on_output, env=env, kind=_ServerProcess
                )
            else:
                self._child = await _ServerProcess.start(
                    [path, *arguments], self._on_output, cwd=cwd, env=env
                )
        except (OSError, ValueError) as error:
            cause = str(getattr(error, "strerror", None) or error).removesuffix(".")
            raise Unreachable(f"cannot start {name}: {cause}.") from None
        self._child.exited.add_done_callback(self._on_exit)

    def send(self, message: Json, headers: Headers | None = None) -> None:
        self._unsent.append(encode(message))
        # A write costs more than the rest of a call, so messages to a busy server are batched.
        if len(self._pending) <= BUSY_REQUESTS:
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        lines, self._unsent = self._unsent, []
        if lines and self._child and not self._child.stdin.is_closing():
            self._child.stdin.write(b"\n".join(lines) + b"\n")
            if self._child.stdin.get_write_buffer_size() > MAX_UNREAD_BYTES:
                self.lose(Disconnected("has stopped reading its input."))

    def recent_output(self) -> str:
        # The text is masked before it is cut, so that the cut cannot leave half a secret.
        text = mask(self.client.credentials.mask(self._output_tail.decode(errors="replace")))
        text = text.strip()
        if len(text) > SHOWN_CHARACTERS:
            text = f"…{text[-SHOWN_CHARACTERS:]}"
        confinement = self._program.confinement
        note = confinement.explain(text) if confinement else ""
        if note:
            text += f"\n{note}"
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

    def _on_exit(self, exited: asyncio.Future[int]) -> None:
        status = exited.result()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self.lose(Disconnected(f"{how}.{self.recent_output()}"))

    def _on_output(self, fd: int, data: bytes) -> None:
        if self.lost:
            return
        if fd == STDERR or not self._pending:
            self.count_unsolicited(len(data) // BYTES_PER_MESSAGE)
        if fd == STDERR:
            self._keep_output(data)
            return
        if not data:
            # An exiting server also closes its stdout, so wait for its exit status, which says more.
            self._loop.call_later(EXIT_SECONDS, self._on_stdout_closed)
            data = b"\n"  # The last line may lack a newline.
        for line in self._lines.feed(data):
            if isinstance(line, ProtocolError):
                self._fail_request(line)
                continue
            try:
                self.receive(decode(line))
            except ProtocolError as error:
                self._read_stray_line(line, error)

    def _read_stray_line(self, line: bytes, error: ProtocolError) -> None:
        """Read a line that is a banner, a `print`, a broken message, or a message with a `print` on it."""
        self.count_unsolicited()
        is_message = b'"jsonrpc"' in line
        found = list(messages_in(line)) if is_message else []
        for message in found:
            if not self.is_echo(message):
                self.receive(message)
        if found:
            return
        if is_message and b'"method"' not in line[:100] and self.is_waiting(error.id):
            self._fail_request(error)
        elif line.strip():
            self._keep_output(line + b"\n")

    def _fail_request(self, error: ProtocolError) -> None:
        """Fail the request that an unreadable response was for, or all if that is unknown, so none hangs."""
        failure = unreadable(error)
        if error.id is None:
            self.fail_all(failure)
        else:
            self.finish_request(error.id, failure)

    def _on_stdout_closed(self) -> None:
        self.lose(Disconnected(f"closed its stdout.{self.recent_output()}"))

    def _keep_output(self, data: bytes) -> None:
        self._output_tail += data
        del self._output_tail[:-KEPT_BYTES]


def messages_in(line: bytes) -> Iterator[Message]:
    """Yield the whole JSON-RPC messages within a line. Bytes that are not UTF-8 become U+FFFD."""
    text = line.decode(errors="replace")
    position = 0
    for _ in range(MAX_ATTEMPTS):
        start = _MESSAGE_START.search(text, position)
        if start is None:
            return
        position = start.end()
        try:
            _, position = json.JSONDecoder().raw_decode(text, start.start())
            message = decode(text[start.start() : position].encode())
        except (ValueError, RecursionError, ProtocolError):
            continue
        yield message
