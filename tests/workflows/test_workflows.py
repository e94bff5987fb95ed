import asyncio
import json
import math
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import anyio
import msgspec
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel, Field, SecretStr, TypeAdapter, ValidationError

from effectagent import (
    Agent,
    Approve,
    Refuse,
    RunError,
    StepFailed,
    Supply,
    ToolContext,
    WorkflowChanged,
    ask,
    ask_for,
    open_runtime,
    run_pure,
    step,
    tool,
    workflow,
)
from effectagent.backends.temporal.worker import advance
from effectagent.coding.cli.app import invoke
from effectagent.domain import (
    AssistantMessage,
    BudgetExceeded,
    InvalidAnswer,
    ModelError,
    Paused,
    QuestionClosed,
    Reply,
    RunEnded,
    SessionNotFound,
    ToolResult,
    Usage,
)
from effectagent.features.workflows.workflow import serving
from effectagent.kernel import (
    Clock,
    Do,
    Entropy,
    TimedOut,
    around,
    attempt,
    effect,
    ensuring,
    gather,
    intercept,
    provide,
    race,
    service,
    sleep,
    timeout,
)
from effectagent.layers import approvals, budget, on_event, record, replay, store, tracing
from effectagent.services import Loop, Sessions, Store
from effectagent.testing import (
    FunctionModel,
    ManualClock,
    ScriptedModel,
    call,
    crash_everywhere,
    doubles,
)


@dataclass
class Note:
    title: str
    day: date


class Killed(BaseException):
    pass


def reply(request):
    last = request.messages[-1]
    if last.text.startswith("Pay") and not isinstance(last, ToolResult):
        return call("pay", cents=5)
    text = json.dumps({"title": last.text, "day": "2026-01-01"})
    return Reply(AssistantMessage(text), Usage(10, 5))


class World:
    """Each `run` is a new process on the same store."""

    def __init__(self):
        self.asked, self.did, self.fates = [], [], {}
        self.layers = doubles(FunctionModel(lambda r: self.asked.append(r) or reply(r)))
        self.once, self.again = step(self.act, name="once"), step(self.act, repeatable=True)
        self.later = 0

    def act(self, name: str, seconds: float = 0) -> Do[str]:
        self.did.append(name)
        yield from sleep(seconds)
        if self.fates.get(name):
            raise self.fates[name].pop(0)
        return name.upper()

    def run(self, work, *layers, seed=None):
        waited = sleep(self.later).bind(lambda _: work)
        return run_pure(waited, self.layers.add(*layers), seed=seed)

    def kill(self, work, at):
        self.fates[at] = [Killed()]
        with pytest.raises(Killed):
            self.run(work)


@pytest.fixture
def world():
    return World()


def test_a_pipeline_pauses_sleeps_and_repeats_nothing(world):
    reader = Agent(name="reader")

    @workflow
    def review(documents: list[str]) -> Do[str, RunError]:
        notes = yield from gather([reader.ask(d, output=Note) for d in documents], 2)
        if not (yield from ask_for("Publish this?", bool)):
            return "Dropped."
        yield from sleep(24 * 3600)
        return (
            yield from world.once(" ".join(f"{n.value.title}{n.value.day.year}" for n in notes))
        )

    paused = world.run(review.start("r", ["a", "b", "c"])).failure()
    # Runs that are under way depend on these ids, so they must not change.
    children = world.run(service(Store).sessions("r")).unwrap()[1:]
    assert [each.id for each in children] == [f"r/t2.{n}.1.2" for n in (1, 2, 3)]
    assert [str(each) for each in paused.questions] == ["Publish this?"]
    assert world.run(review.start("r", ["a", "b", "c"])).failure() == paused
    assert list(paused.questions) == world.run(review.questions("r")).unwrap()
    assert (
        type(world.run(review.decide(paused.questions[0], Supply("x"))).failure()) is InvalidAnswer
    )
    world.run(review.decide(paused.questions[0].id, Supply(True))).unwrap()
    assert world.run(review.resume("r")).unwrap() == "A2026 B2026 C2026"
    assert world.run(review.start("r", documents=["a", "b", "c"])).unwrap() == "A2026 B2026 C2026"
    assert (len(world.asked), len(world.did)) == (3, 1)
    assert "other arguments" in str(world.run(review.start("r", ["a"])).failure())
    assert "no turns" in str(world.run(reader.rewind("r")).failure())
    assert "workflow review" in str(world.run(reader.resume("r")).failure())


