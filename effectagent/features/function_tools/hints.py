"""Type hints in msgspec's terms.

msgspec reads most hints, and is quick to import. Each part that it would refuse, or pass over in
silence, is replaced by a `StandIn`: for pydantic's hints, for unions of classes, and for classes
that hold either. So pydantic is imported only by a program that needs it.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, cast, get_args, get_origin

import attrs
import msgspec
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

from effectagent.features.function_tools.stand_ins import Choice, StandIn, by_msgspec, by_pydantic

REQUIRED = inspect.Parameter.empty
_UNIONS = (Union, UnionType)
_QUALIFIERS: tuple[Any, ...] = (Required, NotRequired, ReadOnly)
_FORMATS = {datetime.datetime: "date-time", datetime.time: "time"}


@attrs.frozen
class Field:
    """A function's parameter, or a field of a class. A note in the hint beats `note`."""

    name: str
    hint: Any
    default: Any = REQUIRED
    note: str = ""

    @property
    def whole(self) -> Any:
        """The hint, with pydantic's `Field` in it also where that is given as the default."""
        return Annotated[self.hint, self.default] if _is_field(self.default) else self.hint


@attrs.define
class Adapter:
    """Adapts the hints of one schema. It remembers classes, since one may hold itself."""

    tags: dict[Any, dict[str, str]] = attrs.Factory(dict)  # What names a class within its union.
    _classes: dict[Any, StandIn] = attrs.Factory(dict)

    def adapted(self, hint: Any) -> Any:
        if not any(map(_needs_help, _within(hint, []))):
            return hint
        origin, parts = get_origin(hint), get_args(hint)
        if origin is Annotated:
            if any(map(_is_foreign, parts[1:])):
                return by_pydantic(self._lent(hint))
            return Annotated[self.adapted(parts[0]), *parts[1:]]
        if origin in _UNIONS:
            return self._union(parts)
        if origin is Literal:  # pydantic would want an enum's member, which JSON cannot hold.
            from pydantic import BeforeValidator

            def member(data: Any) -> Any:
                return next((each for each in parts if getattr(each, "value", ...) == data), data)

            return by_pydantic(Annotated[hint, BeforeValidator(member)])
        if _is_pydantics(hint) or _is_odd(hint):
            return by_pydantic(self._lent(hint))
        if _is_record(hint) or _meaning(hint):
            return self._classes.get(hint) or self._later(hint)
        if hint in _FORMATS:
            return Annotated[hint, msgspec.Meta(extra_json_schema={"format": _FORMATS[hint]})]
        return Any if hint is object else _with_parts(hint, self.adapted)

    def struct(self, fields: Iterable[Field], **options: Any) -> Any:
        return msgspec.defstruct("_", [*map(self._field, fields)], kw_only=True, **options)

    def _field(self, field: Field) -> Any:
        hint, default = field.whole, REQUIRED if _is_field(field.default) else field.default
        extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        notes = (x if isinstance(x, str) else getattr(x, "description", None) for x in extras)
        hint = self.adapted(hint)
        if note := next(filter(None, notes), field.note):
            hint = Annotated[hint, msgspec.Meta(description=note)]
        given = next((x for x in extras if _is_field(x) and not x.is_required()), None)
        if given and default is REQUIRED:
            if given.default_factory:
                return field.name, hint, msgspec.field(default_factory=given.default_factory)
            default = given.default
        return (field.name, hint) if default is REQUIRED else (field.name, hint, _default(default))

    def _lent(self, hint: Any) -> Any:
        """The hint for pydantic to read, in which the parts that are not its own stay ours."""
        origin, parts = get_origin(hint), get_args(hint)
        if origin is Annotated:
            own = [extra for extra in parts[1:] if isinstance(extra, msgspec.Meta)]
            marks = list(filter(_is_foreign, parts[1:]))
            if own:
                return Annotated[by_msgspec(self.adapted(Annotated[parts[0], *own])), *marks, ""]
            told_apart = any(getattr(mark, "discriminator", None) for mark in marks)
            return hint if told_apart else Annotated[self._lent(parts[0]), *parts[1:]]
        classes = [part for part in parts if _is_record(part) or _is_pydantics(part)]
        if _is_record(hint) or (origin in _UNIONS and len(classes) > 1):
            return by_msgspec(self.adapted(hint))
        return _with_parts(hint, self._lent) if parts and origin is not Literal else hint

    def _union(self, members: Sequence[Any]) -> Any:
        given = [member for member in members if member is not NoneType]
        adapted = [self.adapted(member) for member in given]
        if not _is_clear(union := _either(adapted)):
            union = Choice(given, adapted, self.tags).stand_in()
        return _either([union, None]) if NoneType in members else union

    def _later(self, hint: Any) -> StandIn:
        made = functools.cache(lambda: self._reading(hint))
        self._classes[hint] = StandIn.of(hint, lambda: made().describe(), lambda v: made().check(v))
        return self._classes[hint]

    def _reading(self, hint: Any) -> StandIn:
        """Read a class's fields as a function's parameters are read, and then call it."""
        if meaning := _meaning(hint):
            return by_msgspec(self.adapted(meaning))
        kind = get_origin(hint) or hint
        if issubclass(kind, msgspec.Struct):  # A copy would lose its tag and its fields' names.
            if any(map(_is_marked, _within(hint, []))):
                raise TypeError(f"pydantic's checks on {kind.__name__} would not be made")
            return by_msgspec(hint)
        doc = inspect.cleandoc(kind.__doc__ or "")
        body = {"__doc__": None if doc.startswith(f"{kind.__name__}(") else doc}
        struct = self.struct(_fields(hint), namespace=body, array_like=hasattr(kind, "_fields"))
        return by_msgspec(struct, lambda value: kind(**_given(value)))


