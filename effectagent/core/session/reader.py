"""The one reader of a log. It gives each record with the views around it and its events."""

from collections.abc import Sequence

from attrs import frozen

from effectagent.core.session.events import events_of
from effectagent.core.session.fold import apply, rewound
from effectagent.domain import Event, Record, SessionInfo, StoreError, View
from effectagent.domain.log import Prompted, Rewound
from effectagent.kernel import Do, effect, service
from effectagent.kernel.calls import Scheduler
from effectagent.services import Store

PAGE = 200
_LARGE_TOKENS = 10_000  # A larger record may take milliseconds to fold.
_store, _scheduler = service(Store), service(Scheduler)


@frozen
class Moment:
    """A `record` of a log, with the session just `before` and just `after` it.

    `after.length` is the record's position.
    """

    record: Record
    before: View
    after: View

    @property
    def events(self) -> tuple[Event, ...]:
        """The lasting events that follow from the record."""
        return tuple(events_of(self.before, self.record, self.after))


class Reader:
    """Reads one session's log in order, a page at a time.

    ```py
    reader = Reader(await service(Store).find(session))
    while moments := await reader.read():
        print([moment.record.entry for moment in moments])
    ```

    It also gives the records that a later rewind takes back. `start` is a session, to read it from
    its start, or one of its views, to go on from there.
    """

    def __init__(self, start: SessionInfo | View) -> None:
        self._view = start if isinstance(start, View) else View(start)
        self._past: dict[int, View] = {}  # Where a rewind is likely to lead.

    @property
    def view(self) -> View:
        """The session as far as it has been read."""
        return self._view

    @effect
    def read(self, limit: int = PAGE) -> Do[list[Moment], StoreError]:
        """Give at most `limit` more records. None come once it is up to date."""
        records = yield from _store.read(self._view.info.id, self._view.length, limit)
        return (yield from self._take(records))

    @effect
    def skip(self, to: int | None = None) -> Do[View, StoreError]:
        """Pass the records up to the position `to`, or all of them, and give the view there."""
        while left := PAGE if to is None else max(to - self._view.length, 0):
            if not (yield from self.read(min(left, PAGE))):
                break
        return self._view

    def _take(self, records: Sequence[Record]) -> Do[list[Moment], StoreError]:
        moments = []
        for record in records:
            before, entry = self._view, record.entry
            if isinstance(entry, Prompted | Rewound):
                self._past[before.length] = before
            if isinstance(entry, Rewound):
                self._view = yield from self._back(min(entry.to, before.length))
            else:
                self._view = apply(before, record)
            moments.append(Moment(record, before, self._view))
            if record.tokens > _LARGE_TOKENS or len(moments) % PAGE == 0:
                yield from _scheduler.checkpoint()  # Let other sessions run.
        return moments

    def _back(self, to: int) -> Do[View, StoreError]:
        view, id = self._view, self._view.info.id
        start = to if to in self._past else max((at for at in self._past if at < to), default=0)
        past = self._past.get(start) or (yield from _store.load(id))
        earlier = Reader(past if past and past.length <= to else view.info)
        earlier._past = self._past
        then = yield from earlier.skip(to)
        return rewound(view, then, (yield from _store.read(id, to, view.length - to)))
