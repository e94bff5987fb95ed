"""What a rewind does to the log, the view and their readers, in the simulation."""

import pytest
from attrs import evolve

from effectagent import Agent, allow, ask, deny
from effectagent.domain import (
    AssistantMessage,
    CompactionConfig,
    Reply,
    RunEnded,
    SessionBusy,
    SessionRewound,
    StoreError,
    Usage,
)
from effectagent.domain.log import Rewound
from effectagent.kernel import service
from effectagent.layers import approvals
from effectagent.services import Sessions
from effectagent.testing import (
    MemoryFiles,
    ScriptedModel,
    call,
    cancellation,
    crash_everywhere,
    delays,
    doubles,
    failed_writes,
    rewinds,
    simulate,
)
from tests.support import Bench


def task(prompt, **more):
    return call("task", description="d", agent="general-purpose", prompt=prompt, **more)


def texts(request):
    return [message.text for message in request.messages]


def test_the_whole_view_comes_back_but_not_what_was_spent():
    paid = Reply(AssistantMessage("Two."), usage=Usage(100, 10, cost=0.5))
    bench = Bench("One.", call("todo", items=[]), paid, "Three.")
    bench.ask("First.", tools=["todo"])
    first = bench.view()
    bench.ask("Second.", tools=["todo"])
    second, log = bench.view(), bench.log()

    def as_now(view):
        now = bench.view()
        kept = ("length", "replies", "spent", "unreported", "rewound", "briefed")
        return evolve(view, **{name: getattr(now, name) for name in kept})

    assert bench.run(bench.agent.rewind("s", 2)).unwrap().prompt == "Second."
    assert bench.view() == as_now(first) and bench.view().spent == second.spent
    bench.run(bench.agent.redo("s")).unwrap()
    assert bench.view() == as_now(second) and not bench.view().rewound
    assert bench.log()[: len(log)] == log
    assert [event.to for event in bench.heard(SessionRewound)] == [first.length, second.length]
    assert len(bench.heard(RunEnded)) == 2


def test_it_works_across_compactions_and_recall_does_not_bring_turns_back():
    reading = [call("page", n=n, size=300) for n in range(6)]
    recalls = [
        call("recall", query="zebra"),
        call("recall", id="a9"),
        call("recall", query="Page 0"),
    ]
    bench = Bench(
        *reading,
        "One.",
        *reading[1:2],
        call("echo", text="zebra"),
        *reading[2:],
        "Two.",
        *recalls,
        "Three.",
    )
    summarising = CompactionConfig(trigger_messages=8, keep_messages=2)
    bench.ask("First.", compaction=summarising)
    first = bench.view()
    bench.ask("Second, about a zebra.", compaction=summarising)
    assert first.compactions and bench.view().compactions
    bench.run(bench.agent.rewind("s", 2)).unwrap()
    assert (bench.view().history, bench.view().summary) == (first.history, first.summary)
    bench.ask("Third.", compaction=summarising)
    found = [e.result.text for e in bench.log()[-20:] if getattr(e, "result", None)][-3:]
    assert found[0].startswith("Nothing") and "No entry" in found[1] and "Page 0." in found[2]
    assert "zebra" not in "".join(texts(bench.requests()[-1]))


def test_undos_and_redos_nest_and_a_new_turn_ends_them():
    bench = Bench("1", "2", "3", "4")
    for prompt in "abc":
        bench.ask(prompt)
    undo, redo = bench.agent.rewind("s"), bench.agent.redo("s")
    moves = [undo, undo, redo, undo, undo, redo, redo, redo, undo]
    assert [bench.run(move).unwrap().turns for move in moves] == [2, 1, 2, 1, 0, 1, 2, 3, 2]
    bench.ask("d")
    assert texts(bench.requests()[-1]) == ["a", "1", "b", "2", "d"]
    assert "no rewind to take back" in str(bench.run(redo).failure())


