"""This module defines what Ferrule tells a server about itself and about the host of a call."""

from functools import lru_cache

from msgspec import Struct

import ferrule
from ferrule.core.context import Context
from ferrule.core.data import Json, as_table, digest
from ferrule.core.masking import Credentials
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol import messages
from ferrule.runtime.apps import APPS, PAGE_TYPE, shows_apps

CLIENT_INFO = {"name": "ferrule", "version": ferrule.__version__}

PYTHON_PROGRAM: Json = {"elicitation": {}}
"""The capabilities declared for a Python program, which can answer only elicitations."""

ANY_HOST: Json = {
    "elicitation": {},
    "sampling": {},
    "roots": {},
    "extensions": {APPS: {"mimeTypes": [PAGE_TYPE]}},
}
"""The capabilities declared for lists and sessions that all hosts share."""

_RELAYED_FEATURES = {"elicitation": ("form", "url"), "sampling": ("tools", "context"), "roots": ()}
_LOCAL_USER = Caller()


class Client(Struct):
    """A Client holds the state that is shared by successive connections to one server."""

    capabilities: Json
    """The capabilities sent to a legacy server when its session opens. A modern server gets them per call."""
    credentials: Credentials
    legacy: bool = False
    """If this is true, the modern era is not tried, even if the server has it."""


def relayed_capabilities(capabilities: Json) -> Json:
    """Return the part of a host's capabilities that Ferrule passes on, in a normalized form."""
    result: Json = {}
    for name, features in _RELAYED_FEATURES.items():
        settings = capabilities.get(name)
        if isinstance(settings, dict):
            result[name] = {feature: {} for feature in features if feature in settings}
    if as_table(result.get("elicitation")).keys() == {"form"}:
        result["elicitation"] = {}  # This also means form mode, and servers that predate modes understand it.
    if shows_apps(capabilities):
        result["extensions"] = {APPS: {"mimeTypes": [PAGE_TYPE]}}
    return result


def modern_meta(ctx: Context | None, server_capabilities: Json) -> Json:
    """Return the `_meta` fields of a modern request. `ctx` is the call that it is made for, if any."""
    capabilities = relayed_capabilities(ctx.capabilities) if ctx else ANY_HOST
    extensions = capabilities.get("extensions", {}) | {messages.TASKS: {}}
    meta: Json = {
        messages.VERSION_KEY: messages.MODERN,
        messages.CLIENT_KEY: CLIENT_INFO,
        messages.CAPABILITIES_KEY: capabilities | {"extensions": extensions},
    }
    if ctx is None:
        return meta
    # An upstream Ferrule must not choose which form of a result the model sees, since this one does.
    meta[messages.STRUCTURED_KEY] = True
    if ctx.conversation or ctx.caller != _LOCAL_USER:
        # Otherwise an upstream Ferrule would treat all the calls as one conversation.
        meta[messages.CONVERSATION_KEY] = _pseudonym(ctx.caller.id, ctx.conversation)
    if "logging" in server_capabilities:
        meta[messages.LOG_LEVEL_KEY] = "info"
    return meta


@lru_cache(maxsize=1024)
def _pseudonym(caller_id: str, conversation: str) -> str:
    """Return a name for a conversation that reveals neither its id nor its caller."""
    return digest(["conversation", caller_id, conversation])[:32]
