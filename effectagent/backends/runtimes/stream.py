"""A run's events as an async iterator.

The run has a task of its own, with no cancel scope around the reader. A reader may be a generator,
which is closed from another task, and a scope there would cancel the wrong one.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from importlib import import_module
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import ObjectReceiveStream
from attrs import define
from returns.result import Result

from effectagent.backends.runtimes.live import asyncio_task, run
from effectagent.domain import Answer, Event, Retrying, RunError, StepStarted, TextDelta
from effectagent.features.callbacks import on_event
from effectagent.kernel import Effect, Interpreter, attempt, locally
from effectagent.kernel.effects import CALLER

T = TypeVar("T")
V = TypeVar("V")
_BUFFER = 1024
_GROWTH = 1.03  # Each value is read from the whole text, so a long one is read less often.


@define
class Stream(Generic[T]):
    """What `Agent.stream` gives. Iterate it for the run's events, and then read `result`."""

    _events: ObjectReceiveStream[Event]
    _output: Any
    _result: Result[T, RunError] | None = None
    _bug: Exception | None = None

    def __aiter__(self) -> Stream[T]:
        return self

    async def __anext__(self) -> Event:
        async for event in self._events:
            return event
        bug, self._bug = self._bug, None
        raise bug or StopAsyncIteration

    async def values(self: Stream[Answer[V]]) -> AsyncIterator[V]:
        """In place of the events, give the answer's value each time that it has grown.

        A field that is not written yet has its default, or is empty. The last value is the
        answer's own. If the run fails, the failure is raised.
        """
        from effectagent.features.function_tools.output import Output

        read: Any = (lambda text: [text]) if self._output is str else Output(self._output).so_far
        parts: list[str] = []
        size = seen = 0
        given: list[Any] = []  # The latest value, if there is one.
        top = None  # The run's own session, whose event comes first.
        async for event in self:
            if event.source.session != (top := top or event.source.session):
                continue
            if isinstance(event, StepStarted | Retrying):
                parts, size, seen = [], 0, 0
            elif isinstance(event, TextDelta):
                parts.append(event.text)
                if (size := size + len(event.text)) >= seen * _GROWTH:
                    parts, seen = ["".join(parts)], size
                    if (found := read(parts[0])) and found != given:
                        given = found
                        yield given[0]
        if (answer := self.result.value_or(None)) is None:
            raise self.result.failure()
        if [answer.value] != given:
            yield answer.value

    @property
    def result(self) -> Result[T, RunError]:
        """The run's outcome. Reading it before the events have ended raises `RuntimeError`."""
        if self._result is None:
            raise RuntimeError("the run has not ended: iterate its events to the end first")
        return self._result


@asynccontextmanager
async def streaming(
    work: Effect[T, RunError],
    given: Interpreter | None,
    own: Callable[[], Interpreter],
    output: Any,
) -> AsyncIterator[Stream[T]]:
    caller = CALLER.get() if given is None else None
    # A plain tool's own event loop stands still during the run, so it can read only afterwards.
    room = math.inf if caller and caller.is_thread else _BUFFER
    sender, receiver = anyio.create_memory_object_stream[Event](room)
    stream, scope, over = Stream[T](receiver, output), anyio.CancelScope(), anyio.Event()

    async def push(event: Event) -> None:
        # Never waits for a reader that has left: that would hang a shielded write.
        with suppress(anyio.BrokenResourceError):
            await sender.send(event)

    async def produce() -> None:
        try:
            with scope:
                if caller:
                    stream._result = await attempt(locally(work, on_event(push)))
                else:
                    stream._result = await run(work, (given or own()).add(on_event(push)))
        except Exception as bug:
            stream._bug = bug
        finally:
            sender.close()
            over.set()

    _task = _detached(produce)  # asyncio holds a task only weakly.
    try:
        with receiver:
            yield stream
    finally:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await over.wait()
    if stream._bug:
        raise stream._bug


def _detached(work: Callable[[], Awaitable[None]]) -> object:
    if asyncio_task():
        return asyncio.ensure_future(work())
    return import_module("trio").lowlevel.spawn_system_task(work, context=copy_context())
