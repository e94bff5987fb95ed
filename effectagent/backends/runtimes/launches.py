"""A run that goes on in the runtime after its caller has left."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import anyio
from attrs import Factory, define, field, frozen
from returns.result import Failure, Result, Success

from effectagent.backends.runtimes.feeds import Feed
from effectagent.backends.runtimes.live import Runtime
from effectagent.backends.runtimes.results import explained
from effectagent.domain import (
    Answer,
    Continue,
    Done,
    Event,
    Paused,
    Question,
    RunError,
    SessionBusy,
    StoreError,
    View,
)
from effectagent.domain.log import Ended
from effectagent.features.callbacks import Nobody, approvals
from effectagent.features.following import follower as following
from effectagent.features.shown_text import keeping_words
from effectagent.kernel import (
    Do,
    Effect,
    around,
    attempt,
    catch,
    effect,
    fail,
    locally,
    provide,
    service,
    sleep,
)
from effectagent.kernel.fiber import HANDLERS
from effectagent.services import Approval, Events, Loop, Opening, Sessions, holding

T = TypeVar("T")
_HANDOVER = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # Seconds to wait for a writer that is leaving.
_sessions = service(Sessions)
_log = logging.getLogger("effectagent")


class Starter(Protocol):
    """Provided to a started run, for a `Loop.run` that has the session stepped elsewhere."""

    def under_way(self) -> Effect[None]:
        """Let `start` return."""

    def is_cancelled(self) -> bool:
        """Whether the run itself was told to stop. If not, only this runtime is closing."""


@frozen
class StartedRun(Generic[T]):
    """A run that `Runtime.start` began. It goes on even if you drop this.

    Attributes:
        session: The id of its session.
        cursor: The place just before the run. Pass it to `Runtime.events` to get this run alone.
    """

    session: str
    cursor: str
    _launch: Launch[T] = field(repr=False)

    async def result(self) -> Result[T, RunError]:
        """Wait for what `Runtime.run` would have given. Giving up the wait leaves the run going."""
        await self._launch.over.wait()
        return self._launch.result()

    async def cancel(self) -> None:
        """Stop the run, and wait until it has stopped. It ends as failed, and can be resumed."""
        await self._launch.cancel()


@define
class Launch(Generic[T]):
    """What `Runtime.start` and the task that does the work share."""

    _work: Effect[T, RunError]
    _runtime: Runtime
    _feed_of: Callable[[str], Feed]
    scope: anyio.CancelScope = Factory(anyio.CancelScope)
    over: anyio.Event = Factory(anyio.Event)
    _ready: anyio.Event = Factory(anyio.Event)
    _returned: anyio.Event = Factory(anyio.Event)
    _begun: bool = False
    _session: str = ""
    _cursor: str = ""
    _feed: Feed | None = None
    _outcome: Result[T, RunError] | Exception = Failure(RunError("the runtime has closed"))

    async def started(self) -> Result[StartedRun[T], RunError]:
        try:
            await self._ready.wait()
        finally:
            self._returned.set()
        if not self._session and isinstance(self._outcome, Success):
            done = "This one is done, but it began no run: pass it to `Runtime.run`"
            raise TypeError(f"start takes agent.ask(...) or agent.resume(...). {done}")
        run = StartedRun(self._session, self._cursor, self)
        return Success(run) if self._begun else self.result().map(lambda _: run)

    def result(self) -> Result[T, RunError]:
        if isinstance(self._outcome, Result):
            return explained(self._outcome)
        raise self._outcome

    @effect
    async def under_way(self) -> None:
        self._begun = True
        self._ready.set()
        await self._returned.wait()  # So a reader that comes at once gets the first live events.

    async def cancel(self) -> None:
        self.scope.cancel()
        await self.over.wait()

    def is_cancelled(self) -> bool:
        return self.scope.cancel_called

    async def carry_out(self) -> None:
        work = locally(
            _pausing(self._work),
            around(Loop.run)(self._run),
            around(Loop.step)(self._step),
            around(Events.emit)(self._emit),
            keeping_words(),
            provide(Starter).value(self),
        )
        try:
            try:
                with self.scope:
                    self._outcome = await self._runtime.run(work)
                if self.scope.cancelled_caught:
                    cancelled = RunError("the run was cancelled", session=self._session)
                    self._outcome = Failure(cancelled)
            except Exception as bug:
                self._outcome = bug
            if self._begun and (error := self._unlogged()):
                await self._runtime.run(holding(_sessions, self._session, self._end(error)))
        finally:
            if self._feed:
                self._feed.count_run(-1)
                self._feed = None
            self.over.set()
            self._ready.set()

    def _run(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Do[Answer, RunError]:
        if not self._session:
            self._session, self._feed = session, self._feed_of(session)
            self._feed.count_run(1)
            for seconds in _HANDOVER:
                self._cursor = (yield from following.at_end(session)).cursor
                outcome = yield from catch(SessionBusy)(inner.run(session, opening))
                if not isinstance(outcome, SessionBusy):
                    return outcome
                # Readers hear that a run has stopped a moment before its writer lets go.
                if self._begun or not _has_stopped((yield from _sessions.view(session))):
                    return (yield from fail(outcome))
                yield from sleep(seconds)
        return (yield from inner.run(session, opening))

    def _step(self, inner: Loop, session: str) -> Effect[Continue | Paused | Done, RunError]:
        step = inner.step(session)
        return step if self._begun else self.under_way().bind(lambda _: step)

    def _emit(self, inner: Events, event: Event) -> Do[None]:
        if self._feed and event.source.root == self._session:
            yield from attempt(self._feed.add(event))
        yield from inner.emit(event)

    def _unlogged(self) -> RunError | None:
        """An ending that the loop could not log, for which readers would wait for ever."""
        if not isinstance(self._outcome, Result):
            _log.error("session %s raised", self._session, exc_info=self._outcome)
            return RunError(f"the run raised {type(self._outcome).__name__}: see its server's log")
        error = self._outcome.failure() if isinstance(self._outcome, Failure) else None
        if isinstance(error, StoreError):
            _log.warning("session %s: %s", self._session, error)
            return None if isinstance(error, SessionBusy) else error
        return error if self.scope.cancelled_caught else None

    @effect
    def _end(self, error: RunError) -> Do[None, StoreError]:
        view = yield from _sessions.view(self._session)
        if view.status in ("open", "paused"):
            yield from _sessions.append(self._session, {f"end{view.length}": Ended(error)})


@effect
def _pausing(work: Effect[T, RunError]) -> Do[T, RunError]:
    """A started run has readers who can answer, so with no `Approval` its questions wait."""
    if isinstance((yield from HANDLERS).provider(Approval), Nobody):
        work = locally(work, approvals(_later))
    return (yield from work)


async def _later(question: Question) -> str:
    return "pause"


def _has_stopped(view: View) -> bool:
    """Whether the last run has ended or paused, even if its questions were answered since."""
    asked = view.turn.paused or any(
        call.question or (call.answers and not call.result) for call in view.calls
    )
    return bool(asked) or view.status != "open"
