"""The person at the terminal: their Ctrl-C, and their answers to questions."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

import anyio
from attrs import Factory, frozen

from effectagent.cli.output import INTERRUPTED, line, note, plain, stop
from effectagent.domain import Access, Question
from effectagent.domain.permissions import Decision
from effectagent.kernel import Layer, effect, provide
from effectagent.presets import approvals
from effectagent.services import Approval

T = TypeVar("T")
_ANSWERS: dict[str, Decision] = {
    **dict.fromkeys(("o", "once", "y", "yes"), "once"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("n", "no", ""), "no"),
}
_PREVIEW_LINES = 30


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


def approval(on_ask: Literal["prompt", "pause", "deny"] | None) -> Layer:
    if on_ask == "prompt" and not has_terminal():
        stop("--on-ask prompt needs a terminal: use pause or deny")
    if on_ask == "pause":
        return approvals(lambda _: "pause")
    if on_ask == "deny" or not has_terminal():
        return approvals(_refuse)
    return provide(Approval).using(_Prompt)


def _refuse(question: Question) -> Decision:
    note(f"not approved: {line(str(question))} (--allow permits it, --on-ask pause waits)")
    return "no"


@frozen
class _Prompt:
    _turn: anyio.Lock = Factory(anyio.Lock)  # Subagents may all ask at once.
    _granted: set[Access] = Factory(set)  # For those whose questions were already waiting.

    @effect
    async def ask(self, question: Question) -> Decision:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

        async with self._turn:
            if self._granted.issuperset(question.accesses):
                return "once"
            note(_preview(question))
            prompt = PromptSession[str](output=create_output(sys.stderr), interrupt_exception=_Stop)
            while True:
                try:
                    text = await prompt.prompt_async(
                        "Allow? [o]nce, [a]lways, [n]o: ", handle_sigint=False
                    )
                except EOFError:
                    return "no"
                except _Stop:  # The prompt read Ctrl-C as a key.
                    signal.raise_signal(signal.SIGINT)
                    await anyio.sleep_forever()
                if decision := _ANSWERS.get(text.strip().lower()):
                    self._granted.update(question.accesses if decision == "always" else ())
                    return decision


class _Stop(Exception):
    pass


def _preview(question: Question) -> str:
    """What is being approved in full, since a cut could hide the part that matters."""
    lines = [f"{line(question.agent)} wants to: {question}"]
    for name, value in json.loads(question.call.arguments).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        rows = plain(text).splitlines() or [""]
        if name != "command" and len(rows) > _PREVIEW_LINES:
            rows[_PREVIEW_LINES:] = [f"... and {len(rows) - _PREVIEW_LINES} more lines"]
        lines.append(f"  {line(name)}: " + "\n    ".join(rows))
    return "\n".join(lines)
