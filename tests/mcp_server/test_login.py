"""Whole logins with the official client, and what tools, rules and the audit then see."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
import uvicorn
from fastmcp.server.auth import OAuthProxy
from fastmcp.server.auth.providers.jwt import JWTVerifier, StaticTokenVerifier
from key_value.aio.stores.memory import MemoryStore
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.provider import AccessToken
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from mcp_server.issuer import AUDIENCE, running_issuer
from mcp_server.test_http import in_memory
from mcp_server.web import call, post, text
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from support import FIXTURES, ferrule, serving

import ferrule as api
from ferrule import Context, OAuth, Policy, SetupError, Skill, Tokens

CALLBACK = "http://localhost:1/callback"


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as issuer:
        yield issuer


@pytest.fixture
def skill():
    skill = Skill("shop")

    @skill.tool
    def whoami(ctx: Context) -> str:
        return f"{ctx.caller.id} {ctx.caller.email}"

    @skill.tool
    def headers(ctx: Context) -> dict[str, str]:
        return dict(ctx.headers)

    return skill


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


async def log_in_and_call(url, tool):
    answers = []

    async def browse(address):
        async with httpx2.AsyncClient() as browser:
            while not address.startswith(CALLBACK):
                address = str((await browser.get(address)).next_request.url)
        answers.append(AuthorizationCodeResult(**dict(parse_qsl(urlsplit(address).query))))

    async def callback():
        return answers.pop()

    metadata = OAuthClientMetadata(redirect_uris=[CALLBACK], token_endpoint_auth_method="none")
    auth = OAuthClientProvider(url, metadata, Storage(), browse, callback)
    async with (
        httpx2.AsyncClient(auth=auth, timeout=30) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        return (await client.call_tool(tool)).content[0].text


@contextmanager
def running(build_app):
    """Serve the app that a function builds for its own origin, and yield that origin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(build_app(origin), ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_an_audience_that_is_no_url_and_short_scopes_beside_a_static_token(issuer, tmp_path):
    oauth = "--issuer", issuer.url, "--audience", AUDIENCE, "--scope", "api://shop/use"
    words = FIXTURES / "unruly.py", *oauth, "--token", "ci:first-token", "--audit", tmp_path / "audit"
    with serving(*words) as server, httpx2.Client(base_url=server.url.removesuffix("/mcp")) as client:
        assert await log_in_and_call(server.url, "history") == "ann"
        assert issuer.asked_scopes[-1] == "api://shop/use"
        assert text(call(client, "history", headers=bearer("first-token"))) == "ci"
        wrong = [issuer.token(scp="other"), issuer.token(aud=server.url), "second-token"]
        assert [call(client, "history", headers=bearer(token)).status_code for token in wrong] == [
            403,
            401,
            401,
        ]
    audit = (tmp_path / "audit").read_text()
    failed = [line for line in map(json.loads, audit.splitlines()) if line["tool"] == "ferrule/login"]
    assert [(line["outcome"], line["arguments"]["address"]) for line in failed] == [
        ("refused", "127.0.0.1")
    ] * 3
    assert not any(token in audit for token in wrong)


@pytest.mark.parametrize("kind", [Route, Mount])
async def test_a_mounted_app_is_discovered(issuer, skill, kind):
    def build_app(origin):
        tools = api.asgi(skill, auth=OAuth(issuer.url, AUDIENCE))
        discovery = kind("/.well-known/{rest:path}" if kind is Route else "/.well-known", tools)
        return Starlette(routes=[Mount("/tools", tools), discovery], lifespan=tools.lifespan)

    with running(build_app) as origin:
        assert await log_in_and_call(f"{origin}/tools/mcp", "whoami") == "ann ann@shop.example"


async def test_fastmcps_oauth_proxy_brings_its_routes(issuer, skill):
    def build_app(origin):
        proxy = OAuthProxy(
            upstream_authorization_endpoint=f"{issuer.url}/authorize",
            upstream_token_endpoint=f"{issuer.url}/token",
            upstream_client_id="app",
            upstream_client_secret="a-secret-of-the-app",
            token_verifier=JWTVerifier(jwks_uri=f"{issuer.url}/keys", issuer=issuer.url, audience=AUDIENCE),
            base_url=origin,
            client_storage=MemoryStore(),
            require_authorization_consent=False,
        )
        return api.asgi(skill, auth=proxy, policy=Policy(require=["whoami by role:admin"]))

    with running(build_app) as origin:
        assert await log_in_and_call(f"{origin}/mcp", "whoami") == "ann ann@shop.example"


async def test_verifiers_take_opaque_tokens_and_two_issuers_share_no_caller(skill):
    class Opaque:
        async def verify_token(self, token):
            if token == "broken":
                raise ConnectionError("the introspection endpoint is down")
            expiry = {"fresh": None, "stale": 1}
            if token in expiry:
                return AccessToken(
                    token=token, client_id="app", subject="ann", scopes=[], expires_at=expiry[token]
                )
            return None

    others = {"other": {"client_id": "ann", "scopes": ["use"]}, "narrow": {"client_id": "bo", "scopes": []}}
    auth = [Opaque(), StaticTokenVerifier(others, required_scopes=["use"]), Tokens({"first-token": "ci"})]
    async with in_memory(skill, auth=auth) as client:
        names = [
            text(await call(client, "whoami", headers=bearer(token)))
            for token in ("fresh", "other", "first-token")
        ]
        assert names == ["ann None", "StaticTokenVerifier/ann None", "ci None"]
        statuses = {"stale": 401, "unknown": 401, "broken": 503}
        for token, status in statuses.items():
            assert (await call(client, "whoami", headers=bearer(token))).status_code == status
        assert (await call(client, "whoami", headers=bearer("narrow"))).status_code in (401, 403)


@pytest.mark.parametrize(
    "auth", ["a-secret", {"token": "ann"}, [], [None], lambda token: True, True, JWTVerifier]
)
def test_anything_else_is_refused_at_the_start(skill, auth):
    with pytest.raises(SetupError, match="auth"):
        api.asgi(skill, auth=auth)


async def test_a_skills_own_auth_is_the_default_and_cannot_be_displaced(skill):
    skill.auth = StaticTokenVerifier({"own": {"client_id": "ann", "scopes": []}})
    with pytest.raises(SetupError, match="auth of its own"):
        api.asgi(skill, auth=Tokens("first-token"))
    async with in_memory(skill) as client:
        assert (await call(client, "whoami")).status_code == 401
        assert text(await call(client, "whoami", headers=bearer("own"))) == "ann None"


async def test_a_token_that_was_checked_still_expires(issuer, monkeypatch):
    auth, token, now = OAuth(issuer.url, AUDIENCE), issuer.token(), time.time()
    assert await auth.identify(token) is await auth.identify(token)
    monkeypatch.setattr(time, "time", lambda: now + 700)
    with pytest.raises(Exception, match="not valid"):
        await auth.identify(token)


async def test_a_tool_sees_the_headers_but_not_the_token(skill):
    async with in_memory(skill, auth=Tokens("first-token")) as client:
        seen = json.loads(
            text(await call(client, "headers", headers=bearer("first-token") | {"X-Tenant": "a"}))
        )
    assert seen["x-tenant"] == "a"
    assert "authorization" not in seen


async def test_an_unexpected_exception_stays_in_the_log(skill, caplog):
    def crash():
        raise KeyError("another customer's row")

    skill.tool(crash)
    skill.resource("shop://crash", name="page")(crash)
    async with in_memory(skill) as client:
        for response in (
            await call(client, "crash"),
            await post(client, "resources/read", uri="shop://crash"),
        ):
            assert "customer" not in response.text
            assert re.search(r"log has it as (\w+)", response.text)[1] in caplog.text
    assert "another customer's row" in caplog.text
    async with api.Runtime(skill) as runtime:
        assert "customer" in (await runtime.session().call("crash")).text


def test_auth_in_a_config(issuer, tmp_path, monkeypatch):
    (tmp_path / "login.py").write_text(
        "from fastmcp.server.auth.providers.jwt import StaticTokenVerifier\n"
        "auth = StaticTokenVerifier({'opaque': {'client_id': 'cy', 'scopes': []}})\n"
    )
    config = tmp_path / "ferrule.toml"
    config.write_text(
        f"[auth]\nissuer = '{issuer.url}'\naudience = '{AUDIENCE}'\nprovider = 'login.py:auth'\n"
        "tokens.ci = { token = '${CI_TOKEN}', roles = ['admin'] }\ntokens.bo = 'second-token'\n"
        "[policy]\nrequire = ['history by role:admin']\n"
    )
    words = config, FIXTURES / "unruly.py"
    assert "CI_TOKEN" in ferrule("serve", *words, "--http", 0).stderr
    assert ferrule("list", *words).returncode == 0
    monkeypatch.setenv("CI_TOKEN", "first-token")
    with serving(*words) as server, httpx2.Client(base_url=server.url.removesuffix("/mcp")) as client:
        tokens = "first-token", issuer.token(), "second-token", "opaque"
        results = [call(client, "history", headers=bearer(token)).json()["result"] for token in tokens]
    assert [result["isError"] for result in results] == [False, False, True, True]
