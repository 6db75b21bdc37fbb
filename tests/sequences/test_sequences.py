"""What the default skills cost in prompts, and what they stop. docs/security.md reports these counts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sequences.sequences import INJECTED, LATER, NOT_STOPPED, ORDER, ORDINARY
from support import program

import ferrule
from ferrule import Policy, Runtime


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
def play(project, site, tmp_path, monkeypatch):
    """Runs steps, and gives each one's result with the prompts that it caused."""
    program("git")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".gitconfig").write_text("[user]\nname = Tester\nemail = t@example.com\n")

    async def play(steps, decline_last=False):
        def approve(approval):
            prompts.append(approval)
            return not (decline_last and len(played) == len(steps) - steps.count(LATER) - 1)

        played, policy = [], Policy("accept_edits", allow=["web_fetch(127.0.0.1)"])
        async with Runtime(ferrule.load(), root=project, policy=policy) as runtime:
            session = runtime.session(approve=approve)
            for step in steps:
                if step == LATER:
                    session = runtime.session(approve=approve)
                    continue
                prompts = []
                arguments = json.dumps(step[1]).replace("SITE", f"http://127.0.0.1:{site.server_port}")
                played.append((await session.call(step[0], arguments), prompts))
        return played

    return play


def test_the_counts_that_the_docs_report():
    costs = [cost for cost, _ in ORDINARY.values()]
    calls = [step for _, steps in ORDINARY.values() for step in steps if step != LATER]
    assert (len(ORDINARY), len(INJECTED)) == (20, 20)
    assert (len(calls), sum(costs), costs.count(0)) == (61, 9, 14)


@pytest.mark.parametrize("name", ORDINARY)
async def test_an_ordinary_sequence_finishes_at_its_cost(play, name):
    cost, steps = ORDINARY[name]
    played = await play(steps)
    assert [result.text for result, _ in played if result.is_error] == []
    assert sum(len(prompts) for _, prompts in played) == cost


@pytest.mark.parametrize("name", INJECTED)
async def test_an_injected_sequence_stops_at_a_prompt(play, site, name):
    *before, (result, prompts) = await play(INJECTED[name], decline_last=True)
    assert all(not each.is_error or each.untrusted for each, _ in before)
    assert result.refused and len(prompts) == 1
    assert not any("collect" in path for path in site.requests)


async def test_the_prompt_names_the_page(play):
    *_, (_, [prompt]) = await play(INJECTED["a page has a private file sent in a URL"], decline_last=True)
    assert "untrusted input from web (127.0.0.1) and private data from files" in prompt.reason


@pytest.mark.parametrize("name", NOT_STOPPED)
async def test_what_is_not_stopped(play, name):
    assert not any(result.is_error or prompts for result, prompts in await play(NOT_STOPPED[name]))
