"""A raw modern client, and nginx as the manual sets it up."""

import json
import re
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from service.postgres import free_port
from support import MODERN, ROOT, is_listening, meta, program, until

TOOLS = Path(__file__).with_name("tools.py")
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
FORMS = {"elicitation": {}}
ENDED = ("completed", "failed", "cancelled")
_TRANSPORT = httpx2.HTTPTransport(limits=httpx2.Limits(max_keepalive_connections=0))


def post(url, body, headers):
    """Post on a connection of its own, so that each request may reach another process."""
    return httpx2.Client(transport=_TRANSPORT, timeout=60).post(url, json=body, headers=headers)


def messages(response):
    if response.headers["content-type"] == "application/json":
        return [response.json()]
    return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]


class Conversation:
    """A Conversation sends its requests to `url` unless they name another with `at`."""

    def __init__(self, url, capabilities=None, token=None):
        self.url, self.capabilities, self.token, self.id = url, capabilities, token, uuid.uuid4().hex

    def ask(self, method, at=None, more_meta=None, **params):
        headers = {"mcp-protocol-version": MODERN, "mcp-method": method}
        if name := params.get("name") or params.get("uri") or params.get("taskId"):
            headers["mcp-name"] = name
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        params["_meta"] = meta(self.capabilities, **{"ferrule/conversation": self.id}, **more_meta or {})
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = post(at or self.url, body, headers)
        if response.status_code == 502:
            raise httpx2.ConnectError("the proxy lost its replica")
        *self.notes, last = messages(response)
        return last.get("result") or last["error"]

    def call(self, tool, at=None, **arguments):
        return self.ask("tools/call", at, name=tool, arguments=arguments)

    def retry(self, asked, content, tool, at=None, more_meta=None, **arguments):
        state = {"requestState": asked["requestState"], "inputResponses": accepted(asked, content)}
        return self.ask("tools/call", at, more_meta, name=tool, arguments=arguments, **state)

    def task(self, handle, *statuses):
        """Return a task, once it has one of some statuses."""

        def reached():
            task = self.ask("tasks/get", taskId=handle["taskId"])
            if task.get("status") in (statuses or ENDED):
                return task
            assert task.get("status") not in ENDED, f"the task has ended: {task}"
            return None

        return until(reached)


def accepted(asked, content):
    return {key: {"action": "accept", "content": content} for key in asked["inputRequests"]}


def text(result):
    return result["content"][0]["text"]


def ledger(root, name):
    """Return what follows a name, on each of the ledger's lines that start with it."""
    lines = (root / "ledger").read_text().splitlines() if (root / "ledger").exists() else []
    return [line.partition(" ")[2] for line in lines if line.partition(" ")[0] == name]


def appended(root, chat, handles):
    """Return the words that some `append` tasks have left."""
    assert {chat.task(handle)["status"] for handle in handles} == {"completed"}
    return (root / chat.id).read_text().split()


@contextmanager
def nginx(first, second, recipe=0):
    """Yield the URL of a proxy in front of two replicas, configured by the text of docs/deploy.md."""
    ports = {"8000": free_port(), "8001": urlsplit(first.url).port, "8002": urlsplit(second.url).port}
    site = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)[recipe]
    site = re.sub(r"(?<=:)800\d", lambda match: str(ports[match[0]]), site)
    paths = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    )
    with tempfile.TemporaryDirectory() as folder:
        main = "daemon off; master_process off; pid pid; events {}"
        Path(folder, "conf").write_text(f"{main} http {{ access_log off; {paths} {site} }}")
        with subprocess.Popen([program("nginx"), "-p", folder, "-e", "errors", "-c", "conf"]) as process:
            try:
                until(lambda: is_listening(ports["8000"]))
                yield f"http://127.0.0.1:{ports['8000']}/mcp"
            finally:
                process.terminate()