def test_values_come_back_with_their_types(world):
    @step
    async def note(day: date) -> tuple[Note, bytes]:
        return Note("x", day), b"\xff"

    seen = []

    @workflow
    async def typed(day: date) -> Note:
        now, random = await service(Clock).now(), await service(Entropy).random()
        seen.append((await note(day), now, random))
        await world.again("end")
        return seen[-1][0][0]

    world.kill(typed.start("t", date(2026, 2, 3)), "end")
    world.later = 50
    assert world.run(typed.resume("t"), seed=4).unwrap() == Note("x", date(2026, 2, 3))
    assert seen[0] == seen[1] and seen[0][0][1] == b"\xff"


def test_a_result_that_would_change_type_is_refused(world):
    @step
    def bare():
        return Note("x", date.today())

    with pytest.raises(TypeError, match="declare the type of the result of bare"):
        world.run(workflow(lambda: bare(), name="w").start("w"))


class Reading(BaseModel):
    value: float | None


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (float, -math.inf),
        (float | None, math.nan),
        (dict[str, float | None], {"NaN": math.inf, "null": None}),
        (Reading, Reading(value=math.inf)),
        (list[str | None], ["NaN", None]),
    ],
)
def test_nan_and_infinity_come_back(world, hint, value):
    @step
    def echo(given) -> hint:
        return given

    @workflow
    async def measure(given: hint) -> hint:
        result = await echo(given)
        await world.again("end")
        return result

    world.kill(measure.start("m", value), "end")
    assert repr(world.run(measure.start("m", value)).unwrap()) == repr(value)


def test_infinity_is_not_taken_for_none(world):
    @workflow
    async def limited(limit: float | None) -> None: ...

    world.run(limited.start("l", math.inf)).unwrap()
    assert "other arguments" in str(world.run(limited.start("l", None)).failure())
    with pytest.raises(ValueError, match="Out of range"):
        Supply({"limit": math.inf})


@dataclass
class Signed(Note):
    author: str = ""


class Timed(Reading):
    seconds: int


class Partial(BaseModel):
    hidden: int = Field(0, exclude=True)


class Readings(BaseModel):
    all: list[Reading]


@pytest.mark.parametrize(
    ("hint", "value", "lost"),
    [
        (Note, Signed("x", date.min, "Ann"), "Signed as Note would lose its author"),
        (tuple[Signed, Note], (Signed("x", date.min),) * 2, "author"),
        (Readings, Readings(all=[Timed(value=1, seconds=2)]), "seconds"),
        (list[Partial], [Partial(hidden=1)], "Partial would lose its hidden"),
    ],
)
def test_a_result_that_would_lose_fields_is_refused(world, hint, value, lost):
    @step
    def fetch() -> hint:
        return value

    with pytest.raises(TypeError, match=f"the result of fetch does not fit.*{lost}"):
        world.run(workflow(lambda: fetch(), name="w").start("w"))


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("hint", "value"),
    [(dict, {"a": math.inf}), (float | str, math.nan), (list, LOOP), (dict, {(1, 2): 3})],
)
def test_a_step_whose_result_cannot_be_stored_does_not_run_again(world, hint, value):
    @step
    def pay() -> hint:
        return value

    paying = workflow(lambda: pay(), name="paying")
    with pytest.raises(TypeError, match="the result of pay does not fit"):
        world.run(paying.start("p"))
    assert world.run(paying.resume("p")).failure().questions[0].approvable


def test_a_resumed_sleep_waits_for_what_is_left(world):
    @workflow
    def nap():
        yield from gather([sleep(100), world.again("die", 30)])

    world.kill(nap.start("n"), "die")
    world.later, clock = 40, service(Clock)
    began = run_pure(clock.now()).unwrap()
    assert world.run(nap.resume("n").bind(lambda _: clock.now())).unwrap() == began + 100


@pytest.mark.parametrize(
    ("answer", "result", "runs"), [(Approve(), "PAY", 2), (Supply("done"), "done", 1)]
)
def test_a_step_that_was_cut_off_is_a_question(world, answer, result, runs):
    @workflow
    def paying() -> Do[str]:
        return (yield from world.once("pay"))

    world.kill(paying.start("p"), "pay")
    (question,) = world.run(paying.resume("p"), approvals(lambda _: True)).failure().questions
    assert question.arguments == {"name": "pay"} and world.did == ["pay"]
    world.run(paying.decide(question, answer)).unwrap()
    assert (world.run(paying.resume("p")).unwrap(), len(world.did)) == (result, runs)


