import json
import sys
from contextlib import suppress

from mcp import Client, StdioServerParameters
from support import ROOT

CALLS = [
    ("add_task", {"task": {"title": "Write", "due": "2027-01-01"}}),
    ("import_tasks", {"titles": ["Read", "Rest"]}),
    ("get_task", {"id": 1}),
    ("get_task", {"id": 9}),
    ("overdue_tasks", {"today": "2027-01-02"}),
    ("finish_task", {"id": 2}),
    ("rename_task", {"id": 2, "title": "Skim"}),
    ("delete_task", {"id": 3}),
    ("list_tasks", {}),
    ("count_tasks", {}),
    ("draw_badge", {}),
]


def content(part):
    with suppress(ValueError):
        return json.loads(part.text) if part.type == "text" else (part.data, part.mime_type)
    return part.text


async def transcript(name):
    script = str(ROOT / "examples/from_fastmcp" / name)
    server = StdioServerParameters(
        command=sys.executable, args=[script], env={"FASTMCP_CHECK_FOR_UPDATES": "off"}
    )
    async with Client(server) as client:
        tools = {tool.name: tool.description for tool in (await client.list_tools()).tools}
        tools.pop("read_result", None)  # Ferrule's own, for long results.
        results = [await client.call_tool(*call) for call in CALLS]
        resource = (await client.read_resource("todo://2")).contents[0].text
        prompt = (await client.get_prompt("plan_day", {"hours": "4"})).messages[0].content.text
    return (
        tools,
        [(result.is_error, list(map(content, result.content))) for result in results],
        resource,
        prompt,
    )


async def test_the_port_answers_as_the_original_does():
    before = await transcript("before.py")
    assert len(before[0]) == 10
    assert await transcript("after.py") == before
