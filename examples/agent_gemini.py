"""An agent loop over the Gemini API. It needs `pip install google-genai` and GEMINI_API_KEY.

Run it with: python examples/agent_gemini.py "What does this project do?" files
"""

import asyncio
import sys

from google import genai

import ferrule

MODEL = "gemini-flash-latest"


async def main(task: str, *sources: str) -> None:
    async with genai.Client().aio as client, ferrule.Runtime(ferrule.load(*sources)) as runtime:
        session = runtime.session(approve=ferrule.approve_in_terminal)
        contents = [{"role": "user", "parts": [{"text": task}]}]
        while True:
            response = await client.models.generate_content(
                model=MODEL, contents=contents, config={"tools": ferrule.gemini.tools(runtime)}
            )
            results = await ferrule.gemini.respond(session, response)
            if not results:
                break
            contents += [response.candidates[0].content, results]
    print(response.text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
