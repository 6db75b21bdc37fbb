"""Serve sources over MCP: on stdio, or with --http on Streamable HTTP."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ferrule.cli.options import DONE, add_service, add_sources, build_runtime
from ferrule.core.errors import SetupError
from ferrule.mcp.server import streams
from ferrule.serving import serve

if TYPE_CHECKING:
    from ferrule.mcp.server.http.auth import Auth


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument(
        "--search", action="store_true", help="list a way to search the tools, and not the tools"
    )
    parser.add_argument("--code", action="store_true", help="list a way to call the tools from a script")
    parser.add_argument("--ranking", choices=["lexical", "semantic"], help="default: semantic if installed")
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
    http.add_argument("--audience", metavar="URL", help="this server's public URL, which tokens must name")
    http.add_argument("--scope", action="append", default=[], help="a scope that every OAuth token must have")
    http.add_argument("--host", action="append", default=[], metavar="NAME", help="a Host header to accept")
    http.add_argument("--origin", action="append", default=[], metavar="URL", help="a web origin to accept")


def run(options: Namespace) -> int:
    if options.http is None:
        streams.claim()  # Before any source is imported, since it may print.
    auth = _auth(options) if options.http else None
    serve(
        build_runtime(options, search=options.ranking or options.search, code=options.code),
        run_tasks=not options.queue_only,
        http=options.http,
        auth=auth,
        hosts=options.host,
        origins=options.origin,
        workers=options.workers,
    )
    return DONE


def _auth(options: Namespace) -> "Auth | None":
    from ferrule.mcp.server.http.auth import OAuth, Tokens

    if options.issuer or options.audience or options.scope:
        if options.token or not (options.issuer and options.audience):
            raise SetupError("OAuth takes both --issuer and --audience, and no --token.")
        return OAuth(options.issuer, options.audience, scopes=options.scope)
    return Tokens.from_text(",".join(options.token or ()))
