import asyncio
import gc
import traceback
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Protocol

import anyio
import pytest
from attrs import frozen
from returns.future import FutureResult
from returns.io import IOFailure, IOSuccess
from returns.result import Failure, Success

from effectagent import open_runtime, run, run_pure, run_sync, to_future_result
from effectagent.kernel import (
    Clock,
    Effect,
    Interpreter,
    MissingService,
    TimedOut,
    attempt,
    blocking,
    bracket,
    catch,
    effect,
    ensuring,
    fail,
    from_future_result,
    from_result,
    gather,
    intercept,
    locally,
    provide,
    race,
    service,
    shield,
    sleep,
    succeed,
    timeout,
)

FOREVER = sleep(3600)


@frozen(auto_exc=False)
class Oops(Exception):
    what: str = ""


class Greeter(Protocol):
    def greet(self, name: str, mark: str = "!") -> Effect[str]: ...


class Namer(Protocol):
    def name(self) -> Effect[str]: ...


class Plain:
    def greet(self, name, mark="!"):
        return f"hi {name}{mark}"


@frozen
class Polite:
    namer: Namer

    def greet(self, name, mark="!"):
        return f"{(yield from self.namer.name())} greets {name}"


greeter = service(Greeter)
do = effect(lambda function, *args: function(*args))


def _on(backend):
    return lambda work, *interpreter: anyio.run(run, work, *interpreter, backend=backend)


RUNTIMES = {
    "asyncio": _on("asyncio"),
    "trio": _on("trio"),
    "pure": run_pure,
    "seeded": partial(run_pure, seed=7),
}


@pytest.fixture(params=RUNTIMES)
def go(request):
    return RUNTIMES[request.param]


def test_an_effect_is_lazy_and_runs_again(go):
    seen = []
    work = do(seen.append, 1)
    assert seen == []
    go(work), go(work)
    assert seen == [1, 1]


def test_calls_are_values():
    assert greeter.greet("a") == greeter.greet(name="a", mark="!") != greeter.greet("b")
    assert len({greeter.greet("a"), greeter.greet(name="a")}) == 1
    assert repr(greeter.greet("a")) == "Greeter.greet(name='a', mark='!')"
    assert greeter.greet("a").replace(mark="?") == greeter.greet("a", "?")
    assert succeed(1).map(str) == succeed(1).map(str) != succeed(2).map(str)
    with pytest.raises(AttributeError):
        greeter.greet("a").method = "other"


def test_a_forgotten_yield_from_is_loud():
    with pytest.raises(TypeError, match="yield from"):
        bool(greeter.greet("a"))


def test_it_is_stack_safe(go):
    @effect
    def down(n):
        return 0 if n == 0 else 1 + (yield from down(n - 1))

    chain = succeed(0)
    for _ in range(100_000):
        chain = chain.bind(lambda n: succeed(n + 1))
    assert go(down(100_000)) == go(chain) == Success(100_000)


def test_a_failure_climbs_a_deep_stack(go):
    @effect
    def down(n):
        yield from fail(Oops()) if n == 0 else down(n - 1)

    assert go(down(100_000)) == Failure(Oops())


def test_except_catches_a_typed_failure_and_one_that_is_raised_again_stays_typed(go):
    @effect
    def program(again):
        try:
            yield from fail(Oops("a"))
        except Oops as error:
            if again:
                raise
            return f"caught {error}"

    assert go(program(False)) == Success(f"caught {Oops('a')}")
    assert go(program(True)) == Failure(Oops("a"))
    assert go(catch(Oops)(program(True))) == Success(Oops("a"))
    assert go(catch(TimedOut)(program(True))) == Failure(Oops("a"))


def test_a_traceback_shows_the_users_chain(go):
    @effect
    def inner():
        yield from succeed(1)
        raise KeyError

    @effect
    def outer():
        yield from inner().map(str)

    with pytest.raises(KeyError) as caught:
        go(outer())
    frames = traceback.extract_tb(caught.tb)
    assert [frame.name for frame in frames][-2:] == ["outer", "inner"]
    assert not any("effectagent/kernel" in frame.filename for frame in frames)


