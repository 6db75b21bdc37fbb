"""Finding the files under a folder, as git would see them, and matching them to globs."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ferrule import Context, ToolError

_TOKEN = re.compile(r"(?:^|(?<=[/{,]))\*\*/|\*\*|\[[!^]?[^]/]+\]|\\.|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_BRACES = {"{": "(?:", ",": "|", "}": ")"}


def walk(folder: str, include_ignored: bool, ctx: Context) -> list[str]:
    """The sorted paths under a folder, relative to it. Links are listed and not followed."""
    import rignore

    start, honour = Path(folder), not include_ignored
    in_repository = any((each / ".git").exists() for each in (start, *start.parents))
    walker = rignore.walk(
        start,
        ignore_hidden=False,
        read_ignore_files=honour,
        read_git_ignore=honour,
        read_global_git_ignore=honour,
        read_git_exclude=honour,
        read_parents_ignores=in_repository or start != ctx.root,
        require_git=in_repository,
        overrides=["!.git"],
    )
    skip, found = len(os.path.join(folder, "")), []
    while not ctx.cancelled:
        try:
            found.append(str(next(walker))[skip:])
        except StopIteration:
            break
        except OSError:
            continue  # A folder that cannot be read does not end the walk.
    return sorted(filter(None, found if os.sep == "/" else (each.replace(os.sep, "/") for each in found)))


def glob_matcher(glob: str) -> Callable[[str], bool]:
    """`*` and `?` stop at a slash and `**` does not. `[a-c]` and `{py,md}` are choices."""
    import re2

    pieces, depth = [], 0
    for token in _TOKEN.findall(glob.removeprefix("./")):
        depth += token == "{"
        if depth and token in _BRACES:
            pieces.append(_BRACES[token])
            depth -= token == "}"
        elif token[0] == "[" and token[1:]:
            pieces.append("[^/" + token[2:] if token[1] in "!^" else token)
        else:
            pieces.append(_WILDCARDS.get(token) or re2.escape(token[-1]))
    fullmatch = compile_pattern(f"(?s){''.join(pieces)}", f"glob {glob!r}").fullmatch
    # Most names fail on their ending, which is far quicker to test.
    ending = re.split(r"[]*?}/\\]", glob)[-1]
    return lambda name: name.endswith(ending) and bool(fullmatch(os.fsencode(name)))


def compile_pattern(pattern: str, what: str, **settings: bool) -> Any:
    """A pattern for bytes. It comes from the model, so matching has to take linear time."""
    import re2

    options = re2.Options()
    for name, value in {"log_errors": False, "never_capture": True, **settings}.items():
        setattr(options, name, value)
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ToolError(f"The {what} is not valid: {os.fsdecode(error.args[0])}") from None
