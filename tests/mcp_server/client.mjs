// Drives a server with the official TypeScript client, and prints what it saw. Run: client.mjs URL MODE
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, mode] = process.argv.slice(2);
const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode } };
const client = new Client({ name: "test", version: "1" }, options);
client.setRequestHandler("elicitation/create", async () => ({ action: "accept", content: { allow: "once" } }));
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
await client.listTools();
const seen = {
  version: client.getNegotiatedProtocolVersion(),
  sum: (await client.callTool({ name: "add", arguments: { a: 2 } })).structuredContent.result,
  approved: (await client.callTool({ name: "delete", arguments: { title: "a" } })).content[0].text,
  note: (await client.readResource({ uri: "notes://plan" })).contents[0].text,
};
console.log(JSON.stringify(seen));
await client.close();
