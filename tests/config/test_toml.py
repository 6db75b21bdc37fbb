import asyncio

import pytest
from config.helpers import COMMAND, SERVER, UPSTREAM, names, write
from support import ferrule

from ferrule import Runtime, SetupError, load
from ferrule.sources.load import load_all


@pytest.fixture
def toml(tmp_path):
    return lambda text: write(tmp_path / "ferrule.toml", text)


@pytest.mark.parametrize("token", ["$CI_TOKEN", "${CI-TOKEN}", "%CI_TOKEN%", "{{CI_TOKEN}}", "<your token>"])
def test_a_variable_in_another_syntax_does_not_become_the_token(toml, monkeypatch, token):
    monkeypatch.setenv("CI_TOKEN", "a-long-enough-token-for-ci")
    assert load_all([toml("[auth]\ntokens.ci = '${CI_TOKEN}'")]).build_auth()
    for entry in (f"'{token}'", f"{{ token = '{token}' }}"):
        with pytest.raises(SetupError, match="token of ci looks like a variable"):
            load_all([toml(f"[auth]\ntokens.ci = {entry}")]).build_auth()


@pytest.mark.slow
def test_a_python_source_gets_its_args(toml, tmp_path):
    program = write(
        tmp_path / "echo_args.py",
        "import sys, ferrule\n"
        "ARGS = sys.argv[1:]\n"
        "skill = ferrule.Skill('echo')\n"
        "@skill.tool(read_only=True)\n"
        "def args() -> str: return ' '.join(ARGS)\n",
    )
    table = "[skills.a]\nsource = 'echo_args.py'\nargs = ['--db', 'a.db']\n"
    assert ferrule("call", toml(table), "args").stdout == "--db a.db\n"
    assert ferrule("call", program, "args", "--", "--json", "${A}").stdout == "--json ${A}\n"
    assert "exactly one Python source" in ferrule("list", "memory", "--", "a").stderr
    twice = toml(table + "[skills.b]\nsource = 'echo_args.py'\nargs = ['--db', 'b.db']\n")
    assert "already run with other args" in ferrule("list", twice).stderr


async def test_a_server_is_filtered_renamed_and_described(toml):
    path = toml(f"""
        [skills.up]
        {COMMAND}
        description = "Words"
        include = ["look*", "up__increment", "grow"]
        exclude = ["grow"]
        timeout = 7
        tools.lookup = {{ name = "shout", description = "Upper case.", timeout = 3 }}
        tools.increment.read_only = true
    """)
    async with Runtime(load(path)) as runtime:
        skill, session = runtime.skills["up"], runtime.session()
        assert {name: tool.timeout for name, tool in skill.tools.items()} == {"shout": 3, "up__increment": 7}
        assert (skill.description, skill.tools["shout"].description, skill.problems) == (
            "Words",
            "Upper case.",
            [],
        )
        assert skill.resources == {}
        assert (await session.call("shout", {"word": "a"})).text == "A"
        assert (await session.call("up__increment", {})).text == "1"
        assert (await session.call("up__lookup", {"word": "a"})).is_error


async def test_trust_flags_reach_resources(toml):
    path = toml(f"[skills.up]\nsource = '{UPSTREAM}'\nuntrusted = true\n[skills.memory]")
    async with Runtime(load(path)) as runtime:
        session = runtime.session()
        await session.read("upstream://diary")
        result = await session.call("memory_upsert", {"key": "a", "content": "b"})
    assert result.is_error and "untrusted input from up" in result.text
    assert not load(UPSTREAM)[0].resources["upstream://diary"].tool.untrusted


@pytest.mark.parametrize("source", ["source = 'copy.py'", COMMAND], ids=["python", "server"])
async def test_a_tool_that_arrives_later_is_configured_too(toml, tmp_path, source):
    write(tmp_path / "copy.py", UPSTREAM.read_text())
    path = toml(f"[skills.up]\n{source}\ntools.late_arrival.name = 'late'\ntools.grow.name = 'grow'")
    async with Runtime(load(path)) as runtime, asyncio.timeout(20):
        await runtime.session().call("grow", {})
        while "late" not in names(runtime):
            await asyncio.sleep(0.02)
        assert (await runtime.session().call("late", {})).text == "late"


async def test_a_host_config_as_a_source(toml, tmp_path):
    write(tmp_path / "mcp.json", {"mcpServers": {"a": SERVER, "b": SERVER}})
    path = toml("[skills.mine]\nsource = 'mcp.json'\ninclude = ['lookup', 'b__grow']")
    async with Runtime(load(path)) as runtime:
        assert names(runtime) == ["a__lookup", "b__grow", "b__lookup"]


async def test_a_built_in_takes_its_own_options_with_paths_beside_the_config(toml, tmp_path):
    async with Runtime(load(toml("[skills.memory]\npath = 'notes.db'"))) as runtime:
        await runtime.session().call("memory_upsert", {"key": "a", "content": "b"})
    assert (tmp_path / "notes.db").exists()


