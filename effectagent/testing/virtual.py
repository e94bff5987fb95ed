"""One life of a process under test: the simulation, with asyncio's own waits in virtual time.

So the sleeps, locks, tasks and timeouts of an `async` tool work, and take their turn as the seed
says. Only real I/O does not.
"""

from __future__ import annotations

import asyncio
import math
import traceback
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from types import SimpleNamespace
from typing import Any

from returns.result import Result

from effectagent.backends.runtimes.simulation import Interrupted, Simulation, Task, Wait
from effectagent.kernel import Effect, Interpreter
from effectagent.kernel.calls import Fiber
from effectagent.kernel.effects import T, Y

_Abstract: Any = asyncio.AbstractEventLoop  # All that we leave out raises NotImplementedError.
_process: ContextVar[Process] = ContextVar("process")


class _Cancelled(Interrupted, asyncio.CancelledError):
    """A lock passes its turn on only for asyncio's own kind of cancellation."""


class _Loop(_Abstract):  # type: ignore[misc]
    """There is one for all lives, since a lock holds on to the first loop that it meets."""

    def time(self) -> float:
        return _process.get().elapsed

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        context = context or copy_context()
        handle = asyncio.TimerHandle(when, callback, args, self, context)

        def fire() -> Fiber:
            if when > self.time():
                yield Wait(when - self.time())
            if not handle.cancelled():
                context.run(callback, *args)

        if process := _process.get(None):
            process.call(fire())
        return handle

    def call_later(self, delay: float, *work: Any, **options: Any) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, *work, **options)

    def call_soon(self, *work: Any, **options: Any) -> asyncio.TimerHandle:
        return self.call_at(0, *work, **options)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        return asyncio.Task(coro, loop=self, **options)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        async def call() -> Any:
            return func(*args)

        return self.create_task(call())

    get_debug = is_closed = get_task_factory = lambda self: None
    call_exception_handler = _timer_handle_cancelled = lambda self, _: None


_LOOP = _Loop()


class _Current(asyncio.Future[None]):
    """Stands for one of our tasks as asyncio's current one, which its timeouts cancel."""

    _must_cancel, _fut_waiter, _requests = False, None, 0

    def __init__(self, stop: Callable[[BaseException], None]) -> None:
        super().__init__(loop=_LOOP)
        self._stop = stop

    def cancel(self, msg: Any = None) -> bool:
        self._requests += 1
        self._stop(asyncio.CancelledError(msg))
        return True

    def uncancel(self) -> int:
        self._requests -= 1
        return self._requests

    def cancelling(self) -> int:
        return self._requests

    def get_coro(self) -> Any:
        return SimpleNamespace(cr_running=True)


class Process(Simulation):
    interruption = _Cancelled

    def __init__(self, seed: int | None, life: int, elapsed: float) -> None:
        super().__init__(seed)
        self._random.seed(f"{seed} {life}")  # A new process draws new ids.
        self.elapsed = elapsed
        self._tasks: dict[Task, _Current | None] = {}
        self._awaited: dict[Task, asyncio.Future[Any]] = {}
        self._failed: list[BaseException] = []

    def run(self, effect: Effect[T, Y], interpreter: Interpreter) -> Result[T, Y]:
        outer, token = asyncio._get_running_loop(), _process.set(self)
        asyncio._set_running_loop(_LOOP)
        try:
            return super().run(effect, interpreter)
        finally:
            asyncio._set_running_loop(outer)
            _process.reset(token)
            if self._failed:  # A crash, or a job that nobody waits for, must not hide it.
                raise self._failed[0]

    def call(self, callback: Fiber) -> None:
        self._tasks[self.spawn(callback).task] = None

    def lacks(self, error: BaseException) -> bool:
        *_, (frame, _) = (None, 0), *traceback.walk_tb(error.__traceback__)
        if frame and frame.f_globals is vars(asyncio.events):
            error.add_note("A simulation has no real I/O: give the tool a double.")
        elif not super().lacks(error):
            return False
        self._failed.append(error)
        return True

    def blocking(self, function: Callable[[], Any]) -> Fiber:
        yield Wait()
        asyncio._set_running_loop(None)  # As in a thread.
        try:
            return function()
        finally:
            asyncio._set_running_loop(_LOOP)

    def _resume(self, task: Task) -> Any:
        if (awaited := self._awaited.pop(task, None)) is not None:
            awaited.cancel()  # It is done, unless this task was interrupted.
        if task not in self._tasks:
            self._tasks[task] = _Current(lambda error: self.interrupt(task, error))
        if (current := self._tasks[task]) is None:
            return super()._resume(task)
        asyncio._enter_task(_LOOP, current)  # type: ignore[arg-type]
        try:
            return super()._resume(task)
        finally:
            asyncio._leave_task(_LOOP, current)  # type: ignore[arg-type]

    def from_thread(self, running: Fiber) -> None:
        if current := asyncio.current_task(_LOOP):
            asyncio._leave_task(_LOOP, current)
        try:
            super().from_thread(running)
        finally:
            if current:
                asyncio._enter_task(_LOOP, current)

    def interrupt(self, task: Task, error: BaseException) -> None:
        task.errors.append(error)
        self._cancel(list(task.children)) if task.children else self._wake(task)

    def _park(self, task: Task, wait: Any) -> None:
        if not isinstance(wait, asyncio.Future):
            return super()._park(task, wait)
        super()._park(task, Wait(math.inf))
        self._awaited[task], ticket = wait, task.ticket
        wait.add_done_callback(lambda _: self._wake(task) if task.ticket == ticket else None)
        return None
