"""What a run reports as it goes. `source` tells a subagent's events from its parent's."""

from __future__ import annotations

from typing import Literal, TypeAlias

from attrs import frozen

from effectagent.domain.errors import ModelError
from effectagent.domain.messages import Reply, Source, ToolCall, ToolResult

Reason: TypeAlias = Literal["tokens", "messages", "refused", "manual"]


@frozen
class Event:
    source: Source


@frozen
class StepStarted(Event):
    step: int
    tokens: int
    window: int


@frozen
class TextDelta(Event):
    """Part of a reply. If `Retrying` comes before `StepFinished`, it is void."""

    text: str


@frozen
class StepFinished(Event):
    reply: Reply


@frozen
class ToolStarted(Event):
    call: ToolCall


@frozen
class ToolFinished(Event):
    call: ToolCall
    result: ToolResult


@frozen
class Retrying(Event):
    error: ModelError
    attempt: int
    seconds: float


@frozen
class Pruned(Event):
    reason: Reason
    before: int
    after: int
    results: int


@frozen
class Compacted(Event):
    reason: Reason
    before: int
    after: int


@frozen
class Warned(Event):
    message: str
