"""The `Mcp` service. Servers start together at its first call, and end when the layer closes."""

from __future__ import annotations

import importlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import anyio
from anyio.abc import TaskGroup
from attrs import define, field

from effectagent import kernel
from effectagent.backends.local.commands import Command
from effectagent.backends.mcp.servers import Server, describe
from effectagent.domain import Instructions, RunError, Source, ToolError, Warned
from effectagent.domain.log import Changed
from effectagent.extras import MissingExtra, require
from effectagent.kernel import Do, Interpreter, Layer, around, blocking, effect, provide, service
from effectagent.services import Events, Loop, Mcp, Project, Secrets, Sessions, Tool

if TYPE_CHECKING:
    from effectagent.backends.mcp.connection import Connection, Listing

MAX_INSTRUCTIONS = 32_000  # Characters, for each server.
_MOST_TOLD = 10_000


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
    described: dict[str, Server] = {}
    for name, server in sorted(servers.items()):
        try:
            described[name] = server if isinstance(server, Server) else describe(server)
        except ValueError as error:
            raise ValueError(f"the MCP server {name!r}: {error}") from None
    if not described:  # It starts no task, so it needs no event loop, and costs a step nothing.
        empty = Servers({}, timeout, start_timeout, cast("TaskGroup", None), started=True)
        return Interpreter(provide(Servers).value(empty), provide(Mcp).value(empty))

    @asynccontextmanager
    async def opened() -> AsyncIterator[Servers]:
        stack = AsyncExitStack()
        group = await stack.enter_async_context(anyio.create_task_group())
        try:
            yield Servers(described, timeout, start_timeout, group)
        finally:  # Not `async with`, where the group would wrap a failure that passes through.
            group.cancel_scope.cancel()
            await stack.aclose()

    real = provide(Servers).owning(opened)
    return Interpreter(real, provide(Mcp).value(_servers), _following, _masking)


@around(Loop.step)
def _following(inner: Loop, session: str) -> Do[Any, RunError]:
    """When a server's tools change, have the run take up the new list."""
    if (yield kernel.provided(Servers)).has_news(session):
        view = yield from service(Sessions).view(session)
        if view.briefed and view.answer is None:
            news = {f"tools{view.length}": Changed("mcp tools", rebrief=True)}
            yield from service(Sessions).append(session, news)
    return (yield from inner.step(session))


@around(Secrets.known)
def _masking(inner: Secrets) -> Do[Sequence[str]]:
    return [*(yield from inner.known()), *(yield kernel.provided(Servers)).tokens]


@effect
def mcp_commands() -> Do[Mapping[str, Command]]:
    """The prompts of the interpreter's MCP servers, if it has any."""
    return (yield from _servers.commands()) if (yield from kernel.provided(Servers)) else {}


@define(eq=False)
class Servers:
    """`Mcp`, and what only real servers have. The SDK is imported at its first call."""

    servers: Mapping[str, Server]
    timeout: float
    start_timeout: float
    group: TaskGroup
    tokens: set[str] = field(factory=set, repr=False)
    _told: set[str] | None = None  # The sessions that know of the latest change, if any has come.
    _started: bool = False
    _workspace: str = ""
    _connections: dict[str, Connection] = field(factory=dict)
    _listings: dict[str, Listing] = field(factory=dict)  # What the next two were made from.
    _tools: Mapping[str, Tool] = field(factory=dict)
    _instructions: Sequence[Instructions] = ()
    _said: set[str] = field(factory=set)

    @effect
    async def tools(self) -> Mapping[str, Tool]:
        await self._update()
        return self._tools

    @effect
    async def instructions(self) -> Sequence[Instructions]:
        await self._update()
        return self._instructions

    @effect
    async def commands(self) -> Mapping[str, Command]:
        await self._update()
        found: dict[str, Command] = {}
        for server in [*self._listings]:
            from effectagent.backends.mcp.tools import commands_of

            try:
                found |= await commands_of(server, partial(self._connect, server))
            except ToolError as error:
                await self._warn(f"The prompts of {server!r} were not listed. {error.message}")
        return found

    def has_news(self, session: str) -> bool:
        """Whether the tools may have changed since the session last asked."""
        if self._told is None or session in self._told:
            return False
        if len(self._told) > _MOST_TOLD:  # Telling a session twice does no harm.
            self._told.clear()
        self._told.add(session)
        return True

    def _connect(self, name: str) -> Connection:
        """The server's connection, made afresh if the last one was lost."""
        from effectagent.backends.mcp.connection import Connection
        from effectagent.backends.mcp.login import Logins

        if (last := self._connections.get(name)) and not last.problem:
            return last
        login, server = Logins(self.tokens).stored, self.servers[name]
        new = Connection(name, server, self.group, login, self.start_timeout, self.timeout)
        new.tokens, new.on_change, new.workspace = self.tokens, self._changed, self._workspace
        if last:  # It keeps its tools while it is down, and may come back with others.
            new.listing, new.legacy = last.listing, last.legacy and bool(last.listing)
            self._changed()
        self._connections[name] = new
        return new

    def _changed(self) -> None:
        self._told = set()

    async def _update(self) -> None:
        """Safe to cancel, and to call from many sessions at once."""
        if not self._started:
            await self._start()
        for connection in [*self._connections.values()]:
            await connection.refresh()
        listings = {name: each.listing for name, each in self._connections.items() if each.listing}
        if listings != self._listings:
            self._listings = listings
            self._gather()
        for name, connection in [*self._connections.items()]:
            while connection.warnings:
                warning = connection.redact(connection.warnings.pop(0))
                await self._warn(f"The MCP server {name!r}: {warning}")

    async def _start(self) -> None:
        try:
            require("mcp")
        except MissingExtra as error:
            await self._warn(f"No MCP server was started: {error}")
            return
        for module in ("tools", "login"):
            await blocking(partial(importlib.import_module, f"effectagent.backends.mcp.{module}"))
        if await kernel.provided(Project):
            self._workspace = (await service(Project).environment()).folder
        for connection in [self._connections.get(n) or self._connect(n) for n in self.servers]:
            await connection.settled()
            if problem := connection.problem:
                await self._warn(f"The MCP server {connection.name!r} is not available: {problem}")
        self._started = True

    def _gather(self) -> None:
        from effectagent.backends.mcp.tools import tools_of

        tools: dict[str, Tool] = {}
        instructions = []
        for name, listing in sorted(self._listings.items()):
            own = tools_of(name, partial(self._connect, name), listing, tools)
            tools |= own
            if text := listing.instructions[:MAX_INSTRUCTIONS]:
                instructions.append(Instructions(name, text, tuple(own)))
        self._tools, self._instructions = tools, tuple(instructions)

    async def _warn(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            await service(Events).emit(Warned(Source(), warning))


_servers = service(Servers)
