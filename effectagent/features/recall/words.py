"""The terms of a text, and what a match is worth. `recall` and the search for tools share them."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from functools import lru_cache

MAX_QUERY_TERMS = 64
_SATURATION = 1.2  # BM25's k1: how soon a repeated word stops counting.
_LENGTH = 0.6  # BM25's b: how much a long text is marked down.
_MAX_TERM = 100
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: words are not set apart by spaces.
_DENSE = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = rf"[{_DENSE}]+|[^\W{_DENSE}]+"  # Slow to compile, so not done at import.
_PART = re.compile(r"\d+|[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*")
_PIECE = 1 << 15
_GAPS = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}
_BREAK = re.compile(r"\W")
_FILLER_WORDS = """
    a about an and any are as at be been but by can could did do does for from had has have he her
    him his how i if in into is it its me my of on or our she should so some than that the their
    them then there these they this those to was we were what when where which who whom whose why
    with would you your
"""
FILLER = frozenset(_FILLER_WORDS.split())


def terms(text: str) -> list[str]:
    """Split a text or a query into the terms that a store should index or look up.

    They are words, the parts of identifiers, and single characters and pairs in scripts such as
    Chinese.
    """
    return [term for word in _words(text) for term in _terms_of(word)]


def count_terms(text: str) -> Counter[str]:
    """`Counter(terms(text))`, which takes each distinct word apart only once."""
    found: list[str] = []
    for word, times in Counter(_words(text)).items():
        found += _terms_of(word) * times
    return Counter(found)


def _words(text: str) -> list[str]:
    if text.isascii():  # The same words, five times sooner.
        return text.translate(_GAPS).split()
    return re.findall(_WORD, unicodedata.normalize("NFKC", text))


def _terms_of(word: str) -> list[str]:
    if not word.isascii() and re.match(f"[{_DENSE}]", word):
        return [*word, *(word[i : i + 2] for i in range(len(word) - 1))]
    whole = word.casefold()[:_MAX_TERM]
    if word.isdigit() or (word.isalpha() and word[1:].islower()):
        return [whole]
    parts = _PART.findall(word[:_MAX_TERM])
    return [whole] if parts == [word] else [whole, *map(str.casefold, parts)]


def pieces(text: str) -> list[slice]:
    """Cut a text between words, so that a huge one can be worked on a little at a time.

    Neighbours share a character, which keeps every pair in a script that has no spaces.
    """
    spans, start = [], 0
    while (end := start + _PIECE) < len(text):
        gap = _BREAK.search(text, end, reach := end + 10 * _MAX_TERM)
        end = gap.start() if gap else reach
        spans.append(slice(start, end + 1))
        start = end
    return [*spans, slice(start, len(text))]


def is_in_word(character: str) -> bool:
    """Whether a match that stands beside this character is only a part of a word."""
    return re.match(rf"[^\W{_DENSE}]", character) is not None


@lru_cache(maxsize=65_536)
def stem(word: str) -> str:
    """What the forms of an English word share. Names in code, and other scripts, stay whole."""
    if not (word.isascii() and word.isalpha()):
        return word
    import snowballstemmer  # type: ignore[import-untyped]

    # A stemmer keeps state, so threads must not share one.
    return str(snowballstemmer.stemmer("english").stemWord(word))


def damping(size: float, usual: float) -> float:
    """What to divide a text's counts by, since a long text holds any word more often."""
    return 1 - _LENGTH + _LENGTH * size / usual


def bm25(count: float, holders: int, texts: int) -> float:
    """What a word is worth to a text, from its damped count and how many of the texts hold it."""
    return math.log(1 + (texts - holders + 0.5) / (holders + 0.5)) * count / (count + _SATURATION)
