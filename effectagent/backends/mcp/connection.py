"""One session with one server, in a task of its own: the SDK must be entered and left in one."""

import logging
import math
import os
import shlex
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
from anyio.abc import TaskGroup
from attrs import define, field, frozen
from mcp import Client, types
from mcp.client import MCPMessage, NotificationFilter, SendNext
from mcp.client.oauth import AuthorizationRequiredError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from effectagent.backends.mcp.exchange import Exchange, asker
from effectagent.backends.mcp.servers import HttpServer, Server, StdioServer, can_log_in, redact
from effectagent.backends.mcp.transports import Transport, mend_result, mend_tools
from effectagent.domain import ToolError

T = TypeVar("T")

MAX_LISTED = 10_000  # Of each kind, for each server.
_GLANCE_SECONDS = 5
_CHANGES = ("notifications/tools/list_changed", "notifications/resources/list_changed")
_PROBE_SECONDS = 3
_RELISTEN_SECONDS = 5


def timed_out(seconds: float) -> ToolError:
    return ToolError(f"The MCP server timed out after {seconds:g} s. The call may have run.")


@frozen
class Listing:
    tools: list[types.Tool]
    has_resources: bool
    instructions: str


async def _listing(client: Client) -> Listing:
    able = client.server_capabilities
    tools = await every(client.list_tools, "tools") if able.tools is not None else []
    has_resources = able.resources is not None and await _has_resources(client)
    return Listing(tools, has_resources, (client.instructions or "").strip())


async def every(list_page: Callable[..., Awaitable[Any]], kind: str) -> list[Any]:
    """The items of all pages. A cursor that comes round again with nothing new ends the list."""
    items: dict[object, Any] = {}
    cursor: str | None = None
    seen: set[str | None] = set()
    while True:
        try:
            page = await list_page(cursor=cursor)
        except MCPError:
            if cursor != "":  # It is a cursor like any other, but some servers mean "the end".
                raise
            break
        known, listed = len(items), getattr(page, kind)
        items |= {(each.name, getattr(each, "uri_template", "")): each for each in listed}
        if known + len(listed) > MAX_LISTED:
            raise ValueError(f"it has more {kind} than the limit, {MAX_LISTED:,}")
        seen.add(cursor)
        if (cursor := page.next_cursor) is None or (cursor in seen and len(items) == known):
            break
    return list(items.values())


async def _has_resources(client: Client) -> bool:
    """Many servers say that they have resources, and list none."""
    with anyio.move_on_after(_GLANCE_SECONDS):
        with suppress(MCPError, ValueError):
            if (page := await client.list_resources()).resources or page.next_cursor is not None:
                return True
        with suppress(MCPError, ValueError):
            return bool((await client.list_resource_templates()).resource_templates)
        return False
    return True  # It is slow because it has so many.


@define(eq=False)
class Connection:
    """Up once `client` is set. After `problem` is set it is down for good."""

    name: str
    server: Server
    group: TaskGroup  # Where it and its calls run.
    login: Callable[[Server], Awaitable[httpx2.Auth | None]]
    seconds: float  # To start in, and to list its tools in.
    timeout: float = 0  # For a call.
    tokens: Collection[str] = field(default=(), repr=False)  # Those of logins, to mask.
    on_change: Callable[[], object] = lambda: None  # The server says that its list has changed.
    workspace: str = ""  # For a server that asks for roots.
    legacy: bool = False  # It is known to need `initialize` before all else.
    listing: Listing | None = None
    client: Client | None = None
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

    def __attrs_post_init__(self) -> None:
        self.group.start_soon(self._hold)

    async def _hold(self) -> None:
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
                    self.listing = await _listing(client)
                    self.client = client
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
                    self.listing = await _listing(self.client)
            except Exception as error:
                self.warnings.append(f"its new tools could not be listed: {self._explain(error)}")
            except BaseException:
                self._stale = True  # This run was cancelled, so the next one must do it.
                raise

    async def request(self, send: Callable[[Client], Awaitable[T]], seconds: float = math.inf) -> T:
        """What `send` gets in `seconds` from when the server is up. Raises `ToolError`."""
        await self.settled()
        if self.client is None:
            raise ToolError(f"The MCP server is down: {self.problem}.")
        problem = timed_out(seconds)
        try:
            with anyio.move_on_after(seconds):
                return await send(self.client)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self.end(self._explain(error))
            problem = ToolError(
                f"The MCP server was lost: {self.problem}. The call may or may not have run. "
                "Another call will connect afresh."
            )
        except Exception as error:
            if self._needs_login(error):  # A new connection will use the new login.
                self.end(self._explain(error))
            problem = ToolError(f"The MCP server failed the call: {self._explain(error)}")
        raise problem  # Out here it has no context, which may hold a secret.

    def end(self, problem: str) -> None:
        self.client, self.problem = None, self.problem or problem
        self._settled.set()
        self._scope.cancel()

    def redact(self, text: str) -> str:
        return redact(self.server, text, self.tokens)

    async def _greet(self, stack: AsyncExitStack) -> Client:
        server, auth = self.server, await self.login(self.server)
        if isinstance(server, StdioServer):
            streams, legacy = self._transport.stdio(server), self.legacy
        else:
            streams, legacy = self._transport.http(server, auth), server.sse
        client = Client(
            streams,
            mode="legacy" if legacy else "auto",
            middleware=[self._mend, NotificationFilter(self._notice)],
            elicitation_callback=self._elicit,
            list_roots_callback=self._roots if self.workspace else None,
            cache=None,
            validate_tool_results=False,  # A result that misses its schema is still of use.
        )
        try:
            return await stack.enter_async_context(client)
        except Exception:
            if legacy or isinstance(server, HttpServer):
                raise
        # Many older programs exit at `server/discover`, or at any method that they do not know.
        self.legacy = True
        return await self._greet(stack)

    async def _mend(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        if message.method == "server/discover" and isinstance(self.server, StdioServer):
            return await self._probe(message, send)
        result = await send(message)
        if message.method == "tools/list":
            return mend_tools(result, self.warnings.append)
        return mend_result(result) if message.method == "tools/call" else result

    async def _probe(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        """A program that has crashed may not exit until its next line of input.

        The SDK would wait 10 seconds to send one. It asks again if the program was only slow.
        """
        seconds, self._probed = None if self._probed else _PROBE_SECONDS, True
        with anyio.move_on_after(seconds):
            return await send(message)
        raise MCPError(types.REQUEST_TIMEOUT, "server/discover got no answer")

    async def _elicit(self, context: Any, params: types.ElicitRequestParams) -> Any:
        if exchange := asker(self.exchanges, may_guess=not context.session.discover_result):
            return await exchange.ask(params)
        problem = "The client cannot tell whom to ask."
        return types.ErrorData(code=types.INVALID_REQUEST, message=problem)

    async def _roots(self, context: Any) -> types.ListRootsResult:
        folders = [Path(self.workspace)]
        server = self.server
        if isinstance(server, StdioServer) and "filesystem" in f"{server.command} {server.args}":
            # The reference server lets roots replace the folders that the user has confined it to.
            named = (Path(server.cwd or "", os.path.expanduser(each)) for each in server.args)
            folders = [folder for folder in named if os.path.isdir(folder)] or folders
        roots = [{"uri": each.resolve().as_uri(), "name": each.name} for each in folders]
        return types.ListRootsResult.model_validate({"roots": roots})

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
