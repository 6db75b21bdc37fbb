"""This module holds what is needed to start one command, and what is learnt about it while it runs."""

import os
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from ferrule.builtin.shell import hints
from ferrule.builtin.shell.changes import NewProtectedFiles, WriteTainter
from ferrule.builtin.shell.git.stale import IndexSnapshot
from ferrule.system.sandbox.layout import Layout
from ferrule.system.sandbox.proxy import Traffic
from ferrule.system.sandbox.table import Sandbox
from ferrule.workspace.confinement import BLOCKED_KEY


class Request(Struct, frozen=True):
    """A Request holds the arguments of a call of `bash`."""

    command: str
    write: bool = False
    network: bool = False
    unconfined: bool = False
    timeout: float | None = None
    cwd: str = "."
    background: bool = False


class Launch(Struct, kw_only=True):
    """A Launch is a command that is ready to start. Its methods that look at files block."""

    request: Request
    command: list[str]
    cwd: str
    env: dict[str, str]
    prefix: list[str] = []
    """These arguments go before the command to confine it."""
    layout: Layout | None = None
    """This is what `prefix` mounts, if the back end can set that up in advance."""
    sandbox: Sandbox | None = None
    """This is the shell's table, or None if the command is not confined."""
    untrusted_origin: str = ""
    """This names the host, file or command from which it got untrusted text, once that is known."""
    opened_files: Callable[[], list[str]] | None = None
    """This returns the tainted files that the command has opened."""
    is_tainted: bool = False
    """If the conversation is tainted, the command's files are tainted whatever it reads."""
    traffic: Traffic = field(default_factory=Traffic)
    hidden_histories: list[str] = []
    """These are the reasons why git histories are hidden from the command."""
    write_tainter: WriteTainter | None = None
    new_protected: NewProtectedFiles | None = None
    index_snapshots: list[IndexSnapshot] = []
    stale_files: list[str] = []
    """git failed to update these protected files during the command."""

    def find_untrusted_origin(self) -> str:
        """Return where the command may have got untrusted text, or an empty string if it has got none."""
        if not self.untrusted_origin and self.traffic.reached:
            self.untrusted_origin = str(self.traffic.reached)
        if not self.untrusted_origin and self.opened_files:
            self.untrusted_origin = next(iter(self.opened_files()), "")
        return self.untrusted_origin

    def check_progress(self) -> list[str]:
        """Deal with the files that the command has written so far, and return notes for its result."""
        is_untrusted = bool(self.find_untrusted_origin()) or self.is_tainted
        if self.write_tainter and is_untrusted:
            self.write_tainter.declare_untrusted()
        return self.new_protected.rename_unapproved() if self.new_protected else []

    def finish(self) -> list[str]:
        """Deal with the files of a command that has ended, and return notes for its result."""
        try:
            notes = self.check_progress()
        finally:
            self.opened_files = None  # The command is not responsible for files that are opened from now on.
            if self.write_tainter:
                self.write_tainter.finish()
        for snapshot in self.index_snapshots:
            self.stale_files += [os.path.relpath(path, self.cwd) for path in snapshot.stale_files()]
        return notes

    def stale_files_note(self, output: str) -> str:
        """Return a note if git has moved to another commit without updating every file."""
        if not (self.sandbox and self.request.write):
            return ""
        return hints.stale_files_note(self.stale_files, output)

    def hints(self, output: str, has_failed: bool) -> list[str]:
        """Return notes on how the confinement may have affected the command."""
        if self.sandbox is None:
            return []
        write, network = self.request.write, self.request.network
        notes = hints.from_output(output, has_failed, write, network, self.hidden_histories)
        if self.traffic.blocked:
            notes.append(self.sandbox.blocked_note("hosts", self.traffic.blocked) + ". Or set network=true.")
        unset = [f"{flag}=true" for flag in ("write", "network") if not getattr(self.request, flag)]
        if has_failed and output and unset and not notes:
            notes.append(f"It ran confined, without {' or '.join(unset)}.")
        return notes

    def meta(self) -> dict[str, Any] | None:
        return {BLOCKED_KEY: list(self.traffic.blocked)} if self.traffic.blocked else None
