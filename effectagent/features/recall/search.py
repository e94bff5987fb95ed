"""Searching texts: their terms, what a match is worth, and where in an entry a query matches.

An index holds each term as it is written. A query's word is matched to its other forms only when it
is searched for, so that indexing a huge result stems nothing. The search for tools shares the terms
and the score.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

from attrs import Factory, define, frozen

from effectagent.domain import AssistantMessage, ToolResult
from effectagent.domain.log import Entry
from effectagent.rules import message_of, text_of

MAX_QUERY_TERMS = 64
_SATURATION = 1.2  # BM25's k1: how soon a repeated word stops counting.
_LENGTH = 0.6  # BM25's b: how much a long text is marked down.
_MAX_TERM = 100
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: words are not set apart by spaces.
_DENSE = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = rf"[{_DENSE}]+|[^\W{_DENSE}]+"  # Slow to compile, so not done at import.
_PART = re.compile(r"\d+|[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*")
_ACCENTED = re.compile("[\u00c0-\u024f\u0386-\u03ce\u1e00-\u1fff]")  # Latin and Greek.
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
# An answer seldom repeats the words of its question. So a word that an entry lacks counts for a
# share if a neighbour has it, at these distances.
_NEIGHBOURS = ((-2, 0.4), (-1, 0.6), (1, 0.6), (2, 0.4))
_OTHER_FORM = 0.7  # What "painted" counts for, in a search for "paint".
_Row = tuple[str, int, str]
_ROWS = 256  # That are held at a time.
_WINDOW = 1 << 17
_PLACES, _NEAR = 8, 80  # The places of each word that are tried, and the characters on each side.


def terms(text: str) -> list[str]:
    """Split a text or a query into the terms that a store should index or look up.

    They are words with and without their accents, the parts of identifiers, and single characters
    and pairs in scripts such as Chinese.
    """
    return [term for word in _words(text) for term in _terms_of(word)]


def _words(text: str) -> list[str]:
    if text.isascii():  # The same words, five times sooner.
        return text.translate(_GAPS).split()
    return re.findall(_WORD, unicodedata.normalize("NFKC", text).replace("\u0130", "I"))


def _terms_of(word: str) -> list[str]:
    if not word.isascii() and re.match(f"[{_DENSE}]", word):
        return [*word, *(word[i : i + 2] for i in range(len(word) - 1))]
    found = [word.casefold()[:_MAX_TERM]]
    plain = word.isdigit() or (word.isalpha() and word[1:].islower())
    if not plain and (parts := _PART.findall(word[:_MAX_TERM])) != [word]:
        found += map(str.casefold, parts)
    if not word.isascii():
        found += [bare for term in found if (bare := _folded(term)) != term]
    return found


def _folded(text: str) -> str:
    """In lower case and without accents, with each character still in its place."""
    text = text.replace("\u0130", "i").lower()  # The dotted capital I would become two.
    return text if text.isascii() else _ACCENTED.sub(lambda letter: _bare(letter[0]), text)


@cache
def _bare(letter: str) -> str:
    """By its name, which also reaches the letters that do not decompose, such as a stroked o."""
    try:
        return unicodedata.lookup(re.sub(" WITH .*|DOTLESS ", "", unicodedata.name(letter, "")))
    except KeyError:
        return letter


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


def row_of(text: str) -> tuple[int, str]:
    """How many terms a text has, and their counts, such as " apple:2 pear:1 "."""
    counts: Counter[str] = Counter()
    for word, times in Counter(_words(text)).items():  # Each distinct word is taken apart once.
        for term in _terms_of(word):
            counts[term] += times
    return counts.total(), "".join([f" {term}:{count}" for term, count in counts.items()]) + " "


@frozen
class Query:
    text: str
    terms: tuple[str, ...]
    stems: dict[str, str]  # Of the terms that say something, with the start that their forms share.

    @staticmethod
    def of(text: str) -> Query:
        wanted = tuple(dict.fromkeys(terms(text)))[:MAX_QUERY_TERMS]
        stems: dict[str, str] = {}
        for term in [term for term in wanted if term not in FILLER] or wanted:
            # The end of a stem may be respelt, as in "city" and "cities", or "bake" and "baking".
            start = re.sub(r"(?<=..)[ei]$", "", stem(term))
            stems[stem(term)] = start if term.startswith(start) else term
        return Query(text.strip(), wanted, stems)


@define
class Matches:
    """What some entries hold of a query. Each mapping is by the ids of the entries."""

    sizes: dict[str, int] = Factory(dict)  # In the order of the log.
    counts: dict[str, dict[str, float]] = Factory(dict)  # For each stem.
    whole: set[str] = Factory(set)  # Those that have every term, as it is written.


def matches(rows: Iterable[_Row], query: Query) -> Matches:
    """Match the pieces of some entries, each given as its entry's id and its `row_of`."""
    found = Matches(counts={root: {} for root in query.stems})
    holders: dict[str, set[str]] = {f" {term}:": set() for term in query.terms}
    left = iter(rows)
    while batch := list(islice(left, _ROWS)):
        for id, size, _ in batch:
            if size:
                found.sizes[id] = found.sizes.get(id, 0) + size
        for root, counts in found.counts.items():
            _count(counts, batch, root, query)
        # Few entries can have every term: those with every stem, and any that a batch has cut.
        able = set.intersection(*map(set, found.counts.values())) | {batch[0][0], batch[-1][0]}
        batch = [row for row in batch if row[0] in able]
        for key, ids in holders.items():
            ids.update([id for id, _, text in batch if key in text])
    found.whole = set.intersection(*holders.values())
    return found


