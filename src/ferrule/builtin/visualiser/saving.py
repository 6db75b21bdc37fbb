"""Apply the files skill's permission checks to reading a table and saving a picture."""

from pathlib import PurePath

from ferrule import Context, Subject, ToolError, Verdict, allow
from ferrule.workspace import paths

SUFFIXES = (".png", ".svg", ".html")


def suffix(place: paths.Place) -> str:
    return PurePath(place.name).suffix.lower()


def target(save_to: str, overwrite: bool, ctx: Context) -> paths.Place:
    """Return where to save the chart. Raise `ToolError` if the name is unsuitable or taken."""
    place = paths.locate(save_to, ctx)
    if suffix(place) not in SUFFIXES:
        raise ToolError(f"Cannot save as {place.name}. The name must end in {' or '.join(SUFFIXES)}.")
    if not overwrite and (ctx.root / place.name).exists():
        raise ToolError(f"{place.name} exists. Choose another name, or pass overwrite=true.")
    return place


def permission(arguments: paths.Arguments, ctx: Context) -> Verdict:
    checks = {"path": paths.may_read, "save_to": paths.may_write}
    verdicts = [check(arguments[name], ctx) for name, check in checks.items() if arguments.get(name)]
    return paths.strictest(*verdicts, allow())


def subjects(arguments: paths.Arguments, ctx: Context) -> list[Subject]:
    """Return the paths that rules are matched against.

    When a chart is saved, a table that may be read anyway is left out, so that a rule can allow just a folder
    for pictures.
    """
    path, save_to = arguments.get("path"), arguments.get("save_to")
    if save_to and path and paths.may_read(path, ctx).effect == "allow":
        path = None
    return [Subject.path(name, ctx.root) for name in (path, save_to) if name]


def describe(arguments: paths.Arguments) -> str:
    line = f"draw a chart of {arguments.get('path') or 'some rows'}"
    if save_to := arguments.get("save_to"):
        preposition = "over" if arguments["overwrite"] else "as"
        return f"{line} and save it {preposition} {save_to}"
    return line
