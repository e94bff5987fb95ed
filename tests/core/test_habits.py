"""What a Python programmer would write first does what they meant."""

import subprocess
import sys

import pytest

from effectagent import Agent, around, run_pure, run_sync
from effectagent.domain import ModelError
from effectagent.kernel import effect, gather, placed, provide, sleep, succeed, timeout, within
from effectagent.layers import retry
from effectagent.services import Model, Store
from effectagent.testing import MemoryStore, ScriptedModel, call, doubles


def test_except_catches_a_models_error_in_a_hook():
    @around(Model.complete)
    def again(inner, request):
        try:
            return (yield from inner.complete(request))
        except ModelError:
            return (yield from inner.complete(request))

    world = doubles(ScriptedModel(ModelError("no"), "Yes.")).add(again)
    assert run_pure(Agent().ask("Go."), world).unwrap().text == "Yes."


def test_an_async_model_that_raises_is_retried():
    script = ScriptedModel("Yes.")

    class Flaky:
        info, tries = script.info, 0

        async def complete(self, request):
            self.tries += 1
            if self.tries < 3:
                raise ModelError("busy", "server")
            return await script.complete(request)

    world = doubles(flaky := Flaky()).add(retry(delay=0))
    assert run_sync(Agent().ask("Go."), world).unwrap().text == "Yes." and flaky.tries == 3


def test_a_store_that_inherits_the_protocol_must_have_every_method():
    methods = {name: value for name, value in vars(MemoryStore).items() if name[0] != "_"}
    del methods["delete"]
    with pytest.raises(TypeError, match=r"it lacks delete$"):
        provide(Store).value(type("Mine", (Store,), methods)())


def test_gather_of_effects_gives_a_tuple():
    assert run_pure(gather(succeed(1), succeed("a"), succeed(None))).unwrap() == (1, "a", None)
    with pytest.raises(TypeError, match="in a list"):
        gather(succeed(1), 5)


@pytest.mark.parametrize("seed", range(5))
def test_a_place_follows_from_the_program_and_not_from_the_order(seed):
    here = placed(lambda place: succeed(place.path))

    @effect
    def branch(seconds):
        yield from timeout(sleep(seconds), 9)  # It holds no placed work, so it takes no place.
        return [(yield from here), (yield from here)]

    @effect
    def program():
        first = yield from here
        yield from placed(lambda _: here if seed % 2 else succeed(None))
        return [first, (yield from gather([branch(seed), branch(2), here], 2)), (yield from here)]

    expected = ["1", [["3.1.1", "3.1.2"], ["3.2.1", "3.2.2"], "3.3.1"], "4"]
    assert run_pure(within("scope", program()), seed=seed).unwrap() == expected


@pytest.mark.parametrize("name", ["write", "bash", "read", "job", "find_tools", "skill"])
def test_an_own_tool_may_have_the_name_of_one_of_ours(name):
    def own(text: str) -> str:
        return f"Mine: {text}"

    own.__name__ = name
    model = ScriptedModel(call(name, text="[hidden-api-key]"), "Done.")
    run_pure(Agent(tools=[own]).ask("Go."), doubles(model)).unwrap()
    assert model.requests[-1].messages[-1].text == "Mine: [hidden-api-key]"


def test_an_agent_with_no_file_tool_loads_nothing_of_the_coding_agent():
    code = """
import sys
from effectagent import Agent, ask, defaults, run_sync
from effectagent.services import Model
from effectagent.testing import ScriptedModel, call
def ping() -> str: return "pong"
below = {"general-purpose": ["Did."]}
model = ScriptedModel(call("ping"), call("task", prompt="Go."), "Done.", agents=below)
def write() -> str: return "Not ours."
agent = Agent(tools=[ping, write, "task"], permissions=[ask("ping")])
run_sync(agent.ask("Go."), defaults(workspace=".").provide(Model, model)).unwrap()
print([name for name in sys.modules if name.startswith("effectagent.coding")])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(("count", "runs"), [(1000, 1000), (1001, 0)])
def test_a_reply_with_too_many_calls_runs_none(count, runs):
    ran = []

    async def note(n: int) -> None:
        ran.append(n)

    model = ScriptedModel([call("note", n=n) for n in range(count)], "Done.")
    run_pure(Agent(tools=[note]).ask("Go."), doubles(model)).unwrap()
    assert len(ran) == runs
    assert ("over 1,000 calls" in model.requests[-1].messages[-1].text) == (not runs)
