"""One session with one server, in a task of its own: the SDK must be entered and left in one."""

from __future__ import annotations

import logging
import os
import tempfile
from contextlib import AsyncExitStack, ExitStack
from typing import IO, Any

import anyio
import httpx2
from attrs import define, field
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult, Tool

from effectagent.adapters.mcp.servers import Server, StdioServer, redact
from effectagent.domain import ToolError

MAX_TOOLS = 1000
_MAX_EVENT = 64_000_000  # Bytes. The SDK's own limit is less than a screenshot can be.


@define
class Connection:
    """Up once `client` is set. After `problem` is set it is down for good."""

    server: Server
    seconds: float  # To start in.
    client: Client | None = None
    tools: list[Tool] = field(factory=list)
    instructions: str = ""
    problem: str = ""
    _settled: anyio.Event = field(factory=anyio.Event)
    _scope: anyio.CancelScope = field(factory=anyio.CancelScope)
    _born: float = field(factory=anyio.current_time)
    _stderr: IO[str] | None = None
    _status: int = 200

    async def hold(self) -> None:
        """Connect, and stay so until cancelled."""
        for logger in map(logging.getLogger, ("mcp", "client")):
            if not logger.handlers:  # Else Python prints the SDK's tracebacks on the terminal.
                logger.addHandler(logging.NullHandler())
        with ExitStack() as files:
            try:
                # Inside the `try`, so that an error in closing is caught like any other.
                with self._scope:
                    async with AsyncExitStack() as stack:
                        await self._open(await self._transport(stack, files), stack)
                        await anyio.sleep_forever()
            except Exception as error:
                self._end(self._explain(error))

    async def settled(self) -> None:
        """Wait until it is up or down."""
        with anyio.CancelScope(deadline=self._born + self.seconds):
            await self._settled.wait()
        if not self._settled.is_set():
            self._end(f"it did not start in {self.seconds:g} s{self._last_words()}")

    async def call(self, name: str, arguments: Any, seconds: float) -> CallToolResult | ToolError:
        await self.settled()
        if self.client is None:
            return ToolError(f"The MCP server is down: {self.problem}.")
        try:
            with anyio.move_on_after(seconds):
                return await self.client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self._end(self._explain(error))
            return ToolError(
                f"The MCP server was lost: {self.problem}. The call may or may not have run. "
                "Another call will connect afresh."
            )
        except Exception as error:
            return ToolError(f"The MCP server failed the call: {self._explain(error)}")
        return ToolError(f"The MCP server timed out after {seconds:g} s. The call may have run.")

    def _end(self, problem: str) -> None:
        self.client, self.problem = None, self.problem or problem
        self._settled.set()
        self._scope.cancel()

    async def _transport(self, stack: AsyncExitStack, files: ExitStack) -> Any:
        server = self.server
        if isinstance(server, StdioServer):
            self._stderr = files.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
            parameters = StdioServerParameters(
                command=server.command, args=[*server.args], env={**server.env}, cwd=server.cwd
            )
            return stdio_client(parameters, self._stderr)
        if server.sse:
            return sse_client(
                server.url, {**server.headers}, self.seconds, max_sse_event_size=_MAX_EVENT
            )
        # Calls have their own deadlines.
        hooks: Any = {"response": [self._note]}
        http = httpx2.AsyncClient(headers={**server.headers}, timeout=None, event_hooks=hooks)
        return streamable_http_client(
            server.url,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=_MAX_EVENT,
            keep_open_on_network_error=True,
        )

    async def _note(self, response: httpx2.Response) -> None:
        """The SDK reports a refusal without its status, which is what tells a user the cause."""
        if response.request.method == "POST":
            self._status = response.status_code

    async def _open(self, transport: Any, stack: AsyncExitStack) -> None:
        # A result that misses its own schema is still of use to a model.
        client = Client(transport, cache=None, validate_tool_results=False)
        await stack.enter_async_context(client)
        cursor: str | None = None
        seen: set[str | None] = set()
        while client.server_capabilities.tools is not None and cursor not in seen:
            seen.add(cursor)
            page = await client.list_tools(cursor=cursor)
            self.tools += page.tools
            if len(self.tools) > MAX_TOOLS:
                raise ValueError(f"it has more tools than the limit, {MAX_TOOLS:,}")
            cursor = page.next_cursor or None
        self.client, self.instructions = client, client.instructions or ""
        self._settled.set()

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) or type(error).__name__
        if self._status >= 400:
            text += f" (HTTP {self._status})"
        text = " ".join(redact(self.server, text).split())[:1000]
        return text + (self._last_words() if isinstance(error, ConnectionClosedError) else "")

    def _last_words(self) -> str:
        """The end of what the program wrote to stderr, which usually says why it stopped."""
        if self._stderr is None or self._stderr.closed:
            return ""
        file = self._stderr.fileno()
        os.lseek(file, max(0, os.fstat(file).st_size - 20_000), os.SEEK_SET)
        tail = redact(self.server, os.read(file, 20_000).decode(errors="replace"))
        words = " ".join("".join(c if c.isprintable() else " " for c in tail).split())
        return f"; it last wrote: {words[-300:]}" if words else ""
