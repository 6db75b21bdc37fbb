"""Security schemes, and the credentials that satisfy them."""

import os
import re
from base64 import b64encode
from collections.abc import Mapping

from msgspec import Struct

from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.core.masking import secret
from ferrule.core.names import suggest
from ferrule.sources.openapi.spec import Spec, Unusable, listing

_TOKEN_NAMES = ("token", "access_token", "oauth_token")
_TOKEN_NOTE = re.compile(r"(authentication|access|oauth[\d. ]*) token", re.I)


class Scheme(Struct, frozen=True):
    place: str
    name: str
    variable: str
    """The environment variable that holds its credential."""
    value: str = ""
    """What is sent, if there is a credential."""
    is_bearer: bool = False


class Auth:
    def __init__(self, spec: Spec, skill: str, credentials: Mapping[str, str] | None) -> None:
        self._skill, self._given, self._default = skill, credentials or {}, spec.root.get("security")
        components = as_table(spec.root.get("components"))
        declared = as_table(components.get("securitySchemes") or spec.root.get("securityDefinitions"))
        self.schemes: dict[str, Scheme] = {}
        for name, node in declared.items():
            try:
                self.schemes[name] = self._scheme(name, spec.follow(node))
            except Unusable:
                continue  # Its operations may still work, with `headers`.
        for name in self._given.keys() - {*self.schemes, "Authorization"}:
            known = suggest(name, self.schemes) or f" It has: {', '.join(self.schemes) or 'none'}."
            raise SetupError(f"The API {skill!r} has no security scheme {name!r}.{known}")
        self._undeclared = self._scheme("Authorization", {"type": "apiKey"})
        self.values = [each.value for each in (*self.schemes.values(), self._undeclared) if each.value]

    def _scheme(self, name: str, node: Json) -> Scheme:
        # The prefix keeps a file from naming a variable that was set for something else.
        words = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name)
        variable = "FERRULE_AUTH_" + re.sub(r"[^A-Za-z\d]+", "_", f"{self._skill}_{words}").upper()
        value = secret(str(self._given.get(name) or os.environ.get(variable, "")).strip())
        kind = str(node.get("scheme", "bearer") if node.get("type") == "http" else node.get("type")).lower()
        if kind == "apikey":
            return Scheme(str(node.get("in", "header")).lower(), str(node.get("name", name)), variable, value)
        if kind == "basic":
            pair = value if ":" in value else f"{value}:"
            sent = f"Basic {secret(b64encode(pair.encode()).decode())}"
        else:
            label = kind.title() if node.get("type") == "http" else "Bearer"
            sent = f"{label} {value.removeprefix(f'{label} ')}"
        return Scheme("header", "Authorization", variable, value and sent, is_bearer=kind != "basic")

    def choices(self, operation: Json) -> list[list[Scheme]]:
        """The sets of schemes that an operation accepts. Where the file does not say, any one may do."""
        security = operation.get("security", self._default)
        if security is None:
            security = [{name: []} for name in self.schemes]
        named = [
            [self.schemes[name] for name in as_table(each) if name in self.schemes]
            for each in listing(security)
        ]
        return [each for each in named if each]

    def stands_for(self, parameter: Json, choices: list[list[Scheme]]) -> list[Scheme] | None:
        """For a parameter that is really a credential, what to send in its place. Otherwise None."""
        place, name = parameter["in"], parameter["name"].lower()
        same = [each for each in self.schemes.values() if (each.place, each.name.lower()) == (place, name)]
        if (place, name) == ("header", "authorization"):
            return [self._undeclared, *same]
        if name in _TOKEN_NAMES and place != "path" and _TOKEN_NOTE.match(str(parameter.get("description"))):
            return [each for choice in choices for each in choice if each.is_bearer] or same or None
        return same or None


def chosen(choices: list[list[Scheme]]) -> list[Scheme]:
    """The first set that has all its credentials. With none, the server may still answer."""
    return next((choice for choice in choices if all(each.value for each in choice)), [])


def advice(choices: list[list[Scheme]]) -> str:
    """What to tell a caller whom the server turned away."""
    if sent := chosen(choices):
        return f"Check `credentials`, or {' and '.join(each.variable for each in sent)}."
    options = dict.fromkeys(" and ".join(each.variable for each in choice) for choice in choices)
    return f"No credential was sent. The user can set {', or '.join(options)}." if options else ""
