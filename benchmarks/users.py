"""HTTP calls per second with JWT auth and ten rules by role, beside FastMCP; and 100 reloads under load.

Everything runs on loopback, in temporary folders.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import wire

HERE = Path(__file__).parent
SECONDS, CALLERS, RELOADS, CONNECTIONS = 2, 32, 100, 8
RULES = [f"add by role:team-{number}" for number in range(10)]
PEER = """
import os, sys
os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"
sys.path.append(sys.argv[1])
from fastmcp import FastMCP
from fastmcp.server.auth.providers.jwt import JWTVerifier
from workload import add
issuer, audience, port = sys.argv[2:]
server = FastMCP("workload", auth=JWTVerifier(jwks_uri=f"{issuer}/keys", issuer=issuer, audience=audience))
server.tool(add)
server.run("http", host="127.0.0.1", port=int(port), json_response=True, show_banner=False, log_level="error")
"""


def send_tokens(tokens: list[str]) -> None:
    """Have each of the load generator's connections send a token of its own."""
    post = wire.Http.post

    def post_with_token(connection: wire.Http, body: bytes, routing: str = "") -> None:
        token = tokens[connection.socket.fileno() % len(tokens)]
        post(connection, body, f"{routing}Authorization: Bearer {token}\r\n")

    wire.Http.post = post_with_token


def calls_per_second(*command: str) -> float:
    wire.SECONDS = SECONDS
    return wire.http_figures(list(command), False, lambda name: name == "http_calls_per_s")[
        "http_calls_per_s"
    ]


def write_config(path: Path, auth: str, version: int) -> None:
    """Each version has other rules and tokens, and every tenth another command line for the upstream."""
    command = [sys.executable, str(HERE.parent / "tests/service/upstream.py"), str(version // 10)]
    draft = path.with_suffix(".new")
    draft.write_text(
        f"{auth}tokens.ci = 'token-{version}'\n"
        f"[policy]\nrequire = {json.dumps(RULES)}\ndeny = ['add by user-{-version}-x']\n"
        f"[skills.local]\nsource = {json.dumps(str(HERE / 'server.py'))}\n"
        f"[skills.up]\ncommand = {json.dumps(command)}\nshared = true\n"
    )
    draft.replace(path)


def reload_under_load(server, config: Path, auth: str) -> tuple[int, int]:
    """Return how many calls were made, and how many of them failed."""
    from support import until

    is_over = threading.Event()

    def keep_calling(number: int) -> list[bool]:
        connection = wire.Http(urlsplit(server.url).port, False)
        successes = []
        while not is_over.is_set():
            case = (
                wire.sum_case("add") if number % 2 else ("up__pid", {}, lambda result: not result["isError"])
            )
            routing = f"Mcp-Method: tools/call\r\nMcp-Name: {case[0]}\r\n"
            connection.post(wire.call(len(successes), case, False), routing)
            result = json.loads(connection.receive()).get("result")
            successes.append(bool(result and case[2](result)))
            time.sleep(0.002)
        return successes

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        callers = [pool.submit(keep_calling, number) for number in range(CONNECTIONS)]
        try:
            for version in range(1, RELOADS + 1):
                write_config(config, auth, version)
                server.send_signal(signal.SIGHUP)
                until(lambda count=version: "".join(server.log).count("is reloaded") == count, 30)
        finally:
            is_over.set()
    successes = [success for caller in callers for success in caller.result()]
    return len(successes), successes.count(False)


def main() -> None:
    sys.path.append(str(HERE.parent / "tests"))
    from mcp_server.issuer import AUDIENCE, running_issuer
    from support import serving

    with running_issuer() as issuer, tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = os.environ["XDG_DATA_HOME"] = os.environ["XDG_CACHE_HOME"] = folder
        send_tokens([issuer.token(sub=f"user-{n}", roles=[f"team-{n % 10}"]) for n in range(CALLERS)])
        flags = ["--issuer", issuer.url, "--audience", AUDIENCE, *(f"--require={rule}" for rule in RULES)]
        serve = sys.executable, "-m", "ferrule", "serve", str(HERE / "server.py"), "--http", "{port}"
        ours = calls_per_second(*serve, *flags)
        theirs = calls_per_second(sys.executable, "-c", PEER, str(HERE), issuer.url, AUDIENCE, "{port}")
        ratio = f"{ours / theirs:.1f}x (aim: 4x)"
        print(f"HTTP calls/s with JWTs: Ferrule {ours:.0f}, FastMCP {theirs:.0f}: {ratio}")

        config = Path(folder, "ferrule.toml")
        auth = f"[auth]\nissuer = '{issuer.url}'\naudience = '{AUDIENCE}'\n"
        write_config(config, auth, 0)
        with serving(config) as server:
            calls, failures = reload_under_load(server, config, auth)
        print(f"{RELOADS} reloads under load: {failures} of {calls} calls failed (aim: 0)")


if __name__ == "__main__":
    main()
