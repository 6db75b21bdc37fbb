"""Run vl-convert in a separate process, since it holds the GIL and would stall every other call.

The process is reused for the next chart, since Vega is slow to start. It exits when its input closes.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

_starting = threading.Lock()
_drawing = threading.Lock()
_process: subprocess.Popen[bytes] | None = None


def start() -> subprocess.Popen[bytes]:
    """Return the rendering process, which is started unless it is running."""
    global _process
    with _starting:
        if _process is None or _process.poll() is not None:
            _stop()
            # -P keeps this folder off the import path, and a new session keeps Ctrl-C for the server.
            command = [sys.executable, "-P", __file__]
            _process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        return _process


def call(function: str, *arguments: Any, **options: Any) -> Any:
    """Call one of vl-convert's functions in the rendering process, and return its result."""
    with _drawing:
        process = start()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((function, arguments, options)))
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            _stop()
            raise RuntimeError("The process that draws charts ended") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


@atexit.register
def _stop() -> None:
    if _process:
        with suppress(OSError), _process:
            _process.kill()


def _serve() -> None:
    import vl_convert

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything that Vega prints must not be mistaken for an answer.
    vl_convert.vegalite_to_svg({"mark": "bar"})  # Vega starts while the server reads its table.
    while True:
        function, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(vl_convert, function)(*arguments, **options)
        except ValueError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _serve()
    os._exit(0)  # An answer that nobody will read must not be flushed.
