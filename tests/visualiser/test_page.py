"""The interactive page in headless Chromium: saved as a file, and inside a host with MCP Apps."""

import os
import subprocess
from pathlib import Path
from typing import get_args

import pytest
from playwright.async_api import async_playwright, expect
from support import FERRULE, LEGACY, PATH, TOOLS, Wire, program

from ferrule import Policy
from ferrule.builtin.visualiser import skill
from ferrule.builtin.visualiser.tools import Kind
from ferrule.testing import Client

MARKUP = "</script><img src=x onerror=document.title=1>"
ROWS = [
    {"image": label, "team": team, "sales": size * factor, "cost": size}
    for label, size in ((MARKUP, 30), ("/* vega */", 20), ("<!--", 10))
    for team, factor in (("Red", 1), ("Blue", 2))
]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = await browser.new_page(offline=True)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        yield page
        await browser.close()
    assert not faults


async def opened(page, folder, **arguments):
    async with Client(skill(), root=folder, policy=Policy("accept_edits")) as client:
        result = await client.call("visualise", save_to="chart.html", overwrite=True, **arguments)
    assert not result.is_error, result.text
    await page.goto((folder / "chart.html").as_uri())


async def test_every_kind_works_as_a_saved_file(page, tmp_path):
    for kind in get_args(Kind):
        await opened(page, tmp_path, rows=ROWS, kind=kind, title=MARKUP)
        await expect(page.locator(".role-title-text text")).to_have_text(MARKUP)
        assert await page.locator(".role-mark path").count() >= 3, kind
        assert await page.locator("img").count() == 0


async def test_a_long_line_zooms(page, tmp_path):
    await opened(page, tmp_path, rows=[{"step": n, "loss": 1 / n} for n in range(1, 500)])
    ticks = page.locator(".role-axis-label").first
    before = await ticks.text_content()
    await page.locator("main svg").hover()
    await page.keyboard.down("Shift")
    await page.mouse.wheel(0, -600)
    await expect(ticks).not_to_have_text(before)


async def test_in_a_host(page):
    with Wire(*FERRULE, "serve", "visualiser", version=LEGACY) as server:
        assert "io.modelcontextprotocol/ui" in server.hello["result"]["capabilities"]["extensions"]
        [tool] = [tool for tool in server.ask("tools/list")["result"]["tools"] if "_meta" in tool]
        [resource] = server.ask("resources/read", uri=tool["_meta"]["ui"]["resourceUri"])["result"][
            "contents"
        ]
        result = server.call("visualise", rows=ROWS, x="image", y="sales", series="team")
        failure = server.call("visualise", rows=ROWS, y=MARKUP)
    assert resource["mimeType"] == "text/html;profile=mcp-app"
    bundler = program("rolldown")
    source = TOOLS / f"apps-host-{os.getpid()}.mjs"  # Beside node_modules, for its import.
    source.write_bytes(Path(__file__).with_name("host.mjs").read_bytes())
    try:
        command = [bundler, source, "--format", "iife"]
        bundle = subprocess.check_output(command, env=os.environ | {"PATH": PATH}, text=True)
    finally:
        source.unlink()
    await page.add_script_tag(content=bundle)
    await page.evaluate("([html, result]) => host(html, result)", [resource["text"], result])

    frame = page.frame_locator("iframe")
    bars = frame.locator(".mark-rect.role-mark path")
    await expect(bars).to_have_count(6)
    await page.wait_for_function("document.querySelector('iframe').height > 200")
    await bars.first.hover()
    await expect(frame.locator("#vg-tooltip-element")).to_have_text(f"{MARKUP}, Red: 30")
    await frame.locator(".role-legend-label text", has_text="Blue").click(force=True)
    await expect(bars.first).to_have_attribute("opacity", "0.15")

    await page.evaluate("(result) => bridge.sendToolResult(result)", failure)
    await expect(frame.locator("main")).to_contain_text(f"No column '{MARKUP}'")
    assert await frame.locator("img").count() == 0
    assert await page.evaluate("bridge.teardownResource({})") == {}
