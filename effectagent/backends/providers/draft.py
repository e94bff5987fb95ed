"""A reply as it is put together from a stream, and what the end of one means."""

import re
from abc import ABC, abstractmethod
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal

from attrs import define, evolve, field

from effectagent.backends.providers.wire import Json, dumps, text_or_json
from effectagent.domain import AssistantMessage, Citation, Reasoning, Reply, ToolCall, Usage
from effectagent.domain.messages import clean

GAP = "\n\n"
# What each provider's word for the end of a reply means. Gateways pass on their upstream's words.
_ENDINGS = {
    "stop": r"^(stop(_seq.*)?|end(_turn)?|eos(_token)?|(tool|function)_(calls?|use)|complete.?)$",
    "malformed": r"malformed|unexpected_tool_call",
    "refusal": r"refus|filter|safety|sensitive|recitation|prohibited|blocklist|spii|guardrail",
    "full": r"context_(window|length)|model_length",
    "length": r"length|max_(output_|completion_)?tokens",
    # Nothing of these is an answer. A request may not even end with a paused turn.
    "void": r"^(error|abort|insufficient_system_resource|pause_turn|schema_enforcement_failed)$",
    "broken": r"error|fail|abort|cancel|time.?out|deadline|interrupt|incomplete|repetition",
}
# Some servers have a word of their own for every reply, so an unknown one is no fault.
_FINISHES: Json = {"unknown": "stop", "full": "length", "broken": "length"}
# These say no more than `Reply.finish` does.
_PLAIN_WORDS = ("length", "max_tokens", "max_output_tokens", "refusal")
_KEEP_ALIVES = ("ping", "keepalive", "heartbeat", "response.queued", "response.in_progress")


@lru_cache(maxsize=64)
def meaning_of(ending: str) -> str:
    found = (meaning for meaning, words in _ENDINGS.items() if re.search(words, ending.lower()))
    return next(found, "unknown")


def is_keep_alive(event: Json) -> bool:
    """Whether an event only shows that the server is there."""
    if "choices" in event:
        deltas = (choice.get("delta") or {} for choice in event["choices"] or ())
        return not any(value for delta in deltas for key, value in delta.items() if key != "role")
    return not event or event.get("type") in _KEEP_ALIVES or event.get("delta") == ""


@define
class Part:
    """A call, a run of text, or reasoning, as it arrives. A provider's own tool counts as that."""

    kind: Literal["text", "call", "reasoning"]
    id: str = ""
    name: str = ""
    chunks: list[str] = field(factory=list)
    extra: Json = field(factory=dict)  # What must go back with it.
    cited: list[Citation] = field(factory=list)  # With places in its own text.

    @property
    def text(self) -> str:
        return "".join(self.chunks)

    @property
    def slot(self) -> Json:
        """Its place in the layout that `filled` takes."""
        marks: Json = {"text": {"text_length": len(self.text)}, "call": {"call": True}}
        return {**marks.get(self.kind, {}), **self.extra}


@define
class Draft(ABC):
    """A reply in the making. Its methods raise on a shape that the API does not have."""

    origin: str
    parts: list[Part] = field(factory=list)
    usage: Usage = Usage()
    most: int = 0  # The output limit that was sent.
    ending: str | None = None  # The provider's word for it. None until the reply is whole.
    details: str = ""  # What it said of that ending.
    refused: bool = False
    closed: bool = False  # Nothing more can follow.
    error: Any = None
    thoughts: list[str] = field(factory=list)  # Reasoning that has not been shown yet.
    hosts: bool = False  # The request offered tools that the provider runs.
    searches: int = 0  # Of the web, which are billed apart.
    context: int | None = None  # As in `Reply`.
    names: Json = field(factory=dict)  # The reply's id and model.

    def take(self, event: Json) -> str:
        """Take what the connection gives, and give the text that it adds."""
        body = event.get("whole", event)
        if isinstance(body, list) or body.get("error") or body.get("object") == "error":
            self.error = body or "an empty list"
            return ""
        if not self.names:
            head = body.get("response", body.get("message", body))
            given = filter(head.get, ("id", "model")) if isinstance(head, dict) else ()
            self.names = {key: clean(str(head[key]))[:200] for key in given}
        return self.whole(body) if body is not event else self.feed(event)

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take one event of a stream, and give the text that it adds."""

    @abstractmethod
    def whole(self, reply: Json) -> str:
        """Take a reply that was not streamed, and give its text."""

    @abstractmethod
    def replay(self) -> Json | None:
        """What must go back with this reply in later requests."""

    def add(self, part: Part) -> Part:
        self.parts.append(part)
        return part

    def add_call(self, id: str | None, name: str | None, arguments: object) -> Part:
        return self.add(Part("call", id or "", name or "", [text_or_json(arguments)]))

    def has_text(self) -> bool:
        return any(part.chunks for part in self.parts if part.kind == "text")

    def think(self, text: object) -> None:
        if text and isinstance(text, str):
            self.thoughts.append(text)

    def resume(self) -> bool:
        """Get ready for more of this reply, if the provider has only paused it."""
        return False

    def message(self) -> AssistantMessage:
        texts = [part for part in self.parts if part.kind == "text"]
        starts = zip(texts, accumulate((len(part.text) for part in texts), initial=0), strict=False)
        cited = (evolve(c, start=at + c.start, end=at + c.end) for p, at in starts for c in p.cited)
        calls = (ToolCall(p.id, p.name, p.text or "{}") for p in self.parts if p.kind == "call")
        data = self.replay()
        reasoning = Reasoning(self.origin, dumps(data).decode()) if data else None
        text = "".join(part.text for part in texts)
        return AssistantMessage(text, tuple(calls), reasoning, tuple(cited))

    def say(self, part: Part, text: str, *, apart: bool) -> str:
        """Add to a text. One that stands `apart` from any before it begins with a blank line."""
        if apart and text and not part.chunks and self.has_text():
            text = GAP + text
        if text:
            part.chunks.append(text)
        return "" + text  # Raises unless it is text.

    def reply(self, server: str) -> Reply | None:
        """None if its ending makes it a failure, which is then in `error`."""
        message = self.message()
        text, calls = message.text, message.calls
        word = (self.ending or "stop").lower()
        meaning = "refusal" if self.refused else meaning_of(word)
        no_room = meaning == "length" and self.usage.input > self.usage.output == 0
        if (no_room or meaning == "full") and not (text.strip() or calls):
            self.error = {"code": "context_length_exceeded", "message": f"it ended with {word}"}
        elif meaning == "void" or (meaning == "broken" and (calls or not text.strip())):
            self.error = f"the reply ended with {word}"
        if self.error:
            return None
        plain = word in _PLAIN_WORDS or meaning_of(word) == "stop"
        reason = self.details or ("" if plain else word)
        about: Json = {**self.names, "server": server, "context": self.context}
        return Reply(message, self.usage, _FINISHES.get(meaning, meaning), reason, **about)
