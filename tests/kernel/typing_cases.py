"""Checked by mypy and pyright, never run. Exactly the lines marked `rejected` must be."""

from typing import Never, Protocol, assert_type

from returns.result import Result

from effectagent import Agent, Answer, RunError, run_sync
from effectagent.kernel import Do, Effect, TimedOut, catch, effect, fail, provide, succeed, timeout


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


layers = [
    provide(Pantry).using(Right),
    provide(Pantry).value(Async()),
    provide(Pantry).using(WrongValue),  # rejected
    provide(Pantry).value(WrongError()),  # rejected
]