def test_one_approval_allows_one_more_try_and_a_refusal_none(world):
    paying = workflow(lambda: world.once("pay"), name="paying")
    world.kill(paying.start("p"), "pay")
    world.run(paying.decide(world.run(paying.resume("p")).failure().questions[0], Approve()))
    world.kill(paying.resume("p"), "pay")
    (question,) = world.run(paying.resume("p")).failure().questions
    world.run(paying.decide(question, Refuse("ask the bank"))).unwrap()
    assert "ask the bank" in str(world.run(paying.resume("p")).failure())
    assert type(world.run(paying.resume("p")).failure()) is Paused
    assert len(world.did) == 2


def test_a_step_has_a_key_retries_and_a_timeout(world):
    keys = []

    @step(repeatable=True, retries=2, timeout=5)
    def flaky(context: ToolContext) -> Do[int]:
        keys.append((context.view.info.id, context.key))
        yield from sleep(10 if len(keys) == 1 else 0)
        return 1 // (len(keys) - 2)

    assert world.run(workflow(lambda: flaky(), name="w").start("w")).unwrap() == 1
    assert keys == [("w", "1")] * 3


def test_a_step_that_timed_out_may_have_taken_effect(world):
    slow = step(world.act, retries=3, timeout=5)
    paying = workflow(lambda: slow("pay", 10), name="paying")
    assert world.run(paying.start("p")).failure() == TimedOut(5)
    assert "cut off" in str(world.run(paying.resume("p")).failure())
    assert world.did == ["pay"]


