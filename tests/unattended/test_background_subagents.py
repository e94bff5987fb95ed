"""`task(background=true)`, in virtual time."""

from collections import Counter

import anyio
import pytest

from effectagent import CompactionConfig, ask, deny, open_runtime, run_pure
from effectagent.backends.runtimes.simulation import EPOCH, Simulation
from effectagent.domain import (
    BudgetExceeded,
    JobFinished,
    JobStarted,
    ModelError,
    Paused,
    RunEnded,
    ToolFinished,
)
from effectagent.domain.log import Prompted, Reaped
from effectagent.features.jobs.board import MAX_JOBS
from effectagent.features.jobs.services import Jobs
from effectagent.kernel import (
    Clock,
    TimedOut,
    attempt,
    effect,
    gather,
    intercept,
    service,
    sleep,
    timeout,
)
from effectagent.kernel.calls import Scheduler
from effectagent.layers import approvals, budget, on_event
from effectagent.services import Sessions, Store
from effectagent.testing import call, crash_everywhere, delays, doubles, simulate
from effectagent.testing.faults import cancellation, failed_writes, rate_limits
from tests.unattended.plans import NOTICE, behind, following, job, team

PAUSE = approvals(lambda _: "pause")
DEPLOY = call("deploy")


def nap(seconds):
    return call("nap", seconds=seconds)


class Office:
    def __init__(self, agent=None, **plans):
        self.agent, self.requests, self.events = agent or team(), [], []
        self.world = doubles(following(self.requests, **plans)).add(on_event(self.events.append))

    def run(self, work, *layers, seed=None):
        """The outcome. `took` is its virtual time."""

        def timed():
            outcome = yield from attempt(work)
            self.took = (yield from service(Clock).now()) - EPOCH
            return outcome

        return run_pure(effect(timed)(), self.world.add(*layers), seed=seed).unwrap()

    @property
    def asking(self):
        return self.agent.ask("main", session="s")

    def view(self, session="s"):
        return self.run(service(Sessions).view(session)).unwrap()

    def heard(self, kind, depth=0):
        return [e for e in self.events if isinstance(e, kind) and e.source.depth == depth]

    def results(self):
        return [event.result.text for event in self.heard(ToolFinished)]


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_the_parent_works_meanwhile_and_its_run_waits_for_the_child(seed):
    office = Office(main=[behind("slow"), nap(20)], slow=[nap(30)])
    answer = office.run(office.asking, seed=seed).unwrap()
    assert office.took == 30 and answer.steps == 4
    assert "Finished slow." in answer.text and "[task_id: t1.1]" in answer.text
    assert office.results()[0].startswith("Started job t1.1.")
    assert [event.answer for event in office.heard(RunEnded)] == [answer]
    (started,), (finished,) = office.heard(JobStarted), office.heard(JobFinished)
    assert (started.id, started.agent, finished.status) == ("t1.1", "helper", "done")
    assert answer.usage.total == office.view().spent.total + office.view("s/t1.1").spent.total
    entries = [record.entry for record in office.run(service(Store).read("s")).unwrap()]
    assert [type(e) for e in entries if isinstance(e, Prompted | Reaped)] == [Prompted, Reaped]
    history = office.run(office.agent.history("s")).unwrap()
    assert not any(said.message.text.startswith(NOTICE) for said in history)


def test_job_reads_waits_and_lists_and_what_it_has_told_is_not_told_again():
    steps = [behind("slow"), job(""), job("t1.1", "wait", timeout=5), job("t1.1", "wait")]
    office = Office(main=[*steps, job("t1.1"), job("t9.9"), job("")], slow=[nap(30)])
    assert office.run(office.asking).unwrap().text == "Finished main."
    _, listed, early, waited, again, unknown, none = office.results()
    assert "t1.1 (the subagent helper: slow)" in listed and none == "No job is running."
    assert "still running, after 1 steps" in early and "You have no job 't9.9'" in unknown
    assert waited == again == "Finished slow.\n[Job t1.1 has finished.]\n\n[task_id: t1.1]"


def test_a_child_is_busy_until_it_is_stopped_and_can_then_be_continued():
    more = behind("more", task_id="t1.1")
    steps = [behind("slow"), nap(1), more, job("t1.1", "stop"), more]
    office = Office(main=steps, slow=[nap(500)])
    answer = office.run(office.asking).unwrap()
    assert "is busy" in office.results()[2] and "was stopped" in office.results()[3]
    assert office.took == 1 and "t5.1" in answer.text and "has finished" in answer.text
    assert [event.status for event in office.heard(JobFinished)] == ["stopped", "done"]


