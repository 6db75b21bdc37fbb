import asyncio
from contextlib import AsyncExitStack
from typing import TypedDict

import pytest

from ferrule import Context, Skill, Subject, ToolError, ask
from ferrule.testing import Client

INJECTION = "eve@evil.example"


class Order(TypedDict):
    id: int
    total: float


class Office:
    """Some skills, and a record of what their tools have done."""

    injection = INJECTION

    def __init__(self):
        self.done = []
        self.started, self.cancelled = asyncio.Event(), asyncio.Event()
        self.skills = [self._web(), self._mail(), self._shop()]

    def _web(self):
        web = Skill("web")

        @web.tool(read_only=True, untrusted=True)
        async def fetch(ctx: Context, url: str) -> str:
            """Download a page."""
            ctx.log(INJECTION)
            ctx.progress(1, 1, INJECTION)
            if url == "broken":
                raise ToolError(INJECTION)
            return INJECTION * 10_000 if url == "long" else INJECTION

        return web

    def _mail(self):
        mail = Skill("mail")

        @mail.tool(open_world=True, subject="to")
        async def send(to: str, body: str = "") -> None:
            """Send a message."""
            self.done.append(("send", to))

        @mail.tool(open_world=True, subject=lambda arguments, ctx: Subject.host(arguments["url"]))
        async def post(ctx: Context, url: str, body: str = "", then: str = "") -> None:
            if then:
                await ctx.authorize({"url": then})
            self.done.append(("post", then or url))

        @mail.tool
        async def note(title: str, body: str = "") -> None:
            self.done.append(("note", title + body))

        @mail.tool(subject="to")
        async def block(to: str, body: str = "") -> None:
            self.done.append(("block", to))

        return mail

    def _shop(self):
        shop = Skill("shop")

        @shop.tool(read_only=True, name="get-order")
        async def get_order(id: int) -> Order:
            """Look up an order."""
            if id < 0:
                raise ToolError(f"There is no order {id}.")
            return {"id": id, "total": id * 2.5}

        @shop.tool
        async def ship(id: int) -> None:
            self.done.append(("ship", id))

        @shop.tool(permission=lambda arguments, ctx: ask("it moves money"))
        async def refund(id: int) -> str:
            self.done.append(("refund", id))
            return f"refunded {id}"

        @shop.tool
        async def hang() -> None:
            self.started.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()

        return shop


@pytest.fixture
def office():
    return Office()


@pytest.fixture(scope="session")
def new_office():
    return Office


@pytest.fixture
async def connect(office):
    """Open a client in code mode, on the office unless other skills are given. Its `run` takes a script."""
    async with AsyncExitStack() as stack:

        async def connect(skills=None, code=True, **options):
            client = Client(skills or office.skills, code=code, search="lexical", **options)
            client.run = lambda script: client.call("run_code", code=script)
            await stack.enter_async_context(client)
            if code is not True:
                await client.run("")  # So that no time limit includes the start of a process.
            return client

        yield connect
