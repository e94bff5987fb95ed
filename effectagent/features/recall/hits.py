"""Finding the entries that match a query, and showing as many as fit in a short result."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from effectagent.domain import Record, StoreError, View
from effectagent.domain.log import Prompted, Replied, Returned, Summarized
from effectagent.features.recall.search import Query, Spot, locate, searchable
from effectagent.kernel import Do, blocking, service
from effectagent.services import Store

_CANDIDATES = 40
HITS, _WIDE_HITS = 8, 5
_RESULT = 1100  # Characters. Only hits that hold every word may take more.
_WIDE, _NARROW, _LEAST = 400, 150, 80  # Characters of an excerpt.
_SPEAKERS = {Prompted: "user", Replied: "you", Summarized: "summary"}
_store = service(Store)


class Hit(NamedTuple):
    """A match, with the part of its text that can be shown."""

    id: str  # What `recall` reads it by.
    origin: str
    text: str
    offset: int  # Of `text` in the entry.
    spot: Spot
    length: int  # Of the entry.


def found_in(
    view: View, query: Query, in_sight: Collection[str], count: int = HITS
) -> Do[list[Hit], StoreError]:
    """The best matches in a session. Any that holds every word may be an exact one, so is read."""
    session, unwanted = view.info.id, view.rewound.union(in_sight)
    ids = yield from _store.search(session, query.text, view.floor, _CANDIDATES + len(unwanted))
    hits: list[Hit] = []
    for id in [id for id in ids if id not in unwanted][:_CANDIDATES]:
        if len(hits) >= count and not hits[-1].spot.whole:
            break
        if record := (yield from _store.get(session, id)):
            hits.append((yield from hit_in(searchable(record.entry), query, id, _origin(record))))
    return sorted(hits, key=lambda hit: not hit.spot.exact)[:count]


def hit_in(text: str, query: Query, id: str, origin: str) -> Do[Hit]:
    """A huge text is searched a window at a time, with the event loop free in between."""
    progress = locate(text, query)
    spot = next(progress)
    while spot is None:
        spot = yield from blocking(lambda: next(progress))
    start = max(spot.start - _WIDE, 0)
    return Hit(id, origin, text[start : spot.end + _WIDE], start, spot, len(text))


def _origin(record: Record) -> str:
    entry = record.entry
    speaker = _SPEAKERS.get(type(entry), "runtime")
    who = f"tool {entry.result.name}" if isinstance(entry, Returned) else speaker
    return f"{who}, {datetime.fromtimestamp(record.time, UTC):%Y-%m-%d %H:%M}"


def shown(hits: Sequence[Hit], room: int) -> str:
    """The hits in order, for a result of at most `room` tokens."""
    widest, left = min(_WIDE, room // 2), _RESULT
    parts: list[str] = []
    for number, hit in enumerate(hits):
        if not number or (hit.spot.whole and number < _WIDE_HITS):
            width = widest
        else:
            spare = left - len(_heading(hit, hit.spot.start)) - 5
            if (width := min(max(spare // (len(hits) - number), _NARROW), spare, widest)) < _LEAST:
                break
        parts.append(_excerpt(hit, width))
        left -= len(parts[-1]) + 2
    return "\n\n".join(parts)


def _excerpt(hit: Hit, width: int) -> str:
    width += hit.spot.end - hit.spot.start
    before = _WIDE // 2 if width >= _WIDE else width // 3  # What answers mostly follows.
    start = max(min(hit.spot.start - before, hit.length - width), 0)
    text = hit.text[start - hit.offset : start - hit.offset + width]
    return f"{_heading(hit, start)}\n{'…' * bool(start)}{text}{'…' * (start + width < hit.length)}"


def _heading(hit: Hit, start: int) -> str:
    place = f'id="{hit.id}"{f" offset={start}" * bool(start)} ' * bool(hit.id)
    return f"[{place}{hit.origin}]"
