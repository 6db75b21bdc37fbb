import json
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import Tool, ToolError
from ferrule.core.data import nests_too_deep
from ferrule.core.errors import Invalid
from ferrule.core.schema.validation import Validator
from ferrule.core.template import UriTemplate

ADDRESS = {"type": "object", "properties": {"street": {"type": "string"}, "floor": {"type": "integer"}}}
VALIDATOR = Validator(
    {
        "type": "object",
        "additionalProperties": False,
        "$defs": {"Address": ADDRESS | {"additionalProperties": False}},
        "properties": {
            "count": {"type": "integer", "maximum": 10},
            "flag": {"type": "boolean"},
            "text": {"type": "string"},
            "size": {"enum": [1, 2]},
            "colour": {"enum": ["red", "blue"]},
            "tags": {"type": "array", "items": {"type": "integer"}},
            "scores": {"type": "object", "additionalProperties": {"type": "integer"}},
            "home": {"$ref": "#/$defs/Address"},
            "work": {"anyOf": [{"$ref": "#/$defs/Address"}, {"type": "null"}]},
            "either": {
                "anyOf": [
                    {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}},
                    {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}},
                ]
            },
        },
    }
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.sampled_from(["7", "[]", "true"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "floor"]), inner),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"count": "7"}, {"count": 7}),
        ({"flag": "true", "size": "2"}, {"flag": True, "size": 2}),
        ({"count": None, "home": None}, {}),
        ({"home": {"floor": None}}, {"home": {}}),
        ({"work": None}, {"work": None}),
        ({"text": 2024}, {"text": "2024"}),
        ({"count": "", "work": "", "text": ""}, {"text": ""}),
        ({"tags": '[1, "2"]'}, {"tags": [1, 2]}),
        ({"work": '{"floor": "3"}'}, {"work": {"floor": 3}}),
        ({"text": '{"a": 1}', "count": "1"}, {"text": '{"a": 1}', "count": 1}),
        ('{"count": 1}', {"count": 1}),
    ],
)
def test_repairs(sent, meant):
    assert VALIDATOR.accept(sent) == meant


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"count": True}, "count: expected integer, got true."),
        ({"count": "7.5"}, 'count: expected integer, got "7.5".'),
        ({"count": "99"}, "count: the value is greater than the maximum of 10 (got 99)."),
        ({"text": 1.1}, "text: expected string, got 1.1."),
        ({"text": True}, "text: expected string, got true."),
        ({"scores": {"ann": ""}}, 'scores.ann: expected integer, got "".'),
        ({"cuont": 1}, "cuont: unknown key. Did you mean 'count'?"),
        ({"home": {"stret": "x"}}, "home.stret: unknown key. Did you mean 'street'?"),
        ({"work": {"stret": "x"}}, "work.stret: unknown key. Did you mean 'street'?"),
        ({"work": 4}, "work: expected object or null, got 4."),
        ({"colour": "reed"}, "Did you mean 'red'?"),
        ({"tags": [1, None]}, "tags[1]: expected integer, got null."),
        ({"scores": {"ann": None}}, "scores.ann: expected integer, got null."),
        ({"either": {"a": "1", "b": "2"}}, "expected integer"),
        ("{broken", "expected object"),
        ({"tags": "[" * 100_000}, "tags: expected array"),
    ],
)
def test_refusals_name_the_cause(sent, message):
    with pytest.raises(ToolError) as raised:
        VALIDATOR.accept(sent)
    assert message in str(raised.value)
    assert len(str(raised.value)) < 1000


def test_a_deep_mistake_in_a_recursive_union_is_named_or_repaired():
    branch = {"type": "array", "items": {"$ref": "#/$defs/Tree"}}
    tree = {"anyOf": [branch | {"maxItems": size} for size in (1, 2, 3)] + [{"type": "integer"}]}
    validator = Validator({"$ref": "#/$defs/Tree", "$defs": {"Tree": tree}})
    assert validator.accept([["1"]]) == [[1]]
    assert validator.accept(json.loads("[" * 100 + '"1"' + "]" * 100)) == json.loads(
        "[" * 100 + "1" + "]" * 100
    )
    with pytest.raises(ToolError, match=r"(\[0\]){100}: expected array or integer, got true"):
        validator.accept(json.loads("[" * 100 + "true" + "]" * 100))


def test_no_reference_is_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with pytest.raises(ToolError, match="schema is not valid"):
        Validator({"$ref": (tmp_path / "schema.json").as_uri()})


@given(st.dictionaries(st.sampled_from(sorted(VALIDATOR.schema["properties"])), JSON, max_size=3))
def test_what_is_accepted_is_valid_and_the_input_is_untouched(sent):
    before = deepcopy(sent)
    try:
        accepted = VALIDATOR.accept(sent)
    except ToolError:
        assert not VALIDATOR.is_valid(sent)
    else:
        assert VALIDATOR.is_valid(accepted)
        assert accepted is sent or not VALIDATOR.is_valid(sent)
    assert sent == before


@given(st.integers(1, 12), st.integers(1, 12))
def test_nesting_is_counted_exactly(depth, limit):
    assert nests_too_deep(json.loads('[{"a":' * depth + "1" + "}]" * depth), limit) == (2 * depth > limit)


@pytest.mark.parametrize(
    ("template", "uri", "variables"),
    [
        ("notes://{title}", "notes://a%20b", {"title": "a b"}),
        ("notes://{title}", "notes://a/b", None),
        ("notes://{title}", "notes://..%2Fsecret", None),
        ("notes://{title}", "notes://%2Fetc", None),
        ("file:///{+path}", "file:///a/b.txt", {"path": "a/b.txt"}),
        ("file:///{path*}", "file:///a/../b", None),
        ("x://a{/b,c}{.ext}", "x://a/1/2.json", {"b": "1", "c": "2", "ext": "json"}),
        ("x://{id}{?page,size}", "x://1?size=2&other=3", {"id": "1", "size": "2"}),
        ("x://{a}-{b}-{c}/end", "x://" + "-" * 50_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_uri_templates(template, uri, variables):
    assert UriTemplate(template).match(uri) == variables


def test_patterns_are_read_as_their_authors_meant():
    for pattern in (r"^[\w-.]+$", r"^[\w-_]+$", r"^\w[\w-]{0,254}$", r"^[\w+=,.@-]{1,2048}$"):
        assert [*map(Validator({"pattern": pattern}).is_valid, ("é-b", "名前", "a b", "a;"))] == [1, 1, 0, 0]
    with pytest.raises(Invalid, match=r'does not match "\^\\w\+\$"'):
        Validator({"pattern": r"^\w+$"}).accept("a b")


def test_a_pattern_that_does_not_compile_stops_only_a_tool_of_ones_own():
    tool = Tool("t", "", print, {"properties": {"a": {"pattern": r"^{\w+}$"}}})
    assert tool.replace(imported=True).validator.is_valid({"a": "{b}"})
    with pytest.raises(ToolError, match="not valid at properties/a/pattern"):
        tool.validator.is_valid({})
