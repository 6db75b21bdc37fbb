"""A to-do list of ten tools on Ferrule. before.py is the same server on FastMCP."""

from datetime import date
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ferrule import Context, Image, Skill, ToolError, serve

mcp = Skill("todo", "Keep a to-do list")


class Task(BaseModel):
    title: str = Field(min_length=1)
    priority: Literal["low", "high"] = "low"
    due: date | None = None
    done: bool = False


tasks: dict[int, Task] = {}


@mcp.tool
def add_task(task: Task) -> int:
    """Add a task, and give its id."""
    id = max(tasks, default=0) + 1
    tasks[id] = task
    return id


@mcp.tool
async def import_tasks(titles: list[str], ctx: Context) -> list[int]:
    """Add a task for each title."""
    ids = []
    for title in titles:
        ids.append(add_task(Task(title=title)))
        ctx.progress(len(ids), len(titles))
    return ids


@mcp.tool(read_only=True)
def get_task(id: Annotated[int, "The id that add_task gave"]) -> Task:
    """Give one task."""
    if id not in tasks:
        raise ToolError(f"There is no task {id}.")
    return tasks[id]


@mcp.tool(read_only=True)
def list_tasks(limit: int = Field(20, ge=1, description="The most to give")) -> list[Task]:
    """List the tasks."""
    return [*tasks.values()][:limit]


@mcp.tool(read_only=True)
def overdue_tasks(today: date) -> list[str]:
    """Give the titles of open tasks that were due before a day."""
    return [task.title for task in tasks.values() if task.due and task.due < today and not task.done]


@mcp.tool(name="count_tasks", read_only=True)
def count() -> dict[str, int]:
    """Count the open and the finished tasks."""
    done = sum(task.done for task in tasks.values())
    return {"open": len(tasks) - done, "done": done}


@mcp.tool(read_only=True)
def draw_badge() -> Image:
    """Draw the number of tasks."""
    svg = f'<svg xmlns="http://www.w3.org/2000/svg"><text y="15">{len(tasks)}</text></svg>'
    return Image(svg.encode(), "image/svg+xml")


@mcp.tool(idempotent=True)
def finish_task(id: int) -> Task:
    """Mark a task as done."""
    get_task(id).done = True
    return tasks[id]


@mcp.tool(timeout=5)
def rename_task(id: int, title: str) -> str:
    """Give a task a new title."""
    get_task(id).title = title
    return f"Renamed task {id}."


@mcp.tool(destructive=True)
def delete_task(id: int) -> None:
    """Delete a task."""
    tasks.pop(id, None)


@mcp.resource("todo://{id}")
def task_title(id: int) -> str:
    return get_task(id).title


@mcp.prompt
def plan_day(hours: int = 8) -> str:
    """Plan a day's work."""
    return f"Fit my open tasks into {hours} hours."


if __name__ == "__main__":
    serve(mcp)
