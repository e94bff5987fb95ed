"""Domain values as JSON. The names here and the fields of the entries are the stored format."""

from __future__ import annotations

import dataclasses
import functools
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import time, timedelta
from decimal import Decimal
from json import dumps, loads
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args
from uuid import UUID

import attrs
from msgspec import convert, json, to_builtins

from effectagent import domain
from effectagent.domain import Item, Profile, Question, RunError, ToolError, ToolSpec, View, errors
from effectagent.domain.carried import Carried
from effectagent.domain.history import History
from effectagent.domain.log import Changed, Entry, Own, Unknown
from effectagent.domain.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from effectagent.domain.view import OpenCall, Progress, Sizing, Turn

if TYPE_CHECKING:
    from cattrs import Converter

T = TypeVar("T")

# A snapshot with another mark is rebuilt. Raise the number when a field changes its meaning.
_PARTS = (View, Turn, OpenCall, Sizing, Progress, Item, Carried)
_SNAPSHOT = f"2.{zlib.crc32(repr([list(attrs.fields_dict(part)) for part in _PARTS]).encode()):x}"
# Class names are public, so they serve as tags.
_ENTRIES = {kind.__name__.lower(): kind for kind in (*get_args(Entry), Unknown) if kind is not Own}
# Users' classes that were written here, which may be local to a function.
_OWN: dict[str, type] = {}
_RULINGS = (domain.Ruling, domain.Ruling | Literal["pause"] | None)
_WORDS = "once", "always", "no", "pause"  # The rulings of format 1, which are stored as they are.
_ANSWERS = {"approve": domain.Approve, "refuse": domain.Refuse, "supply": domain.Supply}
_MESSAGES = {"user": UserMessage, "assistant": AssistantMessage, "tool": ToolResult}
_ERRORS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, RunError | ToolError)
}


class Undecodable(ValueError):
    """The text is not what was stored."""


@functools.cache
def _converter() -> Converter:
    from cattrs import Converter
    from cattrs.gen import make_dict_unstructure_fn

    as_lists: Any = {frozenset: list}  # Its items may become dicts, which no set can hold.
    converter = Converter(
        omit_if_default=True, detailed_validation=False, unstruct_collection_overrides=as_lists
    )
    # In full, so that changing a default changes no stored session.
    converter.register_unstructure_hook(Profile, make_dict_unstructure_fn(Profile, converter))
    read_spec = converter.get_structure_hook(ToolSpec)
    # Format 1 had no traits, and only the built-in tool could have this name.
    converter.register_structure_hook(
        ToolSpec, lambda data, _: read_spec({"delegates": data["name"] == "task", **data}, ToolSpec)
    )
    _tagged(converter, _RULINGS, _ANSWERS, _WORDS)
    _tagged(converter, (Entry,), _ENTRIES)
    _tagged(converter, (Message,), _MESSAGES)
    _tagged(converter, (RunError, RunError | ToolError, RunError | ToolError | None), _ERRORS)
    items = converter.get_unstructure_hook(Item)
    converter.register_unstructure_hook(History, lambda history: [items(i) for i in history])
    converter.register_structure_hook(
        History, lambda data, _: History(converter.structure(data, list[Item]))
    )
    return converter


def _tagged(
    converter: Converter, unions: Sequence[Any], kinds: Mapping[str, type], words: Any = ()
) -> None:
    """Store the members of these unions with a `type`. None and `words` stand for themselves."""
    tags = {kind: tag for tag, kind in kinds.items()}

    @functools.cache
    def writer(actual: type) -> Callable[[Any], Any]:
        # A user's subclass is stored as the nearest class of ours.
        if kind := next((base for base in actual.__mro__ if base in tags), None):
            fields: Any = converter.gen_unstructure_attrs_fromdict(kind)
            return lambda value: {"type": tags[kind], **fields(value)}
        return (lambda own: write(_as_unknown(own))) if kinds is _ENTRIES else lambda word: word

    reader: Any = functools.cache(lambda tag: converter.gen_structure_attrs_fromdict(kinds[tag]))

    def write(value: Any) -> Any:
        return writer(value.__class__)(value)

    def read(data: Any, union: Any) -> object:
        if data in words or (data is None and NoneType in get_args(union)):
            return data
        if kinds is _ENTRIES and data["type"] not in kinds:
            return _of_format_2(**data)
        value = reader(data["type"])(data)
        return _as_own(value) if type(value) is Unknown else value

    converter.register_unstructure_hook_func(lambda kind: kind in unions, write)
    converter.register_structure_hook_func(lambda kind: kind in unions, read)


