"""Testing an agent with no I/O and no event loop. Run it with pytest, or as a script."""

from effectagent import Agent, CompactionConfig, run_pure
from effectagent.kernel import service
from effectagent.rules import overflow
from effectagent.services import Compaction
from effectagent.testing import (
    ScriptedModel,
    Stepper,
    call,
    crash_everywhere,
    delays,
    doubles,
    rate_limits,
    simulate,
)


def test_a_decision_is_a_plain_function():
    config = CompactionConfig(trigger_tokens=1000)
    assert overflow(tokens=999, messages=4, window=8192, config=config) is None
    assert overflow(tokens=1000, messages=4, window=8192, config=config) == "tokens"


def test_compaction_fires():
    model = ScriptedModel(*[call("read", path=name) for name in "abc"], "Done.")
    agent = Agent(tools=["read"], compaction=CompactionConfig(trigger_messages=6))
    assert run_pure(agent.ask("Read a, b and c."), doubles(model)).unwrap().compactions == 1


def test_the_loop_call_by_call():
    compaction = service(Compaction)
    loop = Stepper(Agent().ask("Hi.", session="s"), doubles(ScriptedModel("Hello.")), at=Compaction)
    assert loop.call.method == "is_overflow"
    loop.answer(True)
    assert loop.call == compaction.prune("s")
    loop.proceed()  # The real service answers.
    loop.answer(True)  # It still overflows.
    assert loop.call == compaction.create("s", auto=True)
    loop.proceed()
    assert loop.call == compaction.process("s")


def pay(amount: int) -> str:
    """Send money."""
    return f"Paid {amount}."


def world():
    return doubles(ScriptedModel([call("pay", amount=5), call("pay", amount=7)], "Both are paid."))


def test_faults_and_crashes_lose_nothing_and_repeat_nothing():
    agent = Agent(tools=[pay])
    outcomes = simulate(agent, "Pay the bills.", world, faults=[rate_limits(0.3), delays()])
    outcomes += crash_everywhere(agent, "Pay the bills.", world)
    assert {outcome.unwrap().text for outcome in outcomes} == {"Both are paid."}


if __name__ == "__main__":
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            print("passed:", name)
