"""Install skill folders from git repositories, and list, update or remove them."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from difflib import unified_diff
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from msgspec.structs import asdict, replace

from ferrule.cli.options import DONE, NOT_PERMITTED
from ferrule.cli.output import print_json, print_table, print_text
from ferrule.cli.terminal import confirm, is_attended
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.sources.skills.folder import MAIN, SkillFolder
from ferrule.sources.skills.installed import InstalledSkills, Origin, checksum
from ferrule.sources.skills.repository import File, Repository, fetched


def configure(parser: ArgumentParser) -> None:
    parser.usage = "ferrule skills add GIT_URL [NAME...] | list | update [NAME...] | remove NAME..."
    parser.add_argument("action", choices=_ACTIONS, help="what to do")
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="NAME",
        help="a skill's name; add and update take every skill by default",
    )
    parser.add_argument("--user", action="store_true", help="use ~/.agents/skills, not the workspace's")
    parser.add_argument("--root", default=".", metavar="DIR", help="the workspace (default: this folder)")
    parser.add_argument("--ref", help="for add and update: the branch, tag or commit to follow")
    parser.add_argument("--yes", action="store_true", help="apply an update without asking")
    parser.add_argument("--force", action="store_true", help="update or remove a skill that you have edited")
    parser.add_argument("--json", action="store_true", help="list as JSON")


def run(options: Namespace) -> int:
    base = Path.home() if options.user else Path(options.root).expanduser()
    return _ACTIONS[options.action](InstalledSkills(base.absolute() / ".agents/skills"), options)


def _add(installed: InstalledSkills, options: Namespace) -> int:
    if not options.words:
        raise SetupError("Name a repository: ferrule skills add GIT_URL")
    url, *wanted = options.words
    if os.path.exists(url):
        url = os.path.abspath(url)
    # The record is meant to be committed, so it holds no password or token.
    public_url = re.sub(r"^(https?://)[^/]*@", r"\1", url)
    ref = options.ref or "HEAD"
    with fetched(url, ref) as repository:
        offered = _offered(repository, public_url)
        for name in wanted:
            if name not in offered:
                hint = suggest(name, offered) or f" It has: {', '.join(offered)}."
                raise SetupError(f"{public_url} has no skill {name!r}.{hint}")
        new = {}
        for name in wanted or offered:
            if not os.path.lexists(installed.folder / name):
                new[name] = repository.files(offered[name])
            elif name in installed.origins and installed.origins[name].url == public_url:
                _say(f"{name} is installed already. `ferrule skills update` gets its changes.")
            else:
                raise SetupError(
                    f"{installed.folder / name} exists. Remove it, or name the skills that you want."
                )
    for name, files in new.items():
        origin = Origin(public_url, ref, str(offered[name]), repository.commit, checksum(files))
        installed.put(name, files, origin)
        _say(f"Added {installed.folder / name} at {repository.commit[:12]}.")
    _report_left_out(repository)
    return DONE


def _offered(repository: Repository, url: str) -> dict[str, PurePosixPath]:
    """Return the repository's skills by name. If two have the same name, the first wins."""
    offered: dict[str, PurePosixPath] = {}
    for path in repository.skills:
        pages = list(repository.files(path, only_main=True).values())
        folder_name = path.name or url.rstrip("/").rpartition("/")[2].removesuffix(".git")
        with TemporaryDirectory() as scratch:
            page = Path(scratch, re.sub(r"\W", "-", folder_name) or "skill", MAIN)
            page.parent.mkdir()
            page.write_bytes(pages[0].data if pages else b"")
            try:
                offered.setdefault(SkillFolder(page).slug, path)
            except SetupError as error:
                _say(f"Left out: {str(error).replace(str(page), str(path / MAIN))}")
    if not offered:
        raise SetupError(f"There is no {MAIN} in {url}.")
    return offered


def _list(installed: InstalledSkills, options: Namespace) -> int:
    skills = [
        {"name": name, **asdict(origin), "edited": installed.is_edited(name)}
        for name, origin in installed.origins.items()
    ]
    if options.json:
        print_json(skills)
    elif skills:
        rows = [
            (skill["name"], skill["commit"][:12], "yes" if skill["edited"] else "no", skill["url"])
            for skill in skills
        ]
        print_table(("SKILL", "COMMIT", "EDITED", "FROM"), rows)
    else:
        _say(f"No skill was added to {installed.folder}.")
    return DONE


