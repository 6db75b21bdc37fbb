"""Whether OpenTelemetry is in use. Until a program configures an SDK, none of it is imported."""

import sys

from ferrule.core.data import Json


def is_on() -> bool:
    if "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def trace_meta() -> Json:
    """The `_meta` keys that carry the current trace to another process."""
    carrier: Json = {}
    if "ferrule.ext.tracing" in sys.modules:
        from opentelemetry.propagate import inject

        inject(carrier)
    return carrier
