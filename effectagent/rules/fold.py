"""What each entry does to a view. Apart from a prune or a summary, it costs constant time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from attrs import evolve

from effectagent.domain import Item, Message, Record, Source, UserMessage, View, log
from effectagent.domain.history import History
from effectagent.domain.messages import NO_USAGE
from effectagent.domain.view import OpenCall
from effectagent.rules.clipping import clip_results, hide
from effectagent.rules.cutting import summary_text
from effectagent.rules.limits import config_of, usable
from effectagent.rules.progress import MEMORY, digest
from effectagent.rules.replies import call_key
from effectagent.rules.tokens import estimate

Changes = dict[str, Any]


def fold(view: View, records: Iterable[Record]) -> View:
    for record in records:
        changes = _TRANSITIONS[type(record.entry)](view, record.entry, record)
        view = view.but(length=view.length + 1, **changes)
    return view


def message_of(entry: log.Entry) -> Message | None:
    """What an entry adds to the conversation."""
    if isinstance(entry, log.Replied):
        return entry.reply.message
    if isinstance(entry, log.Returned):
        return entry.result
    if isinstance(entry, log.Prompted):
        return entry.message
    if isinstance(entry, log.Nudged):
        return UserMessage(entry.text)
    return UserMessage(entry.summary) if isinstance(entry, log.Summarized) else None


def _configured(view: View, entry: log.Configured, _: Record) -> Changes:
    new, old = entry.profile, view.profile
    changes = {
        "profile": new,
        "source": Source(view.info.id, view.info.root, new.name, new.depth),
        "briefed": False,
    }
    same = (new.model, new.context_window) == (old.model, old.context_window)
    return changes if same else {**changes, "learned_window": None, "drift": 0}


def _began(*_: object) -> Changes:
    counts = dict.fromkeys(("steps", "compactions", "attempts", "silences"), 0)
    return {**counts, "usage": NO_USAGE, "recent": (), "failure": None, "briefed": False}


def _briefed(view: View, entry: log.Briefed, _: Record) -> Changes:
    if entry.briefing is None:
        return {"briefed": True}
    return {"briefed": True, "briefing": entry.briefing, "drift": 0}


def _say(view: View, message: Message, record: Record) -> Changes:
    item = Item(record.id, message, record.tokens, view.length + 1)
    if view.calls:
        return {"waiting": (*view.waiting, item), "answer": None}
    return {"history": view.history.plus((item,)), "answer": None}


def _prompted(view: View, entry: log.Prompted, record: Record) -> Changes:
    earlier = view.requests if view.answer is None else ()
    return {**_say(view, entry.message, record), "requests": (*earlier, record.id), "nudge": ""}


def _nudged(view: View, entry: log.Nudged, record: Record) -> Changes:
    return {**_say(view, UserMessage(entry.text), record), "nudge": entry.text}


def _spent(view: View, entry: log.Spent | Any, _: object = None) -> Changes:
    return {"usage": view.usage + entry.usage, "spent": view.spent + entry.usage}


def _replied(view: View, entry: log.Replied, record: Record) -> Changes:
    message, usage, number = entry.reply.message, entry.reply.usage, view.replies + 1
    changes = _spent(view, entry.reply)
    changes.update(replies=number, steps=view.steps + 1, attempts=0, silences=0, nudge="")
    if not (message.calls or message.text.strip()):
        return {**changes, "silences": view.silences + 1}
    history = view.history
    late: tuple[Item, ...] = ()
    if view.length > entry.seen:  # What arrived during the call comes after its reply.
        late = tuple(item for item in history if item.position > entry.seen)
        history = History(history[: len(history) - len(late)])
    item = Item(record.id, message, record.tokens, view.length + 1)
    if usage.total > usage.output:
        changes["drift"] = usage.total - view.briefing.tokens - history.tokens - item.tokens
    if message.calls:
        calls = tuple([OpenCall(call_key(number, i), c) for i, c in enumerate(message.calls, 1)])
        changes.update(history=history, reply=item, calls=calls, waiting=late)
    else:
        answer = None if late or entry.wrap_up else message.text
        changes.update(history=history.plus((item, *late)), answer=answer)
    return changes


def _call(view: View, key: str, change: Callable[[OpenCall], OpenCall]) -> tuple[OpenCall, ...]:
    return tuple([change(call) if call.key == key else call for call in view.calls])


def _started(view: View, entry: log.Started, _: Record) -> Changes:
    return {"calls": _call(view, entry.key, lambda c: OpenCall(c.key, c.call, started=True))}


def _asked(view: View, entry: log.Asked, _: Record) -> Changes:
    question = evolve(entry.question, session=view.info.id)  # It differs in a fork.
    return {"calls": _call(view, question.key, lambda c: OpenCall(c.key, c.call, False, question))}


def _answered(view: View, entry: log.Answered, _: Record) -> Changes:
    return {"calls": _call(view, entry.key, lambda c: evolve(c, decision=entry.decision))}


def _returned(view: View, entry: log.Returned, record: Record) -> Changes:
    item = Item(record.id, entry.result, record.tokens, view.length + 1, "whole", entry.protected)
    calls = _call(view, entry.key, lambda c: OpenCall(c.key, c.call, result=item))
    changes: Changes = {"calls": calls, "usage": view.usage + entry.usage}
    if entry.pins:
        changes["pins"] = {**view.pins, **entry.pins}
    results = [call.result for call in calls if call.result]
    if view.reply is None or len(results) < len(calls):
        return changes
    # In the order of the calls, so that a request never depends on which tool was faster.
    results = clip_results(results, usable(view.window, config_of(view)))
    history = view.history.plus((view.reply, *results, *view.waiting))
    changes.update(history=history, reply=None, calls=(), waiting=())
    specs = view.briefing.by_name
    watched = [c for c in calls if not (c.call.name in specs and specs[c.call.name].polling)]
    changes["recent"] = (*view.recent[1 - MEMORY :], digest(watched)) if watched else ()
    return changes


def _marked(view: View, entry: log.Marked, _: Record) -> Changes:
    return {"pending": entry, "attempts": view.attempts + entry.auto}


def _hidden(view: View, entry: log.Hidden, _: Record) -> Changes:
    ids = set(entry.ids)
    return {"history": History(hide(i) if i.id in ids else i for i in view.history), "drift": 0}


def _summarized(view: View, entry: log.Summarized, record: Record) -> Changes:
    keep = set(entry.keep)
    kept = [item for item in view.history if item.id in keep or item.position > entry.seen]
    tokens = record.tokens + estimate(summary_text("", view))
    summary = Item(record.id, UserMessage(summary_text(entry.summary, view)), tokens)
    visible = {item.id for item in (*kept, *view.waiting)}
    floor = view.floor
    if not config_of(view).offload_before_compact:
        floor = max([floor, *(i.position for i in view.history if i.id not in visible)])
    return {
        "history": History((summary, *kept)),
        "summary": entry.summary,
        "requests": tuple(id for id in view.requests if id in visible),
        "pins": {name: text for name, text in view.pins.items() if text},
        "compactions": view.compactions + 1,
        "floor": floor,
        "pending": None,
        "briefed": False,
        "drift": 0,
        "nudge": view.nudge if kept else "",
    }


_TRANSITIONS: dict[type, Callable[[View, Any, Record], Changes]] = {
    log.Configured: _configured,
    log.Began: _began,
    log.Briefed: _briefed,
    log.Prompted: _prompted,
    log.Nudged: _nudged,
    log.Replied: _replied,
    log.Started: _started,
    log.Returned: _returned,
    log.Asked: _asked,
    log.Answered: _answered,
    log.Granted: lambda view, entry, _: {"grants": view.grants + entry.accesses},
    log.Refused: lambda view, entry, _: {"learned_window": entry.window},
    log.Marked: _marked,
    log.Unmarked: lambda *_: {"pending": None},
    log.Hidden: _hidden,
    log.Summarized: _summarized,
    log.Spent: _spent,
    log.Ended: lambda view, entry, _: {"failure": entry.error, "pending": None},
}
