"""Credentials, redirects, retries and results."""

import gzip
import json
import logging
import socket
import time
from base64 import b64encode
from email.utils import formatdate

import pytest

from ferrule import Document, Image, SetupError
from ferrule.sources.openapi import client as http
from ferrule.testing import Client

KEY = "k3y/of+the-api"
JSON = {"content-type": "application/json"}
SCHEMES = {
    "headerKey": {"type": "apiKey", "in": "header", "name": "X-Key"},
    "queryKey": {"type": "apiKey", "in": "query", "name": "k"},
    "cookieKey": {"type": "apiKey", "in": "cookie", "name": "sid"},
    "basic": {"type": "http", "scheme": "basic"},
    "bearer": {"type": "http", "scheme": "Bearer"},
    "oauth": {"type": "oauth2"},
}
ROOT = {"components": {"securitySchemes": SCHEMES}}
KEYS = {"headerKey": KEY, "queryKey": KEY, "cookieKey": KEY}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(http, "BACKOFF_SECONDS", (0.01, 0.01))


@pytest.fixture
def keyed(one):
    return one({"security": [{name: [] for name in KEYS}]}, root=ROOT, credentials=KEYS)


@pytest.mark.parametrize(
    ("scheme", "variable", "header", "expected"),
    [
        ("headerKey", "HEADER_KEY", "x-key", "me:pass"),
        ("cookieKey", "COOKIE_KEY", "cookie", "sid=me:pass"),
        ("basic", "BASIC", "authorization", f"Basic {b64encode(b'me:pass').decode()}"),
        ("bearer", "BEARER", "authorization", "Bearer me:pass"),
        ("oauth", "OAUTH", "authorization", "Bearer me:pass"),
    ],
)
async def test_credentials_come_from_the_environment(
    api, one, call, monkeypatch, scheme, variable, header, expected
):
    operation = {"security": [{}, {"queryKey": []}, {scheme: []}]}
    api.replies.append(("who?", 401))
    refused = await call(one(operation, root=ROOT))
    assert f"FERRULE_AUTH_API_{variable}" in refused.text and not refused.private
    monkeypatch.setenv(f"FERRULE_AUTH_API_{variable}", "me:pass")
    assert (await call(one(operation, root=ROOT))).private
    assert [request.headers.get(header) for request in api.seen] == [None, expected]


async def test_a_public_operation_gets_no_credential(api, one, call):
    await call(one({"security": []}, root=ROOT, credentials={"bearer": KEY}))
    assert "authorization" not in api.seen[0].headers


async def test_a_credential_is_never_an_argument(api, one, call):
    parameters = [
        {"name": "x-key", "in": "header", "required": True},
        {"name": "Authorization", "in": "header", "required": True},
        {"name": "X-Team", "in": "header", "required": True},
        {"name": "token", "in": "query", "description": "Authentication token. Needs a scope."},
    ]
    operation = {"parameters": parameters, "security": [{"oauth": []}]}
    skill = one(operation, root=ROOT, credentials={"headerKey": KEY, "oauth": KEY}, headers={"x-team": "7"})
    assert skill.tools["api__op"].schema["properties"] == {}
    await call(skill)
    assert (api.seen[0].headers["x-key"], api.seen[0].headers["x-team"]) == (KEY, "7")
    assert api.seen[0].headers["authorization"] == f"Bearer {KEY}"


def test_a_misspelt_scheme_is_named(one):
    with pytest.raises(SetupError, match="Did you mean 'bearer'"):
        one({}, root=ROOT, credentials={"baerer": KEY})


async def test_a_key_reaches_neither_the_model_nor_the_log(api, keyed, call, caplog):
    caplog.set_level(logging.INFO, "httpx2")
    api.replies += [(f"bad key {KEY}", 403), ('{"next": "/x?k=k3y%2Fof%2Bthe-api"}', 200, JSON)]
    api.replies += [(json.dumps({"headers": {"x-key": KEY}}), 200, JSON)]
    texts = [(await call(keyed)).text for _ in range(3)]
    # The API runs in this process too, and its own access log rightly has the key.
    texts.append(
        "\n".join(record.getMessage() for record in caplog.records if record.name != "uvicorn.access")
    )
    assert api.seen[0].target == "/x?k=k3y%2Fof%2Bthe-api"
    assert all("***" in text and "k3y" not in text for text in texts)


