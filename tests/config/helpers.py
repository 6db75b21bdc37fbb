import json
import sys
from pathlib import Path

import pytest

from ferrule.cli.main import main

UPSTREAM = Path(__file__).with_name("upstream.py")
SERVER = {"command": sys.executable, "args": [str(UPSTREAM)]}
COMMAND = f"command = {json.dumps([sys.executable, str(UPSTREAM)])}"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def run(*words):
    """Run the command line in this process, and return its exit status."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def names(runtime):
    return sorted(tool.name for tool in runtime.tools())
