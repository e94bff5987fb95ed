"""`recall`: search and read what has left the context."""

from __future__ import annotations

from attrs import evolve

from effectagent import tool
from effectagent.domain import Message, StoreError, ToolError, UserMessage, View
from effectagent.domain.log import Prompted
from effectagent.features.recall import earlier
from effectagent.features.recall.hits import found_in, shown
from effectagent.features.recall.search import Query
from effectagent.kernel import Do, fail, service, succeed
from effectagent.rules import Limits, fit, head_and_tail, message_of, text_of
from effectagent.services import Store, ToolContext, ToolOutput

_BATCH, _LONGEST_SAID = 200, 2000
_store = service(Store)


@tool(name="recall", read_only=True, repeatable=True, named_only=True)
def _recall(
    context: ToolContext, query: str = "", id: str = "", offset: int = 0
) -> Do[ToolOutput, ToolError | StoreError]:
    """Search history that has left your context, or read an entry by id."""
    view = context.view
    room = Limits(view).result - 80  # So that a page is never clipped.
    if id:
        if ":" in id and earlier.remembers(view):
            view, id = yield from earlier.home_of(view, id)
        return (yield from _page(view, id, max(offset, 0), max(room, 20)))
    if not query.strip():
        return (yield from fail(ToolError("Give a query to search for, or an id to read.")))
    return ToolOutput((yield from _search(view, Query.of(query), max(room, 60))))


# It is how the model reads what was clipped, so no list of tools leaves it out.
recall = evolve(_recall, offer=lambda profile, listed: succeed(_recall.spec))


def _page(view: View, id: str, offset: int, room: int) -> Do[ToolOutput, ToolError | StoreError]:
    message: Message | None
    if id == "user":
        message = UserMessage((yield from _all_said(view)))
    else:
        record = yield from _store.get(view.info.id, id, view.floor)
        message = message_of(record.entry) if record else None
    if not message or id in view.rewound:
        return (yield from fail(ToolError(f"No entry {id!r} is kept. Search with a query.")))
    text = text_of(message)
    if offset and offset >= len(text):
        return (yield from fail(ToolError(f"Entry {id} has only {len(text)} characters.")))
    rest = text[offset : offset + Limits.bytes]
    end = fit(rest, room, lines=Limits.lines - 2, size=Limits.bytes - 200)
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


def _search(view: View, query: Query, room: int) -> Do[str, StoreError]:
    in_sight = [item.id for item in view.history if item.shown == "whole"]
    hits = yield from found_in(view, query, in_sight)
    if earlier.remembers(view):
        hits = yield from earlier.with_earlier(view, query, hits)
    found = shown(hits, room)
    return found[: fit(found, room)] or "Nothing that has left your context matches."
