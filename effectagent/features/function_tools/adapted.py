"""Hints that pydantic reads, with those parts rewritten that it would refuse or pass over.

It knows no attrs class, `Struct` or `Meta`, so it reads a copy of each class that is not its own.
And where it would guess which class of a union was meant, the model is asked to say.
"""

import collections
import inspect
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import msgspec
import pydantic
import typing_extensions
from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema
from pydantic_core import SchemaError
from typing_inspection.introspection import UNKNOWN, AnnotationSource, inspect_annotation

from effectagent.features.function_tools import schema, values
from effectagent.features.function_tools.schema import UNIONS, Shape, is_record, meaning

_NEEDED, _UNSET = inspect.Parameter.empty, msgspec.UNSET
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")
_SHARED = (*_LIMITS, "description", "examples")  # What `Meta` and `Field` both take.
_typing: Any = typing_extensions  # Type checkers take only literal arguments for its classes.
_tuple_class: Any = collections.namedtuple
_quiet = partial(warnings.catch_warnings, action="ignore")  # Of defaults with no JSON form.
_shape = lru_cache(maxsize=256)(Shape[Any])


class Adapter:
    def __init__(self, tags: dict[Any, dict[str, str]], keys: tuple[Any, ...] = ()) -> None:
        self._keys = keys  # Discriminators, whose `Literal` pydantic must see.
        self._tags, self._copies = tags, dict[Any, Any]()  # A class may hold itself.

    def read(self, hint: Any) -> tuple[dict[str, Any], Any, bool]:
        """What `by_msgspec` gives for a plain hint."""
        alias = _typing.TypeAliasType("_", self._adapted(hint))  # A class would take no `config`.
        try:
            with _quiet():
                try:
                    adapter = pydantic.TypeAdapter[Any](alias)
                except SchemaError:  # Its own engine has no look-around.
                    adapter = pydantic.TypeAdapter(alias, config={"regex_engine": "python-re"})
                whole = schema.flattened(adapter.json_schema())
        except pydantic.PydanticUserError as error:
            reason = error.message.partition(". ")[0]  # The rest is advice on its own settings.
            raise TypeError(f"a type is not data that a model can write: {reason}") from None
        return whole, partial(_checked, adapter), "'decimal'" in repr((whole, adapter.core_schema))

    def _adapted(self, hint: Any) -> Any:
        kind, parts = get_origin(hint) or hint, get_args(hint)
        if kind is Annotated:
            inner = self._marked(parts[0], parts[1:])
            return Annotated[inner, *(each for mark in parts[1:] for each in _translated(mark))]
        if kind is Literal:  # It would want an enum's member, which JSON cannot hold.
            members = {repr(each.value): each for each in parts if hasattr(each, "value")}
            named = AfterValidator(lambda data: members.get(repr(data), data))
            plain = _typing.Literal[*(getattr(each, "value", each) for each in parts)]
            return Annotated[plain, named] if members else hint
        if kind in UNIONS and (tag := _tag(classes := [p for p in parts if _keys(p) is not None])):
            others = (self._adapted(part) for part in parts if part not in classes)
            return UNIONS[0][self._choice(classes, tag), *others]
        if is_record(kind):
            return self._copies.get(hint) or self._copy(hint)
        if meant := meaning(kind):
            if hint not in self._copies:
                self._copies[hint], meant = hint, meant[parts] if parts else meant
                self._copies[hint] = hint if (new := self._adapted(meant)) == meant else new
            return self._copies[hint]
        if kind in (Iterable, Collection):  # It would check the items only as they are used.
            return self._adapted(list.__class_getitem__(parts or Any))
        if (adapted := tuple(map(self._adapted, parts))) != parts:
            return (UNIONS[0] if kind in UNIONS else kind)[adapted]
        return self._part(hint) if hint in (bytes, bytearray) else hint  # These are base64.

    def _marked(self, hint: Any, marks: tuple[Any, ...]) -> Any:
        """The type inside an `Annotated`. An encoder must see it as it is."""
        if key := next(filter(None, (getattr(m, "discriminator", None) for m in marks)), None):
            key = getattr(key, "discriminator", key)
            within = self if key in self._keys else Adapter(self._tags, (*self._keys, key))
            members = get_args(union) if get_origin(union := _bare(hint)) in UNIONS else [hint]
            return UNIONS[0][*map(within._adapted, members)]
        if any(hasattr(mark, "encoder") for mark in marks):
            return hint
        if hint in (bytes, bytearray):  # msgspec gives its limits as lengths of base64.
            limits = [each for mark in marks for each in getattr(mark, "metadata", [mark])]
            sizes = {k: n for m in limits for k in _LIMITS[-2:] if (n := getattr(m, k, None))}
            return self._part(Annotated[hint, msgspec.Meta(**sizes)])
        return self._adapted(hint)

    def _part(self, hint: Any) -> Any:
        """A plain field is read as it is everywhere else, whatever its neighbours are."""
        if (plain := schema.by_msgspec(hint)) is None or "$defs" in plain[0]:
            return self._adapted(hint)
        read = PlainValidator(lambda data: plain[1](msgspec.json.encode(data)))
        return Annotated[Any, read, WithJsonSchema(plain[0])]

    def _copy(self, hint: Any) -> Any:
        """A class with the same JSON, whose values are then made into the real ones."""
        kind, fields = get_origin(hint) or hint, _fields(hint)
        name, config = kind.__name__, getattr(kind, "__struct_config__", None)
        needed = [name for name, (*_, default) in fields.items() if default is _NEEDED]
        copy = _typing.TypedDict(name, {}, closed=bool(config and config.forbid_unknown_fields))
        if issubclass(kind, tuple) or (config and config.array_like):
            copy = _tuple_class(name, fields, defaults=[_UNSET] * (len(fields) - len(needed)))
        self._copies[hint] = Annotated[copy, AfterValidator(partial(_built, kind))]
        copy.__annotations__ = {each: self._field(*fields[each]) for each in fields}
        copy.__required_keys__ = frozenset(needed)
        copy.__doc__ = "" if (kind.__doc__ or "").startswith(f"{name}(") else kind.__doc__
        return self._copies[hint]

    def _field(self, key: str, hint: Any, default: Any) -> Any:
        given = {} if default is _NEEDED or default is _UNSET else {"default": default}
        given |= {"description": note} if (note := schema.note_in(hint)) else {}
        is_tag = key in self._keys and get_origin(_bare(hint)) is Literal
        inner = self._adapted(hint) if is_tag else self._part(hint)
        return Annotated[inner, Field(validation_alias=key, **given)]

    def _choice(self, classes: list[Any], tag: str) -> Any:
        options = []
        for member in classes:
            self._tags[get_origin(_bare(member)) or _bare(member)] = {tag: _name(member)}
            named: Any = {"$tag": {tag: {"type": "string", "enum": [_name(member)]}}}
            options.append(Annotated[self._adapted(member), Field(json_schema_extra=named)])
        choose = partial(_chosen, classes, tag)
        return Annotated[Any, PlainValidator(choose, json_schema_input_type=UNIONS[0][*options])]


