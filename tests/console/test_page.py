"""The console in headless Chromium."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from console.desk import MARKUP
from playwright.async_api import async_playwright, expect
from service.clients import Conversation, text
from support import FERRULE, Wire, ferrule, program, serving, until
from visualiser.test_page import QUIET

DESK = Path(__file__).with_name("desk.py")
expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = await browser.new_page()
        faults, hosts = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(re.sub(r":\d+/.*", "", request.url)))
        yield page
        assert "hacked" not in await page.title()
        await browser.close()
    assert (faults, hosts) == ([], {"http://127.0.0.1"})


@contextmanager
def console(*words, **options):
    """`ferrule console`, and its login link."""
    command = [*FERRULE, "console", "--no-browser", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("Console: ")).split()[1]
        finally:
            process.terminate()
            assert process.wait(20) == 0


async def test_another_servers_refused_call_is_approved_by_keyboard_and_then_runs(page, tmp_path):
    (tmp_path / "plan.txt").write_text("Ship it on Friday.\n")
    edit = {"path": "plan.txt", "old_string": "Friday", "new_string": "Monday"}
    with console(DESK) as link, Wire(*FERRULE, "serve", "files", "--root", tmp_path) as host:
        await page.goto(link)
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        assert "code=" not in page.url
        host.call("read_file", path="plan.txt")
        assert host.call("edit_file", **edit)["isError"]
        await expect(page.locator(".added")).to_contain_text("Monday")
        await expect(page).to_have_title("(1) Ferrule")
        while await page.evaluate("document.activeElement.value") != "once":
            await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("status")).to_contain_text("Approved edit_file")
        assert not host.call("edit_file", **edit)["isError"]
    assert (tmp_path / "plan.txt").read_text() == "Ship it on Monday.\n"


async def test_a_grant_is_saved_and_revoked(page):
    with console(DESK) as link:
        await page.goto(link)
        ferrule("call", DESK, "send", f"to={MARKUP}")
        await expect(page.locator(".diff")).to_contain_text("<script>")
        await page.locator("button[value=tool_always]").click()
        await expect(page.get_by_role("button", name="Revoke")).to_be_visible()
        assert ferrule("call", DESK, "send", "to=bo").returncode == 0
        await page.get_by_role("button", name="Revoke").click()
        await expect(page.get_by_text("No grants are saved")).to_be_visible()
        assert ferrule("call", DESK, "send", "to=cy").returncode == 3


async def test_try_shows_the_verdict_first_and_then_the_result(page):
    with console(DESK, "--deny", "swatch(red)") as link:
        await page.goto(link)
        await page.get_by_role("link", name="Try").click()
        await page.get_by_label("Tool", exact=True).select_option("swatch")
        await expect(page.locator("#verdict")).to_contain_text("colour: is required")
        await page.get_by_label("colour").select_option(label="red")
        await expect(page.locator("#verdict")).to_contain_text("deny")
        await page.get_by_label("colour").select_option(label="blue")
        await page.get_by_label("size").fill("12")
        await page.get_by_label("labels").fill('["a"]')
        await page.get_by_role("button", name="Run").click()
        await expect(page.locator("#result")).to_contain_text("blue ['a']")
        await expect(page.locator("#result img")).to_have_js_property("naturalWidth", 12)

        await page.get_by_label("Tool", exact=True).select_option("send")
        await page.get_by_label("to", exact=True).fill("bo")
        await page.get_by_role("button", name="Run").click()
        await page.locator("button[value=once]").click()
        await expect(page.locator("#result")).to_contain_text("local wrote to bo")


async def test_sources_and_calls_show_a_tools_text_as_text_on_a_narrow_screen(page, tmp_path):
    (tmp_path / "ferrule.toml").write_text('[skills.broken]\ncommand = ["no-such-program"]\n')
    audit = "--audit", tmp_path / "audit"
    await page.set_viewport_size({"width": 360, "height": 700})
    with (
        console(DESK, tmp_path / "ferrule.toml", *audit) as link,
        Wire(*FERRULE, "serve", DESK, *audit) as host,
    ):
        await page.goto(link)
        await page.get_by_role("link", name="Sources").click()
        await expect(page.locator(".problem").first).to_contain_text("no-such-program")
        await page.get_by_text("3 tools").click()
        await expect(page.get_by_text("onerror")).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360

        await page.get_by_role("link", name="Calls").click()
        host.call("news")
        host.call("send", to=MARKUP)
        await expect(page.locator("#view")).to_contain_text("news.example")
        await expect(page.locator("table").first.locator("tbody tr")).to_have_count(2)
        await page.get_by_label("Filter").fill("refused")
        await expect(page.locator("table").first.locator("tbody tr")).to_have_count(1)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360


async def test_a_server_prints_a_link_on_request_and_takes_its_callers_tokens(page):
    with serving(DESK, "--token", "ann:first-token", "--workers", 2) as server:
        assert "Console" not in "".join(server.log)
        ann = Conversation(server.url, token="first-token")
        ann.call("send", to="bo")
        await page.goto(server.url.replace("/mcp", "/console"))
        await page.get_by_label("Your token").fill("wrong")
        await page.get_by_role("button", name="Log in").click()
        await expect(page.get_by_role("status")).to_contain_text("not valid")
        await page.get_by_label("Your token").fill("first-token")
        await page.get_by_role("button", name="Log in").click()
        await page.locator("button[value=once]").click()
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        assert text(ann.call("send", to="bo")) == "ann wrote to bo"

        await page.get_by_role("button", name="Log out").click()
        await page.get_by_role("button", name="Print a link").click()
        await expect(page.get_by_role("status")).to_contain_text("has been printed")
        await page.goto(until(lambda: re.search(r"Console: (\S+)", "".join(server.log)))[1])
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
