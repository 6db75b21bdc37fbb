"""This module chooses the program that confines processes on this machine."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property

from ferrule.system.sandbox import bubblewrap, srt
from ferrule.system.sandbox.layout import Layout
from ferrule.system.sandbox.network import PrivateNetwork
from ferrule.system.sandbox.programs import trusted_program
from ferrule.system.sandbox.table import Host, SandboxError


class Backend:
    """The Backend is bubblewrap on Linux and srt on macOS. `FERRULE_SANDBOX=srt` picks srt on Linux too."""

    def __init__(self) -> None:
        self.is_bubblewrap = sys.platform == "linux" and os.environ.get("FERRULE_SANDBOX") != "srt"
        self._network_problem: str | None = None

    @cached_property
    def program(self) -> str:
        """Return the path of bubblewrap or srt. Raises `SandboxError`."""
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
        """Return the reason why processes cannot be confined here, or an empty string if they can."""
        try:
            program = self.program
        except SandboxError as error:
            return str(error)
        return bubblewrap.find_problem([program]) if self.is_bubblewrap else ""

    def new_network(self, hosts: Sequence[Host]) -> PrivateNetwork | None:
        """Return a network for a `Proxy` to serve, or None if the back end has its own proxy."""
        return PrivateNetwork(self.program, hosts) if self.is_bubblewrap else None

    def new_tested_network(self, hosts: Sequence[Host]) -> PrivateNetwork | None:
        """Return a new network. The first is tested, since a system may allow bubblewrap but not nsenter."""
        network = self.new_network(hosts)
        if network and self._network_problem is None:
            self._network_problem = bubblewrap.find_problem([*network.prefix(), self.program])
        if self._network_problem:
            raise SandboxError(self._network_problem)
        return network

    def prefix(
        self, layout: Layout, hosts: Sequence[Host] = (), network: PrivateNetwork | None = None
    ) -> list[str]:
        """Return the arguments that go before a command to confine it. Raises `SandboxError`."""
        if not self.is_bubblewrap:
            return srt.prefix(self.program, layout, hosts)
        if network:
            return network.prefix() + bubblewrap.prefix(self.program, layout, shares_network=True)
        return bubblewrap.prefix(self.program, layout, shares_network=False)

    def prefix_with_network(self, layout: Layout) -> list[str]:
        """Return a prefix that leaves the command this machine's network. Only bubblewrap can do that."""
        layout.read.append(os.path.realpath("/etc/resolv.conf"))
        return bubblewrap.prefix(self.program, layout, shares_network=True)
