"""This module reads the `[auth]` table of a ferrule.toml."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.core.verdict import Caller
from ferrule.sources.config.settings import TABLE, TEXT, TEXTS
from ferrule.sources.config.variables import REFERENCE, Variables, substitute
from ferrule.sources.source import Source

_OTHER_VARIABLE_SYNTAX = re.compile(r"\$(?!\{\w+\})|%\w+%|\{|<.*>|env:")
_OAUTH_KEYS = {"issuer": TEXT, "audience": TEXT, "resource": TEXT, "jwks_url": TEXT, "scopes": TEXTS}
_CALLER_KEYS = {"token": TEXT, "scopes": TEXTS, "roles": TEXTS, "groups": TEXTS, "email": TEXT}
_CALLER = {**TABLE, "properties": _CALLER_KEYS, "required": ["token"], "additionalProperties": False}
AUTH_TABLE = {
    **TABLE,
    "properties": {
        **_OAUTH_KEYS,
        "provider": TEXT,
        "tokens": {**TABLE, "additionalProperties": {"anyOf": [TEXT, _CALLER]}},
    },
    "additionalProperties": False,
}


def auth_from_table(table: Json, path: Path, variables: Mapping[str, str]) -> list[Any]:
    """Return the value for `auth=` that a validated table describes.

    Variables are expanded only now, because only an HTTP server needs the table's secrets.
    """
    from ferrule.mcp.server.http.auth import Tokens

    try:
        _check_for_unexpanded_variables(table.get("tokens", {}))
        table = Variables().expand(substitute(table, variables))
        methods: list[Any] = []
        if "tokens" in table:
            methods.append(Tokens(_callers_by_token(table["tokens"])))
        if table.keys() & _OAUTH_KEYS.keys():
            if not {"issuer", "audience"} <= table.keys():
                raise SetupError("OAuth takes both an issuer and an audience.")
            scopes = tuple(table.get("scopes", ()))
            resource, jwks_url = table.get("resource"), table.get("jwks_url")
            methods.append(oauth_for(table["issuer"], table["audience"], resource, scopes, jwks_url))
        if "provider" in table:
            methods.append(_provider(table["provider"], path.parent))
        if not methods:
            raise SetupError("Give tokens, an issuer or a provider.")
    except SetupError as error:
        raise SetupError(f"{path}: [auth] {error}") from None
    return methods


def caller_from_table(table: Json, variables: Mapping[str, str], name: str) -> Caller | None:
    """Return the caller of a name, if a validated table has one. This needs none of the table's secrets."""
    if name not in table.get("tokens", {}):
        return None
    claims = Variables().expand(substitute(_claims(table["tokens"][name]), variables))
    return _caller(name, claims)


@cache
def oauth_for(
    issuer: str, audience: str, resource: str | None, scopes: tuple[str, ...], jwks_url: str | None = None
) -> Any:
    """Return the same `OAuth` object for the same settings, so that a reload keeps the issuer's keys."""
    from ferrule.mcp.server.http.auth import OAuth

    return OAuth(issuer, audience, resource=resource, scopes=scopes, jwks_url=jwks_url)


def _check_for_unexpanded_variables(tokens: Json) -> None:
    """Raise `SetupError` for a token such as `$NAME`, whose own text would otherwise be the token."""
    for name, entry in tokens.items():
        token = entry if isinstance(entry, str) else entry["token"]
        if _OTHER_VARIABLE_SYNTAX.match(token.strip()) and not REFERENCE.fullmatch(token):
            raise SetupError(f"The token of {name} looks like a variable. Write it as ${{NAME}}.")


def _callers_by_token(table: Json) -> dict[str, Caller]:
    callers: dict[str, Caller] = {}
    for name, entry in table.items():
        token = (entry if isinstance(entry, str) else entry["token"]).strip()
        if token in callers:
            raise SetupError(f"{callers[token].id} and {name} have the same token.")
        callers[token] = _caller(name, _claims(entry))
    return callers


def _claims(entry: str | Json) -> Json:
    return {key: value for key, value in as_table(entry).items() if key != "token"}


def _caller(name: str, claims: Json) -> Caller:
    if "email" in claims:  # Whoever wrote the config vouches for the address.
        claims["email_verified"] = True
    return Caller(name, frozenset(claims.pop("scopes", ())), claims)


def _provider(text: str, folder: Path) -> Any:
    from ferrule.sources.script import run_file

    if not re.fullmatch(r".+\.py:\w+", text):
        raise SetupError("A provider is written file.py:name.")
    source = Source.parse(text, folder)
    try:
        return getattr(run_file(Path(source.location)), source.member)
    except Exception as error:
        raise SetupError(f"{text} failed to load: {type(error).__name__}: {error}") from error
