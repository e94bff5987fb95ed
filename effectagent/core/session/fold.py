"""What each entry does to a view.

The fold is total: no entry makes it raise, and one of an unknown type changes only the length.
Apart from a prune, a summary or a rewind, an entry costs constant time. A rewind alone depends on
more than the view before it, so whoever folds part of a log does it with a `Reader`.
"""

from bisect import bisect
from collections.abc import Callable, Iterable
from functools import partial

from attrs import evolve

from effectagent.core.run.progress import MEMORY, digest, repeats
from effectagent.core.run.replies import call_key
from effectagent.core.session.carrying import repinned, with_pins
from effectagent.core.session.limits import MAX_BYTES
from effectagent.core.session.rulings import edit_note, with_answer, with_outcome
from effectagent.core.session.shrinking import (
    after_prune,
    after_shed,
    after_summary,
    clip_results,
    sendable,
    without_refused,
)
from effectagent.core.session.tokens import estimate, message_of
from effectagent.core.session.unfinished import parked_requests, unanswered_requests, with_parked
from effectagent.domain import Item, Message, Record, Source, TooLarge, UserMessage, View, log
from effectagent.domain.history import History
from effectagent.domain.messages import NO_USAGE, Usage
from effectagent.domain.patches import States
from effectagent.domain.view import Changes, OpenCall, Progress, Sizing, Turn

_NO_TURN = Turn()
_LASTING = ("info", "replies", "spent", "unreported")  # No rewind takes back an id or a cost.


def apply(view: View, record: Record) -> View:
    changes = _transition(record.entry, view, record)
    changes["length"] = view.length + 1
    return view.but(changes)


def _transition(entry: log.Entry, view: View, record: Record) -> Changes:
    match entry:
        # Messages and calls. They come first, since nearly every entry is one.
        case log.Returned():
            return _returned(entry, view, record)
        case log.Replied():
            return _replied(entry, view, record)
        case log.Called():
            return _called(entry, view)
        case log.Started(key=key):
            return _call(view, key, _started)
        case log.Prompted():
            return _prompted(entry, view, record)
        case log.Nudged(text=text):
            return _say(view, UserMessage(text), record, text)
        case log.Changed() if entry.after in (None, view.changed.get(entry.name, 0)):
            return _changed(entry, view)
        case log.Spent(usage=usage):
            return {"usage": view.usage + usage} if entry.below else _paid(view, usage)

        # The start and the end of a run.
        case log.Configured(profile=new):
            old, info = view.profile, view.info
            same = (new.model, new.context_window) == (old.model, old.context_window)
            source = Source(info.id, info.root, new.name, new.depth, info.owner)
            sizing = view.sizing if same else Sizing()
            return {"profile": new, "source": source, "briefed": False, "sizing": sizing}
        case log.Began():
            return _began(view)
        case log.Briefed(briefing=briefing):
            return _briefed(briefing, view) if briefing else {"briefed": True}
        case log.Accepted(answer=str(answer)):
            return {"answer": answer}
        case log.Accepted() if view.draft is not None:  # A message may have withdrawn the draft.
            return {"answer": view.draft, "draft": None}
        case log.Ended(error=error):
            return {"failure": error, "pending": None}
        case log.Rewound():
            raise ValueError("this log has a rewind in it, so fold it from its start")

        # Questions. In a fork, they name the copy's sessions.
        case log.Asked(question=asked):
            asked = evolve(asked, session=view.info.id)
            waiting = partial(evolve, started=False, question=asked, asked=asked.number + 1)
            return _call(view, asked.key, waiting)
        case log.Answered():
            turn, *parked = (_answered(entry, view, each) for each in (view.turn, *view.parked))
            return with_parked(view, tuple(parked)) | {"turn": turn}
        case log.Granted():
            return {"grants": (*view.grants, entry)}
        case log.Suspended(session=was):
            paused = (evolve(q, session=_forked(q.session, was, view)) for q in entry.questions)
            return {"turn": evolve(view.turn, paused=tuple(paused))}
        case log.SetAside() if view.calls:
            return _set_aside(view)
        case log.TakenUp(key=key) if not view.calls:
            return _taken_up(key, view)

        # Work in other sessions, and in the background.
        case log.Delegated():
            others = (d for d in view.delegated if d.key != entry.key or d.path != entry.path)
            child = _forked(entry.child, entry.parent, view)
            return {"delegated": (*others, evolve(entry, child=child))}
        case log.Spawned():  # The first job may call for a tool to look after it.
            counted = {"spawned": view.spawned + 1, "briefed": view.briefed and view.spawned > 0}
            return _with_jobs(view, (*view.jobs, entry)) | counted
        case log.Reaped() if any(job.key == entry.key for job in view.jobs):
            return _reaped(entry, view, record)

        # Making room.
        case log.Refused(borrowed=True):
            return {"sizing": evolve(view.sizing, borrowed=entry.window, refusal=entry.message)}
        case log.Refused(window=window):
            learned, guessed = (view.sizing.learned, window) if entry.guessed else (window, None)
            drift = 0 if entry.silent else view.sizing.drift
            return {"sizing": Sizing(drift, learned, guessed, entry.message)}
        case log.Marked():
            attempts = view.progress.attempts + entry.auto
            return {"pending": entry, "progress": evolve(view.progress, attempts=attempts)}
        case log.Unmarked() if view.pending and view.pending.auto:
            # With nothing to drop, the provider must judge: its count may include unsent reasoning.
            return {"pending": None, "sizing": evolve(view.sizing, drift=min(view.sizing.drift, 0))}
        case log.Unmarked():
            return {"pending": None}
        case log.Shed(count=count):
            return after_shed(view, count)
        case log.Hidden():
            return after_prune(view, entry)
        case log.Summarized():
            return after_summary(view, entry, record)
    return {}


