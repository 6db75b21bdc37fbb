"""Who can see and do what in the console."""

import re
from contextlib import asynccontextmanager

import httpx2
import pytest
from console.desk import desk
from mcp_server.web import call

import ferrule
from ferrule import Caller, Policy, Tokens
from ferrule.ext.console.fields import arguments_from, fields_of

OWN_PAGE = {"X-Ferrule-Console": "1"}
OPERATED = Policy(allow=["console_operator by boss"])
CALLERS = {"ann-token": "ann", "bo-token": "bo", "boss-token": "boss", "local-token": Caller()}


@asynccontextmanager
async def served(**options):
    app = ferrule.asgi(desk, **options)
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with app.lifespan(), client:
        yield client


def login(token):
    return OWN_PAGE | {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize("auth", [None, Tokens(CALLERS)])
async def test_every_view_needs_a_login_on_loopback_too(auth):
    async with served(auth=auth) as client:
        for token in ("", "console-guess", "local-token"):
            for view in ("approvals", "sources", "calls", "try"):
                assert (await client.get(f"/console/{view}", headers=login(token))).status_code == 401
            for action in ("answer", "revoke", "verdict", "run"):
                assert (await client.post(f"/console/{action}", headers=login(token))).status_code == 401


async def test_a_link_works_once_and_is_in_no_response(capsys):
    async with served() as client:
        asked = await client.post("/console/link", headers=OWN_PAGE | {"Host": "localhost:1"})
        page, code = re.search(r"Console: (\S+)#code=(\S+)", capsys.readouterr().err).groups()
        assert code not in asked.text and not page.startswith("http://localhost:1/")
        first, second = [
            await client.post("/console/login", data={"code": code}, headers=OWN_PAGE) for _ in range(2)
        ]
        assert (first.status_code, second.status_code) == (200, 401)
        assert (await client.get("/console/sources", headers=login(first.text))).status_code == 200


async def test_another_site_cannot_post_to_it_or_frame_it():
    async with served(auth=Tokens(CALLERS), origins=["https://app.example"]) as client:
        page = await client.get("/console")
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        origin = {"Origin": "https://app.example"}
        assert (await client.post("/console/link", headers=origin)).status_code == 403
        preflight = await client.options("/console/answer", headers=origin)
        assert "access-control-allow-origin" not in preflight.headers


async def test_an_operator_sees_nothing_of_the_machines_other_servers():
    async with ferrule.Runtime(desk) as own, served(auth=Tokens(CALLERS), policy=OPERATED) as client:
        assert (await own.session().call("send", {"to": "the doctor"})).approval
        assert "the doctor" not in (await client.get("/console/approvals", headers=login("boss-token"))).text


async def test_a_caller_sees_only_their_own_unless_a_rule_makes_them_an_operator():
    policy = Policy(allow=["console_operator by boss", "console*", "c*"], deny=["swatch by bo"])
    async with served(auth=Tokens(CALLERS), policy=policy) as client:

        async def view(name, caller):
            return (await client.get(f"/console/{name}", headers=login(f"{caller}-token"))).text

        assert "swatch" in await view("sources", "ann") and "swatch" not in await view("sources", "bo")
        await call(client, "send", {"to": "the bank"}, headers=login("ann-token"))
        for name in ("approvals", "calls"):
            assert ["the bank" in await view(name, caller) for caller in ("ann", "bo", "boss")] == [1, 0, 1]
        form = {
            "id": re.search(r'name="id" value="(\w+)"', await view("approvals", "ann"))[1],
            "answer": "once",
        }
        for caller, status in [("bo", 400), ("ann", 200)]:
            answered = await client.post("/console/answer", data=form, headers=login(f"{caller}-token"))
            assert answered.status_code == status


async def test_a_name_that_a_caller_chose_is_shown_with_their_id():
    tokens = Tokens({"bo-token": Caller("auth0|bo", claims={"name": "The Boss"})})
    async with served(auth=tokens) as client:
        await client.get("/console/calls", headers=login("bo-token"))
        await call(client, "send", {"to": "the bank"}, headers=login("bo-token"))
        for view in ("approvals", "calls"):
            page = await client.get(f"/console/{view}", headers=login("bo-token"))
            assert re.search(r"The Boss <[^>]*>\(auth0\|bo\)", page.text)


def test_a_field_that_may_be_text_takes_what_is_not_json_as_text():
    number_or_text = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    fields = fields_of({"properties": {"zip": number_or_text, "rows": {"type": "array"}}})
    assert [arguments_from(fields, {"zip": typed})["zip"] for typed in ("02134", "7")] == ["02134", 7]
    with pytest.raises(ferrule.ToolError, match="rows: this is not valid JSON"):
        arguments_from(fields, {"rows": "a, b"})


@pytest.mark.parametrize("invalid", [{"enum": 0}, {"enum": None}, {"anyOf": 0}, {"type": {}}, {"type": [[]]}])
def test_a_property_with_an_invalid_schema_gets_a_json_field(invalid):
    [field] = fields_of({"properties": {"value": invalid}, "required": True})
    assert (field.widget, field.is_required) == ("json", False)
