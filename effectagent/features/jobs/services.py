"""What tools and shells call to start a job, and to pass on its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

from attrs import define, frozen

from effectagent.domain import Continue, Paused, RunError, StoreError, ToolError, Usage, View
from effectagent.domain.log import Entry, Reaped, Spawned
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


JOB = "job"  # The name of the built-in tool.
_LONGEST_NOTICE = 16_000  # Characters of a subagent's answer.


@frozen
class Ending:
    status: Literal["done", "failed", "stopped", "lost"]
    detail: str  # Completes "Job t1.1 ...".
    text: str = ""  # A subagent's last words.
    usage: Usage = Usage()


STOPPED = Ending("stopped", "was stopped")
LOST = Ending(
    "lost",
    "was lost, since the program that ran it has ended. It may or may not have finished, and "
    "after a crash it may still be running",
)


def reaping(view: View, job: Spawned, ending: Ending, *, notice: bool = True) -> dict[str, Entry]:
    """The entry for a job's end. The model needs no notice of what a call of its own will say."""
    text, room = ending.text, min(_LONGEST_NOTICE, view.window // 4)
    if len(text) > room:
        text = f'{text[:room]}\n[Read the rest with {JOB}(id="{job.id}").]'
    said = job.notice(ending.detail, text) * notice
    entry = Reaped(job.key, ending.status, ending.detail, said, ending.usage)
    return {f"reaped{job.key}-{view.length}": entry}
