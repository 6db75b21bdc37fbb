"""Make OpenTelemetry spans for requests and calls. Spans hold no arguments, results or error text."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, propagate, trace

import ferrule
from ferrule.core.data import Json
from ferrule.core.masking import mask
from ferrule.core.result import Result
from ferrule.mcp.protocol.messages import MODERN
from ferrule.mcp.server.request import Method, Request
from ferrule.runtime.call import Call, CallNext

_tracer = trace.get_tracer("ferrule", ferrule.__version__)
_NAME_ATTRIBUTES = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}


async def trace_request(request: Request, method: Method) -> Json:
    """Give an MCP request a span, named as OpenTelemetry's conventions for MCP say."""
    name = request.method
    attributes = {"mcp.method.name": request.method, "jsonrpc.request.id": str(request.id)}
    version = MODERN if request.modern else request.connection.version
    if version:
        attributes["mcp.protocol.version"] = version
    if request.session.id.startswith("session:"):
        attributes["mcp.session.id"] = request.session.id.removeprefix("session:")
    if request.method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"
    uri = request.params.get("uri")
    if isinstance(uri, str):
        attributes["mcp.resource.uri"] = mask(uri[:2000])
    target = request.params.get("name")
    if request.method in _NAME_ATTRIBUTES and isinstance(target, str):
        attributes[_NAME_ATTRIBUTES[request.method]] = target[:100]
        name += f" {target[:100]}"
    with continue_trace(request.meta), _span(name, trace.SpanKind.SERVER, attributes) as span:
        try:
            return await method(request)
        except Exception as error:
            failure = request.protocol_error(error)
            span.set_attribute("rpc.response.status_code", str(failure.code))
            _set_error(span, str(failure.code))
            raise failure from None


async def trace_call(call: Call, call_next: CallNext) -> Result:
    """Give a call a span, unless it comes from an MCP request, whose span it shares."""
    if isinstance(call.client, Request) and call.parent is None:
        return await _run_in_span(trace.get_current_span(), call, call_next)
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.name}
    with _span(f"execute_tool {call.name}", trace.SpanKind.INTERNAL, attributes) as span:
        return await _run_in_span(span, call, call_next)


@contextmanager
def continue_trace(meta: Json) -> Iterator[None]:
    """Continue the trace that the keys of a `_meta` carry."""
    carrier = {key: value for key, value in meta.items() if isinstance(value, str)}
    token = context.attach(propagate.extract(carrier, context.get_current()))
    try:
        yield
    finally:
        context.detach(token)


def flush_spans() -> None:
    """Export the spans now. A forked process ends without the `atexit` call that SDKs rely on."""
    provider = trace.get_tracer_provider()
    if hasattr(provider, "force_flush"):
        provider.force_flush()


async def _run_in_span(span: trace.Span, call: Call, call_next: CallNext) -> Result:
    result = await call_next(call)
    if call.record.verdict:
        span.set_attribute("ferrule.verdict", call.record.verdict.effect)
    if result.is_error:
        _set_error(span, "tool_error")
    return result


@contextmanager
def _span(name: str, kind: trace.SpanKind, attributes: Json) -> Iterator[trace.Span]:
    # An exception's own text is not masked, so it stays out.
    with _tracer.start_as_current_span(
        name, kind=kind, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        yield span


def _set_error(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)
