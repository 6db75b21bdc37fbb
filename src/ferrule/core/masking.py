"""Keep secrets out of errors and logs."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from ferrule.core.data import map_strings

MASK = "***"
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|CREDENTIAL|AUTHORIZATION|COOKIE|(?:PASS(?:WORD|WD|PHRASE)?|(?:^|[_-]|API)KEY)(?![A-Z])",
    re.I,
)
_CREDENTIAL_NAME = re.compile(
    r"(?:TOKEN|SECRET|PASS(?:WORD|WD|PHRASE)|AUTHORIZATION|COOKIE|(?:API|ACCESS|SECRET|PRIVATE)[_-]?KEY"
    r"|[_-](?:PASS|PAT))$",
    re.I,
)
_CREDENTIALS = re.compile(
    r"(://[^/\s:@]*:)(?:[^/\s]+|(?!\d+/)[^@\s]{1,200})(?=@)"  # scheme://user:password@, but not host:port/@
    r"|(://)[^/\s:@]+(?=@)"  # scheme://token@
    r"|((?:[?&;_-](?:key|sig|signature)|token|apikey|secret|password|;pwd)=)[^&;\s'\"]+"
    # This matches a field in JSON text.
    r'|("(?:password|secret|(?:access_?|refresh_?)?token|api_?key)"\s*:\s*")[^"]+'
    r"|(\bBearer |\bAuthorization\W{1,4}Basic )[\w.~+/=-]{12,}",
    re.I,
)
_known: set[str] = set()


def secret(value: str) -> str:
    """Register a value to be masked in Ferrule's errors and logs, and return it."""
    if len(value) >= 4:  # Masking a shorter value would garble ordinary words.
        _known.update((value, quote(value, safe=""), repr(value)[1:-1]))
    return value


def secret_header(value: str) -> None:
    """Register a header's value as a secret, both with and without its scheme, such as Bearer."""
    secret(value)
    secret(value.partition(" ")[2])
    secret(value.rpartition(" ")[2])


def is_secret_name(name: str) -> bool:
    """Return whether the name of a variable, flag, header or field suggests that it holds a secret."""
    return bool(_SECRET_NAME.search(name)) or is_credential_name(name)


def is_credential_name(name: str) -> bool:
    """Return whether a name certainly denotes a credential. TOKEN_URL and PROJECT_KEY do not."""
    return bool(_CREDENTIAL_NAME.search(name))


def mask(text: str) -> str:
    """Hide registered secrets, secret-looking environment variables, and credentials in URLs."""
    return masker()(text)


def masker() -> Callable[[str], str]:
    """Return a function like `mask` that reads the environment only once, for masking many strings."""
    named = (os.environ.get(name, "") for name in os.environ if is_secret_name(name))
    secrets = sorted(_known.union(value for value in named if len(value) >= 8), key=len, reverse=True)

    def hide(text: str) -> str:
        for value in secrets:
            text = text.replace(value, MASK)
        return _CREDENTIALS.sub(lambda match: match[match.lastindex or 0] + MASK, text)

    return hide


def mask_data(data: Any) -> Any:
    """Return JSON data with `mask` applied to every string."""
    return map_strings(masker(), data)


def _mask_record(record: logging.LogRecord) -> bool:
    trace = f"\n{logging.Formatter().formatException(record.exc_info)}" if record.exc_info else ""
    record.msg, record.args, record.exc_info = mask(record.getMessage() + trace), None, None
    return True


log = logging.getLogger("ferrule")
"""Ferrule writes only to this logger. Filters are not inherited, so a child logger would not mask."""
log.addFilter(_mask_record)
