"""A program that runs under a `sandbox` table: starting it, and how far its results can be trusted."""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from ferrule.core.errors import ToolError
from ferrule.core.result import Result, copy_result
from ferrule.system.disk import user_folder
from ferrule.system.process import Child, Start
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.indexes import Indexes
from ferrule.system.sandbox.network import PrivateNetwork
from ferrule.system.sandbox.programs import SYSTEM, path_folders, program_files, toolchains
from ferrule.system.sandbox.proxy import Proxy, Traffic, proxy_variables
from ferrule.system.sandbox.table import Host, Sandbox, SandboxError
from ferrule.system.sandbox.view import View, is_inside, temporary_folder
from ferrule.workspace import provenance, views
from ferrule.workspace.reads import Reads, TaintedFiles

BLOCKED_KEY = "ferrule/blocked"
"""Where a result's `_meta` lists what the sandbox blocked, for the audit."""
INSTALL_SECONDS = 300
# The programs that download a package and run it, with what makes each keep to its cache.
_RUNNERS = {"npx": {"npm_config_offline": "true"}, "uvx": {"UV_OFFLINE": "1"}}
_FILE_ERROR = re.compile(r"(?i)(?P<write>read-only file system|EROFS)|no such file|ENOENT|unable to open")
_PATH = re.compile(r"(?<![\w/:.])/[^\s'\"`:,()]+")

OnOutput = Callable[[int, bytes], object]