async def test_a_key_that_a_header_echoes_is_masked_too(api, keyed, call):
    api.replies += [("[]", 200, JSON | {"x-next-cursor": f"2:{KEY}"})]
    assert (await call(keyed)).text == "[]\n[x-next-cursor: 2:***]"


async def test_the_location_of_an_accepted_job_is_shown(api, one, call):
    api.replies += [("null", 202, JSON | {"location": "/jobs/7"})]
    assert (await call(one({}))).text == "null\n[location: /jobs/7]"


@pytest.mark.parametrize(("charset", "name"), [("", "José"), ("; charset=utf-8", "Jos\ufffd")])
async def test_a_script_gets_text_that_is_not_utf8_as_text(api, one, charset, name):
    table = "name,town\n{},Paris, in the north of France\n"
    api.replies += [(table.format("José").encode("cp1252"), 200, {"content-type": f"text/csv{charset}"})]
    async with Client(one({}), code=True, search="lexical") as client:
        assert (await client.call("run_code", code="await api__op()")).value == table.format(name)


async def test_credentials_follow_a_redirect_on_their_host_alone(api, other_api, keyed, call):
    api.replies += [("", 307, {"location": "/y"}), ("", 302, {"location": f"{other_api.url}/z"})]
    result = await call(keyed)
    second = api.seen[1]
    assert second.target.startswith("/y?k=k3y")
    assert (second.headers["x-key"], second.headers["cookie"]) == (KEY, f"sid={KEY}")
    assert result.is_error and f"{other_api.url}/z" in result.text and not other_api.seen


@pytest.mark.parametrize(
    ("method", "status", "sent"),
    [
        ("post", 301, ["POST"]),
        ("post", 302, ["POST"]),
        ("delete", 302, ["DELETE"]),
        ("post", 303, ["POST", "GET"]),
        ("post", 307, ["POST", "POST"]),
        ("get", 301, ["GET", "GET"]),
    ],
)
async def test_a_redirect_never_passes_a_read_off_as_a_write(api, one, call, method, status, sent):
    api.replies.append(("", status, {"location": "/x/"}))
    result = await call(one({}, method=method))
    assert [request.method for request in api.seen] == sent
    assert result.is_error == ("location: /x/" in result.text) == (len(sent) == 1)


async def test_a_key_in_the_query_is_not_shown_in_a_header(api, other_api, one, call):
    root = {"components": {"securitySchemes": {"key": {"type": "apiKey", "in": "query", "name": "k"}}}}
    api.replies.append(("", 303, {"location": f"{other_api.url}/?k=hunter22&next=%2Fx%3Fk%3Dhunter22"}))
    result = await call(one({}, root=root, credentials={"key": "hunter22"}))
    assert other_api.url in result.text and "hunter22" not in result.text


async def test_odd_values_do_not_stop_a_request(api, one, call):
    api.replies.append(("", 503, {"retry-after": "Mon, 01 Jan 99999999999999 00:00:00 GMT"}))
    result = await call(one({"produces": [1, None]}, headers={"X-Version": 2}))
    assert result.text == "ok" and api.seen[1].headers["x-version"] == "2"


async def test_a_redirect_loop_ends(api, one, call):
    api.replies += [("", 302, {"location": "/x"})] * 20
    assert "redirected more than" in (await call(one({}))).text


@pytest.mark.parametrize(
    ("method", "sent"), [("get", 3), ("put", 3), ("delete", 3), ("post", 1), ("patch", 1)]
)
async def test_only_idempotent_requests_are_retried(api, one, call, method, sent):
    api.replies += [("busy", 503)] * 5
    result = await call(one({}, method=method))
    assert (result.is_error, result.text, len(api.seen)) == (True, "HTTP 503 Service Unavailable\nbusy", sent)


async def test_retry_after_is_waited_for(api, one, call):
    api.replies.append(("", 429, {"retry-after": "1"}))
    start = time.monotonic()
    assert (await call(one({}))).text == "ok"
    assert time.monotonic() - start >= 0.99


