"""Keeping secrets out of errors and logs."""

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
    r'|("(?:password|secret|(?:access_?|refresh_?)?token|api_?key)"\s*:\s*")[^"]+'  # In JSON text.
    r"|(\bBearer |\bAuthorization\W{1,4}Basic )[\w.~+/=-]{12,}",
    re.I,
)
_known: set[str] = set()


def secret(value: str) -> str:
    """Have a value masked wherever Ferrule reports an error or logs. Returns the value."""
    if len(value) >= 4:  # Masking less would garble ordinary words.
        _known.update((value, quote(value, safe=""), repr(value)[1:-1]))
    return value


def secret_header(value: str) -> None:
    """Have a header's value masked, also without its scheme, such as Bearer."""
    secret(value)
    secret(value.partition(" ")[2])
    secret(value.rpartition(" ")[2])


def is_secret_name(name: str) -> bool:
    """Whether a variable, a flag, a header or a field may hold a credential, by its name."""
    return bool(_SECRET_NAME.search(name)) or is_credential_name(name)


def is_credential_name(name: str) -> bool:
    """Whether it surely is one, as TOKEN_URL and PROJECT_KEY are not."""
    return bool(_CREDENTIAL_NAME.search(name))


def mask(text: str) -> str:
    """Hide registered secrets, secret-looking environment variables, and credentials in URLs."""
    return masker()(text)


def masker() -> Callable[[str], str]:
    """`mask`, for many strings in a row: it looks through the environment once."""
    named = (os.environ.get(name, "") for name in os.environ if is_secret_name(name))
    secrets = sorted(_known.union(value for value in named if len(value) >= 8), key=len, reverse=True)

    def hide(text: str) -> str:
        for value in secrets:
            text = text.replace(value, MASK)
        return _CREDENTIALS.sub(lambda match: match[match.lastindex or 0] + MASK, text)

    return hide


def mask_data(data: Any) -> Any:
    """`mask` for each string in JSON data."""
    return map_strings(masker(), data)


def _mask_record(record: logging.LogRecord) -> bool:
    trace = f"\n{logging.Formatter().formatException(record.exc_info)}" if record.exc_info else ""
    record.msg, record.args, record.exc_info = mask(record.getMessage() + trace), None, None
    return True


log = logging.getLogger("ferrule")
"""The only logger that Ferrule writes to. Filters are not inherited, so a child logger would not mask."""
log.addFilter(_mask_record)
