"""The process that converts. It reads a line of JSON and then the data, and answers in JSON."""

import json
import os
import sys
from contextlib import suppress
from pkgutil import resolve_name

MAX_ANSWER_BYTES = 30_000_000


def main() -> None:
    converter, options, memory, seconds = json.loads(sys.stdin.buffer.readline())
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not pass for the answer.
    _limit(memory, seconds)
    try:
        value = resolve_name(converter)(sys.stdin.buffer.read(), **options)
        answer = json.dumps({"value": value}, ensure_ascii=False)
        if len(answer) > MAX_ANSWER_BYTES:
            answer = json.dumps({"error": f"it makes more than {MAX_ANSWER_BYTES // 1_000_000} MB of text"})
    except MemoryError:
        os._exit(1)
    except Exception as error:
        answer = json.dumps({"error": str(error)[:300].rstrip(".") or repr(error)[:300]}, ensure_ascii=False)
    answers.write(answer.encode(errors="replace"))
    answers.flush()
    os._exit(0)  # Freeing a large document piece by piece would only keep the caller waiting.


def _limit(memory: int, seconds: float) -> None:
    """These hold even if the parent, which also watches, is killed."""
    if sys.platform != "win32":
        import resource

        limits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_CPU: int(seconds) + 1,
            resource.RLIMIT_DATA: memory,
        }
        for kind, limit in limits.items():
            with suppress(ValueError, OSError):
                resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    main()
