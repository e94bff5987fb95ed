"""Owners: nobody reaches another's session, and each can list, read, copy and delete their own."""

import functools
import inspect

import anyio
import pytest
from attrs import define, evolve

from effectagent import Agent, CompactionConfig, ask, open_runtime, run_pure, run_sync
from effectagent.domain import (
    InvalidCursor,
    Paused,
    SessionBusy,
    SessionInfo,
    SessionNotFound,
    StoreError,
)
from effectagent.kernel import Clock, attempt, effect, provide, service
from effectagent.layers import approvals, store
from effectagent.services import Store
from effectagent.testing import (
    FunctionModel,
    ManualClock,
    MemoryStore,
    ScriptedModel,
    call,
    doubles,
)
from effectagent.testing.contracts import StoreContract
from tests.stores.support import STORE, on, sql

PAUSE = approvals(lambda _: "pause")
RELEASED = "create find sessions claim release append read get search save load delete"


def refund(amount: int) -> str:
    """Pay back."""
    return f"paid {amount}"


def reply(request):
    """The agent hands its prompt to a clerk, who repeats it or, if it is a number, refunds it."""
    last = request.messages[-1]
    if hasattr(last, "call_id"):
        return last.text.partition("\n")[0]
    if request.source.depth == 0 and last.text.startswith("clerk: "):
        return call("task", description="work", agent="clerk", prompt=last.text[7:])
    return call("refund", amount=int(last.text)) if last.text.isdigit() else f"re: {last.text}"


CLERK = Agent(name="clerk", description="Pays.", tools=[refund])
AGENT = Agent(tools=[refund], subagents=[CLERK], permissions=[ask("refund")])


class ReleasedStore:
    """A store with only the methods of the first release, which deletes one session at a time."""

    def __init__(self, inner):
        self.inner = inner
        for name in [*RELEASED.split()[:-1], "remember", "facts"]:
            setattr(self, name, getattr(inner, name))

    @effect
    def delete(self, session):
        if log := self.inner._logs.pop(session, None):
            del self.inner._trees[log.info.root][session]
            self.inner._claims.pop(session, None)


class TestAReleasedStore(StoreContract):
    def setup_method(self):
        self.inner = MemoryStore()

    def open(self):
        return provide(Store).value(ReleasedStore(self.inner))

    def reopen(self):
        return provide(Store).value(ReleasedStore(self.inner.reopened()))


