"""Trying a model call again, or on another model."""

from collections.abc import Callable
from typing import Any, TypeAlias

from attrs import evolve

from effectagent import domain, kernel
from effectagent.domain import ContextOverflow, ModelError, ModelRequest, Source, Warned
from effectagent.features.tool_search import FEW
from effectagent.kernel import Do, Effect, Interpreter, Layer, around, catch, service, sleep
from effectagent.services import Events, Model

_Call: TypeAlias = Effect[Any, ModelError]
_Tries: TypeAlias = Do[Any, ModelError]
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

    def retrying(work: _Call, model: str, request: ModelRequest | None) -> _Tries:
        attempt, source = 0, request.source if request else Source()
        while True:
            try:
                return (yield work)
            except ModelError as failure:
                if not (failure.transient and attempt < times):
                    raise
                error = failure.with_traceback(None)
            jitter = 0.5 + (yield from service(kernel.Entropy).random()) / 2
            backoff = delay * 2**attempt * jitter * _SCALES.get(error.kind, 1)
            seconds = min(backoff if error.retry_after is None else error.retry_after, cap)
            attempt += 1
            yield from _events.emit(domain.Retrying(source, error, attempt, seconds))
            yield from sleep(seconds)

    return _around_calls(retrying)


def fallback(*models: str) -> Layer:
    """When a model fails, for any reason but size or budget, ask each of these in turn."""
    models = tuple(dict.fromkeys(models))

    def falling_back(work: _Call, failing: str, request: ModelRequest | None) -> _Tries:
        rest = models[models.index(failing) + 1 :] if failing in models else models
        try:
            return (yield from work)
        except ModelError as error:
            if not rest or isinstance(error, ContextOverflow | domain.BudgetExceeded):
                raise
            warning = f"{failing} failed, trying {rest[0]}: {error}"
        yield from _events.emit(Warned(request.source if request else Source(), warning))
        # A new call, so that the layers outside this one see which model is asked.
        if request is None:
            return (yield from _model.info(rest[0]))
        fitted = yield from _within_tool_limit(evolve(request, model=rest[0]))
        try:
            return (yield from _model.complete(fitted))
        except ContextOverflow as error:  # It says nothing of the first model's window.
            raise evolve(error, model=error.model or rest[0]) from None

    return _around_calls(falling_back)


def _around_calls(tries: Callable[[_Call, str, ModelRequest | None], _Tries]) -> Layer:
    def complete(inner: Model, request: ModelRequest) -> _Tries:
        return tries(inner.complete(request), request.model, request)

    info = around(Model.info)(lambda inner, model: tries(inner.info(model), model, None))
    return Interpreter(info, around(Model.complete)(complete))


def _within_tool_limit(request: ModelRequest) -> Do[ModelRequest]:
    """The tools were chosen for the first model, whose provider may take more of them."""
    if len(request.tools) <= FEW:
        return request
    info = yield from catch(ModelError)(_model.info(request.model))
    if isinstance(info, ModelError) or (most := info.max_tools) is None:
        return request
    # Those that cannot be held back stay, then those in use, and then the first of the rest.
    used = {call.name for message in request.messages for call in getattr(message, "calls", ())}
    ranked = sorted(request.tools, key=lambda tool: (tool.deferrable, tool.name not in used))
    if gone := {tool.name for tool in ranked[most:] if tool.deferrable}:
        problem = f"{request.model} takes only {most} tools, so {len(gone)} are left out for it"
        yield from _events.emit(Warned(request.source, problem))
    return evolve(request, tools=tuple(tool for tool in request.tools if tool.name not in gone))
