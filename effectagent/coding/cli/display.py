"""Showing a run as it goes: streamed and in colour on a terminal, plain lines in a pipe."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, TextIO

import anyio
from attrs import Factory, define

from effectagent import domain
from effectagent.coding.cli import calls, output
from effectagent.coding.cli.output import CYAN, DIM, RED, YELLOW, line, note, note_diff, plain
from effectagent.domain import Event, Source, ToolCall, ToolFinished, View
from effectagent.features.jobs.services import JOB, Tail
from effectagent.kernel import Interpreter, Layer, around, locally, provide
from effectagent.layers import on_event
from effectagent.services import ToolContext, ToolOutput, Tools

if TYPE_CHECKING:
    from effectagent.coding.cli.markdown import Blocks
    from effectagent.coding.cli.screen import Screen

_TAIL, _FAILED_TAIL, _DIFF = 5, 20, 20  # Lines that are shown.
_WIDEST = 500
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME = 0.1  # Seconds.
_ROWS = 4  # Of a running command's output.
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BAR = 20


def gauge(tokens: int, window: int) -> str:
    full = min(round(_BAR * tokens / window), _BAR)
    return f"context {'█' * full}{'░' * (_BAR - full)} {tokens:,} of {window:,} tokens"


def totals(view: View) -> str:
    cost = "" if view.usage.cost is None else f", ${view.usage.cost:.4f}"
    counts = {"step": view.steps, "compaction": view.compactions, "token": view.usage.total}
    return ", ".join(output.plural(n, name) for name, n in counts.items()) + cost


def _rows(text: str) -> list[str]:
    """A command's output as a terminal shows it: a progress bar draws its line again and again."""
    return [row.rstrip().rpartition("\r")[2] for row in _STYLE.sub("", text).rstrip().split("\n")]


@on_event
def warnings_shown(event: Event) -> None:
    """For a command that shows nothing else of a run."""
    if isinstance(event, domain.Warned):
        output.warn(line(event.message, 500))


