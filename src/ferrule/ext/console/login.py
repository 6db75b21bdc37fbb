"""Identify who is looking at the console.

The page sends its login as a bearer token, and keeps it in the tab's session storage. A cookie would
also go to every other server on the same host, such as one that a model has started.
"""

import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from hashlib import sha256

from msgspec import Struct

from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import HttpError
from ferrule.runtime.conversation import Records
from ferrule.runtime.runtime import BaseRuntime

LINK_SECONDS = 300
LOGIN_SECONDS = 12 * 3600
PRINT_PAUSE_SECONDS = 5
OPERATOR_RULE = "console_operator"
"""An allow rule with this name in place of a tool's makes the callers that it names operators."""
_TOKEN_PREFIX = "console-"

Identify = Callable[[str], Awaitable[Caller]]
"""An Identify function checks one of the server's own bearer tokens. It raises `HttpError`."""


class Viewer(Struct, frozen=True):
    """A Viewer is a person who has logged in."""

    caller: Caller
    is_operator: bool
    """An operator sees every caller's approvals, grants and calls on this server."""
    owns_machine: bool = False
    """This is true after a login by a link from the terminal, which also shows this user's other servers."""

    def sees(self, caller_id: str) -> bool:
        if caller_id == self.caller.id or self.owns_machine:
            return True
        # The machine's own user is not among the callers of a server with logins.
        return self.is_operator and caller_id != Caller().id


class Logins:
    """Logins turn a single-use link, or a caller's own token, into a `Viewer`."""

    def __init__(self, runtime: BaseRuntime) -> None:
        self._runtime = runtime
        self._printed_at = -float(PRINT_PAUSE_SECONDS)

    @property
    def _records(self) -> Records:
        """Return the hashes of links and logins. They are in the store, so any replica can serve the page."""
        return Records(self._runtime.store, "console", "login")

    async def new_link(self, page_url: str) -> str:
        code = secrets.token_urlsafe(24)
        await self._records.put(_hashed("link", code), str(time.time() + LINK_SECONDS))
        return f"{page_url}#code={code}"

    async def print_link(self, page_url: str) -> None:
        """Print a link where only the person who runs the server reads it."""
        if time.monotonic() - self._printed_at >= PRINT_PAUSE_SECONDS:
            self._printed_at = time.monotonic()
            print(f"Console: {await self.new_link(page_url)}", file=sys.stderr, flush=True)

    async def redeem(self, code: str) -> str:
        """Use up a link's code, and return the token of a new login."""
        key = _hashed("link", code)
        lock = self._runtime.store.lock("console", "login")
        await lock.acquire(shared=False)
        try:
            if not await self._is_valid(key):
                raise HttpError(401, "That link has been used, or has expired.")
            await self._records.put(key, "0")
        finally:
            lock.release()
        token = _TOKEN_PREFIX + secrets.token_urlsafe(24)
        await self._records.put(_hashed("login", token), str(time.time() + LOGIN_SECONDS))
        return token

    async def viewer(self, token: str, identify: Identify | None) -> Viewer:
        """Return who a token belongs to. Raises `HttpError`."""
        if token.startswith(_TOKEN_PREFIX) and await self._is_valid(_hashed("login", token)):
            return Viewer(Caller(), is_operator=True, owns_machine=True)
        if token and identify:
            caller = await identify(token)
            # The local caller's token is printed for hosts to use, where a model may come across it.
            if caller.id != Caller().id:
                return Viewer(caller, self._is_operator(caller))
        raise HttpError(401, "That is not a valid login.")

    async def _is_valid(self, key: str) -> bool:
        return float(await self._records.get(key) or 0) > time.time()

    def _is_operator(self, caller: Caller) -> bool:
        """Return whether a rule makes a caller an operator. No glob counts, so `--allow '*'` does not."""
        rules = self._runtime.catalog.rules(OPERATOR_RULE, caller)
        kinds = {rule.kind for rule in rules if rule.tool == OPERATOR_RULE}
        return "allow" in kinds and "deny" not in kinds


def _hashed(kind: str, secret: str) -> str:
    return f"{kind}:{sha256(secret.encode(errors='replace')).hexdigest()}"
