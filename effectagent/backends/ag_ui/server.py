"""AG-UI over HTTP: one POST is one run of the protocol, answered as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TypeAlias

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from attrs import define, frozen
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from effectagent.backends.ag_ui.exchange import Exchange, Served, is_unowned_thread
from effectagent.backends.http_guard import Guard, check_token, server_owner
from effectagent.backends.runtimes.runtime import Runtime, open_runtime
from effectagent.kernel import Interpreter
from effectagent.services import OPERATOR
from effectagent.services.helpers import check_owner

Identify: TypeAlias = Callable[[Request], Awaitable[tuple[str, object]]]


def application(
    served: Served, where: Interpreter | Runtime, token: str | None, identify: Identify | None
) -> Starlette:
    check_token(token)
    host = _Host(where)
    route = Route("/{path:path}", Endpoint(served, host.runtime, identify), methods=["POST"])
    guard = Middleware(Guard, token, vouched=identify is not None)
    return Starlette(routes=[route], middleware=[guard], lifespan=host.lifespan)


@frozen
class Endpoint:
    """The ASGI app behind the route. It checks nobody's right to call, but for `identify`."""

    served: Served
    runtime: Callable[[], Awaitable[Runtime]]
    identify: Identify | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # Another site's page can post a form with the user's cookies, but it cannot post JSON.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "Send a RunAgentInput as application/json.")
        owner, deps = await self.identify(request) if self.identify else (None, None)
        try:  # No owner most likely means a missing header, and must not open everybody's threads.
            if self.identify:
                check_owner("" if owner is None else owner)
        except ValueError as error:
            raise HTTPException(401, f"The caller has no name: {error}") from None
        try:
            given = ui.RunAgentInput.model_validate_json(await request.body())
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            raise HTTPException(422, f"Not a RunAgentInput: {place}: {first['msg']}") from None
        runtime = await self.runtime()
        if owner is None:  # The threads have an owner, so no choice of id reaches another session.
            unowned = (await runtime.run(is_unowned_thread(given.thread_id))).value_or(False)
            owner = OPERATOR if unowned else server_owner("ag-ui", self.served.agent)
        async with aclosing(Exchange(self.served, runtime, given, owner, deps).events()) as events:
            lines = (EventEncoder().encode(event).encode() async for event in events)
            await EventSourceResponse(lines, sep="\n")(scope, receive, send)


@define
class _Host:
    """A mounted app gets no lifespan, so its runtime opens at first use, in a task of its own."""

    _where: Interpreter | Runtime
    _task: asyncio.Task[None] | None = None
    _opened: asyncio.Future[Runtime] | None = None

    async def runtime(self) -> Runtime:
        if isinstance(self._where, Runtime):
            return self._where
        if not (self._opened and self._task and not self._task.done()):
            self._opened = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._hold(self._where, self._opened))
        return await asyncio.shield(self._opened)

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        await self.runtime()
        yield
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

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
