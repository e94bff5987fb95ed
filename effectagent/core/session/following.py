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
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from attrs import Factory, define, evolve

from effectagent.core.agent.profiles import child_id, task_of
from effectagent.core.session.cursors import Mark, read_cursor, write_cursor
from effectagent.core.session.events import events_of
from effectagent.core.session.fold import apply
from effectagent.core.session.owner_rules import not_found
from effectagent.core.session.owners import owned
from effectagent.core.session.positions import is_emptied
from effectagent.core.session.rulings import unfinished
from effectagent.core.session.sessions import foldable, give_way, snapshot_of
from effectagent.domain import (
    Event,
    InvalidCursor,
    Record,
    RunEnded,
    SessionNotFound,
    StoreError,
    View,
)
from effectagent.domain.log import Prompted, Reaped, Returned, Rewound
from effectagent.domain.view import OpenCall
from effectagent.features.jobs.state import children
from effectagent.kernel import Do, blocking, catch, effect, fail, service
from effectagent.services import Sessions, Store

PAGE = 200
_FROM_CALL = re.compile(r"u(\d+)\.\d+").fullmatch
_store = service(Store)
_missing = catch(SessionNotFound)


@define
class _Log:
    """One session, as far as it has been read."""

    view: View
    given: int = 0  # Events of the next record that the reader has had already.
    ended: bool = False  # Nothing has happened since its last `RunEnded`.
    children: dict[str, _Log] = Factory(dict)
    unread: deque[Record] = Factory(deque)  # The rest of the page.

    def tree(self) -> Iterator[_Log]:
        yield self
        for child in self.children.values():
            yield from child.tree()

    def take(self, record: Record) -> Sequence[Event]:
        """Move past a record, and give its events."""
        before, self.view = self.view, apply(self.view, record)
        if isinstance(record.entry, Rewound) and before.info.parent is not None:
            return ()  # The root's own rewind speaks for the whole tree.
        events = tuple(events_of(before, record, self.view))
        if events or isinstance(record.entry, Prompted):
            self.ended = any(isinstance(event, RunEnded) for event in events)
        return events

    def skip(self, records: Sequence[Record]) -> None:
        for record in records:
            self.take(record)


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
        if is_emptied(root) or root.answer is not None or root.failure is not None:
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
            yield from fail(not_found(info.id))

    def _drain(
        self, log: _Log, replies: float, until: float, events: list[Event]
    ) -> Do[None, StoreError]:
        """Give a log's records up to the time `until`. Its parent has had so many `replies`."""
        drained: set[tuple[str, int]] = set()
        complete = False
        while True:
            if not (log.unread or complete):
                log.unread += yield from _page(log.view, PAGE)
                complete = len(log.unread) < PAGE
                drained.clear()
            record = log.unread[0] if log.unread else None
            if record and (record.time > until or _prompted_by(record) > replies):
                record = None
            yield from self._drain_children(log, record, until, drained, events)
            if record is None or len(events) >= PAGE:
                return
            events += self._give(log, log.unread.popleft())
            yield from give_way(record)

    def _drain_children(
        self,
        log: _Log,
        coming: Record | None,
        until: float,
        drained: set[tuple[str, int]],
        events: list[Event],
    ) -> Do[None, StoreError]:
        """Give what a log's subagents did before its `coming` record.

        One that was read to its end is in `drained`, and needs no second look until the parent's
        next page, or until a new call names it.
        """
        called, view, entry = _called(log.view), log.view, coming and coming.entry
        for id in {**log.children, **called}:
            visit, calls = (id, view.replies if id in called else 0), called.get(id, [])
            if visit in drained or len(events) >= PAGE:
                continue
            # In a log of format 1, a task was not marked as started.
            returning = isinstance(entry, Returned) and any(c.key == entry.key for c in calls)
            child = log.children.get(id)
            if child is None and (returning or any(call.started for call in calls)):
                child = yield from _prompted(id, calls, view)
            if child is None:
                continue
            log.children[id] = child
            if job := children(view).get(id):  # Its call returns at once, and its end is an entry.
                returning = isinstance(entry, Reaped) and entry.key == job.key
            limit = math.inf if returning else coming.time if coming else until
            yield from self._drain(child, view.replies, limit, events)
            if not any(each.unread for each in child.tree()):
                drained.add(visit)

    def _give(self, log: _Log, record: Record) -> list[Event]:
        before, given = log.view, log.given
        events, after = log.take(record), log.view
        stamped = []
        for count, event in enumerate(events[given:-1], given + 1):
            log.view, log.given = before, count
            stamped.append(evolve(event, cursor=self.cursor))
        log.view, log.given = after, 0
        if log.children:
            called = _called(after)
            log.children = {
                id: child
                for id, child in log.children.items()
                if id in called or not child.ended or child.children
            }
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
    snapshot = yield from snapshot_of(_store, start.info.id)
    log = _Log(snapshot if snapshot and snapshot.length <= mark.records else start, mark.events)
    # A store in memory shares its snapshot's lists with the writer, so no thread may touch those.
    shared = log.view is snapshot
    while (left := min(mark.records - log.view.length, PAGE)) > 0:
        if not (records := (yield from _page(log.view, left))):
            return None
        if shared:
            for record in records:
                log.take(record)
                yield from give_way(record)
        else:
            yield from blocking(partial(log.skip, records))
    if mark.events:  # A place inside a record lies before its last event.
        if not (records := (yield from _page(log.view, 1))):
            return None
        peek = partial(_Log(log.view).take, records[0])
        if mark.events >= len(peek() if shared else (yield from blocking(peek))):
            return None
    return log


@effect
def at_end(session: str) -> Do[Follower, StoreError]:
    """A follower that has had everything so far."""

    def load(id: str) -> Do[_Log, StoreError]:
        log = _Log((yield from service(Sessions).view(id)))
        for below in _called(log.view):
            child = yield from _missing(effect(load)(below))
            if isinstance(child, _Log) and child.view.info.parent == id:
                log.children[below] = child
        return log

    return Follower((yield from load(session)))


def _page(view: View, size: int) -> Do[Sequence[Record], StoreError]:
    records = yield from _store.read(view.info.id, view.length, size)
    return (yield from foldable(view, records))


def _called(view: View) -> dict[str, list[OpenCall]]:
    """The subagents that open calls wait for, each with those calls, and those that are jobs."""
    found: dict[str, list[OpenCall]] = {child: [] for child in children(view)}
    for call in unfinished(view):
        if task := task_of(call):
            found.setdefault(child_id(view.info.id, task), []).append(call)
    return found


def _prompted_by(record: Record) -> int:
    """The number of the parent's reply that gave this prompt, or 0 for any other record."""
    return int(found[1]) if (found := _FROM_CALL(record.id)) else 0


def _prompted(id: str, calls: Sequence[OpenCall], parent: View) -> Do[_Log | None, StoreError]:
    """A subagent's log where its work for these calls starts, or None if it has no prompt yet."""
    for key in (call.key for call in calls):
        if isinstance((yield from _missing(_store.get(id, f"u{key}"))), Record):
            break
    else:
        return None
    if (info := (yield from _store.find(id))).parent != parent.info.id:
        return None
    log = _Log(View(info))
    start: View | None = log.view
    while records := (yield from _page(log.view, PAGE)):
        for record in records:
            if record.id == f"u{key}":
                return _Log(start or log.view)
            if any(isinstance(event, RunEnded) for event in log.take(record)):
                start = log.view
            elif _prompted_by(record):  # If that run has no end, it was dropped before we began.
                start = None
    return None
