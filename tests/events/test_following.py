"""`Runtime.start` and `Runtime.events`. Two runtimes on one file stand for two processes."""

import logging
from contextlib import aclosing

import anyio
import pytest

from effectagent import Agent, CompactionConfig, ask, open_runtime, run_pure
from effectagent.backends.runtimes import feeds
from effectagent.backends.runtimes import runtime as runtimes
from effectagent.core.session import reader
from effectagent.domain import (
    InvalidCursor,
    RunEnded,
    RunPaused,
    SessionBusy,
    SessionNotFound,
    StepFinished,
    TextDelta,
    ToolFinished,
    ToolProgress,
)
from effectagent.features import following
from effectagent.kernel import around, provide, service, sleep
from effectagent.layers import approvals, on_event, store
from effectagent.presets import core
from effectagent.services import Events, Model, Sessions, Store, ToolContext
from effectagent.testing import FunctionModel, ScriptedModel, call, doubles

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(runtimes, "POLL_SECONDS", 0.005)


def world(*script, db=None, **more):
    return core().add(store(db), provide(Model).value(ScriptedModel(*script, **more)))


def names(events):
    return [type(event).__name__ for event in events]


def gated():
    gate = anyio.Event()

    async def wait() -> str:
        await gate.wait()
        return "through"

    return gate, wait


async def ping() -> str:
    return "pong"


async def every(events):
    return [event async for event in events]


async def test_following_a_started_run_reads_none_of_the_earlier_turns():
    positions = []

    @around(Store.read)
    def noting(inner, session, after=0, limit=None):
        positions.append(after)
        return inner.read(session, after, limit)

    async with open_runtime(world("One.", "Two.").add(noting)) as runtime:
        (await runtime.run(Agent().ask("First.", session="s"))).unwrap()
        length = (await runtime.run(service(Sessions).view("s"))).unwrap().length
        positions.clear()
        started = (await runtime.start(Agent().ask("Second.", session="s"))).unwrap()
        events = await every(runtime.events("s", after=started.cursor))
        assert min(positions) == length
        everything = await every(runtime.events("s"))
    lasting = [event for event in events if event.position]
    assert lasting == [event for event in everything if event.position > length] != []


async def test_live_events_come_between_the_lasting_ones():
    async def count(context: ToolContext) -> str:
        await context.progress("counting", 1, 2)
        return "two"

    agent = Agent(tools=[count])
    async with open_runtime(world(["Let me see.", call("count")], "Two.")) as runtime:
        run = (await runtime.start(agent.ask("Count"))).unwrap()
        heard = await every(runtime.events(run.session))
        assert (await run.result()).unwrap().text == heard[-1].answer.text == "Two."
        later = await every(runtime.events(run.session))
    step = ["StepStarted", "TextDelta", "StepFinished"]
    assert names(heard) == [*step, "ToolStarted", "ToolProgress", "ToolFinished", *step, "RunEnded"]
    assert later == [event for event in heard if event.position]
    assert heard[4].cursor == heard[3].cursor != heard[5].cursor


async def test_a_run_outlives_its_reader_and_another_process_reads_on(tmp_path):
    gate, wait = gated()
    agent = Agent(tools=[ping], subagents=[Agent(name="helper", tools=[wait])])
    task = call("task", agent="helper", prompt="Wait")
    here = world([task, call("ping")], "Over.", agents={"helper": [call("wait"), "Done."]})
    db = store(tmp_path / "s.db")
    async with open_runtime(here.add(db)) as runtime, open_runtime(world().add(db)) as other:
        (await runtime.start(agent.ask("Go", session="s"))).unwrap()
        heard = []
        async with aclosing(runtime.events("s")) as events:
            async for event in events:
                heard += [event] if event.position else []
                if event.source.depth and isinstance(event, StepFinished):
                    break
        async for event in other.events("s", after=heard[-1].cursor):
            heard.append(event)
            gate.set()
        whole = await every(other.events("s"))
        assert await every(other.events("s", after=heard[-1].cursor)) == []
    for depth in (0, 1):
        ours, all_of_them = ([e for e in es if e.source.depth == depth] for es in (heard, whole))
        assert ours == all_of_them and isinstance(ours[-1], RunEnded)
    assert heard[-1].answer.text == "Over." and "~" not in heard[-1].cursor


async def test_start_says_why_a_run_cannot_begin():
    gate, wait = gated()
    agent = Agent(tools=[wait])
    async with open_runtime(world(call("wait"), "Over.")) as runtime:
        assert "empty" in str((await runtime.start(agent.ask(" "))).failure())
        assert isinstance((await runtime.start(agent.resume("s"))).failure(), SessionNotFound)
        run = (await runtime.start(agent.ask("Go", session="s"))).unwrap()
        view = (await runtime.run(service(Sessions).view("s"))).unwrap()
        assert view.history[0].message.text == "Go"
        assert isinstance((await runtime.start(agent.ask("B", session="s"))).failure(), SessionBusy)
        gate.set()
        assert (await run.result()).unwrap().text == "Over."


