"""Live events, on their way from a run to the readers in the same runtime.

A run only adds to a ring, and never waits. Each reader takes what it can from the ring and fits it
between the lasting events that it reads from the store. One that falls behind misses live events,
but never gets them late, and never gets the tail of a reply without its start.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

import anyio
from attrs import Factory, define

from effectagent.domain import (
    Event,
    ReasoningDelta,
    RunEnded,
    RunPaused,
    StepStarted,
    StoreError,
    TextDelta,
    View,
)
from effectagent.kernel import Do, effect, service
from effectagent.services import Sessions

RING = 4096
_DELTAS = (TextDelta, ReasoningDelta)


@define
class Feed:
    """The latest live events of one session and its subagents."""

    ring: deque[tuple[int, Event]] = Factory(lambda: deque(maxlen=RING))
    """Each event with the position in its session's log that it came after."""
    added: int = 0  # Live events so far.
    writes: int = 0  # It grows whenever the store may have news.
    runs: int = 0  # Started runs that have yet to let go of the session.
    _positions: dict[str, int] = Factory(dict)
    _placed: set[str] = Factory(set)  # Sessions whose position is known to be the latest.
    _news: anyio.Event | None = None

    @effect
    def add(self, event: Event) -> Do[None, StoreError]:
        session = event.source.session
        if event.position:
            self.writes += 1
            self._positions[session] = event.position
            self._placed.add(session)
            if isinstance(event, RunEnded | RunPaused):  # Another process may go on from here.
                self._placed.remove(session)
        elif session in self._placed or (yield from self._place(event)):
            self.ring.append((self._positions[session], event))
            self.added += 1
        self._announce()

    def count_run(self, change: int) -> None:
        self.runs += change
        self.writes += 1
        self._announce()

    def _announce(self) -> None:
        if self._news:
            self._news.set()
            self._news = None

    def _place(self, event: Event) -> Do[bool, StoreError]:
        """Find where the log stands, for the first live event that comes from it."""
        if isinstance(event, _DELTAS):
            return False
        view = yield from service(Sessions).view(event.source.session)
        if isinstance(event, StepStarted) and event.step <= view.steps:
            return False  # Temporal's client tells of a step only once it is over.
        id = view.info.id
        self._positions[id] = max(view.length, self._positions.get(id, 0))
        self._placed.add(id)
        return True

    async def wait(self, seconds: float) -> None:
        """Wait for the next event of either kind, for at most so long."""
        self._news = self._news or anyio.Event()
        with anyio.move_on_after(seconds):
            await self._news.wait()


@define
class Tap:
    """One reader's place in a feed. A new one gets what came since each last lasting event."""

    _feed: Feed
    # In each log, the position before which nothing is news.
    _passed: dict[str, int] = Factory(lambda tap: dict(tap._feed._positions), takes_self=True)
    _taken: int = 0
    _waiting: deque[tuple[int, Event]] = Factory(lambda: deque(maxlen=RING))
    _hearing: set[str] = Factory(set)  # Sessions whose current reply it has had from the start.

    @property
    def behind(self) -> bool:
        return self._taken < self._feed.added

    def before(self, lasting: Event) -> list[Event]:
        """The live events that came before this lasting one, which the reader gets next."""
        session = lasting.source.session
        due = list(self._due({session: lasting.position - 1}))
        self._passed[session] = max(lasting.position, self._passed.get(session, 0))
        return due

    def within(self, views: Mapping[str, View]) -> list[Event]:
        """The live events for a reader that has had every lasting event up to these views."""
        return list(self._due({id: view.length for id, view in views.items()}))

    def _due(self, reached: Mapping[str, int]) -> Iterator[Event]:
        new, self._taken = self._feed.added - self._taken, self._feed.added
        if len(self._waiting) + new > RING:
            self._hearing.clear()
        self._waiting += reversed(list(islice(reversed(self._feed.ring), new)))
        for _ in range(len(self._waiting)):
            position, event = item = self._waiting.popleft()
            session = event.source.session
            if position < self._passed.get(session, 0):
                self._hearing.discard(session)
            elif position > reached.get(session, -1):
                self._waiting.append(item)
            elif isinstance(event, StepStarted):
                self._hearing.add(session)
                yield event
            elif session in self._hearing or not isinstance(event, _DELTAS):
                yield event
