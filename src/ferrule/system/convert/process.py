"""Running one conversion in a process of its own.

A small page or document can make a converter take gigabytes or hours, in code that no thread can interrupt.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import psutil

MAX_MEMORY = 400_000_000
MAX_SECONDS = 20
_POLL_SECONDS = 0.02
_running = threading.Semaphore(4)


class ConversionError(Exception):
    """The message gives the cause, as a clause."""


def convert(converter: str, data: bytes, is_cancelled: Callable[[], bool], **options: Any) -> Any:
    """Return what a converter, named as `module:function`, makes of the data. This blocks."""
    request = msgspec.json.encode([converter, options, MAX_MEMORY, MAX_SECONDS]) + b"\n" + data
    # -P keeps the workspace off the import path, and a new session keeps Ctrl-C for the server.
    command = [sys.executable, "-P", "-m", "ferrule.system.convert.worker"]
    pipe, causes = subprocess.PIPE, list[str]()
    with _running:
        if is_cancelled():
            raise ConversionError("the call was cancelled")
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        ) as child:
            threading.Thread(target=_watch, args=(child, is_cancelled, causes), daemon=True).start()
            output, _ = child.communicate(request)
    if child.returncode:
        # Native code aborts when it is refused memory.
        raise ConversionError(causes[0] if causes else f"{_too_large()}, or its converter crashed")
    answer = msgspec.json.decode(output)
    if "error" in answer:
        raise ConversionError(answer["error"])
    return answer["value"]


def _watch(child: subprocess.Popen[bytes], is_cancelled: Callable[[], bool], causes: list[str]) -> None:
    """Kill the child once it passes a bound. Only Linux holds it to the limit that it sets itself."""
    deadline = time.monotonic() + MAX_SECONDS
    with suppress(psutil.Error):
        launched = psutil.Process(child.pid)
        while child.returncode is None and not causes:
            # On Windows, a virtual environment's python.exe only starts the real one.
            family = [launched, *launched.children()] if sys.platform == "win32" else [launched]
            if sum(process.memory_info().rss for process in family) > MAX_MEMORY:
                causes.append(_too_large())
            elif time.monotonic() > deadline:
                causes.append(f"it takes more than {MAX_SECONDS} seconds")
            elif is_cancelled():
                causes.append("the call was cancelled")
            else:
                time.sleep(_POLL_SECONDS)
        if causes:
            child.kill()


def _too_large() -> str:
    return f"it needs more than {MAX_MEMORY // 1_000_000} MB of memory"
