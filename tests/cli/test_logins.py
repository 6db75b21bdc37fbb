"""The logins that flags, variables and configs give to `serve`, `check` and `explain`."""

import json
import os

import pytest
from service.clients import Conversation, text
from support import ferrule, serving

pytestmark = pytest.mark.slow
WHO = """
import ferrule
skill = ferrule.Skill("me")

@skill.tool(read_only=True)
def show_caller(ctx: ferrule.Context) -> str:
    "Return the id under which the server knows you."
    return ctx.caller.id
"""


@pytest.fixture
def configure(tmp_path):
    def configure(tables="", env_file=""):
        (tmp_path / "who.py").write_text(WHO)
        (tmp_path / ".env").write_text(env_file)
        (tmp_path / "ferrule.toml").write_text(f"env_file = '.env'\nskills.me.source = 'who.py'\n{tables}")
        return tmp_path / "ferrule.toml"

    return configure


def test_the_env_file_gives_tokens(configure):
    config = configure("auth.tokens.bo = '${BO}'", "FERRULE_TOKEN=ann:${REAL}\nBO=${REAL}-too")
    with serving(config, env=os.environ | {"REAL": "sesame"}) as server:
        assert "needs a bearer token" in Conversation(server.url).call("show_caller")["message"]
        for token, caller in [("sesame", "ann"), ("sesame-too", "bo")]:
            assert text(Conversation(server.url, token=token).call("show_caller")) == caller


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"words": ["--token", ""]}, "--token holds no token"),
        ({"words": ["--issuer", "", "--audience", ""]}, "both --issuer and --audience"),
        ({"words": ["--token", "ann=sesame,bo=other"]}, "a colon in place of"),
        ({"words": ["--token", "ann:sesame,bo:sesame"]}, "the same token"),
        ({"env": {"FERRULE_TOKEN": ""}}, "holds no token"),
        ({"env_file": "FERRULE_TOKEN="}, "env_file holds no token"),
        ({"tables": "auth.tokens.ann = 'Bearer sesame'"}, "without `Bearer`"),
    ],
)
def test_a_mistaken_login_stops_the_server(configure, given, message):
    config = configure(given.get("tables", ""), given.get("env_file", ""))
    done = ferrule(
        "serve", config, "--http", 0, *given.get("words", []), env=os.environ | given.get("env", {})
    )
    assert done.returncode == 2 and message in done.stderr and "sesame" not in done.stderr


@pytest.mark.parametrize(
    ("table", "codes"),
    [
        ("tokens.a = 'sesame'", []),
        ("tokens.a = '$T'", ["invalid-auth"]),
        ("audience = 'a'", ["invalid-auth"]),
    ],
)
def test_check_reports_a_login_that_serve_refuses(configure, table, codes):
    done = ferrule("check", configure(f"[auth]\n{table}"), "--json")
    findings = json.loads(done.stdout)["findings"]
    assert [finding["code"] for finding in findings if finding["level"] != "note"] == codes
    assert done.returncode == len(codes)


def test_explain_knows_a_callers_roles_without_their_token(configure):
    config = configure(
        "auth.tokens.ann = { token = '${UNSET}', roles = ['admin'] }\n"
        "policy.deny = ['show_caller by role:intern']\npolicy.allow = ['show_caller by role:admin']"
    )

    def rule(*words):
        return json.loads(ferrule("explain", config, "show_caller", "--json", *words).stdout)["rule"]

    assert rule("--caller", "ann") == "show_caller by role:admin"
    assert rule("--caller", "ann", "--role", "intern") == "show_caller by role:intern"
    assert not rule("--caller", "bo")
