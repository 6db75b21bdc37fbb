"""This module recognizes secrets and masks them. No other module does either.

Errors and logs are masked for everything that may be a secret (`mask`), and so are the arguments in the
audit trail (`mask_arguments`). A successful result must stay usable, so it is masked only for the
credentials of its own source (`Credentials`).
"""

import json
import logging
import os
import re
from binascii import b2a_base64
from collections.abc import Callable, Container, Iterable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec.structs import replace

from ferrule.core.content import Part, Text
from ferrule.core.data import map_strings, without_surrogates
from ferrule.core.result import Result, copy_result

MASK = "***"
MIN_SECRET_LENGTH = 4
"""A shorter value is not masked, because it would be found in ordinary words."""
MAX_SECRET_LENGTH = 10_000

# The patterns are compiled at their first use, to keep Ferrule's start quick.
_SECRET_NAME = (
    r"(?i)TOKEN|SECRET|CREDENTIAL|AUTHORIZATION|COOKIE"
    r"|(?:PASS(?:WORD|WD|PHRASE)?|(?:^|[_-]|API)KEY)(?![A-Z])"
)
_CREDENTIAL_NAME = (
    r"(?i)(?:TOKEN|SECRET|PASS(?:WORD|WD|PHRASE)|AUTHORIZATION|COOKIE|(?:API|ACCESS|SECRET|PRIVATE)[_-]?KEY"
    r"|[_-](?:PASS|PAT|PWD))$"
)
_CREDENTIAL_IN_TEXT = (
    r"(?i)(://[^/\s:@]*:)(?:[^/\s]+|(?!\d+/)[^@\s]{1,200})(?=@)"  # scheme://user:password@, not host:port/@
    r"|(://)[^/\s:@]+(?=@)"  # scheme://token@
    r"|((?:[?&;_-](?:key|sig|signature)|token|apikey|secret|password|;pwd)=)[^&;\s'\"]+"
    r'|("(?:password|secret|(?:access_?|refresh_?)?token|api_?key)"\s*:\s*")[^"]+'  # a field in JSON text
    r"|(\bBearer |\bAuthorization\W{1,4}Basic )[\w.~+/=-]{12,}"
)
_RANDOM_TEXT = r"(?i)(?<![a-z0-9])(?=[a-z]*+[0-9])(?=[0-9]*+[a-z])[a-z0-9]{16}"
_UUID = r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_VENDOR_TOKEN = r"(?i)(?<![\w/@-])(?:sk|pk|gh[opsu]|github_pat|glpat|xox[a-z])[-_][\w-]{8}"
_WORD_OR_NUMBER = r"[A-Z]?[a-z]+(?:[_-][a-z]+)*|[A-Z_]+|[0-9]+"
_LABEL_AT_END = r"""([\w-]+)(?: is)?[\s"'\\:=>]{1,8}\Z"""
_LABELS = ("pwd", "auth", "bearer")
_SWITCHES = ("true", "false", "none", "null")
_registered: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Return whether the name of a variable, flag, header or field suggests that it holds a secret."""
    return bool(re.search(_SECRET_NAME, name)) or is_credential_name(name)


def is_credential_name(name: str) -> bool:
    """Return whether a name certainly denotes a credential. TOKEN_URL and PROJECT_KEY do not."""
    return bool(re.search(_CREDENTIAL_NAME, name))


def may_hold_credential(text: str) -> bool:
    """Return whether text holds anything that `mask` hides, or anything that is shaped like a token."""
    has_token = any(re.search(shape, text) for shape in (_RANDOM_TEXT, _UUID, _VENDOR_TOKEN))
    return has_token or mask(text) != text


def secret(value: str) -> str:
    """Register a value to be masked in Ferrule's errors and logs, and return it."""
    if len(value) >= MIN_SECRET_LENGTH:
        _registered.update(_spellings(value), [repr(value)[1:-1]])
    return value


