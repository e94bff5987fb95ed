"""For any type hint: its JSON Schema, a checked value from JSON, and JSON from a value.

msgspec reads most hints, and is quick to import. Each part that it would refuse, or pass over in
silence, is replaced by a `StandIn`: for pydantic's hints, for unions of classes, and for classes
that hold either. So pydantic is imported only by a program that needs it.
"""

import dataclasses
import datetime
import functools
import inspect
from collections import deque
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping, ValuesView
from enum import Enum
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import attrs
import msgspec
from returns.result import Failure, Result, Success
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

from effectagent.features.function_tools import stand_ins
from effectagent.features.function_tools.stand_ins import StandIn, by_msgspec, by_pydantic, choice

T = TypeVar("T")
Fields = list[tuple[str, Any, Any]]  # The name, hint and default of each.
_NEEDED = inspect.Parameter.empty
_UNIONS: tuple[Any, ...] = (Union, UnionType)
_QUALIFIERS: tuple[Any, ...] = (Required, NotRequired, ReadOnly)
_FORMATS = {datetime.datetime: "date-time", datetime.time: "time"}
_LISTS = (KeysView, ValuesView, ItemsView, deque, range)


class Shape(Generic[T]):
    """A type as JSON. A hint that has no JSON form raises `TypeError`.

    Given a list of `Fields`, with `notes` on them, it is an object that has those and no others.
    """

    def __init__(self, hint: Any, notes: Mapping[str, str] | None = None) -> None:
        self._tags: dict[Any, dict[str, str]] = {}  # What names a class within its union.
        self._classes: dict[Any, Any] = {}  # As they were adapted. One may hold itself.
        if notes is None:
            hint = self._adapted(hint)
        else:
            hint = self._struct(hint, notes, forbid_unknown_fields=True)
        self.schema: Mapping[str, Any] = stand_ins.flattened(by_msgspec(hint))
        self.decode: Callable[[str | bytes], T] = stand_ins.decoder(hint)

    def parse(self, text: str) -> Result[T, str]:
        try:
            return Success(self.decode(text))
        except ValueError as error:
            return Failure(str(error))

    def from_data(self, data: Any) -> T:
        """The value that lists, dicts and scalars hold. It raises `ValueError`."""
        return self.decode(msgspec.json.encode(data))

    def to_data(self, value: T) -> Any:
        """What `from_data` gives the value back from. With no JSON form, it raises `TypeError`."""
        tagged = rebuilt(value, self._tagged) if self._tags else value
        return msgspec.json.decode(msgspec.json.encode(tagged, enc_hook=_stored))

    def _tagged(self, value: Any) -> Any:
        if (tag := self._tags.get(type(value))) is None:
            return value
        return tag | (_stored(value) if hasattr(value, "model_dump") else _as_dict(value))

    def _adapted(self, hint: Any) -> Any:
        """The hint in msgspec's terms. One that is so already comes back as it is."""
        origin, parts = get_origin(hint), get_args(hint)
        if origin is Annotated:
            if all(isinstance(extra, str | msgspec.Meta) for extra in parts[1:]):
                return Annotated[self._adapted(parts[0]), *parts[1:]]
            return by_pydantic(self._lent(hint))
        if origin in _UNIONS:
            given = [part for part in parts if part is not NoneType]
            union = _UNIONS[0][*(adapted := [self._adapted(part) for part in given])]
            union = union if _is_clear(union) else choice(given, adapted, self._tags)
            return _UNIONS[0][union, None] if NoneType in parts else union
        if origin is Literal:
            return hint if _is_clear(hint) else stand_ins.literal(hint)
        if _is_pydantics(hint) or _is_odd(hint):  # msgspec hands a model over by itself.
            return hint if hasattr(hint, "model_validate") else by_pydantic(self._lent(hint))
        if _is_record(hint) or _meaning(hint):
            return self._classes.get(hint) or self._class(hint)
        if isinstance(hint, type) and hint in _FORMATS:
            return Annotated[hint, msgspec.Meta(extra_json_schema={"format": _FORMATS[hint]})]
        return Any if hint is object else _with_parts(hint, self._adapted)

    def _lent(self, hint: Any) -> Any:
        """The hint for pydantic to read, in which the parts that are not its own stay ours."""
        origin, parts = get_origin(hint), get_args(hint)
        if origin is Annotated:
            inner, *marks = parts  # pydantic passes over those that it does not know.
            if own := [mark for mark in marks if isinstance(mark, msgspec.Meta)]:
                return Annotated[by_msgspec(self._adapted(Annotated[inner, *own])), *marks]
            told_apart = any(getattr(mark, "discriminator", None) for mark in marks)
            return hint if told_apart else Annotated[self._lent(inner), *marks]
        classes = [part for part in parts if _is_record(part) or _is_pydantics(part)]
        if _is_record(hint) or origin is Literal or (origin in _UNIONS and len(classes) > 1):
            return by_msgspec(self._adapted(hint))
        return _with_parts(hint, self._lent)

    def _class(self, hint: Any) -> Any:
        """A class or an alias as it is, or else a stand-in that reads its fields and calls it."""
        meaning, kind = _meaning(hint), get_origin(hint) or hint
        fields = [("", meaning, _NEEDED)] if meaning else _fields(hint)

        @functools.cache
        def made() -> StandIn:
            if meaning:
                return by_msgspec(self._adapted(meaning))
            copy = self._struct(fields, {}, **_settings(kind))
            return by_msgspec(copy, functools.partial(_built, kind))

        self._classes[hint] = StandIn.of(hint, lambda: made().describe(), lambda v: made().check(v))
        if all(self._adapted(inner) == inner and not _is_field(d) for _, inner, d in fields):
            self._classes[hint] = hint
        return self._classes[hint]

    def _struct(self, fields: Fields, notes: Mapping[str, str], **settings: Any) -> Any:
        made = [self._field(*each, notes.get(each[0], "")) for each in fields]
        return msgspec.defstruct("_", made, kw_only=True, **settings)

    def _field(self, name: str, hint: Any, default: Any, note: str) -> Any:
        """What `msgspec.defstruct` takes. A note in the hint beats `note`."""
        if _is_field(default):
            hint, default = Annotated[hint, default], _NEEDED
        extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        notes = (x if isinstance(x, str) else getattr(x, "description", None) for x in extras)
        hint = self._adapted(hint)
        if note := next(filter(None, notes), note):
            hint = Annotated[hint, msgspec.Meta(description=note)]
        given = next((x for x in extras if _is_field(x) and not x.is_required()), None)
        if given and default is _NEEDED:
            if given.default_factory:
                return name, hint, msgspec.field(default_factory=given.default_factory)
            default = given.default
        return (name, hint) if default is _NEEDED else (name, hint, _default(default))


