import json
import shlex
import sys

import pytest
from config.helpers import COMMAND, SERVER, UPSTREAM, names, write
from support import FERRULE, ferrule, serving

from ferrule import Runtime, SetupError, load
from ferrule.sources.config.hosts import HostConfig
from ferrule.sources.config.variables import Variables


async def started_with(path, name):
    async with Runtime(load(path)) as runtime:
        result = await runtime.session().call(f"{name}__started_with", {})
    return json.loads(result.text)


def test_variables(monkeypatch):
    monkeypatch.setenv("FULL", "${EMPTY}")
    monkeypatch.setenv("EMPTY", "")
    texts = ["${FULL}", "${env:FULL}", "${EMPTY}", "${EMPTY:-a}", "${NONE:-b:c}", "$${FULL}", "${1} $FULL"]
    assert Variables().expand(texts) == ["${EMPTY}", "${EMPTY}", "", "a", "b:c", "${FULL}", "${1} $FULL"]
    with pytest.raises(SetupError, match="API_KEY and NONE"):
        Variables().expand({"a": ["${NONE}", "${input:api-key}"]})


async def test_two_servers_with_the_same_tools_and_an_illegal_key(tmp_path):
    line = {"command": shlex.join([sys.executable, str(UPSTREAM)]), "autoApprove": [], "timeout": 60000}
    path = write(tmp_path / "mcp.json", {"mcpServers": {"alpha": SERVER, "my beta.v2": line}})
    async with Runtime(load(path)) as runtime:
        session = runtime.session(approve=lambda _: True)
        assert [(await session.call("alpha__increment", {})).text for _ in range(3)] == ["1", "2", "3"]
        assert (await session.call("my_beta_v2__lookup", {"word": "a"})).text == "A"
        assert runtime.catalog.tools["my_beta_v2__lookup"].item.timeout == 60


def test_entries_that_cannot_be_used_are_named_and_the_rest_load(tmp_path):
    servers = {
        "good": SERVER | {"excludeTools": ["grow"]},
        "off": SERVER | {"disabled": True},
        "misspelt": {"comand": "npx"},
        "unset": SERVER | {"env": {"A": "${NO_SUCH_VARIABLE}"}},
        "socket": {"type": "websocket", "url": "ws://127.0.0.1:1"},
        "absent": {"command": "no-such-program"},
        "odd": SERVER | {"args": "-y"},
        "number": 3,
    }
    done = ferrule("list", write(tmp_path / "mcp.json", {"mcpServers": servers}), "--json")
    listed = sorted(tool["name"] for tool in json.loads(done.stdout)["tools"])
    assert listed == ["good__increment", "good__lookup", "good__read_result", "good__started_with"]
    said = dict(line.split(": ", 1) for line in done.stderr.splitlines())
    assert said.keys() == servers.keys() - {"good", "off"}
    assert "Did you mean 'command'" in said["misspelt"] and "NO_SUCH_VARIABLE" in said["unset"]


@pytest.mark.parametrize(
    "key",
    "alwaysAllow autoApprove trust dev gallery version icon description source note required tools".split(),  # noqa: SIM905
)
def test_the_keys_of_hosts_are_ignored(tmp_path, key):
    [skill] = load(write(tmp_path / "mcp.json", {"mcpServers": {"a": SERVER | {key: []}}}))
    assert skill.failure is None


def test_a_secret_reaches_the_server_and_not_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_LOGIN", "correct-horse")
    entry = SERVER | {"args": [str(UPSTREAM), "--crash"], "env": {"LOGIN": "${DB_LOGIN}"}}
    done = ferrule("list", write(tmp_path / "mcp.json", {"mcpServers": {"db": entry}}))
    assert done.returncode == 2 and "cannot log in with ***" in done.stderr


async def test_vs_code(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "typed-in")
    write(tmp_path / ".env", "# Mine\nexport FROM_FILE='a b'\nPORT=1\n")
    text = f"""{{
        "inputs": [{{"id": "api-key", "password": true}}, {{"id": "region", "default": "north"}}],
        "servers": {{
            // The project's own
            "mine": {{
                "type": "stdio",
                "command": {json.dumps(sys.executable)},
                "args": [{json.dumps(str(UPSTREAM))}, "${{workspaceFolder}}${{/}}x", "${{input:region}}", 7],
                "env": {{"KEY": "${{input:api-key}}", "PORT": 8080, "DEBUG": true, "UNSET": null}},
                "envFile": "${{workspaceFolder}}/.env",
            }},
        }},
    }}"""
    seen = await started_with(write(tmp_path / ".vscode/mcp.json", text), "mine")
    assert seen["args"] == [f"{tmp_path}/x", "north", "7"] and seen["cwd"] == str(tmp_path)
    assert (
        seen["env"].items()
        >= {"KEY": "typed-in", "PORT": "8080", "DEBUG": "true", "FROM_FILE": "a b"}.items()
    )
    assert not seen["env"].keys() & {"UNSET", "API_KEY"}


