"""A reply as it is put together from a stream, and what the end of one means."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

from attrs import define, evolve, field

from effectagent.backends.providers.wire import Json, dumps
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
_FINISHES: dict[str, Literal["stop", "refusal", "malformed"]] = {
    "stop": "stop",
    "unknown": "stop",  # Some servers have a word of their own for every reply.
    "refusal": "refusal",
    "malformed": "malformed",
}
# These say no more than `Reply.finish` does.
_PLAIN_WORDS = ("length", "max_tokens", "max_output_tokens", "refusal")
_KEEP_ALIVES = ("ping", "keepalive", "heartbeat", "response.queued", "response.in_progress")


@lru_cache(maxsize=64)
def meaning_of(ending: str) -> str:
    if not ending:
        return "unknown"
    found = (meaning for meaning, words in _ENDINGS.items() if re.search(words, ending.lower()))
    return next(found, "unknown")


def is_keep_alive(event: Json) -> bool:
    """Whether an event only shows that the server is there."""
    if "choices" in event:
        deltas = (choice.get("delta") or {} for choice in event["choices"] or ())
        return not any(value for delta in deltas for key, value in delta.items() if key != "role")
    return not event or event.get("type") in _KEEP_ALIVES or event.get("delta") == ""


def cost(usage: Json) -> float | None:
    """The dollars that a server says a reply cost, if it says."""

    def dollars(value: object) -> float | None:
        return float(value) if isinstance(value, int | float) and 0 <= value < 1e15 else None

    if (ticks := dollars(usage.get("cost_in_usd_ticks"))) is not None:  # xAI
        return ticks / 1e10
    charged = dollars(usage.get("cost"))  # OpenRouter
    upstream = dollars((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    # With one's own key, the provider behind it sends its own bill. Otherwise that is included.
    if usage.get("is_byok"):
        return None if upstream is None else upstream + (charged or 0)
    return charged or upstream or charged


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
        if not self.names and isinstance(
            head := body.get("response", body.get("message", body)), dict
        ):
            self.names = {
                key: clean(str(head[key]))[:200] for key in ("id", "model") if head.get(key)
            }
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

    def add(self, kind: Literal["text", "call", "reasoning"]) -> Part:
        self.parts.append(Part(kind))
        return self.parts[-1]

    def layout(self) -> list[Json]:
        """The slots that `filled` takes."""
        slots: dict[str, Callable[[Part], Json]] = {
            "text": lambda part: {"text_length": len(part.text), **part.extra},
            "call": lambda part: {"call": True, **part.extra},
            "reasoning": lambda part: part.extra,
        }
        return [slots[part.kind](part) for part in self.parts]

    def think(self, text: object) -> None:
        if text and isinstance(text, str):
            self.thoughts.append(text)

    def resume(self) -> bool:
        """Get ready for more of this reply, if the provider has only paused it."""
        return False

    def message(self) -> AssistantMessage:
        texts: list[str] = []
        cited: list[Citation] = []
        at = 0
        for part in (part for part in self.parts if part.kind == "text"):
            texts.append(part.text)
            cited += [evolve(c, start=at + c.start, end=at + c.end) for c in part.cited]
            at += len(texts[-1])
        calls = (ToolCall(p.id, p.name, p.text or "{}") for p in self.parts if p.kind == "call")
        data = self.replay()
        reasoning = Reasoning(self.origin, dumps(data).decode()) if data else None
        return AssistantMessage("".join(texts), tuple(calls), reasoning, tuple(cited))

    def say(self, part: Part, text: str, *, apart: bool) -> str:
        """Add to a text. One that stands `apart` from any before it begins with a blank line."""
        if (
            apart
            and text
            and not part.chunks
            and any(p.chunks for p in self.parts if p.kind == "text")
        ):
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
        no_room = meaning == "full" or (
            meaning == "length" and self.usage.input > self.usage.output == 0
        )
        if no_room and not (text.strip() or calls):
            self.error = {"code": "context_length_exceeded", "message": f"it ended with {word}"}
        elif meaning == "void" or (meaning == "broken" and (calls or not text.strip())):
            self.error = f"the reply ended with {word}"
        if self.error:
            return None
        plain = word in _PLAIN_WORDS or meaning_of(word) == "stop"
        reason = self.details or ("" if plain else word)
        about: Json = {**self.names, "server": server, "context": self.context}
        return Reply(message, self.usage, _FINISHES.get(meaning, "length"), reason, **about)
