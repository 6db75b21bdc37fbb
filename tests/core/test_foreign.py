"""What other libraries define either works on a skill, or fails at definition with what to do."""

from typing import Annotated

import fastapi
import pytest
from fastmcp import FastMCP
from fastmcp.dependencies import CurrentContext, Depends
from fastmcp.tools import Tool as FastTool
from fastmcp.tools import ToolResult
from fastmcp.utilities.types import Image as FastImage
from langchain_core import tools as langchain
from mcp import types

from ferrule import DefinitionError, Image, Policy, Runtime, Skill, Text
from ferrule.mcp.server.server import Server


async def call(function, arguments=None, **options):
    skill = Skill("foreign")
    skill.tool(function, name="it", **options)
    async with Runtime(skill) as runtime:
        return await runtime.session().call("it", arguments)


def by_default(user: str = Depends(lambda: "ann")): ...
def by_helper(ctx=CurrentContext()): ...  # noqa: B008
def by_fastapi(user: Annotated[str, fastapi.Depends(str)]): ...
def by_header(user: str = fastapi.Header()): ...
def by_langchain(user: Annotated[str, langchain.InjectedToolArg]): ...


@pytest.mark.parametrize("function", [by_default, by_helper, by_fastapi, by_header, by_langchain])
def test_a_parameter_that_another_library_injects_is_refused(function):
    with pytest.raises(DefinitionError, match="the model could set it"):
        Skill("foreign").tool(function)


@pytest.mark.parametrize("kind", [types.CallToolResult, ToolResult])
async def test_a_foreign_result_keeps_its_error_and_its_data(kind):
    def pay() -> kind:
        return kind(content=[types.TextContent(text="declined")], structured_content={"a": 1}, is_error=True)

    result = await call(pay)
    assert (result.is_error, result.text, result.structured) == (True, "declined", {"a": 1})


async def test_foreign_content_is_content():
    def show() -> list[types.TextContent | FastImage]:
        return [types.TextContent(text="A cat."), FastImage(data=b"cat", format="png")]

    assert (await call(show)).content == [Text("A cat."), Image(b"cat", "image/png")]


@pytest.mark.parametrize("form", [dict, types.ToolAnnotations.model_validate])
def test_annotations_set_the_flags_that_are_not_given(form):
    skill = Skill("foreign")
    hints = form({"readOnlyHint": True, "openWorldHint": True, "title": "Look"})
    skill.tool(lambda: None, name="look", annotations=hints, open_world=False)
    tool = skill.tools["look"]
    assert (tool.read_only, tool.untrusted, tool.open_world) == (True, True, False)
    assert tool.extra == {"annotations": {"title": "Look"}}
    with pytest.raises(DefinitionError, match="no key 'readonly'"):
        skill.tool(lambda: None, name="other", annotations={"readonly": True})


async def test_a_server_gives_its_skills_version_and_icons():
    skill = Skill("foreign", version="2.5", icons=[types.Icon(src="https://example.com/a.png")])
    async with Runtime(skill) as runtime:
        info = Server(runtime).info
    assert info == {"name": "foreign", "version": "2.5", "icons": [{"src": "https://example.com/a.png"}]}


@pytest.mark.parametrize("thing", [by_default, FastTool.from_function(lambda: 1, name="one"), FastMCP("x")])
def test_add_refuses_what_it_does_not_know(thing):
    with pytest.raises(DefinitionError, match=r"skill\.tool\(\)"):
        Skill("foreign").add(thing)


async def test_a_notebook_replaces_a_tool_and_a_file_does_not():
    skill = Skill("notebook")
    cell = "@skill.tool\ndef answer(): return {}"
    async with Runtime(skill) as runtime:
        for number in (1, 2):
            exec(cell.format(number), {"skill": skill})
            assert (await runtime.session().call("answer")).value == number
    with pytest.raises(DefinitionError, match="two of its tools"):
        exec(cell.format(3), {"skill": skill, "__file__": "tools.py"})


@langchain.tool
def divide(a: int, b: int = 2, account: Annotated[str, langchain.InjectedToolArg] = "own") -> str:
    """Divide two numbers."""
    if b == 0:
        raise langchain.ToolException("Not by zero.")
    return f"{a // b} for {account}"


async def test_a_langchain_tool_takes_every_check():
    skill = Skill("maths")
    skill.add(divide, langchain.Tool(name="shout", func=lambda text: text.upper(), description="Shout."))
    assert skill.tools["divide"].description == "Divide two numbers." and not skill.prompts
    async with Runtime(skill) as runtime:
        session = runtime.session()
        assert (await session.call("divide", {"a": "8"})).text == "4 for own"
        assert (await session.call("divide", {"a": 8, "account": "other"})).is_error
        failed = await session.call("divide", {"a": 8, "b": 0})
        assert (failed.is_error, failed.text) == (True, "Not by zero.")
        (key,) = skill.tools["shout"].schema["properties"]
        assert (await session.call("shout", {key: "hi"})).text == "HI"
    async with Runtime(skill, policy=Policy(deny=["divide"])) as runtime:
        assert (await runtime.session().call("divide", {"a": 8})).refused
    assert (await call(divide, {"a": 8}, untrusted=True)).untrusted


def test_a_langchain_tool_that_needs_a_graph_is_refused():
    with pytest.raises(DefinitionError, match="only a graph can fill in user"):
        Skill("foreign").add(langchain.tool(by_langchain, description="Needs a user."))
