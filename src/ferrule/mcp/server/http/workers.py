"""Serve one port with several worker processes.

The parent accepts each connection and passes it to the workers round-robin. If they accepted connections
themselves, one of them would often get all.
"""

import asyncio
import multiprocessing
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.mcp.server.http.app import App
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.http.uvicorn_server import HttpProtocol, HttpServer, Reloading
from ferrule.mcp.server.http.worker_reloads import Coordinator, Voter
from ferrule.mcp.server.reloading import Reloader
from ferrule.mcp.server.sighup import on_sighup
from ferrule.system import loop

RESTART_SECONDS = 1
DECIDING_POLL_SECONDS = 1
_READY = b"\0"


def serve_workers(
    app: App,
    listener: socket.socket,
    announce: Callable[[], None],
    on_stop: Callable[[], None],
    reloader: Reloader | None,
    count: int,
) -> None:
    """Serve until a signal. Then call `on_stop`, and wait for the workers to finish their calls."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="ferrule-")))
        address = listener.getsockname()[:2]
        siblings_of_workers = [Siblings(folder, number, count, address) for number in range(count)]
        pool = _Pool(app, listener, siblings_of_workers, reloader)
        stack.callback(pool.stop)
        stack.callback(on_stop)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        pool.start()
        announce()
        pool.distribute_connections()


class _Member(NamedTuple):
    siblings: Siblings
    process: multiprocessing.process.BaseProcess
    reload_pipe: Connection


class _Pool:
    """A _Pool starts the workers, passes connections to them, and replaces any that ends.

    Each worker has a channel, which is a socket pair. The parent sends connections on it. The worker sends
    one report: that it is ready, or why it could not start.
    """

    def __init__(
        self,
        app: App,
        listener: socket.socket,
        siblings_of_workers: list[Siblings],
        reloader: Reloader | None,
    ) -> None:
        self._reloader = reloader
        self._reloads = Coordinator(reloader)
        self._sighup_pair: list[socket.socket] = []
        self._app = app
        self._listener = listener
        self._siblings_of_workers = siblings_of_workers
        self._workers: dict[socket.socket, _Member] = {}
        self._vacancies: list[Siblings] = []
        self._ready: deque[socket.socket] = deque()

    def start(self) -> None:
        if self._reloader:
            # The handler only wakes the main loop, since a signal can arrive in the middle of any step.
            # The workers inherit it, so a signal to one of them also leads to a reload of all.
            self._sighup_pair = list(socket.socketpair())
            on_sighup(lambda: self._sighup_pair[1].send(b"."))
        channels = [self._fork(siblings) for siblings in self._siblings_of_workers]
        for channel in channels:
            report = channel.recv(4096)
            if report != _READY:
                raise SetupError(report.decode(errors="replace") or "A worker ended before it could serve.")
            self._add_ready_worker(channel)

    def distribute_connections(self) -> None:
        self._listener.setblocking(False)
        while True:
            watched: list[socket.socket | Connection] = [*self._reloads.pipes, *self._workers]
            watched += self._sighup_pair[:1]
            if self._ready:
                watched.append(self._listener)
            for readable in wait(watched, DECIDING_POLL_SECONDS if self._reloads.is_deciding else None):
                if readable is self._listener:
                    self._pass_connection()
                elif isinstance(readable, Connection):
                    self._reloads.read(readable)
                elif readable in self._sighup_pair:
                    self._sighup_pair[0].recv(4096)
                    self._reloads.is_wanted = True
                elif isinstance(readable, socket.socket):
                    self._read_report(readable)
            self._reloads.end_round_if_due()
            if not self._reloads.is_deciding:  # Until then, it is not known which config a new worker needs.
                while self._vacancies:
                    self._fork(self._vacancies.pop(), RESTART_SECONDS)
                self._reloads.begin_round_if_wanted()

    def stop(self) -> None:
        self._close_sockets()
        for member in self._workers.values():
            member.process.join()

    def _close_sockets(self) -> None:
        self._listener.close()
        for channel, member in self._workers.items():
            channel.close()
            member.reload_pipe.close()

    def _add_ready_worker(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._ready.append(channel)

    def _pass_connection(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as connection:
            for _ in range(len(self._ready)):
                self._ready.rotate()
                with suppress(OSError):  # That worker is far behind, or has just ended.
                    socket.send_fds(self._ready[0], [b"."], [connection.fileno()])
                    return

    def _read_report(self, channel: socket.socket) -> None:
        report = b""
        with suppress(ConnectionError):
            report = channel.recv(4096)
        if report == _READY:
            self._add_ready_worker(channel)
            return
        log.warning("A worker has ended, and another is starting. %s", report.decode(errors="replace"))
        member = self._workers.pop(channel)
        self._reloads.remove(member.reload_pipe, was_serving=channel in self._ready)
        if channel in self._ready:
            self._ready.remove(channel)
        channel.close()
        self._vacancies.append(member.siblings)

    def _fork(self, siblings: Siblings, delay: float = 0) -> socket.socket:
        parent_end, worker_end = socket.socketpair()
        parent_pipe, worker_pipe = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=self._run_worker, args=(siblings, worker_end, worker_pipe, delay)
        )
        self._workers[parent_end] = _Member(siblings, process, parent_pipe)
        self._reloads.pipes.append(parent_pipe)
        with worker_end, worker_pipe:
            process.start()
        return parent_end

    def _run_worker(self, siblings: Siblings, channel: socket.socket, pipe: Connection, delay: float) -> None:
        self._close_sockets()  # Otherwise a channel would stay open when the parent closes it.
        self._app.siblings = siblings
        reloading = Voter(self._reloader, pipe).running if self._reloader else None
        with suppress(KeyboardInterrupt, BrokenPipeError):
            time.sleep(delay)
            try:
                loop.run(_Worker(self._app, channel, reloading).run_app(siblings.listen()))
            except SetupError as error:
                channel.sendall(mask(str(error)).encode()[:4096])


class _Worker(HttpServer):
    """A _Worker is a server that gets its connections from the parent process."""

    def __init__(self, app: App, channel: socket.socket, reloading: Reloading | None) -> None:
        super().__init__(app, lambda: None, reloading)
        self._channel = channel
        self._connecting: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        asyncio.get_running_loop().add_reader(self._channel, self._receive_connection)
        self._channel.sendall(_READY)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._channel)
        self._channel.close()
        await super().shutdown(sockets)

    def _receive_connection(self) -> None:
        event_loop = asyncio.get_running_loop()
        data = b""
        descriptors: list[int] = []
        with suppress(ConnectionError):
            data, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not data:  # The parent is stopping, or was killed.
            event_loop.remove_reader(self._channel)
            self.should_exit = True
        for descriptor in descriptors:
            connection = socket.socket(fileno=descriptor)
            connection.set_inheritable(False)
            task = event_loop.create_task(event_loop.connect_accepted_socket(self._new_protocol, connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    def _new_protocol(self) -> asyncio.Protocol:
        return HttpProtocol(self.config, self.server_state, {})
