"""Faults, as layers. Put them first in an interpreter, so that retry and the rest wrap them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import define

from effectagent.domain import ModelError, RunError, StoreError, TextDelta
from effectagent.kernel import (
    Call,
    Do,
    Effect,
    Entropy,
    Layer,
    fail,
    intercept,
    race,
    service,
    sleep,
)
from effectagent.services import Events, Loop, Model, Store, Tools

CANCELLED = RunError("the run was cancelled")
_random = service(Entropy).random()
Fault = Callable[[Call, Effect[Any, Any]], Effect[Any, Any]]


def _sometimes(chance: float, protocol: Any, method: str, fault: Fault) -> Layer:
    def faulty(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        strikes = call.method == method and (yield from _random) < chance
        return (yield fault(call, proceed) if strikes else proceed)

    return intercept(faulty, protocol)


def rate_limits(chance: float) -> Layer:
    """That share of model calls gets a 429."""
    error = ModelError("simulated rate limit", "rate_limit", retry_after=2)
    return _sometimes(chance, Model, "complete", lambda *_: fail(error))


def timeouts(chance: float) -> Layer:
    """That share of model calls hangs for a minute, and then fails."""
    error = ModelError("simulated timeout", "timeout")
    return _sometimes(chance, Model, "complete", lambda *_: sleep(60).bind(lambda _: fail(error)))


def cut_streams(chance: float) -> Layer:
    """That share of model calls drops after some text."""

    def cut(call: Call, _: object) -> Effect[Any, Any]:
        started = service(Events).emit(TextDelta(call.arguments["request"].source, "Half a"))
        return started.bind(lambda _: fail(ModelError("simulated cut stream", "connection")))

    return _sometimes(chance, Model, "complete", cut)


def failed_writes(chance: float) -> Layer:
    """That share of appends reports failure. Half of those were written all the same."""

    def lose(_: object, proceed: Effect[Any, Any]) -> Effect[Any, Any]:
        attempted = _random.bind(lambda luck: proceed if luck < 0.5 else sleep(0))
        return attempted.bind(lambda _: fail(StoreError("simulated failed write")))

    return _sometimes(chance, Store, "append", lose)


def delays(seconds: float = 1) -> Layer:
    """Models, tools and the store take up to this long, some before they act and some after."""
    wait = _random.bind(lambda share: sleep(share * seconds / 2))

    def slow(_: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        yield wait
        value = yield proceed
        yield wait
        return value

    return intercept(slow, Model, Tools, Store)


def cancellation(within: float) -> Layer:
    """Cancel the run at a random moment in its first so many seconds. Combine with `delays`."""
    expire = _random.bind(lambda share: sleep(share * within)).bind(lambda _: fail(CANCELLED))

    def cancelling(call: Call, proceed: Effect[Any, Any]) -> Effect[Any, Any]:
        users = call.method == "run" and call.arguments["opening"] is not None  # Not a subagent's.
        return race(proceed, expire) if users else proceed

    return intercept(cancelling, Loop)


class Crashed(BaseException):
    """The process is dead: no later call has any effect, not even a finalizer's."""

    _is_mistake = True  # So that no tool's error result stands in for it.


@define
class Fuse:
    at: int
    after: bool
    calls: int = 0
    blown: str = ""

    def __call__(self, call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        self.calls += 1
        fatal = self.calls == self.at
        try:
            if not (self.blown or (fatal and not self.after)):
                return (yield proceed)
        finally:
            if fatal and not self.blown:
                self.blown = f"{'after' if self.after else 'before'} {call!r:.200}"
            if self.blown:
                raise Crashed(self.blown)


def crash(at: int, *, after: bool = False) -> Layer:
    """Raise `Crashed` before, or after, the service call with this number, counted from 1."""
    return intercept(Fuse(at, after))
