import json

import pytest
from support import FERRULE, FIXTURES, Wire, ferrule

from ferrule import Policy, Skill, search_terms
from ferrule.testing import Client, ScriptedApprover


@pytest.fixture
def skills():
    web, mail = Skill("web"), Skill("mail")
    web.tool(
        lambda url: "a page", name="fetchPage", description="Download a page.", read_only=True, untrusted=True
    )
    mail.tool(lambda to: f"sent to {to}", name="send_email", description="Send a message to someone.")
    mail.tool(lambda: "gone", name="delete_email", description="Delete a message.")
    mail.tool(lambda: "rain", name="forecast", description="Tomorrow's weather.", read_only=True)
    mail.tool(lambda: "", name="archive_email", enabled=False)
    return [web, mail]


async def found(client, query):
    return [tool["name"] for tool in (await client.call("search_tools", query=query)).structured["tools"]]


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("The running Dogs", ["run", "dog"]),
        ("getHTTPStatus", ["gethttpstatus", "get", "http", "status"]),
        ("Café_Привет", ["cafe", "привет"]),
        ("在東京x", ["在", "東", "京", "在東", "東京", "x"]),
    ],
)
def test_terms(text, terms):
    assert search_terms(text) == terms


async def test_only_usable_tools_are_found(skills):
    async with Client(skills, search="lexical", policy=Policy(deny=["delete_*"])) as client:
        assert list(client.tools()) == ["search_tools", "call_read_only_tool", "call_tool"]
        assert await found(client, "sending emails") == ["send_email"]
        assert await found(client, "fetch") == ["fetchPage"]
        assert await found(client, '"the" OR (') == []
        skills[0].tool(lambda: "", name="fetch_feed")
        assert await found(client, "feeds") == ["fetch_feed"]


async def test_the_inner_tool_is_what_is_judged(skills):
    person = ScriptedApprover("no")
    async with Client(skills, search="lexical", policy=Policy(deny=["delete_*"]), approve=person) as client:
        send = {"name": "send_email", "arguments": '{"to": "ann"}'}
        assert (await client.call("call_tool", send)).text == "sent to ann"
        assert "not read-only" in (await client.call("call_read_only_tool", send)).text
        assert (await client.call("call_tool", name="delete_email")).refused
        assert (await client.call("call_read_only_tool", name="fetchPage", arguments={"url": "a"})).untrusted
        assert (await client.call("call_tool", name="forecast")).text == "rain"
        assert (await client.call("call_tool", send)).refused
    assert [approval.tool for approval in person.asked] == ["send_email"]


@pytest.mark.slow
async def test_semantic_search_finds_what_shares_no_word(skills):
    from ferrule.ext.search import semantic

    try:
        semantic._model()
    except OSError:
        pytest.skip("needs to download the embedding model")
    async with Client(skills, search="semantic") as client:
        assert (await found(client, "will I need an umbrella"))[0] == "forecast"


@pytest.mark.slow
def test_from_the_command_line_and_over_mcp():
    listed = ferrule("search", "adding integers", FIXTURES / "unruly.py", "--json", "--ranking", "lexical")
    assert json.loads(listed.stdout)["tools"][0]["name"] == "add"
    with Wire(*FERRULE, "serve", FIXTURES / "unruly.py", "--search") as wire:
        assert len(wire.ask("tools/list")["result"]["tools"]) == 4
        assert wire.call("call_read_only_tool", name="add", arguments={"a": 1})["content"][0]["text"] == "2"
        assert wire.call("call_read_only_tool", name="join", arguments={"words": []})["isError"]
