"""What a recording holds. The fields of `Exchange` and `Sent` are its stored format."""

from __future__ import annotations

from itertools import takewhile
from typing import Literal, TypeAlias

from attrs import frozen

from effectagent.domain import (
    Access,
    Instructions,
    Message,
    ModelInfo,
    ModelRequest,
    Reply,
    Ruling,
    RunError,
    ToolError,
    ToolSpec,
)
from effectagent.domain.log import Changed, Entry
from effectagent.services import ToolOutput

FORMAT = 2  # Format 1 lacks sessions, steps and calls that were cut short.
Kind: TypeAlias = Literal[
    "version", "session", "info", "reply", "accesses", "output", "decision", "step", "tools",
    "instructions", "job",
]  # fmt: skip
_SETTINGS = ("model", "system", "tools", "allow_calls", "temperature", "top_p")


@frozen
class Sent:
    """A request, as its difference from the one before it, so that a tape grows in step."""

    shared: int  # How many of the earlier request's messages it starts with.
    messages: tuple[Message, ...]
    model: str
    system: str | None = None  # None is as before.
    tools: tuple[ToolSpec, ...] | None = None
    allow_calls: bool = True
    temperature: float | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, request: ModelRequest, before: ModelRequest | None) -> Sent:
        pairs = zip(request.messages, before.messages if before else (), strict=False)
        shared = sum(takewhile(bool, (new is old or new == old for new, old in pairs)))
        given = {name: getattr(request, name) for name in _SETTINGS}
        given |= {k: None for k in ("system", "tools") if given[k] == getattr(before, k, None)}
        return cls(shared, tuple(request.messages[shared:]), **given)

    def after(self, before: ModelRequest | None) -> ModelRequest:
        before = before or ModelRequest("", "", ())
        given = {name: getattr(self, name) for name in _SETTINGS}
        given |= {k: getattr(before, k) for k in ("system", "tools") if given[k] is None}
        return ModelRequest(messages=(*before.messages[: self.shared], *self.messages), **given)


@frozen
class Exchange:
    """One call and its outcome. `kind` names the field that holds a success.

    The first of a recording is no call: its `at` is the version of effectagent that made it.
    """

    kind: Kind
    at: str  # Which agent made it, and which of its calls it was.
    request: Sent | None = None
    info: ModelInfo | None = None
    reply: Reply | None = None
    accesses: tuple[Access, ...] | None = None
    output: ToolOutput | None = None
    decision: Ruling | Literal["pause"] | None = None
    tools: tuple[ToolSpec, ...] | None = None  # Of MCP servers, as are the instructions.
    instructions: tuple[Instructions, ...] | None = None
    job: tuple[Entry, ...] | None = None  # The start or the end of a background job.
    error: RunError | ToolError | None = None
    step: str | None = None  # Its result, as JSON.
    given: str | None = None  # A step's arguments, or a session's first message.
    place: str | None = None  # Where in the program a session was made.
    task: str | None = None  # Which of the user's asyncio tasks made it.
    raised: str | None = None  # What a step raised.
    cut: float | None = None  # The seconds after which the call was cancelled, as in a race.
    # What it did to each session's states. `seen` is each change's position in that log.
    changes: tuple[tuple[str, Changed], ...] | None = None
