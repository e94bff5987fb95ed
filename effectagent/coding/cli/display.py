"""Showing a run as it goes: streamed and in colour on a terminal, plain lines in a pipe."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from attrs import Factory, define

from effectagent.coding.cli import changes
from effectagent.coding.cli.output import CYAN, DIM, RED, YELLOW, line, note, note_diff, plain
from effectagent.domain import (
    Compacted,
    Event,
    JobFinished,
    JobStarted,
    Pruned,
    ReasoningDelta,
    Retrying,
    Source,
    StepFinished,
    StepStarted,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    Warned,
)
from effectagent.features.jobs.endings import JOB

if TYPE_CHECKING:
    from effectagent.coding.cli.markdown import Blocks

_TAIL, _FAILED_TAIL, _DIFF = 5, 20, 20  # Lines that are shown.
_WIDEST = 500
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DENIED = re.compile(r"Permission denied: (a rule|a hook|`)").match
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
    arguments = json.loads(call.arguments)
    if changes.is_change(arguments):  # Its diff follows.
        arguments = {"path": arguments["path"]}
    if isinstance(arguments.get("background"), bool):  # Its job has a line of its own.
        del arguments["background"]
    shown = (
        value if isinstance(value, str) else f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in ({} if _is_plan(arguments) else arguments).items()
    )  # A bare `true` or `2` would say nothing.
    return line(f"{call.name} {' '.join(shown)}")


def is_denial(result: ToolResult) -> bool:
    """Whether a rule, a hook or a person kept the call from running."""
    return result.is_error and _DENIED(result.text) is not None


def _is_plan(arguments: dict[str, Any]) -> bool:
    match arguments:
        case {"items": [{"text": _, "status": _}, *_]}:
            return True
    return False


def _tail(text: str, count: int) -> list[str]:
    # A progress bar draws its line again after each carriage return.
    rows = [row.rstrip().rpartition("\r")[2] for row in _STYLE.sub("", text).rstrip().split("\n")]
    left = [f"… {len(rows) - count:,} lines above"] if len(rows) > count + 1 else []
    return [*left, *(row[:_WIDEST] for row in (rows[-count:] if left else rows))]


@define
class Display:
    """Progress goes to stderr. Text streams to stdout only if that is the same terminal."""

    as_json: bool = False
    denied: list[ToolFinished] = Factory(list)
    previewed: set[ToolCall] = Factory(set)  # Their diffs were shown with a question.
    _terminal: bool = Factory(lambda: sys.stderr.isatty())
    _streamed: str = ""  # The latest reply, so far as it has been shown.
    _blocks: Blocks | None = None
    _thought: str = ""
    _has_status: bool = False
    _waiting: list[Event] | None = None  # Not None while a question is on the screen.
    _level: int = -1

    def __call__(self, event: Event) -> None:
        if self._waiting is not None:
            return self._waiting.append(event)
        source = event.source
        match event:
            case StepStarted() if not source.depth:
                self._streamed = self._thought = ""
                level = _BAR * event.tokens // event.window
                if self._terminal and level != self._level:
                    self.say(gauge(event.tokens, event.window), DIM)
                self._level = level
            case TextDelta() if self._terminal and not source.depth:
                self._stream(event.text)
            case ReasoningDelta() if self._terminal and not source.depth:
                self._thought = (self._thought + event.text)[-_WIDEST:]
                self._status(self._thought)
            case ToolProgress() if self._terminal:
                count = f"{event.done:g} of {event.total:g}" if event.done and event.total else ""
                self._status(f"{event.text} {count}")
            case StepFinished() if not source.depth:
                self._end_reply()
            case ToolStarted():
                self.say(f"> {describe(event.call)}", CYAN, source)
            case ToolFinished():
                self._finished(event)
            case JobStarted():
                self.say(f"job {event.id} runs in the background", DIM, source)
            case JobFinished():
                colour = RED if event.status in ("failed", "lost") else DIM
                said = f"job {event.id} ({line(event.description, 60)}) {line(event.detail, 200)}"
                self.say(said, colour, source)
            case Pruned():
                self._shrunk(f"pruned {event.results} old results", event)
            case Compacted():
                self._shrunk("compacted", event)
            case Retrying() if self._terminal:  # In a pipe, the last error says it all.
                if not source.depth:
                    self._streamed, self._blocks = "", None
                self.say(
                    f"retrying in {event.seconds:.1f} s: {line(str(event.error))}", DIM, source
                )
            case Warned():
                self.say(f"warning: {line(event.message, 500)}", YELLOW, source)

        return None

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Hold back what other calls report, so that it cannot push a question off the screen."""
        self._end_reply()
        waiting = self._waiting = []
        try:
            yield
        finally:
            self._waiting = None
            for event in waiting:
                self(event)

    def _finished(self, event: ToolFinished) -> None:
        call, text, failed = event.call, event.result.text, event.result.is_error
        arguments, indent = json.loads(call.arguments), "  " * (event.source.depth + 1)
        seen = call in self.previewed
        self.previewed.discard(call)
        if denied := is_denial(event.result):
            self.denied.append(event)
        rows = []
        if arguments.get("background") is True and not failed:
            return
        if ("command" in arguments or call.name == JOB) and not denied:
            rows = _tail(text, _FAILED_TAIL if failed else _TAIL)
            text = rows.pop() if failed else text
        elif _is_plan(arguments) and not failed:
            rows = text.split("\n")
        self._status("")
        for row in rows:
            note(f"{indent}│ {row}", DIM)
        if failed:
            self.say(f"! {call.name}: {line(text, 200)}", RED, event.source)
        elif not seen and (diff := changes.stated(call)):
            more = [f"@@ {len(diff) - _DIFF:,} more lines"] if len(diff) > _DIFF else []
            note_diff([*(row[:_WIDEST] for row in diff[:_DIFF]), *more], indent)

    def _shrunk(self, what: str, event: Pruned | Compacted) -> None:
        sizes = f"{event.before:,} -> {event.after:,} tokens"
        self.say(f"{what}, because {_REASONS[event.reason]}: {sizes}", YELLOW, event.source)

    @property
    def _streams_answer(self) -> bool:
        return self._terminal and sys.stdout.isatty() and not self.as_json

    def _stream(self, text: str) -> None:
        from effectagent.coding.cli.markdown import Blocks

        self._streamed += text
        self._blocks = self._blocks or Blocks()
        for block in self._blocks.feed(text):
            self._draw(block, sys.stdout if self._streams_answer else sys.stderr, "\n\n")
        self._status(self._blocks.partial.rpartition(" ")[0])

    def _end_reply(self) -> None:
        self._status("")
        if self._blocks:
            self._draw(self._blocks.rest, sys.stdout if self._streams_answer else sys.stderr)
        self._blocks = None

    def _draw(self, text: str, file: TextIO, end: str = "\n") -> None:
        from effectagent.coding.cli.markdown import render

        self._status("")
        if text.strip():
            print(render(text, file), end=end, file=file, flush=True)

    def _status(self, text: str) -> None:
        """Show the latest words on a line that whatever comes next replaces."""
        if self._has_status:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        # In half the width it cannot wrap, even if every character is a wide one.
        text = line(text[-(shutil.get_terminal_size().columns // 2 - 1) :], _WIDEST)
        self._has_status = bool(text) and os.environ.get("TERM") != "dumb"
        if self._has_status:
            print(text, end="", file=sys.stderr, flush=True)

    def say(self, text: str, colour: str = DIM, source: Source = Source()) -> None:  # noqa: B008
        if source.depth:
            self._status("")
            text = f"{'  ' * source.depth}[{line(source.agent, 30)}] {text}"
        else:
            self._end_reply()
        note(text, colour)

    def answer(self, text: str) -> None:
        """Put the answer on stdout, unless it has streamed there."""
        self._end_reply()
        if not self._streams_answer:
            print(plain(text), end="\n" * bool(text), flush=True)
        elif self._streamed != text:
            self._draw(text, sys.stdout)
        self._streamed = ""
