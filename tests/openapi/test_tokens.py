import asyncio
import json
from base64 import b64encode
from urllib.parse import parse_qs

import pytest

from ferrule import Policy, Runtime, SetupError

CLIENT = {"client_id": "shop", "client_secret": "correct-horse-battery"}
NEEDS_WRITE = {"security": [{"login": ["write"]}]}


def declaring(url):
    flows = {"clientCredentials": {"tokenUrl": url, "scopes": {}}}
    return {"components": {"securitySchemes": {"login": {"type": "oauth2", "flows": flows}}}}


def token(number, **more):
    return json.dumps({"access_token": f"access-token-{number}", **more}), 200


def sent(api):
    return [request.headers["authorization"].removeprefix("Bearer access-token-") for request in api.seen]


async def test_calls_share_a_token_that_no_result_shows(one, api, other_api):
    other_api.replies.append(token(1, expires_in="3600"))
    api.replies.append(("You sent access-token-1", 200))
    skill = one(NEEDS_WRITE, root=declaring(f"{other_api.url}/token"), oauth=CLIENT)
    async with Runtime(skill) as runtime:
        results = await asyncio.gather(*(runtime.session().call("api__op", {}) for _ in range(3)))
    [request] = other_api.seen
    assert parse_qs(request.body.decode()) == {"grant_type": ["client_credentials"], "scope": ["write"]}
    assert request.headers["authorization"] == f"Basic {b64encode(b'shop:correct-horse-battery').decode()}"
    assert sent(api) == ["1"] * 3 and "You sent ***" in [result.value for result in results]


async def test_a_token_is_renewed_when_it_expires_or_is_rejected(one, api, other_api, monkeypatch):
    monkeypatch.setenv("FERRULE_AUTH_API_LOGIN_CLIENT_ID", "shop")
    monkeypatch.setenv("FERRULE_AUTH_API_LOGIN_CLIENT_SECRET", "correct-horse-battery")
    other_api.replies += [token(1, expires_in=1e-6), token(2), token(3), token(4)]
    api.replies += [("", 200), ("", 401), ("", 200), ("", 401), ("", 401)]
    skill = one(NEEDS_WRITE, method="post", root=declaring(other_api.url))
    async with Runtime(skill, policy=Policy("bypass")) as runtime:
        failures = [(await runtime.session().call("api__op", {})).is_error for _ in range(3)]
    assert failures == [False, False, True] and sent(api) == ["1", "2", "3", "3", "4"]


async def test_a_service_that_reads_only_the_form_and_a_file_with_no_scheme(one, call, api):
    api.replies += [("", 401), token(1)]
    await call(one({}, oauth=CLIENT | {"token_url": "/token", "scopes": ["a", "b"], "audience": "shop"}))
    form = parse_qs(api.seen[1].body.decode())
    assert (form["client_id"], form["scope"], form["audience"]) == (["shop"], ["a b"], ["shop"])
    assert api.seen[1].target == "/token" and api.seen[2].headers["authorization"] == "Bearer access-token-1"


async def test_a_refusal_names_its_cause_and_the_api_gets_nothing(one, api, other_api):
    other_api.replies += [
        ('{"error": "invalid_client", "error_description": "correct-horse-battery"}', 401)
    ] * 2
    async with Runtime(one(NEEDS_WRITE, root=declaring(other_api.url), oauth=CLIENT)) as runtime:
        result = await runtime.session().call("api__op", {})
    assert "invalid_client" in result.text and "horse" not in result.text and not api.seen


@pytest.mark.parametrize(("oauth", "cause"), [(CLIENT, "token_url"), ({"client_id": "a"}, "client_secret")])
def test_settings_that_cannot_work(one, oauth, cause):
    with pytest.raises(SetupError, match=cause):
        one({}, oauth=oauth)
