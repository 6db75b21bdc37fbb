"""Every tool of real MCP servers, and every operation of real OpenAPI files, exports legally."""

import json

from providers.vendors import VENDORS
from support import data

import ferrule
from ferrule.cli.export import FORMATS


def count_legal_tools(path):
    tools = [tool for skill in ferrule.load(path) for tool in skill.tools.values()]
    for request in (tools[start : start + 128] for start in range(0, len(tools), 128)):
        for vendor in VENDORS:
            exported, losses = FORMATS[vendor.name].export(request), FORMATS[vendor.name].losses(request)
            vendor.check(exported)
            for tool, schema in zip(request, vendor.schemas(exported).values(), strict=True):
                is_whole = len(schema["properties"]) >= len(tool.schema.get("properties", ()))
                assert is_whole or "no value fits" in str(losses[tool.name]), tool.name
    return len(tools)


def test_every_tool_of_real_servers():
    files = [*data("mcp-tools").glob("*.json")]
    listed = sum(len(json.loads(file.read_bytes())["tools"]) for file in files)
    assert sum(map(count_legal_tools, files)) == listed == 447


def test_every_operation_of_real_apis():
    files = [path for path in data("openapi").iterdir() if path.suffix in (".json", ".yaml")]
    assert sum(map(count_legal_tools, files)) == 1345
