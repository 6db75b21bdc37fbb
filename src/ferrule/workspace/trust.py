"""Let a person trust the tainted files that have caused an approval prompt."""

import os
import re

from ferrule.core.taint import Taint
from ferrule.workspace import provenance

MAX_OFFERED = 5
_INSIDE_PACKAGES = re.compile(r"(?:(?<=node_modules[/\\])|(?<=site-packages[/\\])).*", re.DOTALL)


def name_for(name: str) -> str:
    """Return the name to show for a tainted file. A package folder stands for all the files in it."""
    return _INSIDE_PACKAGES.sub("", name)


def tainted_origins(root: str, taint: Taint) -> list[str]:
    """Return the tainted files and folders that a conversation's untrusted input has come from."""
    origins = [label.origin for label in taint if label.kind == "untrusted"]
    names = [name for name in origins if provenance.has_entry(os.path.normpath(os.path.join(root, name)))]
    return list(dict.fromkeys(map(name_for, names)))[:MAX_OFFERED]


def trust_files(root: str, names: list[str]) -> None:
    """Remove the taint of some files, and of all the files in some folders."""
    for name in names:
        path = os.path.normpath(os.path.join(root, name))
        provenance.clear(path, *provenance.tainted_paths(path))
