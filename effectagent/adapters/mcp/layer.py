"""The `Mcp` service. Servers start together at its first call, and end when the layer closes.

Tools are listed once, so that requests stay alike for provider caches.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup
from attrs import define, evolve, field

from effectagent.adapters.mcp.names import tool_name
from effectagent.adapters.mcp.results import to_output
from effectagent.adapters.mcp.servers import HttpServer, Server, StdioServer, describe, redact
from effectagent.domain import Instructions, Source, ToolError, ToolSpec, Warned
from effectagent.extras import MissingExtra, require
from effectagent.kernel import Effect, Layer, blocking, effect, fail, provide, service, succeed
from effectagent.services import Events, Mcp, Tool, ToolContext, ToolOutput

if TYPE_CHECKING:
    from effectagent.adapters.mcp.connection import Connection

MAX_INSTRUCTIONS = 32_000  # Characters, for each server.
MAX_DESCRIPTION = 8000  # For each tool.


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
            yield _Servers(described, timeout, start_timeout, group)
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


@define(eq=False)
class _Servers:
    servers: Mapping[str, Server]
    timeout: float
    start_timeout: float
    group: TaskGroup
    connections: dict[str, Connection] = field(factory=dict)
    offer: tuple[Mapping[str, Tool], Sequence[Instructions]] | None = None

    @effect
    async def tools(self) -> Mapping[str, Tool]:
        return (self.offer or await self._start())[0]

    @effect
    async def instructions(self) -> Sequence[Instructions]:
        return (self.offer or await self._start())[1]

    async def _start(self) -> tuple[Mapping[str, Tool], Sequence[Instructions]]:
        """Safe to cancel, and to call from many sessions at once."""
        problems = []
        try:
            require("mcp")
        except MissingExtra as error:
            problems.append(f"No MCP server was started: {error}")
        else:
            await blocking(lambda: importlib.import_module("effectagent.adapters.mcp.connection"))
            for name in self.servers:
                if name not in self.connections:
                    self._connect(name)
            for name in self.servers:
                await self.connections[name].settled()
                if problem := self.connections[name].problem:
                    problems.append(f"The MCP server {name!r} is not available: {problem}")
        if self.offer is None:
            self.offer = self._gather()
            for problem in problems:
                await service(Events).emit(Warned(Source(), problem))
        return self.offer

    def _connect(self, name: str) -> None:
        from effectagent.adapters.mcp.connection import Connection

        self.connections[name] = Connection(self.servers[name], self.start_timeout)
        self.group.start_soon(self.connections[name].hold)

    def _gather(self) -> tuple[Mapping[str, Tool], Sequence[Instructions]]:
        tools: dict[str, Tool] = {}
        instructions = []
        for server, connection in self.connections.items():
            if connection.problem:
                continue
            names = []
            for theirs, listed in sorted({tool.name: tool for tool in connection.tools}.items()):
                names.append(_unique(server, theirs, tools))
                run = functools.partial(self._call, server, theirs)
                tools[names[-1]] = Tool(_spec(names[-1], listed), run)
            if text := connection.instructions.strip():
                instructions.append(Instructions(server, text[:MAX_INSTRUCTIONS], tuple(names)))
        return tools, tuple(instructions)

    @effect
    async def _call(self, server: str, tool: str, text: str, _: ToolContext) -> ToolOutput:
        import msgspec

        try:
            arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            return await fail(ToolError(f"Invalid arguments: {error}. Send a JSON object."))
        if self.connections[server].problem:
            self._connect(server)
        result = await self.connections[server].call(tool, arguments, self.timeout)
        if isinstance(result, ToolError):
            return await fail(result)
        output = to_output(result)
        if output.is_error:  # Servers like to quote the key that they were refused with.
            return evolve(output, text=redact(self.servers[server], output.text))
        return output


def _unique(server: str, tool: str, taken: Mapping[str, object]) -> str:
    """`a.b` and `a_b` are one name once they are safe."""
    server, tool = server.replace("*", "_"), tool.replace("*", "_")
    name, count = tool_name(server, tool), 1
    while name in taken:
        count += 1
        name = tool_name(server, f"{tool}_{count}")
    return name


def _spec(name: str, listed: Any) -> ToolSpec:
    reads = bool(listed.annotations and listed.annotations.read_only_hint)
    return ToolSpec(
        name,
        (listed.description or listed.title or "").strip()[:MAX_DESCRIPTION],
        {"properties": {}, **listed.input_schema, "type": "object"},  # Providers insist on both.
        concurrent=reads,  # The order of changes may matter.
        repeatable=reads,
    )
