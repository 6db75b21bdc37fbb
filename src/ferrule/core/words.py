"""This module splits text into the terms that a search matches."""

import re
import unicodedata
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

_WORD = re.compile(r"[^\W_]+")
_CAMEL_CASE_PART = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul put no space at the edge of a word.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+)")
_STOP_WORDS = """
    a about above after again all also am an and any are as at be because been before being below between
    both but by can could d did do does doing don during each few for from further had has have having he
    her here hers him his how i if in into is it its itself just ll m me more most my myself no nor not of
    on once only or other our ours own please re s same she should so some such t than that the their
    theirs them then there these they this those through to too under until ve very was we were what when
    where which while who whom why will with would you your yours
"""
_STOP = frozenset(_STOP_WORDS.split())


def search_terms(text: str, *, stop_words: bool = False) -> list[str]:
    """Return the stems of a text's words, without case or accents.

    A word such as `readFile` also gives its parts. A script without spaces gives characters and their pairs.
    """
    if not text.isascii():
        text = _UNSPACED.sub(r" \1 ", _without_accents(text))
    return [term for word in _WORD.findall(text) for term in _terms(word, stop_words)]


def _without_accents(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text)
    letters = (character for character in decomposed if unicodedata.category(character)[0] != "M")
    return unicodedata.normalize("NFC", "".join(letters))


@lru_cache(maxsize=50_000)
def _terms(word: str, stop_words: bool) -> tuple[str, ...]:
    if _UNSPACED.match(word):
        return (*word, *map("".join, pairwise(word)))
    words = [word]
    if word.isascii():
        parts = _CAMEL_CASE_PART.findall(word)
        if len(parts) > 1:
            words += parts
    words = [word.casefold()[:100] for word in words]
    if not stop_words:
        words = [word for word in words if word not in _STOP]
    return tuple(_stemmer().stemWords(words))


@cache
def _stemmer() -> Any:
    import Stemmer

    return Stemmer.Stemmer("english", 0)
