"""Keeping a source's credentials out of its results. Programs and services do echo what they are sent."""

import json
import re
from collections.abc import Iterable
from typing import Any

from ferrule.core.data import map_strings
from ferrule.core.masking import MASK, is_credential_name

MIN_LENGTH = 12


class Credentials:
    def __init__(self, named: Iterable[tuple[str, str]], certain: Iterable[str] = ()) -> None:
        """`named` are variables, flags or headers, of which some may be credentials."""
        # Errors are masked on suspicion, but a result must not be garbled.
        values = [*certain, *(value for name, value in named if is_credential_name(name))]
        bare = {re.sub(r"^\w+ ", "", value.strip()) for value in values}  # Without a scheme, such as Bearer.
        spellings = bare | {json.dumps(each)[1:-1] for each in bare}
        self._values = sorted((each for each in spellings if len(each) >= MIN_LENGTH), key=len, reverse=True)

    def hidden_in_bytes(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value.encode(), MASK.encode())
        return data

    def hidden_in(self, data: Any) -> Any:
        """Text, or JSON data."""
        return map_strings(self._hidden_in_text, data) if self._values else data

    def _hidden_in_text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text
