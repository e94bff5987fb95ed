"""Effects are a monad, and layers a monoid. Two are alike if they do and give the same."""

from typing import Protocol

from attrs import frozen
from hypothesis import given
from hypothesis import strategies as st

from effectagent import run_pure
from effectagent.kernel import (
    Effect,
    Interpreter,
    attempt,
    ensuring,
    fail,
    from_result,
    gather,
    intercept,
    provide,
    service,
    sleep,
    succeed,
    timeout,
)
from effectagent.testing import Trace


@frozen(auto_exc=False)
class Oops(Exception):
    code: int


class Tally(Protocol):
    def add(self, n: int) -> Effect[int]: ...


@frozen
class Adding:
    amount: int

    def add(self, n):
        return n + self.amount


tally = service(Tally)
numbers = st.integers(-5, 5)
steps = st.sampled_from(
    [succeed, tally.add, lambda n: fail(Oops(n)), lambda n: tally.add(n * 2).bind(tally.add)]
)
effects = st.recursive(
    st.builds(lambda step, n: step(n), steps, numbers),
    lambda inner: (
        st.builds(Effect.bind, inner, steps) | st.lists(inner).map(lambda e: gather(e, 1).map(sum))
    ),
)
providers = numbers.map(lambda n: provide(Tally).value(Adding(n)))
wrappers = numbers.map(lambda k: intercept(lambda _, go: go.map(lambda n: n * 3 + k), Tally))
interpreters = st.lists(providers | wrappers, max_size=4).map(lambda ls: Interpreter(*ls))


def observe(work, *layers, seed=None):
    trace = Trace()
    interpreter = Interpreter(provide(Tally).value(Adding(1)), *layers, trace.layer(Tally))
    return run_pure(work, interpreter, seed=seed), trace


@given(numbers, steps)
def test_left_identity(n, f):
    assert observe(succeed(n).bind(f)) == observe(f(n))


@given(effects)
def test_right_identity(m):
    assert observe(m.bind(succeed)) == observe(m) == observe(m.lash(fail))


@given(effects, steps, steps)
def test_associativity(m, f, g):
    assert observe(m.bind(f).bind(g)) == observe(m.bind(lambda n: f(n).bind(g)))


@given(effects)
def test_map_composes(m):
    assert observe(m.map(abs).map(str)) == observe(m.map(lambda n: str(abs(n))))


@given(numbers, steps)
def test_lash_is_bind_for_failures(n, f):
    assert observe(fail(Oops(n)).lash(lambda e: f(e.code))) == observe(f(n))


@given(effects)
def test_attempt_and_from_result_undo_each_other(m):
    assert observe(attempt(m).bind(from_result)) == observe(m)


@given(effects, interpreters, interpreters, interpreters)
def test_layers_associate_and_have_an_identity(m, a, b, c):
    assert observe(m, a.add(b).add(c)) == observe(m, a.add(b.add(c)))
    assert observe(m, Interpreter().add(a)) == observe(m, a) == observe(m, a.add(Interpreter()))


@given(effects, interpreters, providers, providers)
def test_the_later_provider_wins(m, rest, first, second):
    assert observe(m, first, rest, second) == observe(m, rest, second)


@given(effects, providers, wrappers)
def test_a_wrapper_wraps_a_provider_on_either_side(m, provider, wrapper):
    assert observe(m, provider, wrapper) == observe(m, wrapper, provider)


@given(
    st.lists(st.tuples(effects, st.integers(0, 3)), max_size=5), st.integers(0, 3), st.integers(0)
)
def test_whatever_starts_is_finalized_once(branches, patience, seed):
    started, ended = [], []

    def branch(n, m, wait):
        body = succeed(n).map(started.append).bind(lambda _: sleep(wait)).bind(lambda _: m)
        return ensuring(body, sleep(1).map(lambda _: ended.append(n)))

    observe(timeout(gather([branch(n, *b) for n, b in enumerate(branches)]), patience), seed=seed)
    assert sorted(started) == sorted(ended)