def result_schema(hint: Any) -> dict[str, Any]:
    """A value is written with other keys than it is read from, and with no tag."""
    with suppress(pydantic.PydanticUserError, SchemaError), _quiet():
        adapter = pydantic.TypeAdapter[Any](hint)
        by_alias = "'serialize_by_alias': True" in repr(adapter.core_schema)
        return schema.flattened(adapter.json_schema(mode="serialization", by_alias=by_alias))
    return _shape(hint).schema


def _checked(adapter: pydantic.TypeAdapter[Any], text: str, by_model: bool = False) -> Any:
    try:  # Results and the log have fields by name: an alias may go only one way.
        return adapter.validate_json(text, by_name=True, context=by_model)
    except pydantic.ValidationError as error:
        found = [(each["msg"], "".join(map(_step, each["loc"]))) for each in error.errors()[:10]]
        raise ValueError("; ".join(m + f" - at `${at}`" * bool(at) for m, at in found)) from None


def _step(key: str | int) -> str:
    """A key with brackets is pydantic's name for a member of a union."""
    return f"[{key}]" if isinstance(key, int) else "" if "[" in key else f".{key}"


def _translated(mark: Any) -> list[Any]:
    if not isinstance(mark, msgspec.Meta):
        return [mark]
    given = {key: value for key in _SHARED if (value := getattr(mark, key)) is not None}
    field = Field(json_schema_extra=mark.extra_json_schema, **given)
    zoned = AfterValidator(lambda at: at and msgspec.convert(at, Annotated[type(at), mark]))
    return [field] if mark.tz is None else [field, zoned]