async def test_the_users_own_config_runs_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(write(tmp_path / "project/a", "").parent)
    path = write(tmp_path / ".cursor/mcp.json", {"mcpServers": {"mine": SERVER}})
    assert (await started_with(path, "mine"))["cwd"] == str(tmp_path / "project")


async def test_goose(tmp_path, monkeypatch):
    monkeypatch.setenv("GOOSE_TEST_TOKEN", "sesame-sesame-sesame")
    with serving(UPSTREAM, "--token", "sesame-sesame-sesame") as server:
        text = f"""
GOOSE_PROVIDER: openai
extensions:
  developer: {{enabled: true, type: builtin, name: developer, bundled: true, display_name: Developer}}
  memory: {{enabled: true, type: builtin, name: memory, available_tools: []}}
  tutorial: {{enabled: true, type: builtin, name: tutorial}}
  computercontroller: {{enabled: false, type: builtin, name: computercontroller}}
  todo: {{enabled: true, type: platform, name: todo}}
  local:
    enabled: true
    type: stdio
    description: null
    cmd: {sys.executable}
    args: [{UPSTREAM}]
    envs: {{COUNTRY: NO}}
    env_keys: [GOOSE_TEST_TOKEN]
    available_tools: [started_with]
  remote:
    type: streamable_http
    uri: {server.url}
    headers: {{Authorization: Bearer $GOOSE_TEST_TOKEN}}
    timeout: 5000
"""
        async with Runtime(load(write(tmp_path / "config.yaml", text))) as runtime:
            session = runtime.session()
            assert (await session.call("remote__lookup", {"word": "a"})).text == "A"
            seen = json.loads((await session.call("local__started_with", {})).text)
            skills = runtime.skills
            assert list(skills) == ["files", "shell", "memory", "tutorial", "todo", "local", "remote"]
            assert [tool.timeout for tool in skills["local"].tools.values()] == [300]
            assert skills["remote"].tools["remote__lookup"].timeout == 5000
    assert "part of Goose" in skills["todo"].failure
    assert seen["env"].items() >= {"COUNTRY": "NO", "GOOSE_TEST_TOKEN": "***"}.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"), [("autovisualiser", "visualiser"), ("computercontroller", "desktop")]
)
def test_gooses_heavy_built_ins(tmp_path, monkeypatch, name, own):
    monkeypatch.delenv("DISPLAY", raising=False)
    path = write(tmp_path / "config.yaml", f"extensions:\n  {name}: {{type: builtin, name: {name}}}")
    assert [skill.name for skill in load(path)] == [own]


async def test_the_module_form(tmp_path):
    write(tmp_path / "my_extension.py", UPSTREAM.read_text())
    path = write(tmp_path / "one.json", {"name": "myextension", "module": "my_extension", "type": "stdio"})
    async with Runtime(load(path)) as runtime:
        assert "myextension__lookup" in names(runtime)


def test_a_fraction_that_may_have_lost_a_zero_is_not_guessed(tmp_path):
    [skill] = load(write(tmp_path / "config.yaml", "extensions:\n  a: {cmd: uv, args: [--python, 3.10]}"))
    assert "Put its value in quotes" in skill.failure


def test_configs_that_serve_each_other_do_not_start_for_ever(tmp_path, monkeypatch):
    def serves(name):
        return {"command": FERRULE[0], "args": [*FERRULE[1:], "serve", str(tmp_path / name)]}

    write(tmp_path / "b.json", {"mcpServers": {"a": serves("a.json"), "real": SERVER}})
    path = write(tmp_path / "a.json", {"mcpServers": {"b": serves("b.json"), "itself": serves("a.json")}})
    assert loaded(path) == ["b"]
    for config, child in (("a.json", "b.json"), ("b.json", "a.json")):
        for name, value in table_of(tmp_path / config, serves(child))["env"].items():
            monkeypatch.setenv(name, value)
    done = ferrule("list", path)
    assert done.returncode == 2 and "already served by the Ferrule that started this one" in done.stderr


def loaded(path):
    return [skill.name for skill in load(path)]


