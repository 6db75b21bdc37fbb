from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import NotFound, Policy, Refused, Runtime, Skill
from ferrule.core.template import UriTemplate, normal_uri


@pytest.mark.parametrize(
    ("template", "uri", "variables"),
    [
        ("menu://all/thé vert/{size}", "menu://all/th%c3%a9%20vert/big", {"size": "big"}),
        ("menu://all/th%C3%A9/{size}", "MENU://All/thé/Big", {"size": "Big"}),
        ("menu://all/tea/{size}", "menu://all/Tea/big", None),
        ("x://{name}", "x://Ann%2541", {"name": "Ann%41"}),
        ("x://{name}", "x://%FF", None),
        ("x://{name}", "x://%2e%2e", None),
        ("x://a/{name}{.ext}", "x://a/b.tar.gz", {"name": "b.tar", "ext": "gz"}),
        ("x://a/{name}{.ext}", "x://a/b", {"name": "b"}),
        ("x://a{/b,c}", "x://a/1", {"b": "1"}),
        ("x://a/{b,c}", "x://a/1,2", {"b": "1", "c": "2"}),
        ("x://a/{b}{;c,d,e}", "x://a/1;c;e=2", {"b": "1", "c": "", "e": "2"}),
        ("x://a{?b,c}{#d}", "x://a?c=&b=1+2%26#e/f", {"b": "1+2&", "c": "", "d": "e/f"}),
        ("x://a?b=1{&c}", "x://a?b=1&c=2", {"c": "2"}),
        ("x://a/{+b}{?c}", "x://a/1/2?c=3", {"b": "1/2", "c": "3"}),
        ("x://a/{b:2}", "x://a/123", None),
        ("x://a/{b:1}/{b}", "x://a/c/cat", {"b": "cat"}),
        ("x://a/{b}/{b}", "x://a/1/2", None),
    ],
)
def test_matching(template, uri, variables):
    assert UriTemplate(template).match(uri) == variables


@given(st.lists(st.text("a é,/;&=%+?#", max_size=4).map("a{}".format), min_size=1, max_size=3))
def test_a_list_comes_back_from_each_kind_of_expansion(items):
    escaped = [quote(item, safe="") for item in items]
    expansions = {
        "{v}": ",".join(escaped),
        "{/v*}": "".join(f"/{item}" for item in escaped),
        "{.v*}": "".join(f".{item}" for item in escaped),
        "{;v*}": "".join(f";v={item}" for item in escaped),
        "{?v}": "?v=" + ",".join(escaped),
        "{?v*}": "?" + "&".join(f"v={item}" for item in escaped),
    }
    for expression, text in expansions.items():
        assert UriTemplate(f"x://a/b{expression}").match(f"x://a/b{text}", ["v"]) == {"v": items}


def test_equivalent_uris_have_one_spelling():
    assert normal_uri("HTTP://Shop.example/%7eann/thé%2f") == "http://shop.example/~ann/th%C3%A9%2F"


async def test_a_function_gets_lists_and_defaults():
    skill = Skill("notes")

    @skill.resource("notes://find{/folder}{?tags*}")
    def find(folder: str, tags: list[int] | None = None) -> str:
        return f"{folder} {tags}"

    async with Runtime(skill) as runtime:
        session = runtime.session()
        assert (await session.read("notes://find/a?tags=1&tags=2"))[0].text == "a [1, 2]"
        assert (await session.read("notes://find/a"))[0].text == "a None"
        with pytest.raises(NotFound):
            await session.read("notes://find")


async def test_every_spelling_of_a_uri_reads_it_under_the_same_rules():
    skill = Skill("menu")

    @skill.resource("menu://all/thé vert")
    def tea() -> str:
        return "green"

    async with Runtime(skill) as runtime:
        assert (await runtime.session().read("MENU://all/th%c3%a9%20vert"))[0].text == "green"
    async with Runtime(skill, policy=Policy(deny=["tea(menu://all/th%C3%A9*)"])) as runtime:
        with pytest.raises(Refused):
            await runtime.session().read("menu://all/thé vert")
