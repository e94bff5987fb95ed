"""The search index of one session, which every store keeps in the same form.

A row holds the terms of one piece of one entry. The index catches up when it is searched, and a
search reads the session's own rows, so it neither slows nor reveals any other session.

Terms are counted in a thread, outside any transaction. That thread competes with the event loop
for the interpreter, so it is given one small batch at a time, and waits for the loop in between.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from effectagent.domain import Record, StoreError
from effectagent.features.recall.search import Matches, Query, pieces, rank, row_of, searchable
from effectagent.kernel import Do, Effect, blocking, effect

_BATCH_CHARACTERS = 1 << 15
_SCAN_ENTRIES = 1000


class Row(NamedTuple):
    position: int
    remaining: int  # The pieces of this entry that follow, so that 0 marks the entry as done.
    id: str
    size: int
    terms: str  # As `row_of` gives them. No term holds a space or a colon.


class Index(Protocol):
    def unindexed(self) -> Effect[tuple[int, list[Record]], StoreError]:
        """The position of the last entry that is done, and some of those that follow."""

    def add(self, rows: Sequence[Row]) -> Effect[None, StoreError]:
        """Keep the rows that are new."""

    def scan(self, low: int, high: int, wanted: Query) -> Effect[Matches, StoreError]:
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
    wanted = Query.of(query)
    found: list[Matches] = []
    for low in range(after, done if wanted.terms else 0, _SCAN_ENTRIES):
        found.append((yield from index.scan(low, low + _SCAN_ENTRIES, wanted)))
    ranked = (yield from blocking(partial(rank, found))) if len(found) > 1 else rank(found)
    return ranked[:limit]


def _batches(records: Sequence[Record], done: int) -> Iterator[list[Row]]:
    rows: list[Row] = []
    characters = 0
    for position, record in enumerate(records, done + 1):
        text = searchable(record.entry)
        if not text and position < done + len(records):  # The last one marks how far this got.
            continue
        spans = pieces(text)
        for number, span in enumerate(spans, 1):
            rows.append(Row(position, len(spans) - number, record.id, *row_of(piece := text[span])))
            if (characters := characters + len(piece)) >= _BATCH_CHARACTERS:
                yield rows
                rows, characters = [], 0
    if rows:
        yield rows
