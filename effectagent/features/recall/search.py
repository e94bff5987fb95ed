"""What `recall` searches, and by which terms. Every store indexes the same ones."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import add
from typing import NamedTuple

from effectagent.core.session.entries import message_of
from effectagent.core.session.tokens import text_of
from effectagent.domain import AssistantMessage, ToolResult
from effectagent.domain.log import Entry

MAX_QUERY_TERMS = 64
_MAX_TERM = 100
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: words are not set apart by spaces.
_DENSE = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = rf"[{_DENSE}]+|[^\W{_DENSE}]+"  # Slow to compile, so not done at import.
_PART = re.compile(r"\d+|[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*")
_PIECE = 1 << 15
_WINDOW = 1 << 17
_GAPS = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}
_BREAK = re.compile(r"\W")


class Match(NamedTuple):
    """A piece of an entry, as a query sees it."""

    id: str
    size: int  # How many terms it has in all.
    counts: Sequence[int]  # How often it has each term of the query.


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


def rank(matches: Iterable[Match]) -> list[str]:
    """The ids of the entries that match: those with every term first, then by BM25."""
    sizes: dict[str, int] = {}
    hits: dict[str, Sequence[int]] = {}
    for id, size, counts in matches:
        sizes[id] = sizes.get(id, 0) + size
        if any(counts):
            hits[id] = list(map(add, counts, hits[id])) if id in hits else counts
    average = sum(sizes.values()) / max(len(sizes), 1)
    places = [len(column) - column.count(0) for column in zip(*hits.values(), strict=True)]
    rarities = [math.log(1 + (len(sizes) - n + 0.5) / (n + 0.5)) for n in places]

    def order(id: str) -> tuple[bool, float]:
        damping = 1.2 * (0.25 + 0.75 * sizes[id] / average)
        score = sum(r * n / (n + damping) for r, n in zip(rarities, hits[id], strict=True))
        return not all(hits[id]), -score

    return sorted(hits, key=order)


def query_terms(query: str) -> list[str]:
    return list(dict.fromkeys(terms(query)))[:MAX_QUERY_TERMS]


def searchable(entry: Entry) -> str:
    """Give the text of an entry that a store should index for `recall`.

    Earlier recalls are left out, since they would match every repeated query.
    """
    message = message_of(entry)
    if message is None or (isinstance(message, ToolResult) and message.name == "recall"):
        return ""
    if isinstance(message, AssistantMessage):
        calls = tuple(call for call in message.calls if call.name != "recall")
        message = AssistantMessage(message.text, calls)
    return text_of(message)


def locate(text: str, query: str) -> Iterator[tuple[bool, int] | None]:
    """Whether `text` holds the query as written, and where it matches best.

    The answer comes last. A None comes before it for each window searched, where a caller with a
    huge text can let other work in.
    """
    literal = re.escape(query := query.strip())
    alone = re.compile(rf"(?<![^\W{_DENSE}]){literal}(?![^\W{_DENSE}])", re.IGNORECASE)
    anywhere = re.compile(literal, re.IGNORECASE)
    inside: int | None = None
    counts: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    for start in range(0, len(text), _WINDOW):
        end = start + _WINDOW
        reach = end + len(query) + _MAX_TERM  # A match that starts in the window may end past it.
        if (found := anywhere.search(text, start, reach)) and found.start() < end:
            if (whole := alone.search(text, found.start(), reach)) and whole.start() < end:
                yield True, whole.start()
                return
            inside = found.start() if inside is None else inside
        if inside is None:
            folded = text[start:reach].lower()
            for term in query_terms(query):
                if times := folded.count(term):
                    counts[term] += times
                    firsts.setdefault(term, start + folded.find(term))
        yield None
    rarest = min(counts, key=lambda term: (counts[term], -len(term), term), default="")
    yield False, firsts.get(rarest, 0) if inside is None else inside