@pytest.mark.parametrize("as_date", [False, True])
async def test_a_wait_past_the_timeout_is_left_to_the_caller(api, one, call, as_date):
    wait = formatdate(time.time() + 3600, usegmt=True) if as_date else "3600"
    api.replies.append(("", 429, {"retry-after": wait}))
    assert f"retry-after: {wait}" in (await call(one({}))).text
    assert len(api.seen) == 1


async def test_connections_are_pooled_and_cookies_are_not_kept(api, one):
    api.replies.append(("", 200, {"set-cookie": "session=first"}))
    async with Client(one({})) as client:
        for _ in range(3):
            await client.call("api__op")
    assert len({request.port for request in api.seen}) == 1
    assert [request.headers.get("cookie") for request in api.seen] == [None] * 3


async def test_results(api, one, call):
    skill = one({})
    api.replies += [
        (json.dumps({"a": 1}), 200, JSON),
        ("not json", 200, JSON),
        (b"caf\xe9", 200, {"content-type": "text/plain; charset=latin-1"}),
        ("", 204),
        (b"\x89PNG", 200, {"content-type": "image/png"}),
        (b"\0\xff", 200, {"content-type": "application/zip"}),
    ]
    data, broken, latin, empty, image, archive = [await call(skill) for _ in range(6)]
    assert data.value == data.structured == {"a": 1} and data.untrusted
    assert (broken.text, latin.text, empty.text) == ("not json", "café", "HTTP 204 No Content")
    assert image.content == [Image(b"\x89PNG", "image/png")]
    assert archive.content[0].resource == Document(
        f"{api.url}/x", blob=b"\0\xff", mime_type="application/zip"
    )


async def test_a_json_null_is_none(api, one, call):
    api.replies.append(("null", 200, JSON))
    result = await call(one({}))
    assert (result.value, result.text) == (None, "null")


async def test_a_huge_response_is_cut_off(api, one, call, monkeypatch):
    monkeypatch.setattr(http, "MAX_BYTES", 1000)
    api.replies.append((gzip.compress(bytes(5000)), 200, {"content-encoding": "gzip"}))
    assert "more than 1,000 bytes" in (await call(one({}))).text


async def test_a_server_that_is_down_is_named(one, call):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"The request to {url} failed" in (await call(one({}, base_url=url))).text


async def test_servers(api, one, call):
    variables = {"port": {"default": int(api.url.rpartition(":")[2])}, "version": {"default": "v1"}}
    root = {"servers": [{"url": "http://127.0.0.1:{port}/{version}/", "variables": variables}]}
    await call(one({}, root=root, base_url=None))
    await call(one({}, root=root, base_url=None, variables={"version": "v2"}))
    await call(one({"servers": [{"url": f"{api.url}/own"}]}, root=root, base_url=None))
    await call(one({"servers": [{"url": f"{api.url}/own"}]}, root=root, base_url=f"{api.url}/override/"))
    swagger = {
        "swagger": "2.0",
        "host": api.url.removeprefix("http://"),
        "basePath": "/old",
        "schemes": ["http"],
    }
    await call(one({}, root=swagger, base_url=None))
    assert [request.target for request in api.seen] == ["/v1/x", "/v2/x", "/own/x", "/override/x", "/old/x"]
    assert "--base-url, or set `base_url`" in (await call(one({}, base_url=None))).text
    with pytest.raises(SetupError, match="Did you mean 'version'"):
        one({}, root=root, variables={"verison": "v2"})


async def test_a_page_does_not_pass_for_the_whole_list(one, call, api):
    paging = {"Link": '</x?page=2>; rel="next"', "X-Total-Count": "7", "X-Request-Id": "a"}
    api.replies.append(("[1]", 200, {"Content-Type": "application/json", **paging}))
    result = await call(one({}))
    assert result.text == '[1]\n[link: </x?page=2>; rel="next"]\n[x-total-count: 7]'
    assert result.value == [1]


async def test_text_in_an_unstated_encoding_keeps_its_bytes(one, call, api):
    api.replies.append((b"caf\xe9", 200, {"Content-Type": "text/csv"}))
    assert (await call(one({}))).value == b"caf\xe9"