def test_gather_keeps_order_and_its_limit(go):
    running, peak = set(), []

    @effect
    def work(n):
        running.add(n)
        peak.append(len(running))
        yield from sleep(0.002 * (6 - n))
        running.remove(n)
        return n

    assert go(gather(map(work, range(6)), limit=2)) == Success([0, 1, 2, 3, 4, 5])
    assert max(peak) == 2
    assert go(gather([])) == Success([])


def test_a_failure_cancels_siblings_after_their_finalizers(go):
    seen = []
    slow = ensuring(FOREVER, sleep(0.001).bind(lambda _: do(seen.append, "cleaned")))
    failing = sleep(0.001).bind(lambda _: fail(Oops()))
    assert go(gather([slow, failing, do(seen.append, "late")], limit=2)) == Failure(Oops())
    assert seen == ["cleaned"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_branches_have_their_own_context_variables(backend):
    name = ContextVar("name", default="parent")

    @effect
    def branch(own):
        token = name.set(own)
        yield from sleep(0.001)
        seen = name.get()
        name.reset(token)
        return seen

    work = gather([branch("a"), do(name.set, "b"), branch("c")]).map(
        lambda v: (*v[::2], name.get())
    )
    assert _on(backend)(work) == Success(("a", "c", "parent"))


def test_race_and_timeout(go):
    assert go(race(FOREVER, succeed(1))) == Success(1)
    assert go(timeout(FOREVER, 0.001)) == Failure(TimedOut(0.001))
    assert go(timeout(timeout(succeed(2), 60), 60)) == Success(2)


def test_a_losers_bug_does_not_vanish(go):
    with pytest.raises(ZeroDivisionError):
        go(race(ensuring(FOREVER, do(lambda: 1 / 0)), sleep(0.001)))


@pytest.mark.parametrize("body", [succeed(1), fail(Oops()), do(lambda: 1 / 0), FOREVER])
def test_a_finalizer_runs_once_however_it_ends(go, body):
    seen = []
    finalizer = sleep(0.001).bind(lambda _: do(seen.append, 1))
    try:
        go(timeout(ensuring(body, finalizer), 0.02))
    except ZeroDivisionError:
        assert body is not FOREVER
    assert seen == [1]


def test_what_is_acquired_under_cancellation_is_released(go):
    seen = []
    work = bracket(sleep(0.01).map(lambda _: "lock"), lambda _: FOREVER, partial(do, seen.append))
    assert go(timeout(work, 0.001)) == Failure(TimedOut(0.001)) and seen == ["lock"]


def test_what_is_acquired_is_released_when_its_use_cannot_be_built(go):
    seen = []
    with pytest.raises(ZeroDivisionError):
        go(bracket(succeed("lock"), lambda _: 1 / 0, partial(do, seen.append)))
    assert seen == ["lock"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_race_that_was_won_outlasts_a_cancellation(backend):
    seen = []

    async def main():
        with anyio.CancelScope() as scope:
            winner = sleep(0.001).map(lambda _: scope.cancel())
            await run(timeout(winner, 60).map(seen.append).bind(lambda _: FOREVER))

    anyio.run(main, backend=backend)
    assert seen == [None]


def test_a_finalizer_has_a_deadline(go):
    assert go(ensuring(succeed(1), FOREVER, seconds=0.001)) == Success(1)


def test_a_shield_holds_against_asyncios_own_cancellation():
    seen = []

    async def main():
        entered, release = asyncio.Event(), asyncio.Event()

        async def write():
            entered.set()
            await release.wait()
            seen.append("written")

        task = asyncio.create_task(run(shield(effect(write)()).bind(lambda _: FOREVER)))
        await entered.wait()
        task.cancel()
        asyncio.get_running_loop().call_later(0.01, release.set)
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert seen == ["written"]


def test_a_service_may_be_plain_async_or_a_program(go):
    class Async:
        async def name(self):
            await sleep(0)
            return await blocking(lambda: "Ann")

    interpreter = Interpreter().provide(Greeter, Polite).provide(Namer, Async())
    assert go(greeter.greet("Bo"), interpreter) == Success("Ann greets Bo")
    assert go(greeter.greet("Bo"), interpreter.provide(Greeter, Plain())) == Success("hi Bo!")


def test_every_missing_service_is_reported_before_anything_runs(go):
    def namer(greeter: Greeter, clock: Clock, other: Plain):
        raise AssertionError

    seen = []
    interpreter = Interpreter(provide(Namer).using(namer))
    assert interpreter.missing() == ["Namer needs Greeter", "Namer needs Plain"]
    with pytest.raises(MissingService, match="Namer needs Greeter; Namer needs Plain"):
        go(do(seen.append, 1), interpreter)
    assert seen == []
    with pytest.raises(MissingService, match="nothing provides Greeter"):
        go(greeter.greet("a"))


def test_a_wrong_implementation_is_refused_at_once():
    with pytest.raises(TypeError, match="Plain is no Namer: it lacks name"):
        Interpreter().provide(Namer, Plain())


def test_local_layers_reach_branches_and_then_end(go):
    loud = intercept(lambda _, proceed: proceed.map(str.upper), Greeter)
    work = gather([locally(gather([greeter.greet("a")] * 2), loud), greeter.greet("b")])
    plain = Interpreter(provide(Greeter).value(Plain()))
    assert go(work, plain) == Success([["HI A!", "HI A!"], "hi b!"])


@pytest.mark.parametrize("body", [succeed(1), fail(Oops()), timeout(FOREVER, 0.001)])
def test_resources_open_in_order_and_close_in_reverse(go, body):
    seen = []

    @contextmanager
    def first():
        seen.append("open 1")
        yield Plain()
        seen.append("close 1")

    @asynccontextmanager
    async def second():
        seen.append("open 2")
        yield type("N", (), {"name": None})()
        seen.append("close 2")

    go(attempt(body), Interpreter(provide(Greeter).owning(first), provide(Namer).owning(second)))
    assert seen == ["open 1", "open 2", "close 2", "close 1"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_resource_closes_properly_under_cancellation(backend):
    seen = []

    @asynccontextmanager
    async def resource():
        yield Plain()
        await anyio.sleep(0.001)
        seen.append("closed")

    async def main():
        with anyio.move_on_after(0.01):
            async with open_runtime(Interpreter(provide(Greeter).owning(resource))) as runtime:
                await runtime.run(FOREVER)

    anyio.run(main, backend=backend)
    assert seen == ["closed"]


def test_a_busy_program_can_be_cancelled():
    @effect
    def spin():
        while True:
            yield from service(Clock).now()

    assert run_sync(timeout(spin(), 0.01)) == Failure(TimedOut(0.01))


def test_conversions_with_returns():
    assert run_pure(from_result(Success(1))) == Success(1)
    assert run_pure(from_result(Failure(Oops()))) == Failure(Oops())
    assert run_sync(from_future_result(lambda: FutureResult.from_value(2))) == Success(2)
    assert run_sync(from_future_result(lambda: FutureResult.from_failure(Oops()))) == Failure(
        Oops()
    )
    assert anyio.run(to_future_result(succeed(3)).awaitable) == IOSuccess(3)
    assert anyio.run(to_future_result(fail(Oops())).awaitable) == IOFailure(Oops())


def test_a_seed_picks_an_order_and_repeats_it():
    def order(seed):
        seen = []
        run_pure(gather([sleep(1).map(lambda _, n=n: seen.append(n)) for n in range(3)]), seed=seed)
        return tuple(seen)

    assert len({order(seed) for seed in range(60)}) == 6
    assert order(5) == order(5)


def test_simulated_time_is_virtual_and_a_hang_is_reported():
    now = service(Clock).now()
    assert run_pure(FOREVER.bind(lambda _: now)).unwrap() - run_pure(now).unwrap() == 3600
    with pytest.raises(RuntimeError, match="hangs") as caught:
        run_pure(ensuring(sleep(float("inf")), succeed(1)), seed=3)
    assert caught.value.__notes__ == ["Reproduce it with seed=3."]
    del caught
    gc.collect()  # An abandoned fiber must close without complaint.
