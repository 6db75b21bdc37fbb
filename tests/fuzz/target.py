"""A fuzz target is a function that checks one input, together with the inputs to start from."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec


@dataclass
class Target:
    check: Callable[[bytes, Path], bool]
    """This takes an input and a scratch folder, and returns whether the parser accepted the input."""
    seeds: list[bytes]


def target(*seeds, refusals=()):
    """Make a Target of a function. Each seed is bytes, text or JSON data that the parser accepts.

    Args:
        refusals: The exceptions with which the parser may refuse an input.
    """

    def decorate(function):
        def check(data, folder):
            try:
                function(data, folder)
            except (Unsuitable, *refusals):
                return False
            return True

        return Target(check, [as_bytes(seed) for seed in seeds])

    return decorate


class Unsuitable(Exception):
    """The input is not of the kind that this parser is ever given."""


def as_bytes(seed):
    if isinstance(seed, bytes):
        return seed
    if isinstance(seed, str):
        return seed.encode()
    return json.dumps(seed).encode()


def as_text(data):
    return data.decode(errors="replace")


def as_json(data, shape):
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Unsuitable from None
