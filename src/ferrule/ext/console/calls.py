"""Keep or read the recent calls that the console shows."""

import os
from collections import deque
from contextlib import suppress

import msgspec

from ferrule.ext.audit import Audit, Entry
from ferrule.runtime.runtime import BaseRuntime
from ferrule.system.threads import in_thread

MAX_CALLS = 1000
TAIL_BYTES = 1_000_000


class RecentCalls:
    """RecentCalls come from the end of the audit file, which other processes may share.

    With no file, they are kept in memory from the first login on, so an unused console slows no call.
    """

    def __init__(self, runtime: BaseRuntime, audit_path: str | None) -> None:
        self.audit_path = audit_path
        self._runtime = runtime
        self._entries: deque[Entry] = deque(maxlen=MAX_CALLS)
        self._is_recording = False

    def start_recording(self) -> None:
        if not (self._is_recording or self.audit_path):
            self._is_recording = True
            self._runtime.dispatcher.add_observer(Audit(self._keep))

    async def newest_first(self) -> list[Entry]:
        if self.audit_path:
            return await in_thread(_read_tail, self.audit_path)
        return list(self._entries)[::-1]

    def _keep(self, entry: Entry) -> None:
        if len(msgspec.json.encode(entry.arguments)) > TAIL_BYTES // 100:
            entry.arguments = "(too large to keep)"
        self._entries.append(entry)


def _read_tail(path: str) -> list[Entry]:
    entries = []
    with suppress(FileNotFoundError), open(path, "rb") as file:  # It may just have been rotated.
        file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
        for line in file.read(TAIL_BYTES).splitlines()[-MAX_CALLS:]:
            with suppress(msgspec.DecodeError, UnicodeError):  # The first and the last line may be cut.
                entries.append(msgspec.json.decode(line, type=Entry))
    return entries[::-1]
