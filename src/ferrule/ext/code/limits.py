"""Define the limits on what one script may use."""

from msgspec import Struct

from ferrule.core.errors import DefinitionError

MAX_CODE = 100_000
"""A script can have at most this many characters."""
MAX_SCRIPTS = 64
"""A runtime runs at most this many scripts at once. Each has its own process."""
MODULES = (
    "asyncio, base64, bisect, collections, copy, csv, dataclasses, datetime, decimal, functools, hashlib, "
    "itertools, json, math, random, re, statistics, time, tomllib, typing, unicodedata"
)
"""A script can import these modules."""


class ScriptLimits(Struct, frozen=True, kw_only=True):
    """ScriptLimits sets the limits for each script in code mode. A script that exceeds one is stopped."""

    seconds: float = 600
    """This limits the time from start to end, excluding waits for a person."""
    compute_seconds: float = 30
    """This limits the time spent in the script's own code, excluding its calls."""
    memory: int = 256_000_000
    """This limits the script's memory, in bytes."""
    calls: int = 1000
    output: int = 5_000_000
    """This limits the number of characters printed and, separately, the size of the result."""
    arguments: int = 100_000_000
    """This limits the total size of the arguments of all the script's calls."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            kinds = int | float if name.endswith("seconds") else int
            if not (isinstance(value, kinds) and 0 < value < 1e15):
                raise DefinitionError("ScriptLimits", [f"{name} cannot be {value!r}"])
