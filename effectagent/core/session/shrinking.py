"""How a view shrinks: by a prune, by a summary, or around a message that cannot be sent."""

from __future__ import annotations

from typing import cast

from attrs import evolve

from effectagent.core.session.carrying import carry
from effectagent.core.session.clipping import hide, shorten
from effectagent.core.session.limits import Limits
from effectagent.core.session.tokens import estimate, size
from effectagent.domain import Item, Record, ToolResult, UserMessage, View
from effectagent.domain.history import History
from effectagent.domain.log import Hidden, Notes, Summarized
from effectagent.domain.view import Changes, Sizing

_REFUSED = 100  # The tokens that stay of a prompt that was too large to send.


def after_prune(view: View, entry: Hidden) -> Changes:
    ids, carried = set(entry.ids), view.carried
    items = [_without_notes(i, carried.notes) if entry.notes else i for i in view.history]
    items = [hide(item) if item.id in ids else item for item in items]
    if entry.notes:
        # They go where the prune ends, since the provider's cache is lost from there on anyway.
        last = max((at for at, item in enumerate(items) if item.id in ids), default=0)
        for at in range(last, len(items)):
            if isinstance(items[at].message, ToolResult):
                items[at] = _with_notes(items[at], entry.notes)
                break
        carried = evolve(carried, notes=entry.notes)
    # An empty pin marks something as in sight, which only instructions are sure to be still.
    loaded = {each.pin for each in carried.loaded}
    pins = {name: text for name, text in view.pins.items() if text or name in loaded}
    history = History(items)
    return {"history": history, "pins": pins, "carried": carried, "sizing": _resized(view, history)}


def after_summary(view: View, entry: Summarized, record: Record) -> Changes:
    keep, nudge = set(entry.keep), view.progress.nudge
    kept = [i for i in view.history if i.position and (i.id in keep or i.position > entry.seen)]
    kept = [_without_notes(item, view.carried.notes) for item in kept]
    visible = {item.id for item in (*kept, *view.turn.waiting)}
    opening, notes = carry(view, visible), entry.notes or evolve(view.carried.notes, text="")
    tokens = record.tokens + estimate(opening.text(""))
    summary = Item(record.id, UserMessage(opening.text(entry.summary)), tokens)
    history = History((_with_notes(summary, notes), *kept))
    sizing = _resized(view, history)
    # A request that is carried is still to be answered, and the next summary must say so too.
    known = visible | {said.id for said in opening.carried.said}
    floor = view.floor
    if not Limits(view).config.offload_before_compact:
        floor = max([floor, *(i.position for i in view.history if i.id not in visible)])
    return {
        "history": history,
        "summary": entry.summary,
        "carried": evolve(opening.carried, notes=notes),
        "requests": tuple(id for id in view.requests if id in known),
        "pins": opening.pins,
        "compactions": view.compactions + 1,
        "floor": floor,
        "pending": None,
        "briefed": False,
        "sizing": evolve(sizing, compacted=view.briefing.tokens + history.tokens + sizing.drift),
        "progress": evolve(
            view.progress, nudge=nudge if kept and kept[-1].message.text == nudge else ""
        ),
    }


def after_shed(view: View, count: int) -> Changes:
    items = []
    for item in view.history:
        if gone := min(len(images := getattr(item.message, "images", ())), count):
            notice = f'[Images left out for room. See them again with recall(id="{item.id}")]\n'
            text = notice + item.message.text.removeprefix(notice)
            message = evolve(cast("UserMessage", item.message), text=text, images=images[gone:])
            tokens = item.tokens - size(item.message) + size(message)
            item, count = (
                evolve(item, message=message, tokens=tokens, shown="clipped"),
                count - gone,
            )
        items.append(item)
    return {"history": History(items)}


def sendable(view: View, reply: Item) -> Item:
    """A reply that no request could hold is shown short. Its calls still run as they were made."""
    if reply.tokens < _REFUSED or not view.profile.compaction.config:
        return reply
    room = Limits(view).usable
    return shorten(reply, room // 4) if reply.tokens > room else reply


def without_refused(view: View) -> History:
    """The history with a prompt that was too large cut short, so that nobody pays to sum it up."""
    room = Limits(view).usable // 2
    return History(
        _refused(item) if item.id in view.requests and item.tokens > room else item
        for item in view.history
    )


def _refused(item: Item) -> Item:
    short = shorten(item, _REFUSED)
    text = f"[This message was too large to send, and was not acted on.]\n{short.message.text}"
    return evolve(short, message=UserMessage(text), tokens=short.tokens + 20)


def _resized(view: View, history: History) -> Sizing:
    """Estimates that ran high still do. What the provider counted beyond them may be gone."""
    before, after = view.history.tokens, history.tokens
    share = (view.briefing.tokens + after) / max(view.briefing.tokens + before, 1)
    return evolve(view.sizing, drift=int(min(view.sizing.drift, 0) * min(share, 1)))


def _without_notes(item: Item, notes: Notes) -> Item:
    """Notes stand at the end of one message, until newer ones replace them."""
    if not (notes.text and item.message.text.endswith(notes.text)):
        return item
    message = evolve(item.message, text=item.message.text.removesuffix(notes.text))
    return evolve(item, message=message, tokens=item.tokens - estimate(notes.text))


def _with_notes(item: Item, notes: Notes) -> Item:
    message = evolve(item.message, text=item.message.text + notes.text)
    return evolve(item, message=message, tokens=item.tokens + estimate(notes.text))
