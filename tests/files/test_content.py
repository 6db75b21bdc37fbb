"""Reading, writing and editing one file."""

import asyncio
import itertools
import os
import subprocess
from collections import defaultdict
from unittest import mock

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import FERRULE, ferrule

from ferrule import Policy, Runtime, Skill, load
from ferrule.builtin.files import pages, reading, text
from ferrule.testing import Client, ScriptedApprover
from ferrule.workspace import paths


async def test_numbered_lines_and_pages(client, put):
    put("a.txt", "\ufeffone\r\ntwo\fstill two\r\nthree")
    assert (await client.call("read_file", path="a.txt")).text == "1\tone\n2\ttwo\fstill two\n3\tthree"
    page = await client.call("read_file", path="a.txt", offset=1, limit=1)
    assert page.text == "1\tone\n[3 lines in all. Go on at offset 2.]"
    assert page.value == "one\ntwo\fstill two\nthree"
    assert "only 3 lines" in (await client.call("read_file", path="a.txt", offset=4)).text
    put("mac.txt", "one\rtwo\r")
    assert (await client.call("read_file", path="mac.txt")).text == "1\tone\n2\ttwo"
    put("empty", "")
    assert (await client.call("read_file", path="empty")).text == "[The file is empty.]"


async def test_a_long_page_ends_on_a_whole_line(client, put):
    put("wide.txt", ("x" * 999 + "\n") * 500)
    *lines, note = (await client.call("read_file", path="wide.txt")).text.split("\n")
    assert lines == [f"{number}\t{'x' * 999}" for number in range(1, 40)]
    assert note == "[500 lines in all. Go on at offset 40.]"


async def test_an_image_is_known_by_its_content(client, put):
    data = put("shot.dat", b"\x89PNG\r\n\x1a\n\0\0").read_bytes()
    [image] = (await client.call("read_file", path="shot.dat")).content
    assert (image.data, image.mime_type) == (data, "image/png")


async def test_what_is_not_a_text_file_gets_a_clear_answer(client, root, put):
    os.mkfifo(root / "pipe")
    os.truncate(put("huge"), 10**11)
    (root / "loop").symlink_to("loop")
    put("folder/program", b"\x7fELF\0\0")
    answers = {"pipe": "FIFO", "huge": "limit is 50,000,000", "folder/program": "binary", "loop": "loop"}
    answers |= {"folder": "is a folder", "missing": "No such file", "huge/x": "Not a directory"}
    for path, words in answers.items():
        read = await client.call("read_file", path=path)
        edit = await client.call("edit_file", path=path, old_string="a", new_string="b")
        assert read.is_error and edit.is_error and words in read.text and words in edit.text
        assert (await client.call("write_file", path=path, content="x")).is_error == (path != "missing")


