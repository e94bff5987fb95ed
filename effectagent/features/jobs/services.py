"""What tools and shells call to start a job, and to pass on its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

from attrs import define

from effectagent.domain import Continue, Paused, RunError, StoreError, ToolError, View
from effectagent.domain.log import Spawned
from effectagent.kernel import Effect, succeed
from effectagent.services import Exit, ToolContext, ToolOutput

Action: TypeAlias = Literal["read", "wait", "stop"]
MAX_UNREAD = 200_000  # Characters.
_LABEL = 200
STARTERS = ("bash", "task")
SUMMARY = "Read a background job's new output, wait for it, or stop it. No id lists them."


def label(text: str) -> str:
    return " ".join(text[: 10 * _LABEL].split())[:_LABEL]


class Jobs(Protocol):
    """It is also the `Background`."""

    def command(
        self,
        context: ToolContext,
        job: Spawned,
        work: Effect[Exit, ToolError],
        writes: tuple[str, ...],
    ) -> Effect[ToolOutput, ToolError | RunError]:
        """Start `work`, which calls the shell, as a job. It is known to write to `writes`."""

    def subagent(
        self, context: ToolContext, job: Spawned, create: Effect[str, ToolError | StoreError]
    ) -> Effect[ToolOutput, ToolError | RunError]:
        """Make a child with `create`, and start it as a job. The same job again changes nothing."""

    def act(
        self, session: str, id: str, action: Action, seconds: float
    ) -> Effect[ToolOutput, ToolError | RunError]:
        """What the tool `job` does. With no `id`, it lists the jobs."""

    def tend(self, view: View) -> Effect[Continue | Paused | None, RunError]: ...

    def rest(self, view: View, pauses: Sequence[Paused]) -> Effect[Sequence[Paused], RunError]: ...

    def sweep(self, root: str) -> Effect[None, StoreError]: ...

    def release(self, session: str, then: Effect[None]) -> Effect[None]:
        """Cancel the session's subagents, and `then` do that. Its next step starts them again."""


@define
class Tail:
    """What a command has written that the model has not read. The newest is kept."""

    unread: str = ""
    dropped: int = 0
    written: str = ""  # The shell's own `Exit.output`, all of which has been here already.

    def tail(self) -> Effect[Tail]:
        """It is its own `Watcher`."""
        return succeed(self)

    def add(self, text: str) -> None:
        self.dropped += max(len(self.unread) + len(text) - MAX_UNREAD, 0)
        self.unread = (self.unread + text)[-MAX_UNREAD:]

    def close(self, ended: Exit) -> None:
        """Add what has not come in parts: a layer's notes, or all that a plainer shell gives."""
        if ended.output != self.written:
            self.add(ended.output.removeprefix(self.written.rstrip("\n")))
        self.written = ""

    def take(self) -> str:
        gap = f"[{self.dropped:,} earlier characters were dropped.]\n" if self.dropped else ""
        text, self.unread, self.dropped = gap + self.unread, "", 0
        return text


class Watcher(Protocol):
    """Provided around a job's `Shell.run`. So a job passes every layer that a command passes."""

    def tail(self) -> Effect[Tail]:
        """Where the shell may put the output as it comes."""
