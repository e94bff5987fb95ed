"""From an MCP result to what a model can be sent."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from effectagent.domain import Image
from effectagent.services import ToolOutput

MAX_IMAGE = 5_000_000  # Characters of base64: the most that every provider takes.
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)", re.S
)


def to_output(result: Any) -> ToolOutput:
    """From the result of a tool."""
    parts = [to_part(block) for block in result.content]
    data = result.structured_content
    if data is not None and not _is_said(data, [part for part in parts if isinstance(part, str)]):
        text = json.dumps(data, ensure_ascii=False)
        for block in result.content:
            if encoded := getattr(block, "data", None):  # Some servers repeat their images here.
                text = text.replace(encoded, "...")
        parts.append(text)
    return joined(parts, bool(result.is_error))


def joined(parts: Sequence[str | Image], is_error: bool = False) -> ToolOutput:
    text = "\n".join(part for part in parts if part and isinstance(part, str))
    return ToolOutput(text, tuple(part for part in parts if isinstance(part, Image)), is_error)


def _is_said(data: object, texts: Sequence[str]) -> bool:
    """Whether the text already holds the data, as it does from most servers."""
    values = [_parsed(text) for text in texts]
    forms = [*texts, *values, *([texts, values] if texts else [])]
    # SDKs wrap a value that is no object in an object with one key.
    return data in forms or (isinstance(data, dict) and any([*data.values()] == [f] for f in forms))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def to_part(block: Any) -> str | Image:
    """From a block of content, or the contents of a resource."""
    kind = getattr(block, "type", "binary")
    item = block.resource if kind == "resource" else block
    if isinstance(text := getattr(item, "text", None), str):
        return text
    if kind == "resource_link":
        return f"[{item.name}]({item.uri}) {item.description or ''}".strip()
    data = getattr(item, "data", None) or getattr(item, "blob", "")
    kind = getattr(item, "mime_type", None) or kind
    if kind.startswith("text/") or kind == "application/json":
        with suppress(ValueError):
            return base64.b64decode(data).decode()
    return _image(data) or f"[{kind} content was left out: it is too large, or no model takes it]"


def _image(data: str) -> Image | None:
    """Judged by its bytes: an image that a provider refuses would fail every later request."""
    try:
        raw = base64.b64decode(data) if len(data) <= MAX_IMAGE else b""
    except ValueError:
        return None
    found = _IMAGE.match(raw)
    return Image(f"image/{found.lastgroup}", base64.b64encode(raw).decode()) if found else None
