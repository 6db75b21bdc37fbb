"""Fuzz one parser, guided by coverage: python tests/fuzz TARGET -max_total_time=120

A parser may refuse its input with its own error. Any other exception is a finding, and its input is saved
in the current folder. Nothing that is parsed is run, and no target opens a connection.
"""

import copy
import json
import logging
import os
import random
import sys
import tempfile
from pathlib import Path

import atheris

ODD_VALUES = [None, True, False, 0, -1, 1.5, 2**70, 1e308, "", " ", "\0", "1", "é", [], [[]], [None], {}]


def mutate(data, max_size, seed):
    """Mutate an input. Most changes to the bytes of JSON only break its syntax, so change a value instead."""
    chooser = random.Random(seed)
    try:
        document = json.loads(data)
        places = list(places_in(document))
    except (ValueError, RecursionError):
        places = []
    if not places or chooser.random() < 0.2:
        return atheris.Mutate(data, max_size)
    container, key = chooser.choice(places)
    action = chooser.choice(["remove", "replace", "copy", "edit", "edit"])
    if action == "remove":
        del container[key]
    elif action == "copy":
        other_container, other_key = chooser.choice(places)
        container[key] = copy.deepcopy(other_container[other_key])
    elif action == "edit" and isinstance(container[key], str):
        text = container[key].encode(errors="replace")
        container[key] = atheris.Mutate(text, len(text) + 20).decode(errors="replace")
    else:
        container[key] = chooser.choice(ODD_VALUES)
    return json.dumps(document).encode()[:max_size]


def places_in(node):
    """Yield the container and the key of each value within some JSON data."""
    if isinstance(node, dict | list):
        keys = node if isinstance(node, dict) else range(len(node))
        for key in keys:
            yield node, key
            yield from places_in(node[key])


def main(folder):
    from fuzz.targets import TARGETS

    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}")
    target = TARGETS[sys.argv[1]]
    corpus, scratch = folder / "corpus", folder / "scratch"
    corpus.mkdir()
    scratch.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
        target.check(seed, scratch)  # This does the lazy imports, which would count towards the timeout.
    options = [sys.argv[0], str(corpus), "-timeout=10", *sys.argv[2:]]
    atheris.Setup(options, lambda data: target.check(data, scratch), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    logging.disable()
    temporary = Path(tempfile.mkdtemp(prefix="ferrule-fuzz-"))
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):
        os.environ[name] = str(temporary / "home")
    with atheris.instrument_imports(include=["ferrule"]):
        main(temporary)
