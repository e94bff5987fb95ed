"""The slips of a first program each get an error that says what to write instead."""

from dataclasses import dataclass

import pytest

from effectagent import Agent, around, ask, run_pure
from effectagent.domain.log import Own
from effectagent.kernel import Interpreter, provide, service
from effectagent.presets import SlidingWindow, Summarizing
from effectagent.services import Compaction, Model, Sessions, Tokens
from effectagent.testing import ScriptedModel, doubles


@dataclass
class Rated(Own):
    stars: int


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda: provide(Compaction).value(SlidingWindow), r"write using\(SlidingWindow\)"),
        (lambda: provide(Compaction).using(SlidingWindow()), "give an object to value"),
        (lambda: Interpreter(Summarizing()), r"Summarizing object .* provide\(Service\)\.value"),
        (lambda: Agent(compaction=SlidingWindow()), r"with provide\(Compaction\)"),
        (lambda: ask(print), r"in text, as ask\('bash'\)"),
    ],
)
def test_a_part_in_the_wrong_place_is_refused_at_once(slip, advice):
    with pytest.raises(TypeError, match=advice):
        slip()


def test_a_class_that_needs_no_instance_is_a_value():
    class Flat:
        @staticmethod
        def estimate(text):
            return 7

    world = Interpreter(provide(Tokens).value(Flat))
    assert run_pure(service(Tokens).estimate("Hi."), world).unwrap() == 7


def test_a_model_hook_that_forgets_to_return_is_told_so():
    @around(Model.complete)
    def forgetful(inner, request):
        yield from inner.complete(request)

    with pytest.raises(TypeError, match=r"gave None: .* must return a Reply"):
        run_pure(Agent().ask("Hi."), doubles(ScriptedModel("Hello.")).add(forgetful))


@pytest.mark.parametrize("entries", [Rated(5), [Rated(5)]])
def test_an_entry_with_no_id_is_told_to_have_one(entries):
    world = doubles(ScriptedModel("Hello."))
    run_pure(Agent().ask("Hi.", session="s"), world).unwrap()
    with pytest.raises(TypeError, match="entries by id"):
        run_pure(service(Sessions).append("s", entries), world)
