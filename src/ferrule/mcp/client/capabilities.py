"""This module decides which of a host's capabilities Ferrule passes on to a server."""

from ferrule.core.data import Json, as_table
from ferrule.runtime.apps import APPS, PAGE_TYPE, shows_apps

_FEATURES = {"elicitation": ("form", "url"), "sampling": ("tools", "context"), "roots": ()}


def relayed(capabilities: Json) -> Json:
    """Return the part of a host's capabilities that Ferrule passes on, in a normalized form."""
    result: Json = {}
    for name, features in _FEATURES.items():
        settings = capabilities.get(name)
        if isinstance(settings, dict):
            result[name] = {feature: {} for feature in features if feature in settings}
    if as_table(result.get("elicitation")).keys() == {"form"}:
        result["elicitation"] = {}  # This also means form mode, and servers that predate modes understand it.
    if shows_apps(capabilities):
        result["extensions"] = {APPS: {"mimeTypes": [PAGE_TYPE]}}
    return result


PYTHON_PROGRAM: Json = {"elicitation": {}}
"""The capabilities declared for a Python program, which can answer only elicitations."""

ANY_HOST: Json = {
    "elicitation": {},
    "sampling": {},
    "roots": {},
    "extensions": {APPS: {"mimeTypes": [PAGE_TYPE]}},
}
"""The capabilities declared for lists and sessions that all hosts share."""
