"""This module creates a Linux network namespace with only a loopback, for confined processes to share."""

import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence

from ferrule.system.sandbox.programs import trusted_program
from ferrule.system.sandbox.proxy import PORT
from ferrule.system.sandbox.table import Host, SandboxError

# This script runs in the new namespaces. It sends back their descriptors, and a listening socket for each
# address. Its time adds to every server's start, so it avoids importing `socket` and skips Python's shutdown.
_CREATE_SCRIPT = """
import _socket, posix, sys
descriptors = [posix.open(f"/proc/self/ns/{kind}", posix.O_RDONLY) for kind in ("user", "net")]
for address, port in zip(sys.argv[1::2], sys.argv[2::2]):
    listener = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    listener.bind((address, int(port)))
    listener.listen(128)
    descriptors.append(listener.detach())
packed = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
_socket.socket(fileno=0).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
posix._exit(0)
"""


class PrivateNetwork:
    """A PrivateNetwork lasts as long as this object, and needs no process to hold it open.

    Its listening sockets are inside the namespace, but Ferrule accepts their connections from outside.
    They are the only way out, so a process cannot bypass the proxy. Raises `SandboxError`.
    """

    def __init__(self, bubblewrap: str, hosts: Sequence[Host]) -> None:
        self._nsenter = trusted_program("nsenter") or ""
        if not self._nsenter:
            raise SandboxError("nsenter, of util-linux, is not installed")
        forwarded: dict[tuple[str, int], Host | None] = {("127.0.0.1", PORT): None}
        for host in hosts:
            if host.is_loopback and host.port:
                forwarded.setdefault((host.name.replace("localhost", "127.0.0.1"), host.port), host)
        self._user, self._net, *descriptors = _create(bubblewrap, list(forwarded))
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        self.listeners = dict(zip(forwarded.values(), sockets, strict=True))
        """This maps each forwarded loopback host to its socket, and None to the HTTP proxy's socket."""
        self.close = weakref.finalize(self, _close, [self._user, self._net], sockets)

    def prefix(self) -> list[str]:
        """Return the arguments that go before a command to run it in this network."""
        descriptors = f"/proc/{os.getpid()}/fd"
        return [
            self._nsenter,
            "--preserve-credentials",
            f"--user={descriptors}/{self._user}",
            f"--net={descriptors}/{self._net}",
        ]


def _create(bubblewrap: str, addresses: list[tuple[str, int]]) -> list[int]:
    """Return the descriptors of new user and network namespaces, and of a socket for each address."""
    command = [bubblewrap, "--unshare-user", "--unshare-net", "--cap-add", "CAP_NET_BIND_SERVICE"]
    command += ["--dev-bind", "/", "/", sys.executable, "-I", "-S", "-c", _CREATE_SCRIPT]
    command += [str(part) for address in addresses for part in address]
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            done = subprocess.run(command, stdin=theirs.fileno(), capture_output=True, check=False)
        if done.returncode:
            raise SandboxError(f"bubblewrap does not work: {done.stderr.decode(errors='replace').strip()}")
        descriptors = socket.recv_fds(ours, 1, len(addresses) + 2)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


def _close(namespaces: list[int], sockets: list[socket.socket]) -> None:
    for descriptor in namespaces:
        os.close(descriptor)
    for listener in sockets:
        listener.close()
