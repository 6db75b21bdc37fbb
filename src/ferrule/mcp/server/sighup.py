"""Turn SIGHUP into a request to reload, from before the sources load until the process ends."""

import asyncio
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Holder:
    """A _Holder notes a signal. Children would inherit a blocked or ignored signal, but not this."""

    has_signal = False

    def __call__(self, *_: object) -> None:
        self.has_signal = True


_holder = _Holder()


def hold_sighup() -> None:
    """Keep a SIGHUP for later, since the config may have changed after it was read."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, _holder)


def on_sighup(request: Callable[[], object]) -> None:
    """Call a function at each SIGHUP, and at once if one is being held."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: request())
        if _holder.has_signal:
            _holder.has_signal = False
            request()


@contextmanager
def sighup_on_loop(request: Callable[[], object]) -> Iterator[None]:
    """Until the block ends, call a function on the running loop at each SIGHUP."""
    loop = asyncio.get_running_loop()
    on_sighup(lambda: loop.call_soon_threadsafe(request))
    try:
        yield
    finally:
        hold_sighup()
