"""The `Model` that sends each request to the provider that its model names."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from attrs import define, evolve, field

from effectagent.backends.providers import quirks
from effectagent.backends.providers.catalog import (
    Config,
    habits,
    model_problem,
    name_problem,
    sdk_of,
    split,
)
from effectagent.backends.providers.chat import Chat
from effectagent.backends.providers.clients import connect
from effectagent.backends.providers.connection import Connection
from effectagent.backends.providers.dialect import LEAST_ROOM, Dialect, output_limit
from effectagent.backends.providers.discovery import Limits, Listing, discover, input_limit, listing
from effectagent.backends.providers.draft import Draft, is_keep_alive
from effectagent.backends.providers.failures import Fault, output_cap
from effectagent.backends.providers.messages import Messages
from effectagent.backends.providers.responses import Responses
from effectagent.backends.providers.wire import Json
from effectagent.core.run.overflow import TOO_MANY_PICTURES
from effectagent.domain import (
    AssistantMessage,
    ContextOverflow,
    ModelError,
    ModelInfo,
    ModelRequest,
    ReasoningDelta,
    Reply,
    Source,
    TextDelta,
    Warned,
)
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
                self._limits = self._limits or await discover(
                    self.connection, self.provider, self.dialect.name
                )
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
        window, known = (
            input_limit(self.dialect.name, window or DEFAULT_WINDOW),
            self.dialect.habits,
        )
        warning = warning and f"{warning}: assuming {window:,}; give --context-window to be sure"
        return ModelInfo(window, warning, known.max_tools, known.output == "always")

    async def complete(self, request: ModelRequest) -> Reply:
        dialect = self.dialect
        limits = Limits() if isinstance(dialect, Chat) else await self.limits()
        if request.purpose == "summary":  # Another `tool_choice` than the turns' spoils the cache.
            request = evolve(request, allow_calls=True)
        while True:  # Each further round has given something up, so this ends.
            known, effort = set(dialect.quirks), dialect.effort_of(request)
            request = await self._fitted(request)
            most = dialect.cap or limits.output
            body, draft = dialect.prepare(request, most)
            draft.hosts = any(spec.hosted for spec in request.tools)
            try:
                await self._exchange(request, body, draft)
                for _ in range(MAX_PAUSES):
                    if not draft.resume():
                        break
                    so_far = evolve(request, messages=(*request.messages, draft.message()))
                    await self._exchange(request, dialect.prepare(so_far, most)[0], draft)
                if draft.resume():  # It counts as cut short.
                    draft.ending = "length"
                reply = _finished(self.connection, draft)
                break
            except Fault as fault:
                if fault.malformed:
                    reply = Reply(AssistantMessage(), draft.usage, "malformed", fault.words)
                    break
                if any(any(part.chunks) for part in draft.parts):  # Its text has been shown.
                    raise
                room, cap = draft.most - fault.excess, output_cap(fault, draft.most)
                # An allowance counts the reply's limit too, so a lower one may be all it takes.
                if fault.excess and LEAST_ROOM <= room < (request.room or draft.most):
                    request = evolve(request, room=room)
                elif 0 < cap < (most or math.inf) and not output_limit(dialect.settings):
                    dialect.cap = cap
                elif not await self._gave_way(request, fault, body, known, effort):
                    raise
        usage = reply.usage
        if limits.shared and limits.window and usage.total >= limits.window - 1:
            reply = evolve(reply, finish="length")
        if usage.cost is None and usage.total:
            cost = (await self.listing()).cost(usage, draft.searches)
            reply = reply if cost is None else evolve(reply, usage=evolve(usage, cost=cost))
        return reply

    async def _fitted(self, request: ModelRequest) -> ModelRequest:
        """The request without what this model is known not to take. Each loss is told once."""
        known, unfit = set(self.dialect.quirks), self.dialect.unfit(request.tools)
        losses = [f"cannot be given the tool {name}, as {why}" for name, why in unfit.items()]
        for loss in losses + quirks.losses(request, known):
            if loss not in self.warned:
                self.warned.add(loss)
                await self._warn(request, loss)
        if unfit:
            request = evolve(request, tools=tuple(t for t in request.tools if t.name not in unfit))
        return quirks.adapted(request, known)

    async def _gave_way(
        self, request: ModelRequest, fault: Fault, body: bytes, known: set[str], effort: Json
    ) -> bool:
        """Give up the part of a request that a refusal is about, if it can do without it."""
        dialect, error, said = self.dialect, fault.error, fault.said
        if error.kind != "invalid" or isinstance(error, ContextOverflow):
            return False
        if tools := quirks.blamed(said, request.tools):
            for spec in tools:
                dialect.refuse_tool(spec, body)
            return True
        of_effort = bool(effort) and quirks.about_effort(said)
        if not of_effort and quirks.about_output(said) and dialect.refuse_output(request):
            await self._warn(request, "refused to be held to the answer's schema")
            return True
        if quirk := quirks.met(said, body, known):
            dialect.learn(quirk.name)
            return True
        if of_effort:
            dialect.refuse_effort(effort)
            await self._warn(request, f"does not take the effort {request.effort!r}")
            return True
        pictures = sum(len(getattr(message, "images", ())) for message in request.messages)
        if pictures > 1 and re.search(TOO_MANY_PICTURES, said):
            return False  # The loop sheds the oldest, where an amendment would drop them all.
        for pattern, change, loss in quirks.AMENDMENTS:
            if re.search(pattern, said) and dialect.amend(request, change):
                if loss:
                    await self._warn(request, loss)
                return True
        return False

    async def _warn(self, request: ModelRequest, loss: str) -> None:
        await self.events.emit(Warned(request.source, f"{request.model} {loss}: going on without"))

    async def _exchange(self, request: ModelRequest, body: bytes, draft: Draft) -> None:
        connection, dialect = self.connection, self.dialect
        events = connection.post(dialect.path, body, dialect.headers(request))
        async with aclosing(events):
            try:
                await self._receive(events, draft, request.source)
            except Fault:
                if draft.ending is None:  # Else only the usage is lost.
                    raise
            if draft.error:
                raise connection.refused(200, draft.error, {})
            # Read to the end, so that the connection can be used again.
            with anyio.move_on_after(_DRAIN_SECONDS), suppress(Fault):
                async for _ in events:
                    pass
        if draft.ending is None:
            raise connection.fault("ended its reply before it was complete", "connection")

    async def _receive(self, events: AsyncIterator[Any], draft: Draft, source: Source) -> None:
        connection = self.connection
        seconds = connection.timeout or STALL_SECONDS
        patience = 1.1 * seconds  # On plain silence, the client's own error says more.
        with anyio.move_on_after(patience) as stall:
            async for event in events:
                text = _read(connection, draft.take, event)
                deadline, stall.deadline = stall.deadline, math.inf  # A reader may be slow.
                if draft.thoughts:
                    thought, draft.thoughts = clean("".join(draft.thoughts)), []
                    await self.events.emit(ReasoningDelta(source, thought))
                if text:
                    await self.events.emit(TextDelta(source, clean(text)))
                if draft.error or draft.closed:
                    break
                idle = not text and _read(connection, is_keep_alive, event)
                stall.deadline = deadline if idle else anyio.current_time() + patience
        if stall.cancelled_caught:
            problem = f"timed out: its reply made no progress for {seconds:g} s"
            raise connection.fault(problem, "timeout")


@define
class Router:
    config: Config
    events: Events
    connections: dict[str, Connection] = field(factory=dict)
    _routes: dict[str, _Route] = field(factory=dict)
    _lock: anyio.Lock = field(factory=anyio.Lock)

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
        raise error  # Out here it has no context, which may hold a key that the server echoed.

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
        known = habits(provider, connection.url)
        # An OpenAI client of the user's speaks Responses only under the name `openai`.
        ours = provider not in config.clients and provider != "compatible"
        responses = provider == "openai" or (ours and known.api == "responses")
        kind: type[Dialect[Any]] = Responses if responses else Chat
        if sdk_of(connection.client) == "anthropic":
            kind, known = Messages, known if known.api == "messages" else habits("anthropic", "")
        settings = {**config.settings.get((provider, ""), {})}
        settings.update(config.settings.get((provider, name), {}))
        dialect = kind(f"{provider}/{name}", name, settings, known)
        return self._routes.setdefault(model, _Route(provider, connection, dialect, self.events))

    async def _connect(self, provider: str, model: str) -> Connection:
        config = self.config
        if provider in config.clients:
            return Connection(config.clients[provider], config.timeout)
        base_url = config.base_url if config.base_url_for in (None, provider) else None
        if problem := model_problem(model, base_url):
            raise Fault(ModelError(problem))
        return await _in_thread(connect, provider, base_url, config.timeout)


def _finished(connection: Connection, draft: Draft) -> Reply:
    if (reply := _read(connection, draft.reply, connection.host)) is None:
        raise connection.refused(200, draft.error, {})
    return evolve(reply, reason=connection.line(reply.reason)) if reply.reason else reply


def _read(connection: Connection, step: Callable[..., T], *args: Any) -> T:
    try:
        return step(*args)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        problem = f"sent a reply of the wrong shape ({type(error).__name__}: {error})"
        raise connection.fault(f"{problem}: check the provider and base URL", "server") from None