def _count(counts: dict[str, float], rows: Sequence[_Row], root: str, query: Query) -> None:
    start = query.stems[root]
    key, weights = f" {start}", {term: 1.0 for term in query.terms if stem(term) == root}
    for id, _, text in [row for row in rows if key in row[2]]:
        for rest in text.split(key)[1:]:
            term, _, count = (start + rest.partition(" ")[0]).partition(":")
            if term not in weights:
                weights[term] = _OTHER_FORM * (stem(term) == root)
            if weights[term]:
                counts[id] = counts.get(id, 0) + weights[term] * int(count)


def rank(parts: Sequence[Matches], *, in_order: bool = True) -> list[str]:
    """The ids of the entries that match: those with every term first, then by BM25."""
    sizes = {id: size for part in parts for id, size in part.sizes.items()}
    ids, usual = list(sizes), sum(sizes.values()) / max(len(sizes), 1)
    places = {id: place for place, id in enumerate(ids)}
    scores: dict[int, float] = {}
    alone: Counter[int] = Counter()  # The scores with nothing from neighbours.
    for root in parts[0].counts if parts else ():
        counts = [pair for part in parts for pair in part.counts[root].items()]
        own = {
            places[id]: bm25(count / damping(sizes[id], usual), len(counts), len(ids))
            for id, count in counts
        }
        best = dict(own)
        for distance, share in _NEIGHBOURS if in_order else ():
            for place, score in own.items():
                if score * share > best.get(place + distance, 0):
                    best[place + distance] = score * share
        for place, score in best.items():
            scores[place] = scores.get(place, 0) + score
        alone.update(own)
    whole = {id for part in parts for id in part.whole}
    for place, _ in alone.most_common(1):  # Neighbours may be unrelated, so never outvote the best.
        scores[place] = math.inf
    order = sorted(alone, key=lambda place: (ids[place] not in whole, -scores[place], place))
    return [ids[place] for place in order]


class Spot(NamedTuple):
    """Where a text matches best."""

    start: int
    end: int
    exact: bool  # It holds the query as it is written.
    whole: bool  # It holds every term.


def locate(text: str, query: Query) -> Iterator[Spot | None]:
    """The answer comes last. None comes between the windows of a huge text, to let work in."""
    inside: int | None = None
    counts: Counter[str] = Counter()
    places: list[int] = []
    phrase, missing = _folded(query.text), set(map(_folded, query.terms))
    for start in range(0, len(text), _WINDOW):
        if start:
            yield None
        folded = _folded(text[start : start + _WINDOW + len(phrase)])
        for at in _places(folded, phrase, start):
            end = at + len(phrase)
            beside = text[max(at - 1, 0) : at] + text[end : end + 1]
            if not re.search(rf"[^\W{_DENSE}]", beside):  # Else it is only a part of a word.
                yield Spot(at, end, exact=True, whole=True)
                return
            inside = at if inside is None else inside
        missing = {term for term in missing if term not in folded}
        for word in set(map(_folded, query.stems.values())):
            places += islice(_places(folded, word, start), max(_PLACES - counts[word], 0))
            counts[word] += folded.count(word)

    def worth(at: int) -> tuple[float, int]:  # Many words together, and rare ones.
        around = _folded(text[max(at - _NEAR, 0) : at + _NEAR])
        return sum(1 / count for word, count in counts.items() if count and word in around), -at

    at = max(places, key=worth, default=0) if inside is None else inside
    yield Spot(at, at, exact=False, whole=not missing)


def _places(folded: str, word: str, start: int) -> Iterator[int]:
    at = -1
    while 0 <= (at := folded.find(word, at + 1)) < _WINDOW:
        yield start + at
