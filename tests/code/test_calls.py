"""Each call of a program is an ordinary call."""

import json

import pytest
from hypothesis import given, settings

from effectagent import (
    Agent,
    Approve,
    Refuse,
    State,
    Supply,
    ToolContext,
    around,
    ask,
    defaults,
    deny,
    run_pure,
    tool,
)
from effectagent.domain import AssistantMessage as Said
from effectagent.domain import (
    BudgetExceeded,
    Reply,
    RunPaused,
    StoreError,
    ToolFinished,
    ToolStarted,
    Usage,
)
from effectagent.domain.log import Returned
from effectagent.kernel import fail, provide, succeed
from effectagent.layers import approvals, budget, record, replay
from effectagent.services import Model, Secrets, Store, Tools
from effectagent.testing import (
    FunctionModel,
    ScriptedModel,
    call,
    cancellation,
    crash_everywhere,
    delays,
    doubles,
    failed_writes,
    simulate,
)
from effectagent.testing.strategies import worlds
from tests.support import Bench, echo, page, quick

REFUNDS = """\
import asyncio
total = 0
for n in range(2):
    total += (await order(number=n))["cents"]
both = await asyncio.gather(order(number=7), refund(cents=total))
print(total, both)"""
PAUSE = approvals(lambda _: "pause")
PRINTED = "3 [{'cents': 8}, 'sent 3']"


def program(code):
    return call("run_code", code=code)


class Shop:
    def __init__(self, **options):
        self.ran = []

        @tool(repeatable=True)
        def order(number: int) -> dict:
            self.ran.append(f"order {number}")
            return {"cents": number + 1}

        def refund(cents: int) -> str:
            self.ran.append(f"refund {cents}")
            return f"sent {cents}"

        options = {"permissions": [ask("refund")], **options}
        self.agent = Agent(tools=[order, refund, "ask_user", "run_code"], **options)


def paused(code=REFUNDS, *more):
    shop, bench = Shop(), Bench(program(code), *more, "Done.", layers=[PAUSE])
    return shop, bench, bench.run(shop.agent.ask("Go.", session="s")).failure().questions


def repeating(request):
    return program(REFUNDS) if len(request.messages) == 1 else request.messages[-1].text


def test_a_call_that_asks_pauses_the_run_and_another_runtime_goes_on(tmp_path):
    def world():
        return defaults(db=tmp_path / "db").add(
            provide(Model).value(FunctionModel(repeating)), PAUSE
        )

    first, second = Shop(), Shop()
    (asked,) = first.agent.ask("Go.", session="s").run_sync(world()).failure().questions
    assert (asked.call.name, asked.arguments) == ("refund", {"cents": 3})
    assert second.agent.resume("s").run_sync(world()).failure().questions == (asked,)
    assert second.agent.questions("s").run_sync(world()).unwrap() == [asked]
    second.agent.decide(asked.id, "once").run_sync(world()).unwrap()
    assert second.agent.resume("s").run_sync(world()).unwrap().text == PRINTED
    assert (first.ran, second.ran) == (["order 0", "order 1", "order 7"], ["refund 3"])


def test_each_call_has_its_events_once_and_none_is_in_the_chat():
    shop, bench, (asked,) = paused()
    bench.run(shop.agent.decide(asked, "once")).unwrap()
    bench.run(shop.agent.resume("s")).unwrap()
    inner = ["order", "order", "order", "refund"]
    assert [each.call.name for each in bench.heard(ToolStarted)] == ["run_code", *inner]
    assert [each.call.name for each in bench.heard(ToolFinished)] == [*inner, "run_code"]
    assert len(bench.heard(RunPaused)) == 1
    chat = bench.run(shop.agent.history("s", tools=True)).unwrap()
    assert [each.message.text for each in chat] == ["Go.", "", PRINTED, "Done."]


def test_one_approval_covers_one_call_and_an_edit_is_told():
    shop, bench, (first,) = paused("[await refund(cents=5) for _ in range(2)]")
    bench.run(shop.agent.decide(first, "once")).unwrap()
    (second,) = bench.run(shop.agent.resume("s")).failure().questions
    bench.run(shop.agent.decide(second, Approve({"cents": 1}))).unwrap()
    bench.run(shop.agent.resume("s")).unwrap()
    assert shop.ran == ["refund 5", "refund 1"]
    assert bench.results()[0].text.split("\n") == [
        "['sent 5', 'sent 1']",
        '[The call refund {"cents": 5} was changed to refund {"cents": 1}]',
    ]


@pytest.mark.parametrize(
    ("rule", "words"), [(deny("refund"), "a rule forbids"), (ask("refund"), "Too much.")]
)
def test_a_denied_call_raises_in_the_program(rule, words):
    shop = Shop(permissions=[rule])
    bench = Bench(program("try: await refund(cents=1)\nexcept PermissionError as e: print(e)"), ".")
    bench.run(shop.agent.ask("Go."), approvals(lambda _: Refuse("Too much."))).unwrap()
    assert words in bench.results()[0].text and not (shop.ran or bench.results()[0].is_error)


