"""This program kills Ferrule's child process groups when its input ends, which means that Ferrule has died.

A line `+GROUP` adds a group, and `-GROUP` removes it. It is a separate process, and does not import Ferrule.
"""

import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        group = int(line[1:])
        if line.startswith("+"):
            groups.add(group)
        else:
            groups.discard(group)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