def _settings(kind: Any) -> dict[str, Any]:
    """What makes a copy of a class read the same JSON."""
    doc = inspect.cleandoc(kind.__doc__ or "")
    settings: dict[str, Any] = {"array_like": hasattr(kind, "_fields")}
    if issubclass(kind, msgspec.Struct):
        kept = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
        settings = {name: getattr(kind.__struct_config__, name) for name in kept}
        settings["rename"] = {f.name: f.encode_name for f in msgspec.structs.fields(kind)}
    return settings | {"namespace": {"__doc__": "" if doc.startswith(f"{kind.__name__}(") else doc}}


def _built(kind: Any, copy: Any) -> Any:
    given = {k: v for k, v in msgspec.structs.asdict(copy).items() if v is not msgspec.UNSET}
    later = {name: given.pop(name) for name in _set_later(kind) if name in given}
    value = kind(**given)
    for name, each in later.items():
        object.__setattr__(value, name, each)
    return value


def _set_later(kind: Any) -> list[str]:
    """The fields with `init=False`."""
    fields = getattr(kind, "__attrs_attrs__", getattr(kind, "__dataclass_fields__", {}).values())
    return [field.name for field in fields if not field.init]


def _default(value: Any) -> Any:
    if isinstance(value, list | dict | set):
        return msgspec.field(default_factory=value.copy)
    try:
        hash(value), msgspec.to_builtins(value)
    except TypeError:  # It may change, or has no JSON form, so the schema leaves it out.
        return msgspec.field(default_factory=lambda: value)
    return value


