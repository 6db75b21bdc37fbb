"""This module starts a server or command under a `sandbox` table, and taints its results by what it does."""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from ferrule.core.errors import ToolError
from ferrule.core.result import Result, copy_result
from ferrule.policy.rules import Rule
from ferrule.system.disk import file_identity, user_folder
from ferrule.system.process import Child, OnOutput
from ferrule.system.sandbox import bubblewrap
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.indexes import IndexSettings
from ferrule.system.sandbox.layout import Layout, is_inside
from ferrule.system.sandbox.pool import SandboxPool
from ferrule.system.sandbox.programs import SYSTEM, path_folders, program_files, toolchains
from ferrule.system.sandbox.runners import Download, fill_cache
from ferrule.system.sandbox.table import Sandbox, SandboxError
from ferrule.system.threads import in_thread
from ferrule.workspace import layouts, provenance
from ferrule.workspace.access import Access
from ferrule.workspace.git_history import hide_history, history_of
from ferrule.workspace.reads import ReadLog, ReadWatcher
from ferrule.workspace.unapproved import WritableFolder

BLOCKED_KEY = "ferrule/blocked"
"""Under this key, a result's `_meta` lists what the sandbox blocked, for the audit log."""
RESCAN_SECONDS = 1
_FILE_ERROR = re.compile(r"(?i)(?P<write>read-only file system|EROFS)|no such file|ENOENT|unable to open")
_GIT_ERROR = re.compile(r"(?i)git ?repository|\.git/")
_PATH = re.compile(r"(?<![\w/:.])/[^\s'\"`:,()]+")


