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
    """A language model. The `providers` layer gives the real ones, and `ScriptedModel` a double.

    Laws:

    - `complete` makes one attempt. Retrying is the job of a layer.
    - A failure is a `ModelError` of the right `kind`, with a message of one line.
    - A request that is too long fails with `ContextOverflow`, so that the loop can compact.
    - Any `TextDelta` events add up to the reply's text, and tool calls keep their order.
    - `info` asks the model for no reply.

    `effectagent.testing.contracts.ModelContract` tests an implementation against these laws.
    """

    def info(self, model: str) -> Effect[ModelInfo, ModelError]:
        """Say what is known of the model with this name, such as its window."""

    def complete(self, request: ModelRequest) -> Effect[Reply, ModelError]:
        """Make one attempt at a whole reply. Text may go to `Events` as it arrives."""


class Tokens(Protocol):
    """Counts tokens. Replace it to use a model's own tokenizer in place of the estimate.

    Laws:

    - The count may be too high, but should not be too low. A low count lets a request grow until
      the provider refuses it.
    """

    def estimate(self, text: str) -> Effect[int]:
        """Say how many tokens `text` takes."""


class Events(Protocol):
    """Hears what happens in a run. To add a listener, use the `on_event` layer.

    Laws:

    - `emit` has no expected failure.
    - The run waits for `emit`, so it should be quick.
    """

    def emit(self, event: Event) -> Effect[None]:
        """Report something that happened."""


class Approval(Protocol):
    """Answers a run's questions for the user. The `approvals` layer makes one from a function.

    Laws:

    - It is never asked about a call that the rules deny.
    - Its answer is stored before it takes effect.
    - After "pause", the question stays open until `Agent.decide` answers it or a new prompt closes
      it.
    """

    def ask(self, question: Question) -> Effect[Ruling | Literal["pause"]]:
        """Answer for the user, or give "pause" to stop the run until someone does.

        A question that has a `schema` takes `Supply` or a refusal. A plain yes leaves it open.
        """


class Sessions(Protocol):
    """Reads and writes sessions as `View` values. The default keeps their logs in the `Store`.

    Laws:

    - A view follows from the session's log, and from nothing else.
    - `append` stores all of its entries or none. Repeating it with the same ids changes nothing.
    - A session has one writer at a time. A second `claim` fails with `SessionBusy`.
    - A fork leaves the original as it was.
    """

    def create(
        self, session: str | None = None, *, title: str = "", parent: SessionInfo | None = None
    ) -> Effect[str, StoreError]:
        """Give the id of a new session. If `session` is named and exists, leave it as it is."""

    def view(self, session: str) -> Effect[View, StoreError]:
        """Give the session as it is now, with whatever other processes have added."""

    def append(self, session: str, entries: Mapping[str, Entry]) -> Effect[View, StoreError]:
        """Add entries under their ids, and give the new view. An id that is taken is skipped."""

    def claim(self, session: str, *, force: bool = False) -> Effect[None, StoreError]:
        """Become the session's one writer. With `force`, even if another is alive."""

    def release(self, session: str) -> Effect[None]:
        """Stop being the session's writer."""

    def fork(self, session: str) -> Effect[str, StoreError]:
        """Copy a session, with its subagents' sessions, and give the copy's id."""

    def prune(self, older_than: float, *, dry_run: bool = False) -> Effect[list[str], StoreError]:
        """Delete the finished sessions that have been idle for `older_than` seconds.

        It gives their ids. With `dry_run`, it gives the ids and deletes nothing.
        """


class Compaction(Protocol):
    """Keeps a session inside the model's window. The default is `Summarizing`.

    Before a request, the loop asks `is_overflow`. If the answer is yes, it tries `prune`. If that
    is not enough, it calls `create` and then `process`. You can replace each method alone.

    Laws:

    - The history stays valid to send, and keeps the message that the agent is working on.
    - A summary is text, is not empty, and fits the window.
    - Nothing is removed from the log, and `create` only appends a marker.
    - A second `prune` straight after the first changes nothing.
    - A crash at any point leaves a session that can be resumed.

    The loop enforces the first two, and fails with `GuaranteeBroken`.
    `effectagent.testing.contracts.CompactionContract` tests a strategy against all of them.
    """

    def is_overflow(self, view: View) -> Effect[bool]:
        """Say whether the context must shrink before the next request."""

    def prune(self, session: str) -> Effect[Pruned, StoreError]:
        """Hide old tool output, with no model call."""

    def create(
        self, session: str, *, auto: bool, overflow: bool = False, focus: str = ""
    ) -> Effect[None, StoreError]:
        """Store a marker that a compaction is due, so that a crash does not lose it.

        Args:
            auto: The loop asks for it, and not a person.
            overflow: The provider has refused a request as too long.
            focus: What the summary should care about most.
        """

    def process(self, session: str) -> Effect[Literal["continue", "stop"], RunError]:
        """Carry out the compaction that is due.

        Give "continue" if the run has more to do, and "stop" if it already has its answer. A "stop"
        in the middle of a run ends it with a `CompactionError`.
        """


class SystemPrompt(Protocol):
    """Writes the system prompt.

    Laws:

    - The same inputs should give the same text. Any change costs the provider's whole cache.
    - The prompt must leave room in the window. If it does not, the run fails with `TooLarge`.
    """

    def build(
        self, view: View, tools: Sequence[ToolSpec], window: int
    ) -> Effect[dict[str, str], StoreError]:
        """Give the parts of the system prompt by name, in order, with the empty ones left out."""


class Loop(Protocol):
    """The agent's loop. Wrap `run` to act around each run, or `step` to act around each step.

    Laws:

    - What a step does next follows from the log. So any process can take the next step.
    - A call that is not safe to repeat is marked in the log before it runs, and never runs twice.
    - `run` releases the session however it ends.

    A loop of your own must judge calls, mask their results and contain their errors itself.
    """

    def step(self, session: str) -> Effect[Continue | Paused | Done, RunError]:
        """Do the next thing that the log calls for. The caller must have claimed the session."""

    def run(self, session: str, opening: Opening | None = None) -> Effect[Answer, RunError]:
        """Claim the session, append the entries that `opening` gives, and step to the end."""


class Opening(Protocol):
    """A function that says how a run begins. `Loop.run` takes one, and a hook passes it on."""

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        """Give the entries that start or continue a run, by id."""


class Tasks(Protocol):
    """Runs subagents, each in a session of its own. The built-in `task` tool calls it.

    Laws:

    - `create` with the same `key` gives the same child and changes nothing. That is how a `task`
      call finds its child again after a crash or a pause.
    - A child's permission rules can only narrow its parent's.
    """

    def create(
        self, parent: View, key: str, agent: str, prompt: str, child: str | None = None
    ) -> Effect[str, ToolError | StoreError]:
        """Give `prompt` to a new child, or to the existing `child`, and give that session's id.

        Args:
            parent: The session that delegates.
            key: The place of the call in that session.
            agent: The name of the subagent.
        """

    def process(self, child: str) -> Effect[Answer, RunError]:
        """Run the child to its end."""


class Remote(Protocol):
    """Calls agents that run on other servers. The `remote_agents` layer does so over A2A.

    Laws:

    - A failure is a `ToolError`. The model is told, and the run goes on.
    - Calls with the same `conversation` continue one conversation.
    """

    def call(self, agent: AgentSpec, prompt: str, conversation: str) -> Effect[str, ToolError]:
        """Send `prompt` to the agent at `agent.url`, and give its answer."""
