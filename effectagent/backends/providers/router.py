"""The `Model` that sends each request to the provider that its model names."""

import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from attrs import define, evolve, field

from effectagent import domain
from effectagent.backends.providers import catalog, quirks
from effectagent.backends.providers.chat import Chat
from effectagent.backends.providers.connection import Connection, connect
from effectagent.backends.providers.dialect import LEAST_ROOM, Dialect, output_limit
from effectagent.backends.providers.discovery import Limits, Listing, discover, input_limit, listing
from effectagent.backends.providers.draft import Draft, is_keep_alive
from effectagent.backends.providers.failures import Fault, output_cap, reply_room
from effectagent.backends.providers.messages import Messages
from effectagent.backends.providers.responses import Responses
from effectagent.domain import ContextOverflow, ModelError, ModelInfo, ModelRequest, Reply
from effectagent.domain.messages import clean
from effectagent.domain.view import DEFAULT_WINDOW
from effectagent.kernel import effect
from effectagent.lazy import importing
from effectagent.services import Events

T = TypeVar("T")

STALL_SECONDS = 1800.0  # A model may think for a long time, with only keep-alives to show.
MAX_PAUSES = 20  # Of one reply, in which a provider runs its own tools.
_DRAIN_SECONDS = 0.25


async def _in_thread(function: Callable[..., T], *args: Any) -> T:
    """For imports, which take long enough to stall other sessions and Ctrl-C."""
    return await anyio.to_thread.run_sync(importing()(function), *args, abandon_on_cancel=True)


@define
class _Route:
    """One model: asking it, and what has been learned of it."""

    provider: str
    connection: Connection
    dialect: Dialect[Any]
    events: Events
    warned: set[str] = field(factory=set)
    _limits: Limits | None = None
    _listing: Listing | None = None
    _lock: anyio.Lock = field(factory=anyio.Lock)  # Many sessions may start at once.

    async def limits(self) -> Limits:
        if self._limits is None:
            async with self._lock:
                name = self.dialect.name
                self._limits = self._limits or await discover(self.connection, self.provider, name)
        return self._limits

    async def listing(self) -> Listing:
        if self._listing is None:
            name, url = self.dialect.name, self.connection.url
            self._listing = await _in_thread(listing, self.provider, name, url)
        return self._listing

    async def info(self, model: str) -> ModelInfo:
        window = (await self.limits()).window or (await self.listing()).window
        warning = "" if window else f"the window of {model} is unknown"
        if self.provider == "ollama":
            warning = "Ollama silently cuts what exceeds its window, often 4,096 tokens"
        window = input_limit(self.dialect.name, window or DEFAULT_WINDOW)
        known = self.dialect.habits
        warning = warning and f"{warning}: assuming {window:,}; give --context-window to be sure"
        return ModelInfo(window, warning, known.max_tools, known.output == "always")

    async def complete(self, request: ModelRequest) -> Reply:
        dialect = self.dialect
        limits = Limits() if isinstance(dialect, Chat) else await self.limits()
        if request.purpose == "summary":  # Another `tool_choice` than the turns' spoils the cache.
            request = evolve(request, allow_calls=True)
        while True:  # Each further round has given something up, so this ends.
            lessons, most = dialect.lessons, dialect.cap or limits.output
            request, losses = quirks.fitted(dialect, request)
            for loss in losses:
                if loss not in self.warned:
                    self.warned.add(loss)
                    await self._warn(request, loss)
            body, draft = dialect.prepare(request, most)
            try:
                reply = await self._reply(request, body, draft, most)
                break
            except Fault as fault:
                if fault.malformed:
                    reply = Reply(domain.AssistantMessage(), draft.usage, "malformed", fault.words)
                    break
                if any(any(part.chunks) for part in draft.parts):  # Its text has been shown.
                    raise
                room, cap = reply_room(fault, draft.most), output_cap(fault, draft.most)
                if LEAST_ROOM <= room < min(request.room or math.inf, draft.most):
                    request = evolve(request, room=room)
                elif 0 < cap < (most or math.inf) and not output_limit(dialect.settings):
                    dialect.cap = cap
                elif fault.error.kind != "invalid" or isinstance(fault.error, ContextOverflow):
                    raise
                elif dialect.lessons == lessons:  # Else another session has just met this too.
                    if (lost := quirks.give_way(dialect, request, fault.said, body)) is None:
                        raise
                    if lost:
                        await self._warn(request, lost)
        if reply.reason:
            reply = evolve(reply, reason=self.connection.line(reply.reason))
        usage = reply.usage
        if limits.shared and usage.total >= limits.window - 1:
            reply = evolve(reply, finish="length")
        if usage.cost is None and usage.total and (row := await self.listing()).name:
            reply = evolve(reply, usage=evolve(usage, cost=row.cost(usage, draft.searches)))
        return reply

    async def _warn(self, request: ModelRequest, loss: str) -> None:
        warning = f"{request.model} {loss}: going on without"
        await self.events.emit(domain.Warned(request.source, warning))

    async def _reply(self, request: ModelRequest, body: bytes, draft: Draft, most: int) -> Reply:
        draft.hosts = any(spec.hosted for spec in request.tools)
        for left in range(MAX_PAUSES, -1, -1):
            try:
                await self._receive(request, body, draft)
            except Fault:
                if draft.ending is None:  # Else only the usage is lost.
                    raise
            if draft.ending is None and not draft.error:
                raise self.connection.fault("ended its reply before it was complete", "connection")
            if draft.error or not draft.resume():
                break
            if left:
                so_far = evolve(request, messages=(*request.messages, draft.message()))
                body, _ = self.dialect.prepare(so_far, most)
        else:
            draft.ending = "length"
        if draft.error or not (reply := self._read(draft.reply, self.connection.host)):
            raise self.connection.refused(200, draft.error, {})
        return reply

    async def _receive(self, request: ModelRequest, body: bytes, draft: Draft) -> None:
        connection, source = self.connection, request.source
        seconds = connection.timeout or STALL_SECONDS
        patience = 1.1 * seconds  # On plain silence, the client's own error says more.
        headers = self.dialect.cache_key(request, header=True)
        with anyio.move_on_after(patience) as stall:
            async with aclosing(connection.post(self.dialect.path, body, headers)) as events:
                async for event in events:
                    if draft.closed:  # It is read to the end, so the connection can be used again.
                        continue
                    text = self._read(draft.take, event)
                    if shown := text or draft.thoughts:
                        stall.deadline = math.inf  # A reader may be slow.
                    if draft.thoughts:
                        thought, draft.thoughts = clean("".join(draft.thoughts)), []
                        await self.events.emit(domain.ReasoningDelta(source, thought))
                    if text:
                        await self.events.emit(domain.TextDelta(source, clean(text)))
                    if draft.error:
                        break
                    if draft.closed:
                        stall.deadline = anyio.current_time() + _DRAIN_SECONDS
                    elif shown or not self._read(is_keep_alive, event):
                        stall.deadline = anyio.current_time() + patience
        if stall.cancelled_caught and not draft.closed:
            problem = f"timed out: its reply made no progress for {seconds:g} s"
            raise connection.fault(problem, "timeout")

    def _read(self, step: Callable[[Any], T], given: object) -> T:
        try:
            return step(given)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            problem = f"sent a reply of the wrong shape ({type(error).__name__}: {error})"
            problem += ": check the provider and base URL"
            raise self.connection.fault(problem, "server") from None


