"""For any type hint: its JSON Schema, a checked value from JSON, and JSON from a value.

msgspec reads plain hints, and is quick to import. pydantic reads all the rest: see `adapted`.
"""

import dataclasses
import json
import re
from collections import deque
from collections.abc import Callable, Mapping, MappingView
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, Generic, TypeVar, Union, get_args, get_origin

import attrs
import msgspec
from returns.result import Failure, Result, Success
from typing_extensions import get_type_hints, is_typeddict

T = TypeVar("T")
UNIONS: tuple[Any, ...] = (Union, UnionType)
_PLACES = re.compile(r" - at `\$([^`]*)` - at `\$([^`]*)`")
_QUOTED = re.compile('NaN"|Infinity"')
_exact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_RECORDS = ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__", "_fields")
_INVALID = (TypeError, ValueError, AssertionError, RecursionError, msgspec.MsgspecError)
_LISTS: tuple[Any, ...] = (MappingView, deque, range)


class Shape(Generic[T]):
    """A type as JSON. A hint that has no JSON form raises `TypeError`."""

    def __init__(self, hint: Any) -> None:
        self._tags: dict[Any, dict[str, str]] = {}  # What names a class within its union.
        if not (found := by_msgspec(hint)):
            from effectagent.features.function_tools.adapted import Adapter

            found = Adapter(self._tags).read(hint)
        self.schema, self._read, self._has_decimals = found

    def decode(self, text: str, *, by_model: bool = False) -> T:
        """It raises `ValueError`, in words for a model."""
        try:
            if by_model and self._has_decimals:
                text = _with_sound_decimals(text, self.schema)
            value: T = self._read(text)
        except _INVALID as error:
            raise ValueError(_PLACES.sub(r" - at `$\2\1`", str(error))) from None
        return value

    def parse(self, text: str) -> Result[T, str]:
        try:
            return Success(self.decode(text, by_model=True))
        except ValueError as error:
            return Failure(str(error))

    def problem(self, data: Any) -> str | None:
        """Why the data does not fit, if it does not."""
        return self.parse(to_json(data)).swap().value_or(None)

    def from_data(self, data: Any) -> T:
        return self.decode(to_json(data))

    def encode(self, value: T) -> str:
        """What `decode` gives the value back from. With no JSON form, it raises `TypeError`."""
        text = to_json(rebuilt(value, self._tagged) if self._tags else value, _stored)
        if (valid := quoted(text)) != text:
            back = to_json(self.decode(valid), _stored)
            if len(_QUOTED.findall(back)) > len(_QUOTED.findall(text)):
                raise TypeError("NaN and infinity can be stored only where the type is `float`")
        return valid

    def _tagged(self, value: Any) -> Any:
        if (tag := self._tags.get(type(value))) is None:
            return value
        return tag | (_stored(value) if hasattr(value, "model_dump") else _as_dict(value))


def by_msgspec(hint: Any) -> tuple[dict[str, Any], Any, bool] | None:
    """A plain hint's schema, its reader, and whether it holds a `Decimal`."""

    def refuse(kind: type) -> Any:  # Or it takes any class that has a note.
        raise TypeError(kind)

    with suppress(TypeError):
        if not _is_passed_over(hint, set()):
            read = msgspec.json.Decoder(hint, strict=False).decode  # Models write "5" for 5.
            schema = flattened(msgspec.json.schema(hint, schema_hook=refuse))
            return schema, read, "'decimal'" in repr(schema)
    return None


def _is_passed_over(hint: Any, seen: set[Any]) -> bool:
    """Whether msgspec would miss a check in silence, or leave the format of a time unsaid."""
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Annotated:
        foreign = any(not isinstance(mark, str | msgspec.Meta) for mark in parts[1:])
        return foreign or _is_passed_over(parts[0], seen)
    if kind in (datetime, time) or is_field(hint) or is_pydantics(kind):
        return True
    if (is_record(kind) or meaning(kind)) and kind not in seen:
        seen.add(kind)
        defaults = [field.default for field in getattr(kind, _RECORDS[0], {}).values()]
        inner = [meaning(kind)] if meaning(kind) else hints_of(kind).values()
        parts += (*inner, *filter(is_field, defaults))
    return any(_is_passed_over(part, seen) for part in parts)


def is_field(value: object) -> bool:
    return type(value).__name__ == "FieldInfo"


def is_pydantics(kind: Any) -> bool:
    return hasattr(kind, "__get_pydantic_core_schema__") or hasattr(kind, "__pydantic_validator__")


def is_record(kind: Any) -> bool:
    has_fields = is_typeddict(kind) or any(hasattr(kind, mark) for mark in _RECORDS)
    return isinstance(kind, type) and has_fields and not is_pydantics(kind)


def hints_of(record: Any) -> dict[str, Any]:
    """The hint of each field, with the arguments of a generic class and its bases filled in."""
    kind = get_origin(record) or record
    hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    for base in getattr(kind, "__orig_bases__", ()):
        if is_record(get_origin(base)):
            bare = hints_of(get_origin(base))
            hints |= {k: inner for k, inner in hints_of(base).items() if hints[k] == bare[k]}
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(record), strict=False))
    if (whole := tuple.__class_getitem__((*hints.values(),))).__parameters__:
        whole = whole[*(given.get(each, each) for each in whole.__parameters__)]
    return dict(zip(hints, get_args(whole), strict=True))


