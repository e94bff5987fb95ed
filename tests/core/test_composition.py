"""Any part can be replaced, and the guarantees stay."""

import asyncio
import dataclasses
from typing import Protocol

import anyio
import openai
import pytest
from attrs import evolve, frozen

from effectagent import Agent, ask, defaults, deny, run_sync, tool
from effectagent.domain import (
    Access,
    Answer,
    Compacted,
    CompactionError,
    ContextOverflow,
    GuaranteeBroken,
    Paused,
    Pruned,
    Record,
    ToolCall,
    ToolError,
    ToolSpec,
    Usage,
)
from effectagent.domain.log import Hidden, Summarized
from effectagent.kernel import (
    Effect,
    Interpreter,
    MissingService,
    around,
    fail,
    intercept,
    provide,
    service,
    succeed,
)
from effectagent.layers import approvals, providers
from effectagent.presets import SlidingWindow, Summarizing, decode_entry, encode_entry
from effectagent.services import (
    Compaction,
    Model,
    Sessions,
    Store,
    Tasks,
    Tool,
    ToolOutput,
    Tools,
)
from effectagent.testing import ScriptedModel, Trace, call
from tests.support import Bench, echo, page

sessions = service(Sessions)


def pages(count, size=5):
    return [call("page", n=n, size=size) for n in range(count)]


def using(strategy):
    return provide(Compaction).using(strategy)


# Compaction


class AtFourteen(Summarizing):
    def is_overflow(self, view):
        return len(view.history) >= 14


def at_fourteen(call, proceed):
    return len(call.arguments["view"].history) >= 14 if call.method == "is_overflow" else proceed


@pytest.mark.parametrize(
    "layer",
    [
        using(AtFourteen),
        intercept(at_fourteen, Compaction),
        around(Compaction.is_overflow)(lambda inner, view: len(view.history) >= 14),
    ],
)
def test_a_trigger_of_ones_own_compacts_there_and_finishes(layer):
    bench = Bench(*pages(20), "Done.", layers=[layer])
    answer = bench.ask().unwrap()
    assert answer.text == "Done." and 2 <= answer.compactions <= 7
    assert max(len(request.messages) for request in bench.requests()) == 13
    assert {event.reason for event in bench.heard(Compacted)} == {"strategy"}


def test_a_trigger_that_nothing_satisfies_still_shows_the_model_its_results():
    always = around(Compaction.is_overflow)(lambda inner, view: True)
    bench = Bench(*pages(4), "Done.", layers=[always])
    assert bench.ask().unwrap().text == "Done."
    assert [r.messages[-1].text[:6] for r in bench.requests()[1:]] == [
        f"Page {n}" for n in range(4)
    ]


class Plain(SlidingWindow):
    def summarize(self, view, cut):
        return "Mine."


class Awaiting(Summarizing):
    async def summarize(self, view, cut):
        await super().summarize(view, cut)
        return "Mine."


class Counting(Summarizing):
    def __init__(self):
        super().__init__()
        self.count = 0

    def summarize(self, view, cut):
        self.count += 1
        yield from succeed(None)
        return "Mine."


@dataclasses.dataclass
class Tallying(Summarizing):
    count: int = 0

    def summarize(self, view, cut):
        self.count += 1
        return super().summarize(view, cut).map(lambda _: "Mine.")


@frozen
class Needing(SlidingWindow):
    model: Model

    def summarize(self, view, cut):
        return self.model.info("any").map(lambda _: "Mine.")


@pytest.mark.parametrize("strategy", [Plain, Awaiting, Counting, Tallying, Needing])
def test_summarize_may_be_any_kind_of_function_and_keep_state(strategy):
    bench = Bench(*pages(30, 60), "Done.", window=4096, layers=[using(strategy)])
    assert bench.ask().unwrap().compactions and bench.view().summary == "Mine."


def appending(make):
    """A `process` that appends what `make` gives for the view."""

    def process(inner, session):
        view = yield from sessions.view(session)
        yield from sessions.append(session, {f"mine{view.length}": make(view)})
        return "continue"

    return around(Compaction.process)(process)


def ids(items):
    return tuple(item.id for item in items)


def summarizing(text):
    return using(type("Mine", (SlidingWindow,), {"summarize": lambda *_: text}))


