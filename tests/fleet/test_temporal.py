"""Real workers, in processes of their own, on real Temporal and Postgres."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import anyio
import pytest
from temporalio.client import WorkflowHandle, WorkflowQueryFailedError
from temporalio.worker import Replayer

from effectagent import allow, defaults, open_runtime, run, run_sync
from effectagent.backends.temporal.workflow import SessionWorkflow
from effectagent.domain import (
    ModelError,
    Paused,
    SessionBusy,
    StepLimit,
    TextDelta,
    ToolFinished,
    Warned,
)
from effectagent.kernel import around, gather, timeout
from effectagent.layers import approvals, on_event
from effectagent.services import Sessions
from tests.fleet.world import MODEL, Fleet, make_agent
from tests.servers import until

pytestmark = [pytest.mark.temporal, pytest.mark.postgres, pytest.mark.slow]
PAUSE = approvals(lambda question: "pause")


@pytest.fixture(scope="module")
def standing(temporal_server, postgres, tmp_path_factory):
    with Fleet(temporal_server, postgres.database(), tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start()
        yield fleet


@pytest.fixture
def fleet(standing):
    """One worker, which tests share and leave alive."""
    (standing.folder / "ledger").write_text("")
    (standing.folder / "open").unlink(missing_ok=True)
    return standing


@pytest.fixture
def fragile(temporal_server, postgres, tmp_path):
    """No workers yet, and little patience with them."""
    with Fleet(temporal_server, postgres.database(), tmp_path, lost_after=5) as fleet:
        yield fleet


@asynccontextmanager
async def meanwhile(fleet, program, *layers):
    running = asyncio.create_task(run(program, fleet.client.add(*layers)))
    try:
        yield running
    finally:
        running.cancel()
        await asyncio.wait([running])


def replayed(fleet, *sessions):
    async def replay():
        histories = [history for id in sessions for history in await fleet.histories(id)]
        replayer = Replayer(workflows=[SessionWorkflow])
        for history in histories:
            await replayer.replay_workflow(history)
            events = b"".join(event.SerializeToString() for event in history.events)
            assert b"private text" not in events and b"Finished" not in events
        return histories

    return anyio.run(replay)


def test_a_run_gives_what_it_would_in_one_process(fleet, tmp_path):
    events = []
    answer = fleet.run(fleet.agent.ask("busy", session="same"), on_event(events.append)).unwrap()
    local = make_agent(tmp_path).ask("busy", session="same")
    assert answer == run_sync(local, defaults().add(MODEL)).unwrap()
    assert answer.compactions and {row[3] for row in fleet.ran()} == set(fleet.workers)
    assert sum(isinstance(event, ToolFinished) for event in events) == 15
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Finished busy."]
    assert len(replayed(fleet, *fleet.logs("same"))) == 3
    assert fleet.run(fleet.agent.resume("same")).unwrap() == answer
    assert fleet.run(fleet.agent.ask("short", session="same")).unwrap().text == "Finished short."


def test_failures_are_typed_and_not_retried_by_temporal(fleet):
    error = fleet.run(fleet.agent.ask("refused", session="refused")).failure()
    assert (error, error.session) == (ModelError("no credit", "quota"), "refused")
    bug = fleet.run(fleet.agent.ask("buggy")).failure()
    assert "KeyError" in bug.message and "a-secret" not in bug.message
    limited = make_agent(fleet.folder, max_steps=1).ask("twenty")
    assert isinstance(fleet.run(limited).failure(), StepLimit)
    parent = fleet.run(fleet.agent.ask("failing children")).unwrap().session
    results = sorted(result.text for result in fleet.logs(parent)[parent][1])
    assert "KeyError" in results[0] and "no credit" in results[1]


def test_a_long_session_has_short_histories(fleet):
    agent = make_agent(fleet.folder, compaction=None, context_window=16_000)
    answer = fleet.run(agent.ask("long", session="long")).unwrap()
    assert answer.steps == 2000 and len(fleet.ran("mark")) == 1999
    histories = replayed(fleet, "long")
    assert len(histories) > 1
    assert all(len(history.events) < 250 for history in histories)
    assert all(sum(event.ByteSize() for event in h.events) < 50_000 for h in histories)


def test_the_clients_approval_answers_at_any_depth(fleet):
    asked = []
    agent = make_agent(fleet.folder, max_depth=2)
    always = approvals(lambda question: asked.append(question) or "always")
    session = fleet.run(agent.ask("deep"), always).unwrap().session
    assert len(asked) == 1 and len(fleet.ran("deploy")) == 3
    assert len(fleet.logs(session)) == 5
    fleet.run(agent.ask("asking")).unwrap()  # With nobody to ask, the answer is no.
    assert len(fleet.ran("deploy")) == 3


def test_a_pause_ends_by_a_new_rule_or_a_new_prompt(fleet):
    first, second = (fleet.run(fleet.agent.ask("asking"), PAUSE).failure() for _ in range(2))
    assert fleet.run(fleet.agent.resume(first.session), PAUSE).failure() == first
    allowing = make_agent(fleet.folder, permissions=[allow("deploy")])
    assert fleet.run(allowing.resume(first.session), PAUSE).unwrap().text == "Finished asking."
    again = fleet.run(fleet.agent.ask("More.", session=second.session), PAUSE).failure()
    assert again.questions[0].key != second.questions[0].key
    assert [row[1] for row in fleet.ran("deploy")] == [first.session]


def test_deleting_a_paused_session_ends_its_workflow(fleet):
    fleet.run(fleet.agent.ask("asking", session="gone", owner="ann"), PAUSE).failure()
    fleet.run(fleet.agent.delete("gone", owner="ann")).unwrap()
    assert anyio.run(fleet.status, "gone") == "TERMINATED"
    assert fleet.run(fleet.agent.ask("short", session="gone", owner="bob")).unwrap()


def test_a_running_session_takes_messages_and_watchers_but_no_second_run(fleet):
    async def scenario():
        async with (
            meanwhile(fleet, fleet.agent.ask("holders", session="open")) as running,
            open_runtime(fleet.client) as other,
        ):
            await fleet.seen("hold", 3)
            assert isinstance((await other.run(fleet.agent.delete("open"))).failure(), SessionBusy)
            for change in (fleet.agent.rewind("open"), fleet.agent.compact("open")):
                assert isinstance((await other.run(change)).failure(), SessionBusy)
            second = await other.run(fleet.agent.ask("short", session="open"))
            assert isinstance(second.failure(), SessionBusy)
            (await other.run(fleet.agent.send("open", "And this."))).unwrap()
            async with meanwhile(fleet, fleet.agent.resume("open")) as watching:
                fleet.open_gate()
                assert await watching == await running
            assert running.result().unwrap().text == "Finished holders. And this."

    anyio.run(scenario)


def test_a_message_that_comes_just_after_the_answer_is_answered(fleet):
    fleet.run(fleet.agent.ask("short", session="after")).unwrap()

    @around(Sessions.release)
    def sending(inner, session):
        """The client has seen the answer by now, and has yet to give it."""
        yield from inner.release(session)
        yield from fleet.agent.send(session, "short")

    answer = fleet.run(timeout(fleet.agent.resume("after"), 30), sending).unwrap()
    assert answer.steps == 4


def test_a_question_beside_running_work_admits_no_second_run(fleet):
    async def scenario():
        work = fleet.agent.ask("asker and holder", session="mixed")
        async with meanwhile(fleet, work, PAUSE) as running, open_runtime(fleet.client) as other:
            await fleet.seen("hold")
            while not (await other.run(fleet.agent.questions("mixed"))).unwrap():
                await anyio.sleep(0.05)
            second = await other.run(fleet.agent.ask("short", session="mixed"))
            fleet.open_gate()
            assert isinstance(second.failure(), SessionBusy)
            assert isinstance((await running).failure(), Paused)

    anyio.run(scenario)


def test_a_waiting_workflow_neither_robs_a_local_run_nor_blocks_a_later_one(fleet):
    fleet.run(fleet.agent.ask("ask, then hold", session="moved"), PAUSE).failure()
    here = defaults(db=fleet.db).add(MODEL, approvals(lambda _: "once"))

    async def scenario():
        local = asyncio.create_task(run(fleet.agent.resume("moved"), here))
        await fleet.seen("hold")
        robber = await run(fleet.agent.resume("moved"), fleet.client)
        local.cancel()
        await asyncio.wait([local])
        assert isinstance(robber.failure(), SessionBusy)

    anyio.run(scenario)
    fleet.open_gate()
    fleet.run(fleet.agent.ask("More.", session="moved")).unwrap()


def test_cancelling_the_client_stops_the_tree_and_it_resumes(fleet):
    agent = make_agent(fleet.folder, concurrency=2)

    async def scenario():
        async with meanwhile(fleet, agent.ask("holders", session="cut")):
            held = await fleet.seen("hold", 2)
        await fleet.seen("left", 2)
        for session in ("cut", *(row[1] for row in held)):
            while (status := await fleet.status(session)) == "RUNNING":
                await anyio.sleep(0.1)
            assert status == "CANCELED"

    anyio.run(scenario)
    assert len(fleet.ran("hold")) == 2  # The third child never had its turn.
    replayed(fleet, "cut")
    fleet.open_gate()
    assert fleet.run(agent.resume("cut")).unwrap().text == "Finished holders."
    results = [result for _, results in fleet.logs("cut").values() for result in results]
    assert sum(result.text.startswith("Interrupted") for result in results) == 2


def test_background_subagents_work_beside_their_parent_which_waits_for_them(fleet):
    async def scenario():
        async with meanwhile(fleet, fleet.agent.ask("behind", session="beside")) as running:
            await fleet.seen("hold")
            await fleet.seen("mark", 5)  # The parent's two, though one child is held.
            assert not running.done()
            fleet.open_gate()
            assert (await running).unwrap().text == "Finished behind."

    anyio.run(scenario)
    logs = fleet.logs("beside")
    said = "".join(message.text for message in logs["beside"][0].history.messages)
    assert "Finished held." in said and all(view.status == "done" for view, _ in logs.values())
    replayed(fleet, *logs)


@pytest.mark.parametrize("plan", ["asker behind", "awaited"])
def test_a_background_subagents_question_pauses_the_run(fleet, plan):
    paused = fleet.run(fleet.agent.ask(plan), PAUSE).failure()
    (question,) = paused.questions
    fleet.run(fleet.agent.decide(question, "once")).unwrap()
    assert fleet.run(fleet.agent.resume(paused.session)).unwrap().text == f"Finished {plan}."
    assert len(fleet.ran("deploy")) == 1


def test_a_background_subagent_is_stopped_by_job_and_by_cancelling(fleet):
    async def scenario():
        async with meanwhile(fleet, fleet.agent.ask("stopped", session="halt")) as running:
            await fleet.seen("linger")
            fleet.open_gate()
            (await running).unwrap()
            await fleet.seen("gone")
        (fleet.folder / "open").unlink()
        async with meanwhile(fleet, fleet.agent.ask("stopped", session="drop")):
            await fleet.seen("linger", 2)
        await fleet.seen("gone", 2)

    anyio.run(scenario)
    assert "was stopped" in fleet.logs("halt")["halt"][1][-1].text
    replayed(fleet, "halt")


def test_a_wait_for_a_background_subagent_ends_at_its_timeout(fleet):
    async def scenario():
        async with meanwhile(fleet, fleet.agent.ask("impatient", session="late")) as running:
            await fleet.seen("mark", 2)  # The child's first, and the parent's after its wait.
            fleet.open_gate()
            (await running).unwrap()

    anyio.run(scenario)
    first, second = (r.text for r in fleet.logs("late")["late"][1] if r.name == "job")
    assert "is still running" in first and "Finished held." in second
    replayed(fleet, "late")


def test_a_background_subagent_outlives_a_killed_worker(fragile):
    first = fragile.start()

    async def scenario():
        async with meanwhile(fragile, fragile.agent.ask("behind", session="s")) as running:
            await fragile.seen("hold")
            fragile.stop(first)
            await anyio.to_thread.run_sync(fragile.start)
            return (await running).unwrap()

    assert anyio.run(scenario).text == "Finished behind."
    logs = fragile.logs("s")  # This also shows that no tool ran twice.
    said = "".join(message.text for message in logs["s"][0].history.messages)
    assert said.count("Finished held.") == 1
    assert len(logs) == 3 and all(view.status == "done" for view, _ in logs.values())
    assert any(result.text.startswith("Interrupted") for result in logs["s/t1.1"][1])
    replayed(fragile, *logs)


def test_a_background_command_is_refused(fleet):
    session = fleet.run(fleet.agent.ask("server")).unwrap().session
    (result,) = fleet.logs(session)[session][1]
    assert result.is_error and "cannot keep a command running" in result.text


def test_a_terminated_workflow_is_reported_and_resumes(fleet):
    async def scenario():
        async with meanwhile(fleet, fleet.agent.ask("held", session="ended")) as running:
            await fleet.seen("hold")
            await (await fleet.handle("ended")).terminate()
            assert "was terminated" in (await running).failure().message
        await fleet.seen("left")

    anyio.run(scenario)
    until(lambda: fleet.run(fleet.agent.resume("ended")).value_or(None))  # Once it has let go.
    assert fleet.logs("ended")["ended"][0].status == "done"


def test_fifty_sessions_outlive_a_killed_worker(fragile):
    fragile.start(2)
    sessions = [f"s{n}" for n in range(50)]
    plans = ["busy and held", *["busy"] * 4] * 10
    runs = gather(fragile.agent.ask(p, session=s) for p, s in zip(plans, sessions, strict=True))

    async def scenario():
        # The plans go on with the same call after one is cut off, and that needs approval.
        repeats = approvals(lambda question: question.accesses[0].guard == "repeat")
        async with meanwhile(fragile, runs, repeats) as running:
            fragile.stop((await fragile.seen("hold"))[0][3])
            fragile.open_gate()
            return (await running).unwrap()

    answers = anyio.run(scenario)
    assert [answer.text for answer in answers] == [f"Finished {plan}." for plan in plans]
    assert all(answer.compactions and answer.steps == 14 for answer in answers)
    logs = fragile.logs(*sessions)
    assert len(logs) == 150 and all(view.status == "done" for view, _ in logs.values())
    errors = [result.text for _, results in logs.values() for result in results if result.is_error]
    assert errors and all(text.startswith("Interrupted") for text in errors)
    assert len({row[3] for row in fragile.ran()}) == 2
    replayed(fragile, *sessions[:10])


def test_a_frozen_worker_that_comes_back_changes_nothing(fragile, postgres):
    zombie = fragile.start()

    async def scenario():
        async with meanwhile(fragile, fragile.agent.ask("held", session="s")) as running:
            await fragile.seen("hold")
            os.kill(zombie, signal.SIGSTOP)
            await anyio.to_thread.run_sync(fragile.start)
            assert (await running).unwrap().text == "Finished held."

    anyio.run(scenario)
    before = fragile.logs("s")
    version = postgres.sql("SELECT xmin::text FROM effectagent_sessions", fragile.db)
    fragile.open_gate()
    os.kill(zombie, signal.SIGCONT)
    until(lambda: fragile.ran("left"))
    assert fragile.stop(zombie, signal.SIGTERM) == 0
    # Nor did the attempts that reached it while it was frozen take the claim.
    assert postgres.sql("SELECT xmin::text FROM effectagent_sessions", fragile.db) == version
    assert fragile.logs("s") == before and len(fragile.ran("mark")) == 2


def test_a_query_that_fails_is_made_again(fragile, monkeypatch):
    query, failures = WorkflowHandle.query, [WorkflowQueryFailedError("potential deadlock")]

    async def stalling(*args, **kwargs):
        if failures:
            raise failures.pop()
        return await query(*args, **kwargs)

    monkeypatch.setattr(WorkflowHandle, "query", stalling)
    fragile.start()
    paused = fragile.run(fragile.agent.ask("askers", session="s"), PAUSE).failure()
    assert isinstance(paused, Paused) and not failures


def test_an_approval_continues_a_run_after_every_worker_restarts(fragile):
    fragile.start(2)
    paused = fragile.run(fragile.agent.ask("askers", session="s"), PAUSE).failure()
    assert isinstance(paused, Paused) and len(paused.questions) == 3
    assert anyio.run(fragile.status, "s") == "RUNNING" and not fragile.ran("deploy")
    for pid in list(fragile.workers):
        fragile.stop(pid)
    first, *rest = paused.questions
    fragile.run(fragile.agent.decide(first, "no")).unwrap()  # While no worker is up.
    fragile.start()
    for question in rest:
        fragile.run(fragile.agent.decide(question, "once")).unwrap()
    until(lambda: anyio.run(fragile.status, "s") == "COMPLETED")  # With no client.
    assert fragile.logs("s")["s"][0].answer == "Finished askers."
    assert {row[1] for row in fragile.ran("deploy")} == {question.session for question in rest}
    replayed(fragile, "s")


def test_a_stopping_worker_finishes_its_step_and_hands_over(fragile):
    first = fragile.start()

    async def scenario():
        async with meanwhile(fragile, fragile.agent.ask("held", session="s")) as running:
            await fragile.seen("hold")
            os.kill(first, signal.SIGTERM)
            await anyio.to_thread.run_sync(fragile.start)
            fragile.open_gate()
            (await running).unwrap()

    anyio.run(scenario)
    assert fragile.workers[first].wait() == 0
    assert not any(result.is_error for result in fragile.logs("s")["s"][1])


def test_a_run_outlasts_an_outage_of_the_store(fleet, postgres):
    warnings = []
    hear = on_event(lambda event: isinstance(event, Warned) and warnings.append(event.message))

    async def scenario():
        async with meanwhile(fleet, fleet.agent.ask("held", session="outage"), hear) as running:
            await fleet.seen("hold")
            postgres.stop()
            try:
                fleet.open_gate()
                await anyio.to_thread.run_sync(until, lambda: warnings)
            finally:
                assert postgres.start()
            assert (await running).unwrap().text == "Finished held."

    anyio.run(scenario)
    assert [result.is_error for result in fleet.logs("outage")["outage"][1]] == [0, 1, 0]
    assert "cannot use the store" in warnings[0]


def test_no_worker_is_a_warning_and_one_on_another_store_an_error(fragile, tmp_path):
    events = []

    async def scenario():
        async with meanwhile(fragile, fragile.agent.ask("short"), on_event(events.append)) as run:
            await anyio.to_thread.run_sync(until, lambda: events)
            await anyio.to_thread.run_sync(fragile.start, 1, tmp_path / "other.db")
            assert "the same database" in (await run).failure().message

    anyio.run(scenario)
    assert isinstance(events[0], Warned) and "effectagent worker" in events[0].message
