"""This module remembers which tools a hosted server shows each caller, for lists that cannot wait for it.

A server's checks are async and may use what its lifespan opened, so they run only on the runtime's loop.
"""

from collections import OrderedDict
from collections.abc import Collection

from ferrule.core.verdict import Caller

MAX_CALLERS = 10_000


class ShownTools:
    """ShownTools holds a server's latest list for each caller. Others get what it shows without a login."""

    def __init__(self) -> None:
        self.public: Collection[str] = ()
        """These are the tools that the server lists for a caller with no login."""
        self._by_caller: OrderedDict[Caller, dict[str, bool]] = OrderedDict()

    def knows(self, caller: Caller) -> bool:
        return _hashable(caller) in self._by_caller

    def includes(self, name: str, caller: Caller) -> bool:
        # A tool that has been added since the caller's list was made counts as it does for anyone.
        return self._by_caller.get(_hashable(caller), {}).get(name, name in self.public)

    def record(self, caller: Caller, shown: Collection[str], hidden: Collection[str] = ()) -> None:
        """Record the server's answer for some tools. The others stay as they were."""
        key = _hashable(caller)
        earlier = self._by_caller.get(key, {})
        self._by_caller[key] = earlier | dict.fromkeys(shown, True) | dict.fromkeys(hidden, False)
        self._by_caller.move_to_end(key)
        if len(self._by_caller) > MAX_CALLERS:
            self._by_caller.popitem(last=False)


def _hashable(caller: Caller) -> Caller:
    """Return the same caller as a key. Its scopes may have been given as a set or a list."""
    return Caller(caller.id, frozenset(caller.scopes), caller.claims)
