"""`recall`: search and read what has left the context."""

from __future__ import annotations

from attrs import evolve

from effectagent.core.session.carrying import ALL_SAID
from effectagent.core.session.clipping import MAX_BYTES, MAX_LINES
from effectagent.core.session.entries import message_of
from effectagent.core.session.limits import result_room
from effectagent.core.session.tokens import fit, head_and_tail, text_of
from effectagent.domain import Message, StoreError, ToolError, ToolResult, UserMessage, View
from effectagent.domain.log import Prompted
from effectagent.features.function_tools.function import tool
from effectagent.features.recall.search import locate, searchable
from effectagent.kernel import Do, blocking, fail, service, succeed
from effectagent.services import Store, ToolContext, ToolOutput

_CANDIDATES = 40
_HITS = 5
_AROUND = 200
_BATCH, _LONGEST_SAID = 200, 2000
_store = service(Store)


@tool(name="recall", read_only=True, repeatable=True, named_only=True)
def _recall(
    context: ToolContext, query: str = "", id: str = "", offset: int = 0
) -> Do[ToolOutput, ToolError | StoreError]:
    """Search history that has left your context, or read an entry by id."""
    view = context.view
    room = result_room(view)[0] - 80  # So that a page is never clipped.
    if id:
        return (yield from _page(view, id, max(offset, 0), max(room, 20)))
    if not query.strip():
        return (yield from fail(ToolError("Give a query to search for, or an id to read.")))
    return ToolOutput((yield from _search(view, query, max(room, 60))))


# It is how the model reads what was clipped, so no list of tools leaves it out.
recall = evolve(_recall, offer=lambda profile, listed: succeed(_recall.spec))


def _page(view: View, id: str, offset: int, room: int) -> Do[ToolOutput, ToolError | StoreError]:
    message: Message | None
    if id == ALL_SAID:
        message = UserMessage((yield from _all_said(view)))
    else:
        record = yield from _store.get(view.info.id, id, view.floor)
        message = message_of(record.entry) if record else None
    if not message or id in view.rewound:
        return (yield from fail(ToolError(f"No entry {id!r} is kept. Search with a query.")))
    text = text_of(message)
    if offset and offset >= len(text):
        return (yield from fail(ToolError(f"Entry {id} has only {len(text)} characters.")))
    rest = text[offset : offset + MAX_BYTES]
    end = fit(rest, room, lines=MAX_LINES - 2, size=MAX_BYTES - 200)
    more = f'\n[More: recall(id="{id}", offset={offset + end})]' if end < len(rest) else ""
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


def _search(view: View, query: str, room: int) -> Do[str, StoreError]:
    session = view.info.id
    unwanted = {item.id for item in view.history if item.shown == "whole"} | view.rewound
    ids = yield from _store.search(session, query, view.floor, _CANDIDATES + len(unwanted))
    hits = []
    for id in [id for id in ids if id not in unwanted][:_CANDIDATES]:
        if record := (yield from _store.get(session, id)):
            text = searchable(record.entry)
            exact, at = yield from _locate(text, query)
            start = max(at - min(_AROUND, room // 4), 0)
            message = message_of(record.entry)
            origin = f" from {message.name}" if isinstance(message, ToolResult) else ""
            excerpt = text[start : at + len(query) + _AROUND]
            hits.append((not exact, f'[id="{id}" offset={start}{origin}]\n{excerpt}'))
    found = "\n\n".join(text for _, text in sorted(hits, key=lambda hit: hit[0])[:_HITS])
    return found[: fit(found, room)] or "Nothing that has left your context matches."


def _locate(text: str, query: str) -> Do[tuple[bool, int]]:
    """A huge text is searched a window at a time, with the event loop free in between."""
    progress = locate(text, query)
    while (found := (yield from blocking(lambda: next(progress)))) is None:
        pass
    return found