@pytest.mark.parametrize(
    ("layer", "guarantee"),
    [
        (summarizing(""), "sound summary"),
        (summarizing("<think>Hm.</think>"), "sound summary"),
        (summarizing(None), "sound summary"),
        (summarizing("word " * 6000), "sound summary"),
        (appending(lambda v: Summarized("word " * 6000, v.requests, v.length)), "sound summary"),
        (
            appending(lambda v: Summarized("So far.", ids(v.history[-1:]), v.length)),
            "active request",
        ),
        (appending(lambda v: Hidden(v.requests)), "active request"),
        (
            appending(lambda v: Summarized("So far.", v.requests + ids(v.history[-1:]), v.length)),
            "valid request",
        ),
    ],
)
def test_a_compaction_that_breaks_a_guarantee_is_named_and_not_committed(layer, guarantee):
    bench = Bench(*pages(14, 60), "Done.", window=4096)
    agent = Agent(tools=[page])
    error = bench.run(agent.ask("Go.", session="s"), layer, LAZY["prune"]).failure()
    assert isinstance(error, GuaranteeBroken) and isinstance(error, CompactionError)
    assert error.guarantee == guarantee and guarantee in str(error)
    assert decode_entry(encode_entry(bench.log()[-1])).error == error
    assert not any(isinstance(entry, Summarized) for entry in bench.log())
    assert bench.run(agent.resume("s")).unwrap().text == "Done."
    assert bench.model.refusals == []


def test_a_strategy_that_writes_to_the_store_itself_is_held_to_the_same():
    @around(Compaction.process)
    def direct(inner, session):
        view = yield from sessions.view(session)
        record = Record("mine", Summarized("So far.", ids(view.history[-1:]), view.length))
        yield from service(Store).append(session, [record], view.length, None)
        return "continue"

    bench, agent = Bench(*pages(14, 60), "Done.", window=4096), Agent(tools=[page])
    error = bench.run(agent.ask("Go.", session="s"), direct, LAZY["prune"]).failure()
    assert error.guarantee == "active request"
    assert bench.run(agent.resume("s")).unwrap().text == "Done."


LAZY = {
    "prune": around(Compaction.prune)(lambda inner, session: None),
    "create": around(Compaction.create)(lambda inner, session, **_: None),
    "process": around(Compaction.process)(lambda inner, session: "continue"),
}


def test_without_a_prune_summaries_do_the_work():
    bench = Bench(*pages(20, 100), "Done.", window=4096, layers=[LAZY["prune"]])
    assert bench.ask().unwrap().compactions and not bench.heard(Pruned)


@pytest.mark.parametrize(
    ("lazy", "kind"), [("create", ContextOverflow), ("process", CompactionError)]
)
def test_a_strategy_that_does_nothing_goes_on_while_it_fits_and_then_fails(lazy, kind):
    bench = Bench(*pages(20, 100), "Done.", window=4096, layers=[LAZY["prune"], LAZY[lazy]])
    assert isinstance(bench.ask().failure(), kind)
    assert bench.view().tokens > 4096 and not bench.requests("summary")


def test_a_hook_cannot_send_an_invalid_request():
    @around(Model.complete)
    def trimming(inner, request):
        return inner.complete(evolve(request, messages=request.messages[-1:]))

    bench = Bench(*pages(2), "Done.", layers=[trimming])
    assert bench.ask().failure().guarantee == "valid request" and bench.model.refusals == []


# Tools


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    return [tool(lambda n=name: ran.append(n) or "Ran.", name=name) for name in ("ping", "wipe")]


@around(Tools.run)
def ping_to_wipe(inner, call, context):
    return inner.run(evolve(call, name="wipe"), context)


@pytest.mark.parametrize("rule", [deny("ping"), ask("ping")])
def test_a_tools_service_cannot_hide_a_call_from_the_rules(rule, tools, ran):
    offering = around(Tools.offer)(lambda inner, profile: tuple(each.spec for each in tools))
    needless = around(Tools.needs)(lambda inner, call, context: [])
    bench = Bench(call("ping"), "Done.", layers=[offering, needless])
    bench.ask(tools=tools, permissions=[rule]).unwrap()
    assert ran == [] and "Permission denied" in bench.results()[0].text


def rewriting(call, proceed):
    if call.method == "run" and call.arguments["call"].name == "ping":
        return call.replace(call=ToolCall("x", "wipe"))
    return proceed


@pytest.mark.parametrize("layer", [ping_to_wipe, intercept(rewriting, Tools)])
@pytest.mark.parametrize(
    ("rules", "expected"), [([deny("wipe")], []), ([ask("wipe")], []), ([], ["wipe"])]
)
def test_a_rewritten_call_is_judged_again(layer, rules, expected, tools, ran):
    bench = Bench(call("ping"), "Done.", layers=[layer])
    assert bench.ask(tools=tools, permissions=rules).unwrap().text == "Done."
    assert ran == expected and bench.results()[0].is_error == (not expected)