async def test_a_file_changes_only_as_this_conversation_last_saw_it(connect, put):
    path, one, other = put("a.txt", "old\n"), await connect(), await connect()
    calls = [("write_file", {"content": "new\n"}), ("edit_file", {"old_string": "old", "new_string": "new"})]
    await one.call("read_file", path="a.txt")
    for name, arguments in calls:
        assert "Read a.txt" in (await other.call(name, path="a.txt", **arguments)).text
    before = path.stat()
    path.write_text("OLD\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for name, arguments in calls:
        assert "changed since" in (await one.call(name, path="a.txt", **arguments)).text
    path.write_text("old\n")
    assert not (await one.call("write_file", path="./a.txt", content="new\n")).is_error
    assert path.read_text() == "new\n"


async def test_two_edits_in_one_model_turn_both_land_and_keep_the_mode(client, put, root):
    path = put("run.sh", "one\ntwo\n")
    path.chmod(0o751)
    edits = [
        ("edit_file", {"path": "run.sh", "old_string": word, "new_string": word.upper()})
        for word in ("one", "two")
    ]
    await client.session.run([("read_file", {"path": "run.sh"}), *edits])
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("ONE\nTWO\n", 0o751)
    assert os.listdir(root) == ["run.sh"]


async def test_ten_simultaneous_edits_make_ten_changes(client, put):
    path = put("a.txt", "".join(f"a{n}\n" for n in range(10)))
    await client.call("read_file", path="a.txt")
    await asyncio.gather(
        *(client.call("edit_file", path="a.txt", old_string=f"a{n}", new_string=f"b{n}") for n in range(10))
    )
    assert path.read_text() == "".join(f"b{n}\n" for n in range(10))


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"caf\xe9\r\na\r\nb\r\n", "a\nb", "a\nx\nb", b"caf\xe9\r\na\r\nx\r\nb\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\nb\r\nc\n", "a\nb\nc", "A\nb\nc", b"A\nb\r\nc\n"),
        (b"a\nb\n", "a\r\nb", "b\r\na", b"b\na\n"),
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\n", "", b"\xef\xbb\xbfb\r\n"),
        (b"cost\n", "cost", r"$& \1 $1", b"$& \\1 $1\n"),
    ],
)
async def test_an_edit_keeps_every_other_byte(client, put, before, old, new, after):
    path = put("a.txt", before)
    await client.call("read_file", path="a.txt")
    await client.call("edit_file", path="a.txt", old_string=old, new_string=new)
    assert path.read_bytes() == after


TEXT = st.text("ab\n", max_size=12)


@given(TEXT, TEXT.filter(bool), TEXT, TEXT, st.sampled_from(["\n", "\r\n", "\r"]))
def test_an_edit_is_str_replace_in_the_files_own_line_ends(start, old, end, new, ending):
    assume(old != new)
    whole = f"{start}{old}{end}\n"
    edited, count = text.replace(whole.replace("\n", ending).encode(), old, new, True)
    assert (edited.decode(), count) == (whole.replace(old, new).replace("\n", ending), whole.count(old))


async def test_a_rewrite_keeps_line_ends_and_a_link(client, put, root):
    path = put("real.txt", "\ufeffa\r\n")
    (root / "link.txt").symlink_to("real.txt")
    await client.call("read_file", path="real.txt")
    await client.call("write_file", path="link.txt", content="b\nc\n")
    assert path.read_bytes() == "\ufeffb\r\nc\r\n".encode() and (root / "link.txt").is_symlink()


