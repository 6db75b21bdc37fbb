"""What a person can vouch for when marked files have caused a prompt."""

import os
import re

from ferrule.core.taint import Taint
from ferrule.workspace import provenance

MAX_OFFERED = 5
_INSIDE_PACKAGES = re.compile(r"(?:(?<=node_modules[/\\])|(?<=site-packages[/\\])).*", re.DOTALL)


def name_for(name: str) -> str:
    """An install marks thousands of files, so its folder stands for them."""
    return _INSIDE_PACKAGES.sub("", name)


def tainted_origins(root: str, taint: Taint) -> list[str]:
    """Return the marked files and folders that a conversation's untrusted input has come from."""
    origins = [label.origin for label in taint if label.kind == "untrusted"]
    names = [name for name in origins if provenance.has_entry(os.path.normpath(os.path.join(root, name)))]
    return list(dict.fromkeys(map(name_for, names)))[:MAX_OFFERED]


def vouch(root: str, names: list[str]) -> None:
    for name in names:
        path = os.path.normpath(os.path.join(root, name))
        provenance.clear(path, *provenance.tainted(path))
