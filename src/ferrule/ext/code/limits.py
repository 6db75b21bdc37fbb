"""What one script may use."""

from msgspec import Struct

from ferrule.core.errors import DefinitionError

MAX_CODE = 100_000
"""The most characters in a script."""
MAX_SCRIPTS = 64
"""How many scripts a runtime runs at once. Each has a process."""


class ScriptLimits(Struct, frozen=True, kw_only=True):
    """ScriptLimits bound each script of code mode. A script that passes one is stopped."""

    seconds: float = 600
    """From start to end, leaving out the waits for a person."""
    compute_seconds: float = 30
    """The time in the script's own code, leaving out its calls."""
    memory: int = 256_000_000
    """In bytes."""
    calls: int = 1000
    output: int = 5_000_000
    """The characters that it prints, and the size of its result."""
    arguments: int = 100_000_000
    """The size of all its calls' arguments together."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            kinds = int | float if name.endswith("seconds") else int
            if not (isinstance(value, kinds) and 0 < value < 1e15):
                raise DefinitionError("ScriptLimits", [f"{name} cannot be {value!r}"])
