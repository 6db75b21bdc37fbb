"""Hand taint over from one stdio process to the next, for a client that starts one for each call.

LangChain's client opens a legacy session or a stdio process for every call, while its model keeps what it has
read. So a conversation that ends after a single call leaves its taint to the next ones of the same client.
A client is known only by the name that it gives. That is a guess, which can only make the server stricter.
"""

import time
import zlib
from pathlib import Path

import msgspec

from ferrule.core.data import digest
from ferrule.core.masking import log
from ferrule.core.taint import Taint, TaintLabel
from ferrule.runtime.runtime import BaseRuntime
from ferrule.system.disk import replace_file, user_folder

HANDOVER_SECONDS = 3600


class StdioHandover:
    """A StdioHandover stores a client's taint, with a file for each label, since processes may overlap."""

    def __init__(self, runtime: BaseRuntime, client_name: str) -> None:
        # A checksum is enough to name the folder, and hashlib would cost every server 3 MB.
        checksum = zlib.crc32(msgspec.json.encode([str(runtime.root), sorted(runtime.skills), client_name]))
        self._folder = user_folder("state") / "handover" / f"{checksum:08x}"
        self._inherited: list[Path] = []

    def read(self) -> Taint:
        """Return the taint that this client's recent processes left."""
        taint = []
        try:
            for file in sorted(self._folder.glob("*.json")):
                if time.time() - file.stat().st_mtime < HANDOVER_SECONDS:
                    taint.append(msgspec.json.decode(file.read_bytes(), type=TaintLabel))
                    self._inherited.append(file)
        except (OSError, msgspec.DecodeError) as error:
            from ferrule.runtime.store.journal import UNKNOWN_TAINT

            log.warning("The taint in %s cannot be read, so the worst is assumed: %s", self._folder, error)
            return UNKNOWN_TAINT
        return tuple(taint)

    def write(self, taint: Taint) -> None:
        """Store the taint, and delete the inherited labels that a person has since cleared."""
        files = {self._folder / f"{digest(label)[:32]}.json": label for label in taint}
        try:
            for file, label in files.items():
                replace_file(str(file), msgspec.json.encode(label), new_mode=0o600)
            for file in set(self._inherited) - files.keys():
                file.unlink(missing_ok=True)
        except OSError as error:
            log.warning("The next process cannot be told what this conversation has read: %s", error)
