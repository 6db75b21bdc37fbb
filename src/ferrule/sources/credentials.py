"""This module masks a source's credentials in its results, since services often echo their input."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from ferrule.core.masking import MASK, is_credential_name

MIN_LENGTH = 12
"""Shorter values are not masked in results, because masking a short word would garble them."""


class Credentials:
    """Credentials holds the secrets that one source was given, in each encoding that it may send back.

    Args:
        named: Variables, flags or headers, of which some may be credentials or URLs that hold one.
        certain: Values that are credentials whatever their names.
    """

    def __init__(self, named: Iterable[tuple[str, str]], certain: Iterable[str] = ()) -> None:
        self._replacements: dict[str, str] = {}
        for value in certain:
            self.add(value)
        for name, value in named:
            if is_credential_name(name):
                self.add(value)
            elif "://" in value:
                self._add_from_url(value)

    def add(self, credential: str) -> None:
        """Mask one more value, such as the token from a login."""
        bare = re.sub(r"^\w+ ", "", credential.strip())  # This removes a scheme, such as Bearer.
        if len(bare) >= MIN_LENGTH and bare not in self._replacements:
            for spelling in (bare, json.dumps(bare)[1:-1], quote(bare, safe="", errors="replace")):
                self._replace(spelling, MASK)

    def hidden_in_bytes(self, data: bytes) -> bytes:
        for value, replacement in self._replacements.items():
            data = data.replace(value.encode(), replacement.encode())
        return data

    def hidden_in(self, data: Any) -> Any:
        """Return text or JSON data with the credentials masked, in its keys too."""
        if not self._replacements:
            return data
        if isinstance(data, str):
            for value, replacement in self._replacements.items():
                data = data.replace(value, replacement)
            return data
        if isinstance(data, dict):
            return {self.hidden_in(key): self.hidden_in(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.hidden_in(item) for item in data]
        return data

    def _add_from_url(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            return
        if parts.password:
            password = unquote(parts.password)
            # In this position even a short password is safe to mask.
            self._replace(f":{parts.password}@", f":{MASK}@")
            self.add(password)
            basic = f"{unquote(parts.username or '')}:{password}"
            self.add(b64encode(basic.encode(errors="replace")).decode())
        for name, value in parse_qsl(parts.query):
            if name.lower() == "key" or is_credential_name(name):
                self.add(value)

    def _replace(self, value: str, replacement: str) -> None:
        pairs = [*self._replacements.items(), (value, replacement)]
        # The longest value goes first, since one credential may contain another.
        self._replacements = dict(sorted(pairs, key=lambda pair: len(pair[0]), reverse=True))