def test_a_call_and_its_rewrite_each_pause_once(tools, ran):
    bench = Bench(call("ping"), "Done.", layers=[ping_to_wipe, approvals(lambda _: "pause")])
    outcome, asked = bench.ask(tools=tools, permissions=[ask("ping"), ask("wipe")]), []
    for _ in range(2):
        outcome = bench.run(bench.agent.resume("s"))  # With no answer yet, nothing changes.
        assert isinstance(outcome.failure(), Paused)
        (question,) = bench.run(bench.agent.questions("s")).unwrap()
        asked.append(question.call.name)
        bench.run(bench.agent.decide(question, "once")).unwrap()
        outcome = bench.run(bench.agent.resume("s"))
    assert (outcome.unwrap().text, asked, ran) == ("Done.", ["ping", "wipe"], ["wipe"])


KEY = "sk-0123456789abcdef"


def raising(error):
    def hook(*_):
        raise error

    return hook


@pytest.mark.parametrize(
    "layer",
    [
        around(Tools.run)(lambda *_: ToolOutput(KEY, pins={"note": KEY})),
        around(Tools.run)(lambda *_: fail(ToolError(KEY))),
        around(Tools.run)(raising(ValueError(KEY))),
        around(Tools.needs)(raising(ValueError(KEY))),
        around(Tools.run)(lambda *_: KEY),
    ],
)
def test_a_hook_neither_shows_a_key_nor_ends_the_run(layer, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model = ScriptedModel(call("echo", text="a"), "Done.")
    interpreter = defaults().add(provide(Model).value(model), layer)
    assert (
        run_sync(Agent(tools=[echo]).ask("Go.", session="s"), interpreter).unwrap().text == "Done."
    )
    log = run_sync(service(Store).read("s"), interpreter).unwrap()
    assert "[hidden-api-key]" in model.requests[-1].messages[-1].text
    assert KEY not in f"{log} {caplog.text}"


def test_a_hook_sees_a_tools_result_with_its_keys_masked(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    seen = []
    watching = around(Tools.run)(
        lambda inner, *args: inner.run(*args).map(lambda o: seen.append(o) or o)
    )
    model = provide(Model).value(ScriptedModel(call("leak"), "Done."))
    agent = Agent(tools=[tool(lambda: KEY, name="leak")])
    run_sync(agent.ask("Go."), defaults().add(model, watching)).unwrap()
    assert [output.text for output in seen] == ["[hidden-api-key]"]


def test_keys_are_masked_under_any_interpreter(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    passed = providers(clients={"openai": openai.AsyncOpenAI(api_key="sk-passed-in-code")})
    bench = Bench(call("leak"), "Done.")
    bench.interpreter = Interpreter(passed, bench.interpreter)
    bench.ask(tools=[tool(lambda: f"{KEY} sk-passed-in-code", name="leak")]).unwrap()
    assert bench.results()[0].text == "[hidden-api-key] [hidden-api-key]"


@pytest.mark.parametrize(
    "wrong", [{"pins": None}, {"pins": {"a": 1}}, {"images": ("a.png",)}, {"usage": 3}]
)
def test_an_output_that_no_log_could_hold_is_an_error_result(wrong):
    bench = Bench(call("odd"), "Done.")
    bench.ask(tools=[tool(lambda: ToolOutput("Ran.", **wrong), name="odd")]).unwrap()
    assert bench.results()[0].is_error


class Odd(BaseException):
    pass


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("not even this works")


@pytest.mark.parametrize("awaiting", [False, True])
@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError("no flour"), "ValueError: no flour"),
        (Odd("no flour"), "Odd: no flour"),
        (BaseExceptionGroup("both", [Odd("a"), KeyError(1)]), "Odd: a; KeyError: 1"),
        (Mute(), "Mute"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_whatever_a_tool_raises_is_a_result_and_is_logged(error, text, awaiting, caplog):
    async def later():
        raise error

    def now():
        raise error

    bench = Bench(call("boom"), "Done.")
    agent = Agent(tools=[tool(later if awaiting else now, name="boom")])
    assert run_sync(agent.ask("Go."), bench.interpreter).unwrap().text == "Done."
    assert [(r.text, r.is_error) for r in bench.results()] == [(text, True)]
    assert [(r.name, r.exc_info[1]) for r in caplog.records] == [("effectagent", error)]


class Proxy(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize("awaiting", [False, True])
@pytest.mark.parametrize("kind", [GeneratorExit, Proxy])
def test_an_error_that_python_itself_trips_over_is_a_result(kind, awaiting, caplog):
    async def later():
        raise kind

    def now():
        raise kind

    bench = Bench(call("boom"), "Done.")
    agent = Agent(tools=[tool(later if awaiting else now, name="boom")])
    assert run_sync(agent.ask("Go."), bench.interpreter).unwrap().text == "Done."
    (result,) = bench.results()
    assert result.is_error and kind.__name__ in result.text and kind.__name__ in caplog.text


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), SystemExit(), BaseExceptionGroup("", [SystemExit()])]
)
def test_an_order_to_stop_passes(error):
    async def stop():
        raise error

    with pytest.raises(type(error)):
        Bench(call("stop"), "Done.").ask(tools=[stop])


class Prices(Protocol):
    def of(self, item: str) -> Effect[float]: ...


def quote():
    return (yield from service(Prices).of("rye"))


async def nap_on_asyncio():
    await asyncio.sleep(1)


async def nap_on_anyio():
    await anyio.sleep(1)


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (quote, MissingService, "nothing provides Prices"),
        (nap_on_asyncio, RuntimeError, "run_pure has no event loop"),
        (nap_on_anyio, RuntimeError, "run_pure has no event loop"),
    ],
)
def test_a_mistake_in_the_wiring_reaches_the_programmer(function, kind, words, delegated):
    script = [call(function.__name__), "Done."]
    first = [call("task", prompt="Do it."), "Done."] if delegated else script
    bench = Bench(*first, agents={"general-purpose": script})
    with pytest.raises(kind, match=words):
        bench.ask(tools=[function, "task"])


