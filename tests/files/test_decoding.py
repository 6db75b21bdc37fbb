"""Bytes of an unknown encoding as text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.system.decoding import DecodingError, decode


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\x1b[31mred\x1b[0m é", "utf-8"),
        ("", "utf-8"),
        ("\ufeffa", "utf-16-le"),
        ("KEY=value\r\nOTHER=more\r\n", "utf-16-le"),
        ("item,price\ntea,£5\ncake,£7\n", "cp1252"),
        ("by,antall\nTromsø,3\nBodø,4\n", "cp1252"),
        ("miasto;sprzedaż\nŁódź;1\nKraków;2\nGdańsk;3\n", "cp1250"),
        ("город;продажи\nМосква;12\nКазань;15\n", "cp1251"),
        ("店舗,売上\n東京,12\n大阪,13\n", "cp932"),
        pytest.param("plain words\n" * 30_000 + "café\n", "cp1252", id="late"),
    ],
)
def test_text_is_read_and_any_encoding_but_utf8_is_named(text, encoding):
    decoded = decode(text.encode(encoding))
    assert (decoded.text, decoded.encoding) == (text.removeprefix("\ufeff"), encoding)
    assert decoded.note == "" if encoding == "utf-8" else encoding in decoded.note


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.characters(categories=["L", "N"]), min_size=1), st.sampled_from(["utf-8", "utf-16-be"]))
def test_a_bom_settles_it_and_is_dropped(text, encoding):
    assert decode(f"\ufeff{text}".encode(encoding)).text == text


def test_a_given_encoding_overrides_the_guess():
    assert decode("é".encode(), "Windows-1252").text == "Ã©"


def test_what_is_not_text_or_not_an_encoding_is_refused():
    with pytest.raises(DecodingError, match="binary"):
        decode(b"\x7fELF\0\0")
    for name in ("klingon", "zlib", "a\0"):
        with pytest.raises(DecodingError, match="not an encoding"):
            decode(b"text", name)
