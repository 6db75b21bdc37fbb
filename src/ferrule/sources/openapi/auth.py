"""This module reads an API's security schemes, and finds the credentials that satisfy them."""

import os
import re
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from ferrule.core.data import Json, as_sequence, as_table
from ferrule.core.errors import SetupError
from ferrule.core.masking import secret
from ferrule.core.names import suggest
from ferrule.sources.openapi.spec import Spec, Unusable, listing

_TOKEN_NAMES = ("token", "access_token", "oauth_token")
_TOKEN_NOTE = re.compile(r"(authentication|access|oauth[\d. ]*) token", re.I)


class OAuthClient(Struct, frozen=True, forbid_unknown_fields=True):
    """An OAuthClient holds the settings for getting a token with the client credentials grant."""

    client_id: str
    client_secret: str
    token_url: str = ""
    scopes: str = ""
    audience: str = ""


class Scheme(Struct, frozen=True):
    place: str
    name: str
    variable: str
    """The environment variable that holds its credential."""
    value: str = ""
    """The value to send, or an empty string if there is no credential."""
    is_bearer: bool = False
    client: OAuthClient | None = None
    """The OAuth client that obtains a token if there is no value."""

    @property
    def is_given(self) -> bool:
        return bool(self.value or self.client)


class Auth:
    def __init__(
        self, spec: Spec, skill: str, credentials: Mapping[str, str] | None, oauth: Mapping[str, Any] | None
    ) -> None:
        self._client = _read_client(oauth) if oauth else None
        self._skill, self._given, self._default = skill, credentials or {}, spec.root.get("security")
        components = as_table(spec.root.get("components"))
        declared = as_table(components.get("securitySchemes") or spec.root.get("securityDefinitions"))
        self.schemes: dict[str, Scheme] = {}
        for name, node in declared.items():
            try:
                self.schemes[name] = self._scheme(name, spec.follow(node))
            except Unusable:
                continue  # Operations that use this scheme may still work with `headers`.
        for name in self._given.keys() - {*self.schemes, "Authorization"}:
            known = suggest(name, self.schemes) or f" It has: {', '.join(self.schemes) or 'none'}."
            raise SetupError(f"The API {skill!r} has no security scheme {name!r}.{known}")
        self._undeclared = self._scheme("Authorization", {"type": "apiKey"})
        if self._client and not any(scheme.client for scheme in self.schemes.values()):
            if not self._client.token_url:
                raise SetupError(
                    f"oauth needs token_url, since the API {skill!r} has no scheme that gives one."
                )
            self.schemes["oauth"] = self._scheme("oauth", {"type": "oauth2"})
        self.values = [each.value for each in (*self.schemes.values(), self._undeclared) if each.value]
        self.values += [scheme.client.client_secret for scheme in self.schemes.values() if scheme.client]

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
        is_bearer = kind != "basic"
        client = self._client_for(node, variable) if is_bearer and not value else None
        return Scheme("header", "Authorization", variable, value and sent, is_bearer, client)

    def _client_for(self, node: Json, variable: str) -> OAuthClient | None:
        flow = as_table(as_table(node.get("flows")).get("clientCredentials"))
        if node.get("flow") == "application":  # This is Swagger 2.0's name for the client credentials grant.
            flow = node
        client = self._client
        client_id, client_secret = (os.environ.get(f"{variable}_CLIENT_{part}") for part in ("ID", "SECRET"))
        if client is None and client_id and client_secret:
            client = OAuthClient(client_id, secret(client_secret))
        token_url = client and (client.token_url or flow.get("tokenUrl"))
        return replace(client, token_url=str(token_url)) if client and token_url else None

    def choices(self, operation: Json) -> list[list[Scheme]]:
        """Return the sets of schemes that an operation accepts. If the file is silent, any scheme counts."""
        security = operation.get("security", self._default)
        if security is None:
            security = [{name: []} for name in self.schemes]
        named = [
            [
                _with_scopes(self.schemes[name], scopes)
                for name, scopes in as_table(each).items()
                if name in self.schemes
            ]
            for each in listing(security)
        ]
        return [each for each in named if each]

    def stands_for(self, parameter: Json, choices: list[list[Scheme]]) -> list[Scheme] | None:
        """Return the schemes to send in place of a parameter that is really a credential, or else None."""
        place, name = parameter["in"], parameter["name"].lower()
        same = [each for each in self.schemes.values() if (each.place, each.name.lower()) == (place, name)]
        if (place, name) == ("header", "authorization"):
            return [self._undeclared, *same]
        if name in _TOKEN_NAMES and place != "path" and _TOKEN_NOTE.match(str(parameter.get("description"))):
            return [each for choice in choices for each in choice if each.is_bearer] or same or None
        return same or None


def _read_client(oauth: Mapping[str, Any]) -> OAuthClient:
    settings = dict(oauth)
    settings["scopes"] = " ".join(map(str, as_sequence(settings.get("scopes", ()))))
    # An MCP server's `oauth` table has this key, so it is accepted here too.
    if settings.get("grant") == "client_credentials":
        del settings["grant"]
    try:
        client = convert(settings, OAuthClient)
    except ValidationError as error:
        raise SetupError(f"oauth: {error}") from None
    secret(client.client_secret)
    return client


def _with_scopes(scheme: Scheme, scopes: Any) -> Scheme:
    """Return a scheme that requests only the operation's scopes, unless the user has chosen scopes."""
    if scheme.client is None or scheme.client.scopes:
        return scheme
    return replace(scheme, client=replace(scheme.client, scopes=" ".join(sorted(map(str, listing(scopes))))))


def chosen(choices: list[list[Scheme]]) -> list[Scheme]:
    """Return the first set of schemes that has all its credentials.

    If there is none, return an empty list, since the server may still answer without credentials.
    """
    return next((choice for choice in choices if all(scheme.is_given for scheme in choice)), [])


def advice(choices: list[list[Scheme]]) -> str:
    """Return advice for a caller whose request the server refused as unauthorized."""
    if sent := chosen(choices):
        if any(scheme.client for scheme in sent):
            return "Check the OAuth client's scopes and audience."
        return f"Check `credentials`, or {' and '.join(each.variable for each in sent)}."
    options = dict.fromkeys(" and ".join(each.variable for each in choice) for choice in choices)
    return f"No credential was sent. The user can set {', or '.join(options)}." if options else ""
