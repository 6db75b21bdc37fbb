"""Read, search and change the files of the workspace."""

from functools import partial

from ferrule import Context, Skill, Verdict
from ferrule.builtin.files import reading, search, writing
from ferrule.workspace import paths


def skill() -> Skill:
    description = "Read, search and change the files of the workspace. Read a file before you change it."
    files = paths.new_skill("files", description)
    for reader in (reading.read_file, search.list_files, search.glob, search.grep):
        files.tool(reader, read_only=True, private=True, subject="path", permission=_may_read)
    writer = partial(files.tool, destructive=True, subject="path", permission=_may_write)
    writer(writing.write_file, describe=writing.describe_write)
    writer(writing.edit_file, describe=writing.describe_edit)
    return files


def _may_read(arguments: paths.Arguments, ctx: Context) -> Verdict:
    return paths.may_read(arguments["path"], ctx)


def _may_write(arguments: paths.Arguments, ctx: Context) -> Verdict:
    return paths.may_write(arguments["path"], ctx)