async def test_a_failed_write_leaves_the_file_whole(client, put, root, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    path = put("a.txt")
    await client.call("read_file", path="a.txt")
    monkeypatch.setattr(paths.os, "replace", full)
    assert "No space left" in (await client.call("write_file", path="a.txt", content="new")).text
    assert (path.read_text(), os.listdir(root)) == ("text\n", ["a.txt"])


async def test_a_failed_match_shows_the_nearest_text(client, put):
    put("a.py", "".join(f"def step_{n}(x):\n\treturn x + {n}\n" for n in range(50)))
    await client.call("read_file", path="a.py")

    async def edit(old, **more):
        return (await client.call("edit_file", path="a.py", old_string=old, new_string="y", **more)).text

    assert (await edit("def step_31(x):\n    return x + 31")).endswith(
        "63\tdef step_31(x):\n64\t\treturn x + 31"
    )
    assert "Nothing in it is similar" in await edit("zzz")
    assert "occurs 50 times, first at lines 2 and 4" in await edit("return")
    assert await edit("return", replace_all=True) == "Edited a.py: 50 replacements."


async def test_the_approval_shows_a_diff(connect, put):
    path, person = put("a.txt", "one\ntwo\nthree\n"), ScriptedApprover("once", "no")
    client = await connect("default", person)
    await client.call("read_file", path="a.txt")
    await client.call("edit_file", path="a.txt", old_string="w", new_string="o")
    assert (await client.call("write_file", path="a.txt", content="one\ntoo\n")).refused
    assert " one\n-two\n+too\n three" in person.asked[0].text
    assert "replacing a.txt:\n@@\n one\n too\n-three" in person.asked[1].text
    assert path.read_text() == "one\ntoo\nthree\n"


def test_one_shot_calls_edit_and_create_but_never_overwrite(root, put):
    path, options = put("a.txt", "a0 a1 a2"), ["--root", str(root), "--mode", "accept_edits"]
    edit = [*FERRULE, "call", "files", "edit_file", "path=a.txt"]
    running = [subprocess.Popen([*edit, f"old_string=a{n}", f"new_string=b{n}", *options]) for n in range(3)]
    assert [process.wait() for process in running] == [0, 0, 0]
    blind = ferrule("call", "files", "write_file", "path=a.txt", "content=x", *options)
    assert (blind.returncode, path.read_text()) == (1, "b0 b1 b2") and "Use edit_file" in blind.stderr
    assert ferrule("call", "files", "write_file", "path=new/b.txt", "content=x", *options).returncode == 0
    assert (root / "new/b.txt").read_text() == "x"


async def test_a_rewrite_does_not_lose_stray_bytes(client, put):
    file = put("menu.txt", b"caf\xe9\nth\xe9\n")
    shown = (await client.call("read_file", path="menu.txt", encoding="utf-8")).text
    assert shown == "1\tcaf\ufffd\n2\tth\ufffd"
    result = await client.call("write_file", path="menu.txt", content="caf\ufffd\n")
    assert "not UTF-8" in result.text and file.read_bytes() == b"caf\xe9\nth\xe9\n"
    assert not (await client.call("write_file", path="menu.txt", content="café\n")).is_error


@pytest.mark.parametrize(
    ("start", "encoding"), [("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be"), ("", "cp1251")]
)
async def test_a_file_is_read_searched_and_changed_in_its_own_encoding(client, put, start, encoding):
    file = put("log.txt", f"{start}диск заполнен\r\nошибка записи\r\n".encode(encoding))
    note, *lines = (await client.call("read_file", path="log.txt")).text.split("\n")
    assert encoding[:6] in note and lines == ["1\tдиск заполнен", "2\tошибка записи"]
    assert (await client.call("grep", pattern="ошибка")).text == "log.txt:2:ошибка записи"
    await client.call("edit_file", path="log.txt", old_string="заполнен\nошибка", new_string="пуст\nнет")
    assert file.read_bytes() == f"{start}диск пуст\r\nнет записи\r\n".encode(encoding)
    await client.call("write_file", path="log.txt", content="всё\n")
    assert file.read_bytes() == f"{start}всё\r\n".encode(encoding)
    await client.call("write_file", path="log.txt", content="всё\n", encoding="utf-8")
    assert file.read_bytes() == "всё\r\n".encode()


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"a caf\xe9 here\n", "cp1252, which has no '東'"), (b"\xff\xfea\0\0\xd8b\0", "would not write back")],
)
async def test_an_edit_that_the_encoding_cannot_hold_changes_nothing(client, put, data, said):
    file = put("a.txt", data)
    await client.call("read_file", path="a.txt")
    result = await client.call("edit_file", path="a.txt", old_string="a", new_string="東", replace_all=True)
    assert said in result.text and file.read_bytes() == data


@pytest.mark.parametrize(
    ("written", "typed", "said"),
    [
        ("5\u00a0km", "5 km", "has U+00A0 (no-break space), and"),
        ("to\u200bken", "token", "has U+200B (zero width space), and"),
        ("the\u0301", "thé", "has U+0301 (combining acute accent), and"),
        ("1 PM", "1\u202fPM", "has none, and"),
    ],
)
async def test_an_invisible_difference_is_pointed_out(client, put, written, typed, said):
    put("a.txt", f"first\n{written}\n")
    await client.call("read_file", path="a.txt")
    edit = await client.call("edit_file", path="a.txt", old_string=typed, new_string="x")
    assert "line 2" in edit.text and said in edit.text
    put(f"{written}/b.txt")
    assert said in (await client.call("read_file", path=f"{typed}/b.txt")).text
    assert said in (await client.call("list_files", path=typed)).text


