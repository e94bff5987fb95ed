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

    Attributes:
        step: The number of this step in the run, counted from 1.
        tokens: The estimated size of the request.
        window: The most tokens that the model takes.
    """

    step: int
    tokens: int
    window: int


@frozen(slots=False)
class TextDelta(Event):
    """The model has written part of a reply. This event is live.

    If `Retrying` comes before `StepFinished`, discard the parts that you have had so far.

    Attributes:
        text: The new text alone.
    """

    text: str


@frozen(slots=False)
class ReasoningDelta(Event):
    """The model has written part of what it thinks before it replies. This event is live.

    Discard the parts on `Retrying`, as for `TextDelta`.

    Attributes:
        text: The new text alone.
    """

    text: str


@frozen(slots=False)
class StepFinished(Event):
    """The model's reply is stored.

    Attributes:
        reply: The whole reply, with its tool calls and its usage.
        draft: The reply is meant as the answer, but has yet to pass its checks. `RunEnded` or
            `DraftRejected` tells whether it did.
    """

    reply: Reply
    draft: bool = False


@frozen(slots=False)
class ToolStarted(Event):
    """A tool call is about to run. A call that is refused does not start, but it does finish.

    Attributes:
        call: The tool's name and its arguments.
    """

    call: ToolCall


@frozen(slots=False)
class ToolProgress(Event):
    """A running tool has said how far it has come. This event is live.

    Attributes:
        call: The call that is running.
        text: What the tool said.
        done: How much is done, if the tool counts its work.
        total: How much there is to do, if that is known.
    """

    call: ToolCall
    text: str = ""
    done: float | None = None
    total: float | None = None


@frozen(slots=False)
class ToolFinished(Event):
    """A call's result is stored. Every call gets exactly one.

    Attributes:
        call: The call that has finished.
        result: What it gave. `result.is_error` tells whether it failed or was refused.
    """

    call: ToolCall
    result: ToolResult


@frozen(slots=False)
class JobStarted(Event):
    """A command or a subagent has started in the background.

    Attributes:
        id: What the model calls the job.
        description: What the job does.
        agent: The subagent's name. It is empty for a command.
    """

    id: str
    description: str
    agent: str = ""


@frozen(slots=False)
class JobFinished(Event):
    """A background job has ended. The run stores this at its next step.

    Attributes:
        id: The id that `JobStarted` gave.
        description: What the job did.
        status: "done", "failed", "stopped", or "lost" for a command that a crash took with it.
        detail: More about how it ended, in words.
    """

    id: str
    description: str
    status: JobStatus
    detail: str


@frozen(slots=False)
class QuestionAsked(Event):
    """A call waits for a person. The calls beside it may still be running.

    Attributes:
        question: Pass it, or its `id`, to `Agent.decide`.
    """

    question: Question


@frozen(slots=False)
class RunPaused(Event):
    """The run has stopped until its questions are answered.

    Attributes:
        questions: All that it waits for. Its subagents' questions are among them.
    """

    questions: tuple[Question, ...]


@frozen(slots=False)
class RunEnded(Event):
    """The run is over. It has either an answer or an error.

    Attributes:
        answer: The answer, if the run succeeded.
        error: The reason, if the run failed.
    """

    answer: Answer | None = None
    error: RunError | None = None


@frozen(slots=False)
class Retrying(Event):
    """A model call has failed, and will be made again. This event is live.

    Attributes:
        error: Why the call failed.
        attempt: The number of this retry, counted from 1.
        seconds: How long the run waits first.
    """

    error: ModelError
    attempt: int
    seconds: float


@frozen(slots=False)
class Pruned(Event):
    """Old tool output was hidden from the model. The log still holds it.

    Attributes:
        reason: What called for it. The values are those of `Compacted.reason`.
        before: The size of the context before, in tokens.
        after: Its size now.
        results: How many results were hidden or clipped.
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
    """The session was taken back to an earlier state, or forward again by a redo.

    Attributes:
        to: The session is as it was at this position of its log.
    """

    to: int


@frozen(slots=False)
class StateChanged(Event):
    """A `State` has changed.

    Attributes:
        name: The name of the state.
        patch: The change, as JSON Patch. The first change of a state adds its whole value.
    """

    name: str
    patch: tuple[Mapping[str, Any], ...] = field(hash=False)


@frozen(slots=False)
class DraftRejected(Event):
    """A reply failed a check, so it is not the answer. Take back what you have shown of it.

    Attributes:
        reason: What the model is told.
    """

    reason: str


@frozen(slots=False)
class Warned(Event):
    """The user should know something, though the run goes on. Most warnings are live.

    Attributes:
        message: What to tell the user.
    """

    message: str
