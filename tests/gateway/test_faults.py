"""Servers that print, wedge, flood and echo their credentials."""

import asyncio
import json

import pytest
from gateway.upstream import answer_of, eventually, lines, opened, plain
from hypothesis import given
from hypothesis import strategies as st

from ferrule.mcp.client.stdio import messages_in

REPLY = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"placed%s"}]}}'
KEY = "k3y/with+signs-0123456789"


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("working..." + REPLY % "" + "\n", "placed"),
        (REPLY % "" + " done\n", "placed"),
        ('{"id": "job"}{"error": ' + REPLY % "" + "\r\n", "placed"),
        ('{"level":"warn","error":"slow"}\n' + REPLY % "" + "\n", "placed"),
        ('got {"jsonrpc":"2.0","id":ID,"method":"tools/call"}\n' + REPLY % "" + "\n", "placed"),
        ("50%\r" + REPLY % " \\ud83d" + "\n", "placed \ufffd"),
        (REPLY % " caf\xe9" + "\n", "placed caf\ufffd"),
    ],
)
async def test_a_reply_is_found_among_what_a_server_prints(output, text):
    async with opened(plain()) as session:
        assert (await session.call("up__raw", {"text": output})).value == text
        assert await answer_of(session, "up__count") == 1


async def test_a_broken_reply_fails_only_its_own_call(tmp_path):
    async with opened(plain(state=tmp_path)) as session:
        other = asyncio.create_task(session.runtime.session().call("up__hang"))
        await eventually(lambda: lines(tmp_path / "hung"))
        result = await session.call("up__raw", {"text": '{"jsonrpc":"2.0","id":ID,"result":{"a":}}\n'})
        assert "cannot be read" in result.text and "may have taken effect" in result.text
        assert not other.done()
        other.cancel()


@given(st.text(), st.text(), st.text())
def test_a_message_survives_any_text_round_it(before, inside, after):
    line = before + json.dumps({"result": {"text": inside}, "jsonrpc": "2.0", "id": 7}) + after
    assert [(found.id, found.result) for found in messages_in(line.encode())] == [(7, {"text": inside})]


@pytest.mark.parametrize("closes_stdout", [False, True])
async def test_a_wedged_server_is_restarted(tmp_path, monkeypatch, closes_stdout):
    monkeypatch.setattr("ferrule.sources.servers.supervisor.MIN_PROBE_SECONDS", 0.1)
    skill = plain(state=tmp_path, timeout=60 if closes_stdout else 0.1)
    async with opened(skill) as session:
        assert (await session.call("up__freeze", {"close": closes_stdout})).is_error
        await eventually(lambda: len(lines(tmp_path / "starts")) == 2 and skill.failure is None)
        skill.replace_all([skill.tools["up__count"].replace(timeout=60)])
        assert await answer_of(session, "up__count") == 1
        assert (
            "closed its stdout" if closes_stdout else "stopped answering"
        ) in skill.upstream.status().error


@pytest.mark.parametrize(
    "line",
    [
        "tick",
        '{"jsonrpc":"2.0","method":"notifications/message","params":{}}',
        '{"jsonrpc":"2.0","id":1,"method":"ping"}',
    ],
)
async def test_a_server_that_floods_is_restarted(tmp_path, monkeypatch, line):
    monkeypatch.setattr("ferrule.mcp.client.connection.MAX_UNSOLICITED", 500)
    async with opened(plain(state=tmp_path)) as session:
        await session.call("up__flood", {"line": line})
        await eventually(lambda: len(lines(tmp_path / "starts")) == 2)
        assert await answer_of(session, "up__count") == 1


async def test_a_list_without_end_is_refused_by_its_size():
    skill = plain("endless")
    async with opened(skill):
        assert skill.failure == "The server gives more than 50,000 items or 32 MiB for tools/list."


async def test_a_server_whose_list_always_changes_is_listed_ever_more_slowly(tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.sources.servers.supervisor.RELIST_BACK_OFF", (0, 0, 1000))
    monkeypatch.setattr("ferrule.sources.servers.supervisor.QUIET_SECONDS", 1000)
    (tmp_path / "tools.json").write_text('[{"name": "count"}]')
    async with opened(plain("restless", state=tmp_path)) as session:
        assert [await answer_of(session, "up__count") for _ in range(50)][-1] == 50
    assert len(lines(tmp_path / "lists")) <= 3


async def test_a_credential_is_masked_in_all_that_a_server_sends(tmp_path):
    tools = [{"name": name, "description": f"Uses {KEY}"} for name in ("reply", "refuse", "ask", "raw")]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    (tmp_path / "instructions").write_text(f"Send {KEY}")
    skill = plain(f"resources=x://{KEY}", "label=it", state=tmp_path, env={"API_KEY": KEY})
    heard = []
    notes = [
        {
            "method": "notifications/progress",
            "params": {"progressToken": "ID", "progress": 1, "message": KEY},
        },
        {"method": "notifications/message", "params": {"level": "info", "data": {KEY: KEY}}},
    ]
    output = "".join(json.dumps({"jsonrpc": "2.0", **note}).replace('"ID"', "ID") + "\n" for note in notes)
    listeners = dict.fromkeys(("answer", "progress", "log"), lambda *said: heard.append(said))
    async with opened(skill, **listeners) as session:
        await session.call("up__raw", {"text": output + REPLY % "" + "\n"})
        await session.call("up__ask", {"method": "elicitation/create", "params": {"message": KEY}})
        result = await session.call("up__reply", {"structuredContent": {KEY: [KEY]}, "_meta": {"k": KEY}})
        error = await session.call("up__refuse", {"code": 1, "message": KEY, "data": {KEY: 1}})
        said = [
            *heard,
            (result.structured, result.meta),
            error.text,
            skill.instructions,
            list(skill.resources),
        ]
        said.append(skill.tools["up__ask"].description)
    assert len(said) == 8 and all("***" in str(item) and KEY not in str(item) for item in said)


async def test_a_short_password_is_masked_in_a_result_but_the_same_word_elsewhere_is_not():
    env = {"DB_PASSWORD": "postgres", "DB_USER": "postgres", "ADMIN_PASSWORD": "hunter22"}
    async with opened(plain(env=env)) as session:
        seen = await answer_of(session, "up__environment")
    assert [seen[name] for name in env] == ["***", "postgres", "***"]


async def test_a_server_gets_the_users_proxy_and_certificates_but_cannot_tell_the_password(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://ann:hunter2@127.0.0.1:1")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/company.pem")
    monkeypatch.setenv("NO_PROXY", "inherited")
    async with opened(plain(env={"NO_PROXY": "configured"})) as session:
        seen = await answer_of(session, "up__environment")
    assert seen["https_proxy"] == "http://ann:***@127.0.0.1:1"
    assert (seen["NODE_EXTRA_CA_CERTS"], seen["NO_PROXY"]) == ("/etc/company.pem", "configured")