def test_a_denied_call_is_not_among_those_that_had_run():
    bench = Bench(program("await refund(cents=1)"), ".")
    bench.run(Shop(permissions=[deny("refund")]).agent.ask("Go.")).unwrap()
    assert bench.results()[0].text.endswith("No call had run.")


def test_a_subagent_reaches_only_its_own_tools():
    script = {"helper": [program("await page(n=1)"), "No."]}
    bench = Bench(call("task", agent="helper", prompt="Try."), "Done.", agents=script)
    bench.ask(subagents=[Agent(name="helper", tools=[echo, "run_code"])]).unwrap()
    assert "There is no tool named 'page'" in bench.results("helper")[0].text


def test_the_clock_and_chance_are_the_same_after_a_pause_and_a_tool_can_ask_for_a_value():
    code = """\
import random, time
await order(number=random.randrange(10**9) + int(time.time()))
await ask_user(question="Which?")"""
    shop, bench, (asked,) = paused(code)
    bench.run(shop.agent.decide(asked, Supply("7"))).unwrap()
    bench.run(shop.agent.resume("s"), delays()).unwrap()
    assert bench.results()[0].text == "7" and len(shop.ran) == 1


@pytest.mark.parametrize("approved", [False, True])
def test_a_new_prompt_ends_a_waiting_program_unless_its_call_is_approved(approved):
    shop, bench, (asked,) = paused()
    if approved:
        bench.run(shop.agent.decide(asked, "once")).unwrap()
    bench.run(shop.agent.ask("And now?", session="s")).unwrap()
    assert ("refund 3" in shop.ran) == approved
    assert (PRINTED if approved else "may or may not have taken effect") in bench.results()[0].text
    assert bench.run(shop.agent.questions("s")).unwrap() == []


def test_after_a_new_prompt_a_program_makes_the_approved_call_and_no_other():
    shop, bench, (asked,) = paused("await refund(cents=3)\nawait order(number=1)")
    bench.run(shop.agent.decide(asked, "once")).unwrap()
    bench.run(shop.agent.ask("Stop there.", session="s")).unwrap()
    assert shop.ran == ["refund 3"]
    assert "the user sent a new message" in (text := bench.results()[0].text)
    assert "1 of refund" in text


def test_a_waiting_program_can_be_set_aside_forked_and_rewound():
    shop, bench, (asked,) = paused(REFUNDS, "Soon.", "Forked.", "Done.", program("1"))
    assert bench.run(shop.agent.ask("When?", session="s", aside=True)).unwrap().text == "Soon."
    copy = bench.run(shop.agent.fork("s")).unwrap()
    for session in (copy, "s"):
        (asked,) = bench.run(shop.agent.questions(session)).unwrap()
        bench.run(shop.agent.decide(asked, "once")).unwrap()
        bench.run(shop.agent.resume(session)).unwrap()
        assert bench.results()[-1].text == PRINTED
    assert shop.ran.count("order 0") == 1
    bench.run(shop.agent.rewind("s", turn=1)).unwrap()
    bench.run(shop.agent.ask("Again.", session="s")).unwrap()
    assert [each.text for each in bench.results()] == ["1"]


def test_a_program_that_goes_another_way_in_its_second_run_is_stopped():
    shop, bench, _ = paused("await refund(cents=len(str(await order(number=1))))")

    @tool(name="order")
    def changed(number: int) -> str: ...

    agent = Agent(tools=[changed, *shop.agent.tools[1:]])
    bench.run(agent.resume("s")).unwrap()
    assert "did not make the same calls" in bench.results()[0].text and shop.ran == ["order 1"]
    assert bench.run(agent.questions("s")).unwrap() == []


def test_hooks_masking_state_and_deps_hold_inside_a_program():
    basket, seen = State("basket", list[str], default=[]), []

    async def add(context: ToolContext[str], item: str) -> str:
        await basket.update(context.view.info.id, lambda items: [*items, item])
        return context.deps

    @around(Tools.run)
    def watching(inner, call, context):
        seen.append(call.name)
        return inner.run(call, context)

    secret = around(Secrets.known)(lambda inner: succeed(["s3cret-key"]))
    bench = Bench(program("[(await add(item=i))[::-1] for i in 'ab'][0][::-1]"), "Done.")
    agent = Agent(tools=[add, "run_code"], deps=str)
    bench.run(agent.ask("Go.", session="s", deps="s3cret-key"), watching, secret).unwrap()
    assert seen == ["run_code", "add", "add"] and basket.of(bench.view()) == ["a", "b"]
    assert bench.results()[0].text == "[hidden-api-key]" and "s3cret" not in str(bench.log())


def test_an_inner_result_is_whole_for_the_program_and_recall_finds_it():
    first = program("len(await page(n=4711, size=50_000))")
    second = program("'Page 4711.' in await recall(query='Page 4711')")
    bench = Bench(first, call("recall", query="Page 4711"), second, "Done.")
    bench.ask(tools=[page, "run_code"]).unwrap()
    size, found, inside = (each.text for each in bench.results())
    assert int(size) == len(page(4711, 50_000)) and 'id="t1.100001"' in found and inside == "True"


