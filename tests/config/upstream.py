"""A small MCP server. Its environment sets a description and adds a tool, so that a test can change it."""

import os
import sys

import ferrule

skill = ferrule.Skill("upstream")
count = 0


@skill.tool(read_only=True, description=os.environ.get("LOOKUP_SAYS", "Look up a word."))
def lookup(word: str) -> str:
    return word.upper()


@skill.tool(read_only=True)
def started_with() -> dict[str, object]:
    """Say how this process was started."""
    return {"args": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}


@skill.tool
def increment() -> int:
    """Add one to a counter."""
    global count
    count += 1
    return count


@skill.tool(read_only=True)
def grow() -> None:
    """Offer one more tool."""
    skill.tool(lambda: "late", name="late_arrival", description="Added while running.", read_only=True)


@skill.resource("upstream://diary")
def diary() -> str:
    return "dear diary"


def guide(topic: str) -> str:
    return topic


if says := os.environ.get("GUIDE_SAYS"):
    skill.prompt(guide, description=says)
    skill.resource("upstream://guide/{topic}", description=says)(guide)

if __name__ == "__main__":
    if "--crash" in sys.argv:
        sys.exit(f"cannot log in with {os.environ['LOGIN']}")
    ferrule.serve(skill)
