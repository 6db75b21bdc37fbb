"""How one command is started, and what is learnt about it while it runs."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from ferrule.builtin.shell import hints
from ferrule.builtin.shell.changes import ChangeTracker, NewProtectedFiles
from ferrule.system.sandbox.proxy import Traffic
from ferrule.system.sandbox.table import Sandbox
from ferrule.workspace.confinement import BLOCKED_KEY, blocked_note


class Request(Struct, frozen=True):
    """A Request is the arguments of a call of `bash`."""

    command: str
    write: bool = False
    network: bool = False
    unconfined: bool = False
    timeout: float | None = None
    cwd: str = "."
    background: bool = False


class Launch(Struct, kw_only=True):
    """A Launch is a command that is ready to start. The methods that look at files block."""

    request: Request
    words: list[str]
    cwd: str
    env: dict[str, str]
    source: str = ""
    """Where untrusted text has come to it from, once that is known."""
    opened: Callable[[], list[str]] = list
    """Gives the marked files that it has opened."""
    is_tainted: bool = False
    """Its conversation has had untrusted input, so what it writes is untrusted whatever it reads."""
    sandbox: Sandbox | None = None
    traffic: Traffic = field(default_factory=Traffic)
    closed_histories: list[str] = []
    taint: ChangeTracker | None = None
    new_protected: NewProtectedFiles | None = None

    def untrusted_source(self) -> str:
        """Return where its output may have come from, if that is not to be trusted."""
        if not self.source and self.traffic.reached:
            self.source = str(self.traffic.reached)
        if not self.source:
            self.source = next(iter(self.opened()), "")
        return self.source

    def keep_up(self) -> list[str]:
        """Deal with what it has done so far, and return notes for its result."""
        is_untrusted = bool(self.untrusted_source()) or self.is_tainted
        if self.taint and is_untrusted:
            self.taint.keep_open()
        return list(self.new_protected.set_aside()) if self.new_protected else []

    def finish(self) -> list[str]:
        try:
            return self.keep_up()
        finally:
            self.opened = list  # What is opened from now on is no longer its doing.
            if self.taint:
                self.taint.finish()

    def half_done(self, output: str) -> str:
        return hints.left_by_git(output) if self.sandbox and self.request.write else ""

    def hints(self, output: str, has_failed: bool) -> list[str]:
        if self.sandbox is None:
            return []
        write, network = self.request.write, self.request.network
        found = hints.hints(output, has_failed, write, network, self.closed_histories)
        if self.traffic.blocked:
            found.append(blocked_note(self.sandbox, "hosts", self.traffic.blocked) + ". Or set network=true.")
        if has_failed and output and not found and not (write and network):
            unset = [
                f"{flag}=true" for flag, is_set in (("write", write), ("network", network)) if not is_set
            ]
            found.append(f"It ran confined, without {' or '.join(unset)}.")
        return found

    def meta(self) -> dict[str, Any] | None:
        return {BLOCKED_KEY: list(self.traffic.blocked)} if self.traffic.blocked else None