def _given(struct: Any) -> dict[str, Any]:
    return {k: v for k, v in msgspec.structs.asdict(struct).items() if v is not msgspec.UNSET}


def _default(value: Any) -> Any:
    if isinstance(value, list | dict | set):
        return msgspec.field(default_factory=value.copy)
    try:
        hash(value), msgspec.to_builtins(value)
    except TypeError:  # It may change, or has no JSON form, so the schema leaves it out.
        return msgspec.field(default_factory=lambda: value)
    return value


def _fields(hint: Any) -> list[Field]:
    kind = get_origin(hint) or hint
    hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(hint), strict=False))
    needed = dict.fromkeys(getattr(kind, "__required_keys__", ()), True)
    for name, inner in hints.items():
        while (qualifier := cast("Any", get_origin(inner))) in _QUALIFIERS:
            inner = get_args(inner)[0]
            if qualifier is not ReadOnly:  # The class misses it where annotations are strings.
                needed[name] = qualifier is Required
        if given and (variables := (inner := cast("Any", Annotated)[inner, ""]).__parameters__):
            inner = inner[*(given.get(each, Any) for each in variables)]
        hints[name] = inner.type if isinstance(inner, dataclasses.InitVar) else inner
    if is_typeddict(kind):
        return [Field(k, v, REQUIRED if needed.get(k) else msgspec.UNSET) for k, v in hints.items()]
    fields = []
    for name, parameter in inspect.signature(kind).parameters.items():
        made = parameter.default is attrs.NOTHING or repr(parameter.default) == "<factory>"
        inner = hints.get(name, hints.get(f"_{name}", Any))
        fields.append(Field(name, inner, msgspec.UNSET if made else parameter.default))
    return fields


def _within(hint: Any, seen: list[Any]) -> Iterator[Any]:
    """The hint, and each hint that it holds at any depth."""
    yield hint
    origin, parts = get_origin(hint), get_args(hint)
    if hint in seen or origin is Literal or _is_pydantics(hint):
        return
    if _is_record(hint):
        seen.append(hint)
        parts = tuple(each.whole for each in _fields(hint))
    elif meaning := _meaning(hint):
        seen.append(hint)
        parts = (meaning,)
    for part in parts[: 1 if origin is Annotated else None]:
        yield from _within(part, seen)


def _needs_help(hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (*_UNIONS, Literal):
        return not _is_clear(hint)
    odd = (origin or hint) in (Iterable, object, *_FORMATS)
    return odd or _is_marked(hint) or _is_odd(hint)


def _is_marked(hint: Any) -> bool:
    """Whether it asks for checks that msgspec would leave out."""
    if get_origin(hint) is Annotated:
        return any(map(_is_foreign, get_args(hint)[1:]))
    return _is_pydantics(hint) and not hasattr(hint, "model_validate")


def _is_foreign(extra: object) -> bool:
    return not isinstance(extra, str | msgspec.Meta)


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
    """Whether msgspec can tell the members apart."""
    try:
        msgspec.json.Decoder(union)
    except (TypeError, RecursionError):
        return False
    return True


def _meaning(hint: Any) -> Any:
    """What a `type` statement or a `NewType` stands for."""
    if get_origin(hint) is Annotated:
        return None
    meaning = getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None)
    return meaning[get_args(hint)] if meaning and get_args(hint) else meaning


def _either(members: Iterable[Any]) -> Any:
    return cast("Any", Union)[tuple(members)]


def _with_parts(hint: Any, change: Callable[[Any], Any]) -> Any:
    origin, parts = get_origin(hint) or hint, tuple(map(change, get_args(hint)))
    if origin in _UNIONS:
        return _either(parts)
    return (list if origin is Iterable else origin)[parts or Any]
