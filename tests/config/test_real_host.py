"""Codex, set up by `ferrule install` alone, calls a tool through the gateway. Only loopback exists."""

import shlex
import sys
from pathlib import Path

from config.helpers import COMMAND, write
from conformance.suite import run_isolated
from support import PATH, ferrule, program

SETTINGS = """# The user's own settings
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
metrics_exporter = "none"

[features]
apps = false
plugins = false
daemon_auto_start = false
daemon_updates = false

[model_providers.scripted]
name = "scripted"
base_url = "http://127.0.0.1:8124/v1"
wire_api = "responses"
"""


def test_codex_calls_a_tool(tmp_path):
    codex = program("codex")
    settings = write(tmp_path / "home/.codex/config.toml", SETTINGS)
    project = write(tmp_path / "project/README", "").parent
    write(tmp_path / "ferrule.toml", f"[skills.up]\n{COMMAND}\nwait = 30\nenv.LOOKUP_SAYS = '${{SAYS}}'")
    env = {"HOME": str(tmp_path / "home"), "PATH": PATH, "SAYS": "Codex must pass this on."}

    assert ferrule("install", "codex", "ferrule.toml", cwd=tmp_path, env=env).returncode == 0
    assert settings.read_text().startswith(SETTINGS)

    answer = tmp_path / "answer"
    bare_environment = ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
    model = [
        sys.executable,
        Path(__file__).with_name("scripted_model.py"),
        8124,
        "up__lookup",
        '{"word": "hi there"}',
    ]
    host = [codex, "exec", "--skip-git-repo-check", "--cd", project, "--output-last-message", answer, "Go"]
    assert run_isolated(shlex.join(map(str, [*bare_environment, *model, *host]))).returncode == 0
    assert "HI THERE" in answer.read_text()