def test_resume_retries_only_the_failure_that_ended_the_run(world):
    class Declined(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code

    @workflow
    def shop() -> Do[str]:
        try:
            first = yield from world.once("card")
        except Declined as declined:
            first = f"{declined}/{declined.code}"
        return first + (yield from world.once("ship"))

    world.fates = {"card": [Declined(code=7)], "ship": [OSError("no van")]}
    failed = world.run(shop.start("s")).failure()
    assert (type(failed), failed.step, failed.session) == (StepFailed, "once", "s")
    assert "OSError: no van" in str(failed)
    assert world.run(shop.resume("s")).unwrap() == "code 7/7SHIP"
    assert world.did == ["card", "ship", "ship"]


def test_a_failure_that_was_made_up_for_stays(world):
    saga = workflow(lambda: ensuring(world.once("book"), world.once("undo")), name="saga")
    world.fates = {"book": [ValueError("full")]}
    assert world.run(saga.start("s")).failure() == world.run(saga.resume("s")).failure()
    assert world.did == ["book", "undo"]


def test_a_pause_runs_no_finalizer_and_cannot_be_caught(world):
    @workflow
    def guarded() -> Do[int]:
        try:
            return (yield from ensuring(ask_for("How many?", int), world.once("unlock")))
        except Exception:
            return -1

    (question,) = world.run(guarded.start("g")).failure().questions
    assert world.did == []
    world.run(guarded.decide(question, Supply(3)))
    assert (world.run(guarded.resume("g")).unwrap(), world.did) == (3, ["unlock"])


def test_siblings_go_on_and_every_question_is_listed(world):
    def pay(cents: int) -> str:
        world.did.append("tool")
        return "paid"

    payer = Agent(tools=[pay], permissions=[ask("pay")])

    @workflow
    def many():
        asks = [payer.ask("Pay."), *(ask_for(f"Q{n}", int) for n in range(3))]
        late = sleep(5).bind(lambda _: world.once("late", 100))
        return len((yield from gather([*asks, late], 2)))

    later = approvals(lambda _: "pause")
    paused = world.run(many.start("m"), later).failure()
    assert len(paused.questions) == 4 and world.did == ["late"]
    assert set(world.run(many.questions("m")).unwrap()) == set(paused.questions)
    for question in paused.questions:
        world.run(many.decide(question, Supply(1) if question.schema else Approve())).unwrap()
    assert (world.run(many.resume("m"), later).unwrap(), world.did) == (5, ["late", "tool"])


@pytest.mark.parametrize(("seconds", "did"), [(60, ["late"]), (61, [])])
def test_a_long_sleep_does_not_hold_a_pause_back(world, seconds, did):
    late = sleep(seconds).bind(lambda _: world.once("late"))
    job = workflow(lambda: gather([ask_for("Well?", str), late]), name="job")
    (question,) = world.run(job.start("j")).failure().questions
    assert world.did == did
    world.run(job.decide(question, Supply("yes")))
    assert world.run(job.resume("j")).unwrap() == ["yes", "LATE"]


def test_a_pause_cuts_off_no_sibling_outside_a_workflow_either(world):
    def pay(cents: int) -> str:
        return "paid"

    payer = Agent(tools=[pay], permissions=[ask("pay")])
    work = gather([payer.ask("Pay.", key="a"), world.once("slow", 9), payer.ask("Pay.", key="b")])
    done = []
    layers = approvals(lambda _: "pause"), on_event(done.append)
    paused = world.run(gather(work, sleep(20).map(done.append)), *layers).failure()
    assert len({each.session for each in paused.questions}) == 2 and done[-1] is None


def test_a_limit_holds_after_many_answers(world):
    running, most = set(), []

    @step
    def work(n: int) -> Do[None]:
        running.add(n)
        most.append(len(running))
        yield from sleep(1)
        running.remove(n)

    @workflow
    def many():
        yield from gather([ask_for("n", int).bind(work) for _ in range(9)], 3)

    for n, question in enumerate(world.run(many.start("m")).failure().questions):
        world.run(many.decide(question, Supply(n)))
    world.run(many.resume("m")).unwrap()
    assert (len(most), max(most)) == (9, 3)


@pytest.mark.parametrize(("answered", "outcome"), [(50, "yes"), (70, "late"), (None, "late")])
def test_a_deadline_counts_the_time_of_the_answer(world, answered, outcome):
    @workflow
    def asking() -> Do[str]:
        return (yield from attempt(ask_for("Well?", str, timeout=60))).value_or("late")

    (question,) = world.run(asking.start("a")).failure().questions
    if answered:
        world.later = answered
        world.run(asking.decide(question, Supply("yes")))
    world.later = 1000
    assert world.run(asking.resume("a")).unwrap() == outcome
    if not answered:
        assert type(world.run(asking.decide(question, Supply("x"))).failure()) is QuestionClosed


def test_an_answer_that_came_while_a_sibling_worked_beats_its_deadline(world):
    @workflow
    def asking():
        return (yield from gather([ask_for("Well?", str, timeout=60), world.once("long", 100)]))

    answering = sleep(10).bind(lambda _: asking.questions("a"))
    answered = answering.bind(lambda found: asking.decide(found[0], Supply("yes")))
    assert world.run(gather(asking.start("a"), answered)).unwrap() == (["yes", "LONG"], None)


@pytest.mark.parametrize(
    "value", [{1: "a", (2, 3): "b"}, {1, "a"}, "x" * 10_000, Path("a"), Note("x", date.min)]
)
def test_any_arguments_are_told_apart(world, value):
    show = step(lambda it, client: "seen", name="show")

    def version(given):
        return workflow(lambda: show(given, object()).bind(world.again), name="job")

    world.kill(version(value).start("j"), "seen")
    other = (
        value + "y" if isinstance(value, str) else type(value)() if type(value) is not Note else 1
    )
    assert type(world.run(version(other).resume("j")).failure()) is WorkflowChanged
    assert world.run(version(value).resume("j")).unwrap() == "SEEN"


def invalid():
    with pytest.raises(ValidationError) as raised:
        TypeAdapter(list[int]).validate_python(["x", b"\xff"])
    return raised.value


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "gone", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        json.JSONDecodeError("bad", "{", 1),
        ModelError("slow down", "rate_limit", 2),
        ExceptionGroup("tasks", [KeyError("k"), ExceptionGroup("more", [OSError(2, "gone")])]),
        invalid(),
    ],
)
def test_a_handled_error_comes_back_as_its_class(world, error):
    seen = []

    def details(it):
        places = [each["loc"] for each in it.errors()] if hasattr(it, "errors") else None
        return str(it), repr(getattr(it, "exceptions", None)), places

    @workflow
    async def handling():
        try:
            await world.once("first")
        except type(error) as caught:
            seen.append(details(caught))
        await gather([attempt(world.once("second")), world.again("end", 5)])

    world.fates = {"first": [error], "second": [ValueError()]}
    world.kill(handling.start("h"), "end")
    world.run(handling.resume("h")).unwrap()
    assert seen == [details(error)] * 2 and world.did.count("second") == 1


