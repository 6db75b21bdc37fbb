"""Who calls: claims, and the rules that name callers."""

import msgspec
import pytest
import support

from ferrule import Caller, Context, DefinitionError, Policy, Runtime, Skill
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


@pytest.mark.parametrize(
    ("by", "claims", "is_named"),
    [
        ("role:admin", {"roles": ["dev", "admin"]}, True),
        ("role:admin", {"realm_access": {"roles": ["admin"]}}, True),
        ("role:admin", {"roles": ["Admin"], "groups": ["admin"], "name": "role:admin"}, False),
        ("role:admin, group:ops-*", {"groups": "ops-eu"}, True),
        ("group:ops", {"groups": {"ops": False}}, False),
        ("email:*@corp.example", {"email": "Pat@Corp.example", "email_verified": True}, True),
        ("email:*@corp.example", {"email": "pat@corp.example"}, False),
        ("email:*@corp.example", {"email": "pat@corp.example", "email_verified": "false"}, False),
        ("urn[:]pat", {}, True),
    ],
)
async def test_require_hides_and_denies_a_tool_for_everyone_else(by, claims, is_named):
    policy = Policy("bypass", require=[f"deploy by {by}", "deploy by root"], allow=["deploy"])
    async with Client(site, caller=Caller("urn:pat", claims=claims), policy=policy) as client:
        assert ("deploy" in client.tools()) == is_named
        assert (await client.call("deploy")).refused != is_named
        assert not (await client.runtime.session(caller="root").call("deploy")).refused


@pytest.mark.parametrize("roles", [[], ["staff"], ["admin"], ["staff", "admin"]])
async def test_a_wide_require_rule_does_not_undo_a_narrow_one(roles):
    policy = Policy(require=["* by role:staff", "deploy by role:admin"])
    async with Client(site, caller=Caller("pat", claims={"roles": roles}), policy=policy) as client:
        assert ("deploy" in client.tools()) == (len(roles) == 2)
        assert (await client.call("deploy")).refused == (len(roles) < 2)


async def test_a_role_counts_only_while_the_token_has_it():
    async with Runtime(site, policy=Policy(require=["deploy by role:admin"])) as runtime:
        callers = [Caller("pat", claims={"roles": roles}) for roles in (["admin"], [], ["admin"])]
        results = [await runtime.session(caller=caller).call("deploy") for caller in callers]
    assert [result.refused for result in results] == [False, True, False]
    assert "the require rule deploy by role:admin does not name this caller" in results[1].text


def test_a_rule_that_could_name_nobody_is_an_error():
    with pytest.raises(DefinitionError, match="Did you mean 'group'"):
        Policy(deny=["deploy by groups:interns"])
    with pytest.raises(DefinitionError, match="a name is missing"):
        Policy(deny=["deploy by role:"])
    with pytest.raises(DefinitionError, match="a tool and its callers"):
        Policy(require=["deploy"])


async def test_the_audit_has_a_name_that_people_can_read(tmp_path):
    caller = Caller("7f3a", claims={"preferred_username": "pat"})
    async with Client(site, caller=caller, audit=tmp_path / "audit") as client:
        await client.call("deploy")
    assert "pat (7f3a)" in support.ferrule("log", tmp_path / "audit", "--caller", "pat").stdout


def test_explain_takes_a_caller_and_a_config_takes_require(tmp_path):
    (tmp_path / "ferrule.toml").write_text(
        '[skills.files]\n[policy]\nrequire = ["read_file by role:admin"]\n'
    )
    words = ["explain", tmp_path / "ferrule.toml", "read_file", "path=a", "--root", tmp_path]
    assert support.ferrule(*words).stdout.startswith("deny")
    assert support.ferrule(*words, "--caller", "pat", "--role", "admin").stdout.startswith("allow")
    assert support.ferrule(*words, "--require", "read_file by local").stdout.startswith("allow")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("deploy by !role:admin", "under `require`"),
        ("deploy by !pat", "under `require`"),
        ("deploy by -role:admin", "It does not take"),
        ("deploy by @role:admin", "It does not take"),
        ("deploy by role=admin", "It does not take"),
        ("deploy by role: admin", "no other space"),
        ("deploy by not role:admin", "no other space"),
        ("deploy by role:admin and group:ops", "Only a comma"),
    ],
)
def test_a_slip_after_by_is_an_error_and_not_a_rule_for_nobody(text, advice):
    with pytest.raises(DefinitionError, match=advice):
        Policy(deny=[text])


@pytest.mark.parametrize("before", [[], [lambda call: None]])
async def test_a_hidden_tool_does_not_reveal_its_schema_in_an_error(before):
    skill = Skill("site")
    skill.tool(lambda confirm: "wiped", name="wipe")
    policy = Policy(require=["wipe by role:admin"])
    async with Client(skill, policy=policy, caller="guest", before=before) as client:
        result = await client.call("wipe")
        assert result.refused and "confirm" not in result.text
    admin = Caller("pat", claims={"roles": ["admin"]})
    async with Client(skill, policy=policy, caller=admin, before=before) as client:
        assert "confirm: is required" in (await client.call("wipe")).text


def test_options_of_the_wrong_type_are_refused_where_they_are_given():
    with pytest.raises(DefinitionError, match=r"ferrule\.load\('files'\)"):
        Runtime("files")
    with pytest.raises(DefinitionError, match="policy=Policy"):
        Runtime(policy={"deny": ["deploy"]})
    with pytest.raises(TypeError, match="approve is a function"):
        Runtime().session(approve=True)
    with pytest.raises(TypeError, match="set of strings"):
        Caller("pat", scopes="admin")
