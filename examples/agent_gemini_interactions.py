"""An agent loop over Gemini's Interactions API. It needs `pip install google-genai` and GEMINI_API_KEY.

Run it with: python examples/agent_gemini_interactions.py "What does this project do?" files
"""

import asyncio
import sys

from google import genai

import ferrule

MODEL = "gemini-flash-latest"


async def main(task: str, *sources: str) -> None:
    async with genai.Client().aio as client, ferrule.Runtime(ferrule.load(*sources)) as runtime:
        session = runtime.session(approve=ferrule.approve_in_terminal)
        turn = {"input": task}
        while True:
            tools = ferrule.gemini.tools(runtime, api="interactions")
            interaction = await client.interactions.create(model=MODEL, tools=tools, **turn)
            results = await ferrule.gemini.respond(session, interaction)
            if not results:
                break
            turn = {"input": results, "previous_interaction_id": interaction.id}
    print(interaction.output_text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