class Confinement:
    """A Confinement starts the processes of one server or command tool, and tracks what they do."""

    def __init__(self, name: str, sandbox: Sandbox, cwd: str) -> None:
        self.sandbox = sandbox
        self._name = name
        self._cwd = os.path.realpath(cwd)
        self._backend = Backend()
        self._pool = SandboxPool(self._backend, sandbox.listed_hosts())
        self._rules = Access(self._cwd, (), ())
        self._workspace = self._cwd
        self._read: list[str] = []
        self._write: list[str] = []
        self._visible: list[str] = []
        self._program_paths: dict[tuple[str, ...], list[str]] = {}
        self._blocked_downloads: list[str] = []
        self._hidden_histories: dict[str, str] = {}
        """This maps each git folder whose history is hidden to the reason."""
        self._latest: tuple[Child, Layout] | None = None
        self._mounted: list[tuple[int, int] | None] = []
        """These are the identities that the table's paths had when the latest process started."""
        self._scanned_at = 0.0
        self._scan_lock = asyncio.Lock()
        self._watcher: ReadWatcher | None = None
        self._read_logs: dict[Child, ReadLog] = {}
        """Each process has a log while it runs, and until the calls that used it have ended."""

    def add_rules(self, root: str | os.PathLike[str], rules_on: Callable[[str], Iterable[Rule]]) -> bool:
        """Make processes that start from now on obey the path rules of the file tools.

        Return whether any rule is new. A running server then has to be restarted.

        Args:
            root: The workspace, at which the rules' relative paths start.
            rules_on: Returns the rules on a tool, as `Context.rules` does.
        """
        if not (self.sandbox.read or self.sandbox.write):
            return False
        self._workspace = str(root)
        old = self._rules
        reading = layouts.restrictions([*old.reading, *rules_on("read_file")])
        writing = layouts.restrictions([*old.writing, *rules_on("write_file"), *rules_on("edit_file")])
        if (reading, writing) == (old.reading, old.writing):
            return False
        self._rules = Access(str(root), reading, writing)
        return True

    async def is_outdated(self) -> bool:
        """Return whether a running server must restart, because its mounts no longer fit the files.

        A secret, denied or protected path may be new. Such a path, or one of the table's own, may also have
        been replaced, as when an editor saves a file.
        """
        if not (self._read or self._write):
            return False
        async with self._scan_lock:
            if self._latest is None or time.monotonic() < self._scanned_at + RESCAN_SECONDS:
                return False
            try:
                return await in_thread(self._has_stale_mounts, *self._latest)
            finally:
                self._scanned_at = time.monotonic()

    def _granted_identities(self) -> list[tuple[int, int] | None]:
        return [file_identity(path) for path in [*self._read, *self._write]]

    def _has_stale_mounts(self, child: Child, layout: Layout) -> bool:
        identities = self._granted_identities()
        # While a listed path is missing, a new server could not start.
        if self._backend.is_bubblewrap and identities != self._mounted and None not in identities:
            return True
        current = Layout(cwd=self._cwd)
        self._add_table(current)
        # A socket is left out, because the server itself may have created it.
        needed = {path for path in current.covered_paths() if os.path.isfile(path) or os.path.isdir(path)}
        if not needed <= layout.covered_paths():
            return True
        if not (needed and self._backend.is_bubblewrap):
            return False
        # The kernel removes a mount whose path is deleted or renamed over.
        return not needed <= bubblewrap.mount_points(child.pid)

    async def start(
        self,
        command: Sequence[str],
        on_output: OnOutput,
        *,
        env: Mapping[str, str],
        has_input: bool = True,
        fixed_length: int | None = None,
        kind: type[Child] = Child,
    ) -> Child:
        """Start a program as `kind.start` does. Raises `SandboxError` if it cannot be confined.

        Args:
            fixed_length: How many of the command's items its author wrote, if a model chose the rest.
        """
        fixed_command = command[:fixed_length]
        self._pool.prepare_network()
        layout, settings = await in_thread(self._program_layout, fixed_command, env)
        env = settings.variables | dict(env)
        download = Download.of(fixed_command, settings)
        installed_flag = Path(f"{layout.caches}.installed")
        must_install = download is not None and not installed_flag.exists()
        if download and must_install:
            await in_thread(partial(shutil.rmtree, layout.caches, ignore_errors=True))
            os.makedirs(layout.caches, exist_ok=True)
            self._blocked_downloads = await fill_cache(download, self._backend, layout, self._pool.hosts)
            installed_flag.touch()
        if download and not download.can_reach_index(self._pool.hosts):
            env = download.runner.offline_variables | env
        log = await in_thread(self._add_granted_paths, layout)
        child = await self._pool.start(command, on_output, layout, env, has_input=has_input, kind=kind)
        self._read_logs[child] = log
        self._latest = (child, layout)
        if must_install:
            child.exited.add_done_callback(partial(_install_again_if_failed, installed_flag))
        return child

    def _program_layout(self, command: Sequence[str], env: Mapping[str, str]) -> tuple[Layout, IndexSettings]:
        """Return a layout that has only the program, its libraries and its caches."""
        self._read, self._write = layouts.granted_paths(self.sandbox, self._cwd)
        writable = [os.path.realpath(path) for path in self._write]
        key = (env.get("PATH", ""), *command)
        if key not in self._program_paths:
            on_path = toolchains(path_folders(env.get("PATH")), writable)
            self._program_paths[key] = on_path + program_files(command, self._cwd, writable)
        identity = sha256(os.fsencode(repr((self._name, self._cwd, command)))).hexdigest()[:16]
        settings = IndexSettings(env)
        layout = Layout(cwd=self._cwd, caches=str(user_folder("cache") / "sandboxes" / identity))
        layout.replacements |= settings.replacements
        layouts.add_programs(layout, [*self._program_paths[key], *settings.paths])
        return layout, settings

    def _add_granted_paths(self, layout: Layout) -> ReadLog:
        """Add the table's paths to a layout, and start to watch the tainted files in them."""
        paths = [*self._read, *self._write]
        self._mounted = self._granted_identities()
        try:
            self._add_table(layout)
            repositories = [path for path in paths if os.path.exists(os.path.join(path, ".git"))]
            if repositories:
                layouts.add_git_settings(layout, repositories[0], layout.hidden)
            self._visible = [*SYSTEM, *layout.read, *layout.write]
            if self._watcher is None:
                self._watcher = ReadWatcher([os.path.realpath(path) for path in paths])
            return self._watcher.new_log()
        except ToolError as error:
            raise SandboxError(f"the paths of its sandbox cannot be checked. {error}") from None

    def _add_table(self, layout: Layout) -> None:
        """Add the table's paths, and hide the git histories in them that hold secret or denied files."""
        paths = sorted([*self._read, *self._write])
        real_paths = [os.path.realpath(path) for path in paths]
        hidden_histories = {}
        for path, real_path in zip(paths, real_paths, strict=True):
            found = layouts.add_path(layout, path, self._rules, is_writable=path in self._write)
            for store in found.git_stores:
                git_folder = os.path.dirname(os.path.join(real_path, store))
                if git_folder in real_paths:  # As with a secret file, listing a history allows it.
                    continue
                history = history_of(layouts.access_to(real_path, self._rules), git_folder)
                if reason := history.why_restricted(found):
                    hidden_histories[git_folder] = reason
                    for mount_point in {path, real_path}.intersection([*layout.read, *layout.write]):
                        hide_history(layout, mount_point + git_folder.removeprefix(real_path))
        self._hidden_histories = hidden_histories

    async def follow(
        self, call: Callable[[], Awaitable[Result]], is_tainted: bool, is_read_only: bool
    ) -> Result:
        """Make a call, and deal with all that the process read, wrote or was kept from during it."""
        if is_read_only or not self.sandbox.write:
            return await self._follow_taint(call, is_tainted, is_read_only)
        folders = await in_thread(self._writable_folders)
        notes: list[str] = []

        async def call_and_rename() -> Result:
            try:
                return await call()
            finally:
                notes.extend(await in_thread(self._rename_new_protected_files, folders))

        try:
            result = await self._follow_taint(call_and_rename, is_tainted, is_read_only)
        except ToolError as error:
            if not notes:
                raise
            result = Result(str(error), is_error=True)
        if not notes:
            return result
        return copy_result(result, content=[*result.content, *Result("\n".join(notes)).content])

    def _writable_folders(self) -> list[WritableFolder]:
        folders = []
        with suppress(SandboxError):  # `start` reports a fault in the table.
            _, write = layouts.granted_paths(self.sandbox, self._cwd)
            for path in filter(os.path.isdir, map(os.path.realpath, write)):
                access = layouts.access_to(path, self._rules)
                if access.by_rule(access.reading + access.writing, ".").effect == "allow":
                    folders.append(WritableFolder(access, projects=[self._cwd, self._workspace]))
        return folders

    def _rename_new_protected_files(self, folders: list[WritableFolder]) -> list[str]:
        notes = []
        for folder in folders:
            notes += folder.rename_new_files()
            if folder.has_new_files:  # The next call must not be able to change those that stay.
                self._scanned_at = 0.0
        return notes

    async def _follow_taint(
        self, call: Callable[[], Awaitable[Result]], is_tainted: bool, is_read_only: bool
    ) -> Result:
        """Make a call. Taint its result and files by what the process read, and report what was blocked."""
        if self._pool.is_idle:
            self._catch_up()
        since = time.time_ns() - provenance.CLOCK_TICK_NS
        with self._pool.record_traffic() as traffic:
            try:
                result = await call()
            except ToolError as error:
                if not (traffic.blocked or self._opened_files() or self._blocked_paths(str(error))):
                    raise
                result = Result(str(error), is_error=True)
            finally:
                opened = self._opened_files()
                may_write_taint = (is_tainted or opened) and not is_read_only
                if self._write and (traffic.reached or may_write_taint):
                    await in_thread(self._taint_written_files, since)
                await self._taint_moved_files()
        if opened:
            result = copy_result(result, untrusted=True, origin=os.path.relpath(opened[0], self._cwd))
        if traffic.blocked or result.is_error:
            return self._with_blocked(result, traffic.blocked)
        return result

    def _catch_up(self) -> None:
        """Forget the processes that have ended, and watch the files that were tainted between calls."""
        self._read_logs = {child: log for child, log in self._read_logs.items() if not child.exited.done()}
        if self._watcher:
            self._watcher.catch_up()

    def _opened_files(self) -> list[str]:
        """Return the tainted files that a process has opened since it started, as it may remember them."""
        return self._watcher.opened(*self._read_logs.values()) if self._watcher else []

    def _taint_written_files(self, since: int) -> None:
        for path in self._write:
            provenance.Span(os.path.realpath(path), since, time.time_ns()).close()
        self._opened_files()  # The process has had these files open, so this counts them as read.

    async def _taint_moved_files(self) -> None:
        for log in list(self._read_logs.values()):
            if self._write and log.moved_files():
                await in_thread(log.taint_new_names, [os.path.realpath(path) for path in self._write])

    def _with_blocked(self, result: Result, hosts: list[str]) -> Result:
        """Return a result that lists what was blocked in its `_meta`, and in its text if it is an error."""
        blocked = self._blocked_by_error(result.text) if result.is_error else {}
        if hosts:
            blocked["hosts"] = hosts
        if not blocked:
            return result
        content = list(result.content)
        if result.is_error:
            content += Result(self._note(blocked)).content
        meta = dict(result.meta or {})
        meta[BLOCKED_KEY] = [value for values in blocked.values() for value in values]
        return copy_result(result, content=content, meta=meta)

    def explain(self, error_text: str) -> str:
        """Return a note on how the sandbox may have made a server exit with an error."""
        note = self._note(self._blocked_by_error(error_text))
        return note or f"It ran in a sandbox ({self.sandbox.describe()}), and saw no other paths or hosts."

    def _note(self, blocked: dict[str, list[str]]) -> str:
        lines = []
        for key, values in blocked.items():
            lines += [f"{reason}." for path, reason in self._hidden_histories.items() if path in values]
            lines.append(self.sandbox.blocked_note(key, values))
        return "\n".join(lines)

    def _blocked_by_error(self, error_text: str) -> dict[str, list[str]]:
        blocked = self._blocked_paths(error_text)
        if self._blocked_downloads:
            blocked["hosts"] = self._blocked_downloads
        return blocked

    def _blocked_paths(self, error_text: str) -> dict[str, list[str]]:
        """Return the unlisted paths that an error names, under `read` or `write`.

        The kernel does not report an attempt on a path that is not mounted, so this relies on the text.
        """
        blocked: dict[str, list[str]] = {}
        for line in error_text[-4000:].splitlines():
            error = _FILE_ERROR.search(line)
            if not error:
                continue
            key = "write" if error["write"] else "read"
            allowed = self._write if error["write"] else self._visible
            paths = [path for path in _PATH.findall(line) if not is_inside(path, allowed)]
            if paths:
                blocked[key] = paths[-1:]
        if _GIT_ERROR.search(error_text):
            for git_folder in self._hidden_histories:
                key = "write" if is_inside(git_folder, self._write) else "read"
                blocked.setdefault(key, []).append(git_folder)
        return blocked


def _install_again_if_failed(installed_flag: Path, exited: asyncio.Future[int]) -> None:
    """Have a program downloaded again if its first run failed, since the download may be the cause."""
    if exited.result() > 0:
        installed_flag.unlink(missing_ok=True)


def trust_flags(sandbox: Sandbox, has_credentials: bool) -> dict[str, Any]:
    """Return the options of a tool that follow from its table, whatever its own hints say."""
    has_paths = bool(sandbox.read or sandbox.write)
    has_hosts = bool(sandbox.hosts)
    return {
        "untrusted": has_hosts,
        "private": has_paths or (has_hosts and has_credentials),
        "open_world": sandbox.is_open_world,
    }