def _of_format_2(type: str, **fields: Any) -> object:
    """Entries that had tags of their own."""
    if type == "found":
        added = ({"op": "add", "path": "/-", "value": name} for name in fields.get("names", ()))
        return Changed("found tools", tuple(added), rebrief=True)
    name = {"checkpointed": "Checkpointed", "restoring": "Restoring"}[type]
    return _as_own(Unknown(f"effectagent.coding.undo.snapshots:{name}", fields))


@functools.cache
def _own_converter() -> Converter:
    from cattrs.preconf.json import make_converter

    converter = make_converter(forbid_extra_keys=True)
    for kind in (Decimal, UUID, time, timedelta):  # cattrs leaves these for msgspec to write.
        converter.register_structure_hook(kind, convert)
    return converter


def _as_unknown(entry: object) -> Unknown:
    name = f"{type(entry).__module__}:{type(entry).__qualname__}"
    _OWN[name] = type(entry)
    return Unknown(name, to_builtins(_own_converter().unstructure(entry)))


def _as_own(entry: Unknown) -> object:
    """A stored name never makes us import anything, and a class that has changed loses no data."""
    module, _, path = entry.kind.partition(":")
    kind: Any = sys.modules.get(module)
    for name in path.split("."):
        kind = getattr(kind, name, None)
    kind = _OWN.get(entry.kind, kind)
    if not (isinstance(kind, type) and (attrs.has(kind) or dataclasses.is_dataclass(kind))):
        return entry
    try:
        return _own_converter().structure(entry.data, kind)
    except Exception:
        return entry


def to_data(value: object, kind: Any = None) -> Any:
    """Lists, dicts and scalars. Name `kind` for a member of a union, such as `Entry`."""
    return _converter().unstructure(value, kind)


def encode(value: object, kind: Any = None) -> str:
    return json.encode(to_data(value, kind)).decode()


def decode(text: str | bytes, kind: type[T] | Any) -> T:
    try:
        return _converter().structure(json.decode(text), kind)
    except Exception as error:  # cattrs raises whatever the wrong data happens to cause.
        raise Undecodable(f"{type(error).__name__}: {error}") from None


_entry_writer = functools.cache(lambda: _converter().get_unstructure_hook(Entry))


def encode_entry(entry: Entry) -> str:
    """Write one log entry as JSON, for a store to keep."""
    return entry_bytes(entry).decode()


def entry_bytes(entry: Entry) -> bytes:
    """`encode_entry` in UTF-8. As a `str`, one emoji makes a huge entry four times as large."""
    return json.encode(_entry_writer()(entry))


def decode_entry(text: str | bytes) -> Entry:
    """Read a log entry from the JSON that `encode_entry` wrote. Other text raises `ValueError`."""
    return decode(text, Entry)


def encode_event(event: domain.Event) -> str:
    """Write an event as one line of JSON, to send to a client.

    The object has the event's class as `type`, its `cursor`, and its other fields by name.
    """
    fields = _client_converter().unstructure(event)
    return dumps({"type": type(event).__name__, "cursor": event.cursor} | fields)


@functools.cache
def _client_converter() -> Converter:
    """A client knows no defaults, so it gets every field."""
    from cattrs import Converter

    converter = Converter()
    writer: Any = functools.cache(converter.gen_unstructure_attrs_fromdict)

    def fields(value: Any) -> Any:
        return writer(type(value))(value)

    hook = converter.register_unstructure_hook
    hook(domain.Reasoning, lambda _: None)  # It means something only to the provider that made it.
    hook(ToolCall, lambda call: fields(call) | {"arguments": loads(call.arguments)})
    hook(Question, lambda question: fields(question) | {"id": question.id, "text": str(question)})
    hook(RunError, lambda error: {"type": type(error).__name__} | fields(error))
    return converter


def encode_view(view: View) -> str:
    return f"{_SNAPSHOT}:{encode(view)}"


def decode_view(text: str) -> View | None:
    """None for a snapshot that is damaged or of another version, since the log can rebuild it."""
    version, _, body = text.partition(":")
    try:
        return decode(body, View) if version == _SNAPSHOT else None
    except Undecodable:
        return None
