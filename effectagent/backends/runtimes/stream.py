"""A run's events as an async iterator. The run pushes, so no cancel scope crosses a `yield`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Generic, TypeVar

import anyio
from attrs import define
from returns.result import Result

from effectagent.backends.runtimes.live import run
from effectagent.domain import Event, RunError
from effectagent.kernel import Effect, Interpreter
from effectagent.presets.wiring import on_event

T = TypeVar("T")
_BUFFER = 1024


@define
class Stream(Generic[T]):
    """What `Agent.stream` gives. Iterate it for the run's events, and then read `result`."""

    _events: AsyncIterator[Event]
    _result: Result[T, RunError] | None = None

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._events

    @property
    def result(self) -> Result[T, RunError]:
        """The run's outcome. Reading it before the events have ended raises `RuntimeError`."""
        if self._result is None:
            raise RuntimeError("the run has not ended: iterate its events to the end first")
        return self._result


@asynccontextmanager
async def streaming(
    work: Effect[T, RunError], interpreter: Interpreter
) -> AsyncIterator[Stream[T]]:
    sender, receiver = anyio.create_memory_object_stream[Event](_BUFFER)
    stream = Stream[T](receiver)

    async def push(event: Event) -> None:
        # Never waits for a reader that has left: that would hang a shielded write.
        with suppress(anyio.BrokenResourceError):
            await sender.send(event)

    async def produce() -> None:
        with sender:
            stream._result = await run(work, interpreter.add(on_event(push)))

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(produce)
            with receiver:
                yield stream
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