async def test_the_cursor_of_a_started_run_leaves_out_earlier_runs():
    async with open_runtime(world("One.", "Two.")) as runtime:
        await runtime.run(Agent().ask("1", session="s"))
        run = (await runtime.start(Agent().ask("2", session="s"))).unwrap()
        heard = await every(runtime.events("s", after=run.cursor))
    assert [event.answer.text for event in heard if isinstance(event, RunEnded)] == ["Two."]


async def test_a_reader_that_never_reads_stalls_nothing_and_gets_no_torn_reply(monkeypatch):
    monkeypatch.setattr(feeds, "RING", 8)
    gate = anyio.Event()

    async def chatter(request):
        await gate.wait()
        for _ in range(9):
            await service(Events).emit(TextDelta(request.source, "a"))
        return call("ping") if len(request.messages) == 1 else "Over."

    model = provide(Model).value(FunctionModel(chatter))
    async with open_runtime(world().add(model)) as runtime:
        run = (await runtime.start(Agent(tools=[ping]).ask("Go"))).unwrap()
        events = runtime.events(run.session)
        assert names([await anext(events)]) == ["StepStarted"]
        gate.set()
        assert (await run.result()).unwrap().text == "Over."
        rest = names(await every(events))
    assert rest == ["StepFinished", "ToolStarted", "ToolFinished", "StepFinished", "RunEnded"]


async def test_a_reader_that_joins_during_a_reply_gets_it_from_its_start():
    gate, midway = anyio.Event(), anyio.Event()

    async def slow(request):
        await service(Events).emit(TextDelta(request.source, "Half"))
        midway.set()
        await gate.wait()
        return []

    model = provide(Model).value(FunctionModel(slow))
    async with open_runtime(world().add(model)) as runtime:
        run = (await runtime.start(Agent().ask("Go"))).unwrap()
        await midway.wait()
        async with aclosing(runtime.events(run.session)) as events:
            assert names([await anext(events), await anext(events)]) == ["StepStarted", "TextDelta"]


async def test_events_end_at_a_pause_and_a_quick_answer_waits_for_the_writer(tmp_path):
    @around(Store.release)
    def slowly(inner, session, claim):
        yield from sleep(0.05)
        yield from inner.release(session, claim)

    agent, db = Agent(tools=[ping], permissions=[ask("ping")]), tmp_path / "s.db"
    here = world(call("ping"), db=db).add(approvals(lambda _: "pause"), slowly)
    async with open_runtime(here) as runtime, open_runtime(world("Over.", db=db)) as other:
        await runtime.start(agent.ask("Go", session="s"))
        *_, paused = await every(other.events("s"))
        assert isinstance(paused, RunPaused)
        (await other.run(agent.decide(paused.questions[0], "once"))).unwrap()
        (await other.start(agent.resume("s"))).unwrap()
        *_, ended = await every(runtime.events("s", after=paused.cursor))
    assert ended.answer.text == "Over."


@pytest.mark.parametrize(
    ("layers", "last"), [([], RunPaused), ([approvals(lambda _: "no")], RunEnded)]
)
async def test_a_started_run_pauses_for_approval_unless_someone_answers(layers, last):
    async with open_runtime(world(call("ping"), "Refused.").add(*layers)) as runtime:
        await runtime.start(Agent(tools=[ping], permissions=[ask("ping")]).ask("Go", session="s"))
        assert isinstance((await every(runtime.events("s")))[-1], last)
        with pytest.raises(TypeError, match=r"start takes agent\.ask"):
            await runtime.start("Go")


async def test_start_refuses_another_operation_before_it_does_anything():
    agent = Agent()
    async with open_runtime(world("Hello.")) as runtime:
        await runtime.run(agent.ask("Go", session="s"))
        for operation in (agent.delete("s"), agent.compact("s"), agent.send("s", "More")):
            with pytest.raises(TypeError, match="nothing was done"):
                await runtime.start(operation)
        assert len((await runtime.run(agent.history("s"))).unwrap()) == 2
        with pytest.raises(TypeError, match="began no run"):  # A program must run to show that.
            await runtime.start(agent.history("s").map(len))


async def test_a_cancelled_run_ends_for_its_readers_and_can_be_resumed():
    _, wait = gated()
    agent = Agent(tools=[wait])
    async with open_runtime(world(call("wait"), "Over.")) as runtime:
        run = (await runtime.start(agent.ask("Go"))).unwrap()
        async for event in runtime.events(run.session):
            if isinstance(event, StepFinished):
                await run.cancel()
        assert event.error == (await run.result()).failure() and "cancelled" in str(event.error)
        assert (await runtime.run(agent.resume(run.session))).unwrap().text == "Over."


async def test_a_bug_ends_the_run_for_its_readers_and_is_logged(caplog):
    async with open_runtime(world()) as runtime:
        run = (await runtime.start(Agent().ask("Go"))).unwrap()
        *_, ended = await every(runtime.events(run.session))
        with pytest.raises(AssertionError, match="ran out"):
            await run.result()
    assert "AssertionError" in str(ended.error) and "ran out" not in str(ended.error)
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


