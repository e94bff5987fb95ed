"""What a run reports as it goes.

A lasting event follows from the log, so any process can read it later, and it has a `position`.
A live event is heard only by listeners in the running process, and its `position` is 0.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from effectagent.domain.agents import Answer
from effectagent.domain.errors import ModelError, RunError
from effectagent.domain.messages import Reply, Source, ToolCall, ToolResult
from effectagent.domain.questions import Question

Reason: TypeAlias = Literal["tokens", "messages", "refused", "manual", "strategy"]
"""Why a context shrinks: a trigger, a provider's refusal, a person, or the strategy's own rule."""
JobStatus: TypeAlias = Literal["done", "failed", "stopped", "lost"]


@frozen(slots=False)
class Event:
    """The base of all events.

    Attributes:
        source: Which agent it comes from. This tells a subagent's events from its parent's.
        position: The place in that agent's log of the entry that it follows from, counted from 1.
        cursor: Set by `Runtime.events`. Pass it there as `after` to go on from this event.
    """

    source: Source
    position: int = field(default=0, kw_only=True, eq=False)
    cursor: str = field(default="", kw_only=True, eq=False)


@frozen(slots=False)
class StepStarted(Event):
    """A request is about to go to the model. This event is live.

    `step` counts from 1 in each run. `tokens` is the request's estimated size, and `window` the
    most that the model takes.
    """

    step: int
    tokens: int
    window: int


@frozen(slots=False)
class TextDelta(Event):
    """The model has added `text` to its reply. This event is live.

    If `Retrying` comes before `StepFinished`, discard the parts that you have had so far.
    """

    text: str


@frozen(slots=False)
class ReasoningDelta(Event):
    """The model has added `text` to what it thinks before it replies. This event is live.

    Discard the parts on `Retrying`, as for `TextDelta`.
    """

    text: str


@frozen(slots=False)
class StepFinished(Event):
    """The model's whole `reply` is stored.

    If it is a `draft`, it is meant as the answer, but has yet to pass its checks. `RunEnded` or
    `DraftRejected` tells whether it did.
    """

    reply: Reply
    draft: bool = False


@frozen(slots=False)
class ToolStarted(Event):
    """A tool `call` is about to run. A call that is refused does not start, but it does finish."""

    call: ToolCall


@frozen(slots=False)
class ToolProgress(Event):
    """A running `call` has said, in `text`, how far it has come. This event is live.

    A tool that counts its work also gives how much is `done`, and the `total` if it knows that.
    """

    call: ToolCall
    text: str = ""
    done: float | None = None
    total: float | None = None


@frozen(slots=False)
class ToolFinished(Event):
    """The `result` of a `call` is stored. Every call gets one, also if it fails or is refused."""

    call: ToolCall
    result: ToolResult


@frozen(slots=False)
class JobStarted(Event):
    """A job with this `description` has started in the background. The model knows it by `id`.

    `agent` is the subagent that does it, and is empty for a command.
    """

    id: str
    description: str
    agent: str = ""


@frozen(slots=False)
class JobFinished(Event):
    """The job with this `id` and `description` has ended. The run stores this at its next step.

    The `status` "lost" is for a command that a crash took with it. `detail` says more, in words.
    """

    id: str
    description: str
    status: JobStatus
    detail: str


@frozen(slots=False)
class QuestionAsked(Event):
    """A call waits for a person, though the calls beside it may still be running.

    Pass the `question`, or its id, to `Agent.decide`.
    """

    question: Question


@frozen(slots=False)
class RunPaused(Event):
    """The run has stopped until these `questions`, its subagents' among them, are answered."""

    questions: tuple[Question, ...]


@frozen(slots=False)
class RunEnded(Event):
    """The run is over. It has either an `answer` or an `error`."""

    answer: Answer | None = None
    error: RunError | None = None


@frozen(slots=False)
class Retrying(Event):
    """A model call has failed with `error`, and is made again in `seconds`. This event is live.

    `attempt` is the number of this retry, counted from 1.
    """

    error: ModelError
    attempt: int
    seconds: float


@frozen(slots=False)
class Pruned(Event):
    """So many old `results` were hidden from the model, or clipped. The log still holds them.

    `reason`, `before` and `after` are as in `Compacted`.
    """

    reason: Reason
    before: int
    after: int
    results: int


@frozen(slots=False)
class Compacted(Event):
    """Old messages were replaced by a summary. The log still holds them.

    Attributes:
        reason: "tokens" or "messages" if that trigger was reached, "refused" if the provider found
            a request too long, "manual" if someone asked, or "strategy" if your own `is_overflow`
            said so.
        before: The size of the context before, in tokens.
        after: Its size now.
    """

    reason: Reason
    before: int
    after: int


@frozen(slots=False)
class SessionRewound(Event):
    """A rewind or a redo has put the session back `to` this position of its log."""

    to: int


@frozen(slots=False)
class StateChanged(Event):
    """The `State` with this `name` has changed by a `patch`, which is JSON Patch.

    The first change of a state adds its whole value.
    """

    name: str
    patch: tuple[Mapping[str, Any], ...] = field(hash=False)


@frozen(slots=False)
class DraftRejected(Event):
    """A reply failed a check, and the model is told the `reason`. Take back what you showed."""

    reason: str


@frozen(slots=False)
class Warned(Event):
    """The user should be told this `message`, though the run goes on. Most warnings are live."""

    message: str
