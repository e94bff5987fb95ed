from effectagent import Agent, defaults
from effectagent.services import Model
from effectagent.testing import ScriptedModel

model = ScriptedModel("Hello, Ada.", "You are Ada.", '{"name": "Ada", "age": 36}', "Bye.")
interpreter = defaults().provide(Model, model)  # Leave it out to call the agent's real model.
agent = Agent("anthropic/claude-sonnet-4-5", prompt="Be brief.")

first = agent.run_sync("I am Ada.", interpreter=interpreter).unwrap()
second = agent.run_sync("Who am I?", session=first.session, interpreter=interpreter).unwrap()
assert second.text == "You are Ada."

from dataclasses import dataclass


@dataclass
class Person:
    name: str
    age: int


answer = agent.run_sync("Describe me.", output=Person, interpreter=interpreter).unwrap()
assert answer.value == Person("Ada", 36)

import anyio
from effectagent.domain import TextDelta


async def main():
    async with agent.stream("Say goodbye.", interpreter=interpreter) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                print(event.text, end="")
    assert events.result.unwrap().text == "Bye."


anyio.run(main)

from typing import Protocol

from effectagent import run_pure
from effectagent.kernel import Do, Effect, Interpreter, catch, effect, fail, service


class SoldOut(Exception): ...


class Pantry(Protocol):  # A service: methods that return effects.
    def take(self, item: str) -> Effect[int, SoldOut]: ...


pantry = service(Pantry)
assert pantry.take("rye") == pantry.take(item="rye")  # A call is a value. Nothing has run.


@effect
def bake() -> Do[str, SoldOut]:
    grams = yield from pantry.take("rye")
    return f"a loaf of {grams} g"


class Empty:  # An implementation. Its methods may be plain, async, or programs.
    def take(self, item: str) -> Effect[int, SoldOut]:
        return fail(SoldOut(item))


bare = Interpreter().provide(Pantry, Empty())
assert isinstance(run_pure(bake(), bare).failure(), SoldOut)
assert isinstance(run_pure(catch(SoldOut)(bake()), bare).unwrap(), SoldOut)