def rewound(view: View, past: View, since: Iterable[Record]) -> View:
    """The view after a rewind to `past`, which takes back the records `since`."""
    gone = past.rewound | {record.id for record in since if message_of(record.entry)}
    lasting = {name: getattr(view, name) for name in _LASTING}
    return past.but({**lasting, "rewound": gone, "length": view.length + 1})


def _forked(session: str, was: str, view: View) -> str:
    """The id that a session has here, in a log that was written under the id `was`."""
    return view.info.id + session[len(was) :] if f"{session}/".startswith(f"{was}/") else session


def _began(view: View) -> Changes:
    # After `TooLarge`, the server may have been given more room.
    learned = None if isinstance(view.failure, TooLarge) else view.sizing.learned
    return {
        "steps": 0,
        "recent": (),
        "repeats": 1,
        "compactions": 0,
        "usage": NO_USAGE,
        "failure": None,
        "briefed": False,
        "reopened": False,
        "turn": evolve(view.turn, paused=()) if view.turn.paused else view.turn,
        "sizing": evolve(view.sizing, learned=learned, guessed=None, borrowed=None),
        "progress": Progress(nudge=view.progress.nudge),
    }


def _briefed(briefing: log.Briefing, view: View) -> Changes:
    learned = view.sizing.learned if briefing.window == view.briefing.window else None
    calls = tuple(evolve(c, spec=briefing.by_name.get(c.call.name)) for c in view.calls)
    turn = evolve(view.turn, calls=calls) if calls else view.turn
    sizing = evolve(view.sizing, drift=0, learned=learned)
    return {"briefed": True, "briefing": briefing, "turn": turn, "sizing": sizing}


def _changed(entry: log.Changed, view: View) -> Changes:
    name = entry.name
    changes: Changes = {"briefed": view.briefed and not entry.rebrief}
    if entry.note is not None:
        changes["pins"] = repinned(view, f"state:{name}", entry.note)
    if entry.patch:
        changes["state"] = States(view.state, name, entry.patch)
    if entry.by:
        changes["saw"] = {entry.by[0]: entry.by[1], **view.saw}
    return changes | {"changed": {**view.changed, name: view.length + 1}}


def _say(view: View, message: Message, record: Record, nudge: str) -> Changes:
    own, turn = isinstance(record.entry, log.Prompted), view.turn
    item = Item(record.id, message, record.tokens, view.length + 1, protected=own)
    repairs = view.progress.repairs + bool(nudge and view.draft is not None)
    progress = evolve(view.progress, nudge=nudge, repairs=repairs)
    changes: Changes = {"answer": None, "draft": None, "progress": progress}
    if turn.calls:
        return changes | {"turn": evolve(turn, waiting=(*turn.waiting, item), paused=())}
    # A pause for a background subagent is over too, since the model has something to answer.
    return changes | {"history": view.history.plus((item,)), "turn": _NO_TURN}


def _prompted(entry: log.Prompted, view: View, record: Record) -> Changes:
    answered = view.answer is not None
    # A request that proved too large would keep the session from ever fitting again.
    if refused := isinstance(view.failure, TooLarge):
        view = view.but({"history": without_refused(view)})
    earlier = parked_requests(view) if refused or answered else view.requests
    reopened = view.reopened or answered or not view.history
    changes: Changes = {"requests": (*earlier, record.id), "reopened": reopened}
    return changes | _say(view, entry.message, record, "")