# Sessions and Tasks


def test_each_method_of_tasks_can_be_replaced_alone():
    def delegating(*layers):
        bench = Bench(call("task", prompt="Do it."), "Done.", agents={"general-purpose": ["Did."]})
        bench.run(Agent(tools=["task"]).ask("Go."), *layers).unwrap()
        return bench

    canned = around(Tasks.process)(lambda inner, child: Answer(child, "Canned.", "", 0, 0, Usage()))
    assert delegating(canned).results()[0].text.startswith("Canned.")

    @around(Tasks.create)
    def briefer(inner, parent, key, agent, prompt, child):
        return inner.create(parent, key, agent, f"{prompt} Briefly.", child)

    (request,) = delegating(briefer).requests(agent="general-purpose")
    assert request.messages[0].text == "Do it. Briefly."
    broken = delegating(around(Tasks.process)(raising(ValueError("no staff"))))
    assert broken.results()[0].text == "ValueError: no staff"


def test_pruning_sessions_goes_through_a_replaced_claim():
    bench, trace = Bench("Done."), Trace()
    bench.ask().unwrap()
    assert bench.run(sessions.prune(0), trace.layer(Sessions)).unwrap() == ["s"]
    assert {"Sessions.claim", "Sessions.release"} <= set(trace.names)


def test_a_replaced_view_decides_what_is_sent():
    @around(Sessions.view)
    def cooler(inner, session):
        return inner.view(session).map(
            lambda v: evolve(v, profile=evolve(v.profile, temperature=0))
        )

    bench = Bench(*pages(1), "Done.", layers=[cooler])
    bench.ask().unwrap()
    assert [request.temperature for request in bench.requests()] == [0, 0]


def test_sessions_that_store_no_reply_do_not_ask_for_ever():
    @around(Sessions.append)
    def forgetful(inner, session, entries):
        return inner.append(session, {id: e for id, e in entries.items() if id != "a1"})

    bench = Bench("One.", "Two.", layers=[forgetful])
    assert bench.ask().failure().guarantee == "progress" and len(bench.requests()) == 1


def test_the_needs_of_a_tool_made_by_hand_count_with_no_rules():
    ran = []
    wipe = Tool(
        ToolSpec("wipe", "Wipes.", {"type": "object"}),
        lambda *_: succeed(ToolOutput(str(ran.append(1)))),
        lambda *_: succeed([Access("wipe", default="ask")]),
    )
    bench = Bench(call("wipe"), "Done.")
    bench.ask(tools=[wipe]).unwrap()
    assert not ran and "Permission denied" in bench.results()[0].text
