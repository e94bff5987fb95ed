"""Typed hooks, optional methods, and layers that never stop calling themselves."""

from abc import abstractmethod
from typing import Protocol

import anyio
import pytest

from effectagent import run_pure, run_sync
from effectagent.kernel import (
    Effect,
    Interpreter,
    around,
    effect,
    fail,
    intercept,
    locally,
    provide,
    service,
    succeed,
)
from effectagent.services import Memory, Store
from effectagent.testing import ScriptedModel, Stepper, doubles


class Pantry(Protocol):
    def take(self, name: str, *, count: int = 1) -> Effect[str]:
        """Take some."""

    def stock(self) -> Effect[int]: ...

    def take_two(self, name: str) -> Effect[str]:
        """Optional, since it has a default."""
        return self.take(name, count=2)


class Shelf:
    @effect
    def take(self, name, *, count=1):
        return f"{count} {name}"

    @effect
    def stock(self):
        return 7


pantry, shelf = service(Pantry), Interpreter(provide(Pantry).value(Shelf()))


def tagging(tag):
    @around(Pantry.take)
    def hook(inner, name, *, count=1):
        return inner.take(f"{name}-{tag}", count=count)

    return hook


def plain(inner, name, *, count=1):
    return "1 RYE"


def program(inner, name, *, count=1):
    return (yield from inner.take(name)).upper()


async def awaiting(inner, name, *, count=1):
    await anyio.sleep(0)
    return (await inner.take(name)).upper()


@pytest.mark.parametrize("hook", [plain, program, awaiting, effect(program)])
def test_a_hook_may_be_any_kind_of_function(hook):
    assert run_sync(pantry.take("rye"), shelf.add(around(Pantry.take)(hook))).unwrap() == "1 RYE"


def test_a_later_layer_wraps_the_earlier_ones_and_inner_goes_inward_only():
    seen = []
    watching = intercept(lambda call, proceed: seen.append(call.arguments["name"]) or proceed)
    work = locally(pantry.take(name="rye", count=3), tagging("c"))
    assert run_pure(work, shelf.add(tagging("a"), watching, tagging("b"))).unwrap() == "3 rye-c-b-a"
    assert seen == ["rye-c-b"]


def test_the_other_methods_of_inner_go_inward_too():
    @around(Pantry.stock)
    def peeking(inner):
        return inner.take("rye")

    layers = shelf.add(tagging("in"), peeking, tagging("out"))
    assert run_pure(pantry.stock(), layers).unwrap() == "1 rye-in"


def test_a_hook_wraps_a_provider_that_comes_after_it():
    work = locally(pantry.take("rye"), shelf)
    assert run_pure(work, Interpreter(tagging("a"))).unwrap() == "1 rye-a"


@pytest.mark.parametrize("client", [Memory, Store])
def test_a_hook_on_a_method_that_two_services_share_runs_once(client):
    asked = []

    @around(Memory.facts)
    def counting(inner, workspace, limit):
        asked.append(workspace)
        return inner.facts(workspace, limit)

    run_pure(service(client).facts("here", 1), doubles(ScriptedModel()).add(counting)).unwrap()
    assert asked == ["here"]


@pytest.mark.parametrize("method", [Shelf.take, pantry.take, "take", Pantry])
def test_a_hook_that_could_never_run_is_refused(method):
    with pytest.raises(TypeError, match="around takes a Protocol's method"):
        around(method)


def test_a_hook_with_the_wrong_parameters_is_refused():
    with pytest.raises(TypeError, match=r"around Pantry.take takes \(inner, name, count\)"):
        around(Pantry.take)(lambda name: name)


def test_a_default_stands_in_for_a_missing_method_and_its_calls_pass_the_layers():
    assert run_pure(pantry.take_two("rye"), shelf.add(tagging("a"))).unwrap() == "2 rye-a"


def test_an_implementation_may_override_a_default():
    class Better(Shelf):
        def take_two(self, name):
            return succeed("a pair")

    assert run_pure(pantry.take_two("rye"), shelf.provide(Pantry, Better)).unwrap() == "a pair"


def test_a_method_with_no_body_is_required():
    class Oven(Protocol):
        def dots(self): ...
        def words(self):
            """Words."""

        def refusing(self):
            raise NotImplementedError("write it")

        @effect
        async def decorated(self): ...
        @abstractmethod
        def abstract(self):
            return succeed(1)

        @effect
        def zero(self):
            return 0

    with pytest.raises(TypeError, match=r"lacks abstract, decorated, dots, refusing, words$"):
        provide(Oven).value(object())


def yielding(call, proceed):
    return (yield call.replace(name="again"))


@pytest.mark.parametrize("run", [run_pure, run_sync])
@pytest.mark.parametrize(
    "layer",
    [
        intercept(lambda call, proceed: call.replace(name="again"), Pantry),
        intercept(yielding, Pantry),
        around(Pantry.take)(lambda inner, name, count=1: pantry.take(name)),
    ],
)
def test_a_layer_that_always_calls_itself_ends_in_a_clear_error(run, layer):
    with pytest.raises(RecursionError, match=r"entered Pantry\.take 10,000 times"):
        run(pantry.take("rye"), shelf.add(layer))


def test_a_layer_may_call_itself_a_bounded_number_of_times():
    def growing(call, proceed):
        count = call.arguments["count"]
        return proceed if count == 2000 else call.replace(count=count + 1)

    assert run_pure(pantry.take("rye"), shelf.intercept(Pantry, growing)).unwrap() == "2000 rye"


def test_a_test_names_the_call_that_it_expects():
    stepper = Stepper(pantry.take("rye").lash(lambda _: pantry.stock()).bind(fail))
    assert stepper.call.matches(Pantry.take) and not stepper.call.matches(Pantry.stock)
    with pytest.raises(
        AssertionError, match=r"expected Pantry\.stock, but it waits on Pantry\.take"
    ):
        stepper.expect(Pantry.stock)
    stepper.expect(Pantry.take).fail(KeyError())
    stepper.expect(Pantry.stock).answer(error := ValueError())
    assert stepper.result.failure() is error
