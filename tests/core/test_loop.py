import json
import sys

import pytest
from returns.result import Success

from effectagent import Agent, CompactionConfig, run_pure, tool
from effectagent.domain import (
    AssistantMessage,
    BudgetExceeded,
    ContextOverflow,
    Continue,
    Image,
    ModelError,
    Reply,
    Retrying,
    SessionBusy,
    StepLimit,
    StoreError,
    Stuck,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from effectagent.kernel import (
    Clock,
    TimedOut,
    attempt,
    fail,
    gather,
    intercept,
    service,
    sleep,
    timeout,
)
from effectagent.layers import budget, fallback
from effectagent.services import Compaction, Loop, Store
from effectagent.testing import (
    CutStream,
    FunctionModel,
    ScriptedModel,
    Stepper,
    Trace,
    call,
    delays,
    doubles,
)
from tests.support import Bench, echo, page


def nap(seconds: float):
    """Wait."""
    yield from sleep(seconds)
    return f"woke at {(yield from service(Clock).now()) % 1000:g}"


def test_a_tool_task():
    bench = Bench(call("echo", text="hi"), "It said hi.")
    answer = bench.ask().unwrap()
    assert (answer.text, answer.steps, answer.compactions) == ("It said hi.", 2, 0)
    assert [r.text for r in bench.results()] == ["hi"]
    assert len(bench.script.requests) == 2  # No title, nor any other call.


def test_the_loop_asks_is_overflow_then_prunes_creates_and_processes():
    bench, compaction = Bench("Done."), service(Compaction)
    stepper = Stepper(Agent().ask("Go.", session="s"), bench.interpreter, at=Compaction)
    assert stepper.call == compaction.is_overflow(bench.view())
    stepper.answer(True)
    assert stepper.call == compaction.prune("s")
    stepper.proceed()
    stepper.answer(True)
    assert stepper.call == compaction.create("s", auto=True)
    stepper.proceed()
    assert stepper.call == compaction.process("s")
    stepper.answer("stop")
    assert "stopped the run" in str(stepper.result.failure())


def test_a_refusal_creates_an_overflow_marker():
    trace = Trace()
    bench = Bench(call("page", n=1), ContextOverflow("too long"), "Done.", layers=[trace.layer()])
    assert bench.ask().unwrap().compactions == 1
    assert service(Compaction).create("s", auto=True, overflow=True) in trace


def test_any_process_can_take_the_next_step():
    bench = Bench(call("echo", text="a"), "Done.")
    agent = Agent(tools=[echo])
    stepper = Stepper(agent.ask("Go.", session="s"), bench.interpreter, at=Loop)
    stepper.proceed()
    step = service(Loop).step("s")
    assert [bench.run(step, agent.layer) for _ in range(2)] == [Success(Continue())] * 2
    assert bench.run(step, agent.layer).unwrap().answer.text == "Done."


def test_a_session_has_many_turns():
    bench = Bench("One.", "Two.")
    bench.ask("First?")
    assert bench.ask("Second?").unwrap().steps == 1
    assert [m.text for m in bench.requests()[-1].messages] == ["First?", "One.", "Second?"]
    assert bench.run(bench.agent.resume("s")).unwrap().text == "Two."


def test_no_error_of_a_call_ends_the_run_or_touches_its_siblings():
    def boom() -> str:
        raise RuntimeError("no flour")

    calls = [
        call("nope"),
        call("echo", txt="a"),
        call("boom"),
        call("slow", seconds=9),
        call("quit"),
        ToolCall("x", "echo", '{"text": "a'),
        ToolCall("y", "echo", "[1]"),
        ToolCall("z", "a b\n", "{}"),
        call("nap", seconds=5),
    ]
    bench = Bench(calls, "Done.")
    tools = [
        echo,
        boom,
        nap,
        tool(nap, name="slow", timeout=1),
        tool(lambda: sys.exit(3), name="quit"),
    ]
    assert bench.ask(tools=tools).unwrap().text == "Done."
    expected = ["Your tools: ", "`txt`", "no flour", "timed out", "SystemExit", "not valid JSON"]
    expected += ["not a JSON object", "no tool named", "woke"]
    for result, text in zip(bench.results(), expected, strict=True):
        assert text in result.text and result.is_error == (text != "woke")
    assert bench.model.refusals == []


def test_calls_run_together_unless_a_tool_forbids_it():
    calls = [call(name, seconds=1) for name in ("nap", "nap", "alone", "alone", "nap")]
    bench = Bench(calls, "Done.")
    bench.ask(tools=[nap, tool(nap, name="alone", concurrent=False)])
    assert [r.text.split()[-1] for r in bench.results()] == ["601", "601", "602", "603", "604"]


def test_results_are_stored_as_they_end_and_sent_in_the_order_of_the_calls():
    bench = Bench([call("nap", seconds=2), call("nap", seconds=1)], "Done.")
    bench.ask(tools=[nap])
    assert [e.key for e in bench.log() if hasattr(e, "result")] == ["1.2", "1.1"]
    assert [r.text for r in bench.results()] == ["woke at 602", "woke at 601"]


def test_no_call_of_a_reply_cut_by_the_output_limit_is_run():
    calls = (call("echo", text="whole"), ToolCall("b", "echo", '{"text": "cu'))
    bench = Bench(Reply(AssistantMessage("", calls), finish="length"), "Done.")
    bench.ask()
    whole, cut = bench.results()
    assert whole.is_error and cut.is_error and "output limit" in cut.text
    assert json.loads(bench.requests()[-1].messages[1].calls[1].arguments) == {}


def test_call_ids_are_kept_if_sound_and_replaced_if_not():
    def calls(*ids):
        return [ToolCall(id, "echo", json.dumps({"text": id})) for id in ids]

    bench = Bench(calls("ok", "Shell:58", "ok", "call_2_1"), calls("ok"), "Done.")
    bench.ask()
    ids = [result.call_id for result in bench.results()]
    assert ids[0] == "ok" and len(set(ids)) == 5 and bench.model.refusals == []


def test_an_empty_reply_is_not_an_answer():
    assert Bench("", " \n", "Here.").ask().unwrap().text == "Here."
    assert isinstance(Bench("", "", "").ask().failure(), Stuck)


def test_empty_and_broken_text_is_made_sendable():
    bench = Bench([call("echo", text=""), call("odd")], "Done \ud800.")
    odd = tool(lambda: "a\udcffb\0", name="odd")
    assert bench.ask(tools=[echo, odd]).unwrap().text == "Done \ufffd."
    assert [r.text for r in bench.results()] == ["(no text)", "a\ufffdb\0"]


def test_the_step_limit_is_hard_and_the_run_can_go_on():
    ran = []
    lines = [call("mark", n=n) for n in range(2)]
    bench = Bench(*lines, ["Half done.", call("mark", n=9)], "All done.")
    error = bench.ask(tools=[tool(lambda n: ran.append(n), name="mark")], max_steps=2).failure()
    assert isinstance(error, StepLimit) and (error.text, error.session) == ("Half done.", "s")
    first, _, last = bench.requests()
    assert ran == [0, 1] and not last.allow_calls and last.tools == first.tools
    assert bench.run(bench.agent.resume("s")).unwrap().text == "All done."
    assert bench.model.refusals == []


def test_the_default_limit_is_500_and_zero_is_none():
    def model(request):
        return (
            "Done."
            if len(request.messages) > 1200
            else call("echo", text=str(len(request.messages)))
        )

    for limit, steps in ((None, 501), (0, 601)):
        bench = Bench(model=FunctionModel(model))
        bench.model.complete = bench.script.complete  # Checking each request would be quadratic.
        bench.ask(max_steps=limit)
        assert bench.view().steps == steps


@pytest.mark.parametrize("cycle", [["a"], ["a", "b"], ["a", "b", "c"]])
def test_repeats_are_pointed_out_at_the_third_and_fatal_at_the_sixth(cycle):
    bench = Bench(*[call("echo", text=text) for text in cycle * 9])
    assert isinstance(bench.ask().failure(), Stuck)
    warned = ["repeating" in request.messages[-1].text for request in bench.requests()]
    assert warned.index(True) == 3 * len(cycle) and len(warned) == 6 * len(cycle)


def test_polling_and_changing_results_are_no_repeats():
    lines = [
        *[call("poll", text="a")] * 8,
        *[call("nap", seconds=1)] * 8,
        [call("echo", text="a")] * 8,
    ]
    bench = Bench(*lines, "Done.")
    assert bench.ask(tools=[echo, nap, tool(echo, name="poll", polling=True)]).unwrap()
    assert not any("repeating" in m.text for m in bench.requests()[-1].messages)


def test_transient_errors_are_retried_and_leave_nothing():
    limited = ModelError("slow down", "rate_limit", retry_after=9999)
    bench = Bench(ModelError("500", "server"), CutStream("Hal"), limited, "Whole.")
    assert bench.ask().unwrap().steps == 1
    assert [m.text for m in bench.view().history.messages] == ["Go.", "Whole."]
    first, second, capped = (event.seconds for event in bench.heard(Retrying))
    assert 0.25 <= first <= 0.5 <= second <= 1 and capped == 60


@pytest.mark.parametrize("seed", range(5))
def test_retries_outlast_a_throttle_of_a_minute(seed):
    bench = Bench(*[ModelError("slow down", "rate_limit")] * 5, "Whole.")
    assert bench.run(Agent().ask("Go."), seed=seed).unwrap().text == "Whole."
    assert 75 < sum(event.seconds for event in bench.heard(Retrying)) <= 135


@pytest.mark.parametrize(
    ("kind", "tries"), [("server", 6), ("auth", 1), ("quota", 1), ("invalid", 1)]
)
def test_retries_end(kind, tries):
    bench = Bench(*[ModelError("no", kind)] * tries, "Later.")
    assert bench.ask().failure() == ModelError("no", kind)
    assert bench.view().status == "failed"
    assert bench.run(bench.agent.resume("s")).unwrap().text == "Later."


def test_cancelling_keeps_what_finished_and_reruns_only_what_is_safe():
    bench = Bench(
        [call("nap", seconds=1), call("nap", seconds=9), call("safe", seconds=9)], "Done."
    )
    agent = Agent(tools=[nap, tool(nap, name="safe", repeatable=True)])
    assert bench.run(timeout(agent.ask("Go.", session="s"), 5)).failure() == TimedOut(5)
    assert bench.run(agent.resume("s")).unwrap().text == "Done."
    assert [r.text[:11] for r in bench.results()] == ["woke at 601", "Interrupted", "woke at 609"]


def test_a_new_prompt_closes_the_calls_that_a_stop_left_open():
    bench = Bench([call("nap", seconds=9), call("nap", seconds=1)], "Fine.")
    agent = Agent(tools=[tool(nap, concurrent=False)])
    bench.run(timeout(agent.ask("Go.", session="s"), 5))
    assert bench.run(agent.ask("Stop that.", session="s")).unwrap().text == "Fine."
    assert [r.text.split(":")[0] for r in bench.results()] == ["Interrupted", "Not finished"]


@pytest.mark.parametrize("moment", [0.5, 1.5, 3.5])
def test_a_message_sent_during_a_run_is_seen_by_the_next_step(moment):
    script = ScriptedModel(call("nap", seconds=2), "First.", "Second.")
    slow = FunctionModel(lambda request: sleep(1).bind(lambda _: script.complete(request)))
    bench, agent = Bench(model=slow), Agent(tools=[nap])
    sending = sleep(moment).bind(lambda _: agent.send("s", "Also this."))
    answer, _ = bench.run(gather([agent.ask("Go.", session="s"), sending])).unwrap()
    assert answer.text == ("Second." if moment > 3 else "First.")
    assert script.requests[-1].messages[-1] == UserMessage("Also this.")
    assert bench.model.refusals == []


def test_a_session_has_one_writer():
    bench, agent = Bench(call("nap", seconds=2), "Done."), Agent(tools=[nap])
    second = sleep(1).bind(lambda _: attempt(agent.ask("Me too.", session="s")))
    first, refused = bench.run(gather([agent.ask("Go.", session="s"), second])).unwrap()
    assert first.text == "Done." and isinstance(refused.failure(), SessionBusy)
    assert "Me too." not in [m.text for m in bench.view().history.messages]


def test_the_work_of_a_step_does_not_grow_with_the_history():
    def calls_in(steps):
        lines = iter([*(call("echo", text=str(n)) for n in range(steps)), "Done."])
        bench = Bench(model=FunctionModel(lambda _: next(lines), 10**9))
        bench.model.complete, bench.model.info = bench.script.complete, bench.script.info
        count = [0]
        sys.setprofile(lambda *_: count.append(count.pop() + 1))
        try:
            bench.ask(max_steps=0).unwrap()
        finally:
            sys.setprofile(None)
        return count[0]

    calls_in(1)
    small, medium, large = map(calls_in, (100, 200, 1100))
    assert (large - medium) / 900 < (medium - small) / 100 * 1.05


def test_a_budget_covers_subagents_and_summaries():
    def spent(line):
        return Reply(AssistantMessage("", (line,)), Usage(400, 100, cost=0.01))

    child = [spent(call("echo", text=str(n))) for n in range(9)]
    for limit in (budget(tokens=1400), budget(dollars=0.025)):
        bench = Bench(
            spent(call("task", prompt="Go.")), agents={"general-purpose": child}, layers=[limit]
        )
        assert isinstance(bench.ask(tools=[echo, "task"]).failure(), BudgetExceeded)
        assert len(bench.script.requests) == 3 and bench.view().usage.total == 1500
    bench = Bench(call("page", n=1), call("page", n=2), layers=[budget(dollars=1)])
    config = CompactionConfig(trigger_messages=3)
    assert "price is unknown" in str(bench.ask(compaction=config).failure())


def test_a_budget_holds_when_no_usage_is_reported():
    def calls_made(limit, *first):
        model = ScriptedModel(*first, *(call("page", n=n) for n in range(40)))
        result = run_pure(Agent(tools=[page]).ask("Go."), doubles(model).add(limit))
        assert isinstance(result.failure(), BudgetExceeded)
        return len(model.requests)

    priced = Reply(AssistantMessage("", (call("page", n=99),)), Usage(500, 0, cost=0.005))
    assert 2 < calls_made(budget(tokens=5000)) < 6
    assert 2 < calls_made(budget(dollars=0.05), priced) < 6
    assert calls_made(budget(dollars=1)) == 1


def test_fallback_tries_each_model_once_but_not_for_overflow():
    down = ModelError("no", "auth")
    bench = Bench(down, down, "From c.", layers=[fallback("b", "c")])
    assert bench.ask(model="a").unwrap().text == "From c."
    assert [request.model for request in bench.requests()] == ["a", "b", "c"]
    assert Bench(down, down, layers=[fallback("b")]).ask(model="a").failure() == down
    bench = Bench(ContextOverflow("long"), layers=[fallback("b")])
    assert bench.ask(compaction=False).failure() == ContextOverflow("long")


def test_a_wrap_up_with_no_text_is_withdrawn_on_resume():
    bench = Bench(call("echo", text="a"), call("echo", text="b"), "Done.")
    bench.ask(max_steps=1)
    bench.run(bench.agent.resume("s")).unwrap()
    assert bench.requests()[-1].messages[-1].text == "Go on with the task."


def test_send_and_resume_make_a_new_run():
    bench = Bench(*"abcd")
    bench.ask(max_steps=2)
    for _ in range(3):
        turn = bench.agent.send("s", "More.").bind(lambda _: bench.agent.resume("s"))
        assert bench.run(turn).unwrap().steps == 1


def test_a_rejected_picture_does_not_wedge_the_session():
    def model(request):
        return ModelError("bad image") if request.messages[0].images else "Fine."

    bench = Bench(model=FunctionModel(model))
    bench.run(Agent().ask("Look.", session="s", files=[Image("image/png", "AAAA")])).failure()
    assert bench.ask("Never mind.").unwrap().text == "Fine."
    assert bench.view().history[0].message.text.startswith("Look.\n[Its images were left out")


@pytest.mark.parametrize("said", ["Content Exists Risk", "against our content management policy"])
def test_filtered_text_does_not_wedge_the_session(said):
    def model(request):
        return ModelError(said) if "BAD" in str(request.messages) else "Fine."

    bench = Bench(model=FunctionModel(model))
    bench.ask("BAD").failure()
    assert bench.ask("Never mind.").unwrap().text == "Fine."


@pytest.mark.parametrize("said", ["content must be text", "Output blocked by content filtering"])
def test_other_rejections_keep_the_task(said):
    bench = Bench(ModelError(said), "Fine.")
    bench.ask("Bake.").failure()
    assert bench.ask("Go on.").unwrap() and bench.requests()[-1].messages[0].text == "Bake."


def test_a_failed_release_is_made_good_by_the_next_claim():
    failures = [fail(StoreError("locked"))]
    flaky = intercept(
        lambda c, go: failures.pop() if c.method == "release" and failures else go, Store
    )
    turns = gather([Agent().ask(text, session="s") for text in "ab"], limit=1)
    assert [a.text for a in Bench("One.", "Two.").run(turns, flaky).unwrap()] == ["One.", "Two."]


def test_a_message_needs_no_claim_however_the_run_ends():
    for seed in range(60):
        agent = Agent()
        sending = sleep(seed / 10).bind(lambda _, agent=agent: attempt(agent.send("s", "More.")))
        bench = Bench(*"abc")
        bench.ask()
        _, sent = bench.run(
            gather([agent.ask("Go.", session="s"), sending]), delays(), seed=seed
        ).unwrap()
        assert isinstance(sent, Success)


def test_only_a_text_with_a_lone_surrogate_is_copied_however_far_in_that_lies():
    text = "é😀" * 100_000
    assert ToolResult("c", "t", text).text is text
    assert ToolResult("c", "t", text + "\udcff").text == text + "\ufffd"