@define
class Status:
    """Signs of life at the foot of the terminal: a spinner, the time, and the latest words."""

    words: str = ""  # What the model or a tool is saying.
    hidden: bool = False  # A question has the foot of the terminal.
    began: float = Factory(time.monotonic)
    _tails: dict[tuple[str, str], Tail] = Factory(dict)  # Of the calls that are running.
    _drawn: bool = False

    async def watch(self, inner: Tools, call: ToolCall, context: ToolContext) -> ToolOutput:
        """Lets us see what a command writes. A job has a watcher of its own, inside this one."""
        place = context.view.info.id, context.key
        watcher = provide(Tail).value(self._tails.setdefault(place, Tail()))
        try:
            return await locally(inner.run(call, context), watcher)
        finally:
            del self._tails[place]

    def rows(self, hint: str) -> list[str]:
        width, seconds = shutil.get_terminal_size().columns - 4, time.monotonic() - self.began
        written = next((t.unread for t in reversed(self._tails.values()) if t.unread.strip()), "")
        shown = _rows(written[-4000:])[-_ROWS:] if written else []
        rows = [f"  │ {plain(row).expandtabs()[:width]}" for row in shown]
        rows += filter(None, [line(self.words[-width:], width)])
        minutes = f"{seconds // 60:.0f} min " if seconds >= 60 else ""
        spinner = _SPINNER[int(seconds / _FRAME) % len(_SPINNER)]
        return [*rows, f"{spinner} {minutes}{int(seconds % 60)} s. {hint}."]

    def draw(self) -> None:
        """With wrapping off, and the cursor left at the first row, from where all can be erased."""
        if not self.hidden:
            rows = self.rows("Ctrl-C stops")
            dim = "" if os.environ.get("NO_COLOR") else "\x1b[2m"
            text, back = "\n".join(rows), "\x1b[A" * (len(rows) - 1)
            output.write(f"\x1b[?7l{dim}{text}\x1b[0m\x1b[?7h{back}\r", sys.stderr, "")
            self._drawn = True

    def erase(self) -> None:
        if self._drawn:
            self._drawn = False
            print("\r\x1b[J", end="", file=sys.stderr, flush=True)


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
        return Interpreter(on_event(self), *[around(Tools.run)(self.status.watch)] * self._terminal)

    async def ask(self, label: str) -> str | None:
        """One line, typed from now on. Ctrl-D gives None."""
        from effectagent.coding.cli.screen import Screen

        async with nullcontext(self.screen) if self.screen else Screen().open() as screen:
            return await screen.ask(label)

    async def tick(self) -> None:
        """Show signs of life until cancelled. With no prompt to show them, it draws them itself."""
        self.status.began, screen = time.monotonic(), self.screen
        with output.above(screen.refresh if screen else self.status.erase):
            while self._terminal and os.environ.get("TERM") != "dumb":
                (screen.refresh if screen else self.status.draw)()
                await anyio.sleep(_FRAME)

    def __call__(self, event: Event) -> None:
        source = event.source
        match event:
            case _ if self._waiting is not None:
                self._waiting.append(event)
            case domain.StepStarted() if not source.depth:
                self._streamed = ""
                level = _BAR * event.tokens // event.window
                if self._terminal and level != self._level:
                    self.say(gauge(event.tokens, event.window), DIM)
                self._level = level
            case domain.TextDelta() if self._terminal and not source.depth:
                self._stream(event.text)
            case domain.ReasoningDelta() if self._terminal and not source.depth:
                self._think(event.text)
            case domain.ToolProgress() if self._terminal:
                count = f"{event.done:g} of {event.total:g}" if event.done and event.total else ""
                self.status.words = f"{event.text} {count}"
            case domain.StepFinished() if not source.depth:
                self._end_reply()
            case domain.ToolStarted():
                self.say(f"> {calls.describe(event.call)}", CYAN, source)
            case domain.ToolFinished():
                self._finished(event)
            case domain.JobStarted():
                self.say(f"job {event.id} runs in the background", DIM, source)
            case domain.JobFinished():
                colour = RED if event.status in ("failed", "lost") else DIM
                said = f"job {event.id} ({line(event.description, 60)}) {line(event.detail, 200)}"
                self.say(said, colour, source)
            case domain.Pruned() | domain.Compacted():
                pruned = isinstance(event, domain.Pruned) and f"pruned {event.results} old results"
                said = f"{pruned or 'compacted'} ({output.REASONS[event.reason]})"
                self.say(f"{said}: {event.before:,} -> {event.after:,} tokens", YELLOW, source)
            case domain.Retrying() if self._terminal:  # In a pipe, the last error says it all.
                if not source.depth:
                    self._streamed, self._blocks = "", None
                said = f"retrying in {event.seconds:.1f} s: {line(str(event.error))}"
                self.say(said, DIM, source)
            case domain.Warned():
                self.say(f"warning: {line(event.message, 500)}", YELLOW, source)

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
        if denied := calls.is_denial(event.result):
            self.denied.append(event)
        rows = []
        if arguments.get("background") is True and not failed:
            return
        if ("command" in arguments or call.name == JOB) and not denied:
            rows, count = [row[:_WIDEST] for row in _rows(text)], _FAILED_TAIL if failed else _TAIL
            if len(rows) > count + 1:
                rows[:-count] = [f"… {len(rows) - count:,} lines above"]
            text = rows.pop() if failed else text
        elif calls.is_plan(arguments) and not failed:
            rows = text.split("\n")
        self.status.words = ""
        for row in rows:
            note(f"{indent}│ {row}", DIM)
        if failed:
            self.say(f"! {call.name}: {line(text, 200)}", RED, event.source)
        elif not seen and (diff := calls.stated(call)):
            more = [f"@@ {len(diff) - _DIFF:,} more lines"] if len(diff) > _DIFF else []
            note_diff([*(row[:_WIDEST] for row in diff[:_DIFF]), *more], indent)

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

    def answer(self, text: str) -> None:
        """Put the answer on stdout, unless it has streamed there."""
        self._end_reply()
        if not self._streams_answer:
            output.write(plain(text), sys.stdout, "\n" * bool(text))
        elif self._streamed != text:
            self.draw(text, sys.stdout)
        self._streamed = ""
