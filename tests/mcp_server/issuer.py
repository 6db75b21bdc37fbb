"""An OAuth issuer on loopback, at which Ann logs in at once. It writes scopes as Entra does."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey

AUDIENCE = "api://shop"
ANN = {"sub": "ann", "roles": ["admin"], "email": "ann@shop.example", "email_verified": True}


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = RSAKey.generate_key(2048, {"kid": "1"})
        self.asked_scopes = []

    def token(self, **changes):
        claims = {"iss": self.url, "aud": AUDIENCE, "exp": int(time.time()) + 600, "scp": "use", **ANN}
        return jwt.encode({"alg": "RS256", "kid": "1"}, claims | changes, self.key)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer, address = self.server, urlsplit(self.path)
        if address.path == "/authorize":
            query = dict(parse_qsl(address.query))
            issuer.asked_scopes.append(query.get("scope"))
            answer = urlencode({"code": "granted", "state": query["state"]})
            self.answer({}, 302, location=f"{query['redirect_uri']}?{answer}")
        elif address.path == "/keys":
            self.answer(KeySet([issuer.key]).as_dict(private=False))
        else:
            paths = {"authorization": "authorize", "token": "token", "registration": "register"}
            endpoints = {f"{name}_endpoint": f"{issuer.url}/{path}" for name, path in paths.items()}
            supported = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            self.answer({"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys", **endpoints, **supported})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/register":
            self.answer(json.loads(body) | {"client_id": "app"}, 201)
        else:
            self.answer({"access_token": self.server.token(), "token_type": "Bearer", "expires_in": 600})

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"content-type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_issuer():
    with Issuer() as issuer:
        threading.Thread(target=issuer.serve_forever, daemon=True).start()
        yield issuer
        issuer.shutdown()
