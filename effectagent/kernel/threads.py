"""Effects that plain code asks for, from inside a function that `blocking` has put in a thread."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

from effectagent.kernel.calls import Scheduler
from effectagent.kernel.combinators import blocking
from effectagent.kernel.effects import Do, Effect, T, Y, effect, succeed
from effectagent.kernel.fiber import COUNTER, HANDLERS, fiber

_PERFORM: ContextVar[Callable[[Effect[None, Any]], None] | None] = ContextVar(
    "perform", default=None
)


def at_once(inner: Effect[None, Y]) -> Effect[None, Y]:
    """Under `calling_back`, where nothing can run an effect, do it now. Elsewhere, just `inner`."""
    if (perform := _PERFORM.get()) is None:
        return inner
    perform(inner)
    return succeed(None)


@effect
def calling_back(function: Callable[[], T]) -> Do[T]:
    """`blocking`, for a function that may use `at_once`."""
    handlers, counter = (yield from HANDLERS), (yield from COUNTER)
    awaited = True

    def perform(inner: Effect[None, Any]) -> None:
        if awaited:  # A thread lives on after a timeout, when nobody listens any more.
            handlers.provider(Scheduler).from_thread(fiber(inner, handlers, counter))

    def call() -> T:
        _PERFORM.set(perform)
        return function()

    try:
        return (yield from blocking(lambda: copy_context().run(call)))
    finally:
        awaited = False
