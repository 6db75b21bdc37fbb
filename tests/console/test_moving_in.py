"""Three hosts' servers move behind Ferrule and back. In between, Codex's call is approved in the browser."""

import asyncio
import json
import shlex
import sys

from config.helpers import SERVER, UPSTREAM, write
from config.test_real_host import SETTINGS
from conformance.suite import run_isolated
from console.test_page import console, page  # noqa: F401
from playwright.async_api import expect
from support import PATH, ferrule, program


def run_codex(env, project, tool):
    """Have headless Codex call a tool, and return what its scripted model saw."""
    answer = project / "answer"
    bare_environment = ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
    model = [sys.executable, UPSTREAM.with_name("scripted_model.py"), 8124, tool, '{"word": "hi there"}']
    host = [
        program("codex"),
        "exec",
        "--skip-git-repo-check",
        "--cd",
        project,
        "--output-last-message",
        answer,
    ]
    assert run_isolated(shlex.join(map(str, [*bare_environment, *model, *host, "Go"]))).returncode == 0
    return answer.read_text()


async def test_moving_in_approving_and_moving_out(page, tmp_path):  # noqa: F811
    home, project = tmp_path / "home", write(tmp_path / "project/README", "").parent
    env = {"HOME": str(home), "PATH": PATH}
    table = "\n[mcp_servers.words]\n" + "".join(f"{key} = {json.dumps(SERVER[key])}\n" for key in SERVER)
    files = [
        write(home / ".codex/config.toml", SETTINGS + table),
        write(home / ".claude.json", {"numStartups": 3, "mcpServers": {"tickets": SERVER}}),
        write(home / ".gemini/settings.json", {"mcpServers": {"wiki": SERVER}}),
    ]
    before = [file.read_bytes() for file in files]

    moved = ferrule("import", "--output", "ferrule.toml", "--replace", cwd=home, env=env)
    assert moved.returncode == 0, moved.stderr
    listed = ferrule("list", "ferrule.toml", cwd=home, env=env).stdout
    assert all(f"{server}__lookup" in listed for server in ("words", "tickets", "wiki"))
    with (home / "ferrule.toml").open("a") as config:
        config.write("\n[policy]\nask = ['wiki__lookup']\n")

    with console(home / "ferrule.toml", env=env, cwd=project) as link:
        await page.goto(link)
        assert "HI THERE" not in await asyncio.to_thread(run_codex, env, project, "wiki__lookup")
        await expect(page.locator(".diff")).to_contain_text("hi there")
        await page.locator("button[value=once]").click()
        await expect(page.get_by_role("status")).to_contain_text("Approved wiki__lookup")
        assert "HI THERE" in await asyncio.to_thread(run_codex, env, project, "wiki__lookup")

    for host in ("codex", "claude-code", "gemini"):
        assert ferrule("uninstall", host, cwd=home, env=env).returncode == 0
    assert [file.read_bytes() for file in files] == before
