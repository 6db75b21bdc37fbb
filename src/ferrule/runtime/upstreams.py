"""This module serves MCP hosts from skills that are other MCP servers, which may still be starting."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from ferrule.core.data import Json, as_sequence, as_table
from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.core.upstream import Purpose
from ferrule.core.verdict import Caller
from ferrule.runtime.apps import is_visible_to, page_of, shows_apps, with_page
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.runtime import BaseRuntime

_PURPOSES: dict[str, Purpose] = {
    "server/discover": "opening",
    "tools/list": "list",
    "prompts/list": "list",
    "resources/list": "list",
    "resources/templates/list": "list",
    "tools/call": "lookup",
    "prompts/get": "lookup",
    "resources/read": "lookup",
    "resources/subscribe": "lookup",
    "subscriptions/listen": "lookup",
    "completion/complete": "lookup",
}
_LIST_LIMIT_SECONDS = {"claude-code": 0.4}
"""These hosts give up on a server whose list is slow, so a list waits only this long for them."""


def expect_hosts(skills: Iterable[Skill], *, has_auth: bool) -> None:
    """Tell skills that are not open yet that MCP hosts will call them, which cannot wait for a server."""
    for skill in skills:
        if skill.upstream:
            skill.upstream.expect_hosts(has_auth=has_auth)


def log_warnings(runtime: BaseRuntime) -> asyncio.Task[None] | None:
    """Log a runtime's warnings once its servers have had time to start. Return the task that waits."""

    def write() -> None:
        for line in runtime.warnings():
            log.warning("%s", line)

    async def write_later() -> None:
        await asyncio.gather(*(upstream.started() for upstream in upstreams))
        write()

    upstreams = runtime.catalog.upstreams
    if upstreams:
        return asyncio.create_task(write_later())
    write()
    return None


async def wait_for_upstreams(
    catalog: Catalog, method: str, params: Json, caller: Caller, capabilities: Json, host: str = ""
) -> None:
    """Delay a host's request briefly if its answer depends on lists that are still being fetched."""
    purpose = _PURPOSES.get(method)
    if purpose is None:
        return
    can_answer: Callable[[], bool] = partial(_is_known, catalog, method, params, caller)
    if purpose == "lookup" and can_answer():
        return
    waits = [upstream.prepare(caller, capabilities, purpose) for upstream in catalog.upstreams]
    pending = {asyncio.create_task(wait) for wait in waits if wait}
    try:
        if pending and purpose == "list" and host in _LIST_LIMIT_SECONDS:
            await asyncio.wait(pending, timeout=_LIST_LIMIT_SECONDS[host])
            return
        while pending and not (purpose == "lookup" and can_answer()):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in pending:
            task.cancel()


def set_public_url(catalog: Catalog, url: str | None) -> None:
    """Tell the upstreams the URL that a caller's browser returns to after a login."""
    for upstream in catalog.upstreams:
        upstream.public_url = url


async def login_page(catalog: Catalog, path: str, query: str) -> tuple[int, str]:
    """Return the HTTP status and the text for a browser that has come back from a caller's login."""
    for upstream in catalog.upstreams:
        if code := await upstream.login_code(path, query):
            return 200, (
                f"Your code is {code}\n\nEnter it in the application that asked you to log in.\n"
                "If another person sent you the link, close this page: the code gives them your account.\n"
            )
    return 404, "This login is unknown, used or expired. Begin again in your application.\n"


def app_only_tools(catalog: Catalog, caller: Caller, capabilities: Json) -> list[Tool]:
    """Return the tools that no model is shown, if the host has pages that may call them."""
    if not shows_apps(capabilities):
        return []
    hidden_tools = [tool for tool in catalog.tool_list if not is_visible_to("model", tool)]
    return [tool for tool in hidden_tools if catalog.offers(tool, caller)]


def with_page_addresses(catalog: Catalog, tools: list[Tool]) -> list[Tool]:
    """Return the tools with URIs for their pages that lead to their own servers, even if two use one URI."""
    if not catalog.upstreams:
        return tools
    return [_with_page_address(catalog, tool) for tool in tools]


def name_for_page(catalog: Catalog, name: str, capabilities: Json) -> str:
    """Return the name of the tool that a page calls. A page knows only its server's unprefixed names."""
    if name in catalog.tools or not shows_apps(capabilities):
        return name
    names = [
        entry.item.name
        for entry in catalog.tools.values()
        if entry.item.source_name == name
        and is_visible_to("app", entry.item)
        and any(map(page_of, entry.skill.tools.values()))
    ]
    return names[0] if len(names) == 1 else name


def _with_page_address(catalog: Catalog, tool: Tool) -> Tool:
    uri = page_of(tool)
    if uri is None or not tool.imported or tool.name not in catalog.tools:
        return tool
    address = catalog.addresses.address(catalog.tools[tool.name].skill, uri)
    return tool if address == uri else with_page(tool, address)


def _is_known(catalog: Catalog, method: str, params: Json, caller: Caller) -> bool:
    """Return whether the catalog has what a request names."""
    target = as_table(params.get("ref")) or params
    try:
        if method == "tools/call":
            catalog.toolset.route(str(params.get("name")), params.get("arguments") or {}, caller)
        elif method == "subscriptions/listen":
            uris = as_table(params.get("notifications")).get("resourceSubscriptions")
            for uri in as_sequence(uris or []):
                catalog.addresses.find(str(uri))
        elif "name" in target:
            return str(target["name"]) in catalog.prompts
        elif method == "completion/complete":
            catalog.addresses.named(str(target.get("uri")))
        else:
            catalog.addresses.find(str(target.get("uri")))
    except ToolError:
        return False
    return True
