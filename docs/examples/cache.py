"""A layer that answers a model call from memory if it was made before. Needs no key."""

from attrs import evolve

from effectagent import Agent, around, run_pure
from effectagent.domain import ModelError, ModelRequest, Reply, Source, Usage
from effectagent.kernel import Do, Layer
from effectagent.services import Model
from effectagent.testing import ScriptedModel, doubles


def cached(replies: dict[ModelRequest, Reply]) -> Layer:
    @around(Model.complete)
    def complete(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        key = evolve(request, source=Source())  # It does not matter which session asks.
        if key in replies:
            return evolve(replies[key], usage=Usage())  # This one cost nothing.
        replies[key] = yield from inner.complete(request)
        return replies[key]

    return complete


model = ScriptedModel("Rye, mostly.")
interpreter = doubles(model).add(cached({}))
answers = [run_pure(Agent().ask("What is in pumpernickel?"), interpreter, seed=n) for n in (1, 2)]
print([answer.unwrap().text for answer in answers], f"from {len(model.requests)} model call")
