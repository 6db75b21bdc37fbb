"""A real PostgreSQL server of a test's own, on loopback."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from support import program

# PostgreSQL will not run as root.
_OWNER = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}


def free_port():
    """Return a port below those of outgoing connections, which could take it before its server listens."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _program(name):
    """Return one of PostgreSQL's programs, which Debian keeps off the PATH."""
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None) or program(name)


class Postgres:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"postgresql://ferrule@127.0.0.1:{self._port}/postgres"
        self._run("initdb", "--username=ferrule", "--auth=trust", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k ''"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "--options", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def _run(self, name, *words):
        command = [_program(name), "--pgdata", self._folder / "data", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self._folder, **_OWNER)


@contextmanager
def postgres():
    """Yield a running server with `url`, `stop()` and `start()`."""
    with tempfile.TemporaryDirectory(prefix="ferrule-postgres-") as name:
        if _OWNER:
            shutil.chown(name, **_OWNER)
        server = Postgres(Path(name))
        server.start()
        try:
            yield server
        finally:
            if Path(name, "data", "postmaster.pid").exists():
                server.stop("immediate")
