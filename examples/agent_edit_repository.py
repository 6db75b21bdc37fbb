"""A synchronous agent that edits a git repository. It needs `pip install anthropic` and ANTHROPIC_API_KEY.

Run it with: python examples/agent_edit_repository.py path/to/repository "Fix the typos in the README"
"""

import sys

from anthropic import Anthropic

import ferrule
from ferrule import Policy, Runtime, Skill

MODEL = "claude-sonnet-5-5"
MAX_TURNS = 30

diff = ferrule.command_tool(
    "git_diff", ["git", "diff"], description="Show the changes made so far.", read_only=True, private=True
)
# Edits inside the repository run unasked, except to its workflows.
policy = Policy("accept_edits", deny=["write_file(.github/**)", "edit_file(.github/**)"])


def main(repository: str, task: str) -> None:
    skills = [*ferrule.load("files"), Skill("git", items=[diff])]
    with Anthropic() as client, Runtime(skills, policy=policy, root=repository) as runtime:
        session = runtime.session(approve=ferrule.approve_in_terminal)
        messages = [{"role": "user", "content": task}]
        for _ in range(MAX_TURNS):
            response = client.messages.create(
                model=MODEL, max_tokens=8192, messages=messages, tools=ferrule.anthropic.tools(runtime)
            )
            print(*(block.text for block in response.content if block.type == "text"))
            results = runtime.wait(ferrule.anthropic.respond(session, response))
            if not results:
                return
            messages += [{"role": "assistant", "content": response.content}, results]
    sys.exit(f"The task is not done after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main(*sys.argv[1:])