def test_claude_codes_servers_for_the_current_project(tmp_path, monkeypatch):
    project = write(tmp_path / "project/.git/HEAD", "").parents[1]
    projects = {
        project.as_posix(): {"mcpServers": {"local": SERVER}, "disabledMcpServers": ["off"]},
        (tmp_path / "other").as_posix(): {"mcpServers": {"theirs": SERVER}},
    }
    everywhere = {"user": SERVER, "off": SERVER}
    path = write(tmp_path / ".claude.json", {"mcpServers": everywhere, "projects": projects})
    (project / "src").mkdir()
    for folder in (project, project / "src"):
        monkeypatch.chdir(folder)
        assert loaded(path) == ["user", "local"]
    assert loaded(write(tmp_path / "only.json", {"projects": projects})) == ["local"]
    monkeypatch.chdir(tmp_path)
    assert loaded(path) == ["user", "off"]


def test_gemini_says_which_servers_start(tmp_path):
    settings = {
        "mcp": {"allowed": ["a", "b"], "excluded": ["b"]},
        "extensions": {"disabled": []},
        "mcpServers": dict.fromkeys("abc", SERVER),
    }
    assert loaded(write(tmp_path / "settings.json", settings)) == ["a"]


async def test_an_empty_list_of_tools_means_all_only_to_goose(tmp_path):
    servers = {
        "codex": SERVER | {"enabled_tools": []},
        "goose": SERVER | {"available_tools": [], "tool_timeout_sec": 7200},
    }
    async with Runtime(load(write(tmp_path / "mcp.json", {"mcpServers": servers}))) as runtime:
        assert not runtime.skills["codex"].tools
        assert runtime.skills["goose"].tools["goose__lookup"].timeout == 7200


async def test_a_server_may_have_the_name_of_a_built_in_that_goose_loads(tmp_path):
    extensions = {"developer": {"type": "builtin"}, "files": SERVER}
    async with Runtime(load(write(tmp_path / "config.yaml", {"extensions": extensions}))) as runtime:
        assert {"read_file", "files__lookup"} <= set(names(runtime))


def table_of(path, entry):
    section = "mcp_servers" if path.suffix == ".toml" else "mcpServers"
    config = HostConfig({section: {}}, path)
    return config.resolved(config.tables("a", entry)["a"], Variables())


@pytest.mark.parametrize(
    ("file", "written", "in_args", "in_env"),
    [
        (".gemini/settings.json", "db/$SHOP/x", "db/corner/x", "db/corner/x"),
        (".gemini/settings.json", "$NONE.${SHOP}", "$NONE.corner", ".corner"),
        (".mcp.json", "pa$SHOP", "pa$SHOP", "pa$SHOP"),
        (".mcp.json", "$SHOP", "$SHOP", "corner"),
        (".mcp.json", "${CLAUDE_PROJECT_DIR:-.}/a", "HERE/a", "HERE/a"),
        (".mcp.json", "${CLAUDE_PLUGIN_ROOT}/a", "HERE/a", "HERE/a"),
        (".vscode/mcp.json", "${workspaceFolder:project}", "HERE", "HERE"),
        (".codex/config.toml", "${f} $${SHOP} $SHOP", "${f} $${SHOP} $SHOP", "${f} $${SHOP} $SHOP"),
        (".mcp.json", "~/notes", "/home/ann/notes", "/home/ann/notes"),
        (".mcp.json", "--db=~/a", "--db=/home/ann/a", "--db=/home/ann/a"),
        (".mcp.json", "~1.2 a~/b", "~1.2 a~/b", "~1.2 a~/b"),
    ],
)
def test_each_hosts_own_variables(tmp_path, monkeypatch, file, written, in_args, in_env):
    monkeypatch.setenv("SHOP", "corner")
    monkeypatch.setenv("HOME", "/home/ann")
    project = tmp_path / "project"
    table = table_of(project / file, {"command": "run", "args": [written], "env": {"A": written}})
    assert table["command"][1] == in_args.replace("HERE", str(project))
    assert table["env"]["A"] == in_env.replace("HERE", str(project))


def test_a_variable_that_only_the_editor_knows_is_named(tmp_path):
    [skill] = load(write(tmp_path / "mcp.json", {"servers": {"a": {"command": "${config:python.path}"}}}))
    assert "Only VS Code knows the value of ${config:python.path}" in skill.failure


