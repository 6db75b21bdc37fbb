"""An agent loop over Anthropic's Messages API. It needs `pip install anthropic` and ANTHROPIC_API_KEY.

Run it with: python examples/agent_anthropic.py "What does this project do?" files
"""

import asyncio
import sys

from anthropic import AsyncAnthropic

import ferrule

MODEL = "claude-sonnet-5-5"


async def main(task: str, *sources: str) -> None:
    async with AsyncAnthropic() as client, ferrule.Runtime(ferrule.load(*sources)) as runtime:
        session = runtime.session(approve=ferrule.approve_in_terminal)
        messages = [{"role": "user", "content": task}]
        while True:
            response = await client.messages.create(
                model=MODEL, max_tokens=8192, messages=messages, tools=ferrule.anthropic.tools(runtime)
            )
            results = await ferrule.anthropic.respond(session, response)
            if not results:
                break
            messages += [{"role": "assistant", "content": response.content}, results]
    print(*(block.text for block in response.content if block.type == "text"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