def secret_header(value: str) -> None:
    """Register a header's value as a secret, both with and without its scheme, such as Bearer."""
    secret(value)
    secret(value.partition(" ")[2])
    secret(value.rpartition(" ")[2])


def secret_settings(settings: Iterable[tuple[str, str]], headers: Iterable[tuple[str, str]] = ()) -> None:
    """Register the values of the variables, flags and headers that may be secrets."""
    for name, value in settings:
        if is_secret_name(name):
            secret(value)
    for name, value in headers:
        if is_secret_name(name) or len(value) >= 8:  # Any header may be a credential.
            secret_header(value)


def mask(text: str) -> str:
    """Hide registered secrets, secret-looking environment variables, and credentials in URLs."""
    return masker()(text)


def masker() -> Callable[[str], str]:
    """Return a function like `mask` that reads the environment only once, for masking many strings."""
    variables = [os.environ.get(name, "") for name in _secret_names(tuple(os.environ))]
    secrets = _registered.union(value for value in variables if len(value) >= 8)
    return partial(_mask_text, sorted(secrets, key=len, reverse=True))


def mask_data(data: Any) -> Any:
    """Return JSON data with `mask` applied to every string."""
    return map_strings(masker(), data)


def mask_result(result: Result) -> Result:
    """Return a copy of a result with `mask` applied to its text and its data."""
    content: list[Part] = []
    for part in result.content:
        content.append(replace(part, text=mask(part.text)) if isinstance(part, Text) else part)
    structured, value = mask_data([result.structured, result.value])
    return copy_result(result, content=content, structured=structured, value=value)


