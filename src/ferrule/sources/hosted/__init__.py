"""This package runs a server written with FastMCP or the official SDK as a skill, in this process."""

from typing import Any

from ferrule.core.errors import SetupError
from ferrule.core.skill import Skill
from ferrule.sources.hosted import libraries


def as_skill(value: Any) -> Any:
    """Return the skill that hosts a server. Any other value is returned as it is."""
    return hosted_skill(value) if libraries.is_server(value) else value


def hosted_skill(server: Any) -> Skill:
    if not libraries.can_run_in_process():
        raise SetupError(
            f"The server {server.name!r} can run in this process only with version 2 of the mcp package. "
            'Name its file, as in ferrule.load("server.py"), and it runs as a child process.'
        )
    from ferrule.sources.hosted.skill import HostedSkill

    return HostedSkill(server)
