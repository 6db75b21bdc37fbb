import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ferrule import SetupError
from ferrule.sources.documents import parse_document, parse_yaml, write_document

TEXT = st.text(st.characters(codec="utf-8"), max_size=12) | st.sampled_from(["//", "/*", ",]", '",}', "\\"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.parametrize(
    "word", ["on", "no", "NO", "yes", "=", "12:30", "2020-01-01", "1_000", "0123", "1.2.3", ".inf", "1e999"]
)
def test_yaml_words_stay_text(word):
    assert parse_yaml(f"key: {word}") == {"key": word}


def test_yaml_has_the_types_of_json_and_text_keys():
    text = "200: [1e3, -2, 0x1F, .5, ~, True, '7', !!str 8, !!int '9']\n1.10:\ntrue: null"
    expected = {"200": [1000.0, -2, 31, 0.5, None, True, "7", "8", 9], "1.10": None, "true": None}
    assert parse_yaml(text) == expected


def test_a_schema_for_strings_keeps_the_spelling_of_its_numbers():
    text = "enum: [1.10, 2.0, 1e3, v1]\ndefault: 1.10\nmaxLength: 9.0\ntype: "
    as_text = {"enum": ["1.10", "2.0", "1e3", "v1"], "default": "1.10", "maxLength": 9, "type": "string"}
    assert parse_yaml(f"{text}string") == as_text
    assert parse_yaml(f"{text}number")["enum"] == [1.1, 2, 1000, "v1"]


def test_yaml_merges_let_own_keys_win():
    text = "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}"
    assert parse_yaml(text)["c"] == {"x": 1, "y": 3, "z": 2}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", BOMB, "line 8: its aliases expand"),
        ("a.yaml", CHAIN, "nests more than 128"),
        ("a.yaml", "a: &a [*a]", r"line 1: an alias has no"),
        ("a.yaml", "[" * 100_000, "line 1: .*nest"),
        ("a.yaml", "- " * 200, "nests more than 128"),
        ("a.yaml", "a: 1\nb: c: d", "line 2"),
        ("a.yaml", "a: 1\nb: \0", "line 2"),
        ("a.yaml", "a: 1\n---\nb: 2", "line 3: a second document"),
        ("a.yaml", "a: {{b}}", "line 1: a key must be text"),
        ("a.json", '{\n/* one\ntwo */\n"a": 1 "b": 2}', "line 4"),
        ("a.json", '{\n"command": "C:\\Users\\app.exe"}', r"Invalid \\escape: line 2"),
        ("a.json", '{"NaN": 1,\n"maximum": -Infinity}', "-Infinity is not a JSON number: line 2"),
        ("a.json", "[" * 100_000, "nests more than 128"),
        ("a.json", '"\\' * 100_000, "line 1"),
        ("a.toml", "a = 1\nb = ", "end of document"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named(name, text, message):
    with pytest.raises(SetupError, match=f"{name} cannot be read: .*{message}"):
        parse_document(text.encode(), name)


def test_a_legacy_encoding_is_named_with_its_line():
    with pytest.raises(SetupError, match="line 2 is not UTF-8"):
        parse_document("a: 1\nb: café".encode("cp1252"), "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{ // é\n"a": ["é",],\n}'), ("a.yaml", "# é\na:\n- é\n"), ("a.toml", '# é\na = ["é"]\n')],
)
def test_windows_files_read_the_same(name, text, encoding):
    assert parse_document(text.replace("\n", "\r\n").encode(encoding), name) == {"a": ["é"]}


@given(DATA)
def test_comments_and_trailing_commas_change_nothing(data):
    text = json.dumps([data], indent=1).replace("\n", ' /* "a */ // b, ]\n').removesuffix("]") + ", // c\n]"
    assert parse_document(text.encode(), "a.json") == [data]


@given(DATA)
def test_yaml_round_trips(data):
    assert parse_yaml(yaml.safe_dump([data, data], default_style='"')) == [data, data]


def test_writing_keeps_a_link_and_a_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    write_document(real, b"old")
    assert real.stat().st_mode & 0o777 == 0o600
    real.chmod(0o644)
    link.symlink_to(real)
    write_document(link, b"new")
    assert link.is_symlink() and real.read_bytes() == b"new" and real.stat().st_mode & 0o777 == 0o644
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