@pytest.fixture(
    params=["memory", "released", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
)
def world(request, path):
    if request.param == "released":
        layer = provide(Store).value(ReleasedStore(MemoryStore()))
    else:
        db = request.getfixturevalue("url") if request.param == "postgres" else path
        layer = store(None if request.param == "memory" else db)
    return doubles(FunctionModel(reply)).add(layer, PAUSE)


def play(world, steps):
    return run_sync(effect(steps)(), world).unwrap()


def failure(work):
    return attempt(work).map(lambda result: result.failure())


def test_another_owners_session_is_not_there_for_any_operation(world):
    def operations(session, question):
        return [
            AGENT.resume(session, owner="bob"),
            AGENT.send(session, "Hello.", owner="bob"),
            AGENT.questions(session, owner="bob"),
            AGENT.decide(evolve(question, session=session), "once", owner="bob"),
            AGENT.compact(session, owner="bob"),
            AGENT.history(session, owner="bob"),
            AGENT.fork(session, owner="bob"),
            AGENT.rewind(session, owner="bob"),
            AGENT.redo(session, owner="bob"),
            AGENT.delete(session, owner="bob"),
        ]

    def steps():
        (question,) = (
            yield from failure(AGENT.ask("clerk: 5", session="c1", owner="ann"))
        ).questions
        yield from AGENT.ask("Hello.", session="nobodys")
        tree = [info.id for info in (yield from STORE.sessions("c1"))]
        assert tree == ["c1", question.session]
        claim = yield from STORE.claim("c1")  # That it is busy must not show either.
        before = [(yield from STORE.read("c1")), (yield from STORE.read(question.session))]
        absent = yield from failure(AGENT.history("absent"))
        for session in (*tree, "nobodys", "absent", "absent/t1.1"):
            asking = [AGENT.ask("Hi.", session=session, owner="bob")] * (session != "absent")
            for operation in operations(session, question) + asking:
                error = yield from failure(operation)
                assert error == SessionNotFound(absent.message.replace("absent", session))
        assert before == [(yield from STORE.read("c1")), (yield from STORE.read(question.session))]
        assert (yield from AGENT.sessions(owner="bob")).sessions == ()
        yield from STORE.release("c1", claim)

        assert (yield from AGENT.questions("c1", owner="ann")) == [question]
        yield from AGENT.decide(question, "once", owner="ann")
        assert (yield from AGENT.resume("c1", owner="ann")).text == "paid 5"
        copy = yield from AGENT.fork("c1", owner="ann")
        assert [info.owner for info in (yield from STORE.sessions(copy))] == ["ann", "ann"]

    play(world, steps)


def test_a_model_reaches_no_other_session_by_a_task_id_or_by_recall():
    model = ScriptedModel(
        call("refund", amount=777),
        call("recall", query="walrus"),
        call("recall", id="c1/bobs"),
        call("task", description="d", agent="clerk", prompt="Go on.", task_id="bobs"),
        "Done.",
    )
    agent = evolve(AGENT, permissions=[ask("refund"), ask("task")])

    def steps():
        assert isinstance((yield from failure(agent.ask("walrus", session="c1/bobs"))), Paused)
        (question,) = (yield from failure(agent.ask("Look.", session="c1", owner="ann"))).questions
        yield from agent.decide(question, "once", owner="ann")
        assert (yield from agent.questions("c1", owner="ann")) == []
        yield from agent.resume("c1", owner="ann")
        return [m.text for m in (yield from agent.history("c1", tools=True)) if m.role == "tool"]

    searched, read, tasked = play(doubles(model).add(PAUSE), steps)
    assert "walrus" not in searched + read and "no task" in tasked


def test_facts_are_kept_apart_by_owner():
    model = ScriptedModel(*["Noted. " * 50] * 6, memories=["- The card ends in 4242."])
    world = doubles(model)
    agent = Agent(compaction=CompactionConfig(flush_before_compact=True, keep_messages=1))

    def knows(owner):
        run_pure(agent.ask("Hello.", **{"owner": owner} if owner else {}), world).unwrap()
        return "4242" in model.requests[-1].system

    for text in ("My card ends in 4242.", "Thanks."):
        run_pure(agent.ask(text, session="c1", owner="ann"), world).unwrap()
    run_pure(agent.compact("c1"), world).unwrap()
    assert [knows(owner) for owner in ("ann", "bob", "Ann", None)] == [True, False, False, False]


def test_a_new_session_gets_nothing_from_a_deleted_one_of_its_name(world):
    def steps():
        for n, deleting in enumerate([AGENT.delete("c1", owner="0"), STORE.delete("c1"), None]):
            answer = yield from AGENT.ask(f"clerk: word{n}", session="c1", owner=str(n))
            assert answer.text == f"re: word{n}"
            assert [info.owner for info in (yield from STORE.sessions("c1"))] == [str(n)] * 2
            if deleting is not None:
                yield from deleting
        assert "its root, c1" in (yield from failure(AGENT.delete("c1/t1.1"))).message
        claim = yield from STORE.claim("c1")
        assert isinstance((yield from failure(AGENT.delete("c1"))), SessionBusy)
        yield from STORE.release("c1", claim)
        yield from AGENT.delete("c1")
        assert (yield from STORE.sessions("c1")) == []

    play(world, steps)


def test_a_process_forgets_a_session_that_another_deleted_and_made_again(path):
    world = doubles(FunctionModel(reply)).add(store(path), PAUSE)

    async def scenario():
        async with open_runtime(world) as here, open_runtime(world) as there:
            (await here.run(AGENT.ask("clerk: 5", session="c1", owner="ann"))).failure()
            (await there.run(AGENT.delete("c1"))).unwrap()
            (await there.run(AGENT.ask("clerk: 7", session="c1", owner="bob"))).failure()
            (question,) = (await here.run(AGENT.questions("c1", owner="bob"))).unwrap()
            assert "7" in question.call.arguments
            assert (await here.run(AGENT.questions("c1", owner="ann"))).failure()

    anyio.run(scenario)


def test_pages_skip_and_repeat_nothing_while_sessions_come_and_go(world):
    def steps():
        for n in range(7):
            yield from service(Clock).sleep(n % 2 / 3)  # Some are made in the same instant.
            yield from AGENT.ask("clerk: hi", session=f"é {n}", owner="ann" if n != 3 else "%")
        first = yield from AGENT.sessions(owner="ann", limit=3)
        assert [info.id for info in first.sessions] == ["é 6", "é 5", "é 4"]
        yield from AGENT.delete("é 4")
        yield from AGENT.ask("Later.", owner="ann")
        second = yield from AGENT.sessions(owner="ann", limit=3, after=first.next)
        assert ([info.id for info in second.sessions], second.next) == (["é 2", "é 1", "é 0"], None)
        assert len((yield from AGENT.sessions()).sessions) == 7
        assert [info.id for info in (yield from AGENT.sessions(owner="%")).sessions] == ["é 3"]
        for cursor in ("x", "é", "AAAA", "____", "eCB5", "MS41IAA", "bmFuIHg"):
            assert isinstance((yield from failure(AGENT.sessions(after=cursor))), InvalidCursor)

    play(world.add(provide(Clock).value(ManualClock())), steps)


def test_a_page_is_read_from_an_index(path):
    on(path, STORE.create(SessionInfo("s", "s"))).unwrap()
    for whose, name in (("", "newest"), ("AND owner = 'ann'", "owners")):
        query = f"SELECT info FROM sessions WHERE root = id {whose} AND (created, id) < (1, 'x')"
        (plan,) = sql(path, f"EXPLAIN QUERY PLAN {query} ORDER BY created DESC, id DESC")
        assert f"USING INDEX {name}" in plan[-1]


@define
class Total:
    cents: int


def test_history_is_whole_after_compaction_and_has_nothing_of_the_runtimes():
    script = ["", call("refund", amount=1), "Paid. " * 99, "soon", '{"cents": 1}']
    world, agent = doubles(ScriptedModel(*script)), Agent(tools=[refund])
    run_pure(agent.ask("Pay me.", session="c1"), world).unwrap()
    short = evolve(agent, compaction=CompactionConfig(keep_messages=0))
    assert run_pure(short.compact("c1"), world).unwrap().summary
    run_pure(agent.ask("How much?", session="c1", output=Total), world).unwrap()

    chat = run_pure(agent.history("c1"), world).unwrap()
    assert [(each.role, each.text.partition("\n")[0]) for each in chat] == [
        ("user", "Pay me."),
        ("assistant", "Paid. " * 99),
        ("user", "How much?"),
        ("assistant", '{"cents": 1}'),
    ]
    full = run_pure(agent.history("c1", tools=True), world).unwrap()
    assert [full[0], *full[3:]] == chat and len({each.id for each in full}) == 6
    assert (full[1].message.calls[0].name, full[2].role, full[2].text) == (
        "refund",
        "tool",
        "paid 1",
    )
    run_pure(agent.rewind("c1", keep_files=True), world).unwrap()
    assert run_pure(agent.history("c1"), world).unwrap() == chat[:2]


def test_history_keeps_an_answer_that_was_given_while_a_question_waited():
    def steps():
        (question,) = (yield from failure(AGENT.ask("5", session="c1"))).questions
        yield from attempt(AGENT.ask("How long?", session="c1", aside=True))
        yield from AGENT.decide(question, "once")
        yield from AGENT.resume("c1")
        return [each.text for each in (yield from AGENT.history("c1"))]

    model = ScriptedModel(call("refund", amount=5), "A day.", "Paid.")
    assert play(doubles(model).add(PAUSE), steps) == ["5", "How long?", "A day.", "Paid."]


@define
class Wait:
    days: int


@pytest.mark.parametrize("approved", [False, True])
def test_an_aside_that_is_asked_again_by_its_key_leaves_the_waiting_turn_alone(approved):
    def steps():
        (question,) = (yield from failure(AGENT.ask("5", session="c1"))).questions
        aside = AGENT.ask("How long?", session="c1", aside=True, key="k", output=Wait)
        answers = [(yield from aside).value]
        if approved:
            yield from AGENT.decide(question, "once")
        answers.append((yield from aside).value)
        if not approved:
            yield from AGENT.decide(question, "once")
        return [*answers, (yield from AGENT.resume("c1")).text, (yield from aside).value]

    model = ScriptedModel(call("refund", amount=5), '{"days": 1}', "Paid.")
    assert play(doubles(model).add(PAUSE), steps) == [Wait(1), Wait(1), "Paid.", Wait(1)]


def test_another_owners_events_are_not_there():
    async def refusal(runtime, session):
        with pytest.raises(SessionNotFound) as caught:
            await anext(runtime.events(session, owner="bob"))
        return str(caught.value).replace(session, "ID")

    async def scenario():
        async with open_runtime(doubles(FunctionModel(reply))) as runtime:
            (await runtime.run(AGENT.ask("clerk: hi", session="c1", owner="ann"))).unwrap()
            assert [event async for event in runtime.events("c1", owner="ann")]
            assert len({await refusal(runtime, id) for id in ("c1", "c1/t1.1", "absent")}) == 1

    anyio.run(scenario)


def test_every_operation_on_a_session_takes_an_owner():
    for name, method in inspect.getmembers(Agent, inspect.isfunction):
        parameters = inspect.signature(method).parameters
        if name[0] != "_" and {"session", "question"} & set(parameters):
            assert {"owner", "options"} & set(parameters), name


@pytest.mark.parametrize("owner", ["", " ", "a\0", "\udcff", "x" * 201, 7, None])
def test_a_bad_owner_is_refused_before_anything_runs(owner):
    async def follow():
        async with open_runtime(doubles(ScriptedModel())) as runtime:
            await anext(runtime.events("c1", owner=owner))

    tries = [lambda: anyio.run(follow), lambda: AGENT.run_sync("Hi.", owner=owner)]
    for _, method in inspect.getmembers(AGENT, inspect.ismethod):
        if "owner" in (takes := inspect.signature(method).parameters):
            needed = ["c1" for each in takes.values() if each.default is each.empty]
            tries.append(functools.partial(method, *needed, owner=owner))
    assert len(tries) > 12
    for each in tries:
        with pytest.raises((ValueError, TypeError), match="owner"):
            each()


def test_the_limits_of_an_owner_and_a_page():
    assert run_pure(AGENT.sessions(owner="x" * 200, limit=1000), doubles(ScriptedModel())).unwrap()
    for limit in (0, 1001):
        with pytest.raises(ValueError, match="limit"):
            AGENT.sessions(limit=limit)


def test_a_store_that_drops_the_owner_is_named_and_keeps_nothing():
    old = ReleasedStore(MemoryStore())
    old.create = lambda info: old.inner.create(evolve(info, owner=None))
    world = doubles(FunctionModel(reply), store=old)
    error = run_pure(AGENT.ask("Hello.", owner="ann"), world).failure()
    assert type(error) is StoreError and "SessionInfo.owner" in error.message
    assert run_pure(STORE.sessions(), world).unwrap() == []
    assert run_pure(AGENT.ask("Hello."), world).unwrap().text == "re: Hello."
