"""`/ready`, `/metrics` and SIGHUP, and a caller's own upstream behind workers and replicas."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from service.clients import Conversation, nginx, post, text, until
from service.postgres import postgres
from support import ROOT, serving

LOCAL = """
import asyncio, os, ferrule
skill = ferrule.Skill("local")

@skill.lifespan
def folder():
    yield os.path.dirname(__file__)

@skill.health_check
def is_up(folder):
    return not os.path.exists(f"{folder}/down")

@skill.tool
async def nap(ctx: ferrule.Context, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    return ctx.state
"""


def server_table(name, *arguments, shared=True):
    command = json.dumps([sys.executable, str(ROOT / "tests/service/upstream.py"), *arguments])
    return f"[skills.{name}]\ncommand = {command}\nshared = {json.dumps(shared)}\n"


@pytest.fixture
def configure(tmp_path):
    (tmp_path / "local.py").write_text(LOCAL)

    def configure(*tables, token="first-token"):
        auth = f"[auth.tokens]\nann = '{token}'\nbo = 'bos-token'\n[skills.local]\nsource = 'local.py'\n"
        (tmp_path / "ferrule.toml").write_text(auth + "".join(tables))
        return tmp_path / "ferrule.toml"

    return configure


def get(server, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.get(server.url.removesuffix("/mcp") + path, headers=headers, timeout=30)


def reload(server, expected="is reloaded", workers=1):
    before = "".join(server.log).count(expected)
    server.send_signal(signal.SIGHUP)
    until(lambda: "".join(server.log).count(expected) >= before + workers)


def test_ready_follows_a_skills_check_and_names_sources_only_to_a_caller(configure, tmp_path):
    config = configure(server_table("up"), "[skills.dead]\ncommand = ['no-such-program']\n")
    with serving(config) as server:

        def states():
            sources = get(server, "/ready", "first-token").json()["sources"]
            return {name: source["state"] for name, source in sources.items()}

        until(lambda: states() == {"local": "running", "up": "running", "dead": "failed"})
        for token in (None, "wrong"):
            assert get(server, "/ready", token).json() == {"status": "degraded"}
        (tmp_path / "down").touch()
        assert [get(server, path).status_code for path in ("/ready", "/health")] == [503, 200]
        assert states()["local"] == "unready"


def test_the_operator_routes_name_nothing_that_is_hidden_from_the_caller(configure):
    with serving(configure(), "--deny", "nap by bo") as server:
        Conversation(server.url, token="first-token").call("nap")
        for token, is_shown in [("first-token", True), ("bos-token", False)]:
            assert ('"nap"' in get(server, "/metrics", token).text) == is_shown
            assert ("local" in get(server, "/ready", token).json()["sources"]) == is_shown


def test_ready_follows_the_database(configure):
    with postgres() as database, serving(configure(), "--state", database.url) as server:
        assert get(server, "/ready").status_code == 200
        database.stop()
        assert get(server, "/ready").status_code == 503
        database.start()
        until(lambda: get(server, "/ready").status_code == 200)


def test_metrics_add_up_over_the_workers(configure):
    with serving(configure(), "--workers", 2, "--deny", "nap by bo") as server:
        for token in ["first-token"] * 4 + ["bos-token", "wrong"]:
            Conversation(server.url, token=token).call("nap")
        assert get(server, "/metrics").status_code == 401
        families = text_string_to_metric_families(get(server, "/metrics", "first-token").text)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["ferrule_tool_calls_total", "ok", "nap"] == 4
    assert values["ferrule_tool_calls_total", "refused", "nap"] == 1
    assert values["ferrule_tool_call_seconds_count", "nap"] == 5
    assert values["ferrule_failed_logins_total",] == 1


def test_a_reload_restarts_only_what_changed_and_drops_no_call(configure, tmp_path):
    config = configure(server_table("same"), server_table("changed"), server_table("gone"))
    with serving(config) as server, ThreadPoolExecutor() as pool:
        ann, bo = (Conversation(server.url, token=token) for token in ("first-token", "bos-token"))
        before = {name: int(text(ann.call(f"{name}__pid"))) for name in ("same", "changed", "gone")}
        release = tmp_path / "release"
        running = [pool.submit(bo.call, f"{name}__pid", after=str(release)) for name in before]
        until(lambda: len(list(tmp_path.glob("release.*"))) == 3)
        policy = "[policy]\ndeny = ['nap by ann']\n"
        configure(server_table("same"), server_table("changed", "-v"), policy, token="new-token")
        reload(server)
        assert "not valid" in ann.call("nap")["message"]
        ann.token = "new-token"
        assert "deny rule" in text(ann.call("nap"))
        assert text(bo.call("nap")) == str(tmp_path)
        assert int(text(ann.call("same__pid"))) == before["same"]
        assert int(text(ann.call("changed__pid"))) != before["changed"]
        assert "Unknown tool" in ann.call("gone__pid")["message"]
        release.touch()
        assert [int(text(call.result())) for call in running] == list(before.values())
        until(lambda: not any(psutil.pid_exists(before[name]) for name in ("changed", "gone")))
    assert server.returncode == 0


def test_a_server_that_will_not_start_does_not_replace_one_that_works(configure):
    with serving(configure(server_table("up"))) as server:
        ann = Conversation(server.url, token="first-token")
        pid = text(ann.call("up__pid"))
        configure("[skills.up]\ncommand = ['no-such-program']\n")
        reload(server, "the old config stays")
        assert text(ann.call("up__pid")) == pid


@pytest.mark.parametrize("change", ["nothing", "role", "exclude"])
def test_an_open_form_runs_nothing_that_a_reload_has_taken_away(tmp_path, change):
    def configure(role="editor", more=""):
        auth = f"[auth]\ntokens.ann = {{ token = 'anns-token', roles = ['{role}'] }}\n"
        policy = "[policy]\nask = ['up__pid']\nrequire = ['up__pid by role:editor']\n"
        (tmp_path / "ferrule.toml").write_text(auth + policy + server_table("up") + more)
        return tmp_path / "ferrule.toml"

    with serving(configure()) as server:
        ann = Conversation(server.url, {"elicitation": {}}, token="anns-token")
        asked = ann.call("up__pid")
        configure(
            "guest" if change == "role" else "editor", "exclude = ['pid']" if change == "exclude" else ""
        )
        reload(server)
        answer = ann.retry(asked, {"allow": "once"}, "up__pid")
        assert ("content" in answer and text(answer).isdigit()) == (change == "nothing")


def test_a_wrong_config_leaves_the_old_one_in_force(configure, tmp_path):
    (tmp_path / "clash.py").write_text(LOCAL.replace('"local"', '"clash"'))
    config = configure()
    with serving(config) as server:
        for wrong in ("[skills", "[policy]\ndney = []\n", "[skills.clash]\nsource = 'clash.py'\n"):
            configure(wrong, token="new-token")
            reload(server, "the old config stays")
        config.write_text("[skills.local]\nsource = 'local.py'\n")
        reload(server, "takes a restart")
        assert text(Conversation(server.url, token="first-token").call("nap")) == str(tmp_path)


def test_every_worker_reloads_as_does_one_that_starts_later(configure):
    with serving(configure(), "--workers", 2) as server:
        configure(token="new-token")
        reload(server, workers=2)
        for worker in psutil.Process(server.pid).children():
            worker.kill()
        until(lambda: "".join(server.log).count("another is starting") == 2)
        old, new = (Conversation(server.url, token=token) for token in ("first-token", "new-token"))
        assert all("content" in new.call("nap") and "message" in old.call("nap") for _ in range(2))


@pytest.mark.parametrize("behind", ["workers", "replicas"])
def test_a_callers_calls_reach_their_own_instance(configure, behind):
    words = configure(server_table("own", shared=False)), "--token", "ann:renewed-token"
    with ExitStack() as stack:
        if behind == "workers":
            url = stack.enter_context(serving(*words, "--workers", 2)).url
        else:
            url = stack.enter_context(
                nginx(*(stack.enter_context(serving(*words)) for _ in range(2)), recipe=1)
            )
        tokens = {"ann": ["first-token", "renewed-token"] * 3, "bo": ["bos-token"] * 4}
        pids = [
            {text(Conversation(url, token=token).call("own__pid")) for token in own}
            for own in tokens.values()
        ]
        assert post(url, {}, {}).status_code == 401
    assert len(pids[0]) == len(pids[1]) == 1
    assert pids[0] != pids[1]


def replace_a_worker(server):
    """Kill a worker, and wait until two workers answer again."""
    psutil.Process(server.pid).children()[0].kill()
    until(lambda: "another is starting" in "".join(server.log))
    until(lambda: len({text(Conversation(server.url, token="bos-token").call("pid")) for _ in range(2)}) == 2)


PID = "[skills.pid]\nsource = 'pid.py'\n"
ONLY_ONCE = """
import os, ferrule
skill = ferrule.Skill("once")

@skill.lifespan
def claim():
    yield os.mkdir(__file__ + ".claimed")
"""


@pytest.fixture
def pid_source(tmp_path):
    source = "import os, ferrule\ns = ferrule.Skill('pid')\ns.tool(lambda: os.getpid(), name='pid')\n"
    (tmp_path / "pid.py").write_text(source)


@pytest.mark.parametrize("fault", ["in every worker", "in one worker"])
def test_a_config_that_a_worker_rejects_reaches_no_worker(configure, tmp_path, pid_source, fault):
    (tmp_path / "once.py").write_text(ONLY_ONCE)
    wrong = {
        "in every worker": f"[skills.up]\ncommand = {json.dumps([sys.executable, 'typo.py'])}\n",
        "in one worker": "[skills.once]\nsource = 'once.py'\n",
    }
    works = server_table("up") if fault == "in every worker" else ""
    with serving(configure(PID, works, "[policy]\ndeny = ['nap']\n"), "--workers", 2) as server:
        configure(PID, wrong[fault], token="new-token")
        reload(server, "the old config stays", workers=2)
        for worker in psutil.Process(server.pid).children():
            worker.kill()
        until(lambda: "".join(server.log).count("another is starting") == 2)
        old, new = (Conversation(server.url, token=token) for token in ("first-token", "new-token"))
        assert "not valid" in new.call("pid")["message"]
        assert "deny rule" in text(old.call("nap"))


def test_a_config_that_kills_the_workers_is_rejected(configure, tmp_path):
    (tmp_path / "fatal.py").write_text(ONLY_ONCE.replace('os.mkdir(__file__ + ".claimed")', "os._exit(1)"))
    with serving(configure(), "--workers", 2) as server:
        configure("[skills.fatal]\nsource = 'fatal.py'\n", token="new-token")
        reload(server, "another is starting", workers=2)
        assert text(Conversation(server.url, token="first-token").call("nap")) == str(tmp_path)


def test_a_new_worker_has_the_last_good_edit(configure, pid_source):
    with serving(configure(PID), "--workers", 2, "--reload") as server:
        configure(PID, token="new-token")
        until(lambda: "".join(server.log).count("is reloaded") >= 2)
        configure("[skills")
        until(lambda: "".join(server.log).count("Expected ']'") >= 2)
        replace_a_worker(server)
        old, new = (Conversation(server.url, token=token) for token in ("first-token", "new-token"))
        assert ["content" in chat.call("pid") for chat in (old, old, new, new)] == [False, False, True, True]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sighup_during_the_start_leads_to_a_reload(configure, tmp_path, workers):
    (tmp_path / "early.py").write_text(
        "import pathlib, signal, ferrule\n"
        "skill = ferrule.Skill('early')\n"
        "config = pathlib.Path(__file__).with_name('ferrule.toml')\n"
        "if 'first-token' in config.read_text():\n"
        "    config.write_text(config.read_text().replace('first-token', 'new-token'))\n"
        "    signal.raise_signal(signal.SIGHUP)\n"
    )
    with serving(configure("[skills.early]\nsource = 'early.py'\n"), "--workers", workers) as server:
        until(lambda: "".join(server.log).count("is reloaded") == workers)
        assert text(Conversation(server.url, token="new-token").call("nap")) == str(tmp_path)


def test_the_console_reaches_a_callers_own_instance_through_any_worker(configure):
    with serving(configure(server_table("own", shared=False)), "--workers", 2) as server:
        pid = text(Conversation(server.url, token="bos-token").call("own__pid"))
        console = server.url.removesuffix("/mcp") + "/console"
        headers = {"Authorization": "Bearer bos-token", "x-ferrule-console": "1"}
        for _ in range(2):
            assert pid in httpx2.post(f"{console}/run", headers=headers, data={"tool": "own__pid"}).text
        for _ in range(2):
            assert "Wait for a file" in httpx2.get(f"{console}/try?tool=own__pid", headers=headers).text
