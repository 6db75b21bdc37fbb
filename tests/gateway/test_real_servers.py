import asyncio
import sys
from contextlib import contextmanager

import pytest
from gateway.upstream import SERVERS, listening, opened, patient_source, plain
from support import FERRULE, LEGACY, PATH, TOOLS, Wire, program

from ferrule import Image, Link, NotFound, Policy, Runtime, ToolError, mcp_server
from ferrule.mcp.protocol.objects import tool_object


def sample_command(library, folder):
    if library != "typescript":
        return [sys.executable, SERVERS / "on_python.py", library]
    # Node looks for packages from the script's folder upwards.
    (folder / "node_modules").symlink_to(TOOLS / "node_modules")
    (folder / "server.mjs").write_text((SERVERS / "on_typescript.mjs").read_text())
    return [program("node"), folder / "server.mjs"]


@contextmanager
def sample(library, transport, folder):
    command = sample_command(library, folder)
    if transport.endswith("stdio"):
        yield mcp_server("up", command=command, wait=60)
        return
    with listening(*command, transport) as origin:
        yield mcp_server("up", url=f"{origin}/{'sse' if transport == 'sse' else 'mcp'}", wait=60)


@pytest.mark.parametrize(
    ("library", "transport"),
    [
        *[(library, kind) for library in ("fastmcp", "sdk", "typescript") for kind in ("stdio", "http")],
        ("sdk", "sse"),
        ("sdk", "slow stdio"),
        ("typescript", "slow stdio"),
    ],
)
async def test_a_server_on_each_sdk(library, transport, tmp_path, monkeypatch):
    # A server that is slow to start gets the legacy opening on top of the modern one.
    monkeypatch.setattr("ferrule.mcp.client.stdio.PROBE_SECONDS", 0.01 if "slow" in transport else 60)
    progress = []
    with sample(library, transport, tmp_path) as skill:
        async with opened(skill, progress=lambda *report: progress.append(report)) as session:
            assert (skill.failure, skill.problems) == (None, [])
            listed = tool_object(skill.tools["up__add"])
            assert (listed["description"], listed["annotations"]["title"]) == ("Add two integers.", "Add")
            assert listed["inputSchema"]["required"] == ["a", "b"]
            assert listed["outputSchema"]["required"] == ["total"]
            assert (await session.call("up__add", {"a": "2", "b": 3})).value == {"total": 5}
            assert progress == [(1, 2, "halfway")]
            failed = await session.call("up__fail")
            assert failed.is_error and "the ledger is closed" in failed.text
            assert "the note plan" in (await session.read("notes://plan"))[0].text
            assert (await session.prompt("up__greet", {"name": "the team"}))[
                0
            ].content.text == "Greet the team."


def everything():
    return mcp_server("ev", command=[program("mcp-server-everything"), "stdio"], env={"PATH": PATH}, wait=60)


async def test_the_everything_server():
    skill, asked = everything(), []

    def answer(question):
        asked.append(question)
        return {"name": "typed", "integer": "7"}

    async with opened(skill, answer=answer) as session:
        assert skill.problems == []
        image = (await session.call("ev__get-tiny-image")).content[1]
        assert isinstance(image, Image) and image.data.startswith(b"\x89PNG")
        link = (await session.call("ev__get-resource-links", {"count": 1})).content[1]
        assert isinstance(link, Link) and (await session.read(link.uri))[0].uri == link.uri
        updated = asyncio.Event()
        await session.follow(link.uri, updated.set)
        annotated = await session.call("ev__get-annotated-message", {"messageType": "error"})
        assert annotated.content[0].annotations["priority"] == 1
        elicited = await session.call("ev__trigger-elicitation-request")
        assert len(asked) == 1 and '"integer": 7' in elicited.text
        entry = session.runtime.catalog.prompts["ev__completable-prompt"]
        assert await session.complete(entry, "department", "En", {}) == ["Engineering"]
        with pytest.raises(NotFound):
            await session.read("demo://nothing")
        with pytest.raises(ToolError, match="from ev"):
            await session.read("demo://resource/dynamic/text/none")
        await session.call("ev__toggle-subscriber-updates")
        await updated.wait()
        # This tool can be called only as a task, in the legacy form.
        assert (
            "Research Report: tides"
            in (await session.call("ev__simulate-research-query", {"topic": "tides"})).text
        )


def test_definitions_and_results_arrive_as_the_server_gave_them(tmp_path):
    command = [program("node"), program("mcp-server-everything"), "stdio"]
    source = patient_source(tmp_path, "ev", command=command)
    host = {"version": LEGACY, "capabilities": {"elicitation": {}, "sampling": {}, "roots": {}}}
    with Wire(*command, **host) as direct, Wire(*FERRULE, "serve", source, **host) as gateway:
        theirs = direct.ask("tools/list")["result"]["tools"]
        ours = {tool["name"]: tool for tool in gateway.ask("tools/list")["result"]["tools"]}
        assert len(theirs) == len(ours.keys() - {"read_result"}) > 10
        for tool in theirs:
            passed = ours[f"ev__{tool['name']}"]
            for field in ("title", "description", "inputSchema", "_meta"):
                assert passed.get(field) == tool.get(field)
            assert passed["annotations"].items() >= tool.get("annotations", {}).items()
            if "outputSchema" in tool:
                fields = passed["outputSchema"]["properties"]
                assert fields.items() >= tool["outputSchema"]["properties"].items()
        for name, arguments in {
            "get-tiny-image": {},
            "get-structured-content": {"location": "Chicago"},
        }.items():
            assert gateway.call(f"ev__{name}", **arguments) == {"isError": False} | direct.call(
                name, **arguments
            )


async def test_a_read_from_one_server_gates_a_write_on_another(tmp_path):
    files = mcp_server("fs", command=[program("node"), program("mcp-server-filesystem"), tmp_path], wait=60)
    asked = []
    write = ("fs__write_file", {"path": str(tmp_path / "out.txt"), "content": "é"})
    async with Runtime([files, plain(name="wiki")], policy=Policy(allow=["fs__*"])) as runtime:
        session = runtime.session(approve=lambda approval: asked.append(approval) or "no")
        assert not (await session.call(*write)).is_error
        assert (await session.call("fs__read_text_file", {"path": write[1]["path"]})).value == {
            "content": "é"
        }
        assert (await session.call("fs__read_text_file", {"path": __file__})).is_error
        assert asked == []
        await session.call("wiki__lookup")
        assert (await session.call(*write)).refused
        assert "untrusted input from wiki" in asked[0].reason
