"""The parts of an A2A message, as text for a model."""

from __future__ import annotations

import json
from collections.abc import Iterable

from a2a.types import Part
from google.protobuf.json_format import MessageToDict


def text_of(parts: Iterable[Part], between: str = "\n") -> str:
    return between.join(map(_text, parts))


def _text(part: Part) -> str:
    if part.HasField("data"):
        return json.dumps(MessageToDict(part.data), ensure_ascii=False)
    if part.HasField("url") or part.HasField("raw"):
        where = part.url or f"{len(part.raw):,} bytes, not shown"
        return f"[file {part.filename or part.media_type}: {where}]"
    return part.text
