"""This module lets `npx` and `uvx` download a package, in a sandbox that has none of the user's data.

That sandbox reaches the configured indexes, and the hosts to which they link or redirect. The proxy cannot
see links and redirects inside TLS, so to learn of them, Ferrule requests the package from the index itself.
Unless the settings replace the runner's built-in index, the sandbox reaches any public HTTPS host instead.
"""

import asyncio
import html
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from msgspec import Struct

from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.indexes import IndexSettings
from ferrule.system.sandbox.layout import Layout
from ferrule.system.sandbox.pool import SandboxPool
from ferrule.system.sandbox.table import Host
from ferrule.system.tasks import resolve_future
from ferrule.system.threads import in_thread

if TYPE_CHECKING:
    from httpx2 import Client, Request

INSTALL_SECONDS = 300
REQUEST_SECONDS = 15
MAX_PAGE_BYTES = 20_000_000
_ANY_PUBLIC_HOST = Host("*", 443)
_URL = re.compile(r"https?://[^\s\"',|]+")
_COMMENT = re.compile(r"(?m)^\s*[#;].*")
_PACKAGE_NAME = re.compile(r"(?:@[\w.-]+/)?\w[\w.-]*(?=$|[@=<>~!\[ ])")


class Runner(Struct, frozen=True):
    """A Runner is a program that downloads a package and runs it."""

    offline_variables: dict[str, str]
    """These variables make the runner use only its cache."""
    default_index_setting: re.Pattern[str]
    """This matches an option, a variable's name or a line of config that replaces the built-in index."""
    variable_prefix: str
    config_file: str
    package_options: list[str]
    """The value of one of these options is the package."""
    value_options: list[str]
    """These other options are followed by a value, which is not the package."""
    page_suffix: str
    """An index has a package's page at the package's name followed by this."""
    file_link: re.Pattern[str]
    """This matches the URL of a file on a package's page."""


_RUNNERS = {
    "npx": Runner(
        offline_variables={"npm_config_offline": "true"},
        default_index_setting=re.compile(r"(?im)(?:^\s*|^--|^npm_config_)registry\b"),
        variable_prefix="npm_config_",
        config_file=".npmrc",
        package_options=["--package", "-p"],
        value_options=["--registry", "--cache", "--loglevel"],
        page_suffix="",
        file_link=re.compile(r'"tarball"\s*:\s*"([^"]+)"'),
    ),
    "uvx": Runner(
        offline_variables={"UV_OFFLINE": "1"},
        default_index_setting=re.compile(
            r"(?im)^\s*(?:--|uv_)?(?:default[-_]index|index[-_]url)\b|^\s*default\s*=\s*true|^-i$"
        ),
        variable_prefix="uv_",
        config_file="uv.toml",
        package_options=["--from"],
        value_options=[
            *["--with", "-w", "--python", "-p", "--constraints", "-c", "--find-links", "-f"],
            *["--index", "--default-index", "--index-url", "-i", "--extra-index-url"],
        ],
        page_suffix="/",
        file_link=re.compile(r"""href=["']([^"'#]+)"""),
    ),
}