def _paid(view: View, usage: Usage) -> Changes:
    return {} if usage is NO_USAGE else {"usage": view.usage + usage, "spent": view.spent + usage}


def _replied(entry: log.Replied, view: View, record: Record) -> Changes:
    message, usage, number = entry.reply.message, entry.reply.usage, view.replies + 1
    silent, progress = not (message.calls or message.text.strip()), view.progress
    changes = _paid(view, usage)
    changes["replies"], changes["steps"] = number, view.steps + 1
    if silent or progress.attempts or progress.silences or progress.nudge:
        nudge = progress.nudge if entry.wrap_up else ""  # That order stands until it is withdrawn.
        silences = silent * (progress.silences + 1)
        changes["progress"] = evolve(progress, attempts=0, silences=silences, nudge=nudge)
    # Before its briefing, a reply is not the model's. One that a server rejects comes with no bill.
    if view.briefed and not usage.total and entry.reply.finish != "malformed":
        changes["unreported"] = view.unreported + view.tokens + record.tokens
    if silent:
        return changes

    history = view.history
    late: tuple[Item, ...] = ()
    if view.length > entry.seen:  # What came during the call comes after it.
        late = tuple(item for item in history if item.position > entry.seen)
        history = History(history[: len(history) - len(late)]) if late else history
    item = sendable(view, Item(record.id, message, record.tokens, view.length + 1))
    old, drift = view.sizing, view.sizing.drift
    size = entry.reply.context
    if size is None and (usage.input or usage.cache_read or usage.cache_write):
        # The bill may include far more reasoning than is ever sent back.
        size = usage.total - (usage.output - item.tokens if usage.output > 2 * item.tokens else 0)
    if size and item.shown == "whole":
        drift = size - view.briefing.tokens - history.tokens - item.tokens
    if drift != old.drift or old.borrowed:
        changes["sizing"] = Sizing(
            drift, old.learned, old.guessed, old.refusal, None, old.compacted
        )
    if not message.calls:
        working = view.jobs and any(job.task for job in view.jobs)
        answer = None if late or entry.wrap_up or working else message.text
        changes["draft" if view.profile.check or view.profile.reviewed else "answer"] = answer
        return changes | {"history": history.plus((item, *late))}
    specs, starts, calls = view.briefing.by_name, entry.starts, []
    for index, call in enumerate(message.calls, 1):
        calls.append(OpenCall(call_key(number, index), call, specs.get(call.name), starts))
        starts = False
        if call.name not in specs:  # It may be one that was held back, and is now to be sent.
            changes["briefed"] = False
    changes["history"], changes["turn"] = history, Turn(item, tuple(calls), late)
    return changes


def _call(view: View, key: str, change: Callable[[OpenCall], OpenCall]) -> Changes:
    turn, calls = view.turn, list(view.turn.calls)
    if (at := turn.index(key)) is not None:
        calls[at] = change(calls[at])
    return {"turn": Turn(turn.reply, tuple(calls), turn.waiting)}


def _started(c: OpenCall) -> OpenCall:
    return OpenCall(c.key, c.call, c.spec, True, None, c.asked, c.answers, None, c.by)


def _called(entry: log.Called, view: View) -> Changes:
    if entry.by:
        turn, spec = view.turn, view.briefing.by_name.get(entry.call.name)
        made = OpenCall(entry.key, entry.call, spec, entry.started, by=entry.by)
        at = bisect(turn.calls, False, key=lambda each: not each.by)
        calls = (*turn.calls[:at], made, *turn.calls[at:])
        briefed = view.briefed and spec is not None  # As after a reply: it may be held back.
        return {"turn": Turn(turn.reply, calls, turn.waiting), "briefed": briefed}
    # A place may be tried again, and its questions then need numbers of their own.
    made = OpenCall(entry.key, entry.call, None, entry.started, asked=view.length)
    return {"turn": Turn(None, (*view.turn.calls, made))}


def _without(turn: Turn, key: str) -> tuple[OpenCall, ...]:
    return turn.calls if (at := turn.index(key)) is None else turn.calls[:at] + turn.calls[at + 1 :]


