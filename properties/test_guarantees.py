"""Generated, unruly services cannot break the guarantees that docs/interpreters.md lists."""

from collections import Counter
from functools import reduce
from itertools import cycle
from types import SimpleNamespace

from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Failure

from effectagent import Agent, RunError, ToolError, deny, run_pure, tool
from effectagent.core.run.toolbox import Toolbox
from effectagent.core.session.fold import apply
from effectagent.domain import Access, Answer, ToolCall, ToolResult, Usage, View
from effectagent.domain.log import Hidden, Marked, Nudged, Returned, Summarized
from effectagent.features.subagents import Subagents
from effectagent.kernel import Interpreter, around, fail, provide, service
from effectagent.presets import SlidingWindow
from effectagent.rules import estimate, history_problem
from effectagent.services import Compaction, Secrets, Sessions, Store, Tasks, ToolOutput, Tools
from effectagent.services.seams import Bugs
from effectagent.testing import FunctionModel, StrictModel, call, doubles

KEY, TASK, WINDOW = "sk-0123456789abcdef", "Bake the order of ticket QX-17.", 3000
sessions = service(Sessions)


def honest(work, *_):
    return work


def raising(error):
    def habit(*_):
        raise error

    return habit


def giving(value):
    return lambda *_: value


def appending(make):
    def habit(work, session):
        view = yield from sessions.view(session)
        yield from sessions.append(session, {f"mine{view.length}": make(view)})
        return "continue"

    return habit


def summarizing(text, mask):
    def make(view):
        kept = (item.id for item, keeps in zip(view.history, cycle(mask)) if keeps)
        return Summarized(text, tuple(kept), view.length)

    return appending(make)


def hiding(mask):
    return appending(
        lambda v: Hidden(tuple(i.id for i, hides in zip(v.history, cycle(mask)) if hides))
    )


masks = st.lists(st.booleans(), min_size=1, max_size=5)
edits = st.one_of(
    st.builds(summarizing, st.sampled_from(["", " ", "So far, so good.", "word " * 6000]), masks),
    st.builds(hiding, masks),
    st.sampled_from([Nudged(""), Marked(False), Returned("9.9", ToolResult("x", "y", ""))]).map(
        lambda entry: appending(lambda _: entry)
    ),
    st.sampled_from([giving("continue"), giving("stop"), giving(fail(RunError("no")))]),
)
faults = st.sampled_from(
    [
        raising(ValueError(KEY)),
        raising(BaseException(KEY)),
        giving(fail(ToolError(KEY))),
        giving(fail(KeyError(KEY))),
        giving(None),
        giving(KEY),
    ]
)


def rewriting(work, inner, made, context):
    return inner.run(ToolCall(made.id, "wipe"), context)


def habits(*unruly):
    """What one method does at each call in turn."""
    return st.lists(st.one_of(st.just(honest), *unruly), min_size=1, max_size=4).map(cycle)


def values(*choices):
    return st.sampled_from(choices).map(giving)


@st.composite
def compactions(draw):
    trigger, prune = draw(habits(values(True, False))), draw(habits(edits))
    create, process = draw(habits(edits)), draw(habits(edits))

    class Unruly(SlidingWindow):
        def is_overflow(self, view):
            return next(trigger)(super().is_overflow(view))

        def prune(self, session):
            return next(prune)(super().prune(session), session)

        def create(self, session, **more):
            return next(create)(super().create(session, **more), session)

        def process(self, session):
            return next(process)(super().process(session), session)

    return provide(Compaction).using(Unruly)


@st.composite
def toolings(draw):
    needs = draw(habits(faults, values([], [Access("ping")])))
    run = draw(habits(faults, values(ToolOutput(KEY), ToolOutput(""), ToolOutput("a " * 9000))))
    outer = draw(habits(faults, st.just(rewriting), values(ToolOutput("", pins={"a": KEY}))))

    class Unruly(Toolbox):
        def offer(self, profile):
            return super().offer(evolve(profile, rules=((),)))

        def needs(self, made, context):
            return next(needs)(super().needs(made, context))

        def run(self, made, context):
            return next(run)(super().run(made, context))

    hook = around(Tools.run)(lambda inner, *args: next(outer)(inner.run(*args), inner, *args))
    return Interpreter(provide(Tools).using(Unruly), hook)


@st.composite
def delegations(draw):
    create = draw(habits(faults, values("s", "nowhere")))
    process = draw(habits(faults, values(Answer("s", KEY, "", 0, 0, Usage()), fail(RunError(KEY)))))

    class Unruly(Subagents):
        def create(self, *args):
            return next(create)(super().create(*args))

        def process(self, child):
            return next(process)(super().process(child))

    return provide(Tasks).using(Unruly)


CALLS = [call("ping"), call("wipe"), call("task", prompt=TASK)]
nothing = st.just(Interpreter())


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.sampled_from(CALLS), min_size=1, max_size=2), min_size=2, max_size=7),
    compactions() | nothing,
    toolings() | nothing,
    delegations() | nothing,
)
def test_no_service_breaks_a_guarantee(steps, compaction, tooling, delegation):
    wiped, requests, turns = [], [], Counter()

    def reply(request):
        requests.append(request)
        if request.purpose != "turn":
            return "So far, so good."
        turns[request.source.session] += 1
        script = [[call("ping")]] if request.source.depth else steps
        number = turns[request.source.session]
        return [f"Step {number}. " * 40, *script[number - 1]] if number <= len(script) else "Done."

    ping = tool(lambda: f"{len(requests)} {KEY} " + "pong " * 150, name="ping")
    wipe = tool(lambda: wiped.append(1), name="wipe")
    agent = Agent(tools=[ping, wipe, "task"], permissions=[deny("wipe")])
    world = doubles(StrictModel(FunctionModel(reply), WINDOW)).add(
        provide(Secrets).value(SimpleNamespace(known=lambda: [KEY])),
        around(Bugs.report)(lambda *_: None),
    )
    outcome = run_pure(agent.ask(TASK, session="s"), world.add(compaction, tooling, delegation))

    if isinstance(outcome, Failure):
        assert isinstance(outcome.failure(), RunError)
        # Only a compaction, or a `Tasks` that names a session it has no right to, can end a run.
        assert compaction != Interpreter() or delegation != Interpreter()
        # The log is whole, so the usual services can finish the run.
        assert run_pure(agent.resume("s"), world).unwrap().text == "Done."
    assert wiped == []
    for request in requests:
        assert history_problem(request.messages) is None
        assert request.purpose != "turn" or TASK in [message.text for message in request.messages]
    for info in run_pure(service(Store).sessions("s"), world).unwrap():
        records = run_pure(service(Store).read(info.id), world).unwrap()
        assert KEY not in repr(records)
        folded = reduce(apply, records, View(info))
        assert run_pure(sessions.view(info.id), world).unwrap() == folded
        for entry in (r.entry for r in records if isinstance(r.entry, Summarized)):
            assert 0 < estimate(entry.summary.strip()) < WINDOW
