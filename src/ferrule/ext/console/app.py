"""Serve the console's HTTP routes: one page, its two static files, and a fragment of HTML for each view."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from minijinja import Environment

from ferrule.core.data import Json, preview, without_surrogates
from ferrule.core.errors import ToolError
from ferrule.core.masking import mask
from ferrule.ext.console.calls import RecentCalls
from ferrule.ext.console.login import Identify, Logins
from ferrule.ext.console.views import Form, Views
from ferrule.mcp.server.http.exchange import Exchange, HttpError, Scope
from ferrule.runtime.approval_prompt import printable
from ferrule.runtime.runtime import BaseRuntime

PATH = "/console"
_PACKAGE = files("ferrule.ext.console")
_STATIC_TYPES = {"/console.js": "text/javascript", "/console.css": "text/css"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-frame-options", b"DENY"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_ROUTES: dict[tuple[str, str], tuple[Callable[[Views, Form], Awaitable[Json]], str]] = {
    ("GET", "/approvals"): (Views.approvals, "approvals.html"),
    ("POST", "/answer"): (Views.answer, "message.html"),
    ("POST", "/revoke"): (Views.revoke, "message.html"),
    ("GET", "/sources"): (Views.sources, "sources.html"),
    ("GET", "/calls"): (Views.calls, "calls.html"),
    ("GET", "/try"): (Views.try_tool, "try.html"),
    ("POST", "/verdict"): (Views.verdict, "verdict.html"),
    ("POST", "/run"): (Views.run, "result.html"),
}


class Console:
    """A Console answers the requests under `PATH` for an open runtime."""

    def __init__(self, runtime: BaseRuntime, audit_path: str | None) -> None:
        self.logins = Logins(runtime)
        self._runtime = runtime
        self._recent_calls = RecentCalls(runtime, audit_path)
        self._templates = Environment(
            loader=lambda name: (_PACKAGE / "templates" / name).read_text("utf-8"),
            auto_escape_callback=lambda name: "html",
            filters={"printable": printable, "preview": preview, "pretty": _pretty, "iso": _iso_time},
        )

    async def handle(self, scope: Scope, exchange: Exchange, identify: Identify | None = None) -> None:
        """Answer a request. With `identify`, the server's callers can log in with their own tokens."""
        try:
            status = 200
            content_type, body = await self._route(scope, exchange, identify)
        except (HttpError, ToolError) as error:
            status = error.status if isinstance(error, HttpError) else 400
            content_type, body = "text/plain", mask(str(error))
        headers = [(b"content-type", f"{content_type}; charset=utf-8".encode()), *_HEADERS]
        await exchange.respond_with_bytes(status, without_surrogates(body).encode(), headers)

    async def _route(self, scope: Scope, exchange: Exchange, identify: Identify | None) -> tuple[str, str]:
        """Return the content type and the body of the response."""
        method = scope["method"]
        base = scope.get("root_path", "") + PATH
        path = scope["path"].removeprefix(scope.get("root_path", "")).removeprefix(PATH).rstrip("/")
        if method == "GET" and not path:
            return self._render("page.html", {"base": base, "takes_tokens": bool(identify)})
        if method == "GET" and path in _STATIC_TYPES:
            return _STATIC_TYPES[path], (_PACKAGE / "static" / path[1:]).read_text("utf-8")
        # Another site's page cannot add a header without a preflight, and none is ever allowed.
        if b"x-ferrule-console" not in exchange.headers:
            raise HttpError(403, "Only the console's own page can use this address.")
        if (method, path) == ("POST", "/link"):
            await self.logins.print_link(_page_url(scope, base))
            return "text/plain", "A link has been printed where this server runs."
        if (method, path) == ("POST", "/login"):
            form = await _read_form(scope, exchange)
            return "text/plain", await self.logins.redeem(form.get("code", ""))
        token = exchange.headers.get(b"authorization", b"").decode("latin-1").removeprefix("Bearer").strip()
        viewer = await self.logins.viewer(token, identify)
        self._recent_calls.start_recording()
        if (method, path) not in _ROUTES:
            raise HttpError(404, "The console has no such view.")
        view, template = _ROUTES[method, path]
        views = Views(self._runtime, self._recent_calls, viewer)
        return self._render(template, await view(views, await _read_form(scope, exchange)))

    def _render(self, template: str, values: Json) -> tuple[str, str]:
        return "text/html", self._templates.render_template(template, **values)


async def _read_form(scope: Scope, exchange: Exchange) -> Form:
    encoded = await exchange.read_body() if scope["method"] == "POST" else scope.get("query_string", b"")
    return dict(parse_qsl(encoded.decode(errors="replace"), keep_blank_values=True))


def _page_url(scope: Scope, base: str) -> str:
    """Return the page's URL at the socket's own address, since the Host header can be forged."""
    host, port = scope.get("server") or ("localhost", None)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}{base}" if port else base


def _pretty(data: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(data)).decode()


def _iso_time(time: datetime | float) -> str:
    if not isinstance(time, datetime):
        time = datetime.fromtimestamp(time, UTC)
    return time.isoformat(timespec="seconds")