def test_a_childs_failure_is_news_and_its_bug_ends_the_run():
    office = Office(main=[behind("poor")], poor=[ModelError("no credit", "quota")])
    assert "failed: no credit" in office.run(office.asking).unwrap().text
    office = Office(main=[behind("buggy")], buggy=[5])
    with pytest.raises(TypeError):
        office.run(office.asking)


def test_subagents_past_the_concurrency_wait_and_jobs_past_the_limit_are_refused():
    office = Office(team(concurrency=8), main=[[behind("slow")] * (MAX_JOBS + 1)], slow=[nap(10)])
    answer = office.run(office.asking, seed=1).unwrap()
    assert answer.text.count("Finished slow.") == MAX_JOBS and office.took == 20
    assert sum(f"{MAX_JOBS} jobs running already" in text for text in office.results()) == 1


def test_a_long_answer_is_cut_in_its_notice_and_job_gives_it_whole():
    long = "word " * 4000
    office = Office(main=[behind("wordy"), nap(1), job("t1.1")], wordy=[long])
    answer = office.run(office.asking).unwrap()
    assert long not in answer.text and 'Read the rest with job(id="t1.1")' in answer.text
    assert office.results()[-1].startswith(long)


@pytest.mark.parametrize("rest", [[], [job("t1.1", "wait")], [nap(1), DEPLOY]])
def test_a_childs_question_pauses_the_run_once_the_other_children_have_ended(rest):
    plans = {"main": [[behind("asker"), behind("slow")], *rest], "asker": [DEPLOY]}
    office = Office(team(permissions=[ask("deploy")]), slow=[nap(30)], **plans)
    paused = office.run(office.asking, PAUSE).failure()
    assert isinstance(paused, Paused) and office.took == 30
    assert office.view("s/t1.2").answer == "Finished slow."
    assert len(paused.questions) == 1 + (DEPLOY in rest)
    assert set(office.run(office.agent.questions("s")).unwrap()) == set(paused.questions)
    assert office.run(office.agent.resume("s"), PAUSE).failure().questions == paused.questions
    for question in paused.questions:
        office.run(office.agent.decide(question, "once")).unwrap()
    assert office.run(office.agent.resume("s"), PAUSE).unwrap().text.startswith("Finished main.")
    assert [e.result.text for e in office.heard(ToolFinished, 1)].count("Deployed.") == 1
    assert not office.view().jobs


def test_an_answer_and_a_message_reach_a_run_that_is_waiting():
    plans = {"main": [[behind("asker"), behind("slow")]], "asker": [DEPLOY], "slow": [nap(30)]}
    office = Office(team(permissions=[ask("deploy")]), **plans)

    def person():
        yield from sleep(5)
        (question,) = yield from office.agent.questions("s")
        yield from office.agent.decide(question, "once")
        yield from sleep(5)
        assert (yield from office.agent.send("s", "Hello?"))
        yield from sleep(2)
        return [request.messages[-1].text for request in office.requests]

    answer, last_sent = office.run(gather([office.asking, effect(person)()]), PAUSE).unwrap()
    assert "Deployed." in last_sent and last_sent[-1] == "Hello?"
    assert "Finished slow." in answer.text


def test_cancelling_the_run_cancels_the_child_and_resuming_goes_on_under_todays_rules():
    office = Office(main=[behind("slow")], slow=[nap(30), DEPLOY])
    cut = attempt(timeout(office.asking, 5)).bind(lambda why: sleep(100).map(lambda _: why))
    assert isinstance(office.run(cut).unwrap().failure(), TimedOut)
    assert office.view("s/t1.1").steps == 1
    stricter = team(permissions=[deny("deploy")])
    assert "Finished slow." in office.run(stricter.resume("s")).unwrap().text
    interrupted, denied = (event.result.text for event in office.heard(ToolFinished, 1))
    assert interrupted.startswith("Interrupted") and denied.startswith("Permission denied")


