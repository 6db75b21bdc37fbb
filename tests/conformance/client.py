"""The client that the official suite drives: `mcp_server(url)` in a runtime, using all that is offered.

It plays the user too. Its browser follows the login's redirects, and it accepts every form as it stands.
"""

import asyncio
import json
import os
import sys
import tempfile
import urllib.request
import webbrowser

import ferrule
from ferrule import Policy, Runtime, ToolError

SAMPLES = {"string": "sample", "integer": 2, "number": 3, "boolean": True, "object": {}, "array": []}
METADATA_DOCUMENT = "https://conformance-test.local/client-metadata.json"


class Browser(webbrowser.BaseBrowser):
    def open(self, url, new=0, autoraise=True):
        urllib.request.urlopen(url).close()
        return True


def oauth_settings(url, scenario, context):
    """What the suite tells a user to configure."""
    if not scenario.startswith("auth/"):
        return None
    settings = {key: context[key] for key in ("client_id", "client_secret", "issuer") if key in context}
    if "client-credentials" in scenario:
        metadata = url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
        with urllib.request.urlopen(metadata) as response:
            settings |= {
                "grant": "client_credentials",
                "issuer": json.load(response)["authorization_servers"][0],
            }
    return settings or {"client_metadata_url": METADATA_DOCUMENT}


def sample_arguments(tool, skill):
    """A tool that takes a `schema` is given that of the first tool, as it was imported."""
    fields = tool.schema.get("properties", {})
    arguments = {
        name: SAMPLES[fields[name].get("type", "object")] for name in tool.schema.get("required", ())
    }
    return arguments | ({"schema": next(iter(skill.tools.values())).schema} if "schema" in fields else {})


async def main(url):
    webbrowser.register("user", None, Browser(), preferred=True)
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    oauth = oauth_settings(url, os.environ["MCP_CONFORMANCE_SCENARIO"], context)
    skill = ferrule.mcp_server("suite", url=url, oauth=oauth, wait=100)
    async with Runtime(skill, policy=Policy("bypass")) as runtime:
        if skill.failure:
            return skill.failure
        session = runtime.session(answer=lambda question: {})
        calls = [(f"suite__{call['name']}", call["arguments"]) for call in context.get("toolCalls", ())]
        every_tool = [(name, sample_arguments(tool, skill)) for name, tool in skill.tools.items()]
        print(await session.run(calls or every_tool))
        try:
            print([await session.read(uri) for uri in skill.resources])
            print([await session.prompt(name) for name in skill.prompts])
        except ToolError as error:
            return str(error)
    return None


if __name__ == "__main__":
    # Scenarios reuse ports, so a token kept from one would log the client in to another.
    with tempfile.TemporaryDirectory() as os.environ["XDG_DATA_HOME"]:
        sys.exit(asyncio.run(main(sys.argv[-1])))
