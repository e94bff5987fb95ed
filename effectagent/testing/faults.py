"""Faults, as layers. Put them first in an interpreter, so that retry and the rest wrap them."""

from collections.abc import Callable
from typing import Any

from attrs import define

from effectagent.domain import ModelError, RunError, StoreError, TextDelta
from effectagent.kernel import Call, Do, Effect, Entropy, Layer, fail, intercept, service
from effectagent.kernel.combinators import race, sleep
from effectagent.services import Events, Loop, Model, Store, Tools

CANCELLED = RunError("the run was cancelled")
_random = service(Entropy).random()


def _failing(
    chance: float, error: RunError, first: Callable[[Call, Effect[Any, Any]], Effect[Any, Any]]
) -> Layer:
    """Fail a share of the model's replies or of the store's writes, after doing `first`."""

    def faulty(call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if call.method in ("complete", "append") and (yield from _random) < chance:
            yield from first(call, proceed)
            yield from fail(error)
        return (yield from proceed)

    return intercept(faulty, Store if isinstance(error, StoreError) else Model)


def rate_limits(chance: float) -> Layer:
    """A layer that fails a share of model calls with a rate limit. `chance` is from 0 to 1."""
    error = ModelError("simulated rate limit", "rate_limit", retry_after=2)
    return _failing(chance, error, lambda *_: fail(error))


def timeouts(chance: float) -> Layer:
    """A layer that makes a share of model calls hang for a minute, and then fail."""
    return _failing(chance, ModelError("simulated timeout", "timeout"), lambda *_: sleep(60))


def cut_streams(chance: float) -> Layer:
    """A layer that drops the connection in a share of model calls, after some text."""

    def start(call: Call, _: object) -> Effect[None]:
        return service(Events).emit(TextDelta(call.arguments["request"].source, "Half a"))

    return _failing(chance, ModelError("simulated cut stream", "connection"), start)


def failed_writes(chance: float) -> Layer:
    """A layer that fails a share of the store's appends. Half of those are written even so."""
    return _failing(
        chance,
        StoreError("simulated failed write"),
        lambda _, write: _random.bind(lambda share: write if share < 0.5 else sleep(0)),
    )


def delays(seconds: float = 1) -> Layer:
    """A layer that slows each call to a model, a tool or the store by up to `seconds`."""
    wait = _random.bind(lambda share: sleep(share * seconds / 2))

    def slow(_: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        yield from wait
        value = yield from proceed
        yield from wait
        return value

    return intercept(slow, Model, Tools, Store)


def cancellation(within: float) -> Layer:
    """Cancel the run at a random moment in its first so many seconds. Combine with `delays`."""
    expire = _random.bind(lambda share: sleep(share * within)).bind(lambda _: fail(CANCELLED))

    def cancelling(call: Call, run: Effect[Any, Any]) -> Effect[Any, Any]:
        # A subagent's run has no opening.
        return race(run, expire) if call.arguments.get("opening") else run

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
                return (yield from proceed)
        finally:
            if fatal and not self.blown:
                self.blown = f"{'after' if self.after else 'before'} {call!r:.200}"
            if self.blown:
                raise Crashed(self.blown)


def crash(at: int, *, after: bool = False) -> Layer:
    """Raise `Crashed` before, or after, the service call with this number, counted from 1."""
    return intercept(Fuse(at, after))
