"""What the official conformance suite expects of a server, on the public API. Run: server.py PORT"""

import asyncio
import base64
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta
from skills_fixture import skill as skills

import ferrule
from ferrule import Audio, Context, Document, Image, Result, Skill, Tool, ToolError

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
WAV = base64.b64decode("UklGRiQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQAAAAA=")
skill = Skill("conformance")
tool = skill.tool(read_only=True, concurrency_safe=True, description="A tool that a scenario calls.")
prompt = skill.prompt(description="A prompt that a scenario renders.")


@dataclass
class Name:
    name: str


@dataclass
class Colour:
    color: str


@dataclass
class Confirmation:
    ok: bool


@dataclass
class Account:
    username: Annotated[str, "User's response"]
    email: Annotated[str, "User's email address"]


@dataclass
class Defaults:
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


async def sample(ctx, text, key=None):
    params = {"messages": [{"role": "user", "content": {"type": "text", "text": text}}], "maxTokens": 100}
    return (await ctx.request("sampling/createMessage", params, key=key))["content"]["text"]


@tool
def test_simple_text():
    return "This is a simple text response for testing."


@tool
def test_image_content():
    return Image(PNG, "image/png")


@tool
def test_audio_content():
    return Audio(WAV, "audio/wav")


@tool
def test_embedded_resource():
    return Document(
        "test://embedded-resource", "This is an embedded resource content.", mime_type="text/plain"
    )


@tool
def test_multiple_content_types():
    data = Document(
        "test://mixed-content-resource", '{"test":"data","value":123}', mime_type="application/json"
    )
    return Result("Multiple content types test:", Image(PNG, "image/png"), data)


@tool
def test_error_handling():
    raise ToolError("This tool intentionally returns an error for testing")


@tool
async def test_tool_with_logging(ctx: Context):
    for line in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        ctx.log(line)
        await asyncio.sleep(0.05)
    return "Logged"


@tool
async def test_logging_tool(ctx: Context):
    return await test_tool_with_logging(ctx)


@tool
async def test_tool_with_progress(ctx: Context):
    for done in (0, 50, 100):
        ctx.progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done"


@tool
async def test_sampling(ctx: Context, prompt: str):
    return f"LLM response: {await sample(ctx, prompt)}"


@tool
async def test_missing_capability(ctx: Context):
    return await sample(ctx, "Hello")


@tool
async def test_elicitation(ctx: Context, message: str):
    return f"User response: {await ctx.ask(message, Account)}"


@tool
async def test_streaming_elicitation(ctx: Context):
    return await ctx.ask("Say something")


@tool
async def test_elicitation_sep1034_defaults(ctx: Context):
    return f"Elicitation completed: {await ctx.ask('Check these', Defaults)}"


@tool
async def test_elicitation_sep1330_enums(ctx: Context):
    untitled = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{number}", "title": f"Option {number}"} for number in (1, 2, 3)]
    fields = {
        "untitledSingle": untitled,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["1", "2", "3"]},
        "untitledMulti": {"type": "array", "items": untitled},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    return f"Elicitation completed: {await ctx.ask('Choose', {'type': 'object', 'properties': fields})}"


@tool
async def test_input_required_result_elicitation(ctx: Context):
    return f"Hello, {(await ctx.ask('What is your name?', Name, key='user_name')).name}!"


@tool
async def test_input_required_result_sampling(ctx: Context):
    return await sample(ctx, "What is the capital of France?", "capital_question")


@tool
async def test_input_required_result_list_roots(ctx: Context):
    return str((await ctx.request("roots/list", key="client_roots"))["roots"])


@tool
async def test_input_required_result_request_state(ctx: Context):
    return f"state-ok: {await ctx.ask('Please confirm', Confirmation, key='confirm')}"


@tool
async def test_input_required_result_tampered_state(ctx: Context):
    return await test_input_required_result_request_state(ctx)


@tool
async def test_input_required_result_multiple_inputs(ctx: Context):
    questions = (
        ctx.ask("What is your name?", Name),
        sample(ctx, "Generate a greeting"),
        ctx.request("roots/list"),
    )
    return str(await asyncio.gather(*questions))


