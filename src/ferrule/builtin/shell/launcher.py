"""Turning a call of `bash` into the command line that runs it, confined or not."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ferrule.builtin.shell import limits
from ferrule.builtin.shell.changes import ChangeTracker, NewProtectedFiles
from ferrule.builtin.shell.conversations import Conversation
from ferrule.builtin.shell.launch import Launch, Request
from ferrule.builtin.shell.plan import Plan
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.indexes import Indexes
from ferrule.system.sandbox.programs import path_folders, toolchains
from ferrule.system.sandbox.proxy import proxy_variables
from ferrule.system.sandbox.table import Sandbox
from ferrule.system.sandbox.view import View, is_inside
from ferrule.workspace import views
from ferrule.workspace.reads import TaintedFiles

_QUIET = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
}
_TOOLCHAIN_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "RUSTUP_HOME", "PYENV_VERSION")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")


class Launcher:
    """A Launcher holds the shell's settings, and what it has learnt of this machine. Its methods block."""

    def __init__(self, sandbox: Sandbox, env: Mapping[str, str]) -> None:
        self.sandbox = sandbox
        self.hosts = sandbox.listed_hosts()
        self.backend = Backend()
        self._env = dict(env)
        self._programs: dict[str, list[str]] = {}
        self._tainted: dict[tuple[str, ...], TaintedFiles] = {}

    def programs(self, root: str) -> list[str]:
        """Return what the programs on the PATH and the workspace's own Python need."""
        if root not in self._programs:
            folders = [*path_folders(self._env.get("PATH")), Path(root, ".venv/bin"), Path(root, "venv/bin")]
            writable = [root, *views.granted_paths(self.sandbox, root)[1]]
            self._programs[root] = toolchains(folders, [os.path.realpath(path) for path in writable])
        return self._programs[root]

    def unconfined(self, request: Request, root: str, cwd: str) -> Launch:
        if request.unconfined:  # The person has agreed to this very command, which may need their logins.
            env = {name: value for name, value in os.environ.items() if not name.startswith("FERRULE_")}
        else:
            env = _inherited(*_TOOLCHAIN_VARIABLES, *_PROXY_VARIABLES) | Indexes().variables
        taint = ChangeTracker([root], self._tainted_files([root]), may_be_untrusted=True)
        taint.keep_open()
        words = [shutil.which("bash") or "bash", "-c", f"exec 2>&1; {request.command}"]
        return Launch(
            request=request,
            words=words,
            cwd=cwd,
            env=env | _QUIET | self._env,
            source=request.command,
            taint=taint,
        )

    def confined(
        self, request: Request, plan: Plan, conversation: Conversation, shared: list[str], is_tainted: bool
    ) -> Launch:
        """Raises `SandboxError`. `shared` are the folders of skills."""
        root, indexes = plan.root, Indexes()
        view = View(cwd=plan.cwd, temporary=conversation.temporary, caches=conversation.caches)
        view.stand_ins |= {
            path: data for path, data in indexes.stand_ins.items() if not is_inside(path, [root])
        }
        env = _QUIET | _inherited(*_TOOLCHAIN_VARIABLES) | indexes.variables
        plan.fill(view)
        read, write = views.granted_paths(self.sandbox, root)
        for path in [*read, *write, *filter(os.path.isdir, shared)]:
            if not is_inside(os.path.realpath(path), [root]):  # The workspace's own rules decide there.
                views.add_path(view, path, is_writable=request.write and path in write)
        views.add_programs(view, [*self.programs(root), *indexes.paths])
        if request.network:
            words = self.backend.wrap_with_network(view)
            env |= _inherited(*_PROXY_VARIABLES)
        else:
            words = self.backend.wrap(view, self.hosts, conversation.network)
            env |= self._proxy_variables(conversation)
        preamble = limits.LINUX_PREAMBLE if self.backend.is_bubblewrap else ""
        # One pipe keeps errors in order with the output.
        words += ["bash", "-c", f"{preamble}exec 2>&1; {request.command}"]
        launch = Launch(request=request, words=words, cwd=plan.cwd, env=env | self._env, sandbox=self.sandbox)
        launch.is_tainted = is_tainted
        if not plan.runs_git:
            launch.closed_histories = list(plan.concerns.values())
        # srt's own proxy does not say whether it was used.
        if request.network or (self.hosts and not conversation.proxy):
            launch.source = request.command
        top = plan.outer.top if plan.outer else root
        self._watch(launch, root, [top, *read, *write, *shared], [root, *write])
        if request.write:
            launch.new_protected = NewProtectedFiles(plan, conversation.made)
        return launch

    def _watch(self, launch: Launch, root: str, readable: list[str], writable: list[str]) -> None:
        tainted = self._tainted_files(readable)
        reads = tainted.start()
        launch.opened = lambda: [os.path.relpath(path, root) for path in tainted.opened(reads)]
        if launch.request.write:
            is_untrusted = launch.is_tainted or bool(launch.source)
            may_be_untrusted = is_untrusted or tainted.has_any or bool(self.hosts)
            launch.taint = ChangeTracker(
                [os.path.realpath(path) for path in writable], tainted, may_be_untrusted
            )
            if is_untrusted:
                launch.taint.keep_open()

    def _tainted_files(self, paths: list[str]) -> TaintedFiles:
        folders = tuple(dict.fromkeys(os.path.realpath(path) for path in paths))
        return self._tainted.setdefault(folders, TaintedFiles(folders))

    def _proxy_variables(self, conversation: Conversation) -> dict[str, str]:
        if not conversation.proxy:
            return {}
        # A loopback host with a port is forwarded. Only one without needs the proxy.
        if any(host.is_loopback and not host.port for host in self.hosts):
            return proxy_variables()
        return proxy_variables(direct="localhost,127.0.0.1,::1")


def _inherited(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
