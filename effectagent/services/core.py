"""The services that the loop is made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from effectagent.domain import (
    AgentSpec,
    Answer,
    Continue,
    Done,
    Event,
    ModelError,
    ModelInfo,
    ModelRequest,
    Paused,
    Pruned,
    Question,
    Reply,
    Ruling,
    RunError,
    SessionInfo,
    StoreError,
    ToolError,
    ToolSpec,
    View,
)
from effectagent.domain.log import Entry
from effectagent.kernel import Effect


class Model(Protocol):
    def info(self, model: str) -> Effect[ModelInfo, ModelError]:
        """What is known of the model with this name."""

    def complete(self, request: ModelRequest) -> Effect[Reply, ModelError]:
        """Make one attempt at a whole reply. Text may go to `Events` as it arrives."""


class Tokens(Protocol):
    def estimate(self, text: str) -> Effect[int]:
        """How many tokens `text` takes. Too many is safe; too few is not."""


class Events(Protocol):
    def emit(self, event: Event) -> Effect[None]:
        """Report something that happened."""


class Approval(Protocol):
    def ask(self, question: Question) -> Effect[Ruling | Literal["pause"]]:
        """Answer for the user, or pause the run until someone does.

        A question with a `schema` takes `Supply` or a refusal. A mere yes leaves it open.
        """


class Sessions(Protocol):
    """Logs, and what each amounts to."""

    def create(
        self,
        session: str | None = None,
        *,
        title: str = "",
        parent: SessionInfo | None = None,
    ) -> Effect[str, StoreError]:
        """Give the id of a new session. If `session` is named and exists, leave it as it is."""

    def view(self, session: str) -> Effect[View, StoreError]:
        """The session as it is now, with whatever other processes have added."""

    def append(self, session: str, entries: Mapping[str, Entry]) -> Effect[View, StoreError]:
        """Add entries by id, all or none. An id that the log already has is skipped."""

    def claim(self, session: str, *, force: bool = False) -> Effect[None, StoreError]:
        """Become the session's one writer. With `force`, even if another is alive."""

    def release(self, session: str) -> Effect[None]:
        """Stop being its writer."""

    def fork(self, session: str) -> Effect[str, StoreError]:
        """Copy a session, with its subagents' sessions, and give the copy's id."""

    def prune(self, older_than: float, *, dry_run: bool = False) -> Effect[list[str], StoreError]:
        """Delete finished sessions that have been idle for this many seconds. Gives their ids."""


class Compaction(Protocol):
    """Keeps a session inside its window."""

    def is_overflow(self, view: View) -> Effect[bool]:
        """Whether the context must shrink before the next request."""

    def prune(self, session: str) -> Effect[Pruned, StoreError]:
        """Hide old tool output, with no model call."""

    def create(
        self, session: str, *, auto: bool, overflow: bool = False, focus: str = ""
    ) -> Effect[None, StoreError]:
        """Store a marker that a compaction is due."""

    def process(self, session: str) -> Effect[Literal["continue", "stop"], RunError]:
        """Carry out the compaction that is due."""


class SystemPrompt(Protocol):
    def build(
        self, view: View, tools: Sequence[ToolSpec], window: int
    ) -> Effect[dict[str, str], StoreError]:
        """The parts of the system prompt by name, in order, with the empty ones left out."""


class Loop(Protocol):
    def step(self, session: str) -> Effect[Continue | Paused | Done, RunError]:
        """Do the next thing that the log calls for. The caller holds the session."""

    def run(self, session: str, opening: Opening | None = None) -> Effect[Answer, RunError]:
        """Hold the session, append what `opening` makes of it, and step until it ends."""


class Opening(Protocol):
    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        """The entries that start or continue a run."""


class Tasks(Protocol):
    """Subagents, each in a session of its own."""

    def create(
        self, parent: View, key: str, agent: str, prompt: str, child: str | None = None
    ) -> Effect[str, ToolError | StoreError]:
        """Give `prompt` to a new child, or to `child`. The same `key` again changes nothing."""

    def process(self, child: str) -> Effect[Answer, RunError]:
        """Run the child to its end."""


class Remote(Protocol):
    def call(self, agent: AgentSpec, prompt: str, conversation: str) -> Effect[str, ToolError]:
        """Ask the agent at `agent.url`. The same `conversation` continues an earlier call."""
