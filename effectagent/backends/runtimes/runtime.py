"""The runtime that applications hold: it runs effects, keeps runs going, and follows sessions."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from attrs import evolve, frozen
from returns.result import Failure, Result

from effectagent import Operation
from effectagent.backends.runtimes import live
from effectagent.backends.runtimes.feeds import Feed
from effectagent.backends.runtimes.launches import Launch, StartedRun
from effectagent.domain import Event, RunError
from effectagent.features.following import follower as following
from effectagent.kernel import Effect, Interpreter
from effectagent.kernel.effects import T
from effectagent.services import OPERATOR, owner_of

POLL_SECONDS = 0.2
_EMPTY = Interpreter()


@frozen
class Runtime(live.Runtime):
    """An open interpreter. Its resources are shared by all that it runs.

    Get one from `open_runtime`. `run` waits for an effect's result. `start` leaves a run going in
    the background, and `events` follows a session wherever it runs.
    """

    _tasks: TaskGroup
    _feeds: WeakValueDictionary[str, Feed]  # Each lasts as long as a reader or a run holds it.

    async def start(self, effect: Effect[T, RunError]) -> Result[StartedRun[T], RunError]:
        """Start `agent.ask(...)` or `agent.resume(...)`, and leave it running in this runtime.

        It returns as soon as the prompt is stored, or with the reason why the run cannot start.
        The run then goes on whatever becomes of the caller. If the runtime closes first, the run
        stops as in a crash, and `resume` goes on with it. On Temporal, the workers carry on.

        A call that needs approval pauses the run, unless the interpreter has `approvals`.
        """
        if not isinstance(effect, Effect):
            raise TypeError(f"start takes agent.ask(...) or agent.resume(...), not {effect!r:.60}")
        if isinstance(effect, Operation) and not effect._is_run:
            advice = "This one begins no run, so nothing was done: pass it to `Runtime.run`"
            raise TypeError(f"start takes agent.ask(...) or agent.resume(...). {advice}")
        launch = Launch(effect, self, self._feed)
        self._tasks.start_soon(launch.carry_out)
        return await launch.started()

    async def events(
        self,
        session: str,
        *,
        after: str | None = None,
        follow: bool = True,
        owner: str = OPERATOR,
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
        feed = self._feed(session) if follow else Feed()
        tap = feed.tap()
        follower = await self._value(following.after(session, after, owner_of(owner)))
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

    def _feed(self, session: str) -> Feed:
        return self._feeds.setdefault(session, Feed())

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
