"""The official client suite covers the flows. These cover what a user of the command meets."""

import json
import os
import shlex
import socket
import sys
from pathlib import Path

import httpx2
import pytest
from gateway.upstream import SERVERS, lines, listening, patient_source
from support import ferrule

from ferrule import SetupError, mcp_server

BROWSER = "import sys, urllib.request as web; print(1, file=open(sys.argv[1], 'a')); web.urlopen(sys.argv[2])"


def test_one_login_in_the_browser_is_kept_for_its_owner_alone(tmp_path):
    env = os.environ | {
        "BROWSER": shlex.join([sys.executable, "-c", BROWSER, str(tmp_path / "visits"), "%s"])
    }
    with listening(sys.executable, SERVERS / "on_python.py", "fastmcp", "oauth") as origin:
        source = patient_source(tmp_path, "up", url=f"{origin}/mcp")
        called = ferrule("call", source, "up__add", "a=2", "b=3", "--json", env=env)
        assert json.loads(called.stdout)["structuredContent"] == {"total": 5}, called.stderr
        listed = ferrule("list", source, env=env)
    assert "private" in listed.stdout and listed.stderr == ""
    assert len(lines(tmp_path / "visits")) == 1
    folder = Path(os.environ["XDG_DATA_HOME"], "ferrule", "oauth")
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_a_registered_client_logs_in_by_its_id_alone_as_hosts_configure_it(tmp_path):
    env = os.environ | {
        "BROWSER": shlex.join([sys.executable, "-c", BROWSER, str(tmp_path / "visits"), "%s"])
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        redirect_uri = f"http://127.0.0.1:{probe.getsockname()[1]}/callback"
    with listening(sys.executable, SERVERS / "on_python.py", "fastmcp", "oauth") as origin:
        client = {"redirect_uris": [redirect_uri], "token_endpoint_auth_method": "none"}
        client_id = httpx2.post(f"{origin}/register", json=client, trust_env=False).json()["client_id"]
        oauth = {"client_id": client_id, "redirect_uri": redirect_uri}
        source = patient_source(tmp_path, "up", url=f"{origin}/mcp", oauth=oauth)
        for _ in range(2):
            called = ferrule("call", source, "up__add", "a=2", "b=3", env=env)
            assert '"total":5' in called.stdout, called.stderr
    assert len(lines(tmp_path / "visits")) == 1
    store = Path(os.environ["XDG_DATA_HOME"], "ferrule", "oauth", "oauth.sqlite3")
    assert client_id.encode() in store.read_bytes()


@pytest.mark.parametrize(
    ("oauth", "problem"),
    [
        ({"client_ib": "x"}, "Did you mean 'client_id'"),
        ({"grant": "password"}, "grant"),
        ({"grant": "client_credentials"}, "need client_id, client_secret and issuer"),
        ({"client_id": "x", "client_secret": "hunter2-y"}, "needs issuer"),
        ({"client_secret": "hunter2-y"}, "needs client_id"),
        ({"client_metadata_url": "ftp://x"}, "must be HTTPS"),
        ("yes", "Expected `object`"),
    ],
)
def test_bad_settings_are_named(oauth, problem):
    with pytest.raises(SetupError, match=problem):
        mcp_server("up", url="http://127.0.0.1/mcp", oauth=oauth)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"\.\[oauth\]"):
        mcp_server("up", url="http://127.0.0.1/mcp", oauth=True)
