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
from ferrule.sources.openapi.spec import Spec, Unusable, as_list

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
    """A Scheme is a security scheme with its credential, which is sent under `name` in `location`."""

    location: str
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
    """Auth holds one API's security schemes, with the credentials that the user has given for them."""

    def __init__(
        self, spec: Spec, skill: str, credentials: Mapping[str, str] | None, oauth: Mapping[str, Any] | None
    ) -> None:
        self._client = _read_client(oauth) if oauth else None
        self._skill = skill
        self._credentials = credentials or {}
        self._default_security = spec.root.get("security")
        components = as_table(spec.root.get("components"))
        declared = as_table(components.get("securitySchemes") or spec.root.get("securityDefinitions"))
        self.schemes: dict[str, Scheme] = {}
        for name, node in declared.items():
            try:
                self.schemes[name] = self._scheme(name, spec.follow(node))
            except Unusable:
                continue  # Operations that use this scheme may still work with `headers`.
        for name in self._credentials.keys() - {*self.schemes, "Authorization"}:
            known = suggest(name, self.schemes) or f" It has: {', '.join(self.schemes) or 'none'}."
            raise SetupError(f"The API {skill!r} has no security scheme {name!r}.{known}")
        self._authorization_header = self._scheme("Authorization", {"type": "apiKey"})
        if self._client and not any(scheme.client for scheme in self.schemes.values()):
            if not self._client.token_url:
                raise SetupError(
                    f"oauth needs token_url, since the API {skill!r} has no scheme that gives one."
                )
            self.schemes["oauth"] = self._scheme("oauth", {"type": "oauth2"})
        self.secrets = [
            scheme.value for scheme in (*self.schemes.values(), self._authorization_header) if scheme.value
        ]
        self.secrets += [scheme.client.client_secret for scheme in self.schemes.values() if scheme.client]

    def _scheme(self, name: str, node: Json) -> Scheme:
        # The prefix keeps a file from naming a variable that was set for something else.
        words = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name)
        variable = "FERRULE_AUTH_" + re.sub(r"[^A-Za-z\d]+", "_", f"{self._skill}_{words}").upper()
        credential = secret(str(self._credentials.get(name) or os.environ.get(variable, "")).strip())
        is_http = node.get("type") == "http"
        kind = str(node.get("scheme", "bearer") if is_http else node.get("type")).lower()
        if kind == "apikey":
            location = str(node.get("in", "header")).lower()
            return Scheme(location, str(node.get("name", name)), variable, credential)
        if not credential:
            client = None if kind == "basic" else self._client_for(node, variable)
            return Scheme("header", "Authorization", variable, is_bearer=kind != "basic", client=client)
        if kind == "basic":
            login = credential if ":" in credential else f"{credential}:"
            return Scheme(
                "header", "Authorization", variable, f"Basic {secret(b64encode(login.encode()).decode())}"
            )
        prefix = f"{kind.title()} " if is_http else "Bearer "
        return Scheme(
            "header", "Authorization", variable, prefix + credential.removeprefix(prefix), is_bearer=True
        )

    def _client_for(self, node: Json, variable: str) -> OAuthClient | None:
        flow = as_table(as_table(node.get("flows")).get("clientCredentials"))
        if node.get("flow") == "application":  # This is Swagger 2.0's name for the client credentials grant.
            flow = node
        client = self._client
        client_id = os.environ.get(f"{variable}_CLIENT_ID")
        client_secret = os.environ.get(f"{variable}_CLIENT_SECRET")
        if client is None and client_id and client_secret:
            client = OAuthClient(client_id, secret(client_secret))
        if client is None:
            return None
        token_url = client.token_url or flow.get("tokenUrl")
        return replace(client, token_url=str(token_url)) if token_url else None

    def choices(self, operation: Json) -> list[list[Scheme]]:
        """Return the sets of schemes that an operation accepts. If the file is silent, any scheme counts."""
        security = operation.get("security", self._default_security)
        if security is None:
            security = [{name: []} for name in self.schemes]
        choices = []
        for requirement in as_list(security):
            choice = [
                _with_scopes(self.schemes[name], scopes)
                for name, scopes in as_table(requirement).items()
                if name in self.schemes
            ]
            if choice:
                choices.append(choice)
        return choices

    def schemes_for(self, parameter: Json, choices: list[list[Scheme]]) -> list[Scheme] | None:
        """Return the schemes to send in place of a parameter that is really a credential, or else None."""
        location, name = parameter["in"], parameter["name"].lower()
        same_name = [
            scheme
            for scheme in self.schemes.values()
            if scheme.location == location and scheme.name.lower() == name
        ]
        if (location, name) == ("header", "authorization"):
            return [self._authorization_header, *same_name]
        description = str(parameter.get("description"))
        if name in _TOKEN_NAMES and location != "path" and _TOKEN_NOTE.match(description):
            bearers = [scheme for choice in choices for scheme in choice if scheme.is_bearer]
            if bearers:
                return bearers
        return same_name or None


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
    return replace(scheme, client=replace(scheme.client, scopes=" ".join(sorted(map(str, as_list(scopes))))))


def satisfied_schemes(choices: list[list[Scheme]]) -> list[Scheme]:
    """Return the first set of schemes that has all its credentials.

    If there is none, return an empty list, since the server may still answer without credentials.
    """
    return next((choice for choice in choices if all(scheme.is_given for scheme in choice)), [])


def unauthorized_hint(choices: list[list[Scheme]]) -> str:
    """Return a hint for a caller whose request the server refused as unauthorized."""
    sent = satisfied_schemes(choices)
    if any(scheme.client for scheme in sent):
        return "Check the OAuth client's scopes and audience."
    if sent:
        return f"Check `credentials`, or {_variables_of(sent)}."
    if not choices:
        return ""
    options = dict.fromkeys(map(_variables_of, choices))
    return f"No credential was sent. The user can set {', or '.join(options)}."


def _variables_of(schemes: list[Scheme]) -> str:
    return " and ".join(scheme.variable for scheme in schemes)
