"""Writing to a terminal or a pipe. Text from users, files and models is never markup."""

from __future__ import annotations

import json
import re
import sys
from typing import NoReturn

import typer

from effectagent.domain.messages import clean

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

FAILED, USAGE, PAUSED, INTERRUPTED = 1, 2, 3, 130


def plain(text: str) -> str:
    """Without the characters that could steer a terminal or reorder what it shows."""
    return _CONTROL.sub("", clean(text))


def line(text: str, width: int = 100) -> str:
    text = " ".join(plain(text[: width * 20]).split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def stop(problem: object, code: int = USAGE) -> NoReturn:
    note(f"error: {line(str(problem), 1000)}")
    raise typer.Exit(code)
