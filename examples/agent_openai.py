"""An agent loop over OpenAI's Chat Completions API. It needs `pip install openai` and OPENAI_API_KEY.

Run it with: python examples/agent_openai.py "What does this project do?" files
"""

import asyncio
import sys

from openai import AsyncOpenAI

import ferrule

MODEL = "gpt-5.5"


async def main(task: str, *sources: str) -> None:
    async with AsyncOpenAI() as client, ferrule.Runtime(ferrule.load(*sources)) as runtime:
        session = runtime.session(approve=ferrule.approve_in_terminal)
        messages = [{"role": "user", "content": task}]
        while True:
            response = await client.chat.completions.create(
                model=MODEL, messages=messages, tools=ferrule.openai.tools(runtime)
            )
            results = await ferrule.openai.respond(session, response)
            if not results:
                break
            messages += [response.choices[0].message, *results]
    print(response.choices[0].message.content)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
