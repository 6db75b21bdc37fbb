import asyncio
import json
import re
from contextlib import suppress

import psutil
import pytest

from ferrule import Context, DefinitionError, Image, Policy, Result, ScriptLimits, Skill, Tool, load
from ferrule.ext.code.limits import MODULES
from ferrule.ext.code.source import Source


def workers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == "monty" and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


async def test_three_tools_are_listed_and_hosts_are_told_that_a_script_may_do_anything(connect):
    tools = (await connect()).tools()
    assert list(tools) == ["search_tools", "run_code", "read_result"]
    assert tools["run_code"]["annotations"] == {"readOnlyHint": False, "openWorldHint": True}


async def test_a_script_gives_its_last_expression_and_what_it_prints(connect):
    client = await connect()
    result = await client.run(
        "orders = [await get_order(id=n) for n in range(4)]\n"
        "print('é', len(orders))\n"
        "{'sum': sum(order['total'] for order in orders), 'ids': {1}}"
    )
    assert result.value == {"sum": 15.0, "ids": [1]}
    assert result.text == 'é 4\n{"sum":15.0,"ids":[1]}'
    assert result.structured is None  # A host that prefers it to the text would lose what was printed.
    assert (await client.run("x = 1")).value is None
    assert (await client.run("return 0")).value == 0
    assert (await client.run("lookup = get_order\n(await lookup(id=2))['id']")).value == 2
    assert (await client.run("x")).is_error  # No variable outlasts its script.


async def test_keys_that_are_the_same_as_text_are_an_error(connect):
    result = await (await connect()).run("{1: 'a', '1': 'b'}")
    assert result.is_error and "two keys of a dict" in result.text


async def test_a_result_shows_a_value_that_has_no_json_form(connect):
    result = await (await connect()).run("order = await get_order(id=1)\n[type(order), len(order)]")
    assert result.value == ["<class 'dict'>", 2]


async def test_a_star_import_is_not_taken_for_an_unknown_tool(connect):
    assert (
        await (await connect()).run("from json import *\ndumps((await get_order(id=1))['id'])")
    ).value == "1"


@pytest.mark.parametrize(
    ("code", "is_sequential"),
    [
        ("[(await get_order(id=n))['total'] for n in range(3)]", True),
        ("'é'; x = await  get_order(\n  id=(await get_order(id=2))['id'])\nx", True),
        ("async def f(n):\n    return await get_order(id=n)\nlate = f(1)\n[await f(2), await late]", True),
        ("try:\n    await get_order(id=-1)\nexcept RuntimeError as error:\n    print(error)", True),
        ("await ship(id=1)\nif True:\n    await get_order(id=-1)", True),
        ("late = get_order(id=1)\n[await get_order(id=2), await late]", False),
        ("await get_order(id=1)['id']", False),
        ("await (get_order(id=1))", False),
        ("def f():\n    return await get_order(id=1)\nf()", False),
        ("from asyncio import gather\nawait get_order(id=1)", False),
        ("get_order = await get_order(id=1)\nget_order", False),
        ("def label(ship):\n    return str(ship)\nawait ship(id=1)", False),
        ("ids = [ship for ship in (1, 2)]\nawait ship(id=ids[0])", False),
        ("x: await ship(id=1) = 3", False),
    ],
)
async def test_blocking_calls_behave_just_as_awaited_ones(connect, code, is_sequential):
    is_tool = {"get_order", "ship"}.__contains__
    assert bool(Source(code).with_blocking_calls(is_tool)) == is_sequential
    client = await connect()
    awaited = await client.run(f"import asyncio\n{code}")
    assert (await client.run(f"import json\n{code}")).text == awaited.text


async def test_the_event_loop_runs_while_a_script_computes_or_makes_quick_calls(connect, office):
    client = await connect(code=ScriptLimits(calls=10**9, arguments=10**14, compute_seconds=1000))
    for loop in ("while True: pass", "while True:\n  try: await ship(id='x')\n  except ValueError: pass"):
        office.done.clear()
        running = asyncio.create_task(client.run(f"for n in range(20): await ship(id=n)\n{loop}"))
        while len(office.done) < 20:
            await asyncio.sleep(0.01)
        assert (await client.runtime.session().call("run_code", {"code": "1"})).value == 1
        assert not running.done()
        running.cancel()


