from conformance.suite import failures, requirements, run_server_suite
from support import MODERN

# The suite skips this one for every server.
NOT_RUNNABLE = "tasks-status-notifications"


def test_the_official_task_scenarios(tmp_path):
    listed = [entry["scenario"] for entry in requirements(MODERN)["not_scored"] if entry["leg"] == "server"]
    scenarios = [name for name in listed if name.startswith("tasks-") and name != NOT_RUNNABLE]
    assert len(scenarios) == 9
    assert failures(run_server_suite(tmp_path, "--requirements", MODERN), scenarios) == {}
