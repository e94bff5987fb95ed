"""Lasting events follow from the log, so a listener and a later reader hear the same."""

from effectagent import Agent, CompactionConfig, ask
from effectagent.core.session.events import events_of
from effectagent.core.session.fold import apply
from effectagent.domain import (
    ModelError,
    QuestionAsked,
    RunEnded,
    RunPaused,
    ToolFinished,
    ToolStarted,
    View,
)
from effectagent.kernel import service
from effectagent.layers import approvals
from effectagent.services import Sessions, Store
from effectagent.testing import call, delays
from tests.support import Bench, echo, page


def from_the_log(bench, session):
    view, events = View(bench.view(session).info), []
    for record in bench.run(service(Store).read(session)).unwrap():
        before, view = view, apply(view, record)
        events += events_of(before, record, view)
    return events


def test_a_listener_hears_what_the_log_gives_with_the_same_positions():
    steps = [[call("page", n=n), call("page", n=-n), call("nope")] for n in range(8)]
    bench = Bench(*steps, "Done.", window=4096)
    agent = Agent(tools=[page], compaction=CompactionConfig(trigger_messages=14))
    answer = bench.run(agent.ask("Go.", session="s"), delays(), seed=3).unwrap()
    heard = sorted((e for e in bench.events if e.position), key=lambda event: event.position)
    read = from_the_log(bench, "s")
    assert heard == read and [e.position for e in heard] == [e.position for e in read]
    assert {"Pruned", "Compacted"} <= {type(event).__name__ for event in read}
    assert (len(bench.heard(ToolStarted)), len(bench.heard(ToolFinished))) == (16, 24)
    assert bench.events[-1] == RunEnded(bench.view().source, answer)


def test_a_subagents_question_pauses_it_and_its_parent_and_both_end():
    child = [call("echo", text="a"), "Did."]
    bench = Bench(call("task", prompt="Do."), "Done.", agents={"general-purpose": child})
    agent = Agent(tools=[echo, "task"], permissions=[ask("echo")])
    paused = bench.run(agent.ask("Go.", session="s"), approvals(lambda _: "pause")).failure()
    assert [event.question for event in bench.heard(QuestionAsked)] == list(paused.questions)
    pauses = [(event.source.depth, event.questions) for event in bench.heard(RunPaused)]
    assert pauses == [(1, paused.questions), (0, paused.questions)]

    copy = bench.run(service(Sessions).fork("s")).unwrap()
    assert from_the_log(bench, copy)[-1].questions[0].session == f"{copy}/t1.1"

    bench.run(agent.decide(paused.questions[0], "once")).unwrap()
    bench.run(agent.resume("s")).unwrap()
    assert [event.answer.text for event in bench.heard(RunEnded)] == ["Did.", "Done."]
    assert [event.call.name for event in bench.heard(ToolStarted)] == ["task", "echo"]


def test_a_failure_ends_the_run_too():
    bench = Bench(ModelError("bad key", "auth"))
    error = bench.ask().failure()
    assert [(event.answer, event.error) for event in bench.heard(RunEnded)] == [(None, error)]
