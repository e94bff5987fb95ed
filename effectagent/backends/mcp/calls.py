"""Calling a server's tool: passing on its progress, and putting its questions to the user."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import anyio
import msgspec
from attrs import evolve
from mcp import Client
from mcp.shared.dispatcher import ProgressFnT

from effectagent.backends.mcp.connection import Connection, Connections, timed_out
from effectagent.backends.mcp.exchange import Exchange
from effectagent.domain import Paused, ToolError
from effectagent.kernel import effect, fail, service
from effectagent.services import ToolContext, ToolOutput
from effectagent.services.questions import Questions

MAX_QUESTION = 4000  # Characters of a server's question, or of a report of progress.

Send: TypeAlias = Callable[[Client, dict[str, Any], ProgressFnT], Awaitable[ToolOutput]]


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
            lambda: connection.request(lambda client: send(client, arguments, new.report)),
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
