"""Signs of life at the foot of the terminal: a spinner, the time, and the latest words."""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from collections.abc import Callable

import anyio
from attrs import Factory, define, frozen

from effectagent.coding.cli import output
from effectagent.coding.cli.output import line, plain
from effectagent.domain import RunError, ToolCall, ToolError
from effectagent.features.jobs.services import Tail, Watcher
from effectagent.kernel import Do, Effect, Layer, around, locally, provide, succeed
from effectagent.services import ToolContext, ToolOutput, Tools

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME = 0.1  # Seconds.
_ROWS = 4  # Of a running command's output.
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def rows_of(text: str) -> list[str]:
    """A command's output as a terminal shows it: a progress bar draws its line again and again."""
    return [row.rstrip().rpartition("\r")[2] for row in _STYLE.sub("", text).rstrip().split("\n")]


@frozen
class _Watching:
    _tail: Tail

    def tail(self) -> Effect[Tail]:
        return succeed(self._tail)


@define
class Status:
    words: str = ""  # What the model or a tool is saying.
    hidden: bool = False  # A question has the foot of the terminal.
    _began: float = Factory(time.monotonic)
    _tails: dict[tuple[str, str], Tail] = Factory(dict)  # Of the calls that are running.
    _drawn: bool = False

    @property
    def layer(self) -> Layer:
        """Lets us see what a command writes. A job has a watcher of its own, inside this one."""

        @around(Tools.run)
        def watching(
            inner: Tools, call: ToolCall, context: ToolContext
        ) -> Do[ToolOutput, ToolError | RunError]:
            place = context.view.info.id, context.key
            watcher = _Watching(self._tails.setdefault(place, Tail()))
            try:
                return (
                    yield from locally(inner.run(call, context), provide(Watcher).value(watcher))
                )
            finally:
                del self._tails[place]

        return watching

    def rows(self, hint: str) -> list[str]:
        width, seconds = shutil.get_terminal_size().columns - 4, time.monotonic() - self._began
        written = next((t.unread for t in reversed(self._tails.values()) if t.unread.strip()), "")
        shown = rows_of(written[-4000:])[-_ROWS:] if written else []
        rows = [f"  │ {plain(row).expandtabs()[:width]}" for row in shown]
        rows += filter(None, [line(self.words[-width:], width)])
        minutes = f"{seconds // 60:.0f} min " if seconds >= 60 else ""
        spinner = _SPINNER[int(seconds / _FRAME) % len(_SPINNER)]
        return [*rows, f"{spinner} {minutes}{int(seconds % 60)} s. {hint}."]

    async def animate(self, refresh: Callable[[], None] | None) -> None:
        """Until cancelled. Without a prompt to `refresh`, it draws the rows itself."""
        self._began = time.monotonic()
        try:
            with output.above(self._erase):
                while True:
                    (refresh or self._draw)()
                    await anyio.sleep(_FRAME)
        finally:
            self._erase()
            if refresh:
                refresh()

    def _draw(self) -> None:
        """With wrapping off, and the cursor left at the first row, from where all can be erased."""
        if not self.hidden:
            rows = self.rows("Ctrl-C stops")
            dim = "" if os.environ.get("NO_COLOR") else "\x1b[2m"
            text, back = "\n".join(rows), "\x1b[A" * (len(rows) - 1)
            output.write(f"\x1b[?7l{dim}{text}\x1b[0m\x1b[?7h{back}\r", sys.stderr, "")
            self._drawn = True

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = False
            print("\r\x1b[J", end="", file=sys.stderr, flush=True)
