"""Trying a model call again, or on another model."""

from collections.abc import Callable
from typing import TypeVar

from attrs import evolve

from effectagent.domain import (
    BudgetExceeded,
    ContextOverflow,
    ModelError,
    ModelInfo,
    ModelRequest,
    Reply,
    Retrying,
    Source,
    ToolSpec,
    Warned,
)
from effectagent.features.tool_search import FEW
from effectagent.kernel import (
    Do,
    Effect,
    Entropy,
    Interpreter,
    Layer,
    around,
    catch,
    effect,
    fail,
    service,
    sleep,
)
from effectagent.services import Events, Model

T = TypeVar("T")

# A refused connection is usually a wrong address, which the user should hear of soon. A throttle
# usually counts by the minute, which the retries must outlast.
_SCALES = {"unreachable": 0.2, "rate_limit": 10}
_events, _model = service(Events), service(Model)


def retry(times: int = 5, *, delay: float = 0.5, cap: float = 60) -> Layer:
    """A layer that calls the model again after an error that may pass. `defaults` has it.

    Args:
        times: The most retries of one call.
        delay: The first wait, in seconds. It doubles each time, and is varied at random. After a
            rate limit it is ten times as long. A wait that the server asks for is used instead.
        cap: The longest wait, in seconds.
    """

    def retrying(work: Effect[T, ModelError], source: Source) -> Do[T, ModelError]:
        attempt = 0
        while True:
            try:
                return (yield from work)
            except ModelError as failure:
                if not (failure.transient and attempt < times):
                    raise
                error = failure.with_traceback(None)
            jitter = 0.5 + (yield from service(Entropy).random()) / 2
            backoff = delay * 2**attempt * jitter * _SCALES.get(error.kind, 1)
            seconds = min(backoff if error.retry_after is None else error.retry_after, cap)
            attempt += 1
            yield from _events.emit(Retrying(source, error, attempt, seconds))
            yield from sleep(seconds)

    @around(Model.info)
    def info(inner: Model, model: str) -> Do[ModelInfo, ModelError]:
        return retrying(inner.info(model), Source())

    @around(Model.complete)
    def complete(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        return retrying(inner.complete(request), request.source)

    return Interpreter(info, complete)


def fallback(*models: str) -> Layer:
    """When a model fails, for any reason but size or budget, ask each of these in turn."""
    models = tuple(dict.fromkeys(models))

    def falling_back(
        work: Effect[T, ModelError],
        failing: str,
        source: Source,
        ask: Callable[[str], Effect[T, ModelError]],
    ) -> Do[T, ModelError]:
        rest = models[models.index(failing) + 1 :] if failing in models else models
        try:
            return (yield from work)
        except ModelError as error:
            if not rest or isinstance(error, ContextOverflow | BudgetExceeded):
                raise
            warning = Warned(source, f"{failing} failed, trying {rest[0]}: {error}")
        yield from _events.emit(warning)
        # A new call, so that the layers outside this one see which model is asked.
        return (yield from ask(rest[0]))

    @around(Model.info)
    def info(inner: Model, model: str) -> Do[ModelInfo, ModelError]:
        return falling_back(inner.info(model), model, Source(), _model.info)

    @around(Model.complete)
    def complete(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        @effect
        def ask(model: str) -> Do[Reply, ModelError]:
            fitted = yield from _within_tool_limit(evolve(request, model=model))
            reply = yield from catch(ContextOverflow)(_model.complete(fitted))
            if isinstance(reply, ContextOverflow):  # It says nothing of the first model's window.
                return (yield from fail(evolve(reply, model=reply.model or model)))
            return reply

        return falling_back(inner.complete(request), request.model, request.source, ask)

    return Interpreter(info, complete)


def _within_tool_limit(request: ModelRequest) -> Do[ModelRequest]:
    """The tools were chosen for the first model, whose provider may take more of them."""
    if len(request.tools) <= FEW:
        return request
    info = yield from catch(ModelError)(_model.info(request.model))
    most = None if isinstance(info, ModelError) else info.max_tools
    tools = request.tools if most is None else _most_needed(request, most)
    if left_out := len(request.tools) - len(tools):
        problem = f"{request.model} takes only {most} tools, so {left_out} are left out for it"
        yield from _events.emit(Warned(request.source, problem))
    return evolve(request, tools=tools)


def _most_needed(request: ModelRequest, most: int) -> tuple[ToolSpec, ...]:
    """The tools that cannot be held back, then those in use, and then the first of the rest."""
    used = {call.name for message in request.messages for call in getattr(message, "calls", ())}
    ranked = sorted(request.tools, key=lambda tool: (tool.deferrable, tool.name not in used))
    gone = {tool.name for tool in ranked[most:] if tool.deferrable}
    return tuple(tool for tool in request.tools if tool.name not in gone)
