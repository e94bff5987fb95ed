"""For any type hint: its JSON Schema, and a checked value from JSON.

msgspec reads plain hints, and is quick to import. pydantic reads all the rest: see `adapted`.
"""

import re
from contextlib import suppress
from datetime import datetime, time
from types import UnionType
from typing import Annotated, Any, Generic, TypeVar, Union, get_args, get_origin

import msgspec
from returns.result import Failure, Result, Success
from typing_extensions import get_type_hints, is_typeddict

from effectagent.features.function_tools import guided, values

T = TypeVar("T")
UNIONS: tuple[Any, ...] = (Union, UnionType)
_PLACES = re.compile(r" - at `\$([^`]*)` - at `\$([^`]*)`")
_RECORDS = ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__", "_fields")
_INVALID = (TypeError, ValueError, AssertionError, RecursionError, msgspec.MsgspecError)


class Shape(Generic[T]):
    """A type as JSON. A hint that has no JSON form raises `TypeError`."""

    def __init__(self, hint: Any) -> None:
        self._tags: dict[Any, dict[str, str]] = {}  # What names a class within its union.
        if not (found := by_msgspec(hint)):
            from effectagent.features.function_tools.adapted import Adapter

            found = Adapter(self._tags).read(hint)
        self.schema, self._read, self._has_decimals = found
        self._private = "'_" in repr(self.schema)  # msgspec writes no such field of attrs.

    def decode(self, text: str, *, by_model: bool = False) -> T:
        """It raises `ValueError`, in words for a model."""
        try:
            if by_model and self._has_decimals:
                text = guided.with_sound_decimals(text, self.schema)
            value: T = self._read(text, by_model) if self._tags else self._read(text)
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
        return self.parse(values.to_json(data)).swap().value_or(None)

    def encode(self, value: T) -> str:
        """What `decode` gives the value back from. With no JSON form, it raises `TypeError`."""
        try:
            return values.for_log(value, self._tags, self._private, self.decode)
        except RecursionError:
            raise TypeError("JSON has no cycles, and no tuples as keys") from None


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
    return msgspec.json.decode(msgspec.json.encode(whole, enc_hook=values.shown), type=dict)