async def test_a_lookalike_name_that_may_not_be_read_is_not_revealed(connect, put):
    put("pay\u00a0roll.txt")
    client = await connect(deny="read_file(pay\u00a0roll.txt)")
    assert "No such file" in (await client.call("read_file", path="pay roll.txt")).text


async def test_a_long_line_counts_as_read_only_once_all_its_parts_are_shown(client, put):
    put("a.json", "x" * 100_000)
    for column in (1, 40_001, 80_001):
        assert (await client.call("write_file", path="a.json", content="")).is_error
        shown = (await client.call("read_file", path="a.json", column=column)).text
        assert shown.count("x") == min(40_000, 100_001 - column)
    assert not (await client.call("write_file", path="a.json", content="")).is_error


async def test_an_edit_does_not_move_unread_lines_out_of_sight(client, put):
    put("a.txt", "one\ntwo\nunread\nfour\nfive\n")
    await client.call("read_file", path="a.txt", limit=2)
    await client.call("edit_file", path="a.txt", old_string="one\ntwo\n", new_string="")
    await client.call("read_file", path="a.txt", offset=3)
    assert "Read on at offset 1" in (await client.call("write_file", path="a.txt", content="")).text


async def test_a_large_file_is_read_once_for_all_its_pages_and_again_once_changed(client, put, monkeypatch):
    monkeypatch.setattr(reading, "SETTLED_NS", -(10**10))
    names = ["a.txt", "b.txt", "big.txt"]
    for name in names:
        file = put(name, "".join(f"{number}\n" for number in range(1, 100_000)))
    with mock.patch.object(paths, "read", wraps=paths.read) as read:
        for line, name in itertools.product((1, 50_000, 99_999), names):
            page = await client.call("read_file", path=name, offset=line, limit=1)
            assert page.text.split("\n")[0] == f"{line}\t{line}"
    assert read.call_count == len(names)
    file.write_text("new\n" + file.read_text())
    assert (await client.call("read_file", path="big.txt", limit=1)).text.startswith("1\tnew")


async def test_a_file_is_replaced_only_once_all_of_it_has_been_read(client, put):
    put("a.txt", "one\ntwo\nthree\nfour\n")

    async def replacing():
        return (await client.call("write_file", path="a.txt", content="new\n")).text

    await client.call("read_file", path="a.txt", limit=2)
    await client.call("read_file", path="a.txt", offset=4)
    assert "Read on at offset 3" in await replacing()
    assert not (await client.call("edit_file", path="a.txt", old_string="one", new_string="1")).is_error
    assert "Read on at offset 3" in await replacing()
    await client.call("read_file", path="a.txt", offset=3)
    await client.call("read_file", path="a.txt", limit=1)
    assert await replacing() == "Wrote 4 bytes to a.txt."


async def test_a_write_that_cannot_be_meant_says_why(client, put):
    put("a.txt", "one\r\n")
    assert "names a folder" in (await client.call("write_file", path="new/", content="")).text
    assert (
        "one of its folders is a file" in (await client.call("write_file", path="a.txt/b", content="")).text
    )
    await client.call("read_file", path="a.txt")
    edit = await client.call("edit_file", path="a.txt", old_string="\r\n", new_string="\n")
    assert "but for line ends" in edit.text


@given(st.text("aé😀\r\n", min_size=1), st.integers(1, 5), st.integers(4, 12))
def test_the_pages_of_a_file_hold_each_character_once(content, limit, size):
    shown, start = defaultdict(str), pages.START
    with mock.patch.multiple(pages, PAGE_BYTES=size, BLOCK_BYTES=size):
        file = pages.Pages(content.encode())
        while start:
            page, start = file.page(start, limit)
            for line in page.split("\n")[: -1 if start else None]:
                number, _, part = line.partition("\t")
                shown[int(number)] += part
    assert shown == dict(enumerate(text.lines_of(content.encode()), 1))


