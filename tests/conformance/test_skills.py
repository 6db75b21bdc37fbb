import pytest
from conformance.suite import failures, run_server_suite


@pytest.mark.parametrize("topic", ["enumeration", "manifest", "directory"])
def test_the_official_skills_scenarios(tmp_path, topic):
    scenario = f"sep-2640-skills-{topic}"
    assert failures(run_server_suite(tmp_path, "--scenario", scenario), [scenario]) == {}