def mask_arguments(arguments: Any, max_text: int, passwords: Container[str] = ()) -> Any:
    """Return JSON data that is fit for a log: with `mask` applied, and without the fields that are secret.

    Args:
        max_text: Longer strings are cut to this length.
        passwords: The names of more fields that are secret.
    """
    mask_text = masker()

    def masked(data: Any) -> Any:
        if isinstance(data, dict):
            hidden = {key for key, value in data.items() if key in passwords or _is_secret_field(key, value)}
            # A header may be given as an object with a name and a value.
            if "name" in data and _is_secret_field(str(data["name"])[:200], data.get("value")):
                hidden.add("value")
            return {masked(key): MASK if key in hidden else masked(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [masked(item) for item in data]
        if not isinstance(data, str):
            return data
        # The text is masked before it is cut, or the start of a secret could show.
        text = without_surrogates(mask_text(data[: max_text + MAX_SECRET_LENGTH]))
        if len(data) > max_text:
            return f"{text[:max_text]}… ({len(data):,} characters)"
        return text

    return masked(arguments)


class Credentials:
    """Credentials holds the secrets that one source was given, and masks them in what it sends back.

    A short credential that could be ordinary text, such as the password `postgres`, is masked only
    where it is labelled as a secret. Any other is masked wherever it occurs.

    Args:
        settings: Variables, flags or headers, of which some may be credentials or URLs that hold one.
        values: Values that are certainly credentials.
    """

    def __init__(self, settings: Iterable[tuple[str, str]], values: Iterable[str] = ()) -> None:
        self._maskers: dict[str, Callable[[str], str]] = {}
        """Each spelling of a credential, with the function that masks it in a text."""
        for value in values:
            self.add(value)
        for name, value in settings:
            if is_credential_name(name):
                self.add(value)
            elif "://" in value:
                self._add_from_url(value)

    def add(self, credential: str) -> None:
        """Mask one more value, such as the token from a login. It may start with a scheme, such as Bearer."""
        value = re.sub(r"(?i)^(?:Bearer|Basic|Token) ", "", credential.strip())
        if value in self._maskers or len(value) < MIN_SECRET_LENGTH or value.lower() in _SWITCHES:
            return
        for spelling in _spellings(value):
            if len(value) >= 12:
                self._add_masker(spelling, partial(_replace, spelling, MASK))
            elif len(value) >= 6 and not re.fullmatch(_WORD_OR_NUMBER, value):
                self._add_masker(spelling, partial(_word_end(spelling).sub, MASK))
            else:
                self._add_masker(spelling, partial(_word_end(spelling).sub, _mask_if_labelled))
        words = value.split(" ")
        if len(words) == 2 and words[0].isalpha():  # The first may be a scheme of the vendor's own.
            self.add(words[1])

    def mask(self, data: Any) -> Any:
        """Return text or JSON data with the credentials masked, in its keys too."""
        if not self._maskers:
            return data
        if isinstance(data, str):
            for spelling, mask_spelling in self._maskers.items():
                if spelling in data:
                    data = mask_spelling(data)
            return data
        if isinstance(data, dict):
            return {self.mask(key): self._mask_field(key, value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.mask(item) for item in data]
        return data

    def mask_bytes(self, data: bytes) -> bytes:
        """Return bytes with the credentials masked. They need not be valid UTF-8."""
        if not any(spelling.encode(errors="replace") in data for spelling in self._maskers):
            return data
        text: str = self.mask(data.decode(errors="surrogateescape"))
        return text.encode(errors="surrogateescape")

    def _mask_field(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and value in self._maskers and _is_label(name):
            return MASK
        return self.mask(value)

    def _add_from_url(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            return
        if parts.password:
            # In this position a password of any length is safe to mask.
            in_url = f":{parts.password}@"
            self._add_masker(in_url, partial(_replace, in_url, f":{MASK}@"))
            password = unquote(parts.password)
            self.add(password)
            basic_auth = f"{unquote(parts.username or '')}:{password}".encode(errors="replace")
            self.add(b2a_base64(basic_auth, newline=False).decode())
        for name, value in parse_qsl(parts.query):
            if name.lower() == "key" or is_credential_name(name):
                self.add(value)

    def _add_masker(self, spelling: str, mask_spelling: Callable[[str], str]) -> None:
        maskers = self._maskers | {spelling: mask_spelling}
        # The longest goes first, since one credential may contain another.
        self._maskers = {key: maskers[key] for key in sorted(maskers, key=len, reverse=True)}


def _spellings(value: str) -> set[str]:
    """Return a value as it is written in plain text, in JSON and in a URL."""
    return {value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}


@lru_cache(maxsize=1)
def _secret_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if is_secret_name(name)]


def _mask_text(secrets: list[str], text: str) -> str:
    for value in secrets:
        text = text.replace(value, MASK)
    return re.sub(_CREDENTIAL_IN_TEXT, lambda match: match[match.lastindex or 0] + MASK, text)


def _is_label(name: str) -> bool:
    return name.lower() in _LABELS or is_secret_name(name)


def _is_secret_field(name: str, value: Any) -> bool:
    if name.lower().endswith("key") and not is_credential_name(name):
        # An issue's or a note's key says what was changed, so a key is secret only if it looks random.
        return isinstance(value, str) and bool(re.search(_RANDOM_TEXT, value[:MAX_SECRET_LENGTH]))
    return _is_label(name)


def _replace(old: str, new: str, text: str) -> str:
    return text.replace(old, new)


def _word_end(text: str) -> re.Pattern[str]:
    """Return a pattern that finds a text unless a letter or a digit follows it."""
    return re.compile(re.escape(text) + "(?![A-Za-z0-9])")


def _mask_if_labelled(match: re.Match[str]) -> str:
    text_before = match.string[max(match.start() - 40, 0) : match.start()]
    label = re.search(_LABEL_AT_END, text_before)
    return MASK if label and _is_label(label[1]) else match[0]


def _mask_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if record.exc_info:
        message += "\n" + logging.Formatter().formatException(record.exc_info)
    record.msg, record.args, record.exc_info = mask(message), None, None
    return True


log = logging.getLogger("ferrule")
"""Ferrule writes only to this logger. Filters are not inherited, so a child logger would not mask."""
log.addFilter(_mask_record)
