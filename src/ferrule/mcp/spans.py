"""A span for each request, named as OpenTelemetry's conventions for MCP say."""

from opentelemetry.trace import SpanKind

from ferrule.core.data import Json
from ferrule.core.masking import mask
from ferrule.mcp.protocol.messages import MODERN
from ferrule.mcp.server.methods import Method
from ferrule.mcp.server.request import Request
from ferrule.runtime import spans

_NAME_ATTRIBUTES = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}


async def traced(method: Method, request: Request) -> Json:
    attributes = {"mcp.method.name": request.method, "jsonrpc.request.id": str(request.id)}
    if version := MODERN if request.modern else request.peer.version:
        attributes["mcp.protocol.version"] = version
    if request.session.id.startswith("session:"):
        attributes["mcp.session.id"] = request.session.id.removeprefix("session:")
    if request.method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"
    if isinstance(uri := request.params.get("uri"), str):
        attributes["mcp.resource.uri"] = mask(uri[:2000])
    name = request.method
    if name in _NAME_ATTRIBUTES and isinstance(target := request.params.get("name"), str):
        attributes[_NAME_ATTRIBUTES[name]] = target[:100]
        name += f" {target[:100]}"
    with spans.continuing(request.meta), spans.span(name, SpanKind.SERVER, attributes) as span:
        try:
            return await method(request)
        except Exception as error:
            failure = request.protocol_error(error)
            span.set_attribute("rpc.response.status_code", str(failure.code))
            spans.fail(span, str(failure.code))
            raise failure from None
