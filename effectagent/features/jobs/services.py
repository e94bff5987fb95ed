"""What tools and shells call to start a job, to pass on its output, and to say how it ended."""

from __future__ import annotations

from typing import Literal, Protocol, TypeAlias

from attrs import define, frozen

from effectagent.domain import RunError, ToolError, Usage
from effectagent.domain.log import Spawned
from effectagent.kernel import Effect
from effectagent.services import Background, Exit, ToolContext, ToolOutput

Action: TypeAlias = Literal["read", "wait", "stop"]
Output: TypeAlias = Effect[ToolOutput, ToolError | RunError]
Command: TypeAlias = Effect[Exit, ToolError]
Creation: TypeAlias = Effect[str, ToolError | RunError]
JOB, STARTERS = "job", ("bash", "task")  # The names of the built-in tools.
MAX_UNREAD = 200_000  # Characters.


def label(text: str) -> str:
    return " ".join(text[:2000].split())[:200]


@frozen
class Ending:
    status: Literal["done", "failed", "stopped", "lost"]
    detail: str  # Completes "Job t1.1 ...".
    text: str = ""  # A subagent's last words.
    usage: Usage = Usage()


STOPPED = Ending("stopped", "was stopped")


class Jobs(Background, Protocol):
    def command(
        self, context: ToolContext, job: Spawned, work: Command, writes: tuple[str, ...]
    ) -> Output:
        """Start `work`, which calls the shell, as a job. It is known to write to `writes`."""

    def subagent(self, context: ToolContext, job: Spawned, create: Creation) -> Output:
        """Make a child with `create`, and start it as a job. The same job again changes nothing."""

    def act(self, session: str, id: str, action: Action, seconds: float) -> Output:
        """What the tool `job` does. With no `id`, it lists the jobs."""

    def release(self, session: str, then: Effect[None]) -> Effect[None]:
        """Cancel the session's subagents, and `then` do that. Its next step starts them again."""


@define
class Tail:
    """What a command has written that the model has not read. The newest is kept.

    It is provided around `Shell.run`, so a job passes every layer that a command passes.
    """

    unread: str = ""
    dropped: int = 0
    written: str = ""  # The shell's own `Exit.output`, all of which has been here already.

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