def test_the_order_of_completion_is_kept(world):
    @workflow
    def racing() -> Do[list[str]]:
        order = []
        yield from gather(
            [world.again(n, s).map(order.append) for n, s in zip("abc", (3, 1, 2), strict=True)]
        )
        order.append((yield from race(world.once("slow", 9), world.once("fast", 1))))
        partial = effect(
            lambda: gather([world.once(n, s).map(order.append) for n, s in (("x", 1), ("y", 9))])
        )
        yield from attempt(timeout(partial(), 5))
        yield from world.again("end")
        return order

    world.kill(racing.start("r"), "end")
    before = len(world.did)
    assert world.run(racing.resume("r")).unwrap() == ["B", "C", "A", "FAST", "X"]
    assert world.did[before:] == ["end"]


@pytest.mark.parametrize(
    "change",
    [
        lambda w: [w.again("b"), w.again("a")],
        lambda w: [w.once("a"), w.again("b")],
        lambda w: [w.again("a"), timeout(w.again("b"), 5)],
        lambda w: [w.again("a")],
    ],
)
def test_changed_code_fails_and_runs_nothing(world, change):
    def version(steps):
        @workflow
        def job():
            for each in steps:
                yield from each

        return job

    old = version([world.again("a"), world.again("b"), world.again("c")])
    world.kill(old.start("j"), "c")
    error = world.run(version(change(world)).resume("j")).failure()
    assert (type(error), error.step, world.did) == (WorkflowChanged, "act", ["a", "b", "c"])
    world.run(old.resume("j")).unwrap()


def test_a_new_parameter_keeps_old_runs_on_the_old_path(world):
    @workflow(name="job")
    def old():
        yield from world.once("a")
        yield from world.again("b")

    @workflow(name="job")
    def new(checked: bool = False):
        if checked:
            yield from world.once("check")
        yield from world.once("a")
        yield from world.again("b")

    world.kill(old.start("1"), "b")
    world.run(new.start("1")).unwrap()
    world.run(new.start("2", checked=True)).unwrap()
    assert world.did == ["a", "b", "b", "check", "a", "b"]


@pytest.mark.parametrize("way", ["gather", "wait_for", "timeout", "group"])
def test_asyncio_is_refused_with_what_to_write(world, way):
    agent = Agent("openai/none")

    async def asking():
        return await agent.ask("a")

    @workflow
    async def careless():
        if way == "gather":
            await asyncio.gather(agent.ask("a"), world.once("b"))
        elif way == "wait_for":
            await asyncio.wait_for(asyncio.ensure_future(agent.ask("a")), 5)
        elif way == "timeout":
            async with asyncio.timeout(5):
                await world.once("b")
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(asking())

    with pytest.raises((TypeError, ExceptionGroup)) as raised:
        careless.start("c").run_sync(world.layers)
    assert "write gather" in repr(raised.value)
    assert world.asked == world.did == [*agent.sessions().run_sync().unwrap().sessions] == []


def test_gather_race_and_timeout_take_the_calls_of_async_helpers(world):
    async def both(name, seconds=0):
        return await world.once(name, seconds) + await world.again(name + "2")

    @workflow
    async def helped() -> list[str]:
        first = await race(world.again("slow", 9), timeout(both("a"), 5))
        return [first, *await gather(both("b"), both("c")), *await gather([both("d")], 2)]

    world.kill(helped.start("h"), "d2")
    assert world.run(helped.start("h")).unwrap() == ["AA2", "BB2", "CC2", "DD2"]
    assert sorted(world.did) == ["a", "a2", "b", "b2", "c", "c2", "d", "d2", "d2", "slow"]
    with pytest.raises(TypeError, match="lack @effect"):
        gather([world.act("a plain generator")])


def test_a_step_that_changes_its_arguments_changes_nothing_for_the_workflow(world):
    class Client:
        calls = 0

    @step
    def tidy(names: list[str], client: Client, *, note: Note) -> None:
        names.sort()
        note.title, client.calls = "changed", client.calls + 1

    @workflow
    async def careless(names: list[str], id: str) -> list[str]:
        note = Note("first", date(2026, 1, 1))
        await tidy(names, client, note=note)
        return [*names, note.title, await world.again(id + names[0])]

    client = Client()
    world.kill(careless.start("1", ["b", "a"], "x"), "xb")
    assert world.run(careless.resume("1")).unwrap() == ["b", "a", "first", "XB"]
    assert client.calls == 1


def test_a_service_call_outside_a_step_is_refused(world):
    with pytest.raises(TypeError, match="put it in a step"):
        world.run(workflow(lambda: Agent().send("s", "hi"), name="w").start("w"))


