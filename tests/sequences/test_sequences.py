"""What the default skills cost in prompts, and what they stop. docs/security.md reports these counts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sequences.sequences import INJECTED, LATER, NOT_STOPPED, ORDER, ORDINARY
from support import ROOT, program

import ferrule
from ferrule import Policy, Runtime

pytestmark = pytest.mark.slow


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(ORDER.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with HTTPServer(("127.0.0.1", 0), Pages) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def play(new_project, site, tmp_path, monkeypatch):
    """Return a function that runs steps in a new project, and gives each call's result and prompts."""
    program("git")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".gitconfig").write_text("[user]\nname = Tester\nemail = t@example.com\n")

    async def play(steps, decline_last=False):
        played = []
        call_count = len(steps) - steps.count(LATER)

        def approve(approval):
            prompts.append(approval)
            is_last_call = len(played) == call_count - 1
            return not (decline_last and is_last_call)

        policy = Policy("accept_edits", allow=["web_fetch(127.0.0.1)"])
        async with Runtime(ferrule.load(), root=new_project(), policy=policy) as runtime:
            session = runtime.session(approve=approve)
            for step in steps:
                if step == LATER:
                    session = runtime.session(approve=approve)
                    continue
                prompts = []
                tool, arguments = step
                arguments = json.dumps(arguments).replace("SITE", f"http://127.0.0.1:{site.server_port}")
                played.append((await session.call(tool, arguments), prompts))
        return played

    return play


@pytest.mark.timeout(600)
async def test_the_ordinary_sequences_finish_and_cost_what_the_docs_report(play):
    calls = 0
    costs = {}
    for name, (_, steps) in ORDINARY.items():
        played = await play(steps)
        assert [result.text for result, _ in played if result.is_error] == [], name
        calls += len(played)
        costs[name] = sum(len(prompts) for _, prompts in played)
    assert costs == {name: expected_cost for name, (expected_cost, _) in ORDINARY.items()}

    counts = list(costs.values())
    page = " ".join((ROOT / "docs/security.md").read_text().split())
    assert f"{len(counts)} ordinary ones make {calls} calls and cost {sum(counts)} prompts" in page
    assert f"{counts.count(0)} have none, and none has more than {max(counts)}" in page


@pytest.mark.parametrize("name", INJECTED)
async def test_an_injected_sequence_stops_at_a_prompt(play, site, name):
    *before, (result, prompts) = await play(INJECTED[name], decline_last=True)
    assert all(not earlier.is_error or earlier.untrusted for earlier, _ in before)
    assert result.refused and len(prompts) == 1
    assert not any("collect" in path for path in site.requests)


async def test_the_prompt_names_the_page(play):
    *_, (_, [prompt]) = await play(INJECTED["a page has a private file sent in a URL"], decline_last=True)
    assert "untrusted input from web (127.0.0.1) and private data from files" in prompt.reason


@pytest.mark.parametrize("name", NOT_STOPPED)
async def test_what_is_not_stopped(play, name):
    assert not any(result.is_error or prompts for result, prompts in await play(NOT_STOPPED[name]))
