"""OpenTelemetry spans. Imported only where an SDK is configured. Arguments and results are never recorded."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from opentelemetry import context, propagate, trace

import ferrule
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.runtime.call import Call
from ferrule.runtime.pipeline import Executor, Steps

_tracer = trace.get_tracer("ferrule", ferrule.__version__)


@contextmanager
def continuing(meta: Json) -> Iterator[None]:
    """Go on with the trace that some `_meta` keys carry."""
    carrier = {key: value for key, value in meta.items() if isinstance(value, str)}
    token = context.attach(propagate.extract(carrier, context.get_current()))
    try:
        yield
    finally:
        context.detach(token)


@contextmanager
def span(name: str, kind: trace.SpanKind, attributes: Json) -> Iterator[trace.Span]:
    # An exception's own text is not masked, so it stays out.
    with _tracer.start_as_current_span(
        name, kind=kind, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        yield current


def flush() -> None:
    """For a forked process, which ends without the `atexit` call that SDKs rely on."""
    provider = trace.get_tracer_provider()
    if hasattr(provider, "force_flush"):
        provider.force_flush()


def fail(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


async def observe(inner: Executor, call: Call, steps: Steps) -> Result:
    """A span for each call. One that came over MCP has its request's, and gets no second."""
    if call.host.has_span and not call.parent:
        return await _described(trace.get_current_span(), call, inner(call, steps))
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.name}
    with span(f"execute_tool {call.name}", trace.SpanKind.INTERNAL, attributes) as current:
        return await _described(current, call, inner(call, steps))


async def _described(span: trace.Span, call: Call, outcome: Awaitable[Result]) -> Result:
    result = await outcome
    if call.was_judged:
        span.set_attribute("ferrule.verdict", call.verdict.effect)
    if result.is_error:
        fail(span, "tool_error")
    return result
