"""Read, search and change the files of the workspace."""

from ferrule import Context, Skill, Tool, Verdict
from ferrule.builtin.files import grep, reading, search, writing
from ferrule.workspace import paths

# Each reader is listed with the type of its value, which a script's author sees in its signature.
_READERS = (
    (reading.read_file, {"type": "string"}),
    (search.list_files, search.NAMES_SCHEMA),
    (search.glob, search.NAMES_SCHEMA),
    (grep.grep, grep.VALUE_SCHEMA),
)
_WRITERS = ((writing.write_file, writing.describe_write), (writing.edit_file, writing.describe_edit))


def skill() -> Skill:
    description = "Read, search and change the files of the workspace. Read a file before you change it."
    files = paths.new_skill("files", description)
    for reader, value_schema in _READERS:
        tool = Tool.from_function(reader, read_only=True, private=True, subject="path", permission=_may_read)
        files.add(tool.replace(value_schema=value_schema))
    for writer, describe in _WRITERS:
        files.tool(writer, destructive=True, subject="path", permission=_may_write, describe=describe)
    return files


def _may_read(arguments: paths.Arguments, ctx: Context) -> Verdict:
    return paths.may_read(arguments["path"], ctx)


def _may_write(arguments: paths.Arguments, ctx: Context) -> Verdict:
    return paths.may_write(arguments["path"], ctx)
