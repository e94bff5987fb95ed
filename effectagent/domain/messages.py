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
    try:  # In pieces, since a copy of a huge result would cost several times its size.
        for start in range(0, len(text), 1 << 16):
            text[start : start + (1 << 16)].encode("utf-16")
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _base64(data: str | bytes) -> str:
    return b64encode(data).decode() if isinstance(data, bytes) else data


@frozen
class Image:
    """A picture or a PDF for the model, of a `media_type` such as "image/png".

    You may give the `data` as bytes or as base64, and it is kept as base64.
    """

    media_type: str
    data: str = field(repr=False, converter=_base64)


@frozen
class UserMessage:
    """A message from the user's side: its `text`, and its `images`, which may be PDFs too."""

    text: str = field(converter=clean)
    images: tuple[Image, ...] = ()


@frozen
class ToolCall:
    """The model's request to run the tool with this `name`. The `id` ties it to its result.

    The `arguments` are a JSON object as text, as the model wrote it.
    """

    id: str = field(converter=clean)
    name: str = field(converter=clean)
    arguments: str = field(default="{}", converter=clean)


@frozen
class Reasoning:
    """What a model thought before it replied. It goes back only to the `provider` that made it.

    The `data` is in that provider's own form, so do not rely on its contents.
    """

    provider: str
    data: str = field(repr=False, converter=clean)


@frozen
class Citation:
    """A source that the provider names for the text of a reply from `start` to `end`.

    `url` is the address of a web page, or the id of a file. The `title` may be empty.
    """

    url: str = field(converter=clean)
    title: str = field(default="", converter=clean)
    start: int = 0
    end: int = 0


@frozen
class AssistantMessage:
    """A message from the model.

    Attributes:
        text: What it says. It may be empty if there are calls.
        calls: The tools that the model wants to run.
        reasoning: What the model thought first, and what the provider's own tools did.
        citations: The sources of the text.
    """

    text: str = field(default="", converter=clean)
    calls: tuple[ToolCall, ...] = ()
    reasoning: Reasoning | None = None
    citations: tuple[Citation, ...] = ()


@frozen
class ToolResult:
    """What the model is told after a tool call.

    Attributes:
        call_id: The id of the call.
        name: The tool's name.
        text: What the tool gave, or why it failed.
        is_error: The call failed or was refused.
        images: The pictures that the tool gave.
    """

    call_id: str
    name: str
    text: str = field(converter=clean)
    is_error: bool = False
    images: tuple[Image, ...] = ()


CAUTION = "Check before you repeat it."
"""Ends the result of a call whose outcome is unknown."""

Message: TypeAlias = UserMessage | AssistantMessage | ToolResult
"""Any message of a conversation."""
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
"""How hard a model thinks before it replies."""


