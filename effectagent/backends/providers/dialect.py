"""What the three APIs' requests share: they are joined from bytes that were encoded once."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any, ClassVar, Generic, TypeVar

from effectagent.backends.providers import schemas
from effectagent.backends.providers.catalog import PRESETS, Preset
from effectagent.backends.providers.draft import Draft
from effectagent.backends.providers.wire import Json, count, dumps
from effectagent.domain import AssistantMessage, Message, ModelRequest, ToolSpec
from effectagent.domain.history import Messages
from effectagent.features.mending import loaded

Piece = TypeVar("Piece")
T = TypeVar("T")
U = TypeVar("U")

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
LEAST_ROOM = 256  # The room is an estimate, and a refusal is better than a reply of one word.


def output_limit(options: Mapping[str, Any]) -> int:
    return max(count(options.get(name)) for name in _OUTPUT_LIMITS)


def marks_before(request: ModelRequest) -> int:
    """How many of a request's messages are worth a place in the cache.

    Nothing follows a request for a summary. It reads what the turns wrote, so the marks stand
    before its instruction. If it is one message alone, it shares nothing with them.
    """
    return len(request.messages) - (request.purpose != "turn")


class Dialect(ABC, Generic[Piece]):
    """How one model is spoken to. Any number of sessions share it."""

    api: ClassVar[str]
    path: ClassVar[str]
    no_calls: ClassVar[object] = "none"  # The `tool_choice` that allows none.
    never: ClassVar[tuple[str, ...]] = ()  # Quirks that every server of this API has.

    def __init__(
        self, origin: str, name: str, settings: Json, habits: Preset = PRESETS["compatible"]
    ) -> None:
        self.origin, self.name, self.settings, self.habits = origin, name, settings, habits
        self.quirks = {*self.never, *habits.quirks}
        self.cap = 0  # The model's output limit, if a refusal has named it.
        self.refused: set[bytes] = set()  # The tools, schemas and efforts that the server refused.
        # By identity, as hashing a message would read it. An entry goes when its message does.
        self._encoded: dict[int, Any] = {}
        self._watched: dict[int, object] = {}

    @abstractmethod
    def encode(self, message: Message) -> Piece: ...

    @abstractmethod
    def tool(self, named: Json, schema: Json) -> Json:
        """A tool's definition, from its name and description."""

    @abstractmethod
    def output(self, schema: Mapping[str, Any]) -> Json:
        """The fields that hold the answer to this schema. Raises `Unfit` if there are none."""

    @abstractmethod
    def effort(self, level: str) -> Json:
        """The fields that ask for this effort."""

    @abstractmethod
    def prepare(self, request: ModelRequest, most: int | None) -> tuple[bytes, Draft]:
        """The body, and a draft for its reply. `most` is the model's output limit, if known."""

    @property
    def lessons(self) -> int:
        """It grows with each thing that is given up."""
        return len(self.quirks) + len(self.refused)

    def learn(self, quirk: str) -> None:
        self.quirks.add(quirk)
        self._encoded.clear()

    def amend(self, request: ModelRequest, change: Callable[[Message], Message]) -> bool:
        """Send these messages changed from now on. Says whether that makes a difference."""
        before = self.pieces(request)
        for message in request.messages:
            if (changed := change(message)) is not message:
                self._keep(message, self.encode(changed))
        for history in [each for each in [*self._encoded.values()] if type(each) is list]:
            history.clear()
        return self.pieces(request) != before

    def replayed(self, message: AssistantMessage) -> Json:
        """The message's reasoning data, if this very model made it."""
        if message.reasoning and message.reasoning.provider == self.origin:
            return data if isinstance(data := loaded(message.reasoning.data), dict) else {}
        return {}

    def _keep(self, owner: object, piece: Any) -> Any:
        def release(_: object) -> None:
            self._encoded.pop(key, None)
            self._watched.pop(key, None)

        key = id(owner)
        self._encoded[key], self._watched[key] = piece, weakref.ref(owner, release)
        return piece

    def _once(self, values: Iterable[T], encode: Callable[[T], U]) -> list[U]:
        known = self._encoded
        return [known[k] if (k := id(v)) in known else self._keep(v, encode(v)) for v in values]

    def pieces(self, request: ModelRequest) -> list[Piece]:
        """The versions of a history share a list that only grows, so only its end is looked at."""
        messages, done = request.messages, list[Piece]()
        if isinstance(messages, Messages):
            (done,) = self._once([messages._values], lambda _: done)
        done += self._once(messages[len(done) :], self.encode)
        return done[: len(messages)]

    def _tool(self, spec: ToolSpec) -> bytes | str:
        """The tool in the fullest form that has not been refused, or why it has none."""
        why = "the server refused its definition"
        if spec.hosted is not None:
            if self.api not in spec.hosted:
                return "it has no definition for this provider's API"
            named = {"name": spec.name} if self.api == "messages" else {}
            encoded = dumps({**named, **spec.hosted[self.api]})
            return why if encoded in self.refused else encoded
        named = {"name": spec.name, "description": spec.description}
        for form in (schemas.plain, schemas.narrow)["narrow schemas" in self.quirks :]:
            try:
                if (encoded := dumps(self.tool(named, form(spec.parameters)))) not in self.refused:
                    return encoded
            except schemas.Unfit as unfit:
                why = f"its schema {unfit}"
            except (TypeError, ValueError, RecursionError):
                why = "its schema is not JSON"
        return why

    def unfit(self, tools: Sequence[ToolSpec]) -> dict[str, str]:
        """The names of the tools that cannot be sent, and why."""
        forms = zip(tools, self._once(tools, self._tool), strict=True)
        return {spec.name: form for spec, form in forms if isinstance(form, str)}

    def refuse_tool(self, spec: ToolSpec) -> None:
        if isinstance(form := self._tool(spec), bytes):
            self.refused.add(form)
            _ = self._keep(spec, self._tool(spec))

    def tools(self, request: ModelRequest) -> bytes:
        """The `tools` field and its comma, or nothing: an empty list is refused."""
        encoded = [form for form in self._once(request.tools, self._tool) if type(form) is bytes]
        return b'"tools":[%b],' % b",".join(encoded) if encoded else b""

    def extras(self, request: ModelRequest) -> tuple[Json, Json]:
        """The fields for the answer's schema and for the effort, unless they were refused."""
        schema, output = request.output_schema or {}, {}
        allowed = ("always",) if request.tools else ("always", "without tools")
        # Only an object may stand at the top, and `plain` would make one of a union.
        if schema.get("type") == "object" and request.purpose == "turn":
            with suppress(schemas.Unfit):
                output = self.output(schema) if self.habits.output in allowed else {}
        both = output, self.effort(request.effort) if request.effort else {}
        output, effort = ({} if each and dumps(each) in self.refused else each for each in both)
        return output, effort

    def cache_key(self, request: ModelRequest, *, header: bool) -> dict[str, str]:
        """A digest, since a session's id is the user's to choose, and may be private."""
        name, session = self.habits.cache_key, request.source.session
        if not (name and session and name.startswith("x-") == header):
            return {}
        digest = blake2b(session.encode(errors="replace"), digest_size=16, person=b"effectagent")
        return {name: digest.hexdigest()}

    def options(self, request: ModelRequest, **ours: Any) -> Json:
        """The fields that follow the messages."""
        fields: Json = {"stream": True, "temperature": request.temperature, "top_p": request.top_p}
        fields |= ours | self.cache_key(request, header=False)
        fields = {name: value for name, value in fields.items() if name not in self.quirks}
        fields.update(self.settings)
        for name, value in (item for extra in self.extras(request) for item in extra.items()):
            theirs = fields.setdefault(name, value)  # These share fields with other settings.
            if isinstance(value, dict) and isinstance(theirs, Mapping):
                fields[name] = {**value, **theirs}
        if not request.tools:
            fields["tool_choice"] = fields["parallel_tool_calls"] = None
        elif not request.allow_calls:
            fields["tool_choice"] = None if "tool_choice" in self.quirks else self.no_calls
        for name in _OUTPUT_LIMITS:  # vLLM and older Claudes refuse a limit that does not fit.
            if request.room is not None and count(fields.get(name)):
                fields[name] = min(fields[name], max(request.room, LEAST_ROOM))
        return {name: value for name, value in fields.items() if value is not None}

    def body(self, head: bytes, pieces: list[bytes], options: Json, between: bytes = b",") -> bytes:
        """`head` ends by opening the array of messages. The history is copied only once."""
        pieces = pieces or [b""]
        pieces[0] = b'{"model":%b,%b%b' % (dumps(self.name), head, pieces[0])
        pieces[-1] += b"]," + dumps(options)[1:] if options else b"]}"
        return between.join(pieces)
