"""Showing a run as it goes: streamed and in colour on a terminal, plain lines in a pipe."""

from __future__ import annotations

import json
import os
import sys

from attrs import Factory, define

from effectagent.cli.output import line, plain
from effectagent.domain import (
    Compacted,
    Event,
    Pruned,
    Retrying,
    Source,
    StepFinished,
    StepStarted,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolStarted,
    Warned,
)

_DIM, _RED, _YELLOW, _CYAN = "2", "31", "33", "36"
_BAR = 20
_REASONS = {
    "tokens": "the token trigger was reached",
    "messages": "the message trigger was reached",
    "refused": "the provider refused the request as too long",
    "manual": "it was asked for",
}


def gauge(tokens: int, window: int) -> str:
    full = min(round(_BAR * tokens / window), _BAR)
    return f"context {'█' * full}{'░' * (_BAR - full)} {tokens:,} of {window:,} tokens"


def describe(call: ToolCall) -> str:
    values = json.loads(call.arguments).values()
    shown = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
    return line(f"{call.name} {' '.join(shown)}")


@define
class Display:
    """Progress goes to stderr. Text streams to stdout only if that is the same terminal."""

    as_json: bool = False
    _terminal: bool = Factory(lambda: sys.stderr.isatty())
    _streamed: str = ""  # The latest reply, so far as it has been shown.
    _in_line: bool = False
    _level: int = -1

    def __call__(self, event: Event) -> None:
        source = event.source
        match event:
            case StepStarted() if not source.depth:
                self._streamed = ""
                level = _BAR * event.tokens // event.window
                if self._terminal and level != self._level:
                    self.say(gauge(event.tokens, event.window), _DIM)
                self._level = level
            case TextDelta() if self._terminal and not source.depth:
                self._stream(event.text)
            case StepFinished():
                self._end_line()
            case ToolStarted():
                self.say(f"> {describe(event.call)}", _CYAN, source)
            case ToolFinished() if event.result.is_error:
                self.say(f"! {event.call.name}: {line(event.result.text, 200)}", _RED, source)
            case Pruned():
                self._shrunk(f"pruned {event.results} old results", event)
            case Compacted():
                self._shrunk("compacted", event)
            case Retrying() if self._terminal:  # In a pipe, the last error says it all.
                self._streamed = ""
                self.say(
                    f"retrying in {event.seconds:.1f} s: {line(str(event.error))}", _DIM, source
                )
            case Warned():
                self.say(f"warning: {line(event.message, 500)}", _YELLOW, source)

    def _shrunk(self, what: str, event: Pruned | Compacted) -> None:
        sizes = f"{event.before:,} -> {event.after:,} tokens"
        self.say(f"{what}, because {_REASONS[event.reason]}: {sizes}", _YELLOW, event.source)

    @property
    def _streams_answer(self) -> bool:
        return self._terminal and sys.stdout.isatty() and not self.as_json

    def _stream(self, text: str) -> None:
        self._streamed += text
        if shown := plain(text):
            print(
                shown, end="", file=sys.stdout if self._streams_answer else sys.stderr, flush=True
            )
            self._in_line = not shown.endswith("\n")

    def _end_line(self) -> None:
        if self._in_line:
            print(file=sys.stderr, flush=True)
        self._in_line = False

    def say(self, text: str, colour: str = _DIM, source: Source = Source()) -> None:  # noqa: B008
        self._end_line()
        if source.depth:
            text = f"{'  ' * source.depth}[{line(source.agent, 30)}] {text}"
        text = plain(text)
        if self._terminal and not os.environ.get("NO_COLOR"):
            text = f"\x1b[{colour}m{text}\x1b[0m"
        print(text, file=sys.stderr, flush=True)

    def answer(self, text: str) -> None:
        """Put the answer on stdout, unless it has streamed there."""
        self._end_line()
        if text and not (self._streams_answer and self._streamed == text):
            print(plain(text), flush=True)
        self._streamed = ""
