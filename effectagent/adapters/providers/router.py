"""The `Model` that sends each request to the provider that its model names."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from attrs import define, evolve, field

from effectagent.adapters.providers import quirks
from effectagent.adapters.providers.catalog import (
    model_problem,
    name_problem,
    sdk_of,
    split,
)
from effectagent.adapters.providers.chat import Chat
from effectagent.adapters.providers.connection import Connection, connect
from effectagent.adapters.providers.discovery import Limits, Listing, discover, listing
from effectagent.adapters.providers.failures import Fault
from effectagent.adapters.providers.layer import Config
from effectagent.adapters.providers.messages import Messages
from effectagent.adapters.providers.responses import Responses
from effectagent.adapters.providers.wire import Dialect, Draft
from effectagent.domain import ModelError, ModelInfo, ModelRequest, Reply, TextDelta, Warned
from effectagent.domain.messages import clean
from effectagent.domain.view import DEFAULT_WINDOW
from effectagent.kernel import effect, fail
from effectagent.services import Events

T = TypeVar("T")

_DRAIN_SECONDS = 0.25


async def _in_thread(function: Callable[..., T], *args: Any) -> T:
    """For imports, which take long enough to stall other sessions and Ctrl-C."""
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True)


@define
class _Route:
    """One model, and what has been learned of it."""

    provider: str
    connection: Connection
    dialect: Dialect[Any]
    warned: set[str] = field(factory=set)
    _limits: Limits | None = None
    _listing: Listing | None = None
    _lock: anyio.Lock = field(factory=anyio.Lock)  # Many sessions may start at once.

    async def limits(self) -> Limits:
        if self._limits is None:
            async with self._lock:
                self._limits = self._limits or await discover(
                    self.connection, self.provider, self.dialect.name
                )
        return self._limits

    async def listing(self) -> Listing:
        if self._listing is None:
            name, url = self.dialect.name, self.connection.url
            self._listing = await _in_thread(listing, self.provider, name, url)
        return self._listing


@define
class Router:
    config: Config
    events: Events
    connections: dict[str, Connection] = field(factory=dict)
    _routes: dict[str, _Route] = field(factory=dict)
    _lock: anyio.Lock = field(factory=anyio.Lock)

    @effect
    async def info(self, model: str) -> ModelInfo:
        try:
            route = await self._route(model)
            window = (await route.limits()).window or (await route.listing()).window
        except Fault as fault:
            error = fault.error
        else:
            warning = "" if window else f"the window of {model} is unknown"
            if route.provider == "ollama":
                warning = "Ollama silently cuts what exceeds its window, often 4,096 tokens"
            advice = f"assuming {window or DEFAULT_WINDOW:,}; give --context-window to be sure"
            return ModelInfo(window or DEFAULT_WINDOW, warning and f"{warning}: {advice}")
        return await fail(error)

    @effect
    async def complete(self, request: ModelRequest) -> Reply:
        try:
            return await self._complete(await self._route(request.model), request)
        except Fault as fault:
            error = fault.error
        return await fail(error)

    async def _route(self, model: str) -> _Route:
        if route := self._routes.get(model):
            return route
        config, (provider, name) = self.config, split(model)
        if problem := name_problem(model, config.known):
            raise Fault(ModelError(problem))
        async with self._lock:
            if provider not in self.connections:
                self.connections[provider] = await self._connect(provider, model)
        connection = self.connections[provider]
        kind: type[Dialect[Any]] = Responses if provider == "openai" else Chat
        if sdk_of(connection.client) == "anthropic":
            kind = Messages
        settings = {**config.settings.get((provider, ""), {})}
        settings.update(config.settings.get((provider, name), {}))
        route = _Route(provider, connection, kind(f"{provider}/{name}", name, settings))
        return self._routes.setdefault(model, route)

    async def _connect(self, provider: str, model: str) -> Connection:
        config = self.config
        if provider in config.clients:
            return Connection(config.clients[provider], config.timeout)
        base_url = config.base_url if config.base_url_for in (None, provider) else None
        if problem := model_problem(model, base_url):
            raise Fault(ModelError(problem))
        return await _in_thread(connect, provider, base_url, config.timeout)

    async def _complete(self, route: _Route, request: ModelRequest) -> Reply:
        dialect = route.dialect
        limits = Limits() if isinstance(dialect, Chat) else await route.limits()
        while True:  # Each further round has given something up, so this ends.
            known = set(dialect.quirks)
            for loss in quirks.losses(request, known):
                if loss not in route.warned:
                    route.warned.add(loss)
                    await self._warn(request, loss)
            request = quirks.adapted(request, known)
            body, draft = dialect.prepare(request, limits.output)
            try:
                reply = await self._exchange(route, request, body, draft)
                break
            except Fault as fault:
                if type(fault.error) is not ModelError or fault.error.kind != "invalid":
                    raise
                if any(part.text for part in draft.parts):  # Its text has been shown.
                    raise
                if quirk := quirks.met(fault.said, body, known):
                    dialect.learn(quirk.name)
                elif not await self._amend(dialect, request, fault.said):
                    raise
        usage = reply.usage
        if limits.shared and limits.window and usage.total >= limits.window - 1:
            reply = evolve(reply, finish="length")
        if usage.cost is None and usage.total:
            reply = evolve(reply, usage=evolve(usage, cost=(await route.listing()).cost(usage)))
        return reply

    async def _amend(self, dialect: Dialect[Any], request: ModelRequest, said: str) -> bool:
        for pattern, change, loss in quirks.AMENDMENTS:
            if re.search(pattern, said) and dialect.amend(request, change):
                if loss:
                    await self._warn(request, loss)
                return True
        return False

    async def _warn(self, request: ModelRequest, loss: str) -> None:
        await self.events.emit(Warned(request.source, f"{request.model} {loss}: going on without"))

    async def _exchange(
        self, route: _Route, request: ModelRequest, body: bytes, draft: Draft
    ) -> Reply:
        connection = route.connection
        async with aclosing(connection.post(route.dialect.path, body)) as events:
            try:
                async for event in events:
                    if text := _read(connection, draft.take, event):
                        await self.events.emit(TextDelta(request.source, clean(text)))
                    if draft.error or draft.closed:
                        break
            except Fault:
                if draft.finish is None:  # Else only the usage is lost.
                    raise
            if draft.error:
                raise connection.refused(200, draft.error, {})
            # Read to the end, so that the connection can be used again.
            with anyio.move_on_after(_DRAIN_SECONDS), suppress(Fault):
                async for _ in events:
                    pass
        if draft.finish is None:
            raise connection.fault("ended its reply before it was complete", "connection")
        return _read(connection, draft.reply)


def _read(connection: Connection, step: Callable[..., T], *args: Any) -> T:
    try:
        return step(*args)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        problem = f"sent a reply of the wrong shape ({type(error).__name__}: {error})"
        raise connection.fault(f"{problem}: check the provider and base URL", "server") from None
