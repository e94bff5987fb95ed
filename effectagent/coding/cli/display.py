"""Showing a run as it goes: streamed and in colour on a terminal, plain lines in a pipe."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from attrs import Factory, define

from effectagent.coding.cli import changes, output
from effectagent.coding.cli.output import CYAN, DIM, RED, YELLOW, line, note, note_diff, plain
from effectagent.coding.cli.status import Status, rows_of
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
    View,
    Warned,
)
from effectagent.features.jobs.endings import JOB
from effectagent.kernel import Interpreter, Layer
from effectagent.layers import on_event

if TYPE_CHECKING:
    from effectagent.coding.cli.markdown import Blocks
    from effectagent.coding.cli.screen import Screen

_TAIL, _FAILED_TAIL, _DIFF = 5, 20, 20  # Lines that are shown.
_WIDEST = 500
_DENIED = re.compile(r"Permission denied: (a rule|a hook|`)").match
_BAR = 20
_REASONS = {
    "tokens": "the token trigger was reached",
    "messages": "the message trigger was reached",
    "refused": "the provider refused the request as too long",
    "manual": "it was asked for",
    "strategy": "the strategy's own trigger was reached",
}


def gauge(tokens: int, window: int) -> str:
    full = min(round(_BAR * tokens / window), _BAR)
    return f"context {'█' * full}{'░' * (_BAR - full)} {tokens:,} of {window:,} tokens"


def totals(view: View) -> str:
    cost = "" if view.usage.cost is None else f", ${view.usage.cost:.4f}"
    counts = {"step": view.steps, "compaction": view.compactions, "token": view.usage.total}
    return ", ".join(f"{n:,} {name}{'s' * (n != 1)}" for name, n in counts.items()) + cost


class Diff(str):
    """Text that is drawn as a diff."""


def describe(call: ToolCall) -> str:
    arguments = json.loads(call.arguments)
    if changes.texts_of(arguments):  # Its diff follows.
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
    rows = rows_of(text)
    left = [f"… {len(rows) - count:,} lines above"] if len(rows) > count + 1 else []
    return [*left, *(row[:_WIDEST] for row in (rows[-count:] if left else rows))]


@on_event
def warnings_shown(event: Event) -> None:
    """For a command that shows nothing else of a run."""
    if isinstance(event, Warned):
        note(f"warning: {line(event.message, 500)}")


@define
class Display:
    """Progress goes to stderr. Text streams to stdout only if that is the same terminal."""

    as_json: bool = False
    denied: list[ToolFinished] = Factory(list)
    previewed: set[ToolCall] = Factory(set)  # Their diffs were shown with a question.
    status: Status = Factory(Status)
    screen: Screen | None = None  # The prompt, if one stays alive.
    _terminal: bool = Factory(lambda: sys.stderr.isatty())
    _streamed: str = ""  # The latest reply, so far as it has been shown.
    _blocks: Blocks | None = None
    _thought: str = ""  # The line of reasoning that has not ended.
    _waiting: list[Event] | None = None  # Not None while a question is on the screen.
    _level: int = -1

    @property
    def layer(self) -> Layer:
        return Interpreter(on_event(self), *[self.status.layer] * self._terminal)

    async def ask(self, label: str) -> str | None:
        """One line, typed from now on. Ctrl-D gives None."""
        from effectagent.coding.cli.screen import ask_once

        return await (self.screen.ask if self.screen else ask_once)(label)

    async def tick(self) -> None:
        """Show signs of life until cancelled."""
        if self._terminal and os.environ.get("TERM") != "dumb":
            await self.status.animate(self.screen.refresh if self.screen else None)

    def __call__(self, event: Event) -> None:
        if self._waiting is not None:
            return self._waiting.append(event)
        source = event.source
        match event:
            case StepStarted() if not source.depth:
                self._streamed = ""
                level = _BAR * event.tokens // event.window
                if self._terminal and level != self._level:
                    self.say(gauge(event.tokens, event.window), DIM)
                self._level = level
            case TextDelta() if self._terminal and not source.depth:
                self._stream(event.text)
            case ReasoningDelta() if self._terminal and not source.depth:
                self._think(event.text)
            case ToolProgress() if self._terminal:
                count = f"{event.done:g} of {event.total:g}" if event.done and event.total else ""
                self.status.words = f"{event.text} {count}"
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
        self.status.hidden = True
        try:
            yield
        finally:
            self._waiting, self.status.hidden = None, False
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
        self.status.words = ""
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

    def _think(self, text: str) -> None:
        if len(self._thought) > _WIDEST:  # Some models think in one endless line.
            text = text.replace(" ", "\n", 1)
        *ended, self._thought = (self._thought + text).split("\n")
        for row in filter(str.strip, ended):
            note(row, DIM)
        self.status.words = self._thought

    def _stream(self, text: str) -> None:
        from effectagent.coding.cli.markdown import Blocks

        self._think("\n")
        self._streamed += text
        self._blocks = self._blocks or Blocks()
        for block in self._blocks.feed(text):
            self.draw(block, sys.stdout if self._streams_answer else sys.stderr, "\n\n")
        self.status.words = self._blocks.partial.rpartition(" ")[0]

    def _end_reply(self) -> None:
        self._think("\n")
        if self._blocks:
            self.draw(self._blocks.rest, sys.stdout if self._streams_answer else sys.stderr)
        self._blocks = None

    def draw(self, text: str, file: TextIO, end: str = "\n") -> None:
        """As Markdown on a terminal, and as it is anywhere else."""
        if text.strip() and file.isatty():
            from effectagent.coding.cli.markdown import render

            output.write(render(text, file), file, end)
        elif text.strip():
            output.write(plain(text), file)

    def say(self, text: str, colour: str = DIM, source: Source = Source()) -> None:  # noqa: B008
        if source.depth:
            text = f"{'  ' * source.depth}[{line(source.agent, 30)}] {text}"
        else:
            self._end_reply()
        note(text, colour)

    def tell(self, text: str) -> None:
        """Show what a command of our own gave."""
        if isinstance(text, Diff):
            note_diff(text.replace("\r\n", "\n").rstrip("\n").split("\n"), "")
        elif text:
            note(text)

    def answer(self, text: str) -> None:
        """Put the answer on stdout, unless it has streamed there."""
        self._end_reply()
        if not self._streams_answer:
            output.write(plain(text), sys.stdout, "\n" * bool(text))
        elif self._streamed != text:
            self.draw(text, sys.stdout)
        self._streamed = ""
