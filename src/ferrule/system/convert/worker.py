"""This is the worker process. It reads a line of JSON and then data, and answers with a line of JSON."""

import json
import os
import signal
import sys
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

MAX_ANSWER_CHARACTERS = 30_000_000


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything that a library prints must not be mistaken for an answer.
    while header := sys.stdin.buffer.readline():
        converter, options, size, memory, seconds = json.loads(header)
        _limit(memory, seconds + 5)
        answers.write(_answer(converter, sys.stdin.buffer.read(size), options).encode(errors="replace"))
        answers.write(b"\n")
        answers.flush()
        _limit(memory, 0)


def _answer(converter: str, data: bytes, options: dict[str, Any]) -> str:
    try:
        answer = json.dumps({"value": resolve_name(converter)(data, **options)}, ensure_ascii=False)
        if len(answer) > MAX_ANSWER_CHARACTERS:
            raise ValueError(f"it makes more than {MAX_ANSWER_CHARACTERS:,} characters")
    except MemoryError:
        os._exit(1)
    except Exception as error:
        return json.dumps({"error": str(error)[:300].rstrip(".") or repr(error)[:300]}, ensure_ascii=False)
    return answer


def _limit(memory: int, seconds: int) -> None:
    """Set limits that hold even if the watching parent is killed. Zero seconds cancels the timer."""
    if sys.platform != "win32":
        import resource

        signal.alarm(seconds)
        for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory)):
            with suppress(ValueError, OSError):
                resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    main()
