"""The runtime that applications hold: it runs effects, keeps runs going, and follows sessions."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic, Protocol
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from attrs import define, evolve, field, frozen
from returns.result import Failure, Result, Success

from effectagent import Operation
from effectagent.backends.runtimes import explained, live
from effectagent.backends.runtimes.feeds import Feed, Tap
from effectagent.domain import Answer, Event, RunError, SessionBusy, StoreError, View
from effectagent.domain.log import Ended
from effectagent.features import following
from effectagent.features.callbacks import PAUSING, Nobody, keeping_words
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    around,
    attempt,
    effect,
    locally,
    provide,
    service,
    sleep,
)
from effectagent.kernel.effects import T
from effectagent.services import (
    OPERATOR,
    Approval,
    Events,
    Loop,
    Opening,
    Sessions,
    holding,
    owner_of,
)

POLL_SECONDS = 0.2
_EMPTY = Interpreter()
_CLOSED = Failure(RunError("the runtime has closed"))
_TAKES = "start takes agent.ask(...) or agent.resume(...)"
_HANDOVER = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # Seconds to wait for a writer that is leaving.
_sessions = service(Sessions)
_log = logging.getLogger("effectagent")


@frozen
class Runtime(live.Runtime):
    """An open interpreter. Its resources are shared by all that it runs.

    Get one from `open_runtime`. `run` waits for an effect's result. `start` leaves a run going in
    the background, and `events` follows a session wherever it runs.
    """

    _tasks: TaskGroup
    _feeds: WeakValueDictionary[str, Feed]  # Each lasts as long as a reader or a run holds it.
    _latest: WeakValueDictionary[str, StartedRun[Any]] = field(factory=WeakValueDictionary)

    async def start(self, effect: Effect[T, RunError]) -> Result[StartedRun[T], RunError]:
        """Start `agent.ask(...)` or `agent.resume(...)`, and leave it running in this runtime.

        It returns as soon as the prompt is stored, or with the reason why the run cannot start.
        The run then goes on whatever becomes of the caller. If the runtime closes first, the run
        stops as in a crash, and `resume` goes on with it. On Temporal, the workers carry on.

        A call that needs approval pauses the run, unless the interpreter has `approvals`.
        """
        if not isinstance(effect, Effect):
            raise TypeError(f"{_TAKES}, not {effect!r:.60}")
        if isinstance(effect, Operation) and not effect._is_run:
            raise _misused("This one begins no run, so nothing was done")
        launch = _Launch[T](self)
        self._tasks.start_soon(launch.carry_out, effect)
        return await launch.started()

    async def events(
        self, session: str, *, after: str | None = None, follow: bool = True, owner: str = OPERATOR
    ) -> AsyncGenerator[Event, None]:
        """The events of a session and its subagents, wherever it runs.

        Lasting events come from the store, with no gap and no repeat. If this runtime's `start`
        began the run, live events such as `TextDelta` come between them. The run never waits for
        a reader.

        Args:
            after: The `cursor` of the last event that you have had. None starts at the beginning.
            follow: Wait for more until the run ends or pauses. If False, give only what is stored.
            owner: Treat a session that has another owner as missing.

        Raises:
            StoreError: `SessionNotFound`, `InvalidCursor`, or the store cannot be read.
        """
        if not isinstance(after, str | None):
            raise TypeError(f"after takes the `cursor` of an event, not {after!r:.60}")
        feed = self._feeds.setdefault(session, Feed()) if follow else Feed()
        tap = Tap(feed)
        known = run._before if (run := self._latest.get(session)) else None
        follower = await self._value(following.after(session, after, owner_of(owner), known))
        cursor = follower.cursor
        while True:
            writes, running = feed.writes, feed.runs
            batch = await self._value(follower.read())
            for event in batch:
                for extra in tap.before(event):
                    yield evolve(extra, cursor=cursor)
                cursor = event.cursor
                yield event
            if batch:
                await anyio.lowlevel.checkpoint()
                continue
            last = not follow or (follower.at_rest and not running)
            deadline = anyio.current_time() + POLL_SECONDS
            while True:  # Live events alone are no reason to read the store.
                for extra in tap.within(follower.views):
                    yield evolve(extra, cursor=cursor)
                if last:
                    return
                if feed.writes != writes:
                    break
                if anyio.current_time() >= deadline:
                    await self._value(follower.confirm())
                    break
                if not tap.behind:
                    await feed.wait(deadline - anyio.current_time())

    async def _value(self, effect: Effect[T, RunError]) -> T:
        if isinstance(result := await self.run(effect), Failure):
            raise result.failure()
        return result.unwrap()


@asynccontextmanager
async def open_runtime(interpreter: Interpreter = _EMPTY) -> AsyncIterator[Runtime]:
    """Open the interpreter's resources once, for any number of runs.

    A server opens one runtime when it starts, so that its requests share the connections.

    ```py
    async with open_runtime(defaults(db="sessions.db")) as runtime:
        started = (await runtime.start(agent.ask("Hello."))).unwrap()
        async for event in runtime.events(started.session):
            print(event)
    ```

    Leaving the block stops the runs that `Runtime.start` began and that are still going.
    """
    error: BaseException | None = None
    async with live.open_runtime(interpreter) as base, anyio.create_task_group() as tasks:
        try:
            yield Runtime(base._handlers, tasks, WeakValueDictionary())
        except BaseException as raised:  # Kept from the task group, which would wrap it.
            error = raised
        tasks.cancel_scope.cancel()
    if error is not None:
        raise error


class Starter(Protocol):
    """Provided to a started run, for a `Loop.run` that has the session stepped elsewhere."""

    def under_way(self) -> Effect[None]:
        """Let `start` return."""

    def is_cancelled(self) -> bool:
        """Whether the run itself was told to stop. If not, only this runtime is closing."""


@define(eq=False)
class StartedRun(Generic[T]):
    """A run that `Runtime.start` began. It goes on even if you drop this.

    `session` is the id of its session. Pass `cursor` to `Runtime.events` to get this run alone.
    """

    session: str = ""
    cursor: str = ""
    _before: View | None = field(default=None, repr=False)  # The session at that cursor.
    _scope: anyio.CancelScope = field(factory=anyio.CancelScope, repr=False)
    _over: anyio.Event = field(factory=anyio.Event, repr=False)
    _outcome: Result[T, RunError] | Exception = field(default=_CLOSED, repr=False)

    async def result(self) -> Result[T, RunError]:
        """Wait for what `Runtime.run` would have given. Giving up the wait leaves the run going."""
        await self._over.wait()
        if isinstance(self._outcome, Result):
            return explained(self._outcome)
        raise self._outcome

    async def cancel(self) -> None:
        """Stop the run, and wait until it has stopped. It ends as failed, and can be resumed."""
        self._scope.cancel()
        await self._over.wait()


class _Launch(StartedRun[T]):
    """The task that carries a started run out. It is also that run's `Starter`."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime, self._begun = runtime, False
        self._ready, self._returned = anyio.Event(), anyio.Event()
        self._feed: Feed | None = None

    async def started(self) -> Result[StartedRun[T], RunError]:
        try:
            await self._ready.wait()
        finally:
            self._returned.set()
        if not self.session and isinstance(self._outcome, Success):
            raise _misused("This one is done, but it began no run")
        return Success(self) if self._begun else (await self.result()).map(lambda _: self)

    @effect
    async def under_way(self) -> None:
        self._begun = True
        self._ready.set()
        await self._returned.wait()  # So a reader that comes at once gets the first live events.

    def is_cancelled(self) -> bool:
        return self._scope.cancel_called

    async def carry_out(self, work: Effect[T, RunError]) -> None:
        # A started run has readers who can answer, so with no `Approval` its questions wait.
        if isinstance(self._runtime._handlers.provider(Approval), Nobody):
            work = locally(work, PAUSING)
        watching = around(Loop.run)(self._run), around(Loop.step)(self._step)
        telling = around(Events.emit)(self._emit), keeping_words()
        work = locally(work, *watching, *telling, provide(Starter).value(self))
        try:
            try:
                with self._scope:
                    self._outcome = await self._runtime.run(work)
                if self._scope.cancelled_caught:
                    self._outcome = Failure(RunError("the run was cancelled", session=self.session))
            except Exception as bug:
                self._outcome = bug
            if self._begun and (error := self._unlogged()):
                await self._runtime.run(holding(_sessions, self.session, self._end(error)))
        finally:
            if self._feed:
                self._feed.count_run(-1)
                self._feed = None
            self._over.set()
            self._ready.set()

    def _run(
        self, inner: Loop, session: str, opening: Opening | None = None
    ) -> Do[Answer, RunError]:
        if not self.session:
            self.session, self._feed = session, self._runtime._feeds.setdefault(session, Feed())
            self._feed.count_run(1)
            for seconds in _HANDOVER:
                place = yield from following.at_end(session)
                self.cursor, self._before = place.cursor, place.views[session]
                self._runtime._latest[session] = self
                try:
                    return (yield from inner.run(session, opening))
                except SessionBusy:
                    # Readers hear that a run has stopped a moment before its writer lets go.
                    if self._begun or not _has_stopped((yield from _sessions.view(session))):
                        raise
                yield from sleep(seconds)
        return (yield from inner.run(session, opening))

    def _step(self, inner: Loop, session: str) -> Effect[Any, RunError]:
        step = inner.step(session)
        return step if self._begun else self.under_way().bind(lambda _: step)

    def _emit(self, inner: Events, event: Event) -> Do[None]:
        if self._feed and event.source.root == self.session:
            yield from attempt(self._feed.add(event))
        yield from inner.emit(event)

    def _unlogged(self) -> RunError | None:
        """An ending that the loop could not log, for which readers would wait for ever."""
        if not isinstance(self._outcome, Result):
            _log.error("session %s raised", self.session, exc_info=self._outcome)
            return RunError(f"the run raised {type(self._outcome).__name__}: see its server's log")
        error = self._outcome.failure() if isinstance(self._outcome, Failure) else None
        if isinstance(error, StoreError):
            _log.warning("session %s: %s", self.session, error)
            return None if isinstance(error, SessionBusy) else error
        return error if self._scope.cancelled_caught else None

    @effect
    def _end(self, error: RunError) -> Do[None, StoreError]:
        view = yield from _sessions.view(self.session)
        if view.status in ("open", "paused"):
            yield from _sessions.append(self.session, {f"end{view.length}": Ended(error)})


def _misused(problem: str) -> TypeError:
    return TypeError(f"{_TAKES}. {problem}: pass it to `Runtime.run`")


def _has_stopped(view: View) -> bool:
    """Whether the last run has ended or paused, even if its questions were answered since."""
    asked = any(call.question or (call.answers and not call.result) for call in view.calls)
    return bool(view.turn.paused) or asked or view.status != "open"
