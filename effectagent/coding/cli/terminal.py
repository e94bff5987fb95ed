"""The person at the terminal: their Ctrl-C, and their answers to questions."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import anyio

from effectagent.coding.cli.asking import Asker
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.output import INTERRUPTED, line, note, stop
from effectagent.domain import Decision, Question
from effectagent.kernel import Layer, provide
from effectagent.presets import approvals
from effectagent.services import Approval

T = TypeVar("T")


async def interruptible(
    work: Callable[[], Awaitable[T]], heard: Callable[[int], object] = lambda number: None
) -> T | None:
    """None if a signal, such as Ctrl-C, cancelled it. A second skips the cleaning up."""
    loop = asyncio.get_running_loop()
    with anyio.CancelScope() as scope:

        def interrupt(number: int, _: object) -> None:
            heard(number)
            if scope.cancel_called:
                os._exit(INTERRUPTED)
            loop.call_soon_threadsafe(scope.cancel)

        with handling(interrupt):
            return await work()
    return None


@asynccontextmanager
async def beside(
    *chores: Callable[[], Coroutine[Any, Any, None]], finish: bool = False
) -> AsyncIterator[None]:
    """Run them until the block ends, or let them `finish`. An error comes out in no group."""
    try:
        async with anyio.create_task_group() as group:
            for chore in chores:
                group.start_soon(chore)
            yield
            if not finish:
                group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextmanager
def handling(handler: Callable[..., None]) -> Iterator[None]:
    numbers = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
    # `nohup` must keep its meaning.
    numbers = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def approval(
    on_ask: Literal["prompt", "pause", "deny"] | None,
    display: Display | None = None,
    folder: Path = Path(),
) -> Layer:
    if on_ask == "prompt" and not has_terminal():
        stop("--on-ask prompt needs a terminal: use pause or deny")
    if on_ask == "pause":
        return approvals(lambda _: "pause")
    if on_ask == "deny" or not has_terminal():
        return approvals(_refuse)
    return provide(Approval).using(lambda: Asker(display or Display(), folder))


def _refuse(question: Question) -> Decision:
    if question.schema is None:
        note(f"not approved: {line(str(question))} (--allow permits it, --on-ask pause waits)")
    else:
        note(f"warning: nobody answered: {line(str(question))} (--on-ask pause waits)")
    return "no"
