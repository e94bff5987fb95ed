"""JSON Schema and validation from type hints, by msgspec. Pydantic models do their own."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin

import msgspec
from returns.result import Failure, Result, Success

from effectagent.core.run.thinking import without_thinking
from effectagent.features.function_tools.hints import Choice, limited, refuse_unchecked

T = TypeVar("T")
_FENCE = re.compile(r"```(?:json)?[^\S\n]*\n(.*?)```", re.DOTALL | re.IGNORECASE)
# Each tries only its first opening bracket: a model that loops can write a million of them.
_ALONE = (re.compile(r"(?ms)(?>.*?^(?=[\[{]))(.*[\]}])\s*\Z"),)
_BARE = (  # Prose has brackets too, as in "see [1]", so a list like those must stand apart.
    re.compile(r"(?ms)(?>.*?(?:^|:)[ \t`]*(?=\[))(.*\])[ \t`.\r]*$"),
    re.compile(r'(?s)(?>.*?(?=\[\s*[{"]))(.*\])'),
    re.compile(r"(?s)(?>.*?(?=\{))(.*\})"),
)


def _validate_foreign(kind: Any, value: Any) -> Any:
    if isinstance(kind, Choice):
        return _options(kind).choose(value)
    if hasattr(kind, "__fspath__"):
        return kind(value)
    if not hasattr(kind, "model_validate"):
        raise NotImplementedError
    return kind.model_validate_json(msgspec.json.encode(value))  # A strict model knows JSON.


def _describe_foreign(kind: Any) -> dict[str, Any]:
    if isinstance(kind, Choice):
        return _options(kind).schema()
    if hasattr(kind, "__fspath__"):
        return {"type": "string"}
    if not hasattr(kind, "model_json_schema"):
        raise TypeError(f"{getattr(kind, '__name__', kind)} is not data that a model can write")
    return dict(kind.model_json_schema())


def _dump_foreign(value: Any) -> Any:
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # Such as a database row.
        return dict(value)
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def _flatten(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline references, which some providers refuse, and drop titles, which only cost tokens."""
    definitions: dict[str, Any] = {}
    recursive: dict[str, Any] = {}

    def walk(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [walk(value, path) for value in node]
        if not isinstance(node, dict):
            return node
        definitions.update(node.get("$defs", {}))
        flat = {}
        if name := node.get("$ref", "").rpartition("/")[2]:
            if name in path:
                recursive[name] = None
                return node
            flat = walk(definitions[name], (*path, name))
        for key, value in node.items():
            if key == "properties":
                flat[key] = {field: walk(inner, path) for field, inner in value.items()}
            elif key in ("default", "enum", "const", "examples"):
                flat[key] = value
            elif key not in ("title", "$ref", "$defs"):
                flat[key] = walk(value, path)
        return flat

    result: dict[str, Any] = walk(schema, ())
    while unwritten := [name for name, body in recursive.items() if body is None]:
        recursive[unwritten[0]] = walk(definitions[unwritten[0]], (unwritten[0],))
    return {**result, "$defs": recursive} if recursive else result


class Shape(Generic[T]):
    """A type as a model sees it: a schema to follow, and a parser that says what is wrong."""

    def __init__(self, kind: Any) -> None:
        refuse_unchecked(kind)
        kind = limited(kind)
        self.schema: Mapping[str, Any] = _flatten(
            msgspec.json.schema(kind, schema_hook=_describe_foreign)
        )
        # Not strict: models often write "5" for 5.
        self._decoder: msgspec.json.Decoder[T] = msgspec.json.Decoder(
            kind, strict=False, dec_hook=_validate_foreign
        )

    def decode(self, text: str) -> T:
        """Raises `ValueError`, in words for a model."""
        try:
            return self._decoder.decode(text)
        except (TypeError, AssertionError, RecursionError, msgspec.MsgspecError) as error:
            raise ValueError(str(error)) from None

    def parse(self, text: str) -> Result[T, str]:
        try:
            return Success(self.decode(text))
        except ValueError as error:
            return Failure(str(error))


class Output(Generic[T]):
    """The type of an answer. Providers hold a model only to the schema of an object.

    So any other type, such as a list or a union, is asked for as the one field of an object. A
    model that leaves that object out is understood too.
    """

    def __init__(self, kind: Any) -> None:
        self._shape = Shape[T](kind)
        self.schema = self._shape.schema
        self._field = ""
        if self.schema.get("type") != "object":
            self._field, inner = "answer", dict(self.schema)
            while f'"{self._field}"' in to_json(inner):  # It must be no field of a member.
                self._field += "_"
            shared = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
            fields = {"properties": {self._field: inner}, "required": [self._field]}
            self.schema = {"type": "object", **fields, **shared}

    def find(self, text: str) -> Result[T, str]:
        """Parse a model's answer, which may wrap its JSON in a code fence or in prose."""
        return self._shape.parse(_json_in(self.unwrapped(text)))

    def unwrapped(self, text: str) -> str:
        """The answer without the object that we asked for around it."""
        if self._field:
            with suppress(ValueError, RecursionError, msgspec.MsgspecError):
                fields = msgspec.json.decode(_json_in(text), type=dict[str, msgspec.Raw])
                if self._field in fields:
                    return bytes(fields[self._field]).decode()
        return text


def _json_in(text: str) -> str:
    answer = without_thinking(text)
    *fenced, rest = _FENCE.split(answer)
    spans = filter(None, (way.match(rest) for way in (_ALONE if fenced else _BARE)))
    bare = [span[1] for span in sorted(spans, key=lambda span: span.start(1))]
    # The last JSON is the answer. An earlier one is a draft, however well it fits.
    found = [text, answer, *bare[:1], *fenced[::-2]]
    return next(filter(_is_json, found), found[min(2, len(found) - 1)])


class _Options:
    """The members of a union. A model names the class that it means in a field that we add."""

    def __init__(self, members: Sequence[Any]) -> None:
        self._shapes = [(_name(member), Shape[Any](member)) for member in members]
        classes = [s.schema["properties"] for _, s in self._shapes if "properties" in s.schema]
        self._tag = "type"
        while any(self._tag in fields for fields in classes):
            self._tag += "_"
        # Classes that each have a `Literal` field of one name need no help from us.
        marks = [
            {k for k, v in fields.items() if v.keys() & {"enum", "const"}} for fields in classes
        ]
        differ = (len({repr(fields[key]) for fields in classes}) for key in _common(marks))
        self._tagged = len(classes) > 1 and len(classes) not in differ

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [self._described(name, shape.schema) for name, shape in self._shapes]}

    def _described(self, name: str, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (self._tagged and "properties" in schema):
            return schema
        properties = {self._tag: {"type": "string", "enum": [name]}, **schema["properties"]}
        required = [self._tag, *schema.get("required", ())]
        return {**schema, "properties": properties, "required": required}

    def choose(self, value: Any) -> Any:
        """The member that is named, or else the one that has a place for most of the fields."""
        shapes = self._shapes
        if self._tagged and isinstance(value, dict) and self._tag in value:
            named, value = value[self._tag], {k: v for k, v in value.items() if k != self._tag}
            if not (shapes := [(name, shape) for name, shape in shapes if name == named]):
                names = " or ".join(name for name, _ in self._shapes)
                raise ValueError(f"`{self._tag}` must be {names}, not {named!r:.60}")
        text = to_json(value)
        tried = [(name, shape, shape.parse(text)) for name, shape in shapes]
        fits = [
            (_fit(shape, value, r.unwrap()), n, r) for n, shape, r in tried if type(r) is Success
        ]
        if not fits:
            raise ValueError("; ".join(f"as {name}: {r.failure()}" for name, _, r in tried))
        best = [each for each in fits if each[0] == max(fit for fit, _, _ in fits)]
        if len(best) > 1 and self._tagged and isinstance(value, dict):
            names = " or ".join(name for _, name, _ in best)
            raise ValueError(f"this could be {names}: say which in `{self._tag}`")
        return best[0][2].unwrap()


@functools.lru_cache(maxsize=256)
def _options(choice: Choice) -> _Options:
    return _Options(choice.members)


def _common(sets: Sequence[set[str]]) -> set[str]:
    return set.intersection(*sets) if sets else set()


def _name(kind: Any) -> str:
    if get_origin(kind) is Annotated:
        return _name(get_args(kind)[0])
    return str(kind) if get_args(kind) else getattr(kind, "__name__", str(kind))


def _fit(shape: Shape[Any], given: Any, parsed: Any) -> int:
    """How much of what was given a member keeps as it is."""
    if isinstance(given, dict):
        return len(given.keys() & shape.schema.get("properties", ()))
    return type(parsed) is type(given)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return False
    return True


def to_json(value: object) -> str:
    """Non-ASCII text stays as it is: escapes would cost several times the tokens."""
    return msgspec.json.encode(value, enc_hook=_dump_foreign).decode()
