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
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from urllib.parse import quote, unquote

from attrs import Factory, define, evolve

from effectagent import Moment, Reader, domain
from effectagent.domain import Event, RunEnded, SessionInfo, SessionNotFound, StoreError, View
from effectagent.domain.log import Prompted, Reaped, Returned, Rewound
from effectagent.kernel import Do, effect, service
from effectagent.rules import Delegation, delegations
from effectagent.services import Sessions, Store, owned

_Work = Sequence[Delegation]
PAGE = 200
# The cursor `9f3a1c-41~t3.1-7_1` reads: the session with the stamp 9f3a1c, through its record 41;
# and its subagent t3.1, through record 7 and one event of record 8. Users store this form.
_PART = re.compile(r"(.+)-([0-9]{1,10})(?:_([0-9]{1,6}))?").fullmatch
_store = service(Store)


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
    _page: list[Event] = Factory(list)

    @property
    def views(self) -> dict[str, View]:
        """The session and its unfinished subagents at this place, with the session first."""
        return {log.view.info.id: log.view for log in self._root.tree()}

    @property
    def cursor(self) -> str:
        root, parts = self._root, list[str]()
        for log in root.tree():
            below = log.view.info.id.removeprefix(f"{root.view.info.id}/")
            name = quote(below).replace("~", "%7E").replace("/", ":")
            name = _stamp(root.view.info) if log is root else name
            parts.append(f"{name}-{log.view.length}" + f"_{log.given}" * bool(log.given))
        return "~".join(parts)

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
        self._page = []
        yield from self._drain(self._root, math.inf, math.inf)
        if self._page:
            yield from self.confirm()
        return self._page

    @effect
    def confirm(self) -> Do[None, StoreError]:
        """Fail if the session was deleted, even though a new one may have its id."""
        info = self._root.view.info
        if (yield from _store.find(info.id)).created != info.created:
            raise SessionNotFound.of(info.id)

    def _drain(self, log: _Log, replies: float, until: float) -> Do[None, StoreError]:
        """Give a log's records up to the time `until`. Its parent has had so many `replies`."""
        # A subagent that was read to its end needs no second look until the parent's next page,
        # or until a new call names it.
        drained: set[tuple[str, int]] = set()
        complete = False
        while True:
            if not (log.unread or complete):
                yield from log.peek()
                complete = len(log.unread) < PAGE
                drained.clear()
            view, record = log.view, log.unread[0].record if log.unread else None
            over = log.after is not None and log.end > log.after
            if record and (over or record.time > until or record.prompted_by > replies):
                record = None
            entry = record and record.entry
            # In a log of format 1, a task was not marked as started.
            ending = view.turn.call(entry.key) if isinstance(entry, Returned) else None
            called = delegations(view, started=not ending or ending.started or bool(view.rewound))
            for id in {**log.children, **called}:  # First, what they did before the record.
                work = called.get(id, [])
                visit = id, (work[-1].after or view.replies) if work else 0
                if visit in drained or len(self._page) >= PAGE:
                    continue
                if (yield from self._visit(log, id, work, record, until)):
                    drained.add(visit)
            if record is None or len(self._page) >= PAGE:
                return
            if isinstance(entry, Rewound):
                yield from _pass_over(log, log.unread[0].after)
            self._give(log)

    def _visit(
        self, log: _Log, id: str, work: _Work, coming: domain.Record | None, until: float
    ) -> Do[bool, StoreError]:
        """Give what a subagent did before its parent's `coming` record. Say if that was all."""
        # A job's call returns at once, and its end is an entry.
        last = Reaped if any(each.background for each in work) else Returned
        entry = coming and coming.entry
        returning = isinstance(entry, last) and any(each.key == entry.key for each in work)
        child = log.children.get(id)
        if child is None and (returning or any(each.started for each in work)):
            child = yield from _prompted(id, work, log.view)
        if child is None:
            return False
        log.children[id] = child
        child.after = work[-1].after if work else child.after
        limit = math.inf if returning else coming.time if coming else until
        yield from self._drain(child, log.view.replies if child.after is None else math.inf, limit)
        return not any(each.unread for each in child.tree())

    def _give(self, log: _Log) -> None:
        before, given = log.view, log.given
        events, after = log.take(), log.view
        for count, event in enumerate(events[given:-1], given + 1):
            log.view, log.given = before, count
            self._page.append(evolve(event, cursor=self.cursor))
        log.view, log.given = after, 0
        idle = {id for id, child in log.children.items() if child.ended and not child.children}
        for id in idle and idle - set(delegations(after, started=True)):
            del log.children[id]
        self._page += [evolve(event, cursor=self.cursor) for event in events[given:][-1:]]


@effect
def after(
    session: str, cursor: str | None, owner: str | None = None, known: View | None = None
) -> Do[Follower, StoreError]:
    """A follower just past the event that had this cursor, or with none, at the very start.

    A `known` view of the session from before that event saves reading the log up to there.
    """
    info = yield from owned(session, owner)
    if not cursor:
        return Follower(_Log(View(info)))
    logs: dict[str | None, _Log] = {}
    for text in cursor.strip().split("~"):
        log = None
        if (part := _PART(text)) and (logs or part[1] == _stamp(info)):
            id = f"{session}/{unquote(part[1].replace(':', '/'))}" if logs else session
            found = (yield from _below(logs, id)) if logs else info
            log = found and (yield from _wound(found, int(part[2]), int(part[3] or 0), known))
        if not log:
            raise domain.InvalidCursor(f"{cursor!r:.80} is not a cursor of session {session}")
        if logs:
            logs[log.view.info.parent].children[id] = log
        logs[id] = log
    return Follower(logs[session])


def _stamp(info: SessionInfo) -> str:
    """It tells a session from every other, and from a deleted one that had the same id."""
    return f"{zlib.crc32(ascii((info.id, info.created)).encode()) >> 8:06x}"


def _below(parents: Container[str | None], id: str) -> Do[SessionInfo | None, StoreError]:
    with suppress(SessionNotFound):
        if (info := (yield from _store.find(id))).parent in parents:
            return info
    return None


def _wound(
    info: SessionInfo, records: int, events: int = 0, known: View | None = None
) -> Do[_Log | None, StoreError]:
    """The log after so many records and events of the next, or None if it has no such place."""
    fits = known and known.info == info and known.length <= records
    snapshot = known if fits else (yield from _store.load(info.id))
    log = _Log(snapshot if snapshot and snapshot.length <= records else View(info), events)
    while (left := records - log.view.length) > 0:
        if not (yield from log.peek(left)):
            return None
        log.take()
    # A place inside a record lies before its last event.
    return log if not events or ((at := (yield from log.peek())) and at.events[events:]) else None


@effect
def at_end(session: str) -> Do[Follower, StoreError]:
    """A follower that has had everything so far."""
    log = _Log((yield from service(Sessions).view(session)))
    for id in delegations(log.view):
        with suppress(SessionNotFound):
            if (child := (yield from at_end(id))._root).view.info.parent == session:
                log.children[id] = child
    return Follower(log)


def _prompted(id: str, work: _Work, parent: View) -> Do[_Log | None, StoreError]:
    """A subagent's log where this work starts, or None if it has no prompt yet."""
    if not (info := (yield from _below([parent.info.id], id))):
        return None
    if work[0].after is not None:
        return (yield from _wound(info, work[0].after))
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
            while (at := (yield from child.peek())) and at.record.prompted_by <= rewound.replies:
                child.take()
            if any(each.started for each in work):
                log.children[id] = child
