// on_python.py's server on the TypeScript SDK. With an argument it serves HTTP, and prints the port.
import { McpServer, ResourceTemplate, createMcpHandler } from "@modelcontextprotocol/server";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { createServer } from "node:http";
import { z } from "zod";

function build() {
  const server = new McpServer({ name: "sample", version: "1" });
  const add = {
    description: "Add two integers.",
    inputSchema: z.object({ a: z.int(), b: z.int() }),
    outputSchema: z.object({ total: z.int() }),
    annotations: { readOnlyHint: true, title: "Add" },
  };
  server.registerTool("add", add, async ({ a, b }, { mcpReq }) => {
    const params = { progressToken: mcpReq._meta.progressToken, progress: 1, total: 2, message: "halfway" };
    await mcpReq.notify({ method: "notifications/progress", params });
    return { content: [{ type: "text", text: String(a + b) }], structuredContent: { total: a + b } };
  });
  server.registerTool("fail", {}, () => {
    throw new Error("the ledger is closed");
  });
  server.registerResource("note", new ResourceTemplate("notes://{title}", {}), {}, (uri, { title }) => ({
    contents: [{ uri: uri.href, text: `the note ${title}` }],
  }));
  server.registerPrompt("greet", { argsSchema: z.object({ name: z.string() }) }, ({ name }) => ({
    messages: [{ role: "user", content: { type: "text", text: `Greet ${name}.` } }],
  }));
  return server;
}

if (process.argv[2]) {
  const listener = createServer(toNodeHandler(createMcpHandler(build)));
  listener.listen(0, "127.0.0.1", () => console.log(listener.address().port));
} else {
  serveStdio(build);
}
