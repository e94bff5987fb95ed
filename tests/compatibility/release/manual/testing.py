from effectagent import Agent, CompactionConfig, run_pure
from effectagent.testing import ScriptedModel, call, doubles

model = ScriptedModel(*[call("read", path=name) for name in "abc"], "Done.")
agent = Agent(tools=["read"], compaction=CompactionConfig(trigger_messages=6))
assert run_pure(agent.ask("Read a, b and c."), doubles(model)).unwrap().compactions == 1

from effectagent.domain import ModelError
from effectagent.services import Model
from effectagent.testing import Stepper, Trace

loop = Stepper(Agent().ask("Hi."), doubles(ScriptedModel()), at=Model)
assert loop.call.method == "info"
loop.proceed()
assert loop.call.arguments["request"].messages[0].text == "Hi."
loop.fail(ModelError("bad key", "auth"))
assert loop.result.failure().kind == "auth"

trace = Trace()
run_pure(Agent().ask("Hi."), doubles(ScriptedModel("Hello.")).add(trace.layer(Model)))
assert trace.names == ["Model.info", "Model.complete"]

from effectagent.testing import crash_everywhere, delays, failed_writes, rate_limits, simulate


def world():
    return doubles(ScriptedModel([call("read", path="a"), call("read", path="b")], "Done."))


faults = [rate_limits(0.2), failed_writes(0.1), delays()]
outcomes = simulate(agent, "Read both.", world, seeds=range(20), faults=faults, crashes=True)
outcomes += crash_everywhere(agent, "Read both.", world)
assert all(outcome.unwrap().text == "Done." for outcome in outcomes)

from effectagent.presets import record, replay

live = doubles(ScriptedModel(call("read", path="a"), "It says rye."), files={"a": "rye"})
run_pure(agent.ask("What is in a?"), live.add(record("run.jsonl")))

offline = doubles(ScriptedModel()).add(replay("run.jsonl"))
assert run_pure(agent.ask("What is in a?"), offline).unwrap().text == "It says rye."

from effectagent.kernel import provide
from effectagent.presets import SlidingWindow
from effectagent.services import Compaction
from effectagent.testing.contracts import CompactionContract


class TestMyStrategy(CompactionContract):
    def layer(self):
        return provide(Compaction).using(SlidingWindow)