def _update(installed: InstalledSkills, options: Namespace) -> int:
    origins = {name: installed.origin(name) for name in options.words or installed.origins}
    with ExitStack() as stack:
        fetch_once = cache(lambda url, ref: stack.enter_context(fetched(url, ref)))
        statuses = [DONE]
        for name, origin in origins.items():
            origin = replace(origin, ref=options.ref or origin.ref)
            statuses.append(_update_one(installed, name, origin, fetch_once(origin.url, origin.ref), options))
    return max(statuses)


def _update_one(
    installed: InstalledSkills, name: str, origin: Origin, repository: Repository, options: Namespace
) -> int:
    path: PurePosixPath | None = PurePosixPath(origin.path)
    if path not in repository.skills:
        path = _offered(repository, origin.url).get(name)  # The skill may have moved within the repository.
    if path is None:
        _say(f"{name} is no longer in {origin.url}, and stays as it is.")
        return DONE
    files = repository.files(path)
    _report_left_out(repository)
    latest = replace(origin, path=str(path), commit=repository.commit, sha256=checksum(files))
    changes = "\n".join(_diff_lines(name, installed.files(name), files))
    keeps_edits = installed.is_edited(name) and not options.force
    is_same_upstream = latest.sha256 == origin.sha256
    if not changes or (keeps_edits and is_same_upstream):
        installed.record(name, latest)
        _say(f"{name} is up to date.")
        return DONE
    print_text(changes)
    if keeps_edits:
        _say(f"{name} is not updated, since you have edited it. --force discards your edits.")
        return NOT_PERMITTED
    question = f"Update {name} to {repository.commit[:12]}?"
    if not (options.yes or (is_attended() and confirm(question, default=False))):
        _say(f"{name} is not updated. --yes applies these changes.")
        return NOT_PERMITTED
    installed.put(name, files, latest)
    _say(f"Updated {name} to {repository.commit[:12]}.")
    return DONE


def _diff_lines(name: str, old: dict[str, File], new: dict[str, File]) -> Iterator[str]:
    """Yield the lines of a diff, with escapes for the characters that would hide text from its reader."""
    for path in sorted(old.keys() | new.keys()):
        before, after = old.get(path, File(b"")), new.get(path, File(b""))
        label = f"{name}/{path}"
        if path not in old:
            yield f"{label} is new."
        elif path not in new:
            yield f"{label} is removed."
            continue  # It may be the user's own file, such as .env, so its content is not shown.
        if after.is_executable and not before.is_executable and os.name != "nt":
            yield f"{label} becomes executable."
        if before.data == after.data:
            continue
        if b"\0" in before.data + after.data and path != MAIN:
            yield f"{label} is binary, and goes from {len(before.data):,} to {len(after.data):,} bytes."
            continue
        old_lines = before.data.decode(errors="backslashreplace").split("\n")
        new_lines = after.data.decode(errors="backslashreplace").split("\n")
        for line in unified_diff(old_lines, new_lines, label, label, lineterm=""):
            yield _visible(line)


def _remove(installed: InstalledSkills, options: Namespace) -> int:
    if not options.words:
        raise SetupError("Name a skill: ferrule skills remove NAME")
    for name in options.words:
        installed.origin(name)  # This raises an error for an unknown name.
        if installed.is_edited(name) and not options.force:
            raise SetupError(f"You have edited {name}. --force removes it all the same.")
    for name in dict.fromkeys(options.words):
        installed.remove(name)
        _say(f"Removed {installed.folder / name}.")
    return DONE


def _report_left_out(repository: Repository) -> None:
    while repository.left_out:
        _say(f"Left out {repository.left_out.pop(0)}: it is not a file of the repository with a plain name.")


def _visible(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text)


def _say(text: str) -> None:
    print(_visible(text), file=sys.stderr)


_ACTIONS = {"add": _add, "list": _list, "update": _update, "remove": _remove}
