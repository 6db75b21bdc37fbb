"""The tools that every benchmarked server registers: plain functions, no framework.

WORKLOAD_EXTRA_TOOLS=N adds N more tools, each with its own signature.
"""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Item:
    sku: str
    quantity: int
    price: float
    tags: list[str]


@dataclass
class Invoice:
    items: list[Item]
    total: float


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def add_sync(a: int, b: int) -> int:
    """Add two integers in a blocking function."""
    return a + b


async def add_waiting(a: int, b: int) -> int:
    """Add two integers after 20 ms, as a tool that asks a database or an API does."""
    await asyncio.sleep(0.02)
    return a + b


def add_blocking(a: int, b: int) -> int:
    """Add two integers after blocking for 20 ms."""
    time.sleep(0.02)
    return a + b


async def invoice(items: list[Item]) -> Invoice:
    """Total an order."""
    return Invoice(items, sum(item.quantity * item.price for item in items))


async def measure(text: str) -> int:
    """Count the characters of a text."""
    return len(text)


def _extra(index: int) -> Callable[..., Any]:
    scope: dict[str, Any] = {}
    exec(
        f"async def lookup_{index}(key_{index}: str, limit: int = {index}, "
        "tags: list[str] | None = None) -> str:\n"
        f"    '''Look up records of kind {index}.'''\n"
        f"    return key_{index}",
        scope,
    )
    return scope[f"lookup_{index}"]


TOOLS = [add, add_sync, add_waiting, add_blocking, invoice, measure]
TOOLS += [_extra(index) for index in range(int(os.environ.get("WORKLOAD_EXTRA_TOOLS", "0")))]
