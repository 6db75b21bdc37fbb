"""This module offers the same five jobs as a Python skill, and as a program that other sources wrap."""

import sys
from pathlib import Path


def greet(name: str, times: int = 1) -> str:
    """Greet someone."""
    return " ".join([f"Hello, {name}!"] * int(times))


def sign(book: str) -> str:
    """Sign the book."""
    return _record(book, "signed")


def burn(book: str) -> str:
    """Burn the book."""
    return _record(book, "burnt")


def wipe(book: str) -> str:
    """Wipe the book."""
    return _record(book, "wiped")


def fail() -> str:
    """Always fail."""
    raise RuntimeError("the pen is dry")


def _record(book, event):
    with Path(book).open("a") as file:
        print(event, file=file)
    return event


JOBS = {job.__name__: job for job in (greet, sign, burn, wipe, fail)}


def skill():
    from ferrule import Skill

    guestbook = Skill("guestbook")
    for job in JOBS.values():
        guestbook.tool(job, read_only=job in (greet, fail))
    return guestbook


if __name__ == "__main__":
    print(JOBS[sys.argv[1]](*sys.argv[2:]))