def test_a_workflow_is_a_tool_and_pauses_the_tree(world):
    @workflow
    def confirm(cents: int) -> Do[bool, RunError]:
        return (yield from ask_for(f"Send {cents}?", bool))

    @workflow
    def pay(cents: int) -> Do[str, RunError]:
        """Pay the bill."""
        yield from world.once("hold")
        return (yield from world.once("send")) if (yield from confirm(cents)) else "no"

    agent = Agent(tools=[pay])
    (question,) = world.run(agent.ask("Pay.", session="s", owner="ann")).failure().questions
    assert world.run(agent.questions("s")).unwrap() == [question]
    assert (
        type(world.run(agent.decide(question, Supply(True), owner="bob")).failure())
        is SessionNotFound
    )
    world.run(agent.decide(question, Supply(True), owner="ann")).unwrap()
    assert "SEND" in world.run(agent.resume("s")).unwrap().text
    assert world.did == ["hold", "send"]


@pytest.mark.slow
def test_a_conversation_goes_on_inside_a_workflow(world):
    agent = Agent()

    @workflow
    def chat() -> Do[int, RunError]:
        first = yield from agent.ask("one")
        yield from agent.ask("two", session=first.session)
        yield from agent.ask("three", session="named")
        return 3

    def fresh():
        world.asked.clear()
        return world.layers

    def check(_):
        assert {(r.messages[-1].text, len(r.messages)) for r in world.asked} == {
            ("one", 1),
            ("two", 3),
            ("three", 1),
        }

    assert {each.unwrap() for each in crash_everywhere(chat.start("c"), fresh, check=check)} == {3}


def test_crash_everywhere_takes_a_workflow(world):
    def fresh():
        world.did.clear()
        return world.layers

    def decide(question):
        return Supply("PAY") if world.did else Approve()

    def check(_):
        assert world.did == ["pay"]

    paying = workflow(lambda: world.once("pay"), name="paying").start("p")
    outcomes = crash_everywhere(paying, fresh, decide=decide, check=check)
    assert {each.unwrap() for each in outcomes} == {"PAY"}


def test_budget_usage_owner_and_events_cover_the_tree(world):
    agent, heard = Agent(name="reader"), []

    @workflow
    def reading():
        for n in range(4):
            yield from agent.ask(str(n))
        yield from world.once("done")

    start, listening = reading.start("r", owner="ann"), on_event(heard.append)
    assert type(world.run(start, budget(tokens=40), listening).failure()) is BudgetExceeded
    assert type(world.run(reading.resume("r", owner="bob")).failure()) is SessionNotFound
    world.run(reading.start("whole")).unwrap()
    assert world.run(service(Sessions).view("whole")).unwrap().usage.total == 60
    world.run(start, listening).unwrap()
    assert {info.owner for info in world.run(service(Store).sessions("r")).unwrap()} == {"ann"}

    async def read():
        async with open_runtime(world.layers) as runtime:
            return [event async for event in runtime.events("r")]

    lasting = [event for event in heard if event.position]
    assert asyncio.run(read()) == lasting
    assert sum(isinstance(event, RunEnded) for event in lasting) == 7


def test_a_runtime_starts_a_workflow_in_the_background(world):
    napping = workflow(lambda: sleep(3600).bind(lambda _: world.once("up")), name="nap")

    async def main():
        async with open_runtime(world.layers.add(provide(Clock).value(ManualClock()))) as runtime:
            started = (await runtime.start(napping.start("n"))).unwrap()
            return started.session, (await started.result()).unwrap()

    assert asyncio.run(main()) == ("n", "UP")


def test_a_key_makes_a_prompt_safe_to_repeat(world):
    agent = Agent()
    first = world.run(agent.ask("one", key="k", output=Note)).unwrap()
    world.run(agent.ask("two", session=first.session)).unwrap()
    assert world.run(agent.ask("one", key="k", output=Note)).unwrap() == first
    assert "is invalid" in str(world.run(agent.ask("one", key="k", output=list[int])).failure())
    assert "another prompt" in str(world.run(agent.ask("other", key="k")).failure())
    assert world.run(agent.ask("one", key="k", owner="bob")).unwrap().session != first.session
    assert len(world.asked) == 3