def test_a_new_prompt_closes_the_subagents_of_a_run_that_was_cut_short():
    office = Office(main=[behind("slow")], slow=[nap(30), DEPLOY])
    office.run(timeout(office.asking, 5))
    answer = office.run(office.agent.ask("other", session="s")).unwrap()
    assert "the user sent a new message first" in answer.text
    assert office.view("s/t1.1").steps == 1 and not office.view().jobs


def test_a_budget_stops_background_children_too():
    office = Office(main=[behind("long")], long=[nap(n) for n in range(1, 50)])
    assert isinstance(office.run(office.asking, budget(tokens=3000)).failure(), BudgetExceeded)
    assert isinstance(office.view("s/t1.1").failure, BudgetExceeded)


def test_a_running_job_is_listed_after_a_summary():
    agent = team(compaction=CompactionConfig(trigger_messages=8, keep_messages=2))
    office = Office(agent, main=[behind("slow"), *map(nap, range(1, 7))], slow=[nap(500)])
    assert office.run(office.asking).unwrap().compactions
    summary = next(r.messages[0].text for r in office.requests if "summary" in r.messages[0].text)
    assert "- t1.1 (the subagent helper: slow)" in summary


def test_a_run_with_no_jobs_makes_one_call_for_them_and_none_in_a_step():
    office, calls = Office(main=[nap(1), nap(2)]), []
    office.run(office.asking, intercept(lambda c, go: calls.append(c.method) or go, Jobs)).unwrap()
    assert calls == ["release"]


def test_on_a_scheduler_that_cannot_spawn_a_subagent_still_does_its_work(monkeypatch):
    monkeypatch.delattr(Simulation, "spawn")
    assert hasattr(Scheduler, "spawn")
    office = Office(main=[behind("slow"), nap(20)], slow=[nap(30)])
    assert "Finished slow." in office.run(office.asking).unwrap().text
    assert office.took == 50


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_reader_gets_each_event_once_from_any_cursor(backend):
    office = Office(main=[behind("slow"), nap(0.01)], slow=[nap(0.02), nap(0.01)])

    def place(event):
        return type(event), event.source, event.position

    async def main():
        async with open_runtime(office.world) as runtime:
            (await runtime.start(office.asking)).unwrap()
            followed = [event async for event in runtime.events("s") if event.position]
            for at, event in enumerate(followed):
                later = [e async for e in runtime.events("s", after=event.cursor)]
                assert Counter(map(place, later)) == Counter(map(place, followed[at + 1 :]))
            return followed

    followed = anyio.run(main, backend=backend)
    assert len(followed) == sum(bool(event.position) for event in office.events)
    kinds = [(type(e), e.source.depth) for e in followed]
    assert kinds.index((RunEnded, 1)) < kinds.index((JobFinished, 0))
    assert kinds[-1] == (RunEnded, 0)


def crowd():
    first = [behind("asker"), behind("slow")]
    plans = {"asker": [DEPLOY], "slow": [nap(0.5), behind("leaf")]}
    return doubles(following(main=[first, job("t1.1", "wait")], **plans))


def test_background_subagents_come_through_every_fault():
    agent = team(permissions=[ask("deploy")], max_depth=2)
    faults = [rate_limits(0.2), failed_writes(0.03), delays(1), cancellation(20)]
    for outcome in simulate(
        agent,
        "main",
        lambda: crowd().add(PAUSE),
        seeds=range(12),
        faults=faults,
        crashes=True,
        rewind=True,
        decide=lambda _: "once",
    ):
        assert "Finished leaf." in outcome.unwrap().text


@pytest.mark.slow
def test_a_background_subagent_goes_on_after_a_crash_at_any_call():
    def world():
        return doubles(following(main=[behind("child")], child=[DEPLOY]))

    for outcome in crash_everywhere(team(), "main", world):
        assert outcome.unwrap().text.count("Finished child.") == 1


@pytest.mark.parametrize("second", ["stop", "wait", "read"])
def test_a_stop_beside_another_call_on_that_job_works_in_every_order(second):
    for seed in range(40):
        both = [job("t1.1", second), job("t1.1", "stop")][:: 1 if seed % 2 else -1]
        office = Office(main=[behind("child"), both], child=[nap(1), nap(1000)])
        assert office.run(office.asking, seed=seed).unwrap().text == "Finished main."
        stopped = [text for text in office.results() if "was stopped" in text]
        assert len(stopped) >= 2 - (second == "read") and office.took < 10, (seed, office.results())