def _fields(hint: Any) -> dict[str, tuple[str, Any, Any]]:
    """By name, each field's key in JSON, its hint and its default."""
    kind, hints = get_origin(hint) or hint, schema.hints_of(hint)
    needed = set(getattr(kind, "__required_keys__", ()))
    for name, inner in hints.items():
        found = inspect_annotation(inner, annotation_source=AnnotationSource.ANY)
        inner = Any if found.type is UNKNOWN else found.type  # Without `Required` and the like.
        hints[name] = Annotated[inner, *found.metadata] if found.metadata else inner
        if found.qualifiers & {"required", "not_required"}:  # The class misses it in a string.
            (needed.add if "required" in found.qualifiers else needed.discard)(name)
    if _typing.is_typeddict(kind):
        return {k: (k, inner, _NEEDED if k in needed else _UNSET) for k, inner in hints.items()}
    fields: dict[str, Any] = {k: (k, hints.get(k, Any), _UNSET) for k in _set_later(kind)}
    keys = {field.alias: field.name for field in getattr(kind, "__attrs_attrs__", ())}
    if config := getattr(kind, "__struct_config__", None):
        keys = {field.name: field.encode_name for field in msgspec.structs.fields(kind)}
        if config.tag_field:
            fields["struct_tag"] = config.tag_field, Literal[config.tag], _NEEDED
    for name, parameter in inspect.signature(kind).parameters.items():
        inner, default = hints.get(name, hints.get(keys.get(name, name), Any)), parameter.default
        if schema.is_field(default):
            inner, default = Annotated[inner, default], _NEEDED
        is_made = default is attrs.NOTHING or repr(default) == "<factory>"
        fields[name] = keys.get(name, name), inner, _UNSET if is_made else default
    return fields


def _set_later(kind: Any) -> list[str]:
    """The fields with `init=False`."""
    fields = getattr(kind, "__attrs_attrs__", getattr(kind, "__dataclass_fields__", {}).values())
    return [field.name for field in fields if not field.init]


def _built(kind: Any, copy: Any) -> Any:
    given = copy if isinstance(copy, dict) else copy._asdict()
    given = {k: value for k, value in given.items() if value is not _UNSET and k != "struct_tag"}
    later = {name: given.pop(name) for name in _set_later(kind) if name in given}
    value = kind(**given)
    for name, each in later.items():
        object.__setattr__(value, name, each)
    return value


def _keys(hint: Any) -> dict[str, Any] | None:
    """The hint of each key, if the hint is a class whose JSON is an object."""
    kind = get_origin(hint := _bare(hint)) or hint
    if isinstance(fields := getattr(kind, "__pydantic_fields__", None), dict):
        keys = {field.alias or name: field.annotation for name, field in fields.items()}
        return None if issubclass(kind, pydantic.RootModel) else keys
    if is_record(kind) and not issubclass(kind, tuple):
        return {key: inner for key, inner, _ in _fields(hint).values()}
    return None


def _tag(classes: list[Any]) -> str:
    """A free key to name the class in. None is needed if a `Literal` tells them apart."""
    keys = [_keys(each) or {} for each in classes]
    for key in keys[0] if keys else ():
        marks = {mark for each in keys if get_origin(mark := _bare(each.get(key))) is Literal}
        if len(marks) == len(keys):
            return ""
    tag = "type"
    while any(tag in each for each in keys):
        tag += "_"
    return tag if len(classes) > 1 else ""


def _chosen(classes: list[Any], tag: str, data: Any, info: pydantic.ValidationInfo) -> Any:
    """The class that is named, or else the one that has a place for most of the fields."""
    if isinstance(data, dict) and tag in data:
        names, data = " or ".join(map(_name, classes)), dict(data)
        meant = data.pop(tag)
        if not (classes := [each for each in classes if _name(each) == meant]):
            raise ValueError(f"`{tag}` must be {names}, not {meant!r:.60}")
    fits, problems = collections.defaultdict[int, dict[str, Any]](dict), []
    for member, shape in zip(classes, map(_shape, classes), strict=True):
        try:
            value = shape.decode(values.to_json(data), by_model=bool(info.context))
            fits[len(shape.schema.get("properties", {}).keys() & data)][_name(member)] = value
        except ValueError as error:
            problems.append(f"as {_name(member)}: {error}")
    if not fits:
        raise ValueError("; ".join(problems))
    # The log names every class but a `TypedDict`, whose values do not know their class.
    first, *others = sorted((best := fits[max(fits)]).values(), key=lambda v: type(v) is not dict)
    if any(other != first for other in others) and (info.context or type(first) is not dict):
        raise ValueError(f"this could be {' or '.join(best)}: say which in `{tag}`")
    return first


def _bare(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        return _bare(get_args(hint)[0])
    return _bare(meant) if not get_args(hint) and (meant := meaning(hint)) else hint


def _name(hint: Any) -> str:
    hint = _bare(hint)
    return str(hint) if get_args(hint) else getattr(hint, "__name__", type(hint).__name__)