@tool
async def test_input_required_result_multi_round(ctx: Context):
    name = await ctx.ask("Step 1: What is your name?", Name, key="step1")
    return f"{name} likes {await ctx.ask('Step 2: What is your favorite color?', Colour, key='step2')}"


@tool
async def test_input_required_result_capabilities(ctx: Context):
    return await (ctx.ask("What is your name?") if ctx.can_ask() else sample(ctx, "Pick a name"))


@tool
def test_trigger_tool_change():
    skill.tool(test_simple_text, name=f"added_{len(skill.tools)}", description="Added while running.")
    return "Added"


@tool
def test_trigger_prompt_change():
    skill.prompt(test_simple_prompt, name=f"added_{len(skill.prompts)}", description="Added while running.")
    return "Added"


@tool
def test_mirrored_header(region: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Region"})]):
    return region


task = skill.tool(task=True, description="A tool that a scenario follows as a task.")
required_task = skill.tool(task="required", description="A tool that runs only as a task.")


@tool
def greet(name: str):
    return f"Hello, {name}!"


@task
async def slow_compute(seconds: float, label: str = ""):
    await asyncio.sleep(seconds)
    return f"Computed {label}"


@required_task
async def failing_job():
    await asyncio.sleep(1)
    raise ToolError("This job always fails")


@task
def protocol_error_job():
    raise RuntimeError("This job always crashes")


@task
async def confirm_delete(ctx: Context, filename: str):
    schema = {"type": "object", "properties": {"confirm": {"type": "boolean"}}}
    return f"Answer: {await ctx.ask(f'Delete {filename}?', schema)}"


@task
async def multi_input(ctx: Context):
    schema = {"type": "object", "properties": {"name": {"type": "string"}, "confirm": {"type": "boolean"}}}
    return str(await asyncio.gather(ctx.ask("First?", schema), ctx.ask("Second?", schema)))


@required_task
def test_tool_with_task(user_name: str = ""):
    return f"Hello, {user_name}!"


async def ask_before_queueing(call):
    if call.name == "test_tool_with_task" and not call.arguments.get("user_name"):
        return {"user_name": (await call.ask("What is your name?", Name, key="user_name")).name}
    return None


CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {
        "address": {
            "$anchor": "addressDef",
            "type": "object",
            "properties": {"street": {"type": "string"}, "city": {"type": "string"}},
        }
    },
    "properties": {
        "name": {"type": "string"},
        "address": {"$ref": "#/$defs/address"},
        "contactMethod": {"type": "string", "enum": ["phone", "email"]},
        "phone": {"type": "string"},
        "email": {"type": "string"},
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
skill.add(
    Tool("json_schema_2020_12_tool", "Tool with JSON Schema 2020-12 features", lambda args, _: args, CONTACT)
)


@skill.resource("test://static-text", description="Text")
def static_text():
    return "This is the content of the static text resource."


@skill.resource("test://static-binary", mime_type="image/png", description="Bytes")
def static_binary():
    return PNG


@skill.resource("test://watched-resource", description="Something to subscribe to")
def watched():
    return "Watched"


@skill.resource("test://template/{id}/data", description="Data by id")
def template(id: str):
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@prompt
def test_simple_prompt():
    return "This is a simple prompt for testing."


@prompt
def test_prompt_with_arguments(arg1: str, arg2: str):
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    document = Document(resourceUri, "Embedded resource content for testing.", mime_type="text/plain")
    return [document, "Please process the embedded resource above."]


@prompt
def test_prompt_with_image():
    return [Image(PNG, "image/png"), "Please analyze the image above."]


@prompt
async def test_input_required_result_prompt(ctx: Context):
    schema = {"type": "object", "properties": {"context": {"type": "string"}}, "required": ["context"]}
    return (await ctx.ask("What context should the prompt use?", schema, key="user_context"))["context"]


if __name__ == "__main__":
    ferrule.serve([skill, skills], http=int(sys.argv[1]), before=[ask_before_queueing])