def test_a_program_maps_a_subagent_whose_questions_usage_and_budget_are_the_runs():
    code = """\
import asyncio
await asyncio.gather(*[task(agent="helper", prompt=p) for p in "12"])"""

    def model(request):
        last = request.messages[-1].text
        if len(request.messages) > 1:
            return Reply(Said(last), Usage(10**6))
        return call("echo", text=last * 2) if request.source.depth else program(code)

    helper = Agent(name="helper", tools=[echo], permissions=[ask("echo")])
    agent, bench = Agent(tools=["run_code"], subagents=[helper]), Bench(model=FunctionModel(model))
    questions = bench.run(agent.ask("Go.", session="s"), PAUSE).failure().questions
    assert bench.run(agent.questions("s")).unwrap() == [*questions] and len(questions) == 2
    answer = bench.run(agent.resume("s"), approvals(lambda _: True)).unwrap()
    assert (answer.text, answer.usage.input // 10**6) == ("['11', '22']", 3)
    assert isinstance(bench.run(agent.ask("Go."), budget(tokens=1)).failure(), BudgetExceeded)


def test_a_program_can_find_tools_and_call_those_that_are_held_back():
    many = [
        tool(echo, name=f"echo_{n}", description="Say it. " * 60, deferrable=True)
        for n in range(40)
    ]
    code = "await find_tools(query='echo_7')\nawait echo_7(text='a') + await echo_30(text='b')"
    bench = Bench(program(code), "Done.", window=20_000)
    bench.ask(tools=[*many, "run_code"]).unwrap()
    before, after = ({t.name: t.description for t in r.tools}["run_code"] for r in bench.requests())
    assert bench.results()[0].text == "ab" and "echo_7(" not in before and "echo_7(" in after


def test_a_failure_of_the_store_stops_the_run_and_the_call_is_not_made_twice():
    @around(Store.append)
    def failing(inner, session, records, after, claim):
        lost = any(isinstance(r.entry, Returned) for r in records)
        return fail(StoreError("full")) if lost else inner.append(session, records, after, claim)

    shop, bench = Shop(permissions=[]), Bench(program("await refund(cents=1)"), "Done.")
    assert isinstance(bench.run(shop.agent.ask("Go.", session="s"), failing).failure(), StoreError)
    bench.run(shop.agent.resume("s")).unwrap()
    assert "RuntimeError: refund: Interrupted" in bench.results()[0].text and len(shop.ran) == 1


@pytest.mark.parametrize("pausing", [True, False])
def test_a_recording_replays_a_program_and_runs_no_tool(tmp_path, pausing):
    def go(shop, world):
        outcome = run_pure(shop.agent.ask("Go.", session="s"), world)
        if pausing:
            run_pure(shop.agent.decide(outcome.failure().questions[0], "once"), world).unwrap()
            outcome = run_pure(shop.agent.resume("s"), world)
        return outcome.unwrap().text

    deciding, path = approvals(lambda _: "pause" if pausing else "once"), tmp_path / "run.jsonl"
    assert go(Shop(), doubles(FunctionModel(repeating)).add(deciding, record(path))) == PRINTED
    assert go(shop := Shop(), doubles(ScriptedModel()).add(replay(path))) == PRINTED
    assert (
        not shop.ran and sum(json.loads(line).get("kind") == "output" for line in path.open()) == 4
    )


def approved_first(story):
    assert len(story.ran("refund")) <= 1 and all(each.approved for each in story.ran("refund"))


@pytest.mark.slow
def test_a_loop_parallel_calls_and_an_approval_survive_a_crash_anywhere():
    results = crash_everywhere(
        Shop().agent.ask("Go."),
        lambda: doubles(FunctionModel(repeating)).add(PAUSE),
        decide=lambda _: "once",
        check=approved_first,
    )
    cut_off = [text for each in results if (text := each.unwrap().text) != PRINTED]
    assert 0 < len(cut_off) < len(results) / 4
    assert all("line 5" in text and "refund: Interrupted" in text for text in cut_off)


@pytest.mark.parametrize("seed", quick(5, range(100)))
def test_a_program_survives_faults(seed):
    (outcome,) = simulate(
        Shop().agent.ask("Go."),
        lambda: doubles(FunctionModel(repeating)).add(PAUSE),
        seeds=[seed],
        faults=[delays(), failed_writes(0.05), cancellation(30)],
        crashes=True,
        rewind=True,
        decide=lambda _: "once",
        check=approved_first,
    )
    assert outcome.unwrap().text == PRINTED or "refund: Interrupted" in outcome.unwrap().text


@settings(max_examples=15, deadline=None, derandomize=True)
@given(worlds(values={"code": [REFUNDS]}, calls=4))
def test_no_world_has_a_program_refund_without_approval(world):
    world.run(Shop().agent.ask("Go."))
    assert all(each.approved for each in world.story.ran("refund"))
