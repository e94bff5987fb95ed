"""A parameter's notes, limits and default in msgspec's terms, also where pydantic's are used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Union, cast, get_args, get_origin, get_type_hints

import msgspec

_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
_UNIONS = (Union, UnionType)


def field_of(name: str, hint: Any, default: Any, note: str) -> tuple[Any, ...]:
    """What `msgspec.defstruct` takes. `note` is the docstring's, which one in the hint beats."""
    if hasattr(default, "is_required"):  # A pydantic `Field`.
        hint, given = Annotated[hint, default], default
        default = given.get_default(call_default_factory=True)
        default = Parameter.empty if given.is_required() else default
    extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    notes = (x if isinstance(x, str) else getattr(x, "description", None) for x in extras)
    hint = limited(hint)
    if note := next(filter(None, notes), note):
        hint = Annotated[hint, msgspec.Meta(description=note)]
    return (name, hint) if default is Parameter.empty else (name, hint, _default(default))


def _default(value: Any) -> Any:
    if isinstance(value, list | dict | set):
        return msgspec.field(default_factory=value.copy)
    try:
        msgspec.to_builtins(value)
    except TypeError:  # It has no JSON form, so the schema leaves it out.
        return msgspec.field(default_factory=lambda: value)
    return value


def limited(hint: Any, around: Mapping[str, Any] | None = None) -> Any:
    """msgspec passes over the limits of other libraries, so give it them as its own."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        own = [extra for extra in parts[1:] if isinstance(extra, msgspec.Meta)]
        inner = limited(
            parts[0], {**_limits(x for x in parts[1:] if x not in own), **(around or {})}
        )
        return Annotated[inner, *own] if own else inner
    if origin in _UNIONS:
        union = _union([limited(part, around) for part in parts if part is not NoneType])
        return Union[union, None] if NoneType in parts else union  # noqa: UP007
    if parts and origin in (list, set, frozenset, tuple, dict, Sequence, Mapping):
        hint = origin[*map(limited, parts)]
    return Annotated[hint, msgspec.Meta(**around)] if around else hint


class Choice(type):
    """Stands for a union whose members msgspec cannot tell apart, such as two dataclasses."""

    members: Sequence[Any]

    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec asks this of what our hook has decoded.


def _union(members: Sequence[Any]) -> Any:
    union = cast("Any", Union)[tuple(members)]
    try:
        msgspec.inspect.type_info(union)
    except TypeError:
        return Choice("Choice", (), {"members": members})
    return union


def refuse_unchecked(hint: Any, seen: frozenset[type] = frozenset()) -> None:
    """Inside a class, msgspec would pass over other libraries' limits in silence."""
    for part in get_args(hint)[: 1 if get_origin(hint) is Annotated else None]:
        refuse_unchecked(part, seen)
    if not isinstance(hint, type) or hint in seen or hasattr(hint, "model_validate"):
        return
    try:
        fields = get_type_hints(hint, include_extras=True)
    except NameError:  # msgspec says so, if it matters.
        return
    for name, inner in fields.items():
        if _has_foreign_limits(inner):
            problem = f"the limits on {hint.__name__}.{name} would not be checked"
            raise TypeError(f"{problem}: use msgspec.Meta there, or a pydantic model")
        refuse_unchecked(inner, seen | {hint})


def _has_foreign_limits(hint: Any) -> bool:
    parts = get_args(hint)
    if get_origin(hint) is Annotated:
        foreign = (extra for extra in parts[1:] if not isinstance(extra, msgspec.Meta))
        return bool(_limits(foreign)) or _has_foreign_limits(parts[0])
    return any(map(_has_foreign_limits, parts))


def _limits(extras: Iterable[Any]) -> dict[str, Any]:
    marks = [mark for extra in extras for mark in (extra, *getattr(extra, "metadata", ()))]
    found = ((name, getattr(mark, name, None)) for mark in marks for name in _LIMITS)
    return {name: getattr(limit, "pattern", limit) for name, limit in found if limit is not None}
