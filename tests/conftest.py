import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own data or config."""
    base = tmp_path_factory.mktemp("user")
    for kind in ("DATA", "CONFIG", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(base / kind.lower()))
    monkeypatch.delenv("FERRULE_TOKEN", raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # CI installs every program. The data sets and git's history are not the project's to install.
    is_excused = any(reason in str(report.longrepr) for reason in ("data set", "git's history"))
    if report.skipped and os.environ.get("CI") and not is_excused:
        report.outcome = "failed"
    return report
