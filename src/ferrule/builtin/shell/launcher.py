"""This module turns a call of `bash` into the command line that runs it, confined or not."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ferrule.builtin.shell import limits
from ferrule.builtin.shell.changes import NewProtectedFiles, WriteTainter
from ferrule.builtin.shell.conversations import Conversation
from ferrule.builtin.shell.launch import Launch, Request
from ferrule.builtin.shell.plan import Plan
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.indexes import IndexSettings
from ferrule.system.sandbox.layout import Layout, is_inside
from ferrule.system.sandbox.programs import path_folders, toolchains
from ferrule.system.sandbox.proxy import proxy_variables
from ferrule.system.sandbox.table import Sandbox
from ferrule.workspace import layouts
from ferrule.workspace.reads import ReadWatcher

_NON_INTERACTIVE = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_EDITOR": "true",  # git keeps the message that it proposes, as `rebase --continue` needs.
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
}
_TOOLCHAIN_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "RUSTUP_HOME", "PYENV_VERSION")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_MERGE_STREAMS = "exec 2>&1; "  # A single pipe keeps errors in order with the output.


class Launcher:
    """A Launcher builds each command's `Launch` from the shell's settings. Its methods block."""

    def __init__(self, sandbox: Sandbox, env: Mapping[str, str]) -> None:
        self.sandbox = sandbox
        self.hosts = sandbox.listed_hosts()
        self.backend = Backend()
        self._env = dict(env)
        self._programs: dict[str, list[str]] = {}
        self._watchers: dict[tuple[str, ...], ReadWatcher] = {}

    def programs(self, root: str) -> list[str]:
        """Return the paths that the programs on the PATH and the workspace's own Python need."""
        if root not in self._programs:
            folders = [*path_folders(self._env.get("PATH")), Path(root, ".venv/bin"), Path(root, "venv/bin")]
            _, write = layouts.granted_paths(self.sandbox, root)
            self._programs[root] = toolchains(folders, [os.path.realpath(path) for path in [root, *write]])
        return self._programs[root]

    def unconfined(self, request: Request, root: str, cwd: str) -> Launch:
        if request.unconfined:  # A person has approved this very command, which may need their logins.
            env = {name: value for name, value in os.environ.items() if not name.startswith("FERRULE_")}
        else:
            env = _inherited(*_TOOLCHAIN_VARIABLES, *_PROXY_VARIABLES) | IndexSettings().variables
        write_tainter = WriteTainter([root], self._watcher([root]).new_log(), may_be_untrusted=True)
        write_tainter.declare_untrusted()
        return Launch(
            request=request,
            command=[shutil.which("bash") or "bash", "-c", _MERGE_STREAMS + request.command],
            cwd=cwd,
            env=env | _NON_INTERACTIVE | self._env,
            untrusted_origin=request.command,
            write_tainter=write_tainter,
        )

    def confined(
        self,
        request: Request,
        plan: Plan,
        conversation: Conversation,
        skill_folders: list[str],
        is_tainted: bool,
    ) -> Launch:
        """Return the launch of a command in the sandbox. Raises `SandboxError`."""
        settings = IndexSettings()
        read, write = layouts.granted_paths(self.sandbox, plan.root)
        read += filter(os.path.isdir, skill_folders)
        layout = self._layout(plan, conversation, settings, read, write)
        env = _NON_INTERACTIVE | _inherited(*_TOOLCHAIN_VARIABLES) | settings.variables
        if request.network:
            prefix = self.backend.prefix_with_network(layout)
            env |= _inherited(*_PROXY_VARIABLES)
        else:
            prefix = self.backend.prefix(layout, self.hosts, conversation.network)
            env |= self._proxy_variables(conversation)
        preamble = limits.LINUX_PREAMBLE if self.backend.is_bubblewrap else ""
        launch = Launch(
            request=request,
            command=["bash", "-c", preamble + _MERGE_STREAMS + request.command],
            cwd=plan.cwd,
            env=env | self._env,
            prefix=prefix,
            layout=layout if self.backend.is_bubblewrap else None,
            sandbox=self.sandbox,
            is_tainted=is_tainted,
        )
        if not plan.runs_git:
            launch.hidden_histories = list(plan.restricted_histories.values())
        # srt's own proxy does not say whether it was used.
        if request.network or (self.hosts and not conversation.proxy):
            launch.untrusted_origin = request.command
        if request.write:
            launch.new_protected = NewProtectedFiles(plan, conversation.own_files)
            launch.index_snapshots = plan.index_snapshots(layout)
        self._track_taint(launch, plan.root, [plan.work_tree, *read, *write], [plan.root, *write])
        return launch

    def _layout(
        self,
        plan: Plan,
        conversation: Conversation,
        settings: IndexSettings,
        read: list[str],
        write: list[str],
    ) -> Layout:
        layout = Layout(cwd=plan.cwd, temporary=conversation.temporary, caches=conversation.caches)
        for path, data in settings.replacements.items():
            if not is_inside(path, [plan.root]):
                layout.replacements[path] = data
        plan.add_to(layout)
        for path in [*read, *write]:
            if not is_inside(os.path.realpath(path), [plan.root]):  # The plan has added the workspace.
                layouts.add_path(layout, path, plan.access, is_writable=plan.write and path in write)
        layouts.add_programs(layout, [*self.programs(plan.root), *settings.paths])
        return layout

    def _track_taint(self, launch: Launch, root: str, readable: list[str], writable: list[str]) -> None:
        watcher = self._watcher(readable)
        log = watcher.new_log()

        def opened_files() -> list[str]:
            return [os.path.relpath(path, root) for path in watcher.opened(log)]

        launch.opened_files = opened_files
        if launch.request.write:
            is_untrusted = launch.is_tainted or bool(launch.untrusted_origin)
            may_be_untrusted = is_untrusted or watcher.has_records or bool(self.hosts)
            folders = [os.path.realpath(path) for path in writable]
            launch.write_tainter = WriteTainter(folders, log, may_be_untrusted)
            if is_untrusted:
                launch.write_tainter.declare_untrusted()

    def _watcher(self, paths: list[str]) -> ReadWatcher:
        folders = tuple(dict.fromkeys(os.path.realpath(path) for path in paths))
        # `setdefault` gives threads that arrive together the same watcher.
        return self._watchers.setdefault(folders, ReadWatcher(folders))

    def _proxy_variables(self, conversation: Conversation) -> dict[str, str]:
        if not conversation.proxy:
            return {}
        # A loopback host with a port is forwarded directly. Only one without a port needs the proxy.
        if any(host.is_loopback and not host.port for host in self.hosts):
            return proxy_variables()
        return proxy_variables(direct="localhost,127.0.0.1,::1")


def _inherited(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