@define(repr=False)  # Addresses and settings may hold secrets.
class Router:
    events: Events
    base_urls: Mapping[str, str | None]
    clients: Mapping[str, Any]
    settings: Mapping[tuple[str, str], Mapping[str, Any]]  # By provider, and model or "".
    timeout: float | None
    _connections: dict[str, Connection] = field(factory=dict)
    _routes: dict[str, _Route] = field(factory=dict)
    _lock: anyio.Lock = field(factory=anyio.Lock)

    async def aclose(self) -> None:
        for provider in self._connections.keys() - self.clients.keys():
            await self._connections[provider].client.close()

    @effect
    async def info(self, model: str) -> ModelInfo:
        return await self._ask(model, lambda route: route.info(model))

    @effect
    async def complete(self, request: ModelRequest) -> Reply:
        return await self._ask(request.model, lambda route: route.complete(request))

    async def _ask(self, model: str, work: Callable[[_Route], Awaitable[T]]) -> T:
        try:
            return await work(await self._route(model))
        except Fault as fault:
            error = fault.error
        except ModelError as unready:
            error = evolve(unready)
        raise error  # Out here it has no context, which may hold a key that the server echoed.

    async def _route(self, model: str) -> _Route:
        if route := self._routes.get(model):
            return route
        provider, name = catalog.split(model)
        url, client = self.base_urls.get(provider), self.clients.get(provider)
        problem = catalog.name_problem(model, self.clients)
        if problem := problem or (None if client else catalog.model_problem(model, url)):
            raise ModelError(problem)
        async with self._lock:
            if client:
                self._connections[provider] = Connection(client, self.timeout)
            elif provider not in self._connections:
                self._connections[provider] = await _in_thread(connect, provider, url, self.timeout)
        connection = self._connections[provider]
        known = catalog.habits(provider, connection.url)
        # An OpenAI client of the user's speaks Responses only under the name `openai`.
        responses = provider == "openai" or (provider == "azure" and not client)
        kind: type[Dialect[Any]] = Responses if responses else Chat
        if catalog.sdk_of(connection.client) == "anthropic":
            kind = Messages
            known = known if known.api == "messages" else catalog.PRESETS["anthropic"]
        settings = {**self.settings.get((provider, ""), {})}
        settings.update(self.settings.get((provider, name), {}))
        dialect = kind(f"{provider}/{name}", name, settings, known)
        return self._routes.setdefault(model, _Route(provider, connection, dialect, self.events))
