"""From an MCP result to what a model can be sent."""

from __future__ import annotations

import base64
import json
import re
from typing import Any

from effectagent.domain import Image
from effectagent.services import ToolOutput

MAX_IMAGE = 5_000_000  # Characters of base64: the most that every provider takes.
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)", re.S
)


def to_output(result: Any) -> ToolOutput:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if not any(texts) and result.structured_content is not None:
        texts = [json.dumps(result.structured_content, ensure_ascii=False)]
    images = tuple(part for part in parts if isinstance(part, Image))
    return ToolOutput("\n".join(texts), images, bool(result.is_error))


def _part(block: Any) -> str | Image:
    item = block.resource if block.type == "resource" else block
    if isinstance(text := getattr(item, "text", None), str):
        return text
    if block.type == "resource_link":
        return f"[{item.name}]({item.uri}) {item.description or ''}".strip()
    data = getattr(item, "data", None) or getattr(item, "blob", "")
    kind = getattr(item, "mime_type", None) or block.type
    return _image(data) or f"[{kind} content was left out: it is too large, or no model takes it]"


def _image(data: str) -> Image | None:
    """Judged by its bytes: an image that a provider refuses would fail every later request."""
    try:
        raw = base64.b64decode(data) if len(data) <= MAX_IMAGE else b""
    except ValueError:
        return None
    found = _IMAGE.match(raw)
    return Image(f"image/{found.lastgroup}", base64.b64encode(raw).decode()) if found else None
