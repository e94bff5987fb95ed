"""The runtime with no event loop: virtual time, and an order of work that a seed decides.

Cancellation behaves as on anyio: a cancelled task is interrupted at every wait until it ends,
except inside a shield, and a join always waits for its branches.
"""

from __future__ import annotations

import heapq
import itertools
import math
import re
from collections.abc import Callable, Generator, Sequence
from contextvars import Context, copy_context
from random import Random
from threading import get_ident
from typing import Any, cast

from attrs import Factory, define, frozen
from returns.result import Result

from effectagent.backends.runtimes import IS_SIMULATED, explained
from effectagent.kernel import Clock, Do, Effect, Entropy, Interpreter, attempt, ensuring, locally
from effectagent.kernel.calls import Fiber, Scheduler
from effectagent.kernel.effects import Program, T, Y
from effectagent.kernel.fiber import fiber, trim, worst
from effectagent.kernel.handlers import Handlers
from effectagent.kernel.places import outermost

EPOCH = 1_767_225_600.0  # 2026-01-01, UTC
_MAX_WAITS = 5_000_000
_EMPTY = Interpreter()
_NO_LOOP = re.compile(r"(no|not currently) .*event loop|async context", re.IGNORECASE)


class Interrupted(BaseException):
    """What a cancelled task sees."""


