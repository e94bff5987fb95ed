"""JSON Schema and validation from type hints, by msgspec. Pydantic models do their own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec
from returns.result import Failure, Result, Success

from effectagent.tools.hints import limited, refuse_unchecked

T = TypeVar("T")
_FENCE = re.compile(r"```(?:json)?[^\S\n]*\n(.*?)```", re.DOTALL | re.IGNORECASE)
_THINKING = re.compile(r"(?ms)\A(\s*<think>.*?|.*?^)</think>")
# Each tries only its first opening bracket: a model that loops can write a million of them.
_ALONE = (re.compile(r"(?ms)(?>.*?^(?=[\[{]))(.*[\]}])\s*\Z"),)
_BARE = (  # Prose has brackets too, as in "see [1]", so a list like those must stand apart.
    re.compile(r"(?ms)(?>.*?(?:^|:)[ \t`]*(?=\[))(.*\])[ \t`.\r]*$"),
    re.compile(r'(?s)(?>.*?(?=\[\s*[{"]))(.*\])'),
    re.compile(r"(?s)(?>.*?(?=\{))(.*\})"),
)


def _validate_foreign(kind: Any, value: Any) -> Any:
    if hasattr(kind, "__fspath__"):
        return kind(value)
    if not hasattr(kind, "model_validate"):
        raise NotImplementedError
    return kind.model_validate_json(msgspec.json.encode(value))  # A strict model knows JSON.


def _describe_foreign(kind: Any) -> dict[str, Any]:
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
        self._decoder = msgspec.json.Decoder(kind, strict=False, dec_hook=_validate_foreign)

    def parse(self, text: str) -> Result[T, str]:
        try:
            return Success(self._decoder.decode(text))
        except (
            ValueError,
            TypeError,
            AssertionError,
            RecursionError,
            msgspec.MsgspecError,
        ) as error:
            return Failure(str(error))

    def find(self, text: str) -> Result[T, str]:
        """Parse a model's answer, which may wrap its JSON in a code fence or in prose."""
        answer = _THINKING.sub("", text)
        *fenced, rest = _FENCE.split(answer)
        spans = filter(None, (way.match(rest) for way in (_ALONE if fenced else _BARE)))
        bare = [span[1] for span in sorted(spans, key=lambda span: span.start(1))]
        # The last JSON is the answer. An earlier one is a draft, however well it fits.
        found = [text, answer, *bare[:1], *fenced[::-2]]
        return self.parse(next(filter(_is_json, found), found[min(2, len(found) - 1)]))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return False
    return True


def to_json(value: object) -> str:
    """Non-ASCII text stays as it is: escapes would cost several times the tokens."""
    return msgspec.json.encode(value, enc_hook=_dump_foreign).decode()
