"""Agents inside tools and hooks, typed subagents, and handoffs."""

import asyncio
from dataclasses import dataclass

import anyio
import pytest

from effectagent import (
    Agent,
    Retry,
    ToolContext,
    allow,
    around,
    ask,
    charge,
    deny,
    run_pure,
    run_sync,
    tool,
    workflow,
)
from effectagent.domain import AssistantMessage, BudgetExceeded, Image, Reply, RunEnded, Usage
from effectagent.kernel import effect, gather, service
from effectagent.layers import approvals, budget, on_event
from effectagent.services import Model, Sessions, Store
from effectagent.testing import (
    FunctionModel,
    ScriptedModel,
    StrictModel,
    call,
    crash_everywhere,
    doubles,
)

pytestmark = pytest.mark.filterwarnings("error:a rule names")
PAID = Reply(AssistantMessage("Found."), Usage(100, cost=1.0))
PAUSE = approvals(lambda _: "pause")
paid = []


def pay() -> str:
    paid.append(1)
    return "Paid."


inner = Agent(name="inner", prompt=lambda: "Be brief.", tools=[pay], permissions=[allow("pay")])


async def awaited() -> str:
    return "".join([(await inner.ask(q)).text for q in "ab"])


async def gathered() -> str:
    return "".join(a.text for a in await asyncio.gather(inner.ask("a"), inner.ask("b")))


async def waited_for() -> str:
    return "".join([(await asyncio.wait_for(inner.run(q), 30)).unwrap().text for q in "ab"])


async def grouped() -> str:
    async with anyio.create_task_group() as group:
        for question in "ab":
            group.start_soon(inner.run, question)
    return "Found.Found."


def plain() -> str:
    return "".join(inner.run_sync(q).unwrap().text for q in "ab")


async def threaded() -> str:
    return await asyncio.to_thread(plain)


async def streamed() -> str:
    texts = []
    for question in "ab":
        async with inner.stream(question) as stream:
            texts += [value async for value in stream.values()][-1:]
    return "".join(texts)


def looped() -> str:
    return asyncio.run(streamed())


