"""A server's tools and resources as tools of ours: offering them, calling them, reading results."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import anyio
import msgspec
from attrs import evolve
from mcp import Client, types
from mcp.shared.exceptions import MCPError

from effectagent.backends.mcp.connection import Connection, Connections, timed_out
from effectagent.backends.mcp.exchange import Exchange
from effectagent.backends.mcp.listing import Listing, every
from effectagent.backends.mcp.servers import tool_name
from effectagent.backends.rules.builtin import MUTATING
from effectagent.domain import Access, Image, Paused, ToolError, ToolSpec
from effectagent.kernel import Effect, effect, fail, service, succeed
from effectagent.services import Tool, ToolContext, ToolOutput
from effectagent.services.tools import Questions

MAX_DESCRIPTION = 8000  # Characters, for each tool.
MAX_QUESTION = 4000  # Characters of a server's question, or of a report of progress.
MAX_IMAGE = 5_000_000  # Characters of base64: the most that every provider takes.

Send: TypeAlias = Callable[[Client, dict[str, Any], Exchange], Awaitable[ToolOutput]]
_EMPTY = "(empty)"  # Stands for the cursor "", which from a model means the first page.
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)", re.S
)


def tools_of(
    pool: Connections, server: str, listing: Listing, taken: Container[str]
) -> dict[str, Tool]:
    """By our names for them, none of which is in `taken`."""
    theirs = sorted({tool.name: tool for tool in listing.tools}.items())
    sends: list[tuple[types.Tool, Send]] = [(tool, partial(_send, n)) for n, tool in theirs]
    if listing.has_resources:
        sends += _RESOURCE_TOOLS
    tools: dict[str, Tool] = {}
    for listed, send in sends:
        name = _unique(server, listed.name, lambda name: name in taken or name in tools)
        tools[name] = Tool(
            _spec(name, listed), partial(call, pool, server, send), _needs(name, listed)
        )
    return tools


def _unique(server: str, tool: str, is_taken: Callable[[str], bool]) -> str:
    """`a.b` and `a_b` are one name once they are safe."""
    server, tool = server.replace("*", "_"), tool.replace("*", "_")
    name, count = tool_name(server, tool), 1
    while is_taken(name):
        count += 1
        name = tool_name(server, f"{tool}_{count}")
    return name


def _spec(name: str, listed: types.Tool) -> ToolSpec:
    reads = bool(listed.annotations and listed.annotations.read_only_hint)
    return ToolSpec(
        name,
        (listed.description or "").strip()[:MAX_DESCRIPTION],
        listed.input_schema,
        concurrent=reads,  # The order of changes may matter.
        repeatable=reads,
        read_only=reads,
        family="" if reads else MUTATING,
    )


def _needs(name: str, listed: types.Tool) -> Callable[..., Effect[list[Access]]] | None:
    """A tool that its server marks as destructive asks."""
    hints = listed.annotations
    if not hints or hints.read_only_hint or not hints.destructive_hint:
        return None
    return lambda *_: succeed([Access(name, default="ask", family=MUTATING)])


async def _send(
    name: str, client: Client, arguments: dict[str, Any], exchange: Exchange
) -> ToolOutput:
    result = await client.call_tool(name, arguments, progress_callback=exchange.report)
    output, data, context = to_output(result), result.structured_content, exchange.context
    made = context and context.view.turn.call(context.key)
    if data is None or output.is_error or not (made and made.by):
        return output
    # A program reads the text as JSON, and a server's own text need not say all that its data does.
    if isinstance(data, dict) and [*data] == ["result"] and _parsed(output.text) != data:
        data = data["result"]
    is_plain = isinstance(data, str) and data.strip() and _parsed(data) == data
    return evolve(output, text=data if is_plain else json.dumps(data, ensure_ascii=False))


@effect
async def call(
    pool: Connections, server: str, send: Send, text: str, context: ToolContext
) -> ToolOutput:
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        return await fail(ToolError(f"Invalid arguments: {error}. Send a JSON object."))
    connection = pool.connection(server)
    await connection.settled()
    exchange = next((each for each in connection.exchanges if each.resume(context)), None)
    if exchange is None:
        new = exchange = Exchange(context)
        pool.group.start_soon(
            new.run,
            lambda: connection.request(lambda client: send(client, arguments, new)),
            connection.exchanges,
        )
    paused = False
    try:
        output = await _follow(connection, exchange, context, pool.timeout)
    except Paused:
        paused = True
        raise
    finally:
        (exchange.hold if paused else exchange.close)()
    if isinstance(output, ToolError):
        return await fail(output)
    if output.is_error:  # Servers like to quote the key that they were refused with.
        return evolve(output, text=connection.redact(output.text))
    return output


async def _follow(
    connection: Connection, exchange: Exchange, context: ToolContext, seconds: float
) -> ToolOutput | ToolError:
    """Until the call ends. Only the time spent waiting for the server counts towards `seconds`."""
    left = seconds
    while True:
        if exchange.progress:
            (done, total, text), exchange.progress = exchange.progress, None
            await context.progress(connection.redact(text or "")[:MAX_QUESTION], done, total)
        elif exchange.outcome is not None:
            return exchange.outcome
        elif exchange.questions:
            question = exchange.questions[0]
            message = f"The MCP server {connection.name!r} asks: {connection.redact(question.text)}"
            answer = await service(Questions).ask(
                context, message[:MAX_QUESTION], question.schema, question.number
            )
            try:
                question.settle(answer)
            except ValueError:
                return ToolError("The user's answer was not sent: MCP takes only a flat object.")
            exchange.questions.remove(question)
        else:
            start = anyio.current_time()
            with anyio.move_on_after(left) as waiting:
                await exchange.wait()
            if waiting.cancelled_caught:
                return timed_out(seconds)
            left -= anyio.current_time() - start


def _reader(name: str, description: str, **parameters: Any) -> types.Tool:
    return types.Tool(
        name=name,
        description=description,
        input_schema={"type": "object", **parameters},
        annotations=types.ToolAnnotations(read_only_hint=True),
    )


async def _list(client: Client, arguments: Mapping[str, Any], _: object) -> ToolOutput:
    cursor = arguments.get("cursor") or None
    page = await client.list_resources(cursor="" if cursor == _EMPTY else cursor)
    items: list[tuple[str, Any]] = [(item.uri, item) for item in page.resources]
    if cursor is None:
        with suppress(MCPError):  # A server need not have templates.
            templates = await every(client.list_resource_templates, "resource_templates")
            items += [(item.uri_template, item) for item in templates]
    lines = [f"{uri} ({item.name}) {item.description or ''}".strip() for uri, item in items]
    if page.next_cursor is not None and (following := page.next_cursor or _EMPTY) != cursor:
        lines.append(f"There are more. List them with this cursor: {following}")
    return joined(lines)


async def _read(client: Client, arguments: Mapping[str, Any], _: object) -> ToolOutput:
    if not isinstance(uri := arguments.get("uri"), str):
        return ToolOutput("Invalid arguments: `uri` must be text.", is_error=True)
    return joined([to_part(item) for item in (await client.read_resource(uri)).contents])


_RESOURCE_TOOLS = (
    (
        _reader(
            "list_resources",
            "List the documents and data that this server has to read, each with its URI.",
            properties={"cursor": {"type": "string", "description": "For a further page."}},
        ),
        _list,
    ),
    (
        _reader(
            "read_resource",
            "Read one of this server's resources. If its URI has {placeholders}, fill them in.",
            properties={"uri": {"type": "string"}},
            required=["uri"],
        ),
        _read,
    ),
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
