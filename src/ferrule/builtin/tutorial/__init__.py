"""Offer short lessons on Ferrule, for an agent to walk its user through. Each is a SKILL.md folder."""

from collections.abc import Callable
from pathlib import Path

from ferrule import Context, Parameter, Skill, skill_folders

LESSONS = ("first-tool", "permissions", "wrap-a-command", "import-an-api", "gateway")
_HOW_TO_TEACH = """\
Walk the user through this lesson, in an empty folder. Take one step at a time: say what it is for, give the \
file or command, and let them see the result before you go on. In a console block, a line that starts \
with $ is a command, and the lines below it are part of what it prints.
"""


def skill() -> Skill:
    folders = skill_folders(Path(__file__).with_name("lessons"))
    loader = folders.tools["load_skill"]
    summaries = {name: folders.resources[f"skill://{name}/SKILL.md"].tool.description for name in LESSONS}
    listing = "".join(f"\n- {name}: {summary}" for name, summary in summaries.items())

    def lesson(name: str, ctx: Context) -> str:
        return f"{_HOW_TO_TEACH}\n{loader.handler({'name': name}, ctx)}"

    def prompt(name: str) -> Callable[[Context], str]:
        def start(ctx: Context) -> str:
            return lesson(name, ctx)

        return start

    load_tutorial = loader.replace(
        name="load_tutorial",
        description=f"Load a short lesson on Ferrule, to walk the user through step by step:\n{listing}",
        handler=lambda values, ctx: lesson(values["name"], ctx),
        schema={},
        parameters={"name": Parameter(description="The lesson's name.", enum=LESSONS)},
    )
    tutorial = Skill("tutorial", "Lessons on using Ferrule.", [load_tutorial])
    for name, summary in summaries.items():
        tutorial.prompt(prompt(name), name=name, description=summary)
    return tutorial