async def test_the_modules_that_the_model_is_told_of_exist(connect):
    assert not (await (await connect()).run(f"import {MODULES}")).is_error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("await get_ordr(id=1)", "get_ordr is not defined, and is not a tool. Did you mean 'get_order'?"),
        ("await get_order(ids=1)", "get_order has no parameter 'ids'. Did you mean 'id'?"),
        ("await get_order()", "get_order needs the argument 'id'."),
        ("await get_order(1)", "get_order takes only keyword arguments, as in get_order(id=...)."),
        ("ship(id=2)", "write `await` before ship(...)."),
        ("main()\nasync def main(): pass", "write `await` before main(...)."),
        ("await run_code(code='1')", "run_code is not defined"),
        ("await refund(id=1)", "refund is not defined, and is not a tool."),
        ("x = (", "SyntaxError"),
        ("del ship", "'del' statement"),
    ],
)
async def test_a_mistake_is_caught_before_anything_runs(connect, office, line, message):
    client = await connect(policy=Policy(deny=["refund"]))
    result = await client.run(f"await ship(id=1)\n{line}")
    assert result.is_error and "Line 2: " in result.text and message in result.text
    assert office.done == []


@pytest.mark.parametrize("code", ["-" * 50_000 + "1", "1" + "+1" * 40_000, "(" * 500, "'\0'", "x" * 100_001])
async def test_a_script_that_cannot_be_parsed_is_refused(connect, code):
    result = await (await connect()).run(code)
    assert result.is_error and "failed:" not in result.text


async def test_names_that_python_cannot_use_get_an_underscore(connect):
    schema = {"type": "object", "properties": {"from": {}, "page-size": {}, "page_size": {}}}

    async def echo(arguments, ctx):
        return [ctx.name, arguments]

    names = ("sum", "import", "a-b", "a_b", "run_code")
    client = await connect(Skill("odd", items=[Tool(name, "", echo, schema) for name in names]))
    result = await client.run(
        "[await sum_(from_=sum([1, 2])), await import_(**{'from': 1}), await a_b(page_size=1),"
        " await a_b_(page_size_=2), await run_code()]"
    )
    assert result.value == [
        ["sum", {"from": 3}],
        ["import", {"from": 1}],
        ["a_b", {"page_size": 1}],
        ["a-b", {"page-size": 2}],
        ["run_code", {}],
    ]
    assert "The tool is sum_." in (await client.run("await sum(from_=1)")).text


async def test_errors_can_be_caught(connect):
    client = await connect(policy=Policy(deny=["ship(7)"]))
    result = await client.run(
        "caught = []\n"
        "for call in (lambda: get_order(id=-1), lambda: get_order(id='x'), lambda: ship(id=7)):\n"
        "    try:\n"
        "        await call()\n"
        "    except Exception as error:\n"
        "        caught.append(error)\n"
        "caught"
    )
    assert result.value[0] == "RuntimeError: get_order: There is no order -1."
    assert [text.partition(":")[0] for text in result.value[1:]] == ["ValueError", "PermissionError"]


async def test_a_failure_gives_the_line_and_the_writes_that_have_run(connect):
    result = await (await connect()).run(
        "for n in (1, 2, -3):\n    await get_order(id=n)\n    await ship(id=n)\n    print('shipped', n)"
    )
    assert result.is_error
    assert result.text == (
        "Line 2: await get_order(id=n)\nRuntimeError: get_order: There is no order -3.\n\n"
        "Calls that make changes and have already run (2):\n- Line 3: ship(id=1)\n- Line 3: ship(id=2)\n\n"
        "Printed so far:\nshipped 1\nshipped 2"
    )


async def test_a_long_list_of_writes_is_shortened(connect):
    result = await (await connect()).run("for n in range(200):\n    await ship(id=n)\n1 / 0")
    assert "(200)" in result.text and "170 more" in result.text and "ship(id=199)" in result.text
    assert len(result.text) < 1500


async def test_a_call_that_is_never_awaited_does_not_run(connect, office):
    result = await (await connect()).run("shipped = ship(id=1)\nshipped")
    assert result.is_error and "Line 1: ship was never awaited" in result.text
    assert office.done == []


async def test_calls_can_be_awaited_in_any_order(connect):
    result = await (await connect()).run(
        "import asyncio\n"
        "first, second = get_order(id=1), asyncio.create_task(get_order(id=2))\n"
        "await asyncio.sleep(0.05)\n"
        "[order['id'] for order in (await get_order(id=3), await second, await first)]"
    )
    assert result.value == [3, 2, 1]


