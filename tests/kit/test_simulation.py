"""Our own runtime, under the simulator. SIMULATION_SEEDS=20000 runs the long version."""

import os

import pytest

from effectagent import Agent, CompactionConfig, ask, run_pure, tool
from effectagent.domain import ModelError, ToolResult
from effectagent.kernel import Interpreter, intercept, sleep, succeed
from effectagent.presets import approvals
from effectagent.services import Approval, Model, Store
from effectagent.testing import (
    Crashed,
    FunctionModel,
    ScriptedApproval,
    ScriptedModel,
    StrictModel,
    call,
    cancellation,
    crash,
    crash_everywhere,
    cut_streams,
    delays,
    doubles,
    failed_writes,
    rate_limits,
    simulate,
    timeouts,
)
from tests.support import echo, page, quick

SEEDS = int(os.environ.get("SIMULATION_SEEDS", 500))
FAULTS = [
    rate_limits(0.15),
    timeouts(0.05),
    cut_streams(0.1),
    failed_writes(0.02),
    delays(),
    cancellation(150),
]


def pay(n: int):
    """Must never run twice."""
    yield from sleep(n % 3)
    return f"paid {n}"


AGENT = Agent(
    tools=[pay, tool(page, repeatable=True), tool(echo, concurrent=False), "task"],
    permissions=[ask("echo")],
    compaction=CompactionConfig(trigger_messages=9, flush_before_compact=True),
)


def world(rounds=3):
    def model(request):
        """Counts its steps in the ids of its calls, or after a compaction in its summary."""
        text = " ".join(m.text for m in request.messages)
        step = max([0, *(int(word[5:]) for word in text.split() if word.startswith("step="))])
        if request.purpose != "turn":
            return f"step={step}"
        if step >= (2 if request.source.depth else rounds):
            return "Done."
        calls = [
            call("pay", n=step),
            call("page", n=step, size=150),
            call("echo", text="a"),
            call("pay", n=7),
        ]
        if not request.source.depth:
            calls += [call("task", prompt=f"Part {n}.") for n in range(2 - step)]
        return [f"step={step + 1}", *calls]

    strict = StrictModel(FunctionModel(model), 3000, advertised=5000)
    return doubles(strict).add(approvals(lambda question: "always"))


@pytest.mark.parametrize("part", quick(2, range(10)))
def test_seeded_runs_with_faults_and_crashes(part):
    outcomes = simulate(
        AGENT, "Go.", world, seeds=range(part, SEEDS, 10), faults=FAULTS, crashes=True
    )
    assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}


def test_a_crash_at_every_effect():
    def small():
        child = [[call("pay", n=1), call("pay", n=2)], "Paid."]
        script = (
            [call("page", n=1), call("task", prompt="Pay."), call("pay", n=3)],
            call("echo", text="a"),
        )
        model = ScriptedModel(*script, "Done.", agents={"general-purpose": child})
        return doubles(StrictModel(model)).add(approvals(lambda question: "always"))

    agent = AGENT.with_compaction(CompactionConfig(trigger_messages=5))
    assert run_pure(agent.ask("Go."), small()).unwrap().compactions
    outcomes = crash_everywhere(agent, "Go.", small)
    assert len(outcomes) > 400 and {outcome.unwrap().text for outcome in outcomes} == {"Done."}


def test_the_scenario_is_as_hard_as_it_claims():
    answer = run_pure(AGENT.ask("Go."), world()).unwrap()
    assert answer.compactions >= 1 and answer.steps == 4
    ends = {
        str(
            run_pure(AGENT.ask("Go."), Interpreter(*FAULTS, world()), seed=seed).map(
                lambda a: a.text
            )
        )
        for seed in range(30)
    }
    assert {"<Failure: simulated failed write>", "<Failure: the run was cancelled>"} <= ends
    with pytest.raises(Crashed, match="before"):
        run_pure(AGENT.ask("Go."), Interpreter(crash(50), world()))


def forget_marks(call, proceed):
    if call.method == "append" and call.arguments["records"][0].id.startswith("s1."):
        return succeed([])
    return proceed


def drop_a_result(call, proceed):
    request = call.arguments.get("request")
    if request and isinstance(request.messages[-1], ToolResult):
        messages = [*request.messages[:-1], request.messages[0]]
        return call.replace(request=type(request)("", "", messages))
    return proceed


@pytest.mark.parametrize(
    ("bug", "report"),
    [
        (intercept(forget_marks, Store), r"not safe to repeat, but ran twice.*seeds=\[\d+\]"),
        (intercept(drop_a_result, Model), r"request is invalid.*seeds=\[0\]"),
    ],
)
def test_a_broken_invariant_is_reported_with_its_seed(bug, report):
    with pytest.raises(AssertionError, match=report):
        simulate(AGENT, "Go.", lambda: world().add(bug), seeds=range(200), crashes=True)


def test_a_run_that_is_meant_to_fail_raises_no_alarm():
    def refused():
        return doubles(ScriptedModel(call("echo", text="a"), ModelError("bad key", "auth")))

    outcomes = crash_everywhere(Agent(tools=[echo]), "Go.", refused)
    assert {outcome.failure().kind for outcome in outcomes} == {"auth"}


def test_an_approval_that_died_with_its_process_is_given_again():
    def approving():
        def decide(request):
            return request.messages[-1].text if request.messages[1:] else call("echo", text="ran")

        return doubles(FunctionModel(decide)).provide(Approval, ScriptedApproval("once"))

    outcomes = crash_everywhere(Agent(tools=[echo], permissions=[ask("echo")]), "Go.", approving)
    assert {outcome.unwrap().text[:11] for outcome in outcomes} == {"ran", "Interrupted"}
