"""The parts of an A2A message, as text for a model."""

from __future__ import annotations

import json
from collections.abc import Iterable
from itertools import groupby

from a2a.types import Part
from google.protobuf.json_format import MessageToDict


def text_of(parts: Iterable[Part], between: str = "\n") -> str:
    """`between` joins neighbouring texts. Data and files always get a line of their own."""
    runs = groupby(parts, lambda part: part.HasField("text"))
    return "\n".join((between if is_text else "\n").join(map(_text, run)) for is_text, run in runs)


def _text(part: Part) -> str:
    if part.HasField("data"):
        data = json.loads(json.dumps(MessageToDict(part.data)), parse_float=_number)
        return json.dumps(data, ensure_ascii=False)
    if part.HasField("url") or part.HasField("raw"):
        where = part.url or f"{len(part.raw):,} bytes, not shown"
        return f"[file {part.filename or part.media_type}: {where}]"
    return part.text


def _number(text: str) -> float:
    """Protobuf has only floats, so 3 arrives as 3.0."""
    return int(text[:-2]) if text.endswith(".0") else float(text)