def test_with_every_turn_gone_there_is_nothing_to_resume_or_undo_and_the_rules_stay():
    bench = Bench("1", "2")
    bench.ask("a")
    bench.ask("b", permissions=[deny("echo")])
    bench.run(bench.agent.rewind("s", 1)).unwrap()
    assert deny("echo") in bench.view().profile.rules[0]
    assert "no turn" in str(bench.run(bench.agent.rewind("s")).failure())
    assert bench.run(bench.agent.resume("s")).failure() and len(bench.requests()) == 2


def test_a_subagent_forgets_the_work_of_rewound_turns():
    again = [task(prompt, task_id="t1.1") for prompt in ("Second job.", "Third job.")]
    script = task("First job."), "1", again[0], "2", again[1], "3"
    bench = Bench(*script, agents={"general-purpose": ["A", "B", "C"]})
    bench.ask("a", tools=["task"])
    bench.ask("b", tools=["task"])
    for move, answer in (
        (bench.agent.rewind, "A"),
        (bench.agent.redo, "B"),
        (bench.agent.rewind, "A"),
    ):
        bench.run(move("s")).unwrap()
        assert bench.view("s/t1.1").answer == answer
    bench.ask("c", tools=["task"])
    assert texts(bench.requests(agent="general-purpose")[-1]) == ["First job.", "A", "Third job."]
    assert "use its root" in str(bench.run(bench.agent.rewind("s/t1.1")).failure())


def test_a_rewind_withdraws_a_question_and_a_redo_asks_it_again():
    bench = Bench(call("echo", text="x"), "Done.", layers=[approvals(lambda _: "pause")])
    [question] = bench.ask(permissions=[ask("echo")]).failure().questions
    bench.run(bench.agent.rewind("s")).unwrap()
    assert bench.run(bench.agent.questions("s")).unwrap() == []
    bench.run(bench.agent.redo("s")).unwrap()
    bench.run(bench.agent.decide(question, "once")).unwrap()
    assert bench.run(bench.agent.resume("s")).unwrap().text == "Done."


def test_a_session_that_is_running_cannot_be_rewound():
    bench = Bench("1")
    bench.ask()
    bench.run(service(Sessions).claim("s")).unwrap()
    assert isinstance(bench.run(bench.agent.rewind("s")).failure(), SessionBusy)
    by_hand = service(Sessions).append("s", {"mine": Rewound(0)})
    assert isinstance(bench.run(by_hand).failure(), StoreError)


WRITER = Agent(tools=["write"], subagents=[Agent(name="other")], permissions=[allow("edit")])


def world():
    def write(path):
        return call("write", path=path, content="new")

    both = [task("Go."), call("task", description="d", agent="other", prompt="Go.")]
    children = {"general-purpose": [write("a"), "A"], "other": [write("new/b"), "B"]}
    return doubles(ScriptedModel(both, "Done.", agents=children), files={"a": "old", "c": "mine"})


def test_a_crash_anywhere_in_a_run_its_rewind_or_its_redo_loses_nothing():
    worlds = []

    def scribble() -> None:
        """Change two files."""
        worlds[-1].contents.update(dict.fromkeys(worlds[-1].contents, b"new"))

    def small():
        worlds.append(MemoryFiles({"a": "old", "b": "old"}))
        return doubles(ScriptedModel(call("scribble"), "Done."), files=worlds[-1])

    outcomes = crash_everywhere(Agent(tools=[scribble]), "Go.", small, rewind=True)
    assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}


def test_parallel_subagents_are_rewound_through_faults_and_crashes():
    faults = [delays(), failed_writes(0.03), cancellation(30)]
    outcomes = simulate(
        WRITER, "Go.", world, seeds=range(10), faults=faults, crashes=True, rewind=True
    )
    assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}


def test_the_simulation_notices_a_rewind_that_restores_nothing(monkeypatch):
    monkeypatch.setattr(rewinds.MemoryCheckpoints, "restore", lambda *_: None)
    with pytest.raises(AssertionError, match="left something behind"):
        simulate(WRITER, "Go.", world, seeds=[0], rewind=True)
