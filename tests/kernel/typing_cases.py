"""Checked by mypy and pyright, never run. Exactly the lines marked `rejected` must be."""

from typing import Never, Protocol, assert_type

from returns.result import Result

from effectagent import Agent, Answer, RunError, ToolContext, run_sync, tool
from effectagent.kernel import (
    Do,
    Effect,
    TimedOut,
    around,
    catch,
    effect,
    fail,
    provide,
    succeed,
    timeout,
)
from effectagent.testing import Stepper


class Gone(Exception): ...


class Rotten(Exception): ...


class Pantry(Protocol):
    def take(self, name: str) -> Effect[int, Gone]: ...


class Right:
    @effect
    def take(self, name: str) -> Do[int, Gone]:
        return (yield from fail(Gone()))


class Async:
    @effect
    async def take(self, name: str) -> int:
        return 1


class WrongValue:
    def take(self, name: str) -> Effect[str]:
        return succeed("")


class WrongError:
    def take(self, name: str) -> Effect[int, Rotten]:
        return fail(Rotten())


@effect
def declared(pantry: Pantry) -> Do[int, Gone | TimedOut]:
    return (yield from timeout(pantry.take("rye"), 1))


@effect
def undeclared(pantry: Pantry) -> Do[int]:
    return (yield from pantry.take("rye"))  # rejected


@effect
def half_handled(pantry: Pantry) -> Do[object]:
    return (yield from catch(Gone)(declared(pantry)))  # rejected


@effect
def forgotten(pantry: Pantry) -> Do[None, Gone]:
    pantry.take("rye")  # rejected
    yield from succeed(None)


def inferred(pantry: Pantry) -> None:
    _a = assert_type(catch(Gone)(declared(pantry)), Effect[int | Gone, TimedOut])
    _b = assert_type(catch(Gone)(pantry.take("rye")), Effect[int | Gone, Never])
    _c = assert_type(run_sync(pantry.take("rye").map(str)), Result[str, Gone])
    _d = assert_type(Agent().run_sync("hi"), Result[Answer[str], RunError])
    _e = assert_type(Agent().run_sync("hi", output=int).unwrap().value, int)
    _typed = assert_type(Agent(output=int).run_sync("hi").unwrap().value, int)
    _again = assert_type(Agent(output=int).resume("s").run_sync().unwrap().value, int)


layers = [
    provide(Pantry).using(Right),
    provide(Pantry).value(Async()),
    provide(Pantry).using(WrongValue),  # rejected
    provide(Pantry).value(WrongError()),  # rejected
]


def plain(inner: Pantry, name: str) -> int:
    return len(name)


def passing(inner: Pantry, name: str) -> Effect[int, Gone]:
    return inner.take(name.upper())


def program(inner: Pantry, name: str) -> Do[int, Gone]:
    return 2 * (yield from inner.take(name))


async def awaiting(inner: Pantry, name: str) -> int:
    return await inner.take(name)


def wrong_name(inner: Pantry, loaf: str) -> int:
    return 1


def wrong_argument(inner: Pantry, name: bytes) -> int:
    return 1


def wrong_result(inner: Pantry, name: str) -> str:
    return name


def wrong_error(inner: Pantry, name: str) -> Do[int, Rotten]:
    return (yield from fail(Rotten()))


def wrong_service(inner: Right, name: str) -> int:
    return 1


hooks = [
    around(Pantry.take)(plain),
    around(Pantry.take)(passing),
    around(Pantry.take)(program),
    around(Pantry.take)(awaiting),
    around(Pantry.takes)(plain),  # rejected
    around(Pantry.take)(wrong_name),  # rejected
    around(Pantry.take)(wrong_argument),  # rejected
    around(Pantry.take)(wrong_result),  # rejected
    around(Pantry.take)(wrong_error),  # rejected
    around(Pantry.take)(wrong_service),  # rejected
]


def matching(stepper: Stepper[int]) -> None:
    stepper.expect(Pantry.take).answer(3)
    stepper.expect(Pantry.take).fail(Gone())
    stepper.expect(Pantry.take).answer("three")  # rejected
    stepper.expect(Pantry.take).fail(Rotten())  # rejected
    _a = stepper.call.matches(Pantry.takes)  # rejected


class Shop:
    name = "shop"


class Farm: ...


@tool
def price(context: ToolContext[Shop], loaf: str) -> int:
    return len(context.deps.name + loaf)


def farmed(context: ToolContext[Farm], answer: str) -> None: ...


async def dependencies(context: ToolContext[Shop]) -> None:
    agent = Agent(deps=Shop, tools=[price], prompt=lambda given: given.deps.name)
    _a = assert_type(await agent.ask("hi", deps=Shop()), Answer[str])
    _b = assert_type((await agent.resume("s", output=Shop | Farm)).value, Shop | Farm)
    _c = assert_type(price(context, "rye"), int)
    _d = price(context, 3)  # rejected
    _e = context.deps.acres  # rejected
    _f = agent.ask("hi", deps=Farm())  # rejected
    _g = agent.resume("s", deps=Farm())  # rejected
    _h = agent.run_sync("hi", deps=Farm())  # rejected
    _i = Agent(deps=Shop, validate=farmed)  # rejected
    _j = Agent(deps=Shop, prompt=lambda given: given.deps.acres)  # rejected
