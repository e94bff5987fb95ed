"""What each entry does to a view.

The fold is total: no entry makes it raise, and one of an unknown type changes only the length.
Apart from a prune, a summary or a rewind, an entry costs constant time. A rewind alone depends on
more than the view before it, so whoever folds part of a log does it with a `Reader`.
"""

from collections.abc import Callable, Iterable
from functools import cache, singledispatch
from typing import cast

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
from effectagent.domain import (
    Item,
    Message,
    Question,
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
from effectagent.domain.patches import patched
from effectagent.domain.view import Changes, OpenCall, Progress, Sizing, Turn

_NO_TURN = Turn()


def fold(view: View, records: Iterable[Record]) -> View:
    """The view after these records. A rewind among them needs the log from its start."""
    records = list(records)
    wanted = {record.entry.to for record in records if isinstance(record.entry, log.Rewound)}
    views = {0: view}
    for record in records:
        if isinstance(record.entry, log.Rewound) and not views[0].length:
            past = views.get(record.entry.to, view)
            view = rewound(view, past, records[past.length : view.length])
        else:
            view = apply(view, record)
        if view.length in wanted:
            views[view.length] = view
    return view


def apply(view: View, record: Record) -> View:
    changes = _transition_of(type(record.entry))(record.entry, view, record)
    changes["length"] = view.length + 1
    return view.but(changes)


@singledispatch
def _transition(entry: object, view: View, record: Record) -> Changes:
    return {}


_transition_of: Callable[[type], Callable[..., Changes]] = cache(_transition.dispatch)


# The start and the end of a run.


@_transition.register
def _configured(entry: log.Configured, view: View, _: Record) -> Changes:
    new, old = entry.profile, view.profile
    same = (new.model, new.context_window) == (old.model, old.context_window)
    return {
        "profile": new,
        "source": Source(view.info.id, view.info.root, new.name, new.depth, view.info.owner),
        "briefed": False,
        "sizing": view.sizing if same else Sizing(),
    }


@_transition.register
def _began(entry: log.Began, view: View, _: Record) -> Changes:
    # After `TooLarge`, the server may have been given more room.
    learned = None if isinstance(view.failure, TooLarge) else view.sizing.learned
    return {
        "steps": 0,
        "compactions": 0,
        "usage": NO_USAGE,
        "failure": None,
        "briefed": False,
        "reopened": False,
        "turn": evolve(view.turn, paused=()),
        "sizing": evolve(view.sizing, learned=learned, guessed=None, borrowed=None),
        "progress": Progress(nudge=view.progress.nudge),
    }


@_transition.register
def _briefed(entry: log.Briefed, view: View, _: Record) -> Changes:
    if (briefing := entry.briefing) is None:
        return {"briefed": True}
    learned = view.sizing.learned if briefing.window == view.briefing.window else None
    calls = tuple(evolve(c, spec=briefing.by_name.get(c.call.name)) for c in view.calls)
    return {
        "briefed": True,
        "briefing": briefing,
        "turn": evolve(view.turn, calls=calls),
        "sizing": evolve(view.sizing, drift=0, learned=learned),
    }


@_transition.register
def _changed(entry: log.Changed, view: View, _: Record) -> Changes:
    name = entry.name
    if entry.after not in (None, view.changed.get(name, 0)):
        return {}
    changes: Changes = {"briefed": view.briefed and not entry.rebrief}
    if entry.note is not None:
        changes["pins"] = repinned(view, f"state:{name}", entry.note)
    if entry.patch:
        changes["state"] = {**view.state, name: patched(view.state.get(name), entry.patch)}
    return changes | {"changed": {**view.changed, name: view.length + 1}}


@_transition.register
def _ended(entry: log.Ended, view: View, _: Record) -> Changes:
    return {"failure": entry.error, "pending": None}


# Rewinding.

_LASTING = ("info", "replies", "spent", "unreported")  # No rewind takes back an id or a cost.


def rewound(view: View, past: View, since: Iterable[Record]) -> View:
    """The view after a rewind to `past`, which takes back the records `since`."""
    gone = past.rewound | {record.id for record in since if message_of(record.entry)}
    lasting = {name: getattr(view, name) for name in _LASTING}
    return past.but(cast("Changes", {**lasting, "rewound": gone, "length": view.length + 1}))


@_transition.register
def _rewound(entry: log.Rewound, view: View, _: Record) -> Changes:
    raise ValueError("this log has a rewind in it, so fold it from its start")


# Messages.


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


@_transition.register
def _prompted(entry: log.Prompted, view: View, record: Record) -> Changes:
    answered = view.answer is not None
    # A request that proved too large would keep the session from ever fitting again.
    if refused := isinstance(view.failure, TooLarge):
        view = view.but({"history": without_refused(view)})
    earlier = parked_requests(view) if refused or answered else view.requests
    reopened = view.reopened or answered or not view.history
    changes: Changes = {"requests": (*earlier, record.id), "reopened": reopened}
    return changes | _say(view, entry.message, record, "")


@_transition.register
def _nudged(entry: log.Nudged, view: View, record: Record) -> Changes:
    return _say(view, UserMessage(entry.text), record, entry.text)


def _paid(view: View, usage: Usage) -> Changes:
    return {} if usage is NO_USAGE else {"usage": view.usage + usage, "spent": view.spent + usage}


@_transition.register
def _spent(entry: log.Spent, view: View, _: Record) -> Changes:
    return {"usage": view.usage + entry.usage} if entry.below else _paid(view, entry.usage)


@_transition.register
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


@_transition.register
def _accepted(entry: log.Accepted, view: View, _: Record) -> Changes:
    if entry.answer is not None:
        return {"answer": entry.answer}
    # A message that came during the check has withdrawn the draft.
    return {} if view.draft is None else {"answer": view.draft, "draft": None}


# The calls of the open turn.


def _call(view: View, key: str, change: Callable[[OpenCall], OpenCall]) -> Changes:
    turn, calls = view.turn, list(view.turn.calls)
    if (at := turn.index(key)) is not None:
        calls[at] = change(calls[at])
    return {"turn": Turn(turn.reply, tuple(calls), turn.waiting)}


@_transition.register
def _called(entry: log.Called, view: View, _: Record) -> Changes:
    if entry.by:
        turn, spec = view.turn, view.briefing.by_name.get(entry.call.name)
        made = OpenCall(entry.key, entry.call, spec, entry.started, by=entry.by)
        calls = tuple(sorted((*turn.calls, made), key=lambda each: not each.by))
        briefed = view.briefed and spec is not None  # As after a reply: it may be held back.
        return {"turn": Turn(turn.reply, calls, turn.waiting), "briefed": briefed}
    # A place may be tried again, and its questions then need numbers of their own.
    made = OpenCall(entry.key, entry.call, None, entry.started, asked=view.length)
    return {"turn": Turn(None, (*view.turn.calls, made))}


@_transition.register
def _delegated(entry: log.Delegated, view: View, _: Record) -> Changes:
    if entry.child.startswith(f"{entry.parent}/"):
        entry = evolve(entry, child=view.info.id + entry.child.removeprefix(entry.parent))
    others = (d for d in view.delegated if d.key != entry.key or d.path != entry.path)
    return {"delegated": (*others, entry)}


@_transition.register
def _started(entry: log.Started, view: View, _: Record) -> Changes:
    def started(c: OpenCall) -> OpenCall:
        return OpenCall(c.key, c.call, c.spec, True, None, c.asked, c.answers, None, c.by)

    return _call(view, entry.key, started)


@_transition.register
def _asked(entry: log.Asked, view: View, _: Record) -> Changes:
    question = evolve(entry.question, session=view.info.id)  # It differs in a fork.
    asked = question.number + 1
    return _call(
        view, question.key, lambda c: evolve(c, started=False, question=question, asked=asked)
    )


@_transition.register
def _answered(entry: log.Answered, view: View, _: Record) -> Changes:
    def told(turn: Turn) -> Turn:
        calls = (
            with_answer(c, entry, view.info.id) if c.key == entry.key else c for c in turn.calls
        )
        return evolve(turn, calls=tuple(calls), paused=())

    return with_parked(view, tuple(map(told, view.parked))) | {"turn": told(view.turn)}


@_transition.register
def _granted(entry: log.Granted, view: View, _: Record) -> Changes:
    return {"grants": (*view.grants, entry)}


@_transition.register
def _set_aside(entry: log.SetAside, view: View, _: Record) -> Changes:
    if not (turn := view.turn).calls:
        return {}
    older = parked_requests(view)
    own = tuple(id for id in view.requests if id not in older)
    parked = (*view.parked, Turn(turn.reply, turn.calls, check=view.profile.check, requests=own))
    changes: Changes = {"turn": _NO_TURN, "history": view.history.plus(turn.waiting)}
    return changes | with_parked(view, parked)


@_transition.register
def _taken_up(entry: log.TakenUp, view: View, _: Record) -> Changes:
    turn = next((t for t in view.parked if any(c.key == entry.key for c in t.calls)), None)
    if turn is None or view.calls:
        return {}

    def moved(item: Item | None) -> Item | None:  # The history is in the order of its positions.
        return item and evolve(item, position=view.length + 1)

    calls = tuple(evolve(each, result=moved(each.result)) for each in turn.calls)
    changes = with_parked(view, tuple(each for each in view.parked if each is not turn))
    changes["turn"], changes["answer"] = Turn(moved(turn.reply), calls), None
    return changes | {"requests": unanswered_requests(view)}


@_transition.register
def _suspended(entry: log.Suspended, view: View, _: Record) -> Changes:
    def placed(question: Question) -> Question:
        if not f"{question.session}/".startswith(f"{entry.session}/"):
            return question
        return evolve(question, session=view.info.id + question.session[len(entry.session) :])

    return {"turn": evolve(view.turn, paused=tuple(map(placed, entry.questions)))}


@_transition.register
def _returned(entry: log.Returned, view: View, record: Record) -> Changes:
    turn, progress = view.turn, view.progress
    changes: Changes = {} if entry.usage is NO_USAGE else {"usage": view.usage + entry.usage}
    if below := view.delegated and [d.usage for d in view.delegated if d.key == entry.key]:
        changes["usage"] = sum(below, view.usage + entry.usage)
        changes["delegated"] = tuple(d for d in view.delegated if d.key != entry.key)
    if view.profile.program:
        return changes | {"turn": Turn(None, tuple([c for c in turn.calls if c.key != entry.key]))}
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
        left = tuple([c for c in turn.calls if not (c.by and entry.key in (c.key, c.by))])
        view = view.but({"turn": (turn := Turn(turn.reply, left, turn.waiting))})
    for each in reversed(turn.calls):  # The last is the likeliest to be still at work.
        if not (each is ended or each.result):
            return changes | _call(view, entry.key, lambda c: evolve(c, result=item, question=None))
    results, watched = [], []
    for each in turn.calls:
        results.append(result := (each is not ended and each.result) or item)
        if not (each.spec and each.spec.polling):
            text = result.message.text  # Of a huge one, the model sees only the ends.
            text = text[:MAX_BYTES] + text[max(MAX_BYTES, len(text) - MAX_BYTES) :]
            if each.spec and each.spec.delegates:  # The last line is an id, which always differs.
                text = text.rpartition("\n")[0]
            watched.append(f"{each.call.name}\0{each.call.arguments}\0{text}")
    if turn.reply is None:
        return changes
    # In the order of the calls, so that a request never depends on which tool was faster.
    results = clip_results(results, view)
    recent = (*progress.recent[1 - MEMORY :], digest(watched)) if watched else ()
    changes["history"] = view.history.plus((turn.reply, *results, *turn.waiting))
    changes["turn"] = _NO_TURN
    changes["progress"] = Progress(
        recent,
        progress.attempts,
        progress.silences,
        progress.nudge,
        progress.repairs,
        repeats(recent),
    )
    return changes


# Background jobs.


@_transition.register
def _spawned(entry: log.Spawned, view: View, _: Record) -> Changes:
    changes = _with_jobs(view, (*view.jobs, entry))
    # The first job may call for a tool to look after it.
    return changes | {"spawned": view.spawned + 1, "briefed": view.briefed and view.spawned > 0}


def _with_jobs(view: View, jobs: tuple[log.Spawned, ...]) -> Changes:
    """The list is pinned, so that every summary repeats it."""
    lines = "".join(f"\n- {job}" for job in jobs)
    note = lines and f"[Background jobs that are running.]{lines}"
    return {"jobs": jobs, "pins": repinned(view, "background jobs", note)}


@_transition.register
def _reaped(entry: log.Reaped, view: View, record: Record) -> Changes:
    others = tuple(job for job in view.jobs if job.key != entry.key)
    if len(others) == len(view.jobs):
        return {}
    changes = _with_jobs(view, others)
    changes["usage"], changes["turn"] = view.usage + entry.usage, evolve(view.turn, paused=())
    if not entry.notice:
        return changes
    return changes | _say(view, UserMessage(entry.notice), record, view.progress.nudge)


# Making room.


@_transition.register
def _refused(entry: log.Refused, view: View, _: Record) -> Changes:
    old, window = view.sizing, entry.window
    if entry.borrowed:
        return {"sizing": evolve(old, borrowed=window, refusal=entry.message)}
    learned, guessed = (old.learned, window) if entry.guessed else (window, None)
    return {"sizing": Sizing(0 if entry.silent else old.drift, learned, guessed, entry.message)}


@_transition.register
def _shed(entry: log.Shed, view: View, _: Record) -> Changes:
    return after_shed(view, entry.count)


@_transition.register
def _marked(entry: log.Marked, view: View, _: Record) -> Changes:
    attempts = view.progress.attempts + entry.auto
    return {"pending": entry, "progress": evolve(view.progress, attempts=attempts)}


@_transition.register
def _unmarked(entry: log.Unmarked, view: View, _: Record) -> Changes:
    if view.pending and view.pending.auto:
        # With nothing to drop, the provider must judge: its count may include unsent reasoning.
        return {"pending": None, "sizing": evolve(view.sizing, drift=min(view.sizing.drift, 0))}
    return {"pending": None}


@_transition.register
def _hidden(entry: log.Hidden, view: View, _: Record) -> Changes:
    return after_prune(view, entry)


@_transition.register
def _summarized(entry: log.Summarized, view: View, record: Record) -> Changes:
    return after_summary(view, entry, record)