def meaning(alias: Any) -> Any:
    """What a `type` statement or a `NewType` stands for."""
    return getattr(alias, "__supertype__", None) or getattr(alias, "__value__", None)


def note_in(hint: Any) -> str:
    """What its `Annotated` says of a hint, also where that is optional."""
    if type(None) in (parts := get_args(hint)) and get_origin(hint) in UNIONS and len(parts) == 2:
        return note_in(parts[0]) or note_in(parts[1])
    marks = getattr(hint, "__metadata__", ())
    notes = (getattr(m, "description", None) or getattr(m, "documentation", m) for m in marks)
    return next((note for note in notes if isinstance(note, str)), "")


def flattened(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline references, which some providers refuse, and drop titles, which only cost tokens."""
    known, shared = schema.get("$defs", {}), dict[str, Any]()  # Those that hold themselves stay.

    def walk(node: Any, path: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return [walk(each, path) for each in node] if isinstance(node, list) else node
        flat, tag = dict[str, Any](), node.get("$tag")  # It names a class within its union.
        if target := known.get(name := node.get("$ref", "").rpartition("/")[2]):
            if tag:
                name, target = "_".join([name, *tag]), target | {"$tag": tag}
            if name in path and name not in shared:
                shared[name] = {}
                shared[name] = walk(target, (name,))
            flat = {"$ref": f"#/$defs/{name}"} if name in path else walk(target, (*path, name))
        elif tag and "properties" in node:
            needed = [*tag, *node.get("required", ())]
            node = node | {"properties": tag | node["properties"], "required": needed}
        for key, value in node.items():
            if key in ("properties", "patternProperties"):
                flat[key] = {field: walk(inner, path) for field, inner in value.items()}
            elif key not in ("title", "discriminator", "$tag", "$ref", "$defs"):
                is_data = key in ("default", "enum", "const", "examples")
                flat[key] = value if is_data else walk(value, path)
        return flat

    whole = walk(schema, ()) | ({"$defs": shared} if shared else {})
    return msgspec.json.decode(msgspec.json.encode(whole, enc_hook=_shown), type=dict)


def _with_sound_decimals(text: str, schema: dict[str, Any]) -> str:
    """pydantic reads a number through a float, which loses digits, and msgspec takes "NaN"."""

    def sound(part: Any, options: list[Any]) -> Any:
        kinds = {str(each.get("format", each.get("type"))) for each in options} - {"null"}
        if kinds == {"decimal"} and isinstance(part, str | Decimal):
            if "n" in str(part).lower():  # As each spelling of NaN and of infinity has.
                raise ValueError(f"Expected a finite number, got {part!r:.60}")
            return str(part)
        if not isinstance(part, Decimal):
            return part
        loses = Decimal(repr(float(part))) != part
        return str(part) if loses and kinds & {"number", "decimal"} else float(part)

    with suppress(ArithmeticError):  # No `Decimal` holds it either.
        return json.dumps(guided(json.loads(text, parse_float=Decimal), schema, sound))
    return text


def guided(data: Any, whole: dict[str, Any], change: Callable[[Any, list[Any]], Any]) -> Any:
    """Apply `change` to the data and then to each part, with the schemas that it may follow."""

    def opened(node: Any) -> list[Any]:
        if not isinstance(node, dict):
            return []
        node = whole.get("$defs", {}).get(node.get("$ref", "").rpartition("/")[2], node)
        members = node.get("anyOf") or node.get("oneOf") or ()
        return [option for each in members for option in opened(each)] or [node]

    def walk(data: Any, nodes: list[Any]) -> Any:
        options = list({id(each): each for node in nodes for each in opened(node)}.values())
        options = [each for each in options if _may_be(data, each)] or options
        if isinstance(data := change(data, options), dict):
            return {k: walk(part, [_part(o, k) for o in options]) for k, part in data.items()}
        if isinstance(data, list):
            return [walk(part, [_part(o, n) for o in options]) for n, part in enumerate(data)]
        return data

    return walk(data, [whole])


def _may_be(data: Any, schema: dict[str, Any]) -> bool:
    if not isinstance(data, dict):
        return isinstance(data, list) and schema.get("type") == "array"
    fields = schema.get("properties", {})
    return all(
        key in fields and value in fields[key].get("enum", [fields[key].get("const", value)])
        for key, value in data.items()
    )


def _part(schema: dict[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        return schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    return first[key] if key < len(first := schema.get("prefixItems", ())) else schema.get("items")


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


def to_json(value: object, hook: Callable[[Any], Any] = _shown, **options: Any) -> str:
    """Any value, for a model to read. Non-ASCII text stays as it is, since escapes cost tokens."""
    if "null" in (text := msgspec.json.encode(value, enc_hook=hook, **options).decode()):
        with suppress(TypeError):  # msgspec writes NaN and infinity as null, but takes more keys.
            exact = _exact(msgspec.to_builtins(value, enc_hook=hook, str_keys=True, **options))
            return text if quoted(exact) == exact else exact
    return text


def quoted(text: str) -> str:
    """JSON has no NaN or infinity, so they become text, which a `float` reads."""
    may_have = "NaN" in text or "Infinity" in text
    return _exact(json.loads(text, parse_constant=str)) if may_have else text
