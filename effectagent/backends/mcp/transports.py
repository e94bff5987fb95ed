"""The three ways to reach a server, and mending what it sends before the SDK reads it.

The SDK refuses a whole message for one fault in it. So half an emoji would cost a result, and one
tool with an odd schema would cost all the tools of its server.
"""

import codecs
import functools
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import IO, Any

import anyio
import httpx2
from attrs import define
from mcp import StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ContentBlock
from pydantic import TypeAdapter

from effectagent.backends.mcp.servers import HttpServer, StdioServer

_MAX_EVENT = 64_000_000  # Bytes. The SDK's own limit is less than a screenshot can be.
_LAST_WORDS = 20_000  # Bytes.
_HINTS = ("readOnlyHint", "destructiveHint")
_BLOCK: TypeAdapter[ContentBlock] = TypeAdapter(ContentBlock)

# Valid escapes match too, so that the scan never starts in the middle of one.
_HALF = re.compile(
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\"
    r"|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
# JSON allows none of these outside a string, so each can be escaped wherever it is.
_RAW = [*map(chr, {*range(0x20), 0x85, 0x2028, 0x2029} - {*b"\t\n\r"})]


@define
class Transport:
    """Opens streams to a server, and keeps what explains their failure."""

    status: int = 200  # The SDK reports a refusal without its status, which names the cause.
    _stderr: IO[str] | None = None
    _written: str = ""

    @asynccontextmanager
    async def stdio(self, server: StdioServer) -> AsyncIterator[Any]:
        parameters = StdioServerParameters(
            command=server.command,
            args=[*server.args],
            env={**server.env},
            cwd=server.cwd,
            encoding=_encoding(),
        )
        # If asyncio is cancelled while it connects the pipes of a new process, it kills the process
        # but does not wait for it. So we can be cancelled only once the SDK has taken it over.
        with tempfile.TemporaryFile("a+") as self._stderr, anyio.CancelScope(shield=True) as scope:
            try:
                async with stdio_client(parameters, self._stderr) as streams:
                    scope.shield = False
                    yield streams
            finally:
                self._written = self.last_words()

    @asynccontextmanager
    async def http(self, server: HttpServer, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
        hooks: Any = {"response": [self._received]}
        # Calls have their own deadlines.
        http = httpx2.AsyncClient(
            headers={**server.headers}, auth=auth, timeout=None, event_hooks=hooks
        )
        opening: Any
        limit: Any = {"max_sse_event_size": _MAX_EVENT}
        if server.sse:
            opening = sse_client(server.url, httpx_client_factory=lambda *_, **__: http, **limit)
        else:
            opening = streamable_http_client(
                server.url, http_client=http, keep_open_on_network_error=True, **limit
            )
        # The SSE transport opens and closes the client itself.
        async with nullcontext() if server.sse else http, opening as streams:
            yield streams

    async def _received(self, response: httpx2.Response) -> None:
        """Do to a body what the encoding does to stdio."""
        status, request = response.status_code, response.request
        if request.method == "POST" or status == 401:
            self.status = status
        headers, stream = response.headers.copy(), response.stream
        original = httpx2.Response(status, headers=headers, stream=stream, request=request)
        response.stream = _Body(original)
        response.headers.pop("content-encoding", None)  # The original is unpacked as it is read.

    def last_words(self) -> str:
        """The end of what the program wrote to stderr, which usually says why it stopped."""
        if self._stderr is None or self._stderr.closed:
            return self._written
        file = self._stderr.fileno()
        os.lseek(file, max(0, os.fstat(file).st_size - _LAST_WORDS), os.SEEK_SET)
        return os.read(file, _LAST_WORDS).decode(errors="replace")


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


@functools.cache
def _encoding() -> str:
    """UTF-8 that is mended as it is read. Its name is the one way into the SDK's stdio reader."""
    name, plain = "effectagent_mcp", codecs.lookup("utf-8")
    codec = codecs.CodecInfo(plain.encode, plain.decode, incrementaldecoder=_Decoder, name=name)
    codecs.register({name: codec}.get)
    return name


@define
class _Body(httpx2.AsyncByteStream):
    _original: httpx2.Response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        decoder = _Decoder()
        async for chunk in self._original.aiter_bytes():
            yield decoder.decode(chunk).encode()
        yield decoder.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._original.aclose()


def mend_tools(page: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """A page of tools with only what we use of each, and a warning for each that is left out."""
    tools = []
    for tool in map(_object, page.get("tools") or ()):
        name, schema = tool.get("name"), tool.get("inputSchema") or {}
        kind = str(schema.get("type") or "object") if isinstance(schema, dict) else ""
        # A server with its own user interface keeps some tools for that alone.
        seen_by = _object(_object(tool.get("_meta")).get("ui")).get("visibility")
        if isinstance(seen_by, list | str) and "model" not in seen_by:
            continue
        if not (isinstance(name, str) and name):
            warn("a tool was left out: it has no name")
        elif "object" not in kind.lower():
            warn(f"the tool {name!r:.80} was left out: its inputSchema is not an object")
        elif not isinstance(schema.get("properties") or {}, dict):
            warn(f"the tool {name!r:.80} was left out: its properties are not an object")
        else:
            texts = (tool.get("description"), tool.get("title"))
            about = next((text for text in texts if text and isinstance(text, str)), "")
            hints = {key: _object(tool.get("annotations")).get(key) is True for key in _HINTS}
            ours = {"name": name, "description": about, "annotations": hints}
            tools.append(ours | {"inputSchema": _schema(schema)})
    return {**page, "tools": tools}


def _schema(given: Mapping[str, Any]) -> dict[str, Any]:
    schema = {key: value for key, value in given.items() if value is not None}
    schema |= {"type": "object", "properties": {}}
    for key, part in (given.get("properties") or {}).items():
        part = {"type": part} if isinstance(part, str) else part  # The name of a type alone.
        schema["properties"][key] = part if isinstance(part, bool | dict) else {}
    if isinstance(required := schema.pop("required", None), list):
        schema["required"] = [key for key in required if isinstance(key, str)]
    if not isinstance(schema.get("$schema", ""), str):
        del schema["$schema"]
    return schema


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
