"""list_files, glob and grep."""

import os
import random
import subprocess

import pytest
from support import program

from ferrule.builtin.files import search


@pytest.fixture
def tree(put):
    for name in ("a.py", "src/b.py", "src/deep/c.ts", ".ci/d.py", "build/e.py", "src/f.log", ".git/HEAD"):
        put(name, f"needle in {name}\n")
    put(".gitignore", "build/\r\n*.log\r\n")


async def test_list_files(client, tree):
    assert (await client.call("list_files", path="src")).text == "b.py\ndeep/\nf.log"
    assert (await client.call("list_files", path="src", limit=1)).text.startswith("b.py\n[Stopped at 1.")
    assert "no folder a.py" in (await client.call("list_files", path="a.py")).text


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ({"pattern": "*.py"}, "a.py"),
        ({"pattern": "**/*.py"}, ".ci/d.py a.py src/b.py"),
        ({"pattern": "./src/**/*.{py,ts}"}, "src/b.py src/deep/c.ts"),
        ({"pattern": "**", "path": "src"}, "src/b.py src/deep/c.ts"),
        ({"pattern": "*/[!a-c].p?", "include_ignored": True}, ".ci/d.py build/e.py"),
        ({"pattern": "*", "path": "build"}, "build/e.py"),
        ({"pattern": "**/HEAD", "include_ignored": True}, "No files match."),
    ],
)
async def test_glob(client, tree, arguments, names):
    assert (await client.call("glob", arguments)).text.split() == names.split()


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        (None, ".ci/d.py a.py src/b.py src/deep/c.ts"),
        ("*.py", ".ci/d.py a.py src/b.py"),
        ("src/**", "src/b.py src/deep/c.ts"),
        (["*.py", "!src"], ".ci/d.py a.py"),
        (["!*.py"], "src/deep/c.ts"),
        ("*.log", "No files match the glob *.log"),
    ],
)
async def test_grep_honours_globs_and_gitignore(client, tree, glob, names):
    assert (
        await client.call("grep", pattern="needle", glob=glob, files_only=True)
    ).text.split() == names.split()


async def test_gitignore_holds_outside_a_repository_and_not_from_above_the_root(client, put):
    put(".gitignore", "b.txt\n")
    for name in ("a.txt", "b.txt", "src/a.txt", "src/b.txt"):
        put(name)
    assert (await client.call("glob", pattern="*.txt", path="src")).text == "src/a.txt"
    put("../.gitignore", "*\n")
    assert (await client.call("glob", pattern="**/*.txt")).text == "a.txt\nsrc/a.txt"
    assert (await client.call("glob", pattern="*.txt", path="src")).text == "src/a.txt"
    put(".gitignore", "/src/a.txt\n/build\n")
    put("build/c.txt")
    assert (await client.call("glob", pattern="*.txt", path="src")).text == "src/b.txt"
    assert (await client.call("glob", pattern="*.txt", path="build")).text == "build/c.txt"


async def test_grep_agrees_with_ripgrep(client, root, put):
    choose = random.Random(7).choice
    words = ["foo", "Foo bar", "", "é", "bar(", "  ", "-x", "baz foo"]
    for number in range(30):
        lines = [choose(words) for _ in range(choose([0, 1, 5, 30]))]
        put(f"d{number % 3}/f{number:02}.txt", "\n".join(lines) + choose(["", "\n"]))
    for pattern in ["foo", "^foo$", "^$", "^", r"bar\(", "É", r"o\s+b", "[^a-z]$", "-x", "z*"]:
        for context, ignore_case in [(0, False), (2, True)]:
            flags = ["-n", "--sort=path", f"-C{context}", "-i" if ignore_case else "-s", "-e", pattern, "."]
            expected = subprocess.run(
                [program("rg"), *flags], cwd=root, capture_output=True, text=True
            ).stdout
            found = await client.call(
                "grep", pattern=pattern, context=context, ignore_case=ignore_case, limit=999
            )
            assert found.text == (expected.replace("./", "").removesuffix("\n") or "No matches."), pattern


async def test_grep_on_awkward_files(client, root, put):
    put("windows.txt", b"\xef\xbb\xbfneedle\r\ncaf\xe9 needle\r\n")
    put("binary", b"\0needle")
    put("long.js", "x" * 100_000 + " needle " + "y" * 100_000)
    put(os.fsdecode(b"caf\xe9.txt"), "needle")
    os.truncate(put("huge.log", "words\n" * 20_000), 10**10)
    os.mkfifo(root / "pipe")
    lines = (await client.call("grep", pattern="^needle$|needle | needle$")).text.split("\n")
    assert lines[0] == r"caf\udce9.txt:1:needle"
    assert "x needle y" in lines[1] and len(lines[1]) < 600
    assert lines[2:4] == ["windows.txt:1:needle", "windows.txt:2:caf\ufffd needle"]
    assert lines[4].startswith("[huge.log was not searched") and len(lines) == 5


