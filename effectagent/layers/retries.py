"""Trying a model call again, or on another model."""

from __future__ import annotations

from typing import Any

from attrs import evolve

from effectagent.domain import BudgetExceeded, ContextOverflow, ModelError, Retrying, Source, Warned
from effectagent.kernel import (
    Call,
    Do,
    Effect,
    Entropy,
    Layer,
    effect,
    fail,
    intercept,
    service,
    sleep,
)
from effectagent.kernel.effects import Failed
from effectagent.services import Events, Model

_events = service(Events)


def retry(times: int = 5, *, delay: float = 0.5, cap: float = 60) -> Layer:
    """Retry transient model errors, doubling a jittered `delay`. No wait exceeds `cap` seconds."""

    def retrying(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        attempt = 0
        while True:
            try:
                return (yield proceed)
            except Failed as failed:
                error = failed.error
                if not (isinstance(error, ModelError) and error.transient and attempt < times):
                    raise
            jitter = 0.5 + (yield from service(Entropy).random()) / 2
            # A refused connection is usually a wrong address, which the user should hear of soon.
            backoff = delay * 2**attempt * jitter / (5 if error.kind == "unreachable" else 1)
            seconds = min(backoff if error.retry_after is None else error.retry_after, cap)
            attempt += 1
            yield from _events.emit(Retrying(_source(call), error, attempt, seconds))
            yield from sleep(seconds)

    return intercept(retrying, Model)


def fallback(*models: str) -> Layer:
    """When a model fails, for any reason but size or budget, ask each of these in turn."""

    def falling_back(call: Call, proceed: Effect[Any, Any]) -> Effect[Any, Any]:
        return proceed.lash(lambda error: _next(call, error))

    @effect
    def _next(call: Call, error: Exception) -> Do[Any, Any]:
        request = call.arguments.get("request")
        failing = request.model if request else call.arguments["model"]
        rest = models[models.index(failing) + 1 :] if failing in models else models
        hopeless = isinstance(error, ContextOverflow | BudgetExceeded)
        if not rest or hopeless or not isinstance(error, ModelError):
            return (yield from fail(error))
        yield from _events.emit(
            Warned(_source(call), f"{failing} failed, trying {rest[0]}: {error}")
        )
        if request is None:
            return (yield call.replace(model=rest[0]))
        return (yield call.replace(request=evolve(request, model=rest[0])))

    models = tuple(dict.fromkeys(models))
    return intercept(falling_back, Model)


def _source(call: Call) -> Source:
    request = call.arguments.get("request")
    return Source() if request is None else request.source
