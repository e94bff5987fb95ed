"""For any type hint: its JSON Schema, a checked value from JSON, and JSON from a value."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from typing import Any, Generic, TypeVar

import attrs
import msgspec
from returns.result import Failure, Result, Success

from effectagent.features.function_tools.hints import Adapter
from effectagent.features.function_tools.stand_ins import by_msgspec, decoder, flattened

T = TypeVar("T")
_LISTS = (KeysView, ValuesView, ItemsView, deque, range)


class Shape(Generic[T]):
    """A type as JSON. A hint that has no JSON form raises `TypeError`."""

    def __init__(self, hint: Any, adapter: Adapter | None = None) -> None:
        """An `adapter` is given with a hint that it has adapted already."""
        if adapter is None:
            hint = (adapter := Adapter()).adapted(hint)
        self.schema: Mapping[str, Any] = flattened(by_msgspec(hint))
        self._decode, self._tags = decoder(hint), adapter.tags

    def decode(self, text: str | bytes) -> T:
        """The value that JSON text holds. It raises `ValueError`, in words for a model."""
        value: T = self._decode(text)
        return value

    def parse(self, text: str) -> Result[T, str]:
        try:
            return Success(self.decode(text))
        except ValueError as error:
            return Failure(str(error))

    def from_data(self, data: Any) -> T:
        """`decode`, for lists, dicts and scalars."""
        return self.decode(msgspec.json.encode(data))

    def to_data(self, value: T) -> Any:
        """What `from_data` gives the value back from. With no JSON form, it raises `TypeError`."""
        tagged = rebuilt(value, self._tagged) if self._tags else value
        return msgspec.json.decode(msgspec.json.encode(tagged, enc_hook=_stored))

    def _tagged(self, value: Any) -> Any:
        if (tag := self._tags.get(type(value))) is None:
            return value
        return tag | (_stored(value) if hasattr(value, "model_dump") else _fields(value))


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value that gives the same JSON, but for what `change` does to it and to each part."""
    value = _fields(change(value))
    if isinstance(value, Mapping):
        return {key: rebuilt(part, change) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [rebuilt(part, change) for part in value]
    return value


def _fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=_stored)
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else value


def _stored(value: Any) -> Any:
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    if isinstance(value, (Mapping, *_LISTS)):
        return _shown(value)
    try:
        return to_jsonable_python(value, by_alias=True, round_trip=True)
    except PydanticSerializationError:
        raise TypeError(f"{type(value).__name__} has no JSON form") from None


def _shown(value: Any) -> Any:
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # Such as a database row.
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return list(value) if isinstance(value, _LISTS) else str(value)


def to_json(value: object) -> str:
    """Any value, for a model to read. Non-ASCII text stays as it is, since escapes cost tokens."""
    return msgspec.json.encode(value, enc_hook=_shown).decode()
