import os
from fnmatch import fnmatch
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ferrule.core import masking

# All the tests of these files are slow. Some need packages that `make test` does not install, so it does not
# import them. Elsewhere, a single test gets `@pytest.mark.slow`.
SLOW_FILES = """
    adapters/* conformance/* desktop/* examples/* hosted/* matrix/* releases/* sequences/* service/* shell/*
    tutorial/*
    cli/test_approve.py code/test_interfaces.py commands/test_confine*.py
    config/test_example.py config/test_real_host.py console/test_moving_in.py console/test_page.py
    core/test_foreign.py gateway/test_modern.py gateway/test_real_servers.py
    mcp_server/test_login.py mcp_server/test_node_clients.py mcp_server/test_reload.py
    providers/test_agent_loops.py providers/test_gemini.py providers/test_real_tools.py
    visualiser/test_charts.py visualiser/test_page.py
""".split()  # noqa: SIM905

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def is_slow_file(path):
    relative = Path(os.path.relpath(path, Path(__file__).parent)).as_posix()
    return any(fnmatch(relative, pattern) for pattern in SLOW_FILES)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("markexpr") == "not slow" and is_slow_file(collection_path):
        return True
    return None


def pytest_itemcollected(item):
    if is_slow_file(item.path):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own data or config."""
    base = tmp_path_factory.mktemp("user")
    for kind in ("DATA", "CONFIG", "STATE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(base / kind.lower()))
    monkeypatch.delenv("FERRULE_TOKEN", raising=False)


@pytest.fixture(autouse=True, scope="module")
def process_state():
    """A command that runs in this process filters the log and registers secrets. Both end with the file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masking.log, "filters", list(masking.log.filters))
        patch.setattr(masking, "_registered", set(masking._registered))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # CI installs every program. The data sets and git's history are not the project's to install.
    is_excused = any(reason in str(report.longrepr) for reason in ("data set", "git's history"))
    if report.skipped and os.environ.get("CI") and not is_excused:
        report.outcome = "failed"
    return report
