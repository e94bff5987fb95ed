"""What a run reports as it goes. `source` tells a subagent's events from its parent's."""

from __future__ import annotations

from typing import Literal, TypeAlias

from attrs import frozen

from effectagent.domain.errors import ModelError
from effectagent.domain.messages import Reply, Source, ToolCall, ToolResult

Reason: TypeAlias = Literal["tokens", "messages", "refused", "manual"]


@frozen(slots=False)
class Event:
    source: Source


@frozen(slots=False)
class StepStarted(Event):
    step: int
    tokens: int
    window: int


@frozen(slots=False)
class TextDelta(Event):
    """Part of a reply. If `Retrying` comes before `StepFinished`, it is void."""

    text: str


@frozen(slots=False)
class StepFinished(Event):
    reply: Reply


@frozen(slots=False)
class ToolStarted(Event):
    call: ToolCall


@frozen(slots=False)
class ToolFinished(Event):
    call: ToolCall
    result: ToolResult


@frozen(slots=False)
class Retrying(Event):
    error: ModelError
    attempt: int
    seconds: float


@frozen(slots=False)
class Pruned(Event):
    reason: Reason
    before: int
    after: int
    results: int


@frozen(slots=False)
class Compacted(Event):
    reason: Reason
    before: int
    after: int


@frozen(slots=False)
class Warned(Event):
    message: str
