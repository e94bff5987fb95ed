"""Writing to a terminal or a pipe. Text from users, files and models is never markup."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

import typer

from effectagent.domain import SessionNotFound
from effectagent.rules import clean

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WARNING = re.compile(
    r"(?: +\[.*?\] )?warning: (.*)", re.DOTALL
)  # A subagent's has its name first.

DIM, RED, GREEN, YELLOW, CYAN = "2", "31", "32", "33", "36"
FAILED, USAGE, PAUSED, INTERRUPTED = 1, 2, 3, 130
warned: list[str] = []
_feet: list[Callable[[], None]] = []


def plain(text: str) -> str:
    """Without the characters that could steer a terminal or reorder what it shows."""
    return _CONTROL.sub("", clean(text))


def visible(text: str) -> str:
    """With those characters spelt out, for text that a person is about to approve."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], clean(text))


def line(text: str, width: int = 100) -> str:
    text = " ".join(plain(text[: width * 20]).split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


@contextmanager
def above(erase: Callable[[], None]) -> Iterator[None]:
    """Meanwhile something stands at the foot of the terminal, and is erased before we write."""
    _feet.append(erase)
    try:
        yield
    finally:
        _feet.remove(erase)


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


def note_diff(lines: Iterable[str], indent: str = "  ") -> None:
    for text in lines:
        note(indent + visible(text), {"+": GREEN, "-": RED, "@": CYAN}.get(text[:1], DIM))


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def stop(problem: object, code: int = USAGE) -> NoReturn:
    hint = ": `sessions list` shows the ids" if isinstance(problem, SessionNotFound) else ""
    note(f"error: {line(str(problem), 1000)}{hint}")
    raise typer.Exit(code)
