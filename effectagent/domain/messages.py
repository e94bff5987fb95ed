"""What a model is sent and what it answers, in one form for every provider."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from attrs import field, frozen


def clean(text: str) -> str:
    """Replace lone surrogates, which no store or provider takes."""
    if str.isascii(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _base64(data: str | bytes) -> str:
    return b64encode(data).decode() if isinstance(data, bytes) else data


@frozen
class Image:
    """A picture or, with the media type `application/pdf`, a document."""

    media_type: str
    data: str = field(repr=False, converter=_base64)  # The file's bytes, or their base64.


@frozen
class UserMessage:
    text: str = field(converter=clean)
    images: tuple[Image, ...] = ()


@frozen
class ToolCall:
    id: str = field(converter=clean)
    name: str = field(converter=clean)
    arguments: str = field(default="{}", converter=clean)  # JSON, as the model wrote it


@frozen
class Reasoning:
    """Opaque data that goes back only to the provider that made it."""

    provider: str
    data: str = field(repr=False, converter=clean)


@frozen
class AssistantMessage:
    text: str = field(default="", converter=clean)
    calls: tuple[ToolCall, ...] = ()
    reasoning: Reasoning | None = None


@frozen
class ToolResult:
    call_id: str
    name: str
    text: str = field(converter=clean)
    is_error: bool = False
    images: tuple[Image, ...] = ()


Message: TypeAlias = UserMessage | AssistantMessage | ToolResult


@frozen
class Usage:
    """Token counts that never overlap: `input` leaves out what was read from or put in a cache."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None  # US dollars. None is unknown, which is not free.

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def __add__(self, other: Usage) -> Usage:
        if other.cost is None and not other.total:
            return self
        if self.cost is None and not self.total:
            return other
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )


NO_USAGE = Usage()


@frozen
class Reply:
    """A model's whole answer to one request.

    Its calls run only if `finish` is "stop". "length" means that it was cut short, "refusal" that
    the model or a filter stopped it, and "malformed" that its call could not be read.
    `reason` is what the provider said of such an ending, or of one that is not known.
    """

    message: AssistantMessage
    usage: Usage = NO_USAGE
    finish: Literal["stop", "length", "refusal", "malformed"] = "stop"
    reason: str = field(default="", converter=clean)


@frozen
class ToolSpec:
    """What the model is told of a tool, and how the loop may treat it."""

    name: str
    description: str
    parameters: Mapping[str, Any] = field(hash=False)  # JSON Schema
    concurrent: bool = True  # May run beside other calls.
    repeatable: bool = False  # May run again when a crash left its outcome unknown.
    polling: bool = False  # The same call with the same result is no sign of a stuck model.
    guarded: bool = False  # Whether a call is allowed depends on its arguments.
    read_only: bool = False  # Changes nothing outside the session.
    delegates: bool = False  # Hands its work to a subagent, whose pauses are the run's own.
    deferrable: bool = False  # Among too many tools, it is held back until a search finds it.
    local: bool = False  # Works in the workspace, so the model must be told where that is.


@frozen
class Source:
    """Which agent a request or an event comes from."""

    session: str = ""
    root: str = ""  # The session that the user started.
    agent: str = ""
    depth: int = 0


@frozen(slots=False)
class ModelRequest:
    model: str
    system: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...] = ()
    allow_calls: bool = True  # When false the tools are still sent, which keeps caches warm.
    temperature: float | None = None
    top_p: float | None = None
    room: int | None = None  # Tokens that the window has left for the reply.
    purpose: Literal["turn", "summary", "memory"] = "turn"
    source: Source = Source()
    # The JSON Schema of the final answer. A model that cannot be held to one ignores it.
    output_schema: Mapping[str, Any] | None = field(default=None, hash=False)


@frozen
class ModelInfo:
    """What is known of a model before it is called."""

    window: int  # The most input tokens that the model takes.
    warning: str = ""  # Why that may be wrong.
    # The most tools that one request may offer, if there is a limit.
    max_tools: int | None = field(default=None, eq=False)
    # Whether it can be held to `ModelRequest.output_schema`, also when it has tools.
    structured_output: bool = field(default=False, eq=False)
