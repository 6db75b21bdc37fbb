import pytest
from gateway.upstream import config, eventually, lines, opened, plain, plain_command
from support import FERRULE, LEGACY, MODERN, Wire, until

from ferrule import Policy, Runtime, Skill, ToolError


def offering(name, uris, **options):
    return plain(f"resources={uris}", f"label={name}", name=name, **options)


async def listing(session):
    """Return who answers at each URI that is listed."""
    uris = [resource.uri for resource in session.runtime.catalog.list_resources(session.caller)]
    return {uri: (await session.read(uri.replace("{id}", "7")))[0].text for uri in uris}


async def link_from(session, name, uri):
    reply = {"content": [{"type": "resource_link", "name": "it", "uri": uri}]}
    return (await session.call(f"{name}__reply", reply)).content[0].uri


@pytest.mark.parametrize("order", [("one", "two"), ("two", "one")])
async def test_a_uri_that_two_servers_offer_is_read_from_each(order):
    async with opened() as session:
        for name in order:
            await session.runtime.add(offering(name, f"x://same x://{name} y://{{id}}"))
        assert await listing(session) == {
            "x://one": "one",
            "x://two": "two",
            "ferrule://servers/one/x://same": "one",
            "ferrule://servers/two/x://same": "two",
            "ferrule://servers/one/y://{id}": "one",
            "ferrule://servers/two/y://{id}": "two",
        }
        for name in order:
            assert await link_from(session, name, f"x://{name}") == f"x://{name}"
            for uri in ("x://same", "y://7"):
                link = await link_from(session, name, uri)
                (document,) = await session.read(link)
                assert (document.uri, document.text) == (link, name)
        with pytest.raises(ToolError, match="servers/one/x://same or ferrule://servers/two/x://same"):
            await session.read("x://same")
        await session.runtime.remove("one")
        assert await listing(session) == {"x://two": "two", "x://same": "two", "y://{id}": "two"}
        assert (await session.read("ferrule://servers/two/x://same"))[0].text == "two"


async def test_a_server_cannot_reach_or_hide_the_resources_of_another():
    own = Skill("own")
    own.resource("z://plan", name="plan")(lambda: "own")
    skills = [offering("one", "x://1 z://plan ferrule://servers/two/x://2"), offering("two", "x://{id}")]
    async with opened(own, *skills) as session:
        assert await listing(session) == {
            "z://plan": "own",
            "x://{id}": "two",
            "ferrule://servers/one/x://1": "one",
            "ferrule://servers/one/z://plan": "one",
            "ferrule://servers/one/ferrule://servers/two/x://2": "one",
        }
        assert (await session.read("ferrule://servers/two/x://2"))[0].text == "two"
        assert (await session.read(await link_from(session, "one", "x://2")))[0].text == "one"


async def test_following_is_shared_survives_a_crash_and_ends_with_the_last_follower(tmp_path):
    heard = []
    async with opened(offering("up", "x://1", state=tmp_path)) as session:
        stops = [await session.follow("x://1", lambda who=who: heard.append(who)) for who in "ab"]
        await eventually(lambda: heard == ["a", "b"])
        stops[0]()
        await session.call("up__write_and_die")
        await eventually(lambda: heard == ["a", "b", "b"])
        stops[1]()
        await eventually(lambda: lines(tmp_path / "unsubscribe") == ["x://1"])
    assert lines(tmp_path / "subscribe") == ["x://1", "x://1"]


async def test_what_may_not_be_read_is_not_followed():
    skills = [offering("up", "x://1"), offering("other", "x://2")]
    async with Runtime(skills, policy=Policy(deny=["up__it"])) as runtime:
        assert await runtime.session().follow("x://2", print) is not None
        assert await runtime.session().follow("x://1", print) is None


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_host_completes_and_follows_a_shared_template(tmp_path, version):
    servers = {name: plain_command("resources=x://{id}", f"label={name}", state=tmp_path) for name in "ab"}
    template, uri = "ferrule://servers/b/x://{id}", "ferrule://servers/b/x://7"
    with Wire(*FERRULE, "serve", config(tmp_path, **servers), version=version) as wire:
        asked = {"ref": {"type": "ref/resource", "uri": template}, "argument": {"name": "id", "value": ""}}
        assert wire.ask("completion/complete", **asked)["result"]["completion"]["values"] == ["b"]
        if version == LEGACY:
            number = wire.start("resources/subscribe", uri=uri)
        else:
            number = wire.start("subscriptions/listen", notifications={"resourceSubscriptions": [uri]})
        updated = [wire.read(), wire.read()][1]
        assert (updated["method"], updated["params"]["uri"]) == ("notifications/resources/updated", uri)
        if version == LEGACY:
            wire.ask("resources/unsubscribe", uri=uri)
        else:
            wire.write(
                {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}}
            )
        until(lambda: lines(tmp_path / "unsubscribe") == ["x://7"])