def test_codex_may_list_a_variable_as_a_table(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", "corner")
    entry = {"command": "run", "env_vars": [{"name": "SHOP", "source": "local"}, "NONE"]}
    assert table_of(tmp_path / "config.toml", entry)["env"] == {"SHOP": "corner"}


@pytest.mark.parametrize(
    ("file", "written", "oauth"),
    [
        (
            ".mcp.json",
            {"oauth": {"clientId": "a", "callbackPort": 3118}},
            {"client_id": "a", "redirect_uri": "http://localhost:3118/callback"},
        ),
        (
            ".gemini/settings.json",
            {"oauth": {"enabled": True, "clientId": "a", "issuer": "https://id.example"}},
            {"client_id": "a", "issuer": "https://id.example"},
        ),
        (
            ".cursor/mcp.json",
            {"auth": {"CLIENT_ID": "a", "CLIENT_SECRET": "b"}},
            {"client_id": "a", "client_secret": "b"},
        ),
        (
            "config.toml",
            {"oauth": {"client_id": "a"}, "scopes": ["read"], "oauth_resource": "x"},
            {"client_id": "a", "scopes": ["read"], "resource": "x"},
        ),
    ],
)
def test_registered_oauth_clients(tmp_path, file, written, oauth):
    assert table_of(tmp_path / file, {"url": "http://127.0.0.1:1/mcp", **written})["oauth"] == oauth


def test_one_server_in_two_files(tmp_path):
    first = write(tmp_path / "a.json", {"mcpServers": {"same": SERVER, "other": SERVER}})
    servers = {"same": SERVER | {"type": "stdio", "timeout": 5}, "other": SERVER | {"env": {"A": "b"}}}
    same, other, left_out = load(first, write(tmp_path / "b.json", {"servers": servers}))
    assert (same.failure, other.failure) == (None, None)
    assert "other in" in left_out.name and f"{first} has a different server" in left_out.failure


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_env_files_as_they_are_saved(tmp_path, encoding):
    (tmp_path / ".env").write_bytes("TITLE=Café ${x}\r\n\r\nPORT = 1\r\n".encode(encoding))
    table = table_of(tmp_path / "mcp.json", {"command": "run", "envFile": ".env"})
    assert table["env"] == {"TITLE": "Café ${x}", "PORT": "1"}


@pytest.mark.parametrize("line", ["TOKEN: hunter2", "TOKEN:hunter2", "TOKEN='hunter2"])
def test_a_bad_line_of_an_env_file_is_named_and_not_quoted(tmp_path, line):
    write(tmp_path / ".env", f"A=1\n\n{line}\n")
    [skill] = load(write(tmp_path / "mcp.json", {"servers": {"a": SERVER | {"envFile": ".env"}}}))
    assert "line 3 is not NAME=value" in skill.failure and "hunter2" not in skill.failure


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "MODEL:\xa0 x\nextensions:\n  a: {}", "Line 1 has a NO-BREAK SPACE"),
        ("a.yaml", "extensions:\n  a:\n\xa0\xa0\xa0\xa0cmd: x", "Line 3 has a NO-BREAK SPACE"),
        ("a.yaml", "extensions:\n  a:\n\tcmd: x", "Line 3 is indented with a tab"),
        ("a.json", "{\n\t“servers”: {}}", "Line 2 has a LEFT DOUBLE QUOTATION MARK"),
        ("a.json", "```json\n{}\n```", "starts with Markdown's"),
        ("a.toml", "[skills.memory]\npath\xa0= 'a'", "Line 2 has a NO-BREAK SPACE"),
    ],
)
def test_a_character_that_looks_right_is_named(tmp_path, name, text, cause):
    with pytest.raises(SetupError, match=cause):
        load(write(tmp_path / name, text))


async def test_a_ferrule_toml_has_an_env_file_and_the_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "configs/mine.env", "SHOP=corner")
    table = f'{COMMAND}\ncwd = "${{workspaceFolder}}"\nenv.A = "${{SHOP}}"'
    path = write(tmp_path / "configs/ferrule.toml", f'env_file = "mine.env"\n[skills.a]\n{table}')
    seen = await started_with(path, "a")
    assert seen["env"]["A"] == "corner" and "SHOP" not in seen["env"] and seen["cwd"] == str(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tools", "has_lookup", "has_others"),
    [(["lookup"], True, False), (["*"], True, True), ([], False, False), ({"lookup": {}}, True, True)],
)
async def test_copilots_list_of_tools_limits_a_server(tmp_path, tools, has_lookup, has_others):
    path = write(tmp_path / "mcp-config.json", {"mcpServers": {"up": SERVER | {"tools": tools}}})
    async with Runtime(load(path)) as runtime:
        offered = {tool.name for tool in runtime.tools()}
    assert ("up__lookup" in offered, "up__started_with" in offered) == (has_lookup, has_others)
