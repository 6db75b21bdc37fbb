import pytest
from conformance.suite import failures, requirements, run_server_suite
from support import LEGACY, MODERN


@pytest.mark.parametrize(("version", "scored"), [(LEGACY, 30), (MODERN, 37)])
def test_the_official_server_suite(tmp_path, version, scored):
    wanted = requirements(version)
    unscored = [each["scenario"] for each in wanted["not_scored"] if each["leg"] == "server"]
    unscored = [name for name in unscored if not name.startswith("tasks-")]
    assert (len(wanted["server"]), len(unscored)) == (scored, 3)
    assert failures(run_server_suite(tmp_path, "--requirements", version), wanted["server"] + unscored) == {}
