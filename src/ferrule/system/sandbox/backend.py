"""Choosing how to confine processes on this machine, and starting one."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property

from ferrule.system.sandbox import bubblewrap, srt
from ferrule.system.sandbox.network import PrivateNetwork
from ferrule.system.sandbox.programs import trusted_program
from ferrule.system.sandbox.table import Host, SandboxError
from ferrule.system.sandbox.view import View


class Backend:
    """The Backend is bubblewrap on Linux and srt on macOS. `FERRULE_SANDBOX=srt` picks srt on Linux too."""

    def __init__(self) -> None:
        self.is_bubblewrap = sys.platform == "linux" and os.environ.get("FERRULE_SANDBOX") != "srt"
        self._network_problem: str | None = None

    @cached_property
    def program(self) -> str:
        """Its path. Raises `SandboxError`."""
        if sys.platform == "win32":
            raise SandboxError("Windows has no sandbox")
        if path := trusted_program("bwrap" if self.is_bubblewrap else "srt"):
            return path
        if self.is_bubblewrap:
            raise SandboxError("bubblewrap is not installed")
        raise SandboxError("srt is not installed (npm install -g @anthropic-ai/sandbox-runtime)")

    @property
    def is_installed(self) -> bool:
        try:
            return bool(self.program)
        except SandboxError:
            return False

    @cached_property
    def problem(self) -> str:
        """Why processes cannot be confined here, or nothing."""
        try:
            program = self.program
        except SandboxError as error:
            return str(error)
        return bubblewrap.problem(program) if self.is_bubblewrap else ""

    def new_network(self, hosts: Sequence[Host]) -> PrivateNetwork | None:
        """Return a network for a `Proxy` to serve, unless the back end has a proxy of its own."""
        return PrivateNetwork(self.program, hosts) if self.is_bubblewrap else None

    def checked_network(self, hosts: Sequence[Host]) -> PrivateNetwork | None:
        """Do as `new_network`, and try the first one out: a system may allow bubblewrap and not nsenter."""
        network = self.new_network(hosts)
        if network and self._network_problem is None:
            self._network_problem = bubblewrap.problem(*network.enter(), self.program)
        if self._network_problem:
            raise SandboxError(self._network_problem)
        return network

    def wrap(
        self, view: View, hosts: Sequence[Host] = (), network: PrivateNetwork | None = None
    ) -> list[str]:
        """Return the words to put before a command that may reach some hosts. Raises `SandboxError`."""
        if not self.is_bubblewrap:
            return srt.wrap(self.program, view, hosts)
        if network:
            return network.enter() + bubblewrap.wrap(self.program, view, shares_network=True)
        return bubblewrap.wrap(self.program, view, shares_network=False)

    def wrap_with_network(self, view: View) -> list[str]:
        """Return the words to put before a command that gets this machine's network. srt has none."""
        view.read.append(os.path.realpath("/etc/resolv.conf"))
        return bubblewrap.wrap(self.program, view, shares_network=True)