@frozen
class Usage:
    """The tokens and the money that model calls took. Add two of them with `+`.

    The counts never overlap.

    Attributes:
        input: Tokens sent, apart from those read from or written to a cache.
        output: Tokens that the model wrote.
        cache_read: Tokens that the provider read from its cache.
        cache_write: Tokens that the provider wrote to its cache.
        cost: The price in US dollars. None means that it is unknown, not that it was free.
    """

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None

    @property
    def total(self) -> int:
        """The sum of the four counts."""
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

    Attributes:
        message: The text and the tool calls.
        usage: What the request took.
        finish: How the reply ended. Its calls run only after "stop". "length" means that it was cut
            short, "refusal" that the model or a filter stopped it, and "malformed" that its call
            could not be read.
        reason: What the provider said of an ending that was unusual or unknown.
        context: The conversation's size in tokens, with this reply, where `usage` covers several
            passes over it. 0 means that it is unknown.
        id: The provider's id for the reply.
        model: The provider's name for the model that wrote it.
        server: Where it came from, as HOST:PORT.
    """

    message: AssistantMessage
    usage: Usage = NO_USAGE
    finish: Literal["stop", "length", "refusal", "malformed"] = "stop"
    reason: str = field(default="", converter=clean)
    context: int | None = field(default=None, kw_only=True)
    id: str = field(default="", kw_only=True, eq=False)
    model: str = field(default="", kw_only=True, eq=False)
    server: str = field(default="", kw_only=True, eq=False)


@frozen
class ToolSpec:
    """What the model is told of a tool, and how the loop may treat it.

    Attributes:
        name: What the model calls it.
        description: Tells the model what it does.
        parameters: The JSON Schema of its arguments.
        concurrent: It may run beside other calls.
        repeatable: It may run again when a crash left its outcome unknown.
        polling: The same call with the same result is no sign that the model is stuck.
        guarded: Whether a call is allowed depends on its arguments.
        read_only: It changes nothing outside the session.
        delegates: It hands its work to a subagent, whose pauses are the run's own. The session of
            that subagent is named by the argument `task_id`, or else after the call.
        deferrable: When there are too many tools, it is held back until `find_tools` finds it.
        local: It works in the workspace, so the model is told which folder that is.
        family: Another name that rules know it by, as `edit` covers `write`.
        named_only: No wildcard in a rule covers it, since it only shows what the agent may have.
        nests: It works through `rules.call_tools`, so layers see each of those calls by itself.
        hosted: For a tool that the provider runs itself, its definition for each API.
    """

    name: str
    description: str
    parameters: Mapping[str, Any] = field(hash=False)
    concurrent: bool = True
    repeatable: bool = False
    polling: bool = False
    guarded: bool = False
    read_only: bool = False
    delegates: bool = False
    deferrable: bool = False
    local: bool = False
    family: str = ""
    named_only: bool = False
    nests: bool = field(default=False, kw_only=True)
    hosted: Mapping[str, Any] | None = field(default=None, hash=False, kw_only=True)


@frozen
class Source:
    """Which agent a request or an event comes from.

    Attributes:
        session: The id of that agent's session.
        root: The id of the session that the user started.
        agent: The agent's name.
        depth: 0 for the main agent, 1 for its subagents, and so on.
        owner: Whose session it is, if it has an owner.
    """

    session: str = ""
    root: str = ""
    agent: str = ""
    depth: int = 0
    owner: str | None = None


@frozen(slots=False)
class ModelRequest:
    """All that a `Model` is given for one call.

    Attributes:
        model: The model, as PROVIDER/NAME.
        system: The system prompt.
        messages: The conversation, the oldest message first.
        tools: The tools on offer.
        allow_calls: Whether the model may call them. They are sent either way, which keeps the
            provider's cache warm.
        temperature: The sampling temperature. None leaves it to the provider.
        top_p: The share of probability that the model samples from.
        room: The tokens that the window has left for the reply.
        purpose: "turn" for a step of the conversation, "summary" for a compaction, or "memory" for
            the facts that are saved before one.
        source: Which agent is asking.
        output_schema: The JSON Schema of the final answer. A model that cannot be held to one
            ignores it.
        effort: How hard the model should think. None leaves it to the provider.
    """

    model: str
    system: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...] = ()
    allow_calls: bool = True
    temperature: float | None = None
    top_p: float | None = None
    room: int | None = None
    purpose: Literal["turn", "summary", "memory"] = "turn"
    source: Source = Source()
    output_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    effort: Effort | None = None


@frozen
class ModelInfo:
    """What is known of a model before it is called.

    Attributes:
        window: The most input tokens that it takes.
        warning: Why that number may be wrong. The user is told.
        max_tools: The most tools that one request may offer, if there is a limit.
        structured_output: Whether it can be held to `ModelRequest.output_schema`, also when it has
            tools.
    """

    window: int
    warning: str = ""
    max_tools: int | None = field(default=None, eq=False)
    structured_output: bool = field(default=False, eq=False)
