"""Several processes behind one port.

The parent deals out connections in turn. Left to accept for themselves, one worker often takes them all.
"""

import asyncio
import multiprocessing
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.mcp.server.http.app import App
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.http.uvicorn_server import HttpProtocol, HttpServer
from ferrule.mcp.server.reloading import Reloader
from ferrule.system import loop

RESTART_SECONDS = 1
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
        places = [Siblings(folder, number, count, address) for number in range(count)]
        pool = _Pool(app, listener, places, reloader)
        stack.callback(pool.stop)
        stack.callback(on_stop)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        pool.start()
        announce()
        pool.deal()


class _Pool:
    """Each worker has a channel. It carries connections down, and one word up: ready, or why not."""

    def __init__(
        self, app: App, listener: socket.socket, places: list[Siblings], reloader: Reloader | None
    ) -> None:
        self._reloader = reloader
        self._hangups: list[socket.socket] = []
        self._app, self._listener, self._places = app, listener, places
        self._workers: dict[socket.socket, tuple[Siblings, multiprocessing.process.BaseProcess]] = {}
        self._ready: deque[socket.socket] = deque()

    def start(self) -> None:
        if self._reloader:  # The handler only wakes `deal`, which may be in the middle of something.
            self._hangups = list(socket.socketpair())
            signal.signal(signal.SIGHUP, lambda *_: self._hangups[1].send(b"."))
        for channel in [*map(self._fork, self._places)]:
            word = channel.recv(4096)
            if word != _READY:
                raise SetupError(word.decode(errors="replace") or "A worker ended before it could serve.")
            self._admit(channel)

    def deal(self) -> None:
        self._listener.setblocking(False)
        while True:
            watched = [*self._workers, *self._hangups[:1]]
            if self._ready:
                watched.append(self._listener)
            for readable in wait(watched):
                if readable is self._listener:
                    self._hand_over()
                elif readable in self._hangups:
                    self._reload()
                elif isinstance(readable, socket.socket):
                    self._hear(readable)

    def stop(self) -> None:
        self._close_sockets()
        for _, process in self._workers.values():
            process.join()

    def _reload(self) -> None:
        """Have each worker reload, and reload here too, for the workers that start later."""
        assert self._reloader
        self._hangups[0].recv(4096)
        for _, process in self._workers.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGHUP)
        self._reloader.reload_closed()

    def _close_sockets(self) -> None:
        for each in (self._listener, *self._workers):
            each.close()

    def _admit(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._ready.append(channel)

    def _hand_over(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as connection:
            for _ in range(len(self._ready)):
                self._ready.rotate()
                with suppress(OSError):  # That worker is far behind, or has just ended.
                    socket.send_fds(self._ready[0], [b"."], [connection.fileno()])
                    return

    def _hear(self, channel: socket.socket) -> None:
        word = b""
        with suppress(ConnectionError):
            word = channel.recv(4096)
        if word == _READY:
            return self._admit(channel)
        log.warning("A worker has ended, and another is starting. %s", word.decode(errors="replace"))
        place, _ = self._workers.pop(channel)
        if channel in self._ready:
            self._ready.remove(channel)
        channel.close()
        self._fork(place, RESTART_SECONDS)
        return None

    def _fork(self, place: Siblings, delay: float = 0) -> socket.socket:
        ours, theirs = socket.socketpair()
        process = multiprocessing.get_context("fork").Process(target=self._work, args=(place, theirs, delay))
        self._workers[ours] = place, process
        # The worker takes a SIGHUP only once it is open.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP] if self._reloader else [])
        with theirs:
            process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        return ours

    def _work(self, place: Siblings, channel: socket.socket, delay: float) -> None:
        self._close_sockets()  # Or a channel would stay open when the parent closes it.
        self._app.siblings = place
        with suppress(KeyboardInterrupt, BrokenPipeError):
            time.sleep(delay)
            try:
                loop.run(_Worker(self._app, channel, self._reloader).live(place.listen()))
            except SetupError as error:
                channel.sendall(mask(str(error)).encode()[:4096])


class _Worker(HttpServer):
    def __init__(self, app: App, channel: socket.socket, reloader: Reloader | None) -> None:
        super().__init__(app, lambda: None, reloader)
        self._channel = channel
        self._connecting: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        asyncio.get_running_loop().add_reader(self._channel, self._take)
        self._channel.sendall(_READY)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._channel)
        self._channel.close()
        await super().shutdown(sockets)

    def _take(self) -> None:
        running = asyncio.get_running_loop()
        word, descriptors = b"", list[int]()
        with suppress(ConnectionError):
            word, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not word:  # The parent is stopping, or was killed.
            running.remove_reader(self._channel)
            self.should_exit = True
        for descriptor in descriptors:
            connection = socket.socket(fileno=descriptor)
            connection.set_inheritable(False)
            task = running.create_task(running.connect_accepted_socket(self._new_protocol, connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    def _new_protocol(self) -> asyncio.Protocol:
        return HttpProtocol(self.config, self.server_state, {})
