"""The search index of one session, which every store keeps in the same form.

A row holds the terms of one piece of one entry. The index catches up when it is searched, and a
search reads the session's own rows, so it neither slows nor reveals any other session.

Terms are counted in a thread, outside any transaction. That thread competes with the event loop
for the interpreter, so it is given one small batch at a time, and waits for the loop in between.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from effectagent.domain import Record, StoreError
from effectagent.features.recall.search import (
    Match,
    count_terms,
    pieces,
    query_terms,
    rank,
    searchable,
)
from effectagent.kernel import Do, Effect, blocking, effect

READ_BYTES = 1 << 18  # Of entries at a time, but always at least one entry.
_BATCH_CHARACTERS = 1 << 15
_SCAN_ENTRIES = 1000


class Row(NamedTuple):
    position: int
    remaining: int  # The pieces of this entry that follow, so that 0 marks the entry as done.
    id: str
    size: int
    terms: str  # Such as " apple:2 pear:1 ". No term holds a space or a colon.


class Index(Protocol):
    def unindexed(self) -> Effect[tuple[int, list[Record]], StoreError]:
        """The position of the last entry that is done, and about `READ_BYTES` of what follows."""

    def add(self, rows: Sequence[Row]) -> Effect[None, StoreError]:
        """Keep the rows that are new."""

    def scan(self, low: int, high: int, wanted: Sequence[str]) -> Effect[list[Match], StoreError]:
        """`matches` over the rows with `low < position <= high`, in order of position."""


@effect
def search(index: Index, query: str, after: int, limit: int) -> Do[list[str], StoreError]:
    """`Store.search`, for the session of `index`."""
    done, records = yield from index.unindexed()
    while records:
        work = _batches(records, done)
        while rows := (yield from blocking(partial(next, work, None))):
            yield from index.add(rows)
        done, records = yield from index.unindexed()
    wanted = query_terms(query)
    found: list[Match] = []
    for low in range(after, done if wanted else 0, _SCAN_ENTRIES):
        found += yield from index.scan(low, low + _SCAN_ENTRIES, wanted)
    return (yield from blocking(lambda: rank(found)[:limit]))


def _batches(records: Sequence[Record], done: int) -> Iterator[list[Row]]:
    rows: list[Row] = []
    characters = 0
    for position, record in enumerate(records, done + 1):
        text = searchable(record.entry)
        if not text and position < done + len(records):  # The last one marks how far this got.
            continue
        spans = pieces(text)
        for number, span in enumerate(spans, 1):
            counts = count_terms(piece := text[span])
            terms = "".join([f" {term}:{count}" for term, count in counts.items()])
            rows.append(Row(position, len(spans) - number, record.id, counts.total(), f"{terms} "))
            if (characters := characters + len(piece)) >= _BATCH_CHARACTERS:
                yield rows
                rows, characters = [], 0
    if rows:
        yield rows


def matches(rows: Iterable[tuple[str, int, str]], wanted: Sequence[str]) -> list[Match]:
    """How often each piece, given as its id, size and terms, has each of the wanted terms."""
    keys = [f" {term}:" for term in wanted]
    return [Match(id, size, [_count(terms, key) for key in keys]) for id, size, terms in rows]


def _count(terms: str, key: str) -> int:
    if (at := terms.find(key)) < 0:
        return 0
    return int(terms[at + len(key) : terms.index(" ", at + 1)])
