"""This module asks the person at the terminal a yes-or-no question."""

import sys


def is_attended() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, default: bool) -> bool:
    """Ask a yes-or-no question. The end of the input counts as no."""
    choices = "[Y/n]" if default else "[y/N]"
    print("".join(filter(str.isprintable, question)), choices, end=" ", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if answer == "\n":
        return default
    return answer.strip().lower() in ("y", "yes")
