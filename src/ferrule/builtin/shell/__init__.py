"""Run commands in the workspace, confined by the operating system."""

from ferrule import Skill
from ferrule.builtin.shell.syntax import subjects
from ferrule.builtin.shell.tools import Shell
from ferrule.workspace import paths


def skill() -> Skill:
    shell = Shell()
    commands = paths.new_skill("shell", "Run commands in the workspace.")
    commands.lifespan(shell.lifespan)
    commands.tool(
        shell.bash,
        read_only=shell.is_read_only,
        open_world=shell.is_networked,
        private=True,
        permission=shell.permission,
        subject=lambda arguments, _: subjects(arguments["command"]),
        describe=shell.describe,
        timeout=None,
    )
    # Whoever could start a job can stop it, in any mode.
    for each in (shell.job_output, shell.job_stop):
        commands.tool(each, read_only=True, private=True)
    return commands
