"""The runtime for real work, on anyio: asyncio or trio, real time, threads for what blocks."""

from __future__ import annotations

import asyncio
import os
import random
import sys
import threading
import time
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context, copy_context
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread
from anyio.abc import TaskGroup
from attrs import frozen
from returns.result import Result

from effectagent.backends.runtimes import explained
from effectagent.kernel import Clock, Effect, Entropy, Interpreter, attempt, effect, succeed
from effectagent.kernel.calls import Fiber, Scheduler
from effectagent.kernel.effects import CALLER, T, Y
from effectagent.kernel.fiber import fiber, relayed, trim, worst
from effectagent.kernel.handlers import Handlers
from effectagent.kernel.interpreter import opened
from effectagent.kernel.places import outermost

if TYPE_CHECKING:
    from returns.future import FutureResult

_FUEL = 512
_THREADS = 512  # anyio's 40 are soon all taken by slow tools, or by people asked for approval.
_CLOSING_SECONDS = 10
_IDLE_SECONDS = 10
_MOMENT = 0.0002  # Seconds.
_EMPTY = Interpreter()
_idle: dict[SimpleQueue[Any], bool] = {}  # Of the threads that wait for work.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@types.coroutine
def _drive(running: Fiber) -> Fiber:
    return (yield from running)


async def _shielded(running: Fiber) -> Any:
    with anyio.CancelScope(shield=True):
        return await _drive(running)


class _Spawned:
    def __init__(self) -> None:
        self._scope, self._over = anyio.CancelScope(), anyio.Event()

    async def carry_out(self, running: Fiber) -> None:
        try:
            with self._scope:
                await _drive(running)
        finally:
            self._over.set()

    def cancel(self) -> None:
        self._scope.cancel()

    @effect
    async def wait(self) -> None:
        await self._over.wait()


class _Live:
    background: TaskGroup
    now = staticmethod(time.time)
    random = staticmethod(random.random)
    checkpoint = staticmethod(anyio.lowlevel.checkpoint)

    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._loop = anyio.lowlevel.current_token()

    def token(self) -> str:
        return os.urandom(6).hex()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    @staticmethod
    def is_cancellation(error: BaseException) -> bool:
        cancels = isinstance(error, anyio.get_cancelled_exc_class())
        return cancels and anyio.current_effective_deadline() < 0

    def blocking(self, function: Callable[[], T]) -> Awaitable[T]:
        return in_thread(function, self._threads)

    def from_thread(self, running: Fiber) -> None:
        async def drive() -> None:
            await _drive(running)

        anyio.from_thread.run(drive, token=self._loop)

    def shield(self, running: Fiber) -> Any:
        """As in `join`, work that never has to wait needs no scope."""
        try:
            next(running)
        except StopIteration as stop:
            return succeed(stop.value)
        return _shielded(running)

    def spawn(self, running: Fiber) -> _Spawned:
        spawned = _Spawned()
        self.background.start_soon(spawned.carry_out, running)
        return spawned

    def join(self, fibers: Sequence[Fiber]) -> Any:
        """A task costs as much as a whole step, so a branch gets one only once it has to wait."""
        errors: list[BaseException] = []
        waiting = []
        for running in fibers:
            context = copy_context()
            try:
                context.run(next, running)
                waiting.append(relayed(running, context.run))  # It keeps its context variables.
            except StopIteration:
                pass
            except BaseException as error:
                errors.append(error)
                break
        if errors and not waiting:
            raise errors.pop()  # Left there, it would make a cycle with this frame.
        return _in_tasks(waiting, errors) if waiting else None


async def in_thread(function: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
    """Call `function` in a thread that does not keep the process alive.

    A thread cannot be stopped, so it is left behind if the caller is cancelled. trio's threads
    allow that, but Python waits at exit for those that anyio starts on asyncio.
    """
    if (task := asyncio_task()) is None:
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)
    context, values, errors = _loopless(), [], []
    waiters: list[asyncio.Event] = []
    unfinished = threading.Lock()

    def work(inbox: Any) -> None:
        try:
            values.append(context.run(function))
        except BaseException as error:
            errors.append(error)
        _idle[inbox] = True  # Before the report, so that the next call finds this thread.
        unfinished.release()
        for done in waiters:
            with suppress(RuntimeError):  # The loop has closed since.
                task.get_loop().call_soon_threadsafe(done.set)

    await asyncio.sleep(0)  # With `acquire_nowait`, this costs far less than `acquire`.
    try:
        limiter.acquire_nowait()
    except anyio.WouldBlock:
        await limiter.acquire()
    try:
        unfinished.acquire()
        _free_thread().put(work)
        # Waking the loop costs more than most calls do, so a lone one is given a moment to end.
        if limiter.borrowed_tokens > 1 or not unfinished.acquire(timeout=_MOMENT):
            waiters.append(asyncio.Event())
            if unfinished.locked():
                await waiters[0].wait()
    finally:
        limiter.release()
    if errors:
        raise errors.pop()
    return values.pop()


