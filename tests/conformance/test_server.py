import pytest
from conformance.suite import failures, requirements, run_server_suite
from support import LEGACY, MODERN


@pytest.mark.parametrize(("version", "scored"), [(LEGACY, 30), (MODERN, 37)])
def test_the_official_server_suite(tmp_path, version, scored):
    wanted = requirements(version)
    unscored = [entry["scenario"] for entry in wanted["not_scored"] if entry["leg"] == "server"]
    unscored = [name for name in unscored if not name.startswith("tasks-")]
    assert (len(wanted["server"]), len(unscored)) == (scored, 3)
    checks = run_server_suite(tmp_path, "--requirements", version)
    # Resuming a stream is optional and Ferrule does not offer it, so that scenario has only remarks to make.
    remarks_only = {"server-sse-polling": []} if version == LEGACY else {}
    assert failures(checks, wanted["server"] + unscored) == remarks_only