def outer_model(*inner_script):
    requests = []

    def reply(request):
        requests.append(request)
        if request.source.agent == "inner":
            return inner_script[len(request.messages) // 2]
        if len(request.messages) == 1:
            return Reply(AssistantMessage("", (call("research"),)), Usage(1, cost=0.0))
        return Reply(AssistantMessage(request.messages[-1].text), Usage(1, cost=0.0))

    return FunctionModel(reply), requests


@pytest.mark.parametrize(
    ("way", "run"),
    [
        *((way, run_sync) for way in (awaited, gathered, waited_for, grouped, plain)),
        *((way, run_sync) for way in (threaded, streamed, looped)),
        (plain, run_pure),
    ],
)
def test_an_agent_that_a_tool_runs_is_a_child(way, run):
    (model, requests), heard = outer_model(PAID), []
    agent, world = Agent(tools=[tool(way, name="research")]), doubles(model)
    answer = run(
        agent.ask("Go.", session="s", owner="ann"), world.add(on_event(heard.append))
    ).unwrap()
    assert (answer.text, answer.usage.cost) == ("Found.Found.", 2)
    assert [each.owner for each in run(service(Store).sessions("s"), world).unwrap()] == ["ann"] * 3
    assert [e.source.depth for e in heard if isinstance(e, RunEnded)] == [1, 1, 0]
    assert requests[1].system.startswith("Be brief.")
    over = run(agent.ask("Go."), world.add(budget(dollars=1.5)))
    assert isinstance(over.failure(), BudgetExceeded)


def test_the_callers_denies_hold_and_a_pause_in_a_plain_tool_reaches_the_programmer():
    research, (model, requests) = tool(awaited, name="research"), outer_model(call("pay"), PAID)
    paid.clear()
    run_pure(Agent(tools=[research], permissions=[deny("pay")]).ask("Go."), doubles(model)).unwrap()
    assert not paid and "Permission denied" in requests[2].messages[-1].text
    with pytest.raises(RuntimeError, match=r"research runs an agent.*make it a workflow"):
        run_pure(
            Agent(tools=[research], permissions=[ask("pay")]).ask("Go."), doubles(model).add(PAUSE)
        )


@pytest.mark.parametrize("careful", [True, False])
def test_a_hook_runs_a_judge(careful):
    @around(Model.complete)
    def judging(below, request):
        if not (careful and request.source.depth):
            yield from inner.ask("Is this fine?")
        return (yield from below.complete(request))

    world = doubles(FunctionModel(lambda _: PAID)).add(judging)
    if careful:
        assert run_pure(Agent().ask("Go.", session="s"), world).unwrap().usage.cost == 2
    else:
        with pytest.raises(RecursionError, match=r"request\.source\.depth"):
            run_pure(Agent().ask("Go.", session="s"), world)
    assert len(run_pure(service(Store).sessions(), world).unwrap()) == 1
    assert len(run_pure(service(Store).sessions("s"), world).unwrap()) == 3 - careful


def test_agents_that_tools_run_nest_only_so_deep():
    async def again() -> str:
        return (await agent.ask("Again.")).text

    agent = Agent(tools=[again])
    with pytest.raises(RecursionError, match="inside itself"):
        run_pure(agent.ask("Go."), doubles(FunctionModel(lambda _: call("again"))))


def test_a_subagent_gets_the_picture_that_is_handed_to_it():
    model, picture = ScriptedModel("Done.", agents={"eye": ["A cat."]}), Image("image/png", b"x")
    asking = Agent(subagents=[Agent(name="eye")]).ask("What?", files=[picture], subagent="eye")
    run_pure(asking, doubles(model)).unwrap()
    assert model.requests[0].source.agent == "eye" and model.requests[0].messages[0].images == (
        picture,
    )


@dataclass
class Note:
    stars: int


def test_an_agents_own_output_holds_also_as_a_subagent():
    rater = Agent(name="rater", output=Note)
    assert run_pure(
        rater.ask("Rate."), doubles(ScriptedModel('{"stars": 4}'))
    ).unwrap().value == Note(4)
    assert (
        run_pure(rater.ask("Rate.", output=str), doubles(ScriptedModel("Ok"))).unwrap().value
        == "Ok"
    )
    script = {"rater": ["Five!", '{"stars": 5}']}
    model = ScriptedModel(call("task", agent="rater", prompt="Rate."), "Done.", agents=script)
    run_pure(Agent(subagents=[rater]).ask("Go."), doubles(model)).unwrap()
    assert model.requests[-1].messages[-1].text.startswith('{"stars": 5}')


def test_a_parent_and_a_child_each_have_their_own_tool_of_one_name():
    above, below = (tool(lambda n=n: n, name="read", description=n) for n in ("above", "below"))
    children = [Agent(name="own", tools=[below]), Agent(name="ours", tools=["read"])]
    calls = [call("read"), *(call("task", agent=each.name, prompt="Go.") for each in children)]
    script = {"own": [call("read"), "Did."], "ours": [call("read", path="a.txt"), "Did."]}
    model = ScriptedModel(*calls, "Done.", agents=script)
    world = doubles(model, files={"a.txt": "file"})
    run_pure(Agent(tools=[above], subagents=children).ask("Go."), world).unwrap()
    results = [r.messages[2].text for r in model.requests if len(r.messages) == 3]
    assert results[:2] == ["above", "below"] and "file" in results[2]


def refund() -> str:
    return "Refunded."


def polite(context: ToolContext, answer: str):
    if "please" not in answer:
        raise Retry("Say please.")


BILLING = Agent(
    "other/model",
    name="billing",
    prompt="You bill.",
    tools=[refund, pay],
    handoffs=["desk"],
    permissions=[allow("pay"), deny("lookup")],
    validate=polite,
)
LOOKUP = tool(lambda: "Seen.", name="lookup")
DESK = Agent("my/model", name="desk", tools=[LOOKUP], handoffs=[BILLING], permissions=[deny("pay")])


def test_a_handoff_lasts_narrows_the_rules_and_shows_in_the_history():
    steps = [call("transfer_to_billing"), call("lookup")], call("refund"), "Done.", "Done, please."
    script = ScriptedModel(*steps, "Yes, please.", call("transfer_to_desk"), "Back.", "Still here.")
    world = doubles(StrictModel(script))

    def do(work):
        return run_pure(work, world).unwrap()

    for prompt in ("Refund.", "Sure?", "Other.", "More."):
        do(DESK.ask(prompt, session="s"))
    said = [(m.agent, m.text) for m in do(DESK.history("s")) if m.role == "assistant"]
    billed = [("billing", "Done, please."), ("billing", "Yes, please.")]
    assert said == [*billed, ("desk", "Back."), ("desk", "Still here.")]
    second, last = script.requests[1], script.requests[-1]
    assert second.model == "other/model" and second.system.startswith("You bill.")
    assert second.messages[-1].text == "Seen."
    assert {each.name for each in second.tools} == {"refund", "transfer_to_desk", "recall"}
    assert last.model == "my/model" and "lookup" not in {each.name for each in last.tools}
    do(DESK.rewind("s", 1))
    script = ScriptedModel("Hello.")
    run_pure(DESK.ask("Hi.", session="s"), world.provide(Model, script)).unwrap()
    assert script.requests[0].source.agent == "desk"


def test_a_handoff_survives_a_crash_anywhere():
    def reply(request):
        if request.source.agent == "desk":
            assert len(request.messages) == 1
            return call("transfer_to_billing")
        return "Done, please."

    assert len(crash_everywhere(DESK, "Refund.", lambda: doubles(FunctionModel(reply)))) > 50


@pytest.mark.parametrize("sessions", [["own"], ["a", "b", "c"], ["s/research"]])
def test_a_budget_stops_an_agent_in_a_session_of_its_own_while_it_runs(sessions):
    async def research() -> str:
        return str(await gather([inner.ask("Go.", session=each) for each in sessions]))

    working = Reply(AssistantMessage("", (call("pay"),)), Usage(100, cost=1.0))
    model, requests = outer_model(*[working] * 3, PAID)
    agent, world = Agent(tools=[research]), doubles(model).add(budget(dollars=5))
    run_pure(charge_first(agent, 3), world)
    assert 2 <= sum(each.source.agent == "inner" for each in requests) <= 1 + len(sessions)
    assert type(run_pure(agent.resume("s"), world).failure()) is BudgetExceeded


@effect
def charge_first(agent, dollars):
    yield from service(Sessions).create("s")
    yield from charge("s", Usage(1, cost=dollars))
    return (yield from agent.ask("Go.", session="s"))


def test_a_session_of_its_own_is_counted_once():
    async def research() -> str:
        return "".join([(await inner.ask("Go.", session=each)).text for each in "abc"])

    world = doubles(outer_model(PAID)[0]).add(budget(dollars=3.5))
    assert run_pure(Agent(tools=[research]).ask("Go."), world).unwrap().usage.cost == 3


def test_a_workflow_that_a_tool_starts_under_an_id_keeps_the_callers_denies():
    job = workflow(lambda: inner.ask("Pay.").map(lambda answer: answer.text), name="job")

    async def research() -> str:
        return await job.start("own")

    model, requests = outer_model(call("pay"), PAID)
    paid.clear()
    run_pure(Agent(tools=[research], permissions=[deny("pay")]).ask("Go."), doubles(model)).unwrap()
    assert not paid and "Permission denied" in requests[2].messages[-1].text


def test_a_rule_may_name_a_tool_of_an_agent_that_a_tool_holds():
    sender = Agent(tools=[tool(pay, name="send")])

    class Desk:
        def __init__(self, agent):
            self.agent = agent

        def look(self) -> None: ...

    for holder in (tool(lambda: sender, name="look"), Desk(sender).look):
        assert Agent(tools=[holder], permissions=[deny("send")]).layer
        with pytest.warns(UserWarning, match="'sned', which is no tool"):
            assert Agent(tools=[holder], permissions=[deny("sned")]).layer


@pytest.mark.parametrize("work", [[("p", "a"), ("p", "b")], [("p", "a"), ("q", "a")]])
def test_tasks_that_start_in_another_order_after_a_stop_get_their_own_answers(work):
    orders, scopes = [work, work[::-1]], []

    @tool(repeatable=True)
    async def both() -> str:
        asking = [Agent(name=name).ask(prompt) for name, prompt in orders.pop(0)]
        answers = await asyncio.gather(*asking)
        if orders:
            scopes[0].cancel()
            await anyio.sleep_forever()
        return " ".join(answer.text for answer in answers)

    def reply(request):
        last = request.messages[-1].text
        if request.source.depth:
            return request.source.agent + last
        return call("both") if last == "Go." else last

    agent, world = Agent(tools=[both]), doubles(FunctionModel(reply))

    async def stopped():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await agent.ask("Go.", session="s").run(world)

    asyncio.run(stopped())
    assert agent.resume("s").run_sync(world).unwrap().text == " ".join(map("".join, work[::-1]))


def test_run_sync_in_a_pure_run_never_falls_back_on_the_real_interpreter():
    @around(Model.complete)
    def blocked(_, request):
        return Agent().run_sync("Hi.").unwrap()

    with pytest.raises(RuntimeError, match="run_sync cannot wait"):
        run_pure(Agent().ask("Go."), doubles(ScriptedModel()).add(blocked))