class Confinement:
    """A Confinement starts the processes of one server or command tool, and follows what they do."""

    def __init__(self, name: str, sandbox: Sandbox, cwd: str) -> None:
        self.sandbox = sandbox
        self._name = name
        self._cwd = os.path.realpath(cwd)
        self._backend = Backend()
        self._hosts = sandbox.listed_hosts()
        self._idle_networks: list[PrivateNetwork] = []
        self._proxies: set[Proxy] = set()
        self._calls: set[Traffic] = set()
        self._read: list[str] = []
        self._write: list[str] = []
        self._shown: list[str] = []
        self._programs: dict[tuple[str, ...], list[str]] = {}
        self._tainted: TaintedFiles | None = None
        self._reads: dict[Child, Reads] = {}
        """For each process that runs, or that a call under way has used."""

    async def start(
        self,
        command: Sequence[str],
        on_output: OnOutput,
        *,
        env: Mapping[str, str],
        has_input: bool = True,
        own_words: int | None = None,
        kind: type[Child] = Child,
    ) -> Child:
        """Start a program as `kind.start` does. Raises `SandboxError` if it cannot be confined.

        Args:
            own_words: How many of the command's words are its author's, if a model chose the rest.
        """
        own_command = command[:own_words]
        view, indexes = await asyncio.to_thread(self._program_view, own_command, env)
        env = indexes.variables | dict(env)
        offline = _RUNNERS.get(os.path.basename(command[0]))
        stamp = Path(f"{view.caches}.installed")
        installs = offline is not None and not stamp.exists()
        if installs:
            await self._install(own_command, view, indexes)
            stamp.touch()
        if offline and not any(host.covers(index) for host in self._hosts for index in indexes.hosts):
            env = offline | env
        reads = await asyncio.to_thread(self._add_paths, view)
        start_child = partial(kind.start, on_output=on_output, has_input=has_input)
        child = await self._start(start_child, command, view, env, self._hosts)
        self._reads[child] = reads
        if installs:
            child.exited.add_done_callback(partial(_install_again_if_failed, stamp))
        return child

    def _program_view(self, command: Sequence[str], env: Mapping[str, str]) -> tuple[View, Indexes]:
        """Return a view that has only the program, its libraries and its caches."""
        self._read, self._write = views.granted_paths(self.sandbox, self._cwd)
        writable = [os.path.realpath(path) for path in self._write]
        key = (env.get("PATH", ""), *command)
        if key not in self._programs:
            self._programs[key] = toolchains(path_folders(env.get("PATH")), writable)
            self._programs[key] += program_files(command, self._cwd, writable)
        identity = sha256(os.fsencode(repr((self._name, self._cwd, command)))).hexdigest()[:16]
        indexes = Indexes()
        view = View(cwd=self._cwd, temporary="", caches=str(user_folder("cache") / "sandboxes" / identity))
        view.stand_ins |= indexes.stand_ins
        views.add_programs(view, [*self._programs[key], *indexes.paths])
        return view, indexes

    def _add_paths(self, view: View) -> Reads:
        """Add the table's paths to a view, and start to watch the untrusted files among them."""
        paths = [*self._read, *self._write]
        try:
            for path in sorted(paths):
                views.add_path(view, path, is_writable=path in self._write)
            if repositories := [path for path in paths if os.path.exists(os.path.join(path, ".git"))]:
                views.add_git_settings(view, repositories[0], view.hidden)
            self._shown = [*SYSTEM, *view.read, *view.write]
            self._tainted = self._tainted or TaintedFiles([os.path.realpath(path) for path in paths])
            return self._tainted.start()
        except ToolError as error:
            raise SandboxError(f"the paths of its sandbox cannot be checked. {error}") from None

    async def _install(self, command: Sequence[str], view: View, indexes: Indexes) -> None:
        """Let npx or uvx fill its cache, in a run with the package indexes and none of the user's data."""
        await asyncio.to_thread(shutil.rmtree, view.caches, ignore_errors=True)
        os.makedirs(view.caches, exist_ok=True)
        answered = asyncio.get_running_loop().create_future()

        def on_output(stream: int, data: bytes) -> None:
            if stream == 1 and data.startswith(b"{") and not answered.done():
                answered.set_result(None)

        start_child = partial(Child.start, on_output=on_output)
        child = await self._start(start_child, command, view, indexes.variables, indexes.hosts)
        try:
            # A server that has started either ends with its input or answers this.
            child.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
            child.stdin.close()
            await asyncio.wait(
                [child.exited, answered], timeout=INSTALL_SECONDS, return_when="FIRST_COMPLETED"
            )
        finally:
            child.kill()
            await asyncio.shield(child.exited)

    async def _start(
        self,
        start_child: Start,
        command: Sequence[str],
        view: View,
        env: Mapping[str, str],
        hosts: list[Host],
    ) -> Child:
        # A network takes longer to make than many commands take to run, so it is used again.
        idle_networks = self._idle_networks if hosts is self._hosts else []
        network = (
            idle_networks.pop()
            if idle_networks
            else await asyncio.to_thread(self._backend.new_network, hosts)
        )
        temporary, proxy = temporary_folder(), Proxy(hosts)

        def release(_: object = None) -> None:
            proxy.close()
            self._proxies.discard(proxy)
            temporary.cleanup()
            if network:
                idle_networks.append(network)

        try:
            view.temporary = temporary.name
            words = [*self._backend.wrap(view, hosts, network), *command]
            if network:
                await proxy.start(network.listeners)
                env = {**env, **proxy_variables()}
            self._proxies.add(proxy)
            for traffic in self._calls:
                proxy.watch(traffic)
            child = await start_child(words, cwd=self._cwd, env=env)
        except BaseException:
            release()
            raise
        child.exited.add_done_callback(release)
        return child

    async def follow(
        self, call: Callable[[], Awaitable[Result]], is_tainted: bool, is_read_only: bool
    ) -> Result:
        """Make a call, mark its result and files by what the process read, and say what was blocked."""
        traffic = self._begin_call()
        since = time.time_ns() - provenance.CLOCK_TICK_NS
        try:
            result = await call()
        except ToolError as error:
            if not (traffic.blocked or self._opened() or self._blocked_paths(str(error))):
                raise
            result = Result(str(error), is_error=True)
        finally:
            opened = self._opened()
            self._end_call(traffic)
            if self._write and (traffic.reached or ((is_tainted or opened) and not is_read_only)):
                await asyncio.to_thread(self._taint_written_files, since)
        if opened:
            result = copy_result(result, untrusted=True, origin=os.path.relpath(opened[0], self._cwd))
        if traffic.blocked or result.is_error:
            return self._explained(result, traffic.blocked)
        return result

    def _begin_call(self) -> Traffic:
        if not self._calls:
            self._reads = {child: reads for child, reads in self._reads.items() if not child.exited.done()}
            if self._tainted:
                self._tainted.catch_up()
        traffic = Traffic()
        self._calls.add(traffic)
        for proxy in self._proxies:
            proxy.watch(traffic)
        return traffic

    def _end_call(self, traffic: Traffic) -> None:
        self._calls.discard(traffic)
        for proxy in self._proxies:
            proxy.unwatch(traffic)

    def _opened(self) -> list[str]:
        """Return the untrusted files that a process has opened in its life, since it may remember them."""
        return self._tainted.opened(*self._reads.values()) if self._tainted else []

    def _taint_written_files(self, since: int) -> None:
        for path in self._write:
            provenance.Span(os.path.realpath(path), since, time.time_ns()).close()
        self._opened()  # The process has had these files open, so they count as read.

    def _explained(self, result: Result, hosts: list[str]) -> Result:
        blocked = self._blocked_paths(result.text) if result.is_error else {}
        if hosts:
            blocked["hosts"] = hosts
        if not blocked:
            return result
        content = [*result.content]
        if result.is_error:
            content += Result(self._note(blocked)).content
        listed = [value for values in blocked.values() for value in values]
        return copy_result(result, content=content, meta={**(result.meta or {}), BLOCKED_KEY: listed})

    def explain(self, error_text: str) -> str:
        """Return a note on the paths that an error names and the sandbox blocks, or nothing."""
        return self._note(self._blocked_paths(error_text))

    def _note(self, blocked: dict[str, list[str]]) -> str:
        return "\n".join(blocked_note(self.sandbox, key, values) for key, values in blocked.items())

    def _blocked_paths(self, error_text: str) -> dict[str, list[str]]:
        """The kernel does not report a path that is not there, so this goes by what the process says."""
        blocked: dict[str, list[str]] = {}
        for line in error_text[-4000:].splitlines():
            if error := _FILE_ERROR.search(line):
                key, allowed = ("write", self._write) if error["write"] else ("read", self._shown)
                paths = [path for path in _PATH.findall(line) if not is_inside(path, allowed)]
                if paths:
                    blocked[key] = paths[-1:]
        return blocked


def _install_again_if_failed(stamp: Path, exited: asyncio.Future[int]) -> None:
    """If a program fails in its first run, its download may be the cause."""
    if exited.result() > 0:
        stamp.unlink(missing_ok=True)


def blocked_note(sandbox: Sandbox, key: str, values: list[str]) -> str:
    """Return the sentence that says what was blocked, with the line of config that would allow it."""
    line = sandbox.line_with(key, values)
    return f"The sandbox blocks {', '.join(values)}. To allow that, the user can write: {line}"


def trust_flags(sandbox: Sandbox, has_credentials: bool) -> dict[str, Any]:
    """Return the options of a tool that follow from its table, whatever its own hints say."""
    has_paths, has_hosts = bool(sandbox.read or sandbox.write), bool(sandbox.hosts)
    return {
        "untrusted": has_hosts,
        "private": has_paths or (has_hosts and has_credentials),
        "open_world": sandbox.is_open_world,
    }
