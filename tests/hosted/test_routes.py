"""A hosted server's custom routes, compared with what its own app answers."""

from contextlib import asynccontextmanager

import httpx2
import pytest
from fastmcp import FastMCP
from fastmcp.server.auth import RemoteAuthProvider, StaticTokenVerifier
from fastmcp.server.dependencies import get_access_token, get_http_headers
from mcp.server import MCPServer
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount
from support import serving

import ferrule

TOKEN = "a-token-that-is-long-enough"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def echo(request):
    body = (await request.body()).decode()
    return JSONResponse([request.path_params, dict(request.query_params), body], 201, {"X-Shop": "open"})


def with_routes(server, *paths):
    for path in paths:
        server.custom_route(path, ["GET", "POST"])(echo)
    return server


def verifier():
    return StaticTokenVerifier({TOKEN: {"client_id": "ann", "scopes": []}})


def client_of(app):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")


@asynccontextmanager
async def hosting(servers, **options):
    app = ferrule.asgi(servers, **options)
    async with app.lifespan(), client_of(app) as client:
        yield client


def seen(response):
    return response.status_code, response.text, response.headers.get("x-shop")


@pytest.mark.parametrize(("kind", "own_app"), [(FastMCP, "http_app"), (MCPServer, "streamable_http_app")])
async def test_answers_are_the_originals(kind, own_app):
    server = with_routes(kind("shop"), "/orders/{id:int}", "/{shop}/hours")
    requests = [("POST", "/orders/7?rush=1"), ("GET", "/tea/hours"), ("DELETE", "/orders/7")]
    async with client_of(getattr(server, own_app)()) as alone, hosting(server) as hosted:
        for method, path in requests:
            expected = await alone.request(method, path, content="tea")
            assert seen(await hosted.request(method, path, content="tea")) == seen(expected)
        assert (await hosted.get("/orders/7")).status_code == 201
        assert (await hosted.get("/orders/seven")).status_code == 404


async def test_with_its_own_auth_a_route_is_open_and_is_told_the_user():
    server = FastMCP("shop", auth=verifier())

    @server.custom_route("/whoami", ["GET"])
    async def whoami(request):
        name = get_access_token().client_id if request.user.is_authenticated else "nobody"
        return PlainTextResponse(f"{name} at {get_http_headers()['x-table']}")

    cases = [({}, "nobody"), (BEARER, "ann"), ({"Authorization": "Bearer wrong"}, "nobody")]
    async with client_of(server.http_app()) as alone, hosting(server) as hosted:
        for headers, name in cases:
            for client in (alone, hosted):
                assert (
                    await client.get("/whoami", headers=headers | {"X-Table": "7"})
                ).text == f"{name} at 7"
        assert (await hosted.post("/mcp", json={})).status_code == 401


async def test_ferrules_login_covers_the_routes_of_a_server_that_has_none():
    async with hosting(with_routes(FastMCP("shop"), "/till"), auth=ferrule.Tokens.from_text(TOKEN)) as client:
        assert (await client.get("/till")).status_code == 401
        assert (await client.get("/till", headers={"Authorization": "Bearer wrong"})).status_code == 401
        assert (await client.get("/till", headers=BEARER)).status_code == 201


async def test_without_a_login_the_host_is_checked():
    async with hosting(with_routes(FastMCP("shop"), "/till")) as client:
        assert (await client.get("/till", headers={"Host": "example.com"})).status_code == 403


async def test_a_route_for_every_path_takes_none_from_ferrule_or_the_login():
    auth = RemoteAuthProvider(verifier(), ["https://login.example.com"], base_url="http://localhost")
    async with hosting(with_routes(FastMCP("shop"), "/{rest:path}"), auth=auth) as client:
        assert (await client.get("/anything", headers=BEARER)).status_code == 201
        for path in ("/", "/mcp", "/mcp/", "/health", "/console", "/upstream-login/x"):
            assert "x-shop" not in (await client.post(path, headers=BEARER)).headers
        assert (
            "authorization_servers" in (await client.get("/.well-known/oauth-protected-resource/mcp")).json()
        )


async def test_only_a_route_that_ferrule_takes_gets_a_warning():
    async with ferrule.Runtime(with_routes(FastMCP("shop"), "/health", "/healthy", "/console/x")) as runtime:
        [warning] = runtime.warnings()
    assert warning.endswith("not served: /health, /console/x.")


async def test_routes_of_several_and_of_mounted_servers_in_a_mounted_app():
    outer = FastMCP("outer")
    outer.mount(with_routes(FastMCP("inner"), "/hooks/inner"))
    app = ferrule.asgi([outer, with_routes(MCPServer("other"), "/hooks/other")])
    async with app.lifespan(), client_of(Starlette(routes=[Mount("/shop", app)])) as client:
        assert (await client.get("/shop/hooks/inner")).status_code == 201
        assert (await client.get("/shop/hooks/other")).status_code == 201
        await app.runtime.remove("other")
        assert (await client.get("/shop/hooks/other")).status_code == 404


@pytest.mark.slow
def test_the_command_serves_a_route_that_streams(tmp_path):
    path = tmp_path / "server.py"
    path.write_text(
        "from fastmcp import FastMCP\n"
        "from starlette.responses import StreamingResponse\n"
        "mcp = FastMCP('shop')\n"
        "@mcp.custom_route('/menu', ['GET'])\n"
        "async def menu(request):\n"
        "    return StreamingResponse(iter(['green ', 'black']))\n"
    )
    with serving(path) as process:
        assert httpx2.get(process.url.replace("/mcp", "/menu")).text == "green black"


async def test_a_route_refuses_a_web_page_whose_origin_is_not_listed():
    server = with_routes(FastMCP("shop"), "/reset")
    origins = ["https://elsewhere.example", "https://shop.example", "http://localhost:3000"]
    async with hosting(server, origins=["https://shop.example"]) as hosted:
        responses = [await hosted.post("/reset", headers={"Origin": origin}) for origin in origins]
    assert [response.status_code for response in responses] == [403, 201, 201]


@pytest.mark.parametrize(("route", "path"), [("/hours", "/hours/"), ("/hours/", "/hours")])
async def test_a_path_is_redirected_to_the_spelling_of_its_route(route, path):
    async with hosting(with_routes(FastMCP("shop"), route)) as hosted:
        response = await hosted.get(path)
    assert (response.status_code, response.headers["location"]) == (307, f"http://localhost{route}")