def test_tracing_and_the_report_show_the_whole_tree(world, tmp_path, capsys):
    agent, spans, provider = Agent(name="reader"), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))

    @workflow
    def job():
        yield from gather(agent.ask("a"), world.once("b"))
        return (yield from ask_for("Go on?", bool))

    db = str(tmp_path / "db")
    job.start("j").run_sync(world.layers.add(store(db), tracing(tracer_provider=provider)))
    *below, top = spans.get_finished_spans()
    assert (top.name, {each.context.trace_id for each in below}) == (
        "invoke_agent job",
        {top.context.trace_id},
    )
    assert {"invoke_agent reader", "execute_tool once"} < {each.name for each in below}
    assert invoke(["sessions", "show", "j", "--db", db]) == 0
    shown = capsys.readouterr().out
    assert all(each in shown for each in ("workflow, 15 tokens", "reader", "2 done", "Go on?"))
    assert invoke(["resume", "j", "--db", db, "--answer", "once"]) == 3
    assert "from its code" in capsys.readouterr().err
    assert job.resume("j").run_sync(world.layers.add(store(db))).unwrap() is True


def test_a_budget_counts_the_named_sessions_that_a_workflow_asks(world):
    agent = Agent()

    @workflow
    def job():
        for n in range(9):
            yield from agent.ask("a", session=f"s{n}")

    for _ in range(2):
        assert type(world.run(job.start("j"), budget(tokens=40)).failure()) is BudgetExceeded
    assert len(world.asked) == 3


def test_a_budget_reads_each_session_a_few_times(world):
    def reads(count):
        agent, seen = Agent(), []
        job = workflow(
            lambda: gather([agent.ask(str(n)) for n in range(count)], 4).map(len), name="job"
        )
        counting = intercept(lambda call, proceed: seen.append(call) or proceed, Store)
        assert world.run(job.start(str(count)), budget(tokens=10**6), counting).unwrap() == count
        return len(seen)

    assert reads(200) < 5 * reads(50)


class Invoice(BaseModel):
    due: date


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_run_keeps_what_had_finished_and_cleans_nothing_up(world, backend):
    @step(repeatable=True)
    async def bill(invoice: Invoice, hangs: bool) -> Invoice:
        world.did.append(hangs)
        if hangs and world.did.count(True) == 1:
            await anyio.wait_all_tasks_blocked()
            scope.cancel()
            await anyio.sleep_forever()
        return invoice

    @workflow
    async def billing(invoice: Invoice) -> list[Invoice]:
        both = gather([bill(invoice, False), bill(invoice, True)])
        return await ensuring(both, world.once("unlock"))

    async def main():
        nonlocal scope
        with anyio.CancelScope() as scope:
            await billing.start("b", invoice).run(world.layers)
        return await billing.resume("b").run(world.layers)

    scope, invoice = None, Invoice(due=date.min)
    assert anyio.run(main, backend=backend).unwrap() == [invoice] * 2
    assert sorted(world.did[:2]) == [False, True] and world.did[2:] == [True, "unlock"]


def test_a_step_may_use_asyncio_and_ask_agents(world):
    agent = Agent()

    @step(repeatable=True)
    async def both() -> int:
        return len(await asyncio.gather(agent.ask("a"), agent.ask("b")))

    assert workflow(lambda: both(), name="w").start("w").run_sync(world.layers).unwrap() == 2
    assert world.run(service(Sessions).view("w")).unwrap().usage.total == 30


def test_a_fork_goes_on_with_its_own_children(world):
    def pay(cents: int) -> str:
        world.did.append("paid")
        return "paid"

    payer, later = Agent(tools=[pay], permissions=[ask("pay")]), approvals(lambda _: "pause")
    job = workflow(lambda: payer.ask("Pay.").map(lambda answer: answer.session), name="job")
    world.run(job.start("j"), later)
    copy = world.run(payer.fork("j"), seed=5).unwrap()
    world.run(job.decide(*world.run(job.questions(copy)).unwrap(), Approve())).unwrap()
    assert world.run(job.resume(copy), later).unwrap().startswith(f"{copy}/")
    assert (type(world.run(job.resume("j"), later).failure()), world.did) == (Paused, ["paid"])


def test_a_worker_that_is_stopping_finishes_its_step_and_starts_no_other(world):
    job = workflow(lambda: gather([world.once(name, 5) for name in "ab"], 1), name="job")
    world.run(job.start("j"), around(Loop.step)(lambda inner, session: Paused("")))
    stopping = advance("j", lambda: bool(world.did))
    assert world.run(stopping, *serving(job)).unwrap().alarm < 1
    assert world.did == ["a"]
    assert world.run(job.resume("j")).unwrap() == ["A", "B"]