def _returned(entry: log.Returned, view: View, record: Record) -> Changes:
    turn = view.turn
    changes: Changes = {} if entry.usage is NO_USAGE else {"usage": view.usage + entry.usage}
    if below := view.delegated and [d.usage for d in view.delegated if d.key == entry.key]:
        changes["usage"] = sum(below, view.usage + entry.usage)
        changes["delegated"] = tuple(d for d in view.delegated if d.key != entry.key)
    if entry.key in view.saw and not (view.profile.program and entry.result.is_error):
        changes["saw"] = {key: at for key, at in view.saw.items() if key != entry.key}
    if view.profile.program:
        return changes | {"turn": Turn(None, _without(turn, entry.key))}
    item = Item(record.id, entry.result, record.tokens, view.length + 1, "whole", entry.protected)
    if entry.pins:
        changes["pins"], changes["carried"] = with_pins(view, entry.pins, record.id)
    if ended := turn.call(entry.key):
        if entry.result.is_error or view.unsure:
            changes["unsure"] = with_outcome(view, ended, entry.result)
        if ended.answers and (note := edit_note(ended)):
            noted = evolve(entry.result, text=note + entry.result.text)
            item = evolve(item, message=noted, tokens=item.tokens + estimate(note))
    if turn.calls and turn.calls[0].by:  # These leave with their own result, or their maker's.
        is_inner = ended and ended.by
        left = (
            _without(turn, entry.key)
            if is_inner
            else tuple(c for c in turn.calls if c.by != entry.key)
        )
        view = view.but({"turn": (turn := Turn(turn.reply, left, turn.waiting))})
    for each in reversed(turn.calls):  # The last is the likeliest to be still at work.
        if not (each is ended or each.result):
            return changes | _call(view, entry.key, lambda c: evolve(c, result=item, question=None))
    results, watched = [], []
    for each in turn.calls:
        results.append(result := (each is not ended and each.result) or item)
        if not (each.spec and each.spec.polling):
            if len(text := result.message.text) > 2 * MAX_BYTES:  # The model sees only the ends.
                text = text[:MAX_BYTES] + text[-MAX_BYTES:]
            if each.spec and each.spec.delegates:  # The last line is an id, which always differs.
                text = text.rpartition("\n")[0]
            watched.append(f"{each.call.name}\0{each.call.arguments}\0{text}")
    if turn.reply is None:
        return changes
    # In the order of the calls, so that a request never depends on which tool was faster.
    results = clip_results(results, view)
    recent = (*view.recent[1 - MEMORY :], digest(watched)) if watched else ()
    changes["history"] = view.history.plus((turn.reply, *results, *turn.waiting))
    changes["turn"] = _NO_TURN
    changes["recent"], changes["repeats"] = recent, repeats(recent)
    return changes


def _answered(entry: log.Answered, view: View, turn: Turn) -> Turn:
    calls = (with_answer(c, entry, view.info.id) if c.key == entry.key else c for c in turn.calls)
    return evolve(turn, calls=tuple(calls), paused=())


def _set_aside(view: View) -> Changes:
    turn, older = view.turn, parked_requests(view)
    own = tuple(id for id in view.requests if id not in older)
    parked = (*view.parked, Turn(turn.reply, turn.calls, check=view.profile.check, requests=own))
    return with_parked(view, parked) | {
        "turn": _NO_TURN,
        "history": view.history.plus(turn.waiting),
    }


def _taken_up(key: str, view: View) -> Changes:
    turn = next((t for t in view.parked if any(c.key == key for c in t.calls)), None)
    if turn is None:
        return {}

    def moved(item: Item | None) -> Item | None:  # The history is in the order of its positions.
        return item and evolve(item, position=view.length + 1)

    calls = tuple(evolve(each, result=moved(each.result)) for each in turn.calls)
    changes = with_parked(view, tuple(each for each in view.parked if each is not turn))
    changes["turn"], changes["answer"] = Turn(moved(turn.reply), calls), None
    return changes | {"requests": unanswered_requests(view)}


def _with_jobs(view: View, jobs: tuple[log.Spawned, ...]) -> Changes:
    """The list is pinned, so that every summary repeats it."""
    lines = "".join(f"\n- {job}" for job in jobs)
    note = lines and f"[Background jobs that are running.]{lines}"
    return {"jobs": jobs, "pins": repinned(view, "background jobs", note)}


def _reaped(entry: log.Reaped, view: View, record: Record) -> Changes:
    changes = _with_jobs(view, tuple(job for job in view.jobs if job.key != entry.key))
    changes |= {"usage": view.usage + entry.usage, "turn": evolve(view.turn, paused=())}
    if entry.notice:
        changes |= _say(view, UserMessage(entry.notice), record, view.progress.nudge)
    return changes
