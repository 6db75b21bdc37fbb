"""Who calls: claims, and the rules that name callers."""

import msgspec

from ferrule import Caller, Context, Policy, Skill
from ferrule.testing import Client

site = Skill("site")


@site.tool
def deploy(ctx: Context) -> str:
    return f"deployed by {ctx.caller.claims.get('name')}"


def test_a_caller_with_claims_is_hashed_compared_and_stored():
    caller = Caller("1", frozenset({"read"}), {"roles": ["admin"], "address": {"country": "NZ"}})
    stored = msgspec.json.decode(msgspec.json.encode(caller), type=Caller)
    assert {caller: "found"}[stored] == "found"
    assert caller != Caller("1", frozenset({"read"}), {"roles": ["guest"]})
    assert msgspec.json.decode(b'{"id": "1", "scopes": []}', type=Caller) == Caller("1")


async def test_the_test_client_calls_and_lists_as_its_caller():
    policy = Policy(deny=["deploy by guest"])
    async with Client(site, caller=Caller("1", claims={"name": "Pat"}), policy=policy) as client:
        assert (await client.call("deploy")).text == "deployed by Pat"
    async with Client(site, caller="guest", policy=policy) as client:
        assert client.tools() == {}
