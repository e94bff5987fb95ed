"""The fiber: runs one effect with no I/O, clock or event loop of its own.

Frames live on a list, so depth costs no Python stack. Whatever a frame yields that is not an
effect belongs to the runtime (a future, a trap, a simulated wait) and passes through untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from types import CoroutineType, GeneratorType, TracebackType, coroutine
from typing import Any

from msgspec import Struct

from effectagent.kernel.calls import Fiber, Scheduler, service
from effectagent.kernel.effects import (
    CALLER,
    Call,
    Do,
    Effect,
    Fail,
    Program,
    Succeed,
    T,
    is_failure,
)
from effectagent.kernel.handlers import Handler, Handlers, check_depth, frame_of
from effectagent.kernel.places import COUNTER, Counter, Under

HANDLERS: Effect[Handlers] = Effect()
"""Gives the handlers in force, with which to start other fibers."""


def fiber(
    root: Effect[Any, Any],
    handlers: Handlers,
    counter: Counter | None = None,
    *,
    branch: bool = False,
) -> Fiber:
    """A `branch` yields None before its first coroutine, since only then does it need a task."""
    stack: list[Any] = []  # Below an `Under`, a frame is in a tuple with what to put back.
    top: Any = iter(root)
    value: Any = None
    error: BaseException | None = None
    fuel = handlers.fuel
    while True:
        try:
            if error is None:
                value = top.send(value)
            else:
                try:
                    value = top.throw(error)
                finally:
                    error = None  # Its traceback holds this frame, which would make a cycle.
        except StopIteration as stop:
            if not stack:
                return stop.value
            if type(top := stack.pop()) is tuple:
                top, handlers, counter = _back_to(*top)
            value = stop.value
            continue
        except BaseException as raised:
            if isinstance(raised, GeneratorExit):  # It would tell each frame that it is abandoned.
                cause, raised = raised, RuntimeError("the program raised GeneratorExit")
                raised.__cause__ = cause
            if not stack:
                raise raised
            if type(top := stack.pop()) is tuple:
                top, handlers, counter = _back_to(*top)
            error = raised
            continue
        try:
            if (kind := type(value)) is not Call and not issubclass(kind, Effect):
                value = yield value
                continue
            while True:  # Until the effect has become a value, or a frame to run.
                if kind is Call:
                    run = handlers.linked.get(value._function) or handlers.of(value._function)
                    if (fuel := fuel - 1) <= 0 and value.service is not Scheduler:
                        fuel, run = handlers.fuel, partial(_after_checkpoint, run)
                        check_depth(stack)
                    value = run(*value._args, **kw) if (kw := value._kwargs) else run(*value._args)
                elif kind is Program:
                    run = value._function
                    value = run(*value._args, **kw) if (kw := value._kwargs) else run(*value._args)
                elif value is HANDLERS or value is COUNTER:
                    value = handlers if value is HANDLERS else counter
                    break
                elif kind is Under:
                    stack.append((top, handlers, counter, CALLER.get()))
                    top, counter = iter(value.inner), value.counter
                    handlers, value = value.handlers or handlers, None
                    break
                elif kind is Fail:
                    vars(value.error)["_is_failure"] = True
                    error, value = value.error.with_traceback(None), None
                    break
                elif issubclass(kind, Program):
                    value = Program(value._function, value._args, value._kwargs)
                elif kind is not Succeed:
                    break
                if (kind := type(value)) is GeneratorType:
                    stack.append(top)
                    top, value = value, None
                    break
                if kind is Succeed:
                    value = value.value
                    break
                if kind is CoroutineType:
                    stack.append(top)
                    top, value = value, None
                    if branch:
                        branch = False
                        yield None
                    was = CALLER.get()
                    if was is None or was._counter is not counter or was._handlers is not handlers:
                        CALLER.set(Caller(handlers, counter, handlers.thread()))
                    break
                if not issubclass(kind, Effect):
                    break
        except GeneratorExit:
            for frame in map(frame_of, (top, *reversed(stack))):
                with suppress(RuntimeError):  # It yielded again, with nobody left to answer.
                    frame.close()
            raise
        except BaseException as raised:
            error = raised


def _back_to(frame: Any, handlers: Handlers, counter: Any, caller: Caller | None) -> Any:
    if caller is not CALLER.get():
        CALLER.set(caller)
    return frame, handlers, counter


class Caller(Struct, eq=False):
    """The program that has called some plain or async code.

    A context variable holds it, so the tasks and threads of that code reach the same interpreter.
    """

    _handlers: Handlers
    _counter: Counter | None
    _thread: int | None = None  # The program's, unless it has sent the code to another.
    _tasks: Counter | None = None
    has_left: bool = False

    @property
    def is_thread(self) -> bool:
        """Whether the code runs under `blocking`, or has gone to a thread, as with `to_thread`."""
        return self._thread != self._handlers.thread()

    def _unsteady(self) -> Counter | None:
        self._tasks = self._tasks or (self._counter and Counter(self._counter.scope, self._counter))
        return self._tasks and Counter(self._tasks.scope, None, f"{self._tasks.take()}x.")

    def in_task(self, inner: Effect[T, Any]) -> Generator[Any, Any, T]:
        """Run an effect in a task that the code has started itself."""
        if self.is_thread:  # It runs an event loop of its own, to which nothing of ours belongs.
            return self.in_thread(inner)
        values: list[T] = []
        branch = fiber(inner.map(values.append), self._handlers, self._unsteady(), branch=True)
        yield from fiber(Under(None, service(Scheduler).join([branch])), self._handlers)
        return values[0]

    def in_thread(self, inner: Effect[T, Any]) -> T:
        """Run an effect for a function in a thread, and wait for it."""
        values: list[T] = []
        counter = self._unsteady() if self._thread else self._counter
        running = fiber(inner.map(values.append), self._handlers, counter)
        token = CALLER.set(None)
        try:
            self._handlers.provider(Scheduler).from_thread(running)
        finally:
            CALLER.reset(token)
        return values[0]


def _after_checkpoint(handler: Handler, /, *args: Any, **kwargs: Any) -> Do[Any, Any]:
    yield service(Scheduler).checkpoint()
    return (yield Program(handler, args, kwargs))


@coroutine
def relayed(running: Fiber, through: Callable[[Callable[[Any], Any], Any], Any]) -> Fiber:
    """Await a fiber, resuming it each time by `through(resume, value)`."""
    resume: Callable[[Any], Any] = running.send
    value = None
    while True:
        try:
            wait = through(resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = running.send, (yield wait)
        except BaseException as error:
            resume, value = running.throw, error


def worst(errors: Sequence[BaseException]) -> BaseException:
    """What a join raises: the first error, unless a later one is a bug, which must not vanish."""
    return next((error for error in errors if not is_failure(error)), errors[0])


def trim(traceback: TracebackType | None) -> TracebackType | None:
    """Drop the kernel's frames, which leaves the logical chain of the user's programs."""
    kept: list[TracebackType] = []
    while traceback is not None:
        if traceback.tb_frame.f_globals.get("__package__") != __package__:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