def test_a_recording_stands_in_for_steps_and_agents(world, tmp_path):
    agent = Agent()

    @workflow
    def job():
        answers = yield from gather(
            [world.once(n, s).bind(agent.ask) for n, s in [("a", 9), ("b", 1)]]
        )
        return [each.text for each in answers]

    first = world.run(job.start("j"), record(tmp_path / "tape")).unwrap()
    world.did.clear()
    again = run_pure(job.start("k"), doubles(ScriptedModel()).add(replay(tmp_path / "tape")))
    assert (again.unwrap(), world.did) == (first, [])


def test_an_agents_approval_waits_though_no_layer_asks_anyone():
    paid = []

    def pay() -> None:
        paid.append(1)

    class Shop:
        async def refund(self) -> str:
            return (await Agent(tools=[pay], permissions=[ask("pay")]).ask("Pay.")).text

    with pytest.raises(TypeError, match="is a method"):
        workflow(Shop.refund)
    refund, world = workflow(Shop().refund), doubles(ScriptedModel(call("pay"), "Paid."))
    (question,) = run_pure(refund.start("r"), world).failure().questions
    run_pure(refund.decide(question, "once"), world).unwrap()
    assert (run_pure(refund.resume("r"), world).unwrap(), paid) == ("Paid.", [1])


def test_a_stored_error_keeps_its_file_name(tmp_path):
    @step
    def read() -> str:
        return (tmp_path / "gone").read_text()

    @workflow
    async def reading() -> str:
        try:
            return await read()
        except FileNotFoundError as error:
            await ask_for("Go on?", bool)
            return error.filename

    world = doubles(ScriptedModel())
    (question,) = run_pure(reading.start("r"), world).failure().questions
    run_pure(reading.decide(question, Supply(True)), world).unwrap()
    assert run_pure(reading.resume("r"), world).unwrap() == str(tmp_path / "gone")


def test_a_secret_that_would_come_back_masked_is_refused_before_anything_runs(world):
    class Login(BaseModel):
        token: SecretStr

    @step
    def log_in() -> list[Login]:
        world.did.append("in")

    @step
    def use(token: SecretStr) -> int:
        return len(token.get_secret_value())

    @workflow
    def given(token: SecretStr): ...

    for start in (lambda: given.start("g", SecretStr("x")), workflow(lambda: log_in(), name="w")):
        with pytest.raises(TypeError, match="cannot keep the secret"):
            world.run(start())
    passing = workflow(lambda: use(SecretStr("abc")), name="passing")
    assert (world.run(passing.start("p")).unwrap(), world.did) == (3, [])


def test_a_limited_gather_takes_its_branches_in_order_and_to_their_ends(world):
    def branch(name):
        inner = gather([world.once(f"{name}{n}", 1 + n % 2) for n in range(4)], 2)
        return timeout(inner.bind(lambda _: world.once(f"{name}-end", 1)), 5.5)

    job = workflow(lambda: gather(map(branch, "abcdef"), 2).map(len), name="job")
    assert world.run(job.start("j")).unwrap() == 6
    assert "".join(dict.fromkeys(name[0] for name in world.did)) == "abcdef"


@pytest.mark.parametrize("as_tool", [False, True])
def test_an_approval_waits_in_a_named_session_and_in_a_workflow_that_is_a_tool(world, as_tool):
    payer = Agent(tools=[tool(lambda cents: "paid", name="pay")], permissions=[ask("pay")])

    @workflow
    async def pay(cents: int) -> None:
        await payer.ask("Pay.", session=None if as_tool else "own")

    start = Agent(tools=[pay]).ask("Pay.", key="k") if as_tool else pay.start("p", 5)
    (question,) = world.run(start).failure().questions
    world.run(pay.decide(question, Approve())).unwrap()
    world.run(start).unwrap()
    assert "paid" in [request.messages[-1].text for request in world.asked]


def test_odd_arguments_are_the_same_in_a_second_run(world):
    @dataclass
    class Job:
        name: str
        note: str | None = None

    @workflow
    def job(given: Job) -> Do[int]:
        return (yield from step(lambda path: len(path), name="size")("caf\udce9"))

    decoded = msgspec.json.decode('{"name": "a"}', type=Job)  # Its default is only the class's.
    assert [world.run(job.start("j", each)).unwrap() for each in (decoded, Job("a"))] == [4, 4]

    @workflow
    def nosy(context: ToolContext): ...

    with pytest.raises(TypeError, match="cannot take a context"):
        nosy.start("n", None)
