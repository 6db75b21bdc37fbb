from contextlib import asynccontextmanager

import pytest
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from ferrule import Policy, Runtime, SetupError, openapi


class Item(BaseModel):
    name: str


def shop(events):
    @asynccontextmanager
    async def lifespan(app):
        events.append("open")
        yield {"items": []}
        events.append("close")

    app = FastAPI(
        title="Corner Shop", lifespan=lifespan, generate_unique_id_function=lambda route: route.name
    )

    def check_key(request: Request):
        if request.headers.get("x-key") != "sesame":
            raise HTTPException(403, "No key.")

    @app.post("/items", dependencies=[Depends(check_key)])
    def add(item: Item, request: Request):
        request.state.items.append(item.name)
        return request.state.items

    @app.get("/fail")
    async def fail():
        raise RuntimeError("the shelf fell")

    @app.get("/stream")
    async def stream(breaks: bool):
        async def chunks():
            while True:
                yield bytes(1 << 20)
                if breaks:
                    raise RuntimeError

        return StreamingResponse(chunks())

    return app


async def test_an_app_runs_in_process_with_its_lifespan(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    events = []
    async with Runtime(openapi(shop(events), headers={"X-Key": "sesame"})) as runtime:
        assert (await runtime.session().call("corner_shop__add", {"name": "tea"})).refused
        session = runtime.session(approve=lambda _: True)
        await session.call("corner_shop__add", {"name": "tea"})
        assert (await session.call("corner_shop__add", {"name": "jam"})).value == ["tea", "jam"]
    assert events == ["open", "close"]


async def test_an_apps_own_guards_and_failures(caplog):
    events = []
    async with Runtime(openapi(shop(events), name="a", lifespan=False), policy=Policy("bypass")) as runtime:
        call = runtime.session().call
        assert "HTTP 403" in (await call("a__add", {"name": "tea"})).text
        failed = await call("a__fail", {})
        assert failed.is_error and "HTTP 500" in failed.text and "the shelf fell" in caplog.text
        assert "more than 50,000,000 bytes" in (await call("a__stream", {"breaks": False})).text
        assert "before it had finished" in (await call("a__stream", {"breaks": True})).text
    assert not events


def test_anything_else_is_refused():
    with pytest.raises(SetupError, match="not a dict"):
        openapi({"openapi": "3.1.0"})
