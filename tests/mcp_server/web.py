"""Modern requests over HTTP, for a sync or an async httpx2 client."""

import support


def post(client, method, capabilities=None, *, meta=None, headers=None, path="/mcp", timeout=30, **params):
    routing = {"MCP-Protocol-Version": support.MODERN, "Mcp-Method": method}
    if name := params.get("name") or params.get("uri"):
        routing["Mcp-Name"] = name
    params["_meta"] = support.meta(capabilities, **(meta or {}))
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return client.post(path, json=message, headers=routing | (headers or {}), timeout=timeout)


def call(client, name, arguments=None, capabilities=None, **options):
    return post(client, "tools/call", capabilities, name=name, arguments=arguments, **options)


def text(response):
    return response.json()["result"]["content"][0]["text"]
