"""This module defines a config's `sandbox` setting, which lists what a confined process may reach."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, Self

import msgspec
from msgspec import Struct

_HOST = re.compile(
    r"(?P<name>\*|(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:.]+\])\.?(?::(?P<port>\d{1,5}))?", re.A
)


class SandboxError(OSError):
    """A SandboxError means that a sandbox cannot be enforced, so its process does not start."""


class Host(Struct, frozen=True):
    """A Host is a name or an address, with a port or for every port. A name may be `*` or start with `*.`."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _HOST.fullmatch(text.lower())
        port = int(match["port"]) if match and match["port"] else None
        is_valid_port = port is None or 0 < port < 65536
        if not match or not is_valid_port or not _is_valid_name(match["name"]) or len(text) > 260:
            raise ValueError(
                f"{text[:100]!r} is not a host. Write example.com, *.example.com or localhost:5432"
            )
        name = match["name"]
        if name.startswith("["):
            name = str(ip_address(name.strip("[]")))  # An IPv6 address has many spellings.
        return cls(name, port)

    @property
    def is_wildcard(self) -> bool:
        return self.name.startswith("*")

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.name).is_loopback
        return self.name == "localhost"

    def covers(self, other: "Host") -> bool:
        if self.port not in (None, other.port):
            return False
        if self.is_wildcard:
            return other.name.endswith(self.name[1:])
        return other.name == self.name

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name


def _is_valid_name(name: str) -> bool:
    """Return False if a name has brackets around anything but an IPv6 address."""
    if not name.startswith("["):
        return True
    try:
        return ip_address(name.strip("[]")).version == 6
    except ValueError:
        return False


class Sandbox(Struct, frozen=True, forbid_unknown_fields=True):
    """A Sandbox lists all that a process may access, besides its own program and libraries.

    Args:
        read: Files and folders to read. A relative path starts at the process's working folder.
        write: Files and folders to read and change.
        hosts: Each one is `host` or `host:port`. `*.example.com` covers the names below that one.
    """

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            if isinstance(getattr(self, key), str):
                raise ValueError(f"{key} must be a list, not a string")
        if not all(path and "\0" not in str(path) for path in (*self.read, *self.write)):
            raise ValueError("a path cannot be empty or hold a NUL")
        self.listed_hosts()  # This raises if a host is malformed.

    @classmethod
    def of(cls, table: "Sandbox | Mapping[str, Any]") -> "Sandbox":
        """Return the Sandbox that a table describes. Raises `ValueError`."""
        fields = msgspec.to_builtins(table, enc_hook=str)
        try:
            return msgspec.convert(fields, Sandbox)
        except msgspec.ValidationError as error:
            raise ValueError(f"sandbox takes the lists read, write and hosts: {error}") from None

    def listed_hosts(self) -> list[Host]:
        return [Host.parse(text) for text in self.hosts]

    @property
    def is_open_world(self) -> bool:
        """Return whether a host has a wildcard, so that the process can choose where its data goes."""
        return any(host.is_wildcard for host in self.listed_hosts())

    def describe(self) -> str:
        """Return a summary of the table for a person to read."""
        lists = {"reads": self.read, "writes": self.write, "reaches": self.hosts}
        parts = [f"{verb} {', '.join(values)}" for verb, values in lists.items() if values]
        return "; ".join(parts) or "no paths and no hosts"

    def blocked_note(self, key: str, values: list[str]) -> str:
        """Return a note that says what was blocked, with the line of config that would allow it.

        `key` is `read`, `write` or `hosts`.
        """
        table = {name: list(getattr(self, name)) for name in self.__struct_fields__}
        table[key] += values
        pairs = [
            f"{name} = {json.dumps(items, ensure_ascii=False)}" for name, items in table.items() if items
        ]
        line = f"sandbox = {{ {', '.join(pairs)} }}"
        return f"The sandbox blocks {', '.join(values)}. To allow that, the user can write: {line}"
