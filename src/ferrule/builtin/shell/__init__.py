"""Run commands in the workspace, confined by the operating system."""

from collections.abc import Mapping

from ferrule import DefinitionError, Skill
from ferrule.builtin.shell.syntax import subjects
from ferrule.builtin.shell.tools import Shell
from ferrule.system.sandbox.table import Sandbox
from ferrule.workspace import paths


def skill(
    sandbox: Sandbox | Mapping[str, list[str]] | None = None, env: dict[str, str] | None = None
) -> Skill:
    """Return the shell skill.

    Args:
        sandbox: The paths that commands get besides the workspace, and the hosts that need no approval.
        env: More variables for every command.
    """
    try:
        shell = Shell(None if sandbox is None else Sandbox.of(sandbox), env or {})
    except ValueError as error:
        raise DefinitionError("Skill 'shell'", [str(error)]) from None
    commands = paths.new_skill("shell", "Run commands in the workspace.")
    commands.confinement = shell.confinement
    commands.lifespan(shell.lifespan)
    commands.on_conversation_end.append(shell.conversations.end)
    commands.tool(
        shell.bash,
        read_only=shell.is_read_only,
        open_world=shell.is_open_world,
        private=True,
        permission=shell.permission,
        subject=lambda arguments, _: subjects(arguments["command"]),
        describe=shell.describe,
        timeout=None,
    )
    # These count as read-only so that a job can be stopped in any mode.
    for function in (shell.job_output, shell.job_stop):
        commands.tool(function, read_only=True, private=True)
    return commands
