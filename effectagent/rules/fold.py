"""What each entry does to a view. Apart from a prune or a summary, it costs constant time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from attrs import evolve

from effectagent.domain import (
    Item,
    Message,
    Record,
    Source,
    TooLarge,
    Usage,
    UserMessage,
    View,
    log,
)
from effectagent.domain.history import History
from effectagent.domain.messages import NO_USAGE
from effectagent.domain.view import OpenCall
from effectagent.rules.clipping import clip_results, hide
from effectagent.rules.cutting import summary_text
from effectagent.rules.limits import config_of, result_room
from effectagent.rules.progress import MEMORY, digest
from effectagent.rules.replies import call_key
from effectagent.rules.tokens import estimate

Changes = dict[str, Any]


def fold(view: View, records: Iterable[Record]) -> View:
    for record in records:
        changes = _TRANSITIONS[type(record.entry)](view, record.entry, record)
        changes["length"] = view.length + 1
        view = view.but(changes)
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
    return (
        changes if same else {**changes, "learned_window": None, "guessed_window": None, "drift": 0}
    )


def _began(view: View, *_: object) -> Changes:
    counts = dict.fromkeys(("steps", "compactions", "attempts", "silences"), 0)
    past = {"failure": None, "guessed_window": None, "briefed": False, "reopened": False}
    if isinstance(view.failure, TooLarge):  # The server may have been given more room since.
        past["learned_window"] = None
    return {**counts, **past, "usage": NO_USAGE, "recent": ()}


def _briefed(view: View, entry: log.Briefed, _: Record) -> Changes:
    if entry.briefing is None:
        return {"briefed": True}
    learned = view.learned_window if entry.briefing.window == view.briefing.window else None
    return {"briefed": True, "briefing": entry.briefing, "drift": 0, "learned_window": learned}


def _say(view: View, message: Message, record: Record) -> Changes:
    item = Item(record.id, message, record.tokens, view.length + 1)
    if view.calls:
        return {"waiting": (*view.waiting, item), "answer": None}
    return {"history": view.history.plus((item,)), "answer": None}


def _prompted(view: View, entry: log.Prompted, record: Record) -> Changes:
    answered = view.answer is not None
    # A request that proved too large would keep the session from ever fitting again.
    earlier = () if answered or isinstance(view.failure, TooLarge) else view.requests
    changes = {
        "requests": (*earlier, record.id),
        "nudge": "",
        "reopened": view.reopened or answered,
    }
    return _say(view, entry.message, record) | changes


def _nudged(view: View, entry: log.Nudged, record: Record) -> Changes:
    return {**_say(view, UserMessage(entry.text), record), "nudge": entry.text}


def _spent(view: View, usage: Usage) -> Changes:
    return {} if usage is NO_USAGE else {"usage": view.usage + usage, "spent": view.spent + usage}


def _replied(view: View, entry: log.Replied, record: Record) -> Changes:
    message, usage, number = entry.reply.message, entry.reply.usage, view.replies + 1
    changes = _spent(view, usage)
    nudge = view.nudge if entry.wrap_up else ""  # That order stands until it is withdrawn.
    if view.briefed and not usage.total:  # Before its briefing, a reply is not the model's.
        changes["unreported"] = view.unreported + view.tokens + record.tokens
    changes |= {"replies": number, "steps": view.steps + 1, "attempts": 0, "nudge": nudge}
    if not (message.calls or message.text.strip()):
        return {**changes, "silences": view.silences + 1}
    history = view.history
    late: tuple[Item, ...] = ()
    if view.length > entry.seen:  # What arrived during the call comes after its reply.
        late = tuple(item for item in history if item.position > entry.seen)
        history = History(history[: len(history) - len(late)])
    item = Item(record.id, message, record.tokens, view.length + 1)
    if usage.input or usage.cache_read or usage.cache_write:
        changes["drift"] = usage.total - view.briefing.tokens - history.tokens - item.tokens
    if not message.calls:
        answer = None if late or entry.wrap_up else message.text
        return {**changes, "silences": 0, "history": history.plus((item, *late)), "answer": answer}
    calls: list[OpenCall] = []
    for call in message.calls:
        calls.append(OpenCall(call_key(number, len(calls) + 1), call, entry.starts and not calls))
    changes |= {"history": history, "reply": item, "calls": tuple(calls), "waiting": late}
    changes["silences"] = 0
    return changes


def _call(view: View, key: str, **changes: Any) -> Changes:
    return {"calls": tuple([evolve(c, **changes) if c.key == key else c for c in view.calls])}


def _asked(view: View, entry: log.Asked, _: Record) -> Changes:
    question = evolve(entry.question, session=view.info.id)  # It differs in a fork.
    return _call(view, question.key, question=question, decision=None, started=False)


def _returned(view: View, entry: log.Returned, record: Record) -> Changes:
    item = Item(record.id, entry.result, record.tokens, view.length + 1, "whole", entry.protected)
    changes: Changes = {"usage": view.usage + entry.usage}
    if entry.pins:
        changes["pins"] = {**view.pins, **entry.pins}
    results, watched = [], []
    for each in view.calls:
        if not (result := item if each.key == entry.key else each.result):
            return changes | _call(view, entry.key, result=item, question=None)
        results.append(result)
        spec = view.briefing.by_name.get(each.call.name)
        if not (spec and spec.polling):
            text = result.message.text
            if each.call.name == "task":  # Its id differs every time.
                text = text.rpartition("\n")[0]
            watched.append(f"{each.call.name}\0{each.call.arguments}\0{text}")
    if view.reply is None:
        return changes
    # In the order of the calls, so that a request never depends on which tool was faster.
    results = clip_results(results, *result_room(view))
    history = view.history.plus((view.reply, *results, *view.waiting))
    recent = (*view.recent[1 - MEMORY :], digest(watched)) if watched else ()
    changes |= {"history": history, "reply": None, "calls": (), "waiting": (), "recent": recent}
    return changes


def _refused(view: View, entry: log.Refused, _: Record) -> Changes:
    if entry.guessed:
        return {"guessed_window": entry.window, "refusal": entry.message}
    return {"learned_window": entry.window, "guessed_window": None, "refusal": entry.message}


def _marked(view: View, entry: log.Marked, _: Record) -> Changes:
    return {"pending": entry, "attempts": view.attempts + entry.auto}


def _unmarked(view: View, *_: object) -> Changes:
    # With nothing to drop, the provider must judge: its count may include unsent reasoning.
    automatic = view.pending is not None and view.pending.auto
    return {"pending": None, "drift": min(view.drift, 0) if automatic else view.drift}


def _hidden(view: View, entry: log.Hidden, _: Record) -> Changes:
    ids = set(entry.ids)
    history = History(hide(i) if i.id in ids else i for i in view.history)
    return {"history": history, "pins": _lasting(view), "drift": 0}


def _lasting(view: View) -> dict[str, str]:
    """An empty pin marks something as in sight, which it may be no longer."""
    return {name: text for name, text in view.pins.items() if text}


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
        "pins": _lasting(view),
        "compactions": view.compactions + 1,
        "floor": floor,
        "pending": None,
        "briefed": False,
        "drift": 0,
        "nudge": view.nudge if kept and kept[-1].message.text == view.nudge else "",
    }


_TRANSITIONS: dict[type, Callable[[View, Any, Record], Changes]] = {
    log.Configured: _configured,
    log.Began: _began,
    log.Briefed: _briefed,
    log.Prompted: _prompted,
    log.Nudged: _nudged,
    log.Replied: _replied,
    log.Started: lambda view, entry, _: _call(view, entry.key, started=True, question=None),
    log.Returned: _returned,
    log.Asked: _asked,
    log.Answered: lambda view, entry, _: _call(view, entry.key, decision=entry.decision),
    log.Granted: lambda view, entry, _: {"grants": view.grants + entry.accesses},
    log.Refused: _refused,
    log.Marked: _marked,
    log.Unmarked: _unmarked,
    log.Hidden: _hidden,
    log.Summarized: _summarized,
    log.Spent: lambda view, entry, _: _spent(view, entry.usage),
    log.Ended: lambda view, entry, _: {"failure": entry.error, "pending": None},
}
