"""Reading the lasting events of a session and its subagents from the store, as one sequence.

A reader that goes on from any event's cursor gets exactly the events that had not come yet. Three
rules make that so, however far behind the reader is:

1. The result of a task is given only after its subagent was read to the end. Otherwise, records'
   times decide between a parent and a child, so a wrong clock can only change the order.
2. A subagent's log is read no further than the prompts of the calls that the reader has seen.
3. A subagent leaves the cursor only right after its `RunEnded`. If it gets another prompt, reading
   goes on from the last `RunEnded` before that prompt.
"""

from __future__ import annotations

import math
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from attrs import Factory, define, evolve

from effectagent import Moment, Reader
from effectagent.domain import (
    Event,
    InvalidCursor,
    RunEnded,
    SessionInfo,
    SessionNotFound,
    StoreError,
    View,
)
from effectagent.domain.log import Prompted, Reaped, Returned, Rewound
from effectagent.kernel import Do, catch, effect, fail, service
from effectagent.rules import Delegation, delegations
from effectagent.services import Sessions, Store, owned

_PART = re.compile(r"(.+)-([0-9]{1,10})(?:_([0-9]{1,6}))?").fullmatch


class Mark(NamedTuple):
    """A place in one log."""

    records: int = 0
    events: int = 0  # Of the record that follows those.


def write_cursor(info: SessionInfo, marks: Mapping[str, Mark]) -> str:
    """The cursor for these marks. They are keyed by session id, with parents before children."""
    parts = []
    for session, (records, events) in marks.items():
        below = session.removeprefix(f"{info.id}/")
        name = _stamp(info) if session == info.id else _escaped(below)
        parts.append(f"{name}-{records}_{events}" if events else f"{name}-{records}")
    return "~".join(parts)


def read_cursor(info: SessionInfo, cursor: str) -> dict[str, Mark] | None:
    """The marks in a cursor, or None if it is not a cursor of this session."""
    marks: dict[str, Mark] = {}
    for text in cursor.strip().split("~"):
        if not (part := _PART(text)) or not (marks or part[1] == _stamp(info)):
            return None
        session = f"{info.id}/{unquote(part[1].replace(':', '/'))}" if marks else info.id
        marks[session] = Mark(int(part[2]), int(part[3] or 0))
    return marks


def _escaped(path: str) -> str:
    return quote(path).replace("~", "%7E").replace("/", ":")


def _stamp(info: SessionInfo) -> str:
    """It tells a session from every other, and from a deleted one that had the same id."""
    return f"{zlib.crc32(ascii((info.id, info.created)).encode()) >> 8:06x}"


PAGE = 200
_store = service(Store)
_missing = catch(SessionNotFound)


@define
class _Log:
    """One session, as far as it has been read."""

    view: View
    given: int = 0  # Events of the next record that the reader has had already.
    ended: bool = False  # Nothing has happened since its last `RunEnded`.
    end: int = 0  # The position of that event.
    after: int | None = None  # The run that follows this position is the last one to read.
    children: dict[str, _Log] = Factory(dict)
    unread: deque[Moment] = Factory(deque)  # The rest of the page.
    _reader: Reader = Factory(lambda self: Reader(self.view), takes_self=True)

    def tree(self) -> Iterator[_Log]:
        yield self
        for child in self.children.values():
            yield from child.tree()

    def peek(self, most: int = PAGE) -> Do[Moment | None, StoreError]:
        if not self.unread:
            self.unread += yield from self._reader.read(min(most, PAGE))
        return self.unread[0] if self.unread else None

    def take(self) -> Sequence[Event]:
        """Move past the next record, and give its events."""
        moment = self.unread.popleft()
        self.view, entry = moment.after, moment.record.entry
        if isinstance(entry, Rewound) and self.view.info.parent is not None:
            return ()  # The root's own rewind speaks for the whole tree.
        if (events := moment.events) or isinstance(entry, Prompted):
            self.ended = any(isinstance(event, RunEnded) for event in events)
            self.end = self.view.length if self.ended else self.end
        return events


