"""Each caller's own instance of a server."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import httpx2
import pytest
from gateway.upstream import SERVERS, answer_of, eventually, lines, listening, opened, plain, plain_command
from hypothesis import given
from hypothesis import strategies as st
from support import MODERN, meta, program, serving, until

from ferrule import Caller, DefinitionError, SetupError, load, mcp_server
from ferrule.sources.servers.placeholders import fill_placeholders, placeholders_in, values_of

TOKENS = {"ann": "a" * 24, "bo": "b" * 24}
WITH_TOKENS = {"FERRULE_TOKEN": ",".join(f"{name}:{token}" for name, token in TOKENS.items())}


def ask(server, caller, method, capabilities=None, **params):
    headers = {
        "authorization": f"Bearer {TOKENS[caller]}",
        "accept": "application/json",
        "mcp-protocol-version": MODERN,
        "mcp-method": method,
    }
    if "name" in params:
        headers["mcp-name"] = params["name"]
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta(capabilities)}}
    body = httpx2.post(server.url, json=message, headers=headers, timeout=60, trust_env=False).text
    response = json.loads(body.rpartition("data: ")[2])
    return response.get("result") or response["error"]


def tool_names(server, caller):
    return [tool["name"] for tool in ask(server, caller, "tools/list")["tools"]]


def text_of(result):
    return "".join(part["text"] for part in result["content"])


def table(folder, **keys):
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    (folder / "ferrule.toml").write_text(f"[skills.up]\nwait = 60\n{settings}")
    return folder / "ferrule.toml"


@pytest.mark.parametrize(("shared", "counts"), [(False, [1, 1, 2]), (True, [1, 2, 3])])
def test_behind_auth_a_server_runs_for_each_caller_who_uses_it(tmp_path, shared, counts):
    path = table(tmp_path, command=plain_command(state=tmp_path), shared=shared)
    with serving(path, "--mode", "bypass", env=os.environ | WITH_TOKENS) as server:
        assert "up__count" in tool_names(server, "ann")
        assert len(lines(tmp_path / "starts")) == 1
        if not shared:
            until(lambda: lines(tmp_path / "goodbyes") == lines(tmp_path / "starts"))
        results = [ask(server, caller, "tools/call", name="up__count") for caller in ("ann", "bo", "ann")]
        assert [int(text_of(result).splitlines()[1]) for result in results] == counts


async def test_what_one_callers_instance_lists_is_not_shown_to_another():
    skill = plain("resources=x://of-${caller.id}", "label=${caller.id}")
    async with opened(skill) as session:
        runtime = session.runtime
        ann, bo = runtime.session(caller="ann"), runtime.session(caller="bo")
        await ann.call("up__grow")
        await bo.call("up__count")
        await eventually(lambda: "up__grown" in skill.tools and len(skill.resources) == 3)
        assert await answer_of(ann, "up__grown") == "ann"
        assert "Unknown tool" in (await bo.call("up__grown")).text
        assert "up__grown" not in [tool.name for tool in runtime.tools(bo.caller)]
        assert "x://of-ann" not in [resource.uri for resource in runtime.catalog.list_resources(bo.caller)]
        assert (await bo.read("x://of-ann"))[0].text == "bo"


async def test_a_new_callers_resources_leave_the_other_items_as_they_are():
    skill = plain("resources=x://of-${caller.id}", "label=it")
    async with opened(skill) as session:
        changed_lists = []
        session.runtime.catalog.listeners.append(lambda kind, uri: changed_lists.append(kind))
        before = skill.resources["x://of-local"]
        await session.runtime.session(caller="ann").call("up__pid")
        await eventually(lambda: "x://of-ann" in skill.resources)
        assert changed_lists == ["resources"] and skill.resources["x://of-local"] is before


async def test_a_subscription_follows_its_callers_own_instance_and_keeps_it_running(tmp_path):
    heard = []
    skill = plain("resources=x://{id}", state=tmp_path, idle=0.1)
    async with opened(skill) as session:
        ann, bo, cy = (session.runtime.session(caller=name) for name in ("ann", "bo", "cy"))
        unsubscribe_ann = await ann.follow("x://1", lambda: heard.append("ann"))
        await eventually(lambda: heard == ["ann"])
        unsubscribe_bo = await bo.follow("x://1", lambda: heard.append("bo"))
        await eventually(lambda: "bo" in heard)
        idle_pid = await answer_of(cy, "up__pid")
        await eventually(lambda: lines(tmp_path / "goodbyes") == [str(idle_pid)])
        assert heard == ["ann", "bo"] and skill.upstream.status().instances == 3
        unsubscribe_ann()
        unsubscribe_bo()
        await eventually(lambda: skill.upstream.status().instances == 1)


async def test_an_instance_that_a_subscription_started_learns_the_capabilities_of_its_first_call():
    heard = []
    async with opened(plain("resources=x://1")) as session:
        ann = session.runtime.session(caller="ann", answer=print)
        await ann.follow("x://1", lambda: heard.append(1))
        await eventually(lambda: heard)
        assert await answer_of(ann, "up__offered") == {"elicitation": {}}
        await eventually(lambda: len(heard) == 2)


async def test_claims_stay_text_and_a_missing_one_is_named():
    env = {"TEAM": "${caller.claims.team}", "FOLDER": "/data/${caller.id}/notes", "MAIL": "${caller.email}"}
    verified = {"email": "ann@example.test", "email_verified": True}
    async with opened(plain("${caller.claims.team}", env=env)) as session:

        def session_of(id, **claims):
            return session.runtime.session(caller=Caller(id, claims=claims))

        ann = session_of("../bo", team="a b; $(id) ${caller.id}", **verified)
        seen = await answer_of(ann, "up__environment")
        assert (seen["TEAM"], seen["FOLDER"]) == ("a b; $(id) ${caller.id}", "/data/%2E.%2Fbo/notes")
        assert (await answer_of(ann, "up__arguments"))[1:] == [seen["TEAM"]]
        assert "for an option" in (await session_of("cy", team="--admin", **verified).call("up__pid")).text
        unverified = session_of("di", team="a", email="ann@example.test")
        assert "needs ${caller.email}" in (await unverified.call("up__pid")).text


@given(st.text(min_size=1), st.text(min_size=1))
def test_a_value_in_a_path_is_one_file_name_of_its_own(first, second):
    paths = [fill_placeholders("/data/${caller.id}", {"caller.id": value}) for value in (first, second)]
    assert os.path.dirname(os.path.normpath(paths[0])) == "/data"
    assert (paths[0] == paths[1]) == (first == second)


async def test_idle_instances_stop_and_a_busy_one_does_not(tmp_path):
    skill = plain(state=tmp_path, idle=0.2)
    async with opened(skill) as session:
        busy = asyncio.create_task(session.runtime.session(caller="bo").call("up__hang"))
        await eventually(lambda: lines(tmp_path / "hung"))
        ann = session.runtime.session(caller="ann")
        pid = await answer_of(ann, "up__pid")
        await eventually(lambda: lines(tmp_path / "goodbyes") == [str(pid)])
        assert skill.upstream.status().instances == 2 and not busy.done()
        assert await answer_of(ann, "up__pid") != pid
        busy.cancel()


async def test_a_full_pool_gives_up_the_longest_idle_instance_and_never_a_busy_one(tmp_path):
    async with opened(plain(state=tmp_path, max_instances=2)) as session:
        ann, bo, cy = (session.runtime.session(caller=name) for name in ("ann", "bo", "cy"))
        counts = [await answer_of(caller, "up__count") for caller in (ann, bo, ann, cy, ann, bo)]
        assert counts == [1, 1, 2, 1, 3, 1]
        calls = [asyncio.create_task(caller.call("up__hang")) for caller in (ann, bo)]
        await eventually(lambda: len(lines(tmp_path / "hung")) == 2)
        assert "max_instances" in (await cy.call("up__count")).text
        for call in calls:
            call.cancel()


async def test_each_caller_has_a_sandbox_of_their_own(tmp_path):
    program("bwrap")
    (tmp_path / "notes.py").write_text(
        "from pathlib import Path\nfrom ferrule import Skill\nskill = Skill('notes')\n"
        "@skill.tool\ndef write(path: str) -> None: Path(path).write_text('mine')\n"
        "@skill.tool\ndef read(path: str) -> str: return Path(path).read_text()\n"
    )
    source = str(Path(sys.modules["ferrule"].__file__).parents[1])
    sandbox = {"read": ["notes.py", source], "write": ["data/${caller.id}"]}
    command = [sys.executable, "-m", "ferrule", "serve", "notes.py"]
    async with opened(mcp_server("up", command=command, cwd=tmp_path, sandbox=sandbox, wait=60)) as session:
        ann, bo = (session.runtime.session(caller=name) for name in ("ann@example.test", "bo"))
        note = {"path": "data/ann@example.test/note"}
        await ann.call("up__write", note)
        result = await ann.call("up__read", note)
        assert (result.text, result.private, result.untrusted) == ("mine", True, False)
        assert (await bo.call("up__read", note)).is_error


@pytest.mark.slow
def test_listing_a_server_leaves_no_folder_among_those_of_its_callers(tmp_path):
    program("bwrap")
    (tmp_path / "plain.py").write_text((SERVERS / "plain.py").read_text())
    sandbox = 'sandbox = { read = ["plain.py"], write = ["data/${caller.id}"] }\n'
    path = table(tmp_path, command=[sys.executable, "-IS", "plain.py"], cwd=str(tmp_path))
    path.write_text(path.read_text() + sandbox)
    with serving(path, "--mode", "bypass", env=os.environ | WITH_TOKENS) as server:
        assert not ask(server, "ann", "tools/call", name="up__count")["isError"]
        until(lambda: os.listdir(tmp_path / "data") == ["ann"])


async def test_a_status_says_how_a_server_is_doing(tmp_path):
    (tmp_path / "broken").touch()
    skills = [plain(name="good"), plain(name="bad", state=tmp_path)]
    async with opened(*skills):
        good, bad = (skill.upstream.status() for skill in skills)
    assert (good.state, good.error, good.instances) == ("running", None, 1)
    assert (bad.state, bad.instances) == ("failed", 0) and "cannot log in" in bad.error


def browse(link):
    return httpx2.get(link, follow_redirects=True, trust_env=False)


def code_on(page):
    return re.search(r"Your code is (\S+)", page.text)[1]


def test_each_caller_logs_in_for_themselves(tmp_path):
    add = {"name": "up__add", "arguments": {"a": 2, "b": 3}}
    with (
        listening(sys.executable, SERVERS / "on_python.py", "fastmcp", "oauth") as origin,
        serving(
            table(tmp_path, url=f"{origin}/mcp"), "--mode", "bypass", env=os.environ | WITH_TOKENS
        ) as server,
    ):
        assert tool_names(server, "ann") == ["up__ferrule_login", "read_result"]

        # Ann's host takes URL elicitation and forms.
        login = {"capabilities": {"elicitation": {"form": {}, "url": {}}}, "name": "up__ferrule_login"}
        result = ask(server, "ann", "tools/call", **login)
        ((key, question),) = result["inputRequests"].items()
        page = browse(question["params"]["url"])
        assert browse(page.url).status_code == 404
        for response in ({"action": "accept"}, {"action": "accept", "content": {"value": code_on(page)}}):
            (key,) = result["inputRequests"]
            retry = {"inputResponses": {key: response}, "requestState": result["requestState"]}
            result = ask(server, "ann", "tools/call", **login, **retry)
        assert "is connected" in text_of(result)
        assert '"total":5' in text_of(ask(server, "ann", "tools/call", **add))

        # Bo's host takes neither, and Ann's login is of no use to him.
        assert "up__add" not in tool_names(server, "bo")
        stolen = {"name": "up__ferrule_login", "arguments": {"code": code_on(page)}}
        assert "A different user" in text_of(ask(server, "bo", "tools/call", **stolen))
        link = text_of(ask(server, "bo", "tools/call", name="up__ferrule_login")).split()[-1]
        own = {"name": "up__ferrule_login", "arguments": {"code": code_on(browse(link)).lower()}}
        assert "is connected" in text_of(ask(server, "bo", "tools/call", **own))
        assert '"total":5' in text_of(ask(server, "bo", "tools/call", **add))
    (store,) = Path(os.environ["XDG_DATA_HOME"], "ferrule", "oauth-callers").iterdir()
    assert b"access_token" not in store.read_bytes() and store.stat().st_size


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"command": "x ${caller.name}"}, "is none of"),
        ({"command": "x ${Caller.id}"}, "is none of"),
        ({"command": "x", "env": {"WHO": "${ caller.id }"}}, "is none of"),
        ({"url": "http://localhost/", "headers": {"X-User": "${caller.name}"}}, "is none of"),
        ({"command": "x ${caller.claims.team:-none}"}, "cannot have a default"),
        ({"command": "x ${caller.id}", "shared": True}, "runs once for all"),
        ({"command": ["sh", "-c", "x ${caller.id}"]}, "Pass it in env"),
        ({"url": "http://localhost/${caller.id}"}, "cannot be used in the url"),
        ({"command": "x", "max_instances": 0}, "max_instances must be a positive"),
        ({"url": "http://localhost/", "sandbox": {}}, "are for a command"),
    ],
)
def test_bad_settings_are_refused_at_once(options, problem):
    with pytest.raises(DefinitionError, match=problem):
        mcp_server("up", **options)


def test_only_a_placeholder_is_filled_in():
    text = "${user.home} ${file%.txt} ${NAME:-a.b} ${caller.claims.cognito:groups}"
    values = values_of(Caller("bo", claims={"cognito:groups": "ops"}), placeholders_in([text]))
    assert fill_placeholders(text, values) == "${user.home} ${file%.txt} ${NAME:-a.b} ops"


def test_an_api_is_not_sent_a_placeholder_as_it_is(tmp_path):
    config = tmp_path / "ferrule.toml"
    (tmp_path / "api.json").write_text('{"openapi": "3.1.0", "paths": {}}')
    config.write_text('[skills.api]\nopenapi = "api.json"\nheaders.X-User = "${caller.id}"\n')
    with pytest.raises(SetupError, match=r"\[skills.api\] \$\{caller.id\} cannot be filled in"):
        load(config)
