"""Finding a typed answer in what a model wrote."""

import re
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from returns.result import Result, Success

from effectagent.features.function_tools.guided import filled
from effectagent.features.function_tools.schema import Shape
from effectagent.features.function_tools.values import to_json
from effectagent.rules import without_thinking

T = TypeVar("T")
_JSON = Shape[Any](Any)
_FENCE = re.compile(  # Backticks inside a JSON string do not close it.
    r'(?i)```(?:json)?[^\S\n]*\n((?:(?<!\\)"(?:[^"\\\n]|\\.)*+"|[^`]|`(?!``))*+)```'
)
_OPENING = re.compile(r"(?m)\{|^\[")
# Each tries only its first opening bracket: a model that loops can write a million of them.
_ALONE = (re.compile(r"(?ms)(?>.*?^(?=[\[{]))(.*[\]}])\s*\Z"),)
_BARE = (  # Prose has brackets too, as in "see [1]", so a list like those must stand apart.
    re.compile(r"(?ms)(?>.*?(?:^|:)[ \t`]*(?=\[))(.*\])[ \t`.\r]*$"),
    re.compile(r'(?s)(?>.*?(?=\[\s*[{"]))(.*\])'),
    re.compile(r"(?s)(?>.*?(?=\{))(.*\})"),
)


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

    def so_far(self, text: str) -> list[T]:
        """The value that the start of an answer holds, in a list, or an empty list."""
        from pydantic_core import from_json

        with suppress(ValueError, RecursionError):
            if start := _OPENING.search(text := without_thinking(text)):
                data = from_json(text[start.start() :], allow_partial="trailing-strings")
                if self._field and isinstance(data, dict):
                    data = data.get(self._field, data)
                return [self._shape.decode(to_json(filled(data, self._shape.schema)))]
        return []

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
    valid = (each for each in found if isinstance(_JSON.parse(each), Success))
    return next(valid, found[min(2, len(found) - 1)])
