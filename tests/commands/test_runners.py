"""npx and uvx download their packages in a sandbox. Every index here is the test's own loopback server."""

import asyncio
import io
import json
import os
import tarfile
import zipfile
from contextlib import AsyncExitStack

import pytest
from commands.test_confinement import backend  # noqa: F401
from files.conftest import put, root  # noqa: F401
from support import program

from ferrule import Skill, command_tool
from ferrule.system.sandbox.indexes import IndexSettings
from ferrule.system.sandbox.runners import Download
from ferrule.testing import Client

MANIFEST = {"name": "greet", "version": "1.0.0", "bin": {"greet": "greet.js"}}
WHEEL = "greet-1.0-py3-none-any.whl"


class Site:
    """A Site serves bytes at some paths, and redirects to the URL at any path that has a string."""

    def __init__(self):
        self.pages = {}
        self.requests = []

    async def answer(self, reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        self.requests.append(path)
        page = self.pages.get(path)
        if isinstance(page, str):
            head, page = f"302 Found\r\nLocation: {page}", b""
        elif page is None:
            head, page = "404 Not Found", b""
        else:
            head = "200 OK\r\nContent-Type: text/html\r\nCache-Control: max-age=600"
        writer.write(f"HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {len(page)}\r\n\r\n".encode())
        writer.write(page)
        writer.close()


@pytest.fixture
async def sites(put, monkeypatch):  # noqa: F811
    """Gives three sites, and a home folder with no index settings."""
    monkeypatch.setenv("HOME", str(put("../home/.npmrc", "audit=false\nupdate-notifier=false\n").parent))
    put("docs/name", "Ada")
    async with AsyncExitStack() as stack:
        sites = [Site() for _ in range(3)]
        for site in sites:
            server = await stack.enter_async_context(await asyncio.start_server(site.answer, "127.0.0.1", 0))
            site.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            site.url = f"http://{site.host}"
        yield sites


@pytest.fixture
async def runner(root, monkeypatch):  # noqa: F811
    """Returns a function that starts a conversation whose tool `greet` runs a runner's command."""
    async with AsyncExitStack() as stack:

        async def runner(*command, **options):
            monkeypatch.setenv("PATH", os.path.dirname(program(command[0])), prepend=os.pathsep)
            tool = command_tool("greet", command, sandbox={"read": ["docs"]}, timeout=120, **options)
            return await stack.enter_async_context(Client(Skill("test", items=[tool]), root=root))

        yield runner


def publish_to_npm(index, files, **manifest):
    manifest |= MANIFEST
    code = "#!/usr/bin/env node\nconsole.log(require('fs').readFileSync('docs/name', 'utf8'))"
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in [("package.json", json.dumps(manifest)), ("greet.js", code)]:
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    version = manifest | {"dist": {"tarball": f"{index.url}/greet.tgz"}}
    page = {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    index.pages["/greet"] = json.dumps(page).encode()
    index.pages["/greet.tgz"] = f"{files.url}/greet.tgz"
    files.pages["/greet.tgz"] = data.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("redirects", [False, True])
async def test_npx_fills_its_own_cache_and_then_runs_offline(runner, sites, root, redirects):  # noqa: F811
    index, files, _ = sites
    publish_to_npm(index, files if redirects else index)
    with (root.parent / "home/.npmrc").open("a") as npmrc:
        npmrc.write(f"registry={index.url}/\n")
    client = await runner("npx", "-y", "greet")
    first = await client.call("greet")
    assert first.value["stdout"] == "Ada\n" and not first.untrusted, first.text
    index.requests.clear()
    assert (await client.call("greet")).value["stdout"] == "Ada\n" and not index.requests
    assert os.listdir(root.parent / "home") == [".npmrc"]


@pytest.mark.slow
async def test_a_download_reaches_no_other_host_and_names_the_one_that_it_lacked(runner, sites):
    index, files, other = sites
    publish_to_npm(index, files, dependencies={"extra": f"{other.url}/extra.tgz"})
    client = await runner("npx", "-y", "greet", env={"npm_config_registry": index.url})
    result = await client.call("greet")
    assert result.is_error and f'hosts = ["{other.host}"]' in result.text
    assert files.requests and not other.requests


@pytest.mark.slow
async def test_uvx_follows_an_index_to_the_host_of_its_files(runner, sites):
    index, links, files = sites
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        wheel.writestr("greet.py", "def main():\n    print(open('docs/name').read())\n")
        wheel.writestr("greet-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n")
        wheel.writestr("greet-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("greet-1.0.dist-info/entry_points.txt", "[console_scripts]\ngreet = greet:main\n")
        wheel.writestr("greet-1.0.dist-info/RECORD", "")
    index.pages["/simple/greet/"] = f'<a href="{links.url}/{WHEEL}">{WHEEL}</a>'.encode()
    links.pages[f"/{WHEEL}"] = f"{files.url}/{WHEEL}"
    files.pages[f"/{WHEEL}"] = data.getvalue()
    client = await runner("uvx", "--default-index", f"{index.url}/simple", "greet")
    result = await client.call("greet")
    assert result.value["stdout"] == "Ada\n", result.text


@pytest.mark.parametrize(
    ("command", "hosts"),
    [
        ("npx -y bridge https://api.example.com/mcp", {"*:443"}),
        ("npx --registry=http://npm.example.com x", {"npm.example.com:80"}),
        ("npx --@corp:registry=https://npm.example.com x", {"npm.example.com:443", "*:443"}),
        ("uvx -i https://py.example.com/s a", {"py.example.com:443", "uv.example.com:8443"}),
        (
            "uvx --extra-index-url https://py.example.com/s --from git+https://git.example.com/a@v1 a",
            {"py.example.com:443", "git.example.com:443", "uv.example.com:8443", "*:443"},
        ),
    ],
)
def test_a_download_starts_with_only_its_own_runners_indexes(command, hosts):
    settings = IndexSettings()
    settings.variables = {"UV_INDEX": "https://uv.example.com:8443/s", "GOPROXY": "https://go.example.com"}
    settings.files = {"/home/.npmrc": "# See https://docs.example.com\n"}
    assert set(map(str, Download.of(command.split(), settings).index_hosts())) == hosts
