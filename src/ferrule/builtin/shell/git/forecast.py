from ferrule.builtin.shell.git.prediction import git_commands

__all__ = ["git_commands"]
