"""The terminal: writing to it, and hearing its signals. Text from outside is never markup."""

import asyncio
import json
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, TypeVar

import anyio
from returns.functions import raise_exception
from returns.result import Result

from effectagent.domain import InvalidCursor, RunError, SessionNotFound
from effectagent.rules import clean

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WARNING = re.compile(r"(?s)(?: +\[.*?\] )?warning: (.*)")  # A subagent's has its name first.

DIM, RED, GREEN, YELLOW, CYAN = "2", "31", "32", "33", "36"
FAILED, USAGE, PAUSED, INTERRUPTED = 1, 2, 3, 130
REASONS = {  # Why the context was shrunk.
    "tokens": "the token trigger was reached",
    "messages": "the message trigger was reached",
    "refused": "the provider refused the request as too long",
    "manual": "asked for",
    "strategy": "the strategy's own trigger was reached",
}
warned: list[str] = []
_feet: list[Callable[[], None]] = []
T = TypeVar("T")


def plain(text: str) -> str:
    """Without the characters that could steer a terminal or reorder what it shows."""
    return _CONTROL.sub("", clean(text))


def visible(text: str) -> str:
    """With those characters spelt out, for text that a person is about to approve."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], clean(text))


def line(text: str, width: int = 100) -> str:
    text = " ".join(plain(text[: width * 20]).split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextmanager
def above(erase: Callable[[], None]) -> Iterator[None]:
    """Meanwhile something stands at the foot of the terminal, and is erased before we write."""
    _feet.append(erase)
    try:
        yield
    finally:
        _feet.remove(erase)
        erase()


def write(text: str, file: TextIO, end: str = "\n") -> None:
    for erase in _feet:
        erase()
    print(text, end=end, file=file, flush=True)


def note(text: str, colour: str = "") -> None:
    """Write to stderr. What starts with `warning: ` is also kept in `warned`, for `--json`."""
    text = plain(text)
    if found := _WARNING.fullmatch(text):
        warned.append(found[1])
    if colour and sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{colour}m{text}\x1b[0m"
    write(text, sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")


def note_diff(lines: Iterable[str], indent: str = "  ") -> None:
    for text in lines:
        note(indent + visible(text), {"+": GREEN, "-": RED, "@": CYAN}.get(text[:1], DIM))


def console() -> "Console":
    """For tables on stdout. In a pipe, nothing is folded."""
    from rich.console import Console

    made = Console(markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 10_000
    return made


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


class BadUsage(RunError):
    """The options or the settings cannot work."""


def stop(problem: object) -> NoReturn:
    raise BadUsage(str(problem))


def value_of(result: Result[T, RunError]) -> T:
    return result.alt(raise_exception).unwrap()


def complain(error: Exception, more: str = "") -> int:
    """Say what went wrong, and give the exit code for it."""
    hint = ": `sessions list` shows the ids" if isinstance(error, SessionNotFound) else more
    note(f"error: {line(str(error), 1000)}{hint}")
    return USAGE if isinstance(error, BadUsage | InvalidCursor | ImportError) else FAILED


async def interruptible(work: Callable[[], Awaitable[T]]) -> T | None:
    """None if a signal, such as Ctrl-C, cancelled it. A second skips the cleaning up."""
    loop = asyncio.get_running_loop()
    with anyio.CancelScope() as scope:

        def interrupt(*_: object) -> None:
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
