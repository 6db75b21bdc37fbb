"""Open a page on which to answer approvals, see the sources and recent calls, and try a tool."""

import signal
import socket
import sys
import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial

from ferrule.assembly import Runtime
from ferrule.cli.options import DONE, add_service, add_sources, build_runtime
from ferrule.core.errors import SetupError
from ferrule.ext.console.standalone import serve_console
from ferrule.system import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    add_service(parser)
    parser.add_argument("--port", type=int, default=0, help="a port of 127.0.0.1 (default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the login link")


def run(options: Namespace) -> int:
    runtime = build_runtime(options)
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on port {options.port}: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, suppress(KeyboardInterrupt):
        loop.run(_serve(runtime, listener, opens_browser=not options.no_browser))
    return DONE


async def _serve(runtime: Runtime, listener: socket.socket, opens_browser: bool) -> None:
    async with runtime:
        await serve_console(runtime, runtime.audit_path, listener, partial(_announce, opens_browser))


def _announce(opens_browser: bool, link: str) -> None:
    print(f"Console: {link}\nThe link works once. Press Ctrl-C to stop.", file=sys.stderr, flush=True)
    if opens_browser:  # A browser in a terminal would not return until it was closed.
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