@pytest.mark.parametrize("ordered", [True, False])
async def test_gather_overlaps_only_what_may_overlap(connect, ordered):
    skill, barrier, steps = Skill("s"), asyncio.Barrier(3), []

    @skill.tool(read_only=True)
    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    @skill.tool
    async def change(n: int) -> None:
        steps.append(n)
        await asyncio.sleep(0.01)
        steps.append(n)

    session = (await connect(skill)).runtime.session(ordered=ordered)
    code = "import asyncio\nawait asyncio.gather(*[f(n=n) for f in (meet, change) for n in range(3)])"
    assert (await session.call("run_code", {"code": code})).value == [0, 1, 2, None, None, None]
    assert steps == [0, 0, 1, 1, 2, 2]


async def test_the_rest_of_a_gather_ends_after_its_error_is_caught(connect, office):
    result = await (await connect()).run(
        "import asyncio, time\n"
        "try:\n"
        "    await asyncio.gather(get_order(id=-1), *[ship(id=n) for n in range(100)])\n"
        "except RuntimeError:\n"
        "    time.sleep(0.001)\n"
        "    await asyncio.sleep(0.001)\n"
        "'ok'"
    )
    assert result.value == "ok"
    assert office.done == [("ship", n) for n in range(100)]


@pytest.mark.parametrize(
    "code",
    [
        "open({path!r}).read()",
        "open({path!r}, 'w').write('x')",
        "from pathlib import Path\nPath({path!r}).read_text()",
        "import os\nos.environ['SETTING']",
        "import os\nos.getenv('SETTING')",
        "import socket",
        "import subprocess",
    ],
)
async def test_a_script_has_no_files_environment_or_network(connect, tmp_path, monkeypatch, code):
    path = tmp_path / "file.txt"
    path.write_text("kept out")
    monkeypatch.setenv("SETTING", "kept out")
    result = await (await connect(root=tmp_path)).run(code.format(path=str(path)))
    assert result.is_error and "kept out" not in result.text
    assert path.read_text() == "kept out"


@pytest.mark.parametrize(
    ("limits", "code", "message"),
    [
        ({"compute_seconds": 0.1}, "while True: pass", "time limit"),
        ({"seconds": 1}, "import time\ntime.sleep(100)", "timed out after 1 s"),
        ({"memory": 5_000_000}, "x = 'a' * 10_000_000", "memory limit"),
        ({"calls": 5}, "while True:\n  try: await get_order(id=1)\n  except Exception: pass", "5 calls"),
        ({"output": 1000}, "while True: print('a')", "printed more than 1,000"),
        ({"output": 1000}, "print('a' * 2000)", "printed more than 1,000"),
        ({"output": 9000}, "x = [1]\nfor _ in range(60): x = [x, x]\nx", "9,000 bytes"),
        ({"arguments": 9000}, "x = [1]\nfor _ in range(60): x = [x, x]\nawait note(title=x)", "9,000 bytes"),
        ({}, "x = []\nfor _ in range(500): x = [x]\nx", "128 deep"),
        ({}, "def f(): f()\nf()", "RecursionError"),
        ({}, "await note(title=print)", "no JSON form"),
        ({}, "10 ** 5000", "14,000 bits"),
        ({}, "raise ValueError('x' * 10_000_000)", "x…"),
    ],
)
async def test_a_limit_stops_the_script_and_nothing_else(connect, limits, code, message):
    client = await connect(code=ScriptLimits(**limits))
    result = await client.run(f"await ship(id=1)\n{code}")
    assert result.is_error and message in result.text and "ship(id=1)" in result.text
    assert re.search(r"[Ll]ine \d", result.text.partition("\n\n")[0])
    assert (await client.run("1 + 1")).value == 2


@pytest.mark.parametrize("limits", [{"calls": 0}, {"memory": 1.5}, {"seconds": None}])
def test_limits_are_checked(limits):
    with pytest.raises(DefinitionError):
        ScriptLimits(**limits)


@pytest.mark.slow
async def test_a_timeout_names_the_call_that_it_interrupted(connect, office):
    result = await (await connect(code=ScriptLimits(seconds=1))).run("x = 1\nawait hang()")
    assert result.text.startswith("Line 2: The script timed out") and "hang() was interrupted" in result.text
    await office.cancelled.wait()


async def test_cancelling_a_script_cancels_its_calls(connect, office):
    client = await connect()
    running = asyncio.create_task(client.run("import asyncio\nawait asyncio.gather(hang(), ship(id=1))"))
    await office.started.wait()
    running.cancel()
    await office.cancelled.wait()
    assert (await client.run("1")).value == 1
    assert office.done == []


