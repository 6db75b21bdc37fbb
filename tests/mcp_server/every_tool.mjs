// Calls every tool with an official TypeScript client, and prints the failures. Run: every_tool.mjs URL MODE
const [url, mode] = process.argv.slice(2);
const { Client } = await import(mode === "v1" ? "@modelcontextprotocol/sdk/client/index.js" : "@modelcontextprotocol/client");
const { StreamableHTTPClientTransport } = await import(
  mode === "v1" ? "@modelcontextprotocol/sdk/client/streamableHttp.js" : "@modelcontextprotocol/client"
);
const client = new Client({ name: "test", version: "1" }, mode === "v1" ? {} : { versionNegotiation: { mode } });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const { tools } = await client.listTools();
const failures = {};
for (const { name } of tools) {
  const params = { name, arguments: {} };
  const result = await client.callTool(params).catch((error) => ({ isError: true, content: error.message }));
  if (result.isError) failures[name] = result.content;
}
console.log(JSON.stringify({ promised: tools.filter((tool) => tool.outputSchema).length, failures }));
await client.close();
