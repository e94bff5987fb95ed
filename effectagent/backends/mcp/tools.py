"""What a server offers: its tools and resources as tools of ours, and its prompts as commands."""

import base64
import json
import re
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import anyio
import msgspec
from attrs import evolve
from mcp import Client, types
from mcp.shared.exceptions import MCPError

from effectagent.backends.local.commands import Command, words_of
from effectagent.backends.mcp.connection import Connection, Listing, every, timed_out
from effectagent.backends.mcp.exchange import Exchange
from effectagent.backends.mcp.servers import tool_name
from effectagent.backends.rules.builtin import MUTATING
from effectagent.domain import Access, Image, Paused, RunError, Supply, ToolError, ToolSpec
from effectagent.features.mending import loaded
from effectagent.kernel import effect, service, succeed
from effectagent.services import Tool, ToolContext, ToolOutput
from effectagent.services.tools import Questions

MAX_DESCRIPTION = 8000  # Characters, for each tool.
MAX_QUESTION = 4000  # Characters of a server's question, or of a report of progress.
MAX_IMAGE = 5_000_000  # Characters of base64: the most that every provider takes.

Connect: TypeAlias = Callable[[], Connection]  # Afresh, if the last connection was lost.
Send: TypeAlias = Callable[[Client, dict[str, Any], Exchange], Awaitable[ToolOutput]]
_YES_OR_NO: Mapping[str, Any] = {"type": "object", "properties": {}}
_EMPTY = "(empty)"  # Stands for the cursor "", which from a model means the first page.
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)", re.S
)


def tools_of(
    server: str, connect: Connect, listing: Listing, taken: Container[str]
) -> dict[str, Tool]:
    """By our names for them, none of which is in `taken`."""
    theirs = sorted(listing.tools, key=lambda tool: tool.name)
    sends: list[tuple[types.Tool, Send]] = [(tool, partial(_send, tool.name)) for tool in theirs]
    tools, numbers = dict[str, Tool](), dict[str, Iterator[int]]()
    for listed, send in (*sends, *(_RESOURCE_TOOLS if listing.has_resources else ())):
        server, own = server.replace("*", "_"), listed.name.replace("*", "_")
        # `a.b` and `a_b` are one name once they are safe.
        untried = numbers.setdefault(tool_name(server, own), count(1))
        names = (tool_name(server, f"{own}_{n}" if n > 1 else own) for n in untried)
        name = next(name for name in names if name not in taken and name not in tools)
        tools[name] = _tool(name, listed, partial(_call, connect, send))
    return tools


def _tool(name: str, listed: types.Tool, run: Callable[..., Any]) -> Tool:
    """A tool that its server marks as destructive asks."""
    hints = listed.annotations or types.ToolAnnotations(destructive_hint=False)
    reads = bool(hints.read_only_hint)
    spec = ToolSpec(
        name,
        (listed.description or "").strip()[:MAX_DESCRIPTION],
        listed.input_schema,
        concurrent=reads,  # The order of changes may matter.
        repeatable=reads,
        read_only=reads,
        family="" if reads else MUTATING,
    )
    if reads or not hints.destructive_hint:
        return Tool(spec, run)
    return Tool(spec, run, lambda *_: succeed([Access(name, default="ask", family=MUTATING)]))


async def _send(
    name: str, client: Client, arguments: dict[str, Any], exchange: Exchange
) -> ToolOutput:
    result = await client.call_tool(name, arguments, progress_callback=exchange.report)
    output, data, context = to_output(result), result.structured_content, exchange.context
    made = context and context.view.turn.call(context.key)
    if data is None or output.is_error or not (made and made.by):
        return output
    # A program reads the text as JSON, and a server's own text need not say all that its data does.
    is_own = result.content and loaded(output.text) == data  # Or else an SDK has wrapped a value.
    if isinstance(data, dict) and [*data] == ["result"] and not is_own:
        data = data["result"]
    is_plain = isinstance(data, str) and data.strip() and loaded(data, data) == data
    return evolve(output, text=data if is_plain else json.dumps(data, ensure_ascii=False))


@effect
async def _call(connect: Connect, send: Send, text: str, context: ToolContext) -> ToolOutput:
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ToolError(f"Invalid arguments: {error}. Send a JSON object.") from None
    connection = connect()
    await connection.settled()
    exchange = next((each for each in connection.exchanges if each.resume(context)), None)
    if exchange is None:
        new = exchange = Exchange(context)
        request = partial(connection.request, lambda client: send(client, arguments, new))
        connection.group.start_soon(new.run, request, connection.exchanges)
    paused = False
    try:
        output = await _follow(connection, exchange, context)
    except Paused:
        paused = True
        raise
    finally:
        (exchange.hold if paused else exchange.close)()
    # Servers like to quote the key that they were refused with.
    return evolve(output, text=connection.redact(output.text)) if output.is_error else output


async def _follow(connection: Connection, exchange: Exchange, context: ToolContext) -> ToolOutput:
    """Until the call ends. Only the time spent waiting for the server counts towards its limit."""
    left = connection.timeout
    while True:
        if exchange.progress:
            (done, total, text), exchange.progress = exchange.progress, None
            await context.progress(connection.redact(text or "")[:MAX_QUESTION], done, total)
        elif isinstance(exchange.outcome, ToolError):
            raise exchange.outcome
        elif exchange.outcome is not None:
            return exchange.outcome
        elif exchange.questions:
            await _put(connection, exchange, context)
        else:
            start = anyio.current_time()
            with anyio.move_on_after(left) as waiting:
                await exchange.news.acquire()
            if waiting.cancelled_caught:
                raise timed_out(connection.timeout)
            left -= anyio.current_time() - start