@pytest.mark.slow
async def test_cancelling_a_script_stops_its_loop(connect, office):
    client = await connect(code=ScriptLimits(compute_seconds=1000))
    running = asyncio.create_task(client.run("await ship(id=1)\nwhile True: pass"))
    while not (office.done and sum(workers()[0].cpu_times()[:2]) > 0.1):
        await asyncio.sleep(0.01)
    (worker,) = workers()
    running.cancel()
    while worker in workers():
        await asyncio.sleep(0.01)
    assert (await client.run("1")).value == 1


async def test_a_script_that_is_cancelled_twice_leaves_no_process(connect, office):
    client = await connect()
    running = asyncio.create_task(client.run("await hang()"))
    await office.started.wait()
    running.cancel()
    await asyncio.wait([running])
    await client.runtime.close()  # This cancels the script again, while it winds down.
    assert not workers()
    await client.runtime.open()


async def test_a_process_that_dies_fails_only_its_script(connect, office):
    skill = Skill("fault")
    skill.tool(lambda: workers()[0].kill(), name="crash")
    client = await connect(skill)
    result = await client.run("await crash()")
    assert result.is_error and "process failed" in result.text and "crash()" in result.text
    assert (await client.run("1")).value == 1


async def test_closing_the_runtime_ends_the_processes(connect):
    client = await connect()
    await client.run("1")
    assert workers()
    await client.runtime.close()
    assert not workers()
    await client.runtime.open()
    assert (await client.run("2")).value == 2


async def test_a_script_gets_a_whole_value_and_can_load_a_stored_one(connect, office):
    client = await connect()
    size = len(office.injection) * 10_000
    long = await client.run("await fetch(url='long')")
    assert len(long.value) == size and len(long.text) < 50_000
    id = long.text.partition('with id "')[2].partition('"')[0]
    loaded = await client.run(f"len(await read_result(id={id!r}))")
    assert loaded.value == size and loaded.untrusted
    assert office.injection in (await client.call("read_result", id=id, offset=size - 100)).text
    other = await client.runtime.session().call("run_code", {"code": f"await read_result(id={id!r})"})
    assert "no stored result" in other.text


async def test_the_progress_of_the_calls_reaches_the_host_as_a_rising_count(connect):
    skill = Skill("jobs")

    @skill.tool
    async def copy_files(ctx: Context) -> None:
        ctx.progress(1, 2, "Copying")
        ctx.progress(2)

    client = await connect(skill)
    await client.run("for _ in range(2): await copy_files()")
    texts = ["Copying (1 of 2)", "2"] * 2
    assert client.progress == [(count, None, text) for count, text in enumerate(texts, 1)]


async def test_a_script_gets_the_files_that_it_finds_as_lists(connect, tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(f"first\nsee {name}")
    client = await connect(load("files"), root=tmp_path)
    result = await client.run("[sorted(await glob(pattern='*.txt')), await grep(pattern='see b')]")
    assert result.value == [["a.txt", "b.txt"], [{"path": "b.txt", "line": 2, "text": "see b.txt"}]]


async def test_the_last_pictures_come_with_the_result(connect):
    skill = Skill("art")
    skill.tool(lambda n: Result("drawn", Image(bytes([n]), "image/png")), name="draw")
    result = await (await connect(skill)).run("for n in range(6): text = await draw(n=n)\ntext")
    assert result.text == "drawn"
    assert [part.data[0] for part in result.content[1:]] == [2, 3, 4, 5]


async def test_each_call_takes_the_whole_path_and_is_audited_under_its_script(connect, office, tmp_path):
    names = []

    async def watch(call, call_next):
        names.append(call.name)
        return await call_next(call)

    client = await connect(audit=tmp_path / "audit", middleware=[watch], policy=Policy(mode="plan"))
    result = await client.run("await get_order(id=1)\nawait ship(id=1)")
    assert "plan mode" in result.text and office.done == []
    assert names == ["run_code", "get-order"]
    lines = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    assert [(line["tool"], line["parent"], line["outcome"]) for line in lines] == [
        ("get-order", "run_code", "ok"),
        ("ship", "run_code", "refused"),
        ("run_code", None, "error"),
    ]
    assert len({line["script"] for line in lines}) == 1 and lines[0]["script"]


async def test_a_tool_that_is_added_later_can_be_called(connect):
    client = await connect()
    assert (await client.run("await late()")).is_error
    skill = Skill("later")
    skill.tool(lambda: "here", name="late")
    await client.runtime.add(skill)
    assert (await client.run("await late()")).value == "here"