@define
class Follower:
    """A place in a session's events. Get one from `after` or from `at_end`."""

    _root: _Log

    @property
    def views(self) -> dict[str, View]:
        """The session and its unfinished subagents at this place, with the session first."""
        return {log.view.info.id: log.view for log in self._root.tree()}

    @property
    def cursor(self) -> str:
        marks = {log.view.info.id: Mark(log.view.length, log.given) for log in self._root.tree()}
        return write_cursor(self._root.view.info, marks)

    @property
    def at_rest(self) -> bool:
        """Whether the run has ended here, or has stopped for answers of which none has come."""
        root = self._root.view
        if root.is_emptied or root.answer is not None or root.failure is not None:
            return True
        calls = [call for view in self.views.values() for call in view.calls]
        waiting = [call.question for call in calls if call.question]
        return bool(root.turn.paused) and all(each in waiting for each in root.turn.paused)

    @effect
    def read(self) -> Do[list[Event], StoreError]:
        """About a page of the next events, each with its cursor. None come once it is up to date.

        After a failure the follower is spent, since it may have moved past events.
        """
        events: list[Event] = []
        yield from self._drain(self._root, math.inf, math.inf, events)
        if events:
            yield from self.confirm()
        return events

    @effect
    def confirm(self) -> Do[None, StoreError]:
        """Fail if the session was deleted, even though a new one may have its id."""
        info = self._root.view.info
        if (yield from _store.find(info.id)).created != info.created:
            yield from fail(SessionNotFound.of(info.id))

    def _drain(
        self, log: _Log, replies: float, until: float, events: list[Event]
    ) -> Do[None, StoreError]:
        """Give a log's records up to the time `until`. Its parent has had so many `replies`."""
        drained: set[tuple[str, int]] = set()
        complete = False
        while True:
            if not (log.unread or complete):
                yield from log.peek()
                complete = len(log.unread) < PAGE
                drained.clear()
            moment = log.unread[0] if log.unread else None
            over = log.after is not None and log.end > log.after
            if moment and (
                over or moment.record.time > until or moment.record.prompted_by > replies
            ):
                moment = None
            yield from self._drain_children(log, moment, until, drained, events)
            if moment is None or len(events) >= PAGE:
                return
            if isinstance(moment.record.entry, Rewound):
                yield from _pass_over(log, moment.after)
            events += self._give(log)

    def _drain_children(
        self,
        log: _Log,
        coming: Moment | None,
        until: float,
        drained: set[tuple[str, int]],
        events: list[Event],
    ) -> Do[None, StoreError]:
        """Give what a log's subagents did before its `coming` record.

        One that was read to its end is in `drained`, and needs no second look until the parent's
        next page, or until a new call names it.
        """
        view, record = log.view, coming and coming.record
        entry = record and record.entry
        # In a log of format 1, a task was not marked as started.
        ending = view.turn.call(entry.key) if isinstance(entry, Returned) else None
        called = delegations(view, started=not ending or ending.started or bool(view.rewound))
        for id in {**log.children, **called}:
            work = called.get(id, [])
            visit = id, (work[-1].after or view.replies) if work else 0
            # A job's call returns at once, and its end is an entry.
            last = Reaped if any(each.background for each in work) else Returned
            returning = isinstance(entry, last) and any(each.key == entry.key for each in work)
            if visit in drained or len(events) >= PAGE:
                continue
            child = log.children.get(id)
            if child is None and (returning or any(each.started for each in work)):
                child = yield from _prompted(id, work, view)
            if child is None:
                continue
            log.children[id] = child
            limit = math.inf if returning else record.time if record else until
            child.after = work[-1].after if work else child.after
            replies = view.replies if child.after is None else math.inf
            yield from self._drain(child, replies, limit, events)
            if not any(each.unread for each in child.tree()):
                drained.add(visit)

    def _give(self, log: _Log) -> list[Event]:
        before, given = log.view, log.given
        events, after = log.take(), log.view
        stamped = []
        for count, event in enumerate(events[given:-1], given + 1):
            log.view, log.given = before, count
            stamped.append(evolve(event, cursor=self.cursor))
        log.view, log.given = after, 0
        idle = {id for id, child in log.children.items() if child.ended and not child.children}
        for id in idle and idle - set(delegations(after, started=True)):
            del log.children[id]
        return stamped + [evolve(event, cursor=self.cursor) for event in events[given:][-1:]]


