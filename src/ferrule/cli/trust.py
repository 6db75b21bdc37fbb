"""Vouch for files that were written after untrusted input. With no path, list those in this folder."""

import os
from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE
from ferrule.core.errors import SetupError
from ferrule.workspace import provenance, trust


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a file or folder that you have checked")


def run(options: Namespace) -> int:
    tainted: list[str] = []
    for given in options.paths or ["."]:
        path = os.path.realpath(given)
        if not os.path.exists(path):
            raise SetupError(f"There is no file or folder {given}.")
        tainted += provenance.tainted_paths(path) if os.path.isdir(path) else [path]
    untrusted = sorted(filter(provenance.is_untrusted, set(tainted)))
    if options.paths:
        provenance.clear(*tainted)
    for name in dict.fromkeys(trust.name_for(os.path.relpath(path)) for path in untrusted):
        shown = name if name.isprintable() else ascii(name)  # A model chose the name.
        print(f"Trusted {shown}" if options.paths else shown)
    if not untrusted:
        print("No file there is untrusted.")
    return DONE
