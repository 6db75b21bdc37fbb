"""A FastAPI app on loopback that records what it receives, and small OpenAPI files that point at it."""

import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Annotated

import pytest
import uvicorn
from fastapi import Cookie, FastAPI, Form, Header, Query, Request, Response, UploadFile
from pydantic import BaseModel
from support import until

import ferrule
from ferrule.testing import Client


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


class Item(BaseModel):
    id: int
    note: str | None = "unset"


def application(seen, replies):
    app = FastAPI(generate_unique_id_function=lambda route: route.name)

    @app.post("/folders")
    def count_folders(folder: Folder) -> int:
        return 1 + sum(map(count_folders, folder.folders))

    @app.post("/sum")
    def add(numbers: list[int]) -> int:
        return sum(numbers)

    @app.put("/items/{id}")
    def move(id: int, item: Item):
        return {"from": id, "to": item.id, "note": item.note}

    @app.get("/search")
    def search(
        tags: Annotated[list[str] | None, Query()] = None,
        limit: Annotated[int, Query(le=10)] = 5,
        x_trace: Annotated[str, Header()] = "",
        theme: Annotated[str, Cookie()] = "",
    ):
        seen.append("search")
        return [tags, limit, x_trace, theme]

    @app.post("/login")
    def login(user: Annotated[str, Form()], roles: Annotated[list[str], Form()]):
        return [user, roles]

    @app.post("/upload")
    async def upload(
        file: UploadFile, note: Annotated[str, Form()] = "", more: list[UploadFile] | None = None
    ):
        files = [file, *(more or [])]
        return [
            note,
            *[[upload.filename, upload.content_type, (await upload.read()).hex()] for upload in files],
        ]

    async def record(request: Request):
        query = request.scope["query_string"]
        target = request.scope["raw_path"]
        if query:
            target += b"?" + query
        received = {"method": request.method, "headers": request.headers, "port": request.client.port}
        seen.append(SimpleNamespace(target=target.decode(), body=await request.body(), **received))
        return Response(*replies.pop(0)) if replies else Response("ok")

    app.add_route("/{rest:path}", record, ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "QUERY", "COPY"])
    return app


@contextmanager
def running():
    seen, replies = [], []
    server = uvicorn.Server(uvicorn.Config(application(seen, replies), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{listener.getsockname()[1]}", seen=seen, replies=replies
            )
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def shared_api():
    with running() as api:
        yield api


@pytest.fixture
def api(shared_api):
    """`seen` has the requests. Append `(content, status, headers)` to `replies` to script the answers."""
    shared_api.seen.clear()
    shared_api.replies.clear()
    return shared_api


@pytest.fixture
def other_api():
    with running() as api:
        yield api


@pytest.fixture
def one(api):
    """Make a skill whose only tool, `api__op`, is an operation on the recording server."""

    def make(operation, path="/x", method="get", root=None, **options):
        version = {} if "swagger" in (root or {}) else {"openapi": "3.0.3"}
        paths = {path: {method: {"operationId": "op", **operation}}}
        document = {**version, "paths": paths, **(root or {})}
        skill = ferrule.openapi("api.json", document=document, **{"base_url": api.url, **options})
        assert not skill.problems
        return skill

    return make


@pytest.fixture
def call():
    async def call(skill, arguments=None, name="op", **options):
        async with Client(skill, policy=ferrule.Policy("bypass"), **options) as client:
            return (await client.call(f"api__{name}", arguments)).whole

    return call
