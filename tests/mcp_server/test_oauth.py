import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, OctKey
from mcp_server.web import call, text
from support import FIXTURES, serving

from ferrule import OAuth, SetupError
from ferrule.mcp.server.http import auth
from ferrule.mcp.server.http.exchange import HttpError

AUDIENCE = "https://tools.example/mcp"


def new_key(id):
    return ECKey.generate_key("P-256", {"kid": id})


@pytest.fixture(scope="module")
def issuer():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            metadata = {"issuer": server.url, "jwks_uri": f"{server.url}/keys"}
            pages = {
                "/.well-known/openid-configuration": metadata,
                "/keys": KeySet(server.keys).as_dict(private=False),
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(pages[self.path]).encode() if self.path in pages else b"<h1>Log in")

    def token(key=None, algorithm="ES256", **changes):
        claims = {
            "iss": server.url,
            "aud": [AUDIENCE],
            "sub": "ann",
            "exp": time.time() + 600,
            "scope": "tools",
        }
        claims = {name: value for name, value in (claims | changes).items() if value is not None}
        key = key or server.keys[0]
        return jwt.encode({"alg": algorithm, "kid": key.kid}, claims, key)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.keys, server.token = (
            f"http://127.0.0.1:{server.server_port}",
            [new_key("1")],
            token,
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def client(issuer):
    flags = [
        "--issuer",
        issuer.url,
        "--audience",
        AUDIENCE,
        "--scope",
        "tools",
        "--allow",
        "delete by scope:admin",
    ]
    with serving(FIXTURES / "unruly.py", *flags) as server, httpx2.Client(base_url=server.url[:-4]) as client:
        yield client


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_the_challenge_leads_to_the_issuer(client, issuer):
    response, path = call(client, "history"), "/.well-known/oauth-protected-resource/mcp"
    assert response.status_code == 401
    assert (
        response.headers["www-authenticate"]
        == f'Bearer resource_metadata="https://tools.example{path}", scope="tools"'
    )
    metadata = client.get(path).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (AUDIENCE, [issuer.url])


def test_tools_and_rules_see_the_caller(client, issuer):
    assert text(call(client, "history", headers=bearer(issuer.token()))).startswith("ann")
    assert "needs approval" in text(call(client, "delete", {"title": "a"}, headers=bearer(issuer.token())))
    assert (
        text(call(client, "delete", {"title": "a"}, headers=bearer(issuer.token(scope="tools admin"))))
        == "deleted"
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**33},
        {"aud": "https://other.example"},
        {"iss": "https://other.example"},
        {"sub": None},
        {"key": new_key("1")},
        {"key": new_key("unknown")},
        {"key": OctKey.generate_key(256, {"kid": "1"}), "algorithm": "HS256"},
    ],
)
def test_bad_tokens(client, issuer, changes):
    response = call(client, "history", headers=bearer(issuer.token(**changes)))
    assert response.status_code == 401
    assert 'error="invalid_token"' in response.headers["www-authenticate"]


def test_garbage_and_a_missing_scope(client, issuer):
    for garbage in ("x", "a.b.c", "W10.W10.W10", "eyJhbGciOiJub25lIn0.e30."):
        assert call(client, "history", headers=bearer(garbage)).status_code == 401
    response = call(client, "history", headers=bearer(issuer.token(scope="other")))
    assert response.status_code == 403
    assert 'error="insufficient_scope"' in response.headers["www-authenticate"]


async def test_a_new_key_is_fetched(issuer, monkeypatch):
    monkeypatch.setattr(auth, "KEYS_RETRY_SECONDS", 0)
    checker = OAuth(issuer.url, AUDIENCE)
    await checker.identify(issuer.token())
    issuer.keys.append(new_key("2"))
    assert (await checker.identify(issuer.token(issuer.keys[1]))).id == "ann"
    with pytest.raises(SetupError, match="https"):
        OAuth("http://issuer.example", AUDIENCE)


async def test_an_issuer_that_is_spelt_otherwise_is_told_how(issuer, caplog):
    with pytest.raises(HttpError):
        await OAuth(f"{issuer.url}/", AUDIENCE).identify(issuer.token())
    assert f"The issuer calls itself '{issuer.url}'" in caplog.text
