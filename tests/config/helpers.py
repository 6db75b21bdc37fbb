import json
import sys
from pathlib import Path

UPSTREAM = Path(__file__).with_name("upstream.py")
SERVER = {"command": sys.executable, "args": [str(UPSTREAM)]}
COMMAND = f"command = {json.dumps([sys.executable, str(UPSTREAM)])}"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def names(runtime):
    return sorted(tool.name for tool in runtime.tools())
