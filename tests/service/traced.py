"""A source that configures OpenTelemetry, and appends each span to the file `spans` in the current folder."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from ferrule import Context, Skill

skill = Skill("traced")
provider = TracerProvider()
exporter = ConsoleSpanExporter(
    out=open("spans", "a"),  # noqa: SIM115
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider.add_span_processor(BatchSpanProcessor(exporter))
trace.set_tracer_provider(provider)


@skill.tool(read_only=True)
def inner():
    raise RuntimeError("hunter2")


@skill.tool(read_only=True, task=True)
async def outer(ctx: Context):
    return (await ctx.call("inner")).is_error
