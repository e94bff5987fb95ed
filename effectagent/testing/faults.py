"""Faults, as layers. Put them first in an interpreter, so that retry and the rest wrap them."""

from collections.abc import Callable, Sequence
from typing import Any, Never

from attrs import define

from effectagent.domain import (
    Answer,
    ModelError,
    ModelRequest,
    Record,
    Reply,
    RunError,
    StoreError,
    TextDelta,
)
from effectagent.kernel import (
    Call,
    Do,
    Effect,
    Entropy,
    Layer,
    around,
    fail,
    intercept,
    race,
    service,
    sleep,
)
from effectagent.services import Events, Loop, Model, Opening, Store, Tools

CANCELLED = RunError("the run was cancelled")
_random = service(Entropy).random()


def _model_fault(
    chance: float, fault: Callable[[ModelRequest], Effect[Never, ModelError]]
) -> Layer:
    @around(Model.complete)
    def faulty(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        strikes = (yield from _random) < chance
        return (yield from fault(request) if strikes else inner.complete(request))

    return faulty


def rate_limits(chance: float) -> Layer:
    """A layer that fails a share of model calls with a rate limit. `chance` is from 0 to 1."""
    error = ModelError("simulated rate limit", "rate_limit", retry_after=2)
    return _model_fault(chance, lambda _: fail(error))


def timeouts(chance: float) -> Layer:
    """A layer that makes a share of model calls hang for a minute, and then fail."""
    error = ModelError("simulated timeout", "timeout")
    return _model_fault(chance, lambda _: sleep(60).bind(lambda _: fail(error)))


def cut_streams(chance: float) -> Layer:
    """A layer that drops the connection in a share of model calls, after some text."""

    def cut(request: ModelRequest) -> Effect[Never, ModelError]:
        started = service(Events).emit(TextDelta(request.source, "Half a"))
        return started.bind(lambda _: fail(ModelError("simulated cut stream", "connection")))

    return _model_fault(chance, cut)


def failed_writes(chance: float) -> Layer:
    """A layer that fails a share of the store's appends. Half of those are written even so."""

    @around(Store.append)
    def losing(
        inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Do[list[Record], StoreError]:
        write = inner.append(session, records, after, claim)
        if (yield from _random) >= chance:
            return (yield from write)
        yield from write if (yield from _random) < 0.5 else sleep(0)
        return (yield from fail(StoreError("simulated failed write")))

    return losing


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

    @around(Loop.run)
    def cancelling(
        inner: Loop, session: str, opening: Opening | None = None
    ) -> Effect[Answer, RunError]:
        run = inner.run(session, opening)
        return run if opening is None else race(run, expire)  # A subagent's run has no opening.

    return cancelling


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
