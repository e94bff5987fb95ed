"""One session with one server, in a task of its own: the SDK must be entered and left in one."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import anyio
import httpx2
from anyio.abc import TaskGroup
from attrs import define, field
from mcp import Client
from mcp.client import MCPMessage, NotificationFilter, SendNext
from mcp.client.oauth import AuthorizationRequiredError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import (
    INVALID_REQUEST,
    REQUEST_TIMEOUT,
    ElicitRequestParams,
    ElicitResult,
    ErrorData,
    ListRootsResult,
)

from effectagent.backends.mcp.exchange import Exchange, asker
from effectagent.backends.mcp.listing import Listing, read_listing
from effectagent.backends.mcp.oauth import Logins, can_log_in
from effectagent.backends.mcp.servers import HttpServer, Server, StdioServer, redact
from effectagent.backends.mcp.transports import Transport, mend_result, mend_tools
from effectagent.domain import ToolError

T = TypeVar("T")

_CHANGES = ("notifications/tools/list_changed", "notifications/resources/list_changed")
_PROBE_SECONDS = 3
_RELISTEN_SECONDS = 5


def timed_out(seconds: float) -> ToolError:
    return ToolError(f"The MCP server timed out after {seconds:g} s. The call may have run.")


@define(eq=False)
class Connection:
    """Up once `client` is set. After `problem` is set it is down for good."""

    name: str
    server: Server
    seconds: float  # To start in, and to list its tools in.
    logins: Logins
    on_change: Callable[[], object] = lambda: None  # The server says that its list has changed.
    auth: httpx2.Auth | None = None  # By default, the stored login if there is one.
    legacy: bool = False  # It is known to need `initialize` before all else.
    workspace: str = ""  # For a server that asks for roots.
    client: Client | None = None
    listing: Listing = Listing()
    instructions: str = ""
    problem: str = ""
    warnings: list[str] = field(factory=list)
    exchanges: list[Exchange] = field(factory=list)  # The calls that are open.
    _stale: bool = False
    _probed: bool = False
    _lock: anyio.Lock = field(factory=anyio.Lock)
    _transport: Transport = field(factory=Transport)
    _settled: anyio.Event = field(factory=anyio.Event)
    _scope: anyio.CancelScope = field(factory=anyio.CancelScope)
    _born: float = field(factory=anyio.current_time)

    async def hold(self) -> None:
        """Connect, and stay so until cancelled."""
        for logger in map(logging.getLogger, ("mcp", "client")):
            if not logger.handlers:  # Else Python prints the SDK's tracebacks on the terminal.
                logger.addHandler(logging.NullHandler())
        try:
            # Inside the `try`, so that an error in closing is caught like any other.
            with self._scope:
                async with AsyncExitStack() as stack:
                    client = await self._greet(stack)
                    group = await stack.enter_async_context(anyio.create_task_group())
                    group.start_soon(self._listen, client, listening := anyio.Event())
                    with anyio.move_on_after(_PROBE_SECONDS):
                        await listening.wait()
                    self._stale = False
                    self.listing = await read_listing(client)
                    self.client, self.instructions = client, client.instructions or ""
                    self._settled.set()
                    await anyio.sleep_forever()
        except* Exception as errors:  # Trio can raise one in a group with a cancellation.
            self.end(self._explain(errors))

    async def settled(self) -> None:
        """Wait until it is up or down."""
        with anyio.CancelScope(deadline=self._born + self.seconds):
            await self._settled.wait()
        if not self._settled.is_set():
            self.end(f"it did not start in {self.seconds:g} s{self._last_words()}")

    async def refresh(self) -> None:
        """List again, if the server has said that there is news."""
        if not (self._stale or self._lock.locked()):
            return
        async with self._lock:
            if not (self._stale and self.client):
                return
            self._stale = False
            try:
                with anyio.fail_after(self.seconds):
                    self.listing = await read_listing(self.client)
            except Exception as error:
                self.warnings.append(f"its new tools could not be listed: {self._explain(error)}")
            except BaseException:
                self._stale = True  # This run was cancelled, so the next one must do it.
                raise

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T | ToolError:
        """What `send` gets from the server, or why it got nothing."""
        await self.settled()
        if self.client is None:
            return ToolError(f"The MCP server is down: {self.problem}.")
        try:
            return await send(self.client)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self.end(self._explain(error))
            return ToolError(
                f"The MCP server was lost: {self.problem}. The call may or may not have run. "
                "Another call will connect afresh."
            )
        except Exception as error:
            if self._needs_login(error):  # A new connection will use the new login.
                self.end(self._explain(error))
            return ToolError(f"The MCP server failed the call: {self._explain(error)}")

    async def within(self, seconds: float, send: Callable[[Client], Awaitable[T]]) -> T | ToolError:
        """`request`, with a time limit that starts once the server is up."""
        await self.settled()
        with anyio.move_on_after(seconds):
            return await self.request(send)
        return timed_out(seconds)

    def end(self, problem: str) -> None:
        self.client, self.problem = None, self.problem or problem
        self._settled.set()
        self._scope.cancel()

    def redact(self, text: str) -> str:
        return redact(self.server, text, self.logins.secrets)

    async def _greet(self, stack: AsyncExitStack) -> Client:
        self.auth = self.auth or await self.logins.stored(self.server)
        try:
            return await stack.enter_async_context(self._client())
        except Exception:
            if self.legacy or isinstance(self.server, HttpServer):
                raise
        # Many older programs exit at `server/discover`, or at any method that they do not know.
        self.legacy = True
        return await stack.enter_async_context(self._client())

    def _client(self) -> Client:
        server = self.server
        if isinstance(server, StdioServer):
            streams, legacy = self._transport.stdio(server), self.legacy
        else:
            streams, legacy = self._transport.http(server, self.auth), server.sse
        return Client(
            streams,
            mode="legacy" if legacy else "auto",
            middleware=[self._mend, NotificationFilter(self._notice)],
            elicitation_callback=self._elicit,
            list_roots_callback=self._roots if self.workspace else None,
            cache=None,
            validate_tool_results=False,  # A result that misses its schema is still of use.
        )

    async def _mend(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        if message.method == "server/discover" and isinstance(self.server, StdioServer):
            return await self._probe(message, send)
        result = await send(message)
        if message.method == "tools/list":
            result, problems = mend_tools(result)
            self.warnings += problems
        return mend_result(result) if message.method == "tools/call" else result

    async def _probe(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        """A program that has crashed may not exit until its next line of input.

        The SDK would wait 10 seconds to send one. It asks again if the program was only slow.
        """
        seconds, self._probed = None if self._probed else _PROBE_SECONDS, True
        with anyio.move_on_after(seconds):
            return await send(message)
        raise MCPError(REQUEST_TIMEOUT, "server/discover got no answer")

    async def _elicit(self, context: Any, params: ElicitRequestParams) -> ElicitResult | ErrorData:
        if exchange := asker(self.exchanges, may_guess=not context.session.discover_result):
            return await exchange.ask(params)
        return ErrorData(code=INVALID_REQUEST, message="The client cannot tell whom to ask.")

    async def _roots(self, context: Any) -> ListRootsResult:
        folders = [Path(self.workspace)]
        server = self.server
        if isinstance(server, StdioServer) and "filesystem" in f"{server.command} {server.args}":
            # The reference server lets roots replace the folders that the user has confined it to.
            named = (Path(server.cwd or "", os.path.expanduser(each)) for each in server.args)
            folders = [folder for folder in named if os.path.isdir(folder)] or folders
        roots = [{"uri": each.resolve().as_uri(), "name": each.name} for each in folders]
        return ListRootsResult.model_validate({"roots": roots})

    def _notice(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        """Notifications pass here in order, so a change is known before the result after it."""
        if message.method in _CHANGES:
            self._changed()
        return message

    def _changed(self) -> None:
        self._stale = True
        self.on_change()

    async def _listen(self, client: Client, listening: anyio.Event) -> None:
        """Since the protocol of 2026, a server tells of changes only to a client that listens."""
        able = client.server_capabilities
        tools = bool(able.tools and able.tools.list_changed)
        resources = bool(able.resources and able.resources.list_changed)
        while client.session.discover_result and (tools or resources):
            stream = client.listen(tools_list_changed=tools, resources_list_changed=resources)
            with suppress(Exception):  # The tools still work without it.
                async with stream as events:
                    if listening.is_set():  # A change may have come while the stream was down.
                        self._changed()
                    listening.set()
                    async for _ in events:
                        pass  # `_notice` has seen it.
            listening.set()
            await anyio.sleep(_RELISTEN_SECONDS)
        listening.set()

    def _needs_login(self, error: BaseException) -> bool:
        refused = isinstance(error, AuthorizationRequiredError) or self._transport.status == 401
        return refused and can_log_in(self.server)

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) or type(error).__name__
        if self._transport.status >= 400:
            text += f" (HTTP {self._transport.status})"
        text = " ".join(self.redact(text).split())[:1000]
        if self._needs_login(error):
            text += f"; to log in, run `effectagent mcp login {shlex.quote(self.name)}`"
        return text + (self._last_words() if isinstance(error, ConnectionClosedError) else "")

    def _last_words(self) -> str:
        tail = self.redact(self._transport.last_words())
        words = " ".join("".join(c if c.isprintable() else " " for c in tail).split())
        return f"; it last wrote: {words[-300:]}" if words else ""


class Connections(Protocol):
    """What a tool or a command needs of the pool, which makes them."""

    timeout: float
    start_timeout: float
    group: TaskGroup

    def connection(self, name: str) -> Connection: ...
