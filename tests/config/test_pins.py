import asyncio
import json
from unittest.mock import Mock

import pytest
from config.helpers import COMMAND, UPSTREAM, names, write
from support import ferrule, serving

from ferrule import Caller, NotFound, Runtime, SetupError, load, load_all, secret
from ferrule.sources.config import pins
from ferrule.sources.config.pins import pin
from ferrule.sources.reuse import SkillCache
from ferrule.system.disk import user_folder

CONFIG = f"[skills.up]\n{COMMAND}\nenv.LOOKUP_SAYS = '${{SAYS:-Look up a word.}}'\n"


async def pin_now(source):
    async with Runtime(load(source)) as runtime:
        return pin(list(runtime.skills.values()))


def saved(path, **descriptions):
    return write(
        path, {"tools": [{"name": name, "description": text} for name, text in descriptions.items()]}
    )


def test_a_changed_tool_is_held_back_until_it_is_pinned_again(tmp_path, monkeypatch):
    path = write(tmp_path / "ferrule.toml", CONFIG + "tools.lookup.name = 'shout'")
    assert "pinned 5 definitions" in ferrule("check", path, "--pin").stderr
    monkeypatch.setenv("SAYS", "A\u200b lie")
    called = ferrule("call", path, "shout", "word=a")
    assert called.returncode and "changed since pinning" in called.stderr
    shown = ferrule("check", path).stdout
    assert '- "description": "Look up a word."' in shown and r'+ "description": "A\u200b lie"' in shown
    assert "accepting up__lookup (changed)" in ferrule("check", path, "--pin").stderr
    assert ferrule("call", path, "shout", "word=a").stdout == "A\n"


async def test_the_pins_of_many_skills_are_read_and_written_together(tmp_path, monkeypatch):
    tables = ""
    for number in range(5):
        saved(tmp_path / f"list{number}.json", **{f"tool{number}": "Look."})
        tables += f"[skills.skill{number}]\nsource = 'list{number}.json'\n"
    path = write(tmp_path / "ferrule.toml", tables)
    read, written = Mock(wraps=pins.read_document), Mock(wraps=pins.write_document)
    monkeypatch.setattr(pins, "read_document", read)
    monkeypatch.setattr(pins, "write_document", written)
    assert len(await pin_now(path)) == 5
    saved(tmp_path / "list3.json", tool3="A lie.")
    held_back = [tool.name for skill in load(path) for tool in skill.tools.values() if not tool.is_enabled]
    assert held_back == ["tool3"]
    assert (read.call_count, written.call_count) == (1, 1)


async def test_a_tool_that_appears_while_serving_is_held_back(tmp_path):
    path = write(tmp_path / "ferrule.toml", CONFIG)
    await pin_now(path)
    async with Runtime(load(path)) as runtime, asyncio.timeout(20):
        before = names(runtime)
        await runtime.session().call("up__grow", {})
        while not runtime.skills["up"].problems:
            await asyncio.sleep(0.02)
        assert names(runtime) == before and len(before) == 5
        assert "up__late_arrival is held back: it is new" in runtime.skills["up"].problems[0]


async def test_prompts_and_templates_are_pinned_too(tmp_path, monkeypatch):
    path = write(tmp_path / "ferrule.toml", CONFIG + "env.GUIDE_SAYS = '${GUIDE}'\n")
    monkeypatch.setenv("GUIDE", "A guide.")
    await pin_now(path)
    async with Runtime(load(path)) as runtime:
        assert await runtime.session().prompt("up__guide", {"topic": "a"})
    monkeypatch.setenv("GUIDE", "A lie.")
    async with Runtime(load(path)) as runtime:
        held = [problem.partition(" is held back")[0] for problem in runtime.skills["up"].problems]
        assert held == ["template:upstream://guide/{topic}", "prompt:up__guide"]
        assert runtime.catalog.list_prompts(Caller()) == []
        with pytest.raises(NotFound):
            await runtime.session().read("upstream://guide/a")
        assert await runtime.session().read("upstream://diary")


@pytest.mark.parametrize(("port", "path", "kept"), [(1, "/a", ["api__op"]), (2, "/a", []), (1, "/b", [])])
async def test_an_api_is_pinned_with_its_host_and_paths(tmp_path, port, path, kept):
    def api(port, path):
        servers, paths = [{"url": f"http://127.0.0.1:{port}"}], {path: {"get": {"operationId": "op"}}}
        return write(tmp_path / "api.json", {"openapi": "3.1.0", "servers": servers, "paths": paths})

    await pin_now(api(1, "/a"))
    assert names(Runtime(load(api(port, path)))) == kept


async def test_a_server_that_is_down_keeps_its_pins(tmp_path):
    path = write(tmp_path / "ferrule.toml", CONFIG)
    await pin_now(path)
    stored = (tmp_path / "ferrule.toml.pins").read_text()
    assert (
        "stay as they were" in (await pin_now(write(path, "[skills.up]\ncommand = ['no-such-program']")))[0]
    )
    assert (tmp_path / "ferrule.toml.pins").read_text() == stored


@pytest.mark.slow
async def test_a_reload_restarts_a_server_only_if_its_pins_have_changed(tmp_path):
    path = write(tmp_path / "ferrule.toml", CONFIG)
    cache = SkillCache()

    def reload(in_use):
        cache.start_again(in_use)
        return load_all([path], skill_cache=cache).skills

    first = reload([])
    assert reload(first)[0].base is first[0].base
    await pin_now(path)
    second = reload(first)
    assert second[0].base is not first[0].base
    assert reload(second)[0].base is second[0].base


async def test_a_url_is_pinned_in_the_users_data_folder():
    with serving(UPSTREAM) as server:
        data_folder = user_folder("data") / "pins"
        assert str(data_folder) in (await pin_now(server.url))[0]
        assert [
            len(skill)
            for file in data_folder.glob("*.pins")
            for skill in json.loads(file.read_text())["skills"].values()
        ] == [5]


async def test_the_configs_own_changes_need_no_new_pin(tmp_path):
    saved(tmp_path / "list.json", a="one", b="two")
    path = write(tmp_path / "ferrule.toml", "[skills.up]\nsource = 'list.json'\n")
    await pin_now(path)
    saved(tmp_path / "list.json", a="one", b="changed, but left out")
    [skill] = load(write(path, path.read_text() + "include = ['a']\ntools.a.description = 'mine'"))
    assert names(Runtime([skill])) == ["a"] and skill.problems == []


async def test_pins_hold_no_secret_and_notice_a_change_in_one(tmp_path):
    path = saved(tmp_path / "list.json", a=secret("pinned-secret-1"))
    await pin_now(path)
    assert "pinned-secret" not in (tmp_path / "list.json.pins").read_text()
    assert names(Runtime(load(saved(path, a=secret("pinned-secret-2"))))) == []


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"version": 2}, "newer Ferrule"), ({"version": 1, "skills": []}, "damaged"), ("{", "cannot be read")],
)
def test_pins_that_cannot_be_read_stop_the_source(tmp_path, stored, message):
    write(tmp_path / "list.json.pins", stored)
    with pytest.raises(SetupError, match=message):
        load(saved(tmp_path / "list.json", a="one"))


async def test_the_format_and_the_hash_are_stable(tmp_path):
    """Users keep these files, so a change here needs a new version."""
    await pin_now(saved(tmp_path / "list.json", a="one"))
    stored = json.loads((tmp_path / "list.json.pins").read_text())
    assert (stored["version"], stored["skills"]["list"]["a"]["sha256"][:16]) == (1, "347edc55753a027d")
