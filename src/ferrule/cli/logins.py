"""Build the login methods that configs and lists of tokens give, for `serve` and `check`."""

import os
from collections.abc import Sequence
from typing import Any

from ferrule.core.errors import SetupError
from ferrule.mcp.server.http.auth import Tokens
from ferrule.sources.config.variables import Variables
from ferrule.sources.load import Loaded


def login_methods(loaded: Loaded, token_flags: Sequence[str] = ()) -> list[Any]:
    """Return the `[auth]` table's methods, and the tokens of the flags, an `env_file` or the environment."""
    methods = loaded.build_auth() if loaded.build_auth else []
    tokens: Tokens | None
    if token_flags:
        tokens = _tokens("--token", token_flags)
    elif loaded.token_lists:
        tokens = _tokens("FERRULE_TOKEN in the env_file", loaded.token_lists, has_variables=True)
    else:
        tokens = Tokens.from_text(os.environ.get("FERRULE_TOKEN", ""))
    return [*methods, tokens] if tokens else methods


def _tokens(origin: str, lists: Sequence[str], has_variables: bool = False) -> Tokens:
    try:
        text = ",".join(lists)
        tokens = Tokens.from_text(Variables().expand(text) if has_variables else text)
    except SetupError as error:
        raise SetupError(f"{origin}: {error}") from None
    if tokens is None:
        raise SetupError(f"{origin} holds no token.")
    return tokens
