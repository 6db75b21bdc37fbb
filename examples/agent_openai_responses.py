"""An agent loop over OpenAI's Responses API. It needs `pip install openai` and OPENAI_API_KEY.

Run it with: python examples/agent_openai_responses.py "What does this project do?" files
"""

import asyncio
import sys

from openai import AsyncOpenAI

import ferrule

MODEL = "gpt-5.5"


async def main(task: str, *sources: str) -> None:
    async with AsyncOpenAI() as client, ferrule.Runtime(ferrule.load(*sources)) as runtime:
        session = runtime.session(approve=ferrule.approve_in_terminal)
        items = [{"role": "user", "content": task}]
        while True:
            response = await client.responses.create(
                model=MODEL, input=items, tools=ferrule.openai.tools(runtime, api="responses")
            )
            results = await ferrule.openai.respond(session, response)
            if not results:
                break
            items += [*response.output, *results]
    print(response.output_text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
