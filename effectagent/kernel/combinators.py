"""Ways to combine effects. Nothing that a combinator starts outlives it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Generic, Never, TypeVar, overload

from attrs import frozen
from returns.result import Failure, Result, Success

from effectagent.kernel.calls import Clock, Scheduler, service
from effectagent.kernel.effects import (
    CALLER,
    Do,
    Effect,
    Program,
    T,
    U,
    X,
    Y,
    effect,
    fail,
    finish,
    is_failure,
    succeed,
)
from effectagent.kernel.fiber import HANDLERS, Caller, fiber, relayed, trim
from effectagent.kernel.places import COUNTER, Counter, Under, branches

if TYPE_CHECKING:
    from returns.future import FutureResult

V = TypeVar("V")
W = TypeVar("W")
X2 = TypeVar("X2", bound=Exception)
X3 = TypeVar("X3", bound=Exception)
_Work = Effect[T, Y] | Coroutine[Any, Any, T]
_scheduler = service(Scheduler)


@frozen(auto_exc=False)
class TimedOut(Exception):
    """What `timeout` fails with, once its limit of `seconds` has passed."""

    seconds: float

    def __str__(self) -> str:
        return f"timed out after {self.seconds:g} s"


def sleep(seconds: float) -> Effect[None]:
    """Wait, in real or virtual time."""
    return service(Clock).sleep(seconds)


def blocking(function: Callable[[], T]) -> Effect[T]:
    """Call `function` where it cannot stall other work: in a thread, under an event loop."""
    return Program(_blocking, (function,), {})


def _blocking(function: Callable[[], T]) -> Do[T]:
    caller = Caller((yield HANDLERS), (yield COUNTER))

    def call() -> T:
        CALLER.set(caller)
        return function()

    try:
        value: T = yield from _scheduler.blocking(lambda: copy_context().run(call))
    finally:
        caller.has_left = True
    return value


def at_once(inner: Effect[None, Y]) -> Effect[None, Y]:
    """Under `blocking`, where nothing can run an effect, do it now. Elsewhere, just `inner`."""
    if not ((caller := CALLER.get()) and caller.is_thread):
        return inner
    if not caller.has_left:  # A thread lives on after a timeout, when nobody listens any more.
        caller.in_thread(inner)
    return succeed(None)


def from_result(result: Result[T, X]) -> Effect[T, X]:
    """An effect that gives a `Success`'s value, or fails with a `Failure`'s error."""
    return fail(result.failure()) if isinstance(result, Failure) else succeed(result.unwrap())


def from_future_result(make: Callable[[], FutureResult[T, X]]) -> Effect[T, X]:
    """An effect that awaits the `FutureResult` which `make` gives.

    It takes a function because a `FutureResult` runs once, and an effect any number of times.
    """
    return _from_future_result(make)


@effect
async def _from_future_result(make: Callable[[], FutureResult[Any, Any]]) -> Any:
    from returns.pipeline import is_successful
    from returns.unsafe import unsafe_perform_io

    outcome = await make()
    if is_successful(outcome):
        return unsafe_perform_io(outcome.unwrap())
    return await fail(unsafe_perform_io(outcome.failure()))


def attempt(inner: Effect[T, Y]) -> Effect[Result[T, Y]]:
    """Run `inner`, and give its value or its error as a `Result`. This effect cannot fail."""
    return Program(_attempt, (inner,), {})


def _attempt(inner: Effect[Any, Any]) -> Do[Any, Any]:
    try:
        return Success((yield inner))
    except Exception as error:
        if not is_failure(error):
            raise
        return Failure(error.with_traceback(trim(error.__traceback__)))


@frozen
class catch(Generic[X]):
    """Turn the errors of one `kind`, which is a class, into values, and let the others through.

    Write it as `catch(Kind)(effect)`. It takes two calls so that type checkers can remove `Kind`
    from the effect's error type.
    """

    kind: type[X]

    def __call__(self, inner: Effect[T, X | Y]) -> Effect[T | X, Y]:
        return Program(_catch, (inner, self.kind), {})


def _catch(inner: Effect[Any, Any], kind: type[Exception]) -> Do[Any, Any]:
    try:
        return (yield inner)
    except kind as error:
        if not is_failure(error):
            raise
        return error.with_traceback(None)


@overload
def gather(a: _Work[T, X], b: _Work[U, Y], /) -> Effect[tuple[T, U], X | Y]: ...
@overload
def gather(
    a: _Work[T, X], b: _Work[U, Y], c: _Work[V, X2], /
) -> Effect[tuple[T, U, V], X | Y | X2]: ...
@overload
def gather(
    a: _Work[T, X], b: _Work[U, Y], c: _Work[V, X2], d: _Work[W, X3], /
) -> Effect[tuple[T, U, V, W], X | Y | X2 | X3]: ...
@overload
def gather(effects: Iterable[_Work[T, Y]], limit: int | None = None) -> Effect[list[T], Y]: ...
def gather(effects: Any, limit: Any = None, *more: Any) -> Effect[Any, Any]:
    """Run effects together, at most `limit` at a time, and give their values in order.

    The first failure cancels the rest. A pause does not: the others go on, and one `Paused` then
    lists every question. Write `gather(first, second)`, with no list, to get a tuple that keeps the
    type of each value. Like `race` and `timeout`, it also takes the call of an `async def`.
    """
    if isinstance(effects, Effect | Coroutine):
        given = (effects,) if limit is None else (effects, limit, *more)
        if isinstance(given[-1], int):
            raise TypeError("to give gather a limit, put its effects in a list")
        return gather(given).map(tuple)
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}")
    return _gather(tuple(map(_as_effect, effects)), limit)


def _as_effect(work: object) -> Effect[Any, Any]:
    if isinstance(work, Effect):
        return work
    if isinstance(work, Coroutine):
        return finish(work)
    raise TypeError(f"{work!r:.60} is no effect or coroutine: does its function lack @effect?")


@effect
def _gather(effects: Sequence[Effect[Any, Any]], limit: int | None) -> Do[Any, Any]:
    if (counter := (yield COUNTER)) is None:
        return (yield pooled(effects, limit or len(effects)))
    pairs = zip(branches(counter, len(effects)), effects, strict=True)
    placed: list[Any] = [Under(*pair) for pair in pairs]
    run = pooled if counter.scope is None else _scheduler.gather
    return (yield run(placed, limit or len(effects)))


@effect
def pooled(effects: Sequence[Effect[Any, Any]], limit: int) -> Do[list[Any], Any]:
    values: list[Any] = [None] * len(effects)
    queue = enumerate(effects)
    waits: dict[int, Any] = {}  # Failures that say only that a branch has to wait.
    broken = False

    def work() -> Do[None, Any]:
        nonlocal broken
        try:
            for index, inner in queue:
                try:
                    values[index] = yield inner
                except Exception as error:
                    if not hasattr(type(error), "_joined"):
                        raise
                    waits[index] = error
                if broken:  # Cancellation is on its way, so start nothing more.
                    return
        except BaseException:
            broken = True
            raise

    workers = min(len(effects), limit)
    if workers <= 1:
        yield from work()
    else:
        yield from _join([Program(work, (), {})] * workers, [None] * workers)
    if ordered := [waits[index] for index in sorted(waits)]:
        raise ordered[0]._joined(ordered[1:])
    return values


def _join(effects: Sequence[Effect[Any, Any]], counters: Sequence[Counter | None]) -> Do[None, Any]:
    handlers, pairs = (yield HANDLERS), zip(effects, counters, strict=True)
    yield _scheduler.join([fiber(inner, handlers, at, branch=True) for inner, at in pairs])


def race(first: _Work[T, X], second: _Work[U, Y]) -> Effect[T | U, X | Y]:
    """Run two effects together. Give the outcome of whichever ends first, and cancel the other."""
    return fastest(first, second)


class _Won(Exception):
    """Ends a race the way a failure ends a join."""


@effect
def fastest(*effects: object) -> Do[Any, Any]:
    """`race`, for any number of effects."""
    try:
        winning = [_as_effect(each).bind(lambda value: fail(_Won(value))) for each in effects]
        yield from _join(winning, branches((yield COUNTER), len(effects)))
    except _Won as won:
        return won.args[0]


def timeout(inner: _Work[T, Y], seconds: float) -> Effect[T, Y | TimedOut]:
    """Cancel `inner` and fail with `TimedOut` if it takes longer than `seconds`."""
    return fastest(inner, _expire(seconds))


@effect
def _expire(seconds: float) -> Effect[Never, TimedOut]:
    return _scheduler.sleep(seconds).bind(lambda _: fail(TimedOut(seconds)))


@effect
def shield(inner: Effect[T, Y]) -> Do[T, Y]:
    """Run `inner` to its end even if cancelled meanwhile."""
    value: T = yield _scheduler.shield(fiber(inner, (yield HANDLERS), (yield COUNTER), branch=True))
    return value


@effect
def ensuring(inner: Effect[T, Y], finalizer: Effect[object], seconds: float = 10) -> Do[T, Y]:
    """Run `finalizer` however `inner` ends, shielded, and give up on it after `seconds`.

    Use this, not `finally`: a cancelled program cannot wait for anything.
    """
    cleaning = shield(race(finalizer, _scheduler.sleep(seconds)))
    try:
        value = yield from inner
    except GeneratorExit:  # Abandoned, not cancelled: no runtime is left to yield to.
        raise
    except BaseException:
        yield cleaning
        raise
    yield cleaning
    return value


def bracket(
    acquire: Effect[U, X], use: Callable[[U], Effect[T, Y]], release: Callable[[U], Effect[object]]
) -> Effect[T, X | Y]:
    """Take a resource with `acquire`, `use` it, and `release` it however the use ends."""
    return shield(acquire).bind(lambda held: ensuring(succeed(held).bind(use), release(held)))


@effect
async def resuming(inner: Effect[Any, Any], through: Callable[[Any, Any], Any]) -> Any:
    """Run `inner`, starting it and waking it from each wait by `through(resume, value)`.

    That must return `resume(value)`. What it sets around the call, such as a context variable,
    holds while `inner` runs and never while it waits.
    """
    return await relayed(fiber(inner, await HANDLERS, await COUNTER), through)