class Download:
    """A Download is the package that one command of a runner fetches, and the indexes that may have it."""

    def __init__(self, runner: Runner, command: Sequence[str], settings: IndexSettings) -> None:
        self.runner = runner
        self.command = command
        self.env = settings.variables
        self._package, options = _find_package(runner, command[1:])
        variables = {
            name: value
            for name, value in settings.variables.items()
            if name.lower().startswith(runner.variable_prefix)
        }
        config_texts = [
            _COMMENT.sub("", text)
            for path, text in settings.files.items()
            if os.path.basename(path) == runner.config_file
        ]
        urls = _URL.findall("\n".join([*options, *variables.values(), *config_texts]))
        self._indexes = list(dict.fromkeys(urls))
        self._index_hosts = _hosts_of(self._indexes)
        if not runner.default_index_setting.search("\n".join([*command, *variables, *config_texts])):
            self._index_hosts.append(_ANY_PUBLIC_HOST)

    @classmethod
    def of(cls, command: Sequence[str], settings: IndexSettings) -> "Download | None":
        """Return what a command downloads, or None if its program is not a runner."""
        runner = _RUNNERS.get(os.path.basename(command[0]))
        return cls(runner, command, settings) if runner else None

    def index_hosts(self) -> list[Host]:
        """Return the hosts of the indexes, and of the package itself if it is given as a URL."""
        return self._index_hosts + _hosts_of(_URL.findall(self._package))

    def can_reach_index(self, hosts: Sequence[Host]) -> bool:
        """Return whether a sandbox's hosts include an index, so that the runner need not stay offline."""
        return any(host.covers(index) for host in hosts for index in self._index_hosts)

    def find_file_hosts(self) -> list[Host]:
        """Return the hosts to which the indexes link or redirect for the package. This method blocks."""
        import httpx2

        name = _PACKAGE_NAME.match(self._package)
        if not name:
            return []
        requested: list[str] = []

        def record(request: "Request") -> None:
            requested.append(str(request.url))

        hooks = {"request": [record]}
        with httpx2.Client(follow_redirects=True, timeout=REQUEST_SECONDS, event_hooks=hooks) as client:
            for index in self._indexes:
                self._request_files(client, index, name[0])
        return _hosts_of(requested)

    def _request_files(self, client: "Client", index: str, name: str) -> None:
        """Request a package's page, and one file from each host on it."""
        import httpx2

        failures = (httpx2.HTTPError, httpx2.InvalidURL, ValueError)
        page_url = f"{index.rstrip('/')}/{name.replace('/', '%2f')}{self.runner.page_suffix}"
        page = bytearray()
        file_urls = {}
        with suppress(*failures), client.stream("GET", page_url) as response:
            for chunk in response.raise_for_status().iter_bytes():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    break
            for link in self.runner.file_link.findall(page.decode(errors="replace")):
                url = urljoin(str(response.url), html.unescape(link))
                file_urls[urlsplit(url).netloc] = url
        for url in file_urls.values():
            # A signed URL may be valid only for GET. The body is not read.
            with suppress(*failures), client.stream("GET", url):
                pass


async def fill_cache(
    download: Download, backend: Backend, layout: Layout, hosts: Sequence[Host]
) -> list[str]:
    """Run a runner's command to fill its cache. If it failed, return the hosts that it could not reach.

    Args:
        layout: The program and its caches, without any of the user's data.
        hosts: The hosts that the user has listed for the program.
    """
    hosts = [*hosts, *download.index_hosts()]
    blocked = await _run_once(download, SandboxPool(backend, hosts), layout)
    # srt's own proxy does not say what it has blocked.
    if blocked is not None and (blocked or not backend.is_bubblewrap):
        file_hosts = [host for host in await in_thread(download.find_file_hosts) if host not in hosts]
        if file_hosts:
            blocked = await _run_once(download, SandboxPool(backend, [*hosts, *file_hosts]), layout)
    return blocked or []


async def _run_once(download: Download, pool: SandboxPool, layout: Layout) -> list[str] | None:
    """Run the command until it exits or answers. Return the blocked hosts, or None if it has succeeded."""
    answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_output(stream: int, data: bytes) -> None:
        if stream == 1 and data.startswith(b"{") and b'"jsonrpc"' in data:
            resolve_future(answered, None)

    with pool.record_traffic() as traffic:
        child = await pool.start(download.command, on_output, layout, download.env)
        try:
            # A server that has started either answers this request or exits at the end of its input.
            child.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
            child.stdin.close()
            outcomes: list[asyncio.Future[Any]] = [child.exited, answered]
            await asyncio.wait(outcomes, timeout=INSTALL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            child.kill()
            status = await asyncio.shield(child.exited)
    return None if answered.done() or status == 0 else traffic.blocked


def _find_package(runner: Runner, arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Return the package that a runner's arguments name, and the values of the runner's other options."""
    package = ""
    values: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):  # The arguments after this one belong to the package's program.
            return package or argument, values
        option, equals, value = argument.partition("=")
        if not equals and option in runner.package_options + runner.value_options:
            value = next(remaining, "")
        if option in runner.package_options:
            package = value
        else:
            values.append(value)
    return package, values


def _hosts_of(urls: Iterable[str]) -> list[Host]:
    hosts = []
    for url in urls:
        with suppress(ValueError):
            parts = urlsplit(url)
            host = Host.parse(parts.netloc.rpartition("@")[2])
            default_port = 443 if parts.scheme == "https" else 80
            if not host.is_wildcard:
                hosts.append(Host(host.name, host.port or default_port))
    return list(dict.fromkeys(hosts))
