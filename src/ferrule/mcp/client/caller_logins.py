"""This module stores remote callers' logins in encrypted form, and handles the browser's callback.

A browser has no token for Ferrule, so Ferrule cannot tell whose it is. If the login ended there, one
caller could send their link to another and get that person's account. So the browser is only shown a code,
and the login ends when the caller who began it gives that code through their host.
"""

import os
import re
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, urlsplit

from ferrule.core.errors import SetupError
from ferrule.core.masking import secret
from ferrule.system.disk import replace_file, user_folder

if TYPE_CHECKING:
    from mcp.client.oauth import FileOAuthStore, StoreKey

KEY_VARIABLE = "FERRULE_OAUTH_KEY"
LOGIN_SECONDS = 600
MAX_QUERY_LENGTH = 16_000
_CODE_LETTERS = "ABCDEFGHJKMNPQRSTVWXYZ23456789"


def callers_store() -> "FileOAuthStore":
    """Return the encrypted store for the callers' tokens. Raises `SetupError` or `ValueError`."""
    from mcp.client.oauth import FileOAuthStore

    key = os.environ.get(KEY_VARIABLE) or _key_from_file()
    if len(key) < 32:
        raise SetupError(f"{KEY_VARIABLE} must have at least 32 characters.")
    return FileOAuthStore(user_folder("data") / "oauth-callers", encryption_key=secret(key))


async def expect_browser(authorization_url: str) -> None:
    """Record that a login has begun. Other callbacks are refused, so strangers cannot store anything."""
    query = parse_qs(urlsplit(authorization_url).query)
    key = _key("begun_login", query["state"][0])
    await callers_store().compare_and_set(key, None, query["redirect_uri"][0], LOGIN_SECONDS)


async def code_for_browser(path: str, query: str) -> str | None:
    """Store a browser's OAuth callback, and return the code to show. Each login yields only one code."""
    store = callers_store()
    key = _key("begun_login", parse_qs(query).get("state", [""])[0])
    redirect_uri = await store.get(key)
    if redirect_uri is None or len(query) > MAX_QUERY_LENGTH:
        return None
    # The path names the issuer, so that one issuer cannot impersonate another.
    if not urlsplit(redirect_uri).path.endswith(path):
        return None
    if not await store.compare_and_set(key, redirect_uri, None, None):
        return None
    code = "".join(secrets.choice(_CODE_LETTERS) for _ in range(10))
    await store.compare_and_set(_key("login_code", code), None, f"{redirect_uri}?{query}", LOGIN_SECONDS)
    return f"{code[:5]}-{code[5:]}"


async def callback_for(code: str) -> str | None:
    """Return the callback URL that was stored for this code, if any."""
    return await callers_store().get(_key("login_code", re.sub(r"[^A-Z0-9]", "", code.upper())))


def _key(kind: str, id: str) -> "StoreKey":
    from mcp.client.oauth import StoreKey

    return StoreKey(kind=kind, id=id)


def _key_from_file() -> str:
    """Return the encryption key from its file, which is created on first use.

    The key is stored apart from the tokens, so that a copy of the data folder does not reveal them.
    """
    path = user_folder("state") / "oauth.key"
    try:
        if not path.exists():
            draft = f"{path}.{secrets.token_hex(8)}"
            replace_file(draft, secrets.token_hex(32).encode(), new_mode=0o600, durable=True)
            with suppress(FileExistsError):  # Another worker created the key first, so that key is used.
                os.link(draft, path)
            os.remove(draft)
        return path.read_text().strip()
    except OSError as error:
        raise SetupError(f"{path} cannot be used: {error.strerror}. Set {KEY_VARIABLE}.") from None
