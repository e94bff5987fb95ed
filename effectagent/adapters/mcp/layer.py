"""The `Mcp` service. Servers start together at its first call, and end when the layer closes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio

from effectagent.adapters.mcp.pool import Pool
from effectagent.adapters.mcp.servers import HttpServer, Server, StdioServer, describe
from effectagent.domain import Instructions
from effectagent.kernel import Effect, Layer, provide, succeed
from effectagent.services import Mcp, Tool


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
        return provide(Mcp).value(_NoServers())

    @asynccontextmanager
    async def opened() -> AsyncIterator[Mcp]:
        stack = AsyncExitStack()
        group = await stack.enter_async_context(anyio.create_task_group())
        try:
            yield Pool(described, timeout, start_timeout, group)
        finally:  # Not `async with`, where the group would wrap a failure that passes through.
            group.cancel_scope.cancel()
            await stack.aclose()

    return provide(Mcp).owning(opened)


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
