"""Serve sources over MCP: on stdio, or with --http on Streamable HTTP."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from ferrule.cli.options import DONE, add_service, add_sources, build_runtime
from ferrule.cli.reloading import ReloadableSources
from ferrule.core.errors import SetupError
from ferrule.core.masking import log
from ferrule.mcp.server import streams
from ferrule.mcp.server.sighup import hold_sighup
from ferrule.serving import serve
from ferrule.sources.load import Loaded


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument(
        "--search", action="store_true", help="list a way to search the tools, and not the tools"
    )
    parser.add_argument("--code", action="store_true", help="list a way to call the tools from a script")
    parser.add_argument("--ranking", choices=["lexical", "semantic"], help="default: semantic if installed")
    parser.add_argument("--reload", action="store_true", help="reload Python files and configs that change")
    add_service(parser)
    parser.add_argument("--queue-only", action="store_true", help="leave tasks for `ferrule worker` to run")
    http = parser.add_argument_group("HTTP")
    http.add_argument("--http", metavar="[HOST:]PORT", help="listen here (default host: 127.0.0.1)")
    http.add_argument(
        "--token",
        action="append",
        metavar="[CALLER:]TOKEN",
        help="a bearer token; or set FERRULE_TOKEN to a list",
    )
    http.add_argument("--workers", type=int, default=1, metavar="N", help="processes that share the port")
    http.add_argument("--issuer", metavar="URL", help="accept OAuth tokens from this issuer")
    http.add_argument("--audience", metavar="TEXT", help="what a token's `aud` must be")
    http.add_argument("--resource", metavar="URL", help="this server's public URL, if the audience is not")
    http.add_argument("--scope", action="append", default=[], help="a scope that every OAuth token must have")
    http.add_argument("--host", action="append", default=[], metavar="NAME", help="a Host header to accept")
    http.add_argument("--origin", action="append", default=[], metavar="URL", help="a web origin to accept")


def run(options: Namespace) -> int:
    if options.http is None:
        streams.claim()  # This comes before any source is imported, since a source may print.
    else:
        hold_sighup()
    sources = ReloadableSources(options, watch=options.reload)
    loaded = sources.load()
    runtime = build_runtime(options, loaded, search=options.ranking or options.search, code=options.code)
    auth = _auth(options, loaded) if options.http else None
    has_login = options.http and (auth or any(skill.auth for skill in loaded.skills))
    if runtime.catalog.policy.names_callers and not has_login:
        log.warning("Some rules name callers with `by`, but nobody can log in: every caller is `local`.")
    serve(
        runtime,
        run_tasks=not options.queue_only,
        http=options.http,
        auth=auth,
        hosts=options.host,
        origins=options.origin,
        workers=options.workers,
        reload=sources.for_runtime(runtime, partial(_auth, options) if options.http else None),
    )
    return DONE


def _auth(options: Namespace, loaded: Loaded) -> list[Any] | None:
    """Return the login methods that the config and the flags give. A caller may use any of them."""
    from ferrule.cli.logins import login_methods
    from ferrule.sources.auth_table import oauth_for

    methods = login_methods(loaded, options.token or ())
    if options.scope or any(
        flag is not None for flag in (options.issuer, options.audience, options.resource)
    ):
        if not (options.issuer and options.audience):
            raise SetupError("OAuth takes both --issuer and --audience.")
        methods.append(oauth_for(options.issuer, options.audience, options.resource, tuple(options.scope)))
    return methods or None