async def _put(connection: Connection, exchange: Exchange, context: ToolContext) -> None:
    """Put the server's oldest open question to the user."""
    asked, number = exchange.questions[0].params, exchange.asked - len(exchange.questions)
    form, text = getattr(asked, "requested_schema", None), asked.message
    if isinstance(asked, types.ElicitRequestURLParams):
        text += f"\nTo agree, open this address yourself: {asked.url}"
    text = f"The MCP server {connection.name!r} asks: {connection.redact(text)}"[:MAX_QUESTION]
    answer = await service(Questions).ask(context, text, form or _YES_OR_NO, number)
    content: Any = answer.value if isinstance(answer, Supply) and form is not None else None
    try:
        action: Any = "accept" if isinstance(answer, Supply) else "decline"
        exchange.questions[0].result = types.ElicitResult(action=action, content=content)
    except ValueError:
        raise ToolError("The user's answer was not sent: MCP takes only a flat object.") from None
    exchange.questions.pop(0).settled.set()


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


def _reader(name: str, description: str, **parameters: Any) -> types.Tool:
    schema, hints = {"type": "object", **parameters}, types.ToolAnnotations(read_only_hint=True)
    return types.Tool(name=name, description=description, input_schema=schema, annotations=hints)


_LIST = _reader(
    "list_resources",
    "List the documents and data that this server has to read, each with its URI.",
    properties={"cursor": {"type": "string", "description": "For a further page."}},
)
_READ = _reader(
    "read_resource",
    "Read one of this server's resources. If its URI has {placeholders}, fill them in.",
    properties={"uri": {"type": "string"}},
    required=["uri"],
)
_RESOURCE_TOOLS = (_LIST, _list), (_READ, _read)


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
    values = [loaded(text, text) for text in texts]
    forms = [*texts, *values, *([texts, values] if texts else [])]
    # SDKs wrap a value that is no object in an object with one key.
    return data in forms or (isinstance(data, dict) and any([*data.values()] == [f] for f in forms))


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
    # An image is judged by its bytes: one that a provider refuses would fail every later request.
    with suppress(ValueError):
        if len(data) <= MAX_IMAGE and (found := _IMAGE.match(raw := base64.b64decode(data))):
            return Image(f"image/{found.lastgroup}", base64.b64encode(raw).decode())
    return f"[{kind} content was left out: it is too large, or no model takes it]"


async def commands_of(server: str, connect: Connect) -> dict[str, Command]:
    """They are listed each time, so they are never out of date. Raises `ToolError`."""

    async def listed(client: Client) -> list[types.Prompt]:
        has_prompts = client.server_capabilities.prompts is not None
        return await every(client.list_prompts, "prompts") if has_prompts else []

    connection = connect()
    prompts = await connection.request(listed, connection.seconds)
    return {each.name: each for each in map(partial(_command, server, connect), prompts)}


def _command(server: str, connect: Connect, prompt: types.Prompt) -> Command:
    name, declared = tool_name(server, prompt.name).replace("*", "_"), prompt.arguments or ()
    hint = " ".join(each.name if each.required else f"[{each.name}]" for each in declared)

    @effect
    async def expand(text: str) -> str:
        try:
            get = partial(Client.get_prompt, name=prompt.name, arguments=_arguments(declared, text))
            connection = connect()
            messages = (await connection.request(get, connection.timeout)).messages
        except ValueError as error:
            raise RunError(f"{error}. Write: /{name} {hint}".rstrip()) from None
        except ToolError as error:
            raise RunError(f"/{name}: {error.message}") from None
        is_dialogue = any(message.role != "user" for message in messages)
        texts = []
        for message in messages:
            part = to_part(message.content)
            said = part if isinstance(part, str) else "[An image was left out: a command is text.]"
            texts.append(f"{message.role}: {said}" if is_dialogue else said)
        if not declared:  # As with a command in a file, the user's words follow it.
            texts.append(text)
        if expanded := "\n\n".join(texts).strip():
            return expanded
        raise RunError(f"/{name} gave an empty prompt")

    description = (prompt.description or prompt.title or "").strip()[:200]
    return Command(name, description, expand, hint, server)


def _arguments(declared: Sequence[types.PromptArgument], text: str) -> dict[str, str]:
    """Words fill the arguments in order, unless written `name=value`. The last takes the rest."""
    names = [argument.name for argument in declared]
    pairs = [word.partition("=") for word in words_of(text)]
    given = {key: value for key, sign, value in pairs if sign and key in names}
    loose = ["".join(pair) for pair in pairs if not (pair[1] and pair[0] in names)]
    free = [name for name in names if name not in given]
    if names and loose and not free:
        raise ValueError(f"there is no argument left for {loose[0]!r}")
    if len(names) == 1 and free and len(loose) > 1:
        loose = [text.strip()]  # It may be code, whose quotes and lines matter.
    elif free and len(loose) > len(free):
        loose[len(free) - 1 :] = [" ".join(loose[len(free) - 1 :])]
    given |= dict(zip(free, loose, strict=False))
    if missing := [a.name for a in declared if a.required and a.name not in given]:
        raise ValueError(f"the argument {missing[0]} is missing")
    return given
