"""What served agents share: who may call one, and the runtime that it runs on."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from attrs import define, field, frozen
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from effectagent.backends.runtimes.runtime import Runtime, open_runtime
from effectagent.kernel import Interpreter

MAX_REQUEST = 16_000_000  # Bytes.
CARD = "/.well-known/agent-card.json"


def is_loopback(host: str) -> bool:
    """By its spelling alone, because a name can be made to resolve to anything."""
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@define
class Host:
    """A mounted app gets no lifespan, so its runtime opens at first use, in a task of its own."""

    _where: Interpreter | Runtime
    closing: Sequence[Callable[[], Awaitable[None]]] = ()  # What ends before the runtime does.
    _opened: tuple[asyncio.Task[None], asyncio.Future[Runtime]] | None = None

    def app(self, routes: Sequence[Route], token: str | None, vouched: bool = False) -> Starlette:
        if token is not None and not re.fullmatch("[!-~]+", token):
            raise ValueError("the token must be ASCII with no spaces, and not empty")
        guard = Middleware(_Guard, token, vouched)
        return Starlette(routes=routes, middleware=[guard], lifespan=self._lifespan)

    async def runtime(self) -> Runtime:
        if isinstance(self._where, Runtime):
            return self._where
        if not self._opened or self._opened[0].done():
            opened = asyncio.Future[Runtime]()
            self._opened = asyncio.create_task(self._hold(self._where, opened)), opened
        return await asyncio.shield(self._opened[1])

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        await self.runtime()
        yield
        for close in self.closing:
            await close()
        if self._opened:
            self._opened[0].cancel()
            await asyncio.wait([self._opened[0]])

    async def _hold(self, interpreter: Interpreter, opened: asyncio.Future[Runtime]) -> None:
        try:
            async with open_runtime(interpreter) as runtime:
                opened.set_result(runtime)
                with suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)


@frozen
class _Guard:
    """It admits whoever has the token, or with none, programs on this machine."""

    app: ASGIApp
    token: str | None = field(repr=False)
    vouched: bool  # The app checks its callers itself, so they may come from anywhere.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def bounded() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_REQUEST:
                raise HTTPException(413)
            return message

        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self.app)(scope, bounded, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        headers = request.headers
        if self.token is None:
            # A web page's request has an Origin, or after DNS rebinding, a foreign Host.
            host = re.sub(r":\d+$", "", headers.get("host", ""))
            nearby = request.client is None or is_loopback(request.client.host)
            if self.vouched or (nearby and is_loopback(host) and "origin" not in headers):
                return None
            return PlainTextResponse("With no token, only local programs are served.", 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        known = hmac.compare_digest(given.strip().encode(), self.token.encode())
        # The card is public, because it is what tells a client to bring a token.
        public = request.scope.get("method") == "GET" and request.scope["path"].endswith(CARD)
        if public or (known and scheme.lower() == "bearer"):
            return None
        return PlainTextResponse("A bearer token is needed.", 401, {"WWW-Authenticate": "Bearer"})


def server_owner(protocol: str, agent: Any) -> str:
    """Whose a server's sessions are, when its callers have no names."""
    return f"{protocol}:{ascii((agent.role or agent).name)[1:-1]:.100}"