def test_a_commands_own_setting_beats_the_skills(toml):
    [skill] = load(
        toml("""
            [skills.say]
            timeout = 9
            tools.one = { description = "One", command = ["echo", "${ONE}"] }
            tools.two = { description = "Two", command = ["echo"], timeout = 2 }
        """)
    )
    assert skill.tools["one"].timeout - skill.tools["two"].timeout == 9 - 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[skils.a]", "skils: unknown key. Did you mean 'skills'"),
        ("[mcp_servers.a]\n[policy]", "mcp_servers: unknown key"),
        ("[policy]\ndenny = []", "policy.denny: unknown key. Did you mean 'deny'"),
        ("[policy]\nmode = 'plann'", "Did you mean 'plan'"),
        ("[policy]\ndeny = ['a b']", "Rule 'a b'"),
        ("[skills.a]\ncomand = ['x']", r"\[skills.a\] comand: unknown key. Did you mean 'command'"),
        ("[skills.a]\ncommand = 'x'\narsg = []", "Did you mean 'args'"),
        ("[skills.a]\ncommand = ['x']\nexlcude = []", "Did you mean 'exclude'"),
        ("[skills.a]\ncommand = ['x']\nwait = 'long'", "wait: expected number"),
        ("[skills.a]\ncommand = ['x']\nurl = 'http://127.0.0.1:1'", "Give one of"),
        ("[skills.a]\nurl = 'http://127.0.0.1:1'\nheader = {}", "Did you mean 'headers'"),
        ("[skills.a]\nopenapi = 'ferrule.toml'\nbaseurl = ''", "Did you mean 'base_url'"),
        ("[skills.a]\nsource = 'ferrule.toml'", "cannot load another"),
        ("[skills.a.tools.b]\ncomand = ['x']", "Did you mean 'command'"),
        ("[skills.a]\nsource = '.'\nexlude = []", "Did you mean 'exclude'"),
        ("[skills.memroy]", "Did you mean 'memory'"),
        ("[skills.memory]\npth = 'a'", "Did you mean 'path'"),
        ("[skills.memory]\nprivate = 'perhaps'", "private: expected boolean"),
        ("[skills.memory.tools.memory_list]\ndescriptoin = ''", "Did you mean 'description'"),
        ("[skills.memory.tools.memory_list]\nname = 'memory_search'", "two of its tools"),
    ],
)
def test_a_mistake_is_an_error(toml, text, message):
    with pytest.raises(SetupError, match=f"(?s)ferrule.toml: .*{message}"):
        load_all([toml(text)])


def test_a_filter_that_matches_nothing_is_reported(toml):
    [skill] = load(toml("[skills.memory]\nexclude = ['memory_froget']"))
    assert skill.problems == ["the config's 'memory_froget' matches no tool. Did you mean 'memory_forget'?"]


def test_a_source_that_will_not_load_is_named_and_the_rest_load(toml):
    path = toml("""
        skills.memory = {}
        skills.gone.source = "gone.py"
        skills.db = { command = ["x"], env = { PASSWORD = "${NO_SUCH_VARIABLE}" } }
        skills.off = { source = "gone.py", enabled = false }
    """)
    done = ferrule("list", path)
    assert done.returncode == 0 and "memory_list" in done.stdout
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["gone", "db"]


def test_the_policy_holds_and_flags_add_to_it(toml):
    path = toml("[skills.memory]\n[policy]\ndeny = ['memory_list']")
    assert ferrule("call", path, "memory_list", "--allow", "memory_list").returncode == 3
    assert ferrule("call", path, "memory_export", "--deny", "memory_export").returncode == 3
    with pytest.raises(SetupError, match="would lose"):
        load(path)


def test_two_policies_add_up_unless_their_modes_differ(tmp_path):
    first = write(tmp_path / "a.toml", "[policy]\nmode = 'plan'\ndeny = ['a']")
    policy = load_all([first, write(tmp_path / "b.toml", "[policy]\ndeny = ['b']")]).policy
    assert (policy.mode, policy.texts("deny")) == ("plan", ["a", "b"])
    with pytest.raises(SetupError, match="another config's is plan"):
        load_all([first, write(tmp_path / "c.toml", "[policy]\nmode = 'bypass'")])


async def test_a_renamed_tool_does_not_escape_a_deny_rule(toml):
    path = toml(f'[skills.up]\n{COMMAND}\ntools.lookup.name = "shout"\n[policy]\ndeny = ["up__*"]')
    config = load_all([path])
    async with Runtime(config.skills, policy=config.policy) as runtime:
        assert "shout" in runtime.skills["up"].tools and names(runtime) == []
        assert (await runtime.session().call("shout", {"word": "a"})).is_error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("auth = 'sesame'", "auth: expected object, got a string"),
        ("[auth]\ntokens = 'cy:sesame'", "auth.tokens: expected object, got a string"),
        ("[auth]\ntokens = ['sesame']", "auth.tokens: expected object, got an array"),
        ("[auth]\ntokens.cy = ['sesame']", "auth.tokens.cy: expected string or object"),
        ("[[auth.tokens]]\ntoken = 'sesame'", "auth.tokens: expected object"),
        ("[[skills]]\nenv.KEY = 'sesame'", "skills: expected object"),
        ("[skills.a]\ncommand = ['x']\nenv = ['KEY=sesame']", "env: expected object"),
        ("[skills.a]\nurl = 'http://127.0.0.1:1'\nheaders = 'X: sesame'", "headers: expected object"),
        ("[skills.a]\nurl = 'http://127.0.0.1:1'\noauth = 'sesame'", "oauth: expected"),
        ("[skills.a]\nurl = 'http://127.0.0.1:1'\ntransport = 'sesame'", "transport: expected one of"),
        ("[skills.a.tools.b]\ndescription = 'B'\ncommand = ['x']\nenv = 'KEY=sesame'", "env: expected"),
        ("[skills.memory.tools.memory_list]\nname = 'open sesame'", "name: it must satisfy pattern"),
        ("[skills.memory]\ntimeout = 0", "timeout: it must satisfy exclusiveMinimum 0"),
    ],
)
def test_an_error_quotes_no_value(toml, text, message):
    with pytest.raises(SetupError, match=message) as caught:
        load_all([toml(text)])
    assert "sesame" not in str(caught.value)
