"""Which of a host's capabilities reach a server through Ferrule."""

from ferrule.core.data import Json, as_table
from ferrule.runtime.apps import APPS, PAGE_TYPE, shows_apps

_FEATURES = {"elicitation": ("form", "url"), "sampling": ("tools", "context"), "roots": ()}


def relayed(capabilities: Json) -> Json:
    """Return the part of a host's capabilities that Ferrule passes on, in one spelling."""
    result: Json = {}
    for name, features in _FEATURES.items():
        settings = capabilities.get(name)
        if isinstance(settings, dict):
            result[name] = {feature: {} for feature in features if feature in settings}
    if as_table(result.get("elicitation")).keys() == {"form"}:
        result["elicitation"] = {}  # This means the same, also to servers from before there were modes.
    if shows_apps(capabilities):
        result["extensions"] = {APPS: {"mimeTypes": [PAGE_TYPE]}}
    return result


PYTHON_PROGRAM: Json = {"elicitation": {}}
"""The most that a session in Python can answer."""

ANY_HOST: Json = {
    "elicitation": {},
    "sampling": {},
    "roots": {},
    "extensions": {APPS: {"mimeTypes": [PAGE_TYPE]}},
}
"""For lists and sessions that are for all hosts alike."""
