"""The `Mcp` service. Servers start together at its first call, and end when the layer closes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Protocol

import anyio

from effectagent.backends.local.commands import Command
from effectagent.backends.mcp.pool import Pool
from effectagent.backends.mcp.servers import HttpServer, Server, StdioServer, describe
from effectagent.domain import Continue, Done, Instructions, Paused, RunError
from effectagent.domain.log import Changed
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    effect,
    provide,
    service,
    succeed,
)
from effectagent.kernel.fiber import HANDLERS
from effectagent.services import Loop, Mcp, Secrets, Sessions, Tool


class Servers(Mcp, Protocol):
    """`Mcp`, and what only real servers have."""

    def commands(self) -> Effect[Mapping[str, Command]]:
        """Their prompts, by name."""

    def has_news(self, session: str) -> Effect[bool]:
        """Whether their tools may have changed since the session last asked."""

    def tokens(self) -> Effect[Sequence[str]]:
        """The OAuth tokens that have been read or issued so far."""


_servers = service(Servers)


def mcp_servers(
    servers: Mapping[str, Server | Mapping[str, Any]],
    *,
    timeout: float = 120,
    start_timeout: float = 30,
) -> Layer:
    """A layer that gives the agent the tools of MCP servers. It needs the `mcp` extra.

    Args:
        servers: Each server by name, as a `StdioServer`, an `HttpServer`, or a dict as in
            .mcp.json.
        timeout: The seconds that a tool call may take.
        start_timeout: The seconds that a server has to start and list its tools.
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

    return Interpreter(
        provide(Servers).owning(opened), provide(Mcp).value(_servers), _following, _masking
    )


_NEW_TOOLS = Changed("mcp tools", rebrief=True)


@around(Loop.step)
def _following(inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
    """When a server's tools change, have the run take up the new list."""
    if (yield from _servers.has_news(session)):
        view = yield from service(Sessions).view(session)
        if view.briefed and view.answer is None:
            yield from service(Sessions).append(session, {f"tools{view.length}": _NEW_TOOLS})
    return (yield from inner.step(session))


@around(Secrets.known)
def _masking(inner: Secrets) -> Do[Sequence[str]]:
    return [*(yield from inner.known()), *(yield from _servers.tokens())]


@effect
def mcp_commands() -> Do[Mapping[str, Command]]:
    """The prompts of the interpreter's MCP servers, if it has any."""
    has_servers = (yield from HANDLERS).provider(Servers) is not None
    return (yield from _servers.commands()) if has_servers else {}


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

    def has_news(self, session: str) -> Effect[bool]:
        return succeed(False)

    def tokens(self) -> Effect[Sequence[str]]:
        return succeed(())
