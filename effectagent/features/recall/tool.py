"""`recall`: search and read what has left the context.

For an agent that has `memory`, it also reaches its owner's facts and other sessions.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from attrs import evolve

from effectagent import domain, tool
from effectagent.domain import Record, SessionInfo, SessionNotFound, StoreError, ToolError, View
from effectagent.domain.log import Prompted, Replied, Returned, Summarized
from effectagent.features.memory import keys_of, known, memory
from effectagent.features.recall import search
from effectagent.features.recall.search import Query, Spot, locate, searchable
from effectagent.kernel import Do, blocking, service, succeed
from effectagent.rules import Limits, fit, head_and_tail, message_of, text_of
from effectagent.services import Sessions, Store, ToolContext, ToolOutput

_BATCH, _LONGEST_SAID = 200, 2000
_CANDIDATES = 40
_HITS, _WIDE_HITS = 8, 5
_RESULT = 1100  # Characters. Only hits that hold every word may take more.
_WIDE, _NARROW, _LEAST = 400, 150, 80  # Characters of an excerpt.
_SPEAKERS = {Prompted: "user", Replied: "you", Summarized: "summary"}
MAX_SESSIONS = 500
_EACH = 3  # Candidates from each session.
_store, _sessions = service(Store), service(Sessions)


class _Hit(NamedTuple):
    """A match, with the part of its text that can be shown."""

    id: str  # What `recall` reads it by.
    origin: str
    text: str
    offset: int  # Of `text` in the entry.
    spot: Spot
    length: int  # Of the entry.


@tool(name="recall", read_only=True, repeatable=True, named_only=True)
def _recall(
    context: ToolContext, query: str = "", id: str = "", offset: int = 0
) -> Do[ToolOutput, ToolError | StoreError]:
    """Search history that has left your context, or read an entry by id."""
    view = context.view
    room = Limits(view).result - 80  # So that a page is never clipped.
    if id:
        return (yield from _page(view, id, max(offset, 0), max(room, 20)))
    if not query.strip():
        raise ToolError("Give a query to search for, or an id to read.")
    wanted, room = Query.of(query), max(room, 60)
    hits = yield from _found_in(view, wanted, [i.id for i in view.history if i.shown == "whole"])
    if _remembers(view):
        hits = yield from _with_earlier(view, wanted, hits)
    found = _shown(hits, room)
    return ToolOutput(found[: fit(found, room)] or "Nothing that has left your context matches.")


# It is how the model reads what was clipped, so no list of tools leaves it out.
recall = evolve(_recall, offer=lambda profile, listed: succeed(_recall.spec))


def _page(view: View, name: str, offset: int, room: int) -> Do[ToolOutput, ToolError | StoreError]:
    # An id such as "monday:a3" is that of an entry in another session.
    others = (yield from _others(view.info)) if ":" in name and _remembers(view) else ()
    home = max((each for each in others if name.startswith(f"{each}:")), key=len, default="")
    view, id = ((yield from _sessions.view(home)), name[len(home) + 1 :]) if home else (view, name)
    message: domain.Message | None
    if name == "user":
        message = domain.UserMessage((yield from _all_said(view)))
    else:
        record = yield from _store.get(view.info.id, id, view.floor)
        message = message_of(record.entry) if record else None
    if not message or id in view.rewound:
        raise ToolError(f"No entry {name!r} is kept. Search with a query.")
    text = text_of(message)
    if offset and offset >= len(text):
        raise ToolError(f"Entry {name} has only {len(text)} characters.")
    rest = text[offset : offset + Limits.bytes]
    end = fit(rest, room, lines=Limits.lines - 2, size=Limits.bytes - 200)
    more = f'\n[More: recall(id="{name}", offset={offset + end})]' if end < len(rest) else ""
    return ToolOutput(rest[:end] + more, () if offset else getattr(message, "images", ()))


def _all_said(view: View) -> Do[str, StoreError]:
    """Every message of the user under its id, by which a long one can be read whole."""
    said = []
    for after in range(view.floor, view.length, _BATCH):
        for record in (yield from _store.read(view.info.id, after, _BATCH)):
            if isinstance(record.entry, Prompted) and record.id not in view.rewound:
                way_back = f' Read it whole with recall(id="{record.id}")'
                text = head_and_tail(record.entry.message.text, _LONGEST_SAID, way_back)
                said.append(f'[id="{record.id}"]\n{text}')
    return "\n\n".join(said)


def _found_in(
    view: View, query: Query, in_sight: Collection[str], count: int = _HITS
) -> Do[list[_Hit], StoreError]:
    """The best matches in a session. Any that holds every word may be an exact one, so is read."""
    session, unwanted = view.info.id, view.rewound.union(in_sight)
    ids = yield from _store.search(session, query.text, view.floor, _CANDIDATES + len(unwanted))
    hits: list[_Hit] = []
    for id in [id for id in ids if id not in unwanted][:_CANDIDATES]:
        if len(hits) >= count and not hits[-1].spot.whole:
            break
        if record := (yield from _store.get(session, id)):
            hits.append((yield from _hit_in(searchable(record.entry), query, id, _origin(record))))
    return sorted(hits, key=lambda hit: not hit.spot.exact)[:count]


def _hit_in(text: str, query: Query, id: str, origin: str) -> Do[_Hit]:
    """A huge text is searched a window at a time, with the event loop free in between."""
    progress = locate(text, query)
    spot = next(progress)
    while spot is None:
        spot = yield from blocking(lambda: next(progress))
    start = max(spot.start - _WIDE, 0)
    return _Hit(id, origin, text[start : spot.end + _WIDE], start, spot, len(text))


def _origin(record: Record) -> str:
    entry = record.entry
    who = f"tool {entry.result.name}" if isinstance(entry, Returned) else _SPEAKERS.get(type(entry))
    return f"{who or 'runtime'}, {datetime.fromtimestamp(record.time, UTC):%Y-%m-%d %H:%M}"


def _shown(hits: Sequence[_Hit], room: int) -> str:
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


def _excerpt(hit: _Hit, width: int) -> str:
    width += hit.spot.end - hit.spot.start
    before = _WIDE // 2 if width >= _WIDE else width // 3  # What answers mostly follows.
    start = max(min(hit.spot.start - before, hit.length - width), 0)
    text = hit.text[start - hit.offset : start - hit.offset + width]
    return f"{_heading(hit, start)}\n{'…' * bool(start)}{text}{'…' * (start + width < hit.length)}"


def _heading(hit: _Hit, start: int) -> str:
    place = f'id="{hit.id}"{f" offset={start}" * bool(start)} ' * bool(hit.id)
    return f"[{place}{hit.origin}]"


def _remembers(view: View) -> bool:
    """A tool of the user's own may have the same name."""
    spec = view.briefing.by_name.get(memory.spec.name)
    return spec is not None and spec.description == memory.spec.description


