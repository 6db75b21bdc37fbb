"""This module starts confined processes that each have their own temporary folder, network and proxy."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from ferrule.system.process import Child, OnOutput
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.layout import Layout
from ferrule.system.sandbox.network import PrivateNetwork
from ferrule.system.sandbox.proxy import Proxy, Traffic, proxy_variables
from ferrule.system.sandbox.scratch import temporary_folder
from ferrule.system.sandbox.standby import Standby
from ferrule.system.sandbox.table import Host
from ferrule.system.threads import in_thread


class SandboxPool:
    """A SandboxPool starts processes that can reach the same hosts, and records their traffic.

    Creating a network takes longer than many commands take to run, so a later process reuses it.
    """

    def __init__(self, backend: Backend, hosts: Sequence[Host]) -> None:
        self.hosts = hosts
        self._backend = backend
        self._idle_networks: list[PrivateNetwork] = []
        self._first_network: asyncio.Task[None] | None = None
        self._proxies: set[Proxy] = set()
        self._recordings: set[Traffic] = set()
        self._standby = Standby()

    @property
    def is_idle(self) -> bool:
        """Return whether no call is recording traffic."""
        return not self._recordings

    @contextmanager
    def record_traffic(self) -> Iterator[Traffic]:
        """Record the traffic of all the pool's processes, including those that start meanwhile."""
        traffic = Traffic()
        self._recordings.add(traffic)
        for proxy in self._proxies:
            proxy.watch(traffic)
        try:
            yield traffic
        finally:
            self._recordings.discard(traffic)
            for proxy in self._proxies:
                proxy.unwatch(traffic)

    def prepare_network(self) -> None:
        """Start to create the first network, so that this overlaps with the caller's other preparations."""
        if self._first_network is None:
            self._first_network = asyncio.create_task(self._add_idle_network())

    async def _add_idle_network(self) -> None:
        with suppress(OSError):  # `start` tries again, and reports the error.
            network = await in_thread(self._backend.new_network, self.hosts)
            if network:
                self._idle_networks.append(network)

    async def start(
        self,
        command: Sequence[str],
        on_output: OnOutput,
        layout: Layout,
        env: Mapping[str, str],
        *,
        has_input: bool = True,
        kind: type[Child] = Child,
    ) -> Child:
        """Start a confined program as `kind.start` does. Raises `SandboxError`."""
        start = partial(self._start_in_new_sandbox, layout=layout, env=env, kind=kind)
        if has_input or not self._backend.is_bubblewrap:
            return await start(command, on_output, has_input=has_input)
        return await self._standby.start(start, command, on_output, layout, settings=(env, kind))

    async def _start_in_new_sandbox(
        self,
        command: Sequence[str],
        on_output: OnOutput,
        *,
        layout: Layout,
        env: Mapping[str, str],
        has_input: bool,
        kind: type[Child],
    ) -> Child:
        network = await self._take_network()
        temporary = temporary_folder()
        proxy = Proxy(self.hosts)

        def release(_: object = None) -> None:
            proxy.close()
            self._proxies.discard(proxy)
            temporary.cleanup()
            if network:
                self._idle_networks.append(network)

        try:
            prefix = self._backend.prefix(replace(layout, temporary=temporary.name), self.hosts, network)
            if network:
                await proxy.start(network.listeners)
                env = {**env, **proxy_variables()}
            self._proxies.add(proxy)
            for traffic in self._recordings:
                proxy.watch(traffic)
            child = await kind.start(
                [*prefix, *command], on_output, cwd=layout.cwd, env=env, has_input=has_input
            )
        except BaseException:
            release()
            raise
        child.exited.add_done_callback(release)
        return child

    async def _take_network(self) -> PrivateNetwork | None:
        if self._first_network and not self._first_network.done():
            await asyncio.wait([self._first_network])
        if self._idle_networks:
            return self._idle_networks.pop()
        return await in_thread(self._backend.new_network, self.hosts)
