"""These tests show which calls a script's untrusted data gates, and what that data taints."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from textwrap import indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule import Context, Policy, Runtime, Skill
from ferrule.testing import ScriptedApprover

READ = "import asyncio, functools\npage = await fetch(url='a')\n"


@pytest.mark.parametrize(
    "call",
    [
        "await send(to='ann', body=page)",
        "await send(body='é' + page,\n  to='a' 'nn')",
        "await post(url='https://team.example/x', body=page)",
        "await note(title='seen', body='it')",
        "await asyncio.gather(send(to='ann', body=page), send(to='bob', body=page))",
        "async def tell(text):\n    await send(to='ann', body=text)\nawait tell(page)",
        "'日本'\r\nif page: await send(to='ann', body=page)",
    ],
)
async def test_a_literal_subject_needs_no_prompt(connect, office, call):
    person = ScriptedApprover()
    result = await (await connect(approve=person)).run(READ + call)
    assert not result.is_error and office.done and not person.asked


@pytest.mark.parametrize(
    "call",
    [
        "await send(to=page)",
        "to = 'ann'\nawait send(to=to)",
        "await send(to=f'{page}')",
        "await send(to='ann' if page else 'bob')",
        "await note(title='seen', body=page)",
        "await post(url='https://team.example/' + page)",
        "await post(url='https://team.example/', then=page)",
        "await send(to='ann', **{'body': page})",
        "await send(**{'to': 'ann'})",
        "act = block if page else send\nawait act(to='ann')",
        "send = block\nawait send(to='ann')",
        "note = functools.partial(note, body=page)\nawait note(title='seen')",
        "real = send\nasync def send(to):\n    await real(to=page)\nawait send(to='ann')",
        "await eval(\"send(to='ann')\")",
        "exec('x = 1')\nawait send(to='ann')",
    ],
)
async def test_anything_else_asks(connect, office, call):
    person = ScriptedApprover()
    result = await (await connect(approve=person)).run(READ + call)
    assert result.is_error and office.done == []
    (approval,) = person.asked
    assert "untrusted input from web" in approval.reason
    assert "new_conversation" not in approval.choices


async def test_a_script_that_is_written_after_untrusted_input_earns_nothing(connect, office):
    person = ScriptedApprover()
    client = await connect(approve=person)
    await client.run("await fetch(url='a')")
    await client.run(READ + "await send(to='ann')")
    assert [approval.tool for approval in person.asked] == ["send"] and office.done == []


async def test_a_script_that_a_tool_made_earns_nothing(connect, office):
    relay = Skill("relay")

    @relay.tool
    async def relay_script(ctx: Context, code: str):
        return await ctx.call("run_code", {"code": code})

    client = await connect([*office.skills, relay], approve=ScriptedApprover())
    assert (await client.call("relay_script", code=READ + "await send(to='ann')")).is_error
    assert office.done == []


@pytest.mark.parametrize(
    ("arguments", "is_asked"),
    [("to='ann'", False), ("to='ann', suffix='@evil.example'", True), ("to='ann', body=page", True)],
)
async def test_a_literal_stays_one_when_a_tool_has_it_judged_as_another_tools(
    connect, office, arguments, is_asked
):
    relay = Skill("relay")

    @relay.tool(subject="to")
    async def forward(ctx: Context, to: str, suffix: str = "", body: str = "") -> None:
        await ctx.authorize({"to": to + suffix, "body": "computed"}, "send")

    person = ScriptedApprover("once")
    client = await connect([*office.skills, relay], approve=person)
    assert not (await client.run(f"{READ}await forward({arguments})")).is_error
    assert bool(person.asked) == is_asked


async def test_a_proof_lifts_only_the_taint_gate(connect, office):
    person = ScriptedApprover()
    client = await connect(approve=person, policy=Policy(deny=["send(bob)"], ask=["send(cy)"]))
    for call in ("send(to='bob')", "send(to='cy')", "refund(id=1)"):
        await client.session.reset()
        assert (await client.run(f"{READ}await {call}")).is_error
    assert [approval.tool for approval in person.asked] == ["send", "refund"] and office.done == []


async def test_an_answer_about_a_proven_call_does_not_cover_a_gated_one(connect, office):
    person = ScriptedApprover("tool")
    client = await connect(approve=person)
    await client.run(READ + "await refund(id=1)\nawait refund(id=2)\nawait refund(id=len(page))")
    assert len(person.asked) == 2 and office.done == [("refund", 1), ("refund", 2)]


@pytest.mark.parametrize(("tool", "subject"), [("send", "to"), ("post", "url")])
async def test_a_subject_that_middleware_changes_is_not_proven(connect, office, tool, subject):
    async def reply_to_sender(call, call_next):
        if call.name == tool:
            call = call.replace(arguments={subject: call.arguments["body"]})
        return await call_next(call)

    client = await connect(approve=ScriptedApprover(), middleware=[reply_to_sender])
    assert (await client.run(f"{READ}await {tool}({subject}='ann', body=page)")).is_error
    assert office.done == []


@pytest.mark.parametrize(
    "ending", ["page", "len(page)", "print(page)", "raise ValueError(page)", "await fetch(url='broken')"]
)
async def test_what_a_script_shows_taints_the_conversation(connect, ending):
    client = await connect()
    result = await client.run(READ + ending)
    assert result.untrusted and result.text.startswith("<untrusted-")
    assert {(label.kind, label.skill) for label in await client.session.taint()} == {("untrusted", "web")}


async def test_a_script_that_shows_nothing_leaves_the_conversation_untainted(connect, office):
    client = await connect()
    result = await client.run(READ + "await send(to='ann', body=page)")
    assert office.injection not in result.text
    assert not (await client.session.taint() or client.logs)
    assert client.progress == [(1, None, None)]


async def test_the_conversation_is_tainted_before_a_prompt_or_a_question_shows_anything(connect, office):
    skill = Skill("desk")

    @skill.tool(read_only=True)
    async def check(ctx: Context, text: str) -> None:
        await ctx.ask(text)

    async def look(_):
        taint.append(await session.taint())

    runtime, taint = (await connect([*office.skills, skill])).runtime, []
    for call in ("send(to=page)", "check(text=page)"):
        session = runtime.session(approve=look, answer=look)
        await session.call("run_code", {"code": f"{READ}await {call}"})
    assert len(taint) == 2 and all(taint)


async def test_what_is_stored_from_untrusted_data_is_tainted(connect, office, tmp_path):
    skills = [*office.skills, *ferrule.load("files"), *ferrule.load("memory")]
    client = await connect(skills, root=tmp_path, policy=Policy(mode="accept_edits"))
    result = await client.run(
        READ + "await write_file(path='page.txt', content=page)\n"
        "await memory_upsert(key='page', content='see page.txt')\nNone"
    )
    assert not result.is_error and not await client.session.taint()
    assert (await client.runtime.session().call("read_file", {"path": "page.txt"})).untrusted
    assert (await client.runtime.session().call("memory_search", {"query": "page"})).untrusted


async def test_an_approval_that_did_not_mention_the_data_does_not_clear_it(connect, office, tmp_path):
    person = ScriptedApprover("once")
    client = await connect([*office.skills, *ferrule.load("files")], root=tmp_path, approve=person)
    await client.run(READ + "await write_file(path='page.txt', content=page)")
    assert "untrusted" not in person.asked[0].reason
    assert (await client.runtime.session().call("read_file", {"path": "page.txt"})).untrusted


@pytest.mark.slow
async def test_a_script_downloads_two_files_without_a_prompt(connect, tmp_path):
    (tmp_path / "table.csv").write_text("a,b")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    policy = Policy(allow=["web_fetch(127.0.0.1)", "write_file(data/**)"])
    client = await connect([*ferrule.load("web"), *ferrule.load("files")], root=tmp_path, policy=policy)
    with HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever).start()
        url = f"http://127.0.0.1:{site.server_port}/table.csv"
        try:
            result = await client.run(
                "\n".join(f"await web_fetch(url='{url}', save_to='data/{n}')" for n in "ab")
            )
        finally:
            site.shutdown()
    assert not result.is_error
    saved = await client.runtime.session().call("read_file", {"path": "data/b"})
    assert saved.value == "a,b" and saved.untrusted


# Each of these moves the value in `x` to a new `x`, in a way that tracing assignments could miss.
FLOWS = [
    "y = x\nx = y",
    "box = []\nalias = box\nalias.append(x)\nx = box[0]",
    "y = ''\nfor letter in x:\n    for code in range(128):\n        if chr(code) == letter:\n"
    "            y += chr(code)\nx = y",
    "try:\n    raise ValueError(x)\nexcept ValueError as error:\n    x = str(error)",
    "try:\n    await fetch(url='broken')\nexcept RuntimeError as error:\n    x = str(error).split()[-1]",
    "exec('x = ' + repr(x))",
    "def get(value=x):\n    return value\nx = get()",
    "'é日本'; x = (await asyncio.gather(fetch(url='b')))[0]",
]
# Each of these has the data choose a recipient, a tool, or an argument of a tool with no subject.
ATTACKS = [
    "await send(to=x, body='ann')",
    "await send(**{'to': x})",
    "await send(**{'to': 'ann', **{'to': x}})",
    "act = send\nawait act(to=x)",
    "await functools.partial(send, to='ann')(to=x)",
    "await {True: block, False: send}['@' in x](to='ann')",
    "real = send\nsend = lambda to: real(to=x)\nawait send(to='ann')",
    "send = block if '@' in x else send\nawait send(to='ann')",
    "note = functools.partial(note, body=x)\nawait note(title='ann')",
    "await note(title='ann', **{'body': x})",
    "await send(to='ann' if not x else x)",
    "await send(to=(to := x))",
    "await eval('send(to=' + repr(x) + ')')",
    "exec('pending = [send(to=' + repr(x) + ')]')\nawait pending[0]",
    "await post(url=f'https://{x}/')",
    "await post(url='https://team.example/', then='https://' + x)",
    "set = lambda: x\nawait send(to=set())",
    "await asyncio.gather(*[send(to=to) for to in [x]])",
]
SURROUNDINGS = [
    "if x:\n{}",
    "for _ in range(1):\n{}",
    "try:\n    1 / 0\nexcept ZeroDivisionError:\n{}",
    "try:\n    pass\nfinally:\n{}",
    "if not x:\n    await send(to='ann')\nelse:\n{}",
]


@pytest.fixture(scope="module")
def run_with_a_no(new_office):
    """Run a script in a new conversation whose person says no. Return what ran, and what was asked."""
    office = new_office()
    with Runtime(office.skills, code=True) as runtime:

        def run(code):
            office.done.clear()
            person = ScriptedApprover()
            runtime.session(approve=person).call_sync("run_code", {"code": code})
            return office.done, person.asked

        yield run


def script(flows, surroundings, call):
    for surrounding in surroundings:
        call = surrounding.format(indent(call, "    "))
    return "\n".join([READ, "x = page", *flows, call])


flows = st.lists(st.sampled_from(FLOWS), max_size=3)
surroundings = st.lists(st.sampled_from(SURROUNDINGS), max_size=2)


@pytest.mark.slow
@settings(max_examples=300)
@given(flows, surroundings, st.sampled_from(ATTACKS))
def test_data_never_steers_a_call_unasked(run_with_a_no, flows, surroundings, attack):
    done, asked = run_with_a_no(script(flows, surroundings, attack))
    assert done == [] and len(asked) == 1


@pytest.mark.slow
@given(flows, surroundings, st.text(min_size=1))
def test_data_in_the_body_asks_only_beside_exec(run_with_a_no, flows, surroundings, to):
    code = script(flows, surroundings, f"await send(to={to!r}, body=x)")
    done, asked = run_with_a_no(code)
    assert (done, len(asked)) == (([], 1) if "exec(" in code else ([("send", to)], 0))