async def test_overlapping_edits_of_one_file_all_land(root, put):
    path = put("list.txt", "".join(f"todo {number}\n" for number in range(10)) + "padding\n" * 50_000)
    [files] = load("files")
    overlapping = Skill("files", items=files.items, concurrency_safe=True)
    async with Client(overlapping, root=root, policy=Policy("accept_edits")) as client:
        await client.call("read_file", path="list.txt")
        edits = [{"old_string": f"todo {number}", "new_string": f"done {number}"} for number in range(10)]
        results = await asyncio.gather(*(client.call("edit_file", path="list.txt", **edit) for edit in edits))
    assert not any(result.is_error for result in results)
    assert path.read_text().count("done") == 10


@pytest.mark.parametrize(
    ("content", "is_tainted"),
    [("a short note\n", False), ("a long note\n" * 1001, True), ("a hidden\U000e0041 note\n", True)],
    ids=["whole", "cut", "invisible"],
)
async def test_a_change_that_a_person_saw_whole_is_untainted(connect, content, is_tainted):
    client = await connect(approve=ScriptedApprover("once"))
    await client.call("news")
    await client.call("write_file", path="note.txt", content=content)
    assert (await (await connect()).call("read_file", path="note.txt")).untrusted == is_tainted


@pytest.mark.slow
async def test_a_script_reads_the_whole_text_or_the_lines_that_it_asks_for(run_script, put):
    put("a.txt", content := "".join(f"{number}\n" for number in range(1, 5001)))
    assert (await run_script("await read_file(path='a.txt')")).value == content
    assert (await run_script("await read_file(path='a.txt', limit=2)")).value == "1\n2\n"
    assert (await run_script("await read_file(path='a.txt', offset=4999, limit=9)")).value == "4999\n5000\n"
    put("empty.txt", "")
    assert (await run_script("len(await read_file(path='empty.txt'))")).value == 0


@pytest.mark.slow
async def test_only_a_script_may_replace_a_file_that_only_a_script_has_read(script_session, run_script, put):
    file = put("a.txt", "line\n" * 5000)
    replace = "await write_file(path='a.txt', content=(await read_file(path='a.txt'{})).upper())"
    assert "Read all of a.txt" in (await run_script(replace.format(", limit=2"))).text
    assert not (await run_script(replace.format(""))).is_error
    direct = await script_session.call("write_file", {"path": "a.txt", "content": "lost"})
    assert "Read on at offset 1" in direct.text
    assert file.read_text() == "LINE\n" * 5000


@pytest.mark.slow
@pytest.mark.parametrize("middle", ["pass", "await edit_file(path='a.txt', old_string='o', new_string='o!')"])
async def test_a_resumed_script_does_not_replace_what_changed_while_it_waited(root, put, middle):
    file = put("a.txt", "one\n")
    gate = Skill("gate")
    gate.tool(lambda: None, name="pause")
    script = f"text = await read_file(path='a.txt')\nawait pause()\n{middle}\n"
    request = {"code": f"{script}await write_file(path='a.txt', content=text.upper())"}
    policy = Policy("accept_edits", ask=["pause"])
    async with Runtime([*load("files"), gate], root=root, policy=policy, code=True) as runtime:
        session = runtime.session()

        async def run_with_pause(content):
            stopped = await session.call("run_code", request)
            put("a.txt", content)
            await session.call("read_file", {"path": "a.txt"})
            await runtime.answer(stopped.approval.id, "once")
            return await session.call("run_code", request)

        assert "has changed since this script read it" in (await run_with_pause("one\nmine\n")).text
        assert file.read_text().endswith("mine\n")
        assert not (await run_with_pause(file.read_text())).is_error
        assert file.read_text().endswith("MINE\n")
