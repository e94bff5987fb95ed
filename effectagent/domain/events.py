"""What a run reports as it goes.

A lasting event follows from the log, so any process can read it later, and it has a `position`.
A live event is heard only by listeners in the running process, and its `position` is 0.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from attrs import field, frozen

from effectagent.domain.agents import Answer
from effectagent.domain.errors import ModelError, RunError
from effectagent.domain.messages import Reply, Source, ToolCall, ToolResult
from effectagent.domain.questions import Question

Reason: TypeAlias = Literal["tokens", "messages", "refused", "manual", "strategy"]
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
    """Live: a request of `tokens` is about to go to a model whose window is `window`."""

    step: int
    tokens: int
    window: int


@frozen(slots=False)
class TextDelta(Event):
    """Live: part of a reply. If `Retrying` comes before `StepFinished`, it is void."""

    text: str


@frozen(slots=False)
class ReasoningDelta(Event):
    """Live: part of what the model thinks before it replies. `Retrying` voids it too."""

    text: str


@frozen(slots=False)
class StepFinished(Event):
    """The model's reply is stored."""

    reply: Reply


@frozen(slots=False)
class ToolStarted(Event):
    """A call is about to run. One that is refused does not start, but it does finish."""

    call: ToolCall


@frozen(slots=False)
class ToolProgress(Event):
    """Live: a running tool says how far it has come. It has `done` of `total`, if it counts."""

    call: ToolCall
    text: str = ""
    done: float | None = None
    total: float | None = None


@frozen(slots=False)
class ToolFinished(Event):
    """A call's result is stored. Every call gets exactly one."""

    call: ToolCall
    result: ToolResult


@frozen(slots=False)
class JobStarted(Event):
    """A command has started in the background, or with an `agent`, a subagent has."""

    id: str
    description: str
    agent: str = ""


@frozen(slots=False)
class JobFinished(Event):
    """A job's end is stored, which is at the run's next step. `detail` says more, in words."""

    id: str
    description: str
    status: JobStatus
    detail: str


@frozen(slots=False)
class QuestionAsked(Event):
    """A call waits for a person. The calls beside it may still be running."""

    question: Question


@frozen(slots=False)
class RunPaused(Event):
    """The run has stopped until its `questions`, which may be its subagents', are answered."""

    questions: tuple[Question, ...]


@frozen(slots=False)
class RunEnded(Event):
    """The run is over, with either an `answer` or an `error`."""

    answer: Answer | None = None
    error: RunError | None = None


@frozen(slots=False)
class Retrying(Event):
    """Live: a model call failed, and is made again in `seconds`."""

    error: ModelError
    attempt: int
    seconds: float


@frozen(slots=False)
class Pruned(Event):
    """Old tool output was hidden. `before` and `after` are the context's size in tokens."""

    reason: Reason
    before: int
    after: int
    results: int


@frozen(slots=False)
class Compacted(Event):
    """Old messages were replaced by a summary. The sizes are in tokens."""

    reason: Reason
    before: int
    after: int


@frozen(slots=False)
class SessionRewound(Event):
    """The session is again as it was at position `to`. A redo names a position that was rewound."""

    to: int


@frozen(slots=False)
class Warned(Event):
    """Something that the user should know, though the run goes on. Most warnings are live."""

    message: str