def asyncio_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _loopless() -> Context:
    """This context, for a thread that may run an event loop of its own."""
    context = copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


def _free_thread() -> SimpleQueue[Any]:
    try:
        return _idle.popitem()[0]
    except KeyError:
        inbox = SimpleQueue[Any]()
    threading.Thread(target=_serve, args=[inbox], name="effectagent", daemon=True).start()
    return inbox


def _serve(inbox: SimpleQueue[Any]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)(inbox)
        except Empty:
            if _idle.pop(inbox, False):  # Otherwise work is on its way.
                return


async def _in_tasks(fibers: Sequence[Fiber], errors: list[BaseException]) -> None:
    async def branch(running: Fiber) -> None:
        try:
            await _drive(running)
        except BaseException as error:
            if _Live.is_cancellation(error):
                raise
            errors.append(error)
            group.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as group:
            for running in fibers:
                group.start_soon(branch, running)
            if errors:
                group.cancel_scope.cancel()
    except BaseException as error:
        # An outcome that was reached stands. A cancel scope strikes again at the next wait.
        if not (errors and _Live.is_cancellation(error)):
            raise
    if errors:
        raise worst(errors)


@frozen
class Runtime:
    """An open interpreter. Its resources are shared by all that it runs."""

    _handlers: Handlers

    async def run(self, effect: Effect[T, Y]) -> Result[T, Y]:
        """Run an effect, such as `agent.ask(...)`, and wait for its `Result`."""
        if not isinstance(effect, Effect):
            raise TypeError(f"run takes an effect, such as agent.ask(...), not {effect!r:.60}")
        results: list[Result[T, Y]] = []
        caller = CALLER.set(None)  # This may be a tool's own runtime, apart from its caller's.
        try:
            # In a task of its own, a native asyncio cancellation arrives as a cancel scope's,
            # which shields hold against.
            work = attempt(outermost(effect)).map(results.append)
            await _in_tasks([fiber(work, self._handlers)], [])
        except Exception as bug:
            bug.with_traceback(trim(bug.__traceback__))
            raise
        finally:
            CALLER.reset(caller)
        return explained(results[0])


@asynccontextmanager
async def open_runtime(interpreter: Interpreter = _EMPTY) -> AsyncIterator[Runtime]:
    """Open the interpreter's resources once, for any number of runs."""
    live = _Live()
    provided = dict.fromkeys((Scheduler, Clock, Entropy), live)
    base = Handlers(provided, fuel=_FUEL, thread=threading.get_ident)
    error: BaseException | None = None
    with anyio.CancelScope() as scope:
        async with opened(interpreter, base) as handlers, anyio.create_task_group() as group:
            live.background = group
            try:
                yield Runtime(handlers)
            except BaseException as raised:  # Kept from resources, whose task groups would wrap it.
                error = raised
            scope.shield, scope.deadline = True, anyio.current_time() + _CLOSING_SECONDS
            group.cancel_scope.cancel()
    if error is not None:
        raise error


async def run(effect: Effect[T, Y], interpreter: Interpreter = _EMPTY) -> Result[T, Y]:
    """Open the interpreter, run the effect, and close the interpreter again.

    An expected error comes back as a `Failure`. A bug is raised.
    """
    async with open_runtime(interpreter) as runtime:
        return await runtime.run(effect)


def run_sync(effect: Effect[T, Y], interpreter: Interpreter = _EMPTY) -> Result[T, Y]:
    """Do as `run` does, from code that has no event loop."""
    looping = False
    with suppress(RuntimeError):
        looping = anyio.get_current_task() is not None
    if looping:
        raise RuntimeError("run_sync cannot wait inside an event loop: use `await` and `run`")
    return _loopless().run(lambda: anyio.run(run, effect, interpreter))


def to_future_result(effect: Effect[T, Y], interpreter: Interpreter = _EMPTY) -> FutureResult[T, Y]:
    """Do as `run` does, and give the outcome as a `FutureResult` of the `returns` library."""
    from returns.future import FutureResult

    return FutureResult(run(effect, interpreter))
