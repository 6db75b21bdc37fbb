import shlex
import sys
from pathlib import Path

import pytest
from conformance.suite import failures, read_checks, requirements, run_isolated
from support import LEGACY, MODERN, program

PRELOADED = str(Path(__file__).with_name("preloaded.py"))
UNSCORED = ["auth/client-credentials-basic", "json-schema-2020-12-preservation"]
# A client that has found a server modern sends no legacy handshake, so these have nothing to look at.
NOT_MODERN = ("ClientMcpMethodHeader_initialize", "ClientMcpMethodHeader_notifications_initialized")


SCRIPT = """
cd {folder}
coproc {{ exec {server}; }}
trap 'kill $COPROC_PID' EXIT
read -u "${{COPROC[0]}}" && {suite} --timeout 250000 -o .
"""


def run_client_suite(folder, scenarios, *options):
    folder.mkdir()
    server = shlex.join([sys.executable, PRELOADED, "serve", "socket", *scenarios])
    client = shlex.join([sys.executable, "-IS", PRELOADED, "ask", "socket"])
    suite = shlex.join([program("conformance"), "client", "--command", client, *options])
    run_isolated(SCRIPT.format(folder=shlex.quote(str(folder)), server=server, suite=suite), seconds=280)
    return read_checks(folder)


def applies(check, version):
    is_of_other_era = check["name"] in NOT_MODERN if version == MODERN else check["id"].startswith("sep-2106")
    return not (check["status"] == "SKIPPED" and is_of_other_era)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("version", "scored"), [(LEGACY, 18), (MODERN, 32)])
def test_the_official_client_suite(tmp_path, version, scored):
    wanted = requirements(version)["client"]
    checks = run_client_suite(tmp_path / "all", wanted + UNSCORED, "--requirements", version)
    for attempt in range(5):  # This one times the client to 200 ms, which a busy machine can spoil.
        if "sse-retry" in wanted and failures(checks, ["sse-retry"]):
            options = ["--scenario", "sse-retry", "--spec-version", version]
            checks |= run_client_suite(tmp_path / f"alone{attempt}", ["sse-retry"], *options)
    checks = {name: [check for check in found if applies(check, version)] for name, found in checks.items()}
    assert len(wanted) == scored
    assert failures(checks, wanted + UNSCORED) == {}
    errors = [path for name in wanted for path in tmp_path.glob(f"all/{name}-2*/stderr.txt")]
    assert len(errors) == scored
    assert [path.parent.name for path in errors if "Traceback" in path.read_text()] == []