@effect
def after(session: str, cursor: str | None, owner: str | None = None) -> Do[Follower, StoreError]:
    """A follower just past the event that had this cursor, or with none, at the very start."""
    info = yield from owned(session, owner)
    if not cursor:
        return Follower(_Log(View(info)))
    foreign = fail(InvalidCursor(f"{cursor!r:.80} is not a cursor of session {session}"))
    logs: dict[str | None, _Log] = {}
    for id, mark in (read_cursor(info, cursor) or (yield from foreign)).items():
        found = yield from _missing(_store.find(id))
        if isinstance(found, SessionNotFound) or not (id == session or found.parent in logs):
            return (yield from foreign)
        log = logs[id] = (yield from _wound(View(found), mark)) or (yield from foreign)
        if id != session:
            logs[found.parent].children[id] = log
    return Follower(logs[session])


def _wound(start: View, mark: Mark) -> Do[_Log | None, StoreError]:
    """The log at a mark, or None if it has no such place.

    It starts from the snapshot, unless that lies beyond the mark.
    """
    snapshot = yield from _store.load(start.info.id)
    log = _Log(snapshot if snapshot and snapshot.length <= mark.records else start, mark.events)
    while (left := mark.records - log.view.length) > 0:
        if not (yield from log.peek(left)):
            return None
        log.take()
    # A place inside a record lies before its last event.
    if mark.events and not ((moment := (yield from log.peek())) and moment.events[mark.events :]):
        return None
    return log


@effect
def at_end(session: str) -> Do[Follower, StoreError]:
    """A follower that has had everything so far."""

    def load(id: str) -> Do[_Log, StoreError]:
        log = _Log((yield from service(Sessions).view(id)))
        for below in delegations(log.view):
            child = yield from _missing(effect(load)(below))
            if isinstance(child, _Log) and child.view.info.parent == id:
                log.children[below] = child
        return log

    return Follower((yield from load(session)))


def _prompted(id: str, work: Sequence[Delegation], parent: View) -> Do[_Log | None, StoreError]:
    """A subagent's log where this work starts, or None if it has no prompt yet."""
    info = yield from _missing(_store.find(id))
    if not isinstance(info, SessionInfo) or info.parent != parent.info.id:
        return None
    if work[0].after is not None:
        return (yield from _wound(View(info), Mark(work[0].after, 0)))
    log, prompts = _Log(View(info)), {f"u{each.key}" for each in work}
    start: View | None = log.view
    while moment := (yield from log.peek()):
        if moment.record.id in prompts:
            return _Log(start or log.view)
        if any(isinstance(event, RunEnded) for event in log.take()):
            start = log.view
        elif moment.record.prompted_by:  # If that run has no end, it was dropped before we began.
            start = None
    return None


def _pass_over(log: _Log, rewound: View) -> Do[None, StoreError]:
    """A rewind may open a call again whose subagent the reader has had to its end."""
    for id, work in delegations(rewound).items():
        if id not in log.children and (child := (yield from _prompted(id, work, rewound))):
            while (
                moment := (yield from child.peek())
            ) and moment.record.prompted_by <= rewound.replies:
                child.take()
            if any(each.started for each in work):
                log.children[id] = child
