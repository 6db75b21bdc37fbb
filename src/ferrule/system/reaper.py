"""A program that kills the listed process groups when its input ends, which is when Ferrule has died.

Each line is `+GROUP` or `-GROUP`. It runs apart from Ferrule, so it imports nothing of it.
"""

import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
