"""This module wraps a LangChain tool as a `Tool`. LangChain still validates and runs it."""

import os
from base64 import b64decode
from typing import Any, Unpack

from ferrule.core.content import Content, Image
from ferrule.core.context import Context
from ferrule.core.data import Json, as_sequence, to_text
from ferrule.core.errors import DefinitionError, ToolError
from ferrule.core.result import Result
from ferrule.core.tool import Tool, ToolOptions, fields_for


def from_langchain(tool: Any, **options: Unpack[ToolOptions]) -> Tool:
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import ToolException

    async def call(arguments: Json, ctx: Context) -> Result:
        request = {"type": "tool_call", "id": os.urandom(8).hex(), "name": tool.name, "args": arguments}
        try:
            message = await tool.ainvoke(request)
        except ToolException as error:
            raise ToolError(str(error)) from error
        if not isinstance(message, ToolMessage):
            raise ToolError(f"{tool.name} ran, but its {type(message).__name__} is only for a graph.")
        content = map(_content, as_sequence(message.content))
        return Result(*content, is_error=message.status == "error")

    fields, problems = fields_for(options)
    if injected := _injected_parameters(tool):
        problems.append(f"only a graph can fill in {', '.join(injected)}. Write it as a function instead")
    if problems:
        raise DefinitionError(f"Tool {tool.name!r}", problems)
    defaults: Json = {"name": tool.name, "description": tool.description}
    return Tool(handler=call, schema=_schema(tool), **defaults | fields)


def _schema(tool: Any) -> Json:
    from langchain_core.utils.function_calling import convert_to_openai_tool

    if isinstance(tool.args_schema, dict):
        return dict(tool.args_schema)
    if hasattr(tool.args_schema, "model_json_schema"):
        schema = tool.tool_call_schema.model_json_schema()  # This keeps a model that holds itself.
    else:
        schema = convert_to_openai_tool(tool)["function"]["parameters"]
    # LangChain would hand an unknown key to a parameter that the model is not shown.
    return {**schema, "additionalProperties": False}


def _injected_parameters(tool: Any) -> list[str]:
    from langchain_core.tools import InjectedToolCallId

    fields = getattr(tool.args_schema, "model_fields", {})
    return [
        name
        for name, field in fields.items()
        if name not in tool.tool_call_schema.model_fields
        and field.is_required()
        and not any(InjectedToolCallId in (note, type(note)) for note in field.metadata)
    ]


def _content(block: Any) -> Content:
    if isinstance(block, dict) and block.get("type") == "text":
        return str(block["text"])
    if isinstance(block, dict) and block.get("type") == "image" and "base64" in block:
        return Image(b64decode(block["base64"]), block["mime_type"])
    return to_text(block)
