"""A reader that reconnects at any moment gets every lasting event of a tree, once and in order."""

import re
from random import Random

import pytest

from effectagent import Agent, CompactionConfig, Reader, ask, run_pure
from effectagent.domain import ModelError, Paused, RunEnded, SessionRewound, ToolFinished
from effectagent.features import following
from effectagent.kernel import attempt, effect, gather, provide, service, sleep
from effectagent.layers import approvals, store
from effectagent.presets import core
from effectagent.services import Model, Sessions, Store
from effectagent.testing import FunctionModel, call


def look():
    yield from sleep(0.3)
    return "seen"


async def pay():
    return "paid"


AGENT = Agent(
    "test/random",
    tools=[look, pay],
    subagents=[Agent(name="helper", tools=[look, pay, "task"])],
    permissions=[ask("pay")],
    compaction=CompactionConfig(trigger_messages=10, keep_messages=2),
    max_depth=2,
)


def unruly(random):
    """A model that starts, continues and nests subagents, fails, and asks for approval."""
    tasks = {}

    def decide(request):
        if request.purpose != "turn":
            return "A summary."
        yield from sleep(random.random())
        source = request.source
        view = yield from service(Sessions).view(source.session)
        if view.steps >= 4 - source.depth or random.random() < 0.15:
            return ModelError("no", "quota") if random.random() < 0.2 else "Done."
        known, calls = tasks.setdefault(source.session, []), []
        for index in range(1, random.randint(2, 4)):
            kind = random.choice(["look", "pay", "new", "new", "again", "again"])
            if kind in ("look", "pay"):
                calls.append(call(kind))
            elif kind == "again" and known:
                calls.append(call("task", agent="helper", prompt="2", task_id=random.choice(known)))
            else:
                known.append(f"t{view.replies + 1}.{index}")
                calls.append(call("task", agent="helper", prompt="Go"))
        return calls

    return provide(Model).value(FunctionModel(decide))


@effect
def converse(random, state):
    outcome = yield from attempt(AGENT.ask("Start", session="s"))
    for _ in range(3):
        yield from sleep(random.random())
        error = outcome.swap().value_or(None)
        if isinstance(error, Paused) and random.random() < 0.6:
            for question in error.questions:
                yield from AGENT.decide(question, "once")
            outcome = yield from attempt(AGENT.resume("s"))
        elif isinstance(error, Paused) and random.random() < 0.5:
            yield from attempt(AGENT.ask("By the way", session="s", aside=True))
            for question in error.questions:
                yield from attempt(AGENT.decide(question, "once"))
            outcome = yield from attempt(AGENT.resume("s"))
        else:  # It abandons whatever was waiting.
            if random.random() < 0.3:
                yield from AGENT.rewind("s", keep_files=True)
            outcome = yield from attempt(AGENT.ask("Next", session="s"))
    state["over"] = True


@effect
def fickle_reader(random, state, patience):
    """It keeps nothing but the last cursor, and only a few of the events that it was given."""
    heard = []
    while True:
        over = state["over"]
        follower = yield from following.after("s", heard[-1].cursor if heard else None)
        if events := (yield from follower.read()):
            heard += events[: random.randint(1, 30)]
        elif over:
            return heard
        yield from sleep(random.random() * patience)


def rest_after(cursor):
    follower, found = (yield from following.after("s", cursor)), []
    while events := (yield from follower.read()):
        found += events
    return found


def is_told(event):
    return not (isinstance(event, SessionRewound) and event.source.depth)


@effect
def stored():
    found = {}
    for info in (yield from service(Store).sessions("s")):
        moments = yield from Reader(info).read(100_000)
        events = [event for moment in moments for event in moment.events]
        found[info.id] = [(event.position, event) for event in events if is_told(event)]
    return {session: events for session, events in found.items() if events}


@pytest.mark.parametrize("seed", range(6))
def test_no_gap_and_no_repeat(seed, monkeypatch):
    random, state = Random(seed), {"over": False}
    monkeypatch.setattr(following, "PAGE", random.choice([3, 20, 200]))

    @effect
    def trial():
        yield from service(Sessions).create("s")
        readers = [fickle_reader(random, state, patience) for patience in (1, 30)]
        _, *heard = yield from gather([converse(random, state), *readers])
        whole = yield from rest_after(None)
        for done in random.sample(range(len(whole)), min(3, len(whole))):
            rest = yield from rest_after(whole[done].cursor)
            assert [each.cursor for each in rest] == [each.cursor for each in whole[done + 1 :]]
        return [*heard, whole], (yield from stored())

    world = core().add(store(), unruly(random), approvals(effect(lambda _: "pause")))
    readers, expected = run_pure(trial(), world, seed=seed).unwrap()
    for heard in readers:
        by_session, ended = {}, set()
        for event in heard:
            session = event.source.session
            by_session.setdefault(session, []).append((event.position, event))
            if isinstance(event, RunEnded):
                ended.add(session)
            if isinstance(event, ToolFinished) and not event.result.is_error:
                for task in re.findall(r"\[task_id: (.*)]", event.result.text):
                    assert f"{session}/{task}" in ended, "a result came before its subagent's end"
        assert by_session == expected
        assert len({event.cursor for event in heard}) == len(heard)
