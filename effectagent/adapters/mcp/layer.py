"""The `Mcp` service. Servers start together at its first call, and end when the layer closes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Protocol

import anyio

from effectagent.adapters.commands import Command
from effectagent.adapters.mcp.pool import Pool
from effectagent.adapters.mcp.servers import HttpServer, Server, StdioServer, describe
from effectagent.domain import Instructions
from effectagent.kernel import Do, Effect, Interpreter, Layer, effect, provide, service, succeed
from effectagent.kernel.fiber import HANDLERS
from effectagent.services import Mcp, Tool


class Servers(Mcp, Protocol):
    """`Mcp`, and what only real servers have."""

    def commands(self) -> Effect[Mapping[str, Command]]:
        """Their prompts, by name."""


def mcp_servers(
    servers: Mapping[str, Server | Mapping[str, Any]],
    *,
    timeout: float = 120,
    start_timeout: float = 30,
) -> Layer:
    """A layer for these servers, each a description or a dict as in .mcp.json.

    Args:
        timeout: Seconds that a tool call may take.
        start_timeout: Seconds that a server has to start and list its tools.
    """
    if not (timeout > 0 and start_timeout > 0):
        raise ValueError("timeout and start_timeout must be more than 0 seconds")
    described = {name: _described(name, server) for name, server in sorted(servers.items())}
    if not described:
        return Interpreter(provide(Servers).value(_NoServers()), provide(Mcp).value(_NoServers()))

    @asynccontextmanager
    async def opened() -> AsyncIterator[Servers]:
        stack = AsyncExitStack()
        group = await stack.enter_async_context(anyio.create_task_group())
        try:
            yield Pool(described, timeout, start_timeout, group)
        finally:  # Not `async with`, where the group would wrap a failure that passes through.
            group.cancel_scope.cancel()
            await stack.aclose()

    return Interpreter(provide(Servers).owning(opened), provide(Mcp).value(service(Servers)))


@effect
def mcp_commands() -> Do[Mapping[str, Command]]:
    """The prompts of the interpreter's MCP servers, if it has any."""
    has_servers = (yield HANDLERS).provider(Servers) is not None
    return (yield from service(Servers).commands()) if has_servers else {}


def _described(name: str, server: object) -> Server:
    try:
        return server if isinstance(server, StdioServer | HttpServer) else describe(server)
    except ValueError as error:
        raise ValueError(f"the MCP server {name!r}: {error}") from None


class _NoServers:
    def tools(self) -> Effect[Mapping[str, Tool]]:
        return succeed({})

    def instructions(self) -> Effect[Sequence[Instructions]]:
        return succeed(())

    def commands(self) -> Effect[Mapping[str, Command]]:
        return succeed({})
