"""Our own runtime, under the simulator. SIMULATION_SEEDS=20000 runs the long version."""

import asyncio
import os

import anyio
import pytest

from effectagent import Agent, CompactionConfig, around, ask, run_pure, run_sync, tool
from effectagent.domain import ModelError, ToolResult
from effectagent.kernel import Interpreter, effect, gather, intercept, sleep, succeed
from effectagent.layers import approvals, store
from effectagent.services import Approval, Model, Store, Tools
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


@pytest.mark.parametrize("part", quick(1, range(10)))
def test_seeded_runs_with_faults_and_crashes(part):
    outcomes = simulate(
        AGENT, "Go.", world, seeds=range(part, SEEDS, 10), faults=FAULTS, crashes=True
    )
    assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}


@pytest.mark.slow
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


@pytest.mark.slow
def test_any_effect_is_crashed_everywhere_and_each_run_is_found_by_its_place():
    paid = []

    def send(who: str) -> str:
        paid.append(who)
        return who

    def model(request):
        last = request.messages[-1]
        return "Sent." if isinstance(last, ToolResult) else call("send", who=request.system[:3])

    ann, bob = Agent(prompt="ann", tools=[send]), Agent(prompt="bob", tools=[send])

    @effect
    def program():
        first, second = yield from gather([ann.ask("Go."), bob.ask("Go.")])
        yield from ann.ask("Again.", session=first.session)
        return len((yield from ann.history(first.session))), second.text

    def fresh():
        paid.clear()  # To repeat a call that was cut off takes an approval.
        return doubles(FunctionModel(model)).add(approvals(lambda _: "once"))

    def check(story):
        assert paid.count("ann") <= 2 and paid.count("bob") <= 1 and len(paid) >= 1

    outcomes = crash_everywhere(program(), fresh, check=check)
    outcomes += simulate(program, fresh, faults=FAULTS, crashes=True, check=check)
    assert {outcome.unwrap() for outcome in outcomes} == {(4, "Sent.")}


def test_a_plain_program_is_shown_not_to_be_durable():
    sent = []

    @effect
    def program():
        sent.append("invoice")
        yield from Agent().ask("Hi.")

    def fresh():
        sent.clear()
        return doubles(ScriptedModel("Hello."))

    def check(story):
        assert sent == ["invoice"]

    with pytest.raises(AssertionError, match="It crashed before call 1"):
        crash_everywhere(program(), fresh, check=check)


def test_a_test_can_assert_on_the_order_of_calls_and_approvals():
    agent = Agent(tools=[echo, page], permissions=[ask("echo")])
    stories = []

    def fresh():
        model = ScriptedModel(call("page", n=1), call("echo", text="a"), "Done.")
        return doubles(model).add(approvals(lambda question: "pause"))

    simulate(agent.ask("Go."), fresh, decide=lambda question: "once", check=stories.append)
    assert {tuple(story.names) for story in stories} == {
        ("ran page", "paused", "approved echo", "ran echo")
    }
    assert [(each.arguments, each.approved) for each in stories[0].ran()] == [
        ({"n": 1}, False),
        ({"text": "a"}, True),
    ]


def _plain():
    assert 1 == 2, "mine"


async def _async():
    pytest.fail("mine")


@around(Tools.run)
def _hook(inner, call, context):
    raise AssertionError("mine")


@pytest.mark.parametrize(
    ("function", "layers"), [(_plain, []), (_async, []), (lambda: "fine", [_hook])]
)
@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("run", [run_pure, run_sync, lambda work, on: simulate(work, lambda: on)])
def test_an_assertion_in_a_tool_or_a_hook_reaches_the_test(function, layers, delegated, run):
    script = [call("look"), "Done."]
    model = ScriptedModel(*script)
    if delegated:
        model = ScriptedModel(call("task", prompt="Look."), agents={"general-purpose": script})
    agent = Agent(tools=[tool(function, name="look"), "task"])
    with pytest.raises((AssertionError, pytest.fail.Exception), match="mine"):
        run(agent.ask("Go."), doubles(model).add(*layers))


def test_an_assertion_in_a_task_group_reaches_the_test():
    async def look() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(_plain))

    with pytest.raises(ExceptionGroup) as failed:
        Agent(tools=[look]).ask("Go.").run_sync(doubles(ScriptedModel(call("look"), "Done.")))
    assert failed.group_contains(AssertionError, match="mine")


def test_the_waits_of_asyncio_and_anyio_take_virtual_time():
    lock, inside = asyncio.Lock(), []

    async def work(n: int) -> str:
        async with lock:
            inside.append(n)
            await asyncio.gather(asyncio.sleep(3600), anyio.sleep(60))
            await asyncio.to_thread(inside.remove, n)
            assert not inside
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.sleep(3600)
        with pytest.raises(TimeoutError), anyio.fail_after(5):
            await anyio.sleep(3600)
        return "worked"

    def fresh():
        return doubles(ScriptedModel([call("work", n=n) for n in range(3)], "Done."))

    def check(story):
        assert [each.text for each in story.ran()] == ["worked"] * 3

    simulate(Agent(tools=[work]).ask("Go."), fresh, check=check)


def test_real_io_in_a_simulation_is_no_error_result():
    async def fetch() -> None:
        await asyncio.open_connection("127.0.0.1", 9)

    with pytest.raises(NotImplementedError, match="no real I/O"):
        simulate(Agent(tools=[fetch]), "Go.", lambda: doubles(ScriptedModel(call("fetch"), "Ok.")))


def test_a_session_with_a_call_of_unknown_outcome_can_be_snapshotted(tmp_path):
    def die() -> None:
        raise Crashed("killed")

    agent, model = Agent(tools=[die]), ScriptedModel(call("die"), "Done.")
    on_disk = doubles(model).add(store(tmp_path / "sessions.db"))
    with pytest.raises(Crashed):
        agent.ask("Go.", session="s").run_sync(on_disk)
    agent.resume("s").run_sync(on_disk).unwrap()
    copy = agent.fork("s").run_sync(on_disk).unwrap()  # A fork saves a snapshot.
    assert agent.resume(copy).run_sync(on_disk).unwrap().text == "Done."