async def test_grep_is_capped_and_takes_any_pattern(client, put):
    put("a.txt", "a" * 100_000 + "!\nx\nx\n")
    put("b.txt", "x (\n")
    assert (await client.call("grep", pattern="^(a+)+$")).text == "No matches."
    assert (await client.call("glob", pattern="*a" * 50)).text == "No files match."
    assert "Stopped" not in (await client.call("grep", pattern="x", limit=3)).text
    assert (await client.call("grep", pattern="x", limit=2)).text.startswith(
        "a.txt:2:x\na.txt:3:x\n[Stopped at 2"
    )
    assert "pattern is not valid: missing )" in (await client.call("grep", pattern="(")).text
    assert (await client.call("grep", pattern="(", literal=True, path="b.txt")).text == "b.txt:1:x ("
    assert "glob '{a' is not valid" in (await client.call("glob", pattern="{a")).text


@pytest.mark.parametrize("pattern", ["a\nb", r"a\nb"])
async def test_grep_says_why_a_pattern_of_two_lines_finds_nothing(client, put, pattern):
    put("a.txt", "a\nb\n")
    assert "one line at a time" in (await client.call("grep", pattern=pattern)).text


async def test_a_dot_matches_a_byte_of_another_encoding(client, put):
    put("a.txt", b"caf\xe9 au lait\n")
    assert (await client.call("grep", pattern="caf.*lait")).text == "a.txt:1:café au lait"


async def test_a_script_gets_lists(run_script, put):
    put("src/a.py", "one\nneedle\nthree\n")
    assert (await run_script("await list_files()")).value == ["src/"]
    assert (await run_script("await glob(pattern='**/*.py')")).value == ["src/a.py"]
    assert (await run_script("await grep(pattern='needle', files_only=True)")).value == ["src/a.py"]
    assert (await run_script("await grep(pattern='one', context=1)")).value == [
        {"path": "src/a.py", "line": 1, "text": "one"},
        {"path": "src/a.py", "line": 2, "text": "needle", "is_context": True},
    ]
    for tool in ("glob", "grep"):
        assert (await run_script(f"len(await {tool}(pattern='absent'))")).value == 0


async def test_a_script_gets_a_name_that_is_not_utf8_escaped(run_script, put):
    put(os.fsdecode(b"caf\xe9.txt"), "needle")
    script = """[
        await list_files(),
        await glob(pattern='*'),
        await grep(pattern='needle', files_only=True),
        [line['path'] for line in await grep(pattern='needle')],
    ]"""
    assert (await run_script(script)).value == [[r"caf\udce9.txt"]] * 4


async def test_a_python_callers_value_says_where_it_was_cut(client, put):
    put("a.txt", "x\n" * 201)
    assert (await client.call("grep", pattern="x")).value.endswith("Narrow the search, or raise limit.]")


@pytest.mark.slow
async def test_a_script_gets_every_result_whole_unless_it_sets_a_limit(run_script, put):
    for number in range(1001):
        put(f"{number}.txt", "x" * 600)
    put(".env", "x")
    for call in ("list_files(", "glob(pattern='*', ", "grep(pattern='x', "):
        assert (await run_script(f"len(await {call}))")).value == 1001
        assert (await run_script(f"len(await {call}limit=3))")).value == 3
    assert (await run_script("(await grep(pattern='x'))[0]['text']")).value == "x" * 600


@pytest.mark.slow
async def test_a_script_gets_an_error_in_place_of_a_partial_list(run_script, put, monkeypatch):
    put("a.txt", "x\nx\nx\n")
    os.truncate(put("huge.log", "words\n" * 20_000), 10**10)
    assert "huge.log was not searched" in (await run_script("await grep(pattern='x')")).text
    script = "len(await grep(pattern='x', glob='!huge.log'))"
    assert (await run_script(script)).value == 3
    monkeypatch.setattr(search, "MAX_LIMIT", 2)
    assert "more than 2 results" in (await run_script(script)).text


@pytest.mark.slow
async def test_a_script_survives_a_name_that_is_not_utf8(run_script, put):
    put(os.fsdecode(b"caf\xe9.txt"), "needle")
    result = await run_script("[len(await glob(pattern='*')), len(await grep(pattern='needle'))]")
    assert result.value == [1, 1], result.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
async def test_grep_searches_utf16_without_a_bom_and_still_skips_binary_files(client, put, encoding):
    put("log.txt", "first line\r\nthe needle is here, in a caf\xe9\r\n".encode(encoding))
    put("a.bin", b"\x7fELF\0\0\0\0needle\n")
    put("b.bin", b"needle\0\1\2\3\4\5")
    for path in (".", "log.txt"):
        result = await client.call("grep", pattern="needle", path=path)
        assert result.text == "log.txt:2:the needle is here, in a caf\xe9"