def _with_earlier(view: View, query: Query, own: Sequence[_Hit]) -> Do[list[_Hit], StoreError]:
    """Scores of different sessions cannot be compared, so their best are ranked again together."""
    pool: list[tuple[str, _Hit]] = []
    for fact in (yield from known(keys_of(view.info.owner, view.info.workspace))):
        pool.append(("", (yield from _hit_in(fact, query, "", "remembered"))))
    pool += [("", hit) for hit in own]
    for session in (yield from _others(view.info)):
        with suppress(SessionNotFound):  # It was deleted meanwhile.
            if (yield from _store.search(session, query.text, 0, 1)):  # A view costs more.
                best = yield from _found_in((yield from _sessions.view(session)), query, (), _EACH)
                pool += [(session, hit) for hit in best]
    rows = ((str(number), *search.row_of(hit.text)) for number, (_, hit) in enumerate(pool))
    order = yield from blocking(lambda: search.rank([search.matches(rows, query)], in_order=False))
    hits: dict[str, _Hit] = {}  # By text, since a fork repeats its original.
    for session, hit in sorted((pool[int(n)] for n in order), key=lambda at: not at[1].spot.exact):
        hits.setdefault(hit.text, hit._replace(id=f"{session}:{hit.id}") if session else hit)
    return list(hits.values())[:_HITS]


def _others(info: SessionInfo) -> Do[list[str], StoreError]:
    """Without an owner, the store lists everybody's, and the folder is what sets people apart."""
    return [
        each.id
        for each in (yield from _store.newest(info.owner, MAX_SESSIONS))
        if each.id != info.id
        and each.owner == info.owner
        and (info.owner is not None or each.workspace == info.workspace)
    ]
