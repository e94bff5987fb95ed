"""Mending what a server sends, before the SDK reads it.

The SDK refuses a whole message for one fault in it. So half an emoji would cost a result, and one
tool with an odd schema would cost all the tools of its server.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx2
from mcp.types import ContentBlock
from pydantic import TypeAdapter

ENCODING = "effectagent_mcp"  # UTF-8 that is mended as it is read.
_BLOCK: TypeAdapter[ContentBlock] = TypeAdapter(ContentBlock)

# Valid escapes match too, so that the scan never starts in the middle of one.
_HALF = re.compile(
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\"
    r"|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
# JSON allows none of these outside a string, so each can be escaped wherever it is.
_RAW = [*map(chr, {*range(0x20), 0x85, 0x2028, 0x2029} - {*b"\t\n\r"})]


def _mended(lines: str) -> str:
    """It runs on the event loop, where plain searches are ten times quicker than one regex."""
    if "\\ud" in lines or "\\uD" in lines:
        lines = _HALF.sub(lambda found: "\ufffd" if found[1] else found[0], lines)
    for raw in _RAW:
        if raw in lines:
            lines = lines.replace(raw, f"\\u{ord(raw):04x}")
    # A bare tab is a fault inside a string, and means no more than a space outside one.
    return lines.removeprefix("\ufeff").replace("\n\ufeff", "\n").replace("\t", " ")


class _Decoder(codecs.IncrementalDecoder):
    """Gives whole lines of JSON, since a chunk may end in the middle of an escape."""

    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._held = bytearray()

    def decode(self, input: Any, final: bool = False) -> str:
        end = len(input) if final else max(input.rfind(b"\n"), input.rfind(b"\r")) + 1
        if not (end or final):
            self._held += input
            return ""
        lines, self._held = self._held + input[:end], bytearray(input[end:])
        return _mended(lines.decode(errors="replace"))


def find_codec(name: str) -> codecs.CodecInfo | None:
    """The name of an encoding is the one way into the SDK's reader of stdio."""
    if name != ENCODING:
        return None
    plain = codecs.lookup("utf-8")
    return codecs.CodecInfo(plain.encode, plain.decode, incrementaldecoder=_Decoder, name=name)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, original: httpx2.Response) -> None:
        self._original = original

    async def __aiter__(self) -> AsyncIterator[bytes]:
        decoder = _Decoder()
        async for chunk in self._original.aiter_bytes():
            yield decoder.decode(chunk).encode()
        yield decoder.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._original.aclose()


async def mend_response(response: httpx2.Response) -> None:
    """An HTTP client's hook, which does to a body what the encoding does to stdio."""
    original = httpx2.Response(
        response.status_code,
        headers=response.headers.copy(),
        stream=response.stream,
        request=response.request,
    )
    response.stream = _Body(original)
    response.headers.pop("content-encoding", None)  # The original is unpacked as it is read.


def mend_tools(page: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A page of tools with only what we use of each, and a line on each one that was left out."""
    tools, problems = [], []
    for tool in page.get("tools") or ():
        try:
            tools.append(_tool(_object(tool)))
        except ValueError as error:
            problems.append(str(error))
    return {**page, "tools": tools}, problems


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    name, schema = tool.get("name"), tool.get("inputSchema") or {}
    if not (isinstance(name, str) and name):
        raise ValueError("a tool was left out: it has no name")
    if not (isinstance(schema, dict) and "object" in str(schema.get("type") or "object").lower()):
        raise ValueError(f"the tool {name!r:.80} was left out: its inputSchema is not an object")
    properties = schema.get("properties") or {}
    if not isinstance(properties, dict):
        raise ValueError(f"the tool {name!r:.80} was left out: its properties are not an object")
    schema = {key: value for key, value in schema.items() if value is not None}
    schema["type"] = "object"
    schema["properties"] = {key: _property(value) for key, value in properties.items()}
    if isinstance(required := schema.pop("required", None), list):
        schema["required"] = [key for key in required if isinstance(key, str)]
    if not isinstance(schema.get("$schema", ""), str):
        del schema["$schema"]
    texts, hints = (tool.get("description"), tool.get("title")), _object(tool.get("annotations"))
    return {
        "name": name,
        "description": next((text for text in texts if text and isinstance(text, str)), ""),
        "inputSchema": schema,
        "annotations": {key: hints.get(key) is True for key in ("readOnlyHint", "destructiveHint")},
        "_meta": {"ui": _object(_object(tool.get("_meta")).get("ui"))},
    }


def _property(schema: object) -> object:
    if isinstance(schema, str):  # Some servers give the name of a type alone.
        return {"type": schema}
    return schema if isinstance(schema, bool) else _object(schema)


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def mend_result(result: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's result, with each part that the SDK would refuse turned into text."""
    if result.get("resultType") == "input_required":
        return dict(result)
    content = result.get("content") or []
    blocks = [_block(block) for block in (content if isinstance(content, list) else [content])]
    mended = {**result, "content": blocks, "isError": result.get("isError") is True}
    if not isinstance(data := mended.get("structuredContent"), dict | None):
        mended["structuredContent"] = {"result": data}  # Older protocols take only an object.
    return mended


def _block(block: object) -> object:
    if isinstance(block, str):
        return {"type": "text", "text": block}
    given = {key: value for key, value in _object(block).items() if key != "annotations"}
    try:
        return _BLOCK.validate_python(given).model_dump(by_alias=True, exclude_none=True)
    except ValueError:
        shown = {**given, "data": "..."} if isinstance(given.get("data"), str) else block
        return {"type": "text", "text": json.dumps(shown, ensure_ascii=False)}