async def test_closing_the_runtime_leaves_a_run_as_a_crash_would():
    agent, interpreter = Agent(tools=[gated()[1]]), world(call("wait"), "Over.")
    with pytest.raises(KeyError):  # Not in a group.
        async with open_runtime(interpreter) as runtime:
            run = (await runtime.start(agent.ask("Go"))).unwrap()
            async for event in runtime.events(run.session):
                if isinstance(event, StepFinished):
                    raise KeyError
    assert (await agent.resume(run.session).run(interpreter)).unwrap().text == "Over."


async def test_a_cursor_belongs_to_one_session():
    async with open_runtime(world("A.", "B.", "C.", "D.")) as runtime:
        for session in ("a", "b", "a/x"):
            await runtime.run(Agent().ask("Go", session=session))
        *_, last = await every(runtime.events("a"))
        stamp = last.cursor.partition("-")[0]
        cases = [("b", last.cursor), ("a", "7"), ("a", f"{stamp}-99"), ("a", f"{stamp}-1~x-0")]
        cases += [("a", f"{stamp}-1_9"), ("a", f"{last.cursor}_1")]
        with pytest.raises(TypeError, match="the `cursor` of an event"):
            await every(runtime.events("a", after=last))
        for session, cursor in [*cases, ("a", f"{stamp}-{'9' * 5000}"), ("a", f"{stamp}-1~\0-0")]:
            with pytest.raises(InvalidCursor):
                await every(runtime.events(session, after=cursor))
        await runtime.run(service(Store).delete("a"))
        with pytest.raises(SessionNotFound):
            await every(runtime.events("a"))
        await runtime.run(Agent().ask("Anew", session="a"))
        with pytest.raises(InvalidCursor):
            await every(runtime.events("a", after=last.cursor))


async def test_a_reconnect_starts_at_the_snapshot(monkeypatch):
    agent = Agent(tools=[ping], compaction=CompactionConfig(trigger_messages=12, keep_messages=2))
    script = [part for n in range(20) for part in (call("ping"), f"{n}")]
    folded, apply = [], reader.apply

    def counting(view, record):
        folded.append(record)
        return apply(view, record)

    async with open_runtime(world(*script)) as runtime:
        for n in range(20):
            await runtime.run(agent.ask(f"{n}", session="s"))
        heard = await every(runtime.events("s"))
        monkeypatch.setattr(reader, "apply", counting)
        (await runtime.run(following.after("s", heard[-1].cursor))).unwrap()
        assert len(folded) < heard[-1].position / 4
        folded.clear()
        (await runtime.run(following.after("s", heard[len(heard) // 2].cursor))).unwrap()
        assert len(folded) > 40


def plain(context: ToolContext) -> str:
    context.progress("one")
    context.progress("two", 2, 2)
    return "done"


async def test_a_plain_tool_reports_progress_with_a_plain_call():
    for running in (open_runtime, None):
        heard = []
        interpreter = world(call("plain"), "Over.").add(on_event(heard.append))
        work = Agent(tools=[plain]).ask("Go")
        (await work.run(interpreter) if running else run_pure(work, interpreter)).unwrap()
        one, two, end = [e for e in heard if isinstance(e, ToolProgress | ToolFinished)]
        assert (one.text, two.done, two.total, two.call) == ("one", 2, 2, end.call)


async def test_a_waiting_reader_ends_when_a_shorter_session_takes_its_id(tmp_path):
    agent, db = Agent(tools=[ping]), tmp_path / "s.db"
    here = world(call("ping"), call("ping"), "One.", "Two.", db=db)
    async with open_runtime(here) as runtime, open_runtime(world(db=db)) as other:
        await runtime.run(agent.ask("Go", session="s"))
        *_, last = await every(other.events("s"))
        await runtime.run(agent.send("s", "More"))  # So a run is due, and readers wait for it.
        async with aclosing(other.events("s")) as events:
            while await anext(events) != last:
                pass
            await runtime.run(agent.delete("s"))
            await runtime.run(agent.ask("Anew", session="s"))
            with anyio.fail_after(20), pytest.raises(SessionNotFound):
                await anext(events)


@pytest.mark.parametrize("background", [False, True])
async def test_undoing_a_message_sent_during_a_subagents_work_repeats_none_of_it(background):
    async def interrupt(context: ToolContext) -> str:
        await agent.send("s", "Hurry.")
        return "Sent."

    def reply(request):
        if len(request.messages) > 1:
            return "Done."
        below = call("task", agent="clerk", prompt="Go.", background=background)
        return call("interrupt") if request.source.depth else below

    agent = Agent(subagents=[Agent(name="clerk", tools=[interrupt])])
    async with open_runtime(doubles(FunctionModel(reply))) as runtime:
        (await runtime.run(agent.ask("Go.", session="s"))).unwrap()
        (await runtime.run(agent.rewind("s"))).unwrap()
        (await runtime.run(agent.ask("Again.", session="s"))).unwrap()
        heard = await every(runtime.events("s"))
        told = [(event.source.session, event.position, type(event)) for event in heard]
        assert len(set(told)) == len(told) and any(event.source.depth for event in heard)
        for at, event in enumerate(heard, 1):
            assert await every(runtime.events("s", after=event.cursor)) == heard[at:]
