"""What the three APIs share: requests joined from bytes encoded once, and replies put together."""

from __future__ import annotations

import json
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

from attrs import define, field

from effectagent.domain import (
    AssistantMessage,
    Image,
    Message,
    ModelRequest,
    Reasoning,
    Reply,
    ToolCall,
    ToolSpec,
    Usage,
)

Json: TypeAlias = dict[str, Any]
Piece = TypeVar("Piece")
T = TypeVar("T")
U = TypeVar("U")

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_LEAST_ROOM = 256  # The room is an estimate, and a refusal is better than a reply of one word.

_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=dict
).encode


def dumps(value: object) -> bytes:
    return _encode(value).encode(errors="replace")


def joined(values: Iterable[object]) -> bytes:
    """Elements of an array, without its brackets."""
    return b",".join(map(dumps, values))


def count(value: object) -> int:
    """A number of tokens, from a field that may be absent or null."""
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def safe_name(call: ToolCall) -> str:
    """A name that the model made up would otherwise get every later request refused."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"


def text_or_json(arguments: object) -> str:
    """Some servers send arguments as an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False)


def filled(layout: list[Json], message: AssistantMessage) -> Iterator[tuple[Json, Any]]:
    """Lay a stored message out as it was written, around its reasoning.

    Gives each slot with its text, its call, or None. A slot knows a length or a place, never
    an id, since the loop repairs ids and may drop calls. What has no slot comes last.
    """
    text, calls = message.text, iter(message.calls)
    last = next((slot for slot in reversed(layout) if "text_length" in slot), None)
    for slot in layout:
        if "text_length" in slot:
            end = len(text) if slot is last else slot["text_length"]
            yield slot, text[:end]
            text = text[end:]
        else:
            yield slot, next(calls, None) if "call" in slot else None
    if text:
        yield {"text_length": len(text)}, text
    yield from (({"call": True}, call) for call in calls)


@define
class Part:
    """A call, a run of text or a piece of reasoning, as it arrives."""

    kind: Literal["text", "call", "reasoning"]
    id: str = ""
    name: str = ""
    chunks: list[str] = field(factory=list)
    extra: Json = field(factory=dict)  # What must go back with it.

    @property
    def text(self) -> str:
        return "".join(self.chunks)


@define
class Draft(ABC):
    """A reply in the making. Its methods raise on a shape that the API does not have."""

    origin: str
    parts: list[Part] = field(factory=list)
    usage: Usage = Usage()
    finish: Literal["stop", "length", "refusal"] | None = None  # None until the reply is whole.
    closed: bool = False  # Nothing more can follow.
    error: Any = None

    def take(self, event: Json) -> str:
        """Take what the connection gives, and give the text that it adds."""
        body = event.get("whole", event)
        if isinstance(body, list) or body.get("error") or body.get("object") == "error":
            self.error = body or "an empty list"
            return ""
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

    def reply(self) -> Reply:
        text = "".join(part.text for part in self.parts if part.kind == "text")
        calls = [ToolCall(p.id, p.name, p.text or "{}") for p in self.parts if p.kind == "call"]
        data = self.replay()
        reasoning = Reasoning(self.origin, dumps(data).decode()) if data else None
        return Reply(
            AssistantMessage(text, tuple(calls), reasoning), self.usage, self.finish or "stop"
        )


class Dialect(ABC, Generic[Piece]):
    """How one model is spoken to. Any number of sessions share it."""

    path: ClassVar[str]
    never: ClassVar[tuple[str, ...]] = ()  # Quirks that every server of this API has.

    def __init__(self, origin: str, name: str, settings: Mapping[str, Any]) -> None:
        self.origin, self.name, self.settings = origin, name, settings
        self.quirks = set(self.never)
        # By identity, as hashing a message would read it. An entry goes when its message does.
        self._encoded: dict[int, Any] = {}
        self._watched: dict[int, object] = {}

    @abstractmethod
    def encode(self, message: Message) -> Piece: ...

    @abstractmethod
    def tool(self, spec: ToolSpec) -> Json: ...

    @abstractmethod
    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        """The body, and a draft for its reply. `most` is the model's output limit, if known."""

    def learn(self, quirk: str) -> None:
        if quirk not in self.quirks:
            self.quirks.add(quirk)
            self._encoded.clear()

    def amend(self, request: ModelRequest, change: Callable[[Message], Message]) -> bool:
        """Send these messages changed from now on. Says whether that makes a difference."""
        differs = False
        for message in request.messages:
            if (changed := change(message)) is not message:
                before = self._encoded.get(id(message))
                differs |= self._keep(message, self.encode(changed)) != before
        return differs

    def replayed(self, message: AssistantMessage) -> Json:
        """The message's reasoning data, if this very model made it."""
        if message.reasoning is None or message.reasoning.provider != self.origin:
            return {}
        try:
            data = json.loads(message.reasoning.data)
        except ValueError:
            return {}
        return data if isinstance(data, dict) else {}

    def _keep(self, owner: object, piece: Any) -> Any:
        key = id(owner)
        self._encoded[key] = piece
        self._watched[key] = weakref.ref(owner, partial(self._release, key))
        return piece

    def _release(self, key: int, _: object) -> None:
        self._encoded.pop(key, None)
        _ = self._watched.pop(key, None)

    def _once(self, values: Iterable[T], encode: Callable[[T], U]) -> list[U]:
        known = self._encoded
        return [known[k] if (k := id(v)) in known else self._keep(v, encode(v)) for v in values]

    def pieces(self, request: ModelRequest) -> list[Piece]:
        return self._once(request.messages, self.encode)

    def tools(self, request: ModelRequest) -> bytes:
        """The `tools` field and its comma, or nothing: an empty list is refused."""
        encoded = self._once(request.tools, lambda spec: dumps(self.tool(spec)))
        return b'"tools":[%b],' % b",".join(encoded) if encoded else b""

    def options(self, request: ModelRequest, **ours: Any) -> Json:
        """The fields that follow the messages, where a change to one spoils no cache."""
        fields: Json = {"stream": True, "temperature": request.temperature, "top_p": request.top_p}
        fields |= ours
        fields = {name: value for name, value in fields.items() if name not in self.quirks}
        fields.update(self.settings)
        if not request.tools:
            fields["tool_choice"] = fields["parallel_tool_calls"] = None
        elif not request.allow_calls:
            fields["tool_choice"] = (
                ours["tool_choice"] if "tool_choice" not in self.quirks else None
            )
        for name in OUTPUT_LIMITS:  # vLLM and older Claudes refuse a limit that does not fit.
            if request.room is not None and count(fields.get(name)):
                fields[name] = min(fields[name], max(request.room, _LEAST_ROOM))
        return {name: value for name, value in fields.items() if value is not None}

    def body(self, head: bytes, pieces: list[bytes], options: Json, between: bytes = b",") -> bytes:
        """`head` ends by opening the array of messages. The history is copied only once."""
        pieces = pieces or [b""]
        pieces[0] = b'{"model":%b,%b%b' % (dumps(self.name), head, pieces[0])
        pieces[-1] += b"]," + dumps(options)[1:] if options else b"]}"
        return between.join(pieces)