def is_assertion(error: BaseException) -> bool:
    """Whether this fails a test. `pytest.fail` raises no `AssertionError`."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_assertion, error.exceptions))
    return isinstance(error, AssertionError) or "pytrace" in vars(error)


@frozen
class Escape:
    """Yield one to hand `payload` to whoever drives the simulation, and get their reply."""

    payload: Any


@frozen
class Wait:
    seconds: float = 0
    fibers: Sequence[Fiber] = ()


@define(eq=False)
class Task:
    fiber: Fiber
    parent: Task | None
    cancelled: bool = False
    started: bool = False
    shields: int = 0
    ticket: int = 0  # Only the latest wake-up counts.
    children: list[Task] = Factory(list)
    errors: list[BaseException] = Factory(list)
    context: Context = Factory(copy_context)


@define(eq=False)
class _Spawned:
    simulation: Simulation
    task: Task
    waiters: list[Task] = Factory(list)

    def cancel(self) -> None:
        if self.task in self.simulation._spawned:
            self.simulation._cancel([self.task])

    def wait(self) -> Effect[None]:
        return Program(self._wait, (), {})

    def _wait(self) -> Fiber:
        if self.task not in self.simulation._spawned:
            return (yield Wait())
        self.waiters.append(waiter := self.simulation._current)
        try:
            yield Wait(math.inf)
        finally:
            self.waiters.remove(waiter)


class Simulation:
    """Without a seed, ready tasks run in turn. With one, any may run before any service call."""

    interruption = Interrupted

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._random = Random(seed or 0)
        self.elapsed = 0.0
        self._tickets = itertools.count()
        self._queue: list[tuple[float, float, int, Task]] = []
        self._spawned: dict[Task, _Spawned] = {}
        self._current: Task

    def now(self) -> float:
        return EPOCH + self.elapsed

    def random(self) -> float:
        return self._random.random()

    def token(self) -> str:
        return self._random.randbytes(6).hex()

    def sleep(self, seconds: float) -> Fiber:
        yield Wait(max(seconds, 0))

    def is_cancellation(self, error: BaseException) -> bool:
        return isinstance(error, Interrupted)

    def lacks(self, error: BaseException) -> bool:
        if is_assertion(error):
            return True
        # asyncio, anyio, sniffio and trio each say so with a RuntimeError in their own words.
        cause = error.__cause__ or error.__context__
        if isinstance(error, RuntimeError) and _NO_LOOP.search(str(error)):
            error.add_note("run_pure has no event loop: provide a double, or use run_sync.")
            return True
        grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        return any(self.lacks(inner) for inner in (*grouped, cause) if inner is not None)

    def checkpoint(self) -> Fiber:
        yield Wait()

    def blocking(self, function: Callable[[], Any]) -> Fiber:
        yield Wait()
        return function()

    def from_thread(self, running: Fiber) -> None:
        """The function cannot be suspended, so all other tasks wait until the fiber has ended."""
        outer, current, self._queue = self._queue, self._current, []
        try:
            for _ in self._until(Task(running, None)):
                raise RuntimeError("a Stepper cannot answer a call from a plain function")
        finally:
            self._queue, self._current = sorted([*outer, *self._queue]), current

    def join(self, fibers: Sequence[Fiber]) -> Fiber:
        yield Wait(fibers=fibers)

    def spawn(self, running: Fiber) -> _Spawned:
        self._wake(task := Task(running, None))
        return self._spawned.setdefault(task, _Spawned(self, task))

    def _close(self) -> Do[None]:
        while self._spawned:
            self._cancel(list(self._spawned))
            yield from next(iter(self._spawned.values())).wait()

    def shield(self, running: Fiber) -> Fiber:
        task = self._current
        task.shields += 1
        try:
            return (yield from running)
        finally:
            task.shields -= 1

    def run(self, effect: Effect[T, Y], interpreter: Interpreter) -> Result[T, Y]:
        try:
            next(self.drive(effect, interpreter))
        except StopIteration as stop:
            return cast("Result[T, Y]", stop.value)
        raise RuntimeError("only a Stepper can answer a call by hand")

    def drive(
        self, effect: Effect[T, Y], interpreter: Interpreter
    ) -> Generator[Any, Any, Result[T, Y]]:
        """Run to the end, yielding the payload of each `Escape`."""
        provided = dict.fromkeys((Scheduler, Clock, Entropy), self)
        base = Handlers(provided, fuel=1000 if self._seed is None else 1, thread=get_ident)
        scoped = ensuring(outermost(effect), Program(self._close, (), {}), math.inf)
        root = Task(fiber(attempt(locally(scoped, interpreter)), base), None)
        root.context.run(IS_SIMULATED.set, True)
        return cast("Result[T, Y]", (yield from self._until(root)))

    def _until(self, root: Task) -> Fiber:
        self._wake(root)
        for _ in range(_MAX_WAITS):
            task = self._current = self._next()
            try:
                wait = task.context.run(self._resume, task)
                while isinstance(wait, Escape):
                    wait = task.context.run(task.fiber.send, (yield wait.payload))
            except GeneratorExit:
                raise
            except BaseException as end:
                if task.parent is not None:
                    self._exit(task, task.parent, end)
                    continue
                if spawned := self._spawned.pop(task, None):
                    for waiter in spawned.waiters:
                        self._wake(waiter)
                    continue
                if isinstance(end, StopIteration):
                    return end.value
                end.with_traceback(trim(end.__traceback__))
                raise
            self._park(task, wait)
        raise RuntimeError(f"the program hangs: it has not ended after {_MAX_WAITS:,} waits")

    def _next(self) -> Task:
        while self._queue:
            when, _, ticket, task = heapq.heappop(self._queue)
            if ticket == task.ticket and when < math.inf:
                self.elapsed = max(when, self.elapsed)
                return task
        raise RuntimeError("the program hangs: every task waits for ever")

    def _wake(self, task: Task, delay: float = 0) -> None:
        task.ticket = next(self._tickets)
        order = 0 if self._seed is None else self._random.random()
        heapq.heappush(self._queue, (self.elapsed + delay, order, task.ticket, task))

    def _resume(self, task: Task) -> Any:
        errors, task.errors = task.errors, []
        started, task.started = task.started, True
        if errors:
            return task.fiber.throw(worst(errors))
        if started and task.cancelled and not task.shields:
            return task.fiber.throw(self.interruption())
        return task.fiber.send(None)

    def _park(self, task: Task, wait: Any) -> None:
        if wait is None:  # asyncio.sleep(0)
            wait = Wait()
        if not isinstance(wait, Wait):
            raise RuntimeError(f"{wait!r} needs an event loop: provide a double, or use run_sync")
        cancelled = task.cancelled and not task.shields
        task.children = [
            Task(running, task, cancelled, context=task.context.copy()) for running in wait.fibers
        ]
        for ready in task.children or [task]:
            self._wake(ready, 0 if cancelled else wait.seconds)

    def _exit(self, task: Task, parent: Task, end: BaseException) -> None:
        parent.children.remove(task)
        if not isinstance(end, StopIteration | Interrupted):
            parent.errors.append(end)
            self._cancel(list(parent.children))
        if not parent.children:
            self._wake(parent)

    def _cancel(self, doomed: list[Task]) -> None:
        while doomed:
            task = doomed.pop()
            task.cancelled = True
            if not task.shields:
                doomed += task.children
                if not task.children:
                    self._wake(task)


def run_pure(
    effect: Effect[T, Y], interpreter: Interpreter = _EMPTY, *, seed: int | None = None
) -> Result[T, Y]:
    """Run an effect with no event loop, in virtual time. This is the way to run a test.

    Sleeping takes no real time. Each `seed` picks one order for concurrent work, and picks the same
    order every time.
    """
    try:
        return explained(Simulation(seed).run(effect, interpreter))
    except Exception as bug:
        if seed is not None:
            bug.add_note(f"Reproduce it with seed={seed}.")
        raise
