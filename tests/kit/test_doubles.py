import pytest
from returns.result import Failure

from effectagent import Agent, run_pure, run_sync
from effectagent.domain import (
    AssistantMessage,
    ContextOverflow,
    ModelError,
    ModelRequest,
    ToolCall,
    ToolResult,
    UserMessage,
)
from effectagent.kernel import Clock, effect, service
from effectagent.services import Model
from effectagent.testing import (
    ManualClock,
    ScriptedModel,
    Stepper,
    StrictModel,
    Trace,
    call,
    doubles,
)
from tests.support import echo

USER, CALL = UserMessage("a"), AssistantMessage("", (ToolCall("1", "f"),))
RESULT = ToolResult("1", "f", "ok")


def test_a_script_that_runs_out_says_whose_and_on_what():
    model = ScriptedModel(call("task", prompt="Count."), agents={"general-purpose": []})
    with pytest.raises(AssertionError, match=r"subagent 'general-purpose' ran out.*Count\."):
        run_pure(Agent(tools=["task"]).ask("Go."), doubles(model))


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [CALL, RESULT],
        [USER, CALL],
        [USER, CALL, USER, RESULT],
        [USER, RESULT],
        [USER, CALL, RESULT, RESULT],
        [USER, CALL, RESULT, CALL, RESULT],
        [UserMessage(" ")],
        [USER, AssistantMessage("hi")],
        [USER, AssistantMessage("", (ToolCall("1", "f", "{"),)), RESULT],
    ],
)
def test_the_strict_model_refuses_invalid_histories(messages):
    error = run_pure(
        StrictModel(ScriptedModel()).complete(ModelRequest("", "", messages))
    ).failure()
    assert str(error).startswith("invalid request")


def test_the_strict_model_enforces_its_window():
    model = StrictModel(ScriptedModel("Fits."), 50)
    assert run_pure(model.complete(ModelRequest("", "", [USER, CALL, RESULT]))).unwrap().usage.input
    error = run_pure(model.complete(ModelRequest("", "word " * 99, [USER]))).failure()
    assert isinstance(error, ContextOverflow) and model.refusals == [error]


def test_a_stepper_stops_at_what_nothing_provides():
    @effect
    def windows():
        yield from service(Clock).sleep(5)
        return (
            (yield from service(Model).info("a")),
            (yield from service(Model).info("b")),
        )

    stepper = Stepper(windows())
    assert stepper.call == service(Model).info("a")
    stepper.answer(1)
    with pytest.raises(AssertionError, match=r"waits on Model.info\(model='b'\)"):
        _ = stepper.result
    stepper.fail(ModelError("no"))
    assert stepper.done and stepper.result == Failure(ModelError("no"))


def test_traces_of_equal_runs_are_equal_and_readable():
    def trace(text):
        found = Trace()
        interpreter = doubles(ScriptedModel(call("echo", text=text), "Done.")).add(
            found.layer(Model)
        )
        run_pure(Agent(tools=[echo]).ask("Go."), interpreter)
        return found

    assert trace("a") == trace("a") != trace("b")
    assert trace("a").names == ["Model.info", "Model.complete", "Model.complete"]
    assert str(trace("a")).startswith("   1 Model.info(model='')\n   2 Model.complete(request=")


def test_a_manual_clock_skips_waits_on_a_real_loop():
    clock, model = ManualClock(0), ScriptedModel(ModelError("429", "rate_limit", 50), "Hi.")
    assert run_sync(Agent().ask("Go."), doubles(model).provide(Clock, clock)).unwrap().text == "Hi."
    assert clock.time == 50


def test_the_plugin_gives_fixtures_and_an_opt_in_guard(pytester):
    pytester.makepyfile(
        """
        import pytest
        from effectagent import Agent
        from effectagent.testing import ScriptedModel

        def test_double(run_with, effect_trace):
            assert run_with(Agent().ask("Hi."), ScriptedModel("Yo.")).unwrap().text == "Yo."
            assert "Model.complete" in effect_trace.names

        def test_real():
            assert "unknown provider" in str(Agent("nobody/x").run_sync("Hi.").failure())

        @pytest.mark.real_model
        def test_marked():
            test_real()
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=3)
    guarded = pytester.runpytest_subprocess("--no-real-models")
    guarded.assert_outcomes(passed=2, failed=1)
    guarded.stdout.fnmatch_lines(["*called the real model 'nobody/x'*"])
