"""Running the official suite, in a network namespace with only loopback: its mocks listen everywhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATH, program

_SERVER_SCRIPT = """
{server} 8123 &
trap 'kill $!' EXIT
until (exec 3<>/dev/tcp/127.0.0.1/8123) 2>/dev/null; do kill -0 $! || exit 1; sleep 0.1; done
conformance server --url http://127.0.0.1:8123/mcp {options}
"""


def run_isolated(script, seconds=110):
    isolate = [program("unshare"), "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*isolate, program("ip"), "link", "set", "lo", "up"], check=False).returncode:
        pytest.skip("needs permission to make a network namespace")
    command = [*isolate, program("bash"), "-c", f"ip link set lo up\n{script}"]
    return subprocess.run(command, env=os.environ | {"PATH": PATH}, timeout=seconds, check=False)


def run_server_suite(folder, *options, fixture=Path(__file__).with_name("server.py")):  # noqa: B008
    program("conformance")
    words = shlex.join([*options, "-o", str(folder)])
    run_isolated(_SERVER_SCRIPT.format(server=shlex.join([sys.executable, str(fixture)]), options=words))
    return read_checks(folder)


def read_checks(folder):
    """Each scenario's checks, by the scenario's name."""
    names = {path: path.parent.relative_to(folder).as_posix() for path in folder.rglob("checks.json")}
    return {
        re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", name): json.loads(path.read_text())
        for path, name in names.items()
    }


def requirements(version):
    import yaml

    package = Path(program("conformance")).resolve().parent.parent
    return yaml.safe_load((package / "requirements" / f"{version}.yaml").read_text())


def failures(checks, scenarios):
    """What is wrong with each scenario. A tick is not enough: one that was skipped, or warned, fails here."""
    found = {}
    for name in scenarios:
        results = checks.get(name, [])
        wrong = [check for check in results if check["status"] not in ("SUCCESS", "INFO")]
        if wrong or not any(check["status"] == "SUCCESS" for check in results):
            found[name] = [f"{check['id']}: {check['status']} {check.get('errorMessage')}" for check in wrong]
    return found
