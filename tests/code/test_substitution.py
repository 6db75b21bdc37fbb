"""A script's `re.sub` gives what Python's does."""

import random
import re

import pytest

PATTERNS = [r"(?P<word>[a-z]+)(\d)?", r"(?P<word>é)|(,)", r"(?m)^(?P<word>\w)(.)"]
PIECES = [r"\1", r"\2", r"\g<1>", r"\g<word>", r"\g<0>", r"\n", r"\t", "\\\\", r"\.", "$1", "_x", "é", "\n"]


async def test_templates_agree_with_python(connect):
    chance = random.Random(3)
    text = "ab1 é,cd\nef2\n"
    cases = [
        [chance.choice(PATTERNS), "".join(chance.choices(PIECES, k=4)), chance.choice([0, 1, 9])]
        for _ in range(200)
    ]
    script = f"import re\n[re.subn(pattern, repl, {text!r}, count=count) for pattern, repl, count in {cases}]"
    result = await (await connect()).run(script)
    assert result.value == [list(re.subn(pattern, repl, text, count=n)) for pattern, repl, n in cases]


@pytest.mark.parametrize(
    "script",
    [
        "import json, re\nvalue = re.sub(r'(a)', r'\\1_old', 'ab')",
        "é = 1; import re as regex, json\nvalue = regex.sub(r'(a)', r'\\1_old', 'Ab', flags=regex.I)",
        "from re import (\n  sub as replace,\n)\nvalue = replace(r'(a)', r'\\1_old', 'ab')",
        "import re\np = re.compile('a')\nvalue = [p.sub('b', 'a'), p == re.compile('a'), str(p), {p: 1}[p]]",
        "from re import *\nvalue = sub(compile('(a)', I), r'\\1_old', 'Ab')",
        "import re\nvalue = re.compile('a').sub(lambda found: found.group().upper(), 'éaba', 1)",
        "import re\np = re.compile('(b)')\nvalue = [p.sub(r'\\1x', 'a'), p.split('abc'), p.findall('bb'),"
        " p.search('ab').start(), p.match('ab'), p.fullmatch('b').group(), len(list(p.finditer('bb'))),"
        " re.split(p, 'abcb', maxsplit=1), re.search(p, 'ab').end(), re.match(p, 'a'), re.fullmatch(p, 'a')]",
    ],
)
async def test_every_way_to_reach_sub(connect, script):
    expected = {}
    exec(script, expected)
    result = await (await connect()).run(f"{script}\nvalue")
    assert result.value == expected["value"], result.text


@pytest.mark.parametrize("group", [r"\2", r"\g<absent>"])
async def test_a_missing_group_is_an_error_at_its_line(connect, group):
    result = await (await connect()).run(f"import re\n\nre.sub('(a)', {group!r}, 'a')")
    assert result.is_error and result.text.startswith("Line 3: re.sub(") and "no such group" in result.text


async def test_the_module_gives_a_script_no_files(connect):
    result = await (await connect()).run("from pathlib import Path\nPath('/script_re.py').read_text()")
    assert "has no files" in result.text
