"""The web skill fetches URLs, and needs approval for each host."""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, json

from ferrule import Context, Image, Result, Skill, Subject, Tool, ToolError, Verdict, ask
from ferrule.system.threads import in_thread

if TYPE_CHECKING:
    from ferrule.builtin.web.transfer import Page

DEFAULT_CHARACTERS = 40_000
MAX_REDIRECTS = 10
TIMEOUT_SECONDS = 30


def skill() -> Skill:
    web = Skill("web", "Fetch pages and data from the web.")
    tool = Tool.from_function(
        web_fetch,
        read_only=lambda arguments: not arguments.get("save_to"),
        open_world=True,
        untrusted=True,
        subject=_host,
        permission=_permission,
        describe=lambda arguments: f"fetch {arguments['url']}",
        timeout=TIMEOUT_SECONDS,
    )
    web.add(tool.replace(value_schema={"type": "string"}))
    return web


async def web_fetch(
    ctx: Context,
    url: Annotated[str, Meta(max_length=8192)],
    offset: Annotated[int, Meta(ge=0)] = 0,
    limit: Annotated[int, Meta(ge=1)] | None = None,
    raw: bool = False,
    page: Annotated[int, Meta(ge=1)] = 1,
    encoding: str | None = None,
    save_to: str | None = None,
    overwrite: bool = False,
) -> Result:
    """Fetch a URL. Web pages, PDF and Office files come back as Markdown; JSON, text and images as they are.

    Args:
        url: An http or https URL.
        offset: The character to start at, to read on in a long page.
        limit: The most characters to return. By default 40000, or all in a script.
        raw: Return a page's HTML, not Markdown.
        page: The first page of a document to show.
        encoding: Such as cp1251, if the text comes out garbled.
        save_to: Save the body as it is, to this file of the workspace, and return only its size.
        overwrite: Replace the file at `save_to`, if there is one.
    """
    from ferrule.builtin.web import addresses, pages

    if save_to:
        return await _download(url, save_to, overwrite, ctx)
    if limit is None and not ctx.in_script:
        limit = DEFAULT_CHARACTERS
    # A page is cached while it is read in parts, since it might change between two fetches.
    unfinished_pages = ctx.records("page")
    key = f"{raw} {page} {encoding} {url}"
    if ctx.in_script:  # A script gets more of a document than a model does.
        key += " script"
    cached = await unfinished_pages.get(key)
    is_from_cache = False
    if cached and offset:
        origin, content = json.decode(cached)
        is_from_cache = True
    else:
        fetched, content = await _read(url, raw, page, encoding, ctx)
        origin = addresses.parse(fetched.url).host
        if not isinstance(content, str):
            return Result(content, value=fetched.data, is_error=fetched.failed, origin=origin)
        if fetched.failed or not content:
            text = f"{fetched.status}\n{content[: limit or DEFAULT_CHARACTERS]}".strip()
            value = None if fetched.failed else ""
            return Result(text, value=value, is_error=fetched.failed, origin=origin)
    end = len(content) if limit is None else offset + limit
    if end >= len(content) and cached:
        await unfinished_pages.put(key, "")
    elif end < len(content) and not is_from_cache:
        await unfinished_pages.put(key, json.encode([origin, content]).decode())
    value = content[offset:end] if ctx.in_script else content
    return Result(pages.window(content, offset, end), value=value, origin=origin)


async def _read(
    url: str, raw: bool, page: int, encoding: str | None, ctx: Context
) -> tuple["Page", str | Image]:
    """Return a response and its readable form. A document is kept until its last page has been shown.

    Only a page after the one that the document was fetched for comes from the kept copy.
    """
    from ferrule.builtin.web import pages, transfer

    unfinished_documents = ctx.records("document")
    key = f"{ctx.in_script} {url}"  # A script's fetch must not end the model's reading.
    kept = None
    if record := await unfinished_documents.get(key):
        fetched_for, kept = json.decode(record, type=tuple[int, transfer.Page])
        if page <= fetched_for:
            kept = None
            await unfinished_documents.put(key, "")
    fetched = kept or await _follow(url, ctx)
    content = await in_thread(pages.readable, fetched, raw, page, encoding, ctx)
    has_more = pages.has_more_pages(fetched, content)
    if has_more and not kept:
        await unfinished_documents.put(key, json.encode([page, fetched]).decode())
    elif kept and not has_more:
        await unfinished_documents.put(key, "")
    return fetched, content


async def _download(url: str, path: str, overwrite: bool, ctx: Context) -> Result:
    from ferrule.builtin.web import addresses, saving

    place = await saving.authorize(path, url, overwrite, ctx)
    page = await _follow(url, ctx)
    origin = addresses.parse(page.url).host
    if page.failed:
        return Result(f"{page.status}. Nothing was saved.", is_error=True, origin=origin)
    await in_thread(saving.save, place, path, page.data, overwrite, ctx)
    media_type = page.content_type.partition(";")[0][:100] or "data"
    return Result(f"Saved {len(page.data):,} bytes of {media_type} as {place.name}.", origin=origin)


async def _follow(url: str, ctx: Context) -> "Page":
    """Fetch a URL, following redirects, and return the final page.

    A redirect is authorized again if it leads to a new host or port, or newly matches a deny or ask rule.
    """
    from ferrule.builtin.web import addresses, transfer

    target = addresses.parse(url)
    authorized_hosts = {target.netloc}
    unmatched_rules = [rule for rule in ctx.rules() if not rule.matches(addresses.subject(target))]
    for _ in range(MAX_REDIRECTS + 1):
        page = await transfer.get(target, ctx.rules())
        if page.location is None:
            return page
        target = addresses.parse(page.location, target)
        is_restricted = any(
            rule.restricts and rule.matches(addresses.subject(target)) for rule in unmatched_rules
        )
        if target.netloc not in authorized_hosts or is_restricted:
            try:
                await ctx.authorize({"url": str(target)})
            except ToolError as error:
                raise type(error)(f"The page redirects to {target}. {error}") from None
            authorized_hosts.add(target.netloc)
    raise ToolError(f"{url} redirects more than {MAX_REDIRECTS} times.")


def _host(arguments: dict[str, Any], ctx: Context) -> Subject:
    from ferrule.builtin.web import addresses

    return addresses.subject(addresses.parse(arguments["url"]))


def _permission(arguments: dict[str, Any], ctx: Context) -> Verdict:
    from ferrule.builtin.web import addresses

    # A DNS lookup already leaks data to the domain's owner, so it waits until the call is approved.
    url = addresses.parse(arguments["url"])
    addresses.require_public(url, addresses.literal_addresses(url), ctx.rules())
    return ask(f"no rule allows the host {addresses.subject(url).text}")