def _fields(hint: Any) -> Fields:
    kind = get_origin(hint) or hint
    hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(hint), strict=False))

    def applied(inner: Any) -> Any:
        return given.get(inner, Any) if isinstance(inner, TypeVar) else _with_parts(inner, applied)

    needed = dict.fromkeys(getattr(kind, "__required_keys__", ()), True)
    for name, inner in hints.items():
        while get_origin(inner) in _QUALIFIERS:
            qualifier, inner = inner.__origin__, get_args(inner)[0]
            if qualifier is not ReadOnly:  # The class misses it where annotations are strings.
                needed[name] = qualifier is Required
        inner = applied(inner)
        hints[name] = inner.type if isinstance(inner, dataclasses.InitVar) else inner
    if is_typeddict(kind):
        return [(k, v, _NEEDED if needed.get(k) else msgspec.UNSET) for k, v in hints.items()]
    fields: Fields = [(name, hints.get(name, Any), msgspec.UNSET) for name in _set_later(kind)]
    for name, parameter in inspect.signature(kind).parameters.items():
        made = parameter.default is attrs.NOTHING or repr(parameter.default) == "<factory>"
        inner = hints.get(name, hints.get(f"_{name}", Any))
        fields.append((name, inner, msgspec.UNSET if made else parameter.default))
    return fields


def _is_field(value: object) -> bool:
    return type(value).__name__ == "FieldInfo"


def _is_pydantics(hint: Any) -> bool:
    kind = get_origin(hint) or hint
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    own = isinstance(kind, type) and any(hasattr(kind, mark) for mark in marks)
    return own or (bool(_meaning(hint)) and hint.__module__.startswith("pydantic"))


def _is_record(hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if not isinstance(kind, type) or _is_pydantics(kind):
        return False
    marks = ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__", "_fields")
    return is_typeddict(kind) or any(hasattr(kind, mark) for mark in marks)


def _is_odd(hint: Any) -> bool:
    """An enum of floats, or a container such as a `deque`, whose items msgspec cannot describe."""
    if isinstance(hint, type) and issubclass(hint, Enum):
        return {type(each.value) for each in hint} not in ({int}, {str})
    return getattr(get_origin(hint), "__module__", "") == "collections"


def _is_clear(union: Any) -> bool:
    """Whether msgspec can tell the members of a union or a literal apart."""
    try:
        msgspec.json.Decoder(union)
    except TypeError:
        return False
    return True


def _meaning(hint: Any) -> Any:
    """What a `type` statement or a `NewType` stands for."""
    if get_origin(hint) is Annotated:
        return None
    meaning = getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None)
    return meaning[get_args(hint)] if meaning and get_args(hint) else meaning


def _with_parts(hint: Any, change: Callable[[Any], Any]) -> Any:
    origin, parts = get_origin(hint) or hint, tuple(map(change, get_args(hint)))
    if origin is Iterable:
        return list.__class_getitem__(parts or Any)
    return hint if parts == get_args(hint) else (Union if origin in _UNIONS else origin)[parts]


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value that gives the same JSON, but for what `change` does to it and to each part."""
    value = _as_dict(change(value))
    if isinstance(value, Mapping):
        return {key: rebuilt(part, change) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [rebuilt(part, change) for part in value]
    return value


def _as_dict(value: Any) -> Any:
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
