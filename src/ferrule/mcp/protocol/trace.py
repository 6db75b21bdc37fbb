"""Carry trace context in `_meta`. OpenTelemetry is not imported unless the program has imported it."""

import sys

from ferrule.core.data import Json


def is_tracing_on() -> bool:
    """Return whether the program has configured an OpenTelemetry SDK."""
    if "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def trace_meta() -> Json:
    """Return the `_meta` keys that carry the current trace to another process."""
    carrier: Json = {}
    if is_tracing_on():
        from opentelemetry.propagate import inject

        inject(carrier)
    return carrier
