"""The tracing layer, with the real SDK."""

import json
from collections import Counter

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from effectagent import Agent, CompactionConfig, allow, ask, defaults, run, run_pure
from effectagent.backends.providers.catalog import PRESETS
from effectagent.domain import AgentSpec, AssistantMessage, ModelError, Reply, Usage
from effectagent.extras import MissingExtra
from effectagent.features.tracing import tracing
from effectagent.kernel import Do, effect, gather, race, sleep, succeed
from effectagent.services import Approval, Remote
from effectagent.testing import FunctionModel, ScriptedApproval, ScriptedModel, call, doubles
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer

ERROR = trace.StatusCode.ERROR


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("user")

    def over(self, model, **more):
        return doubles(model).add(tracing(tracer_provider=self.provider, **more))

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return Counter(map(path, self.spans))


@pytest.fixture
def traces(caplog):
    yield Traces()
    assert [
        r for r in caplog.get_records("call") if r.name != "effectagent"
    ] == []  # The SDK logs a bad attribute or a failed detach.
    assert trace.get_current_span() is trace.INVALID_SPAN


RUNTIMES = {
    "asyncio": lambda work, layers: anyio.run(run, work, layers),
    "trio": lambda work, layers: anyio.run(run, work, layers, backend="trio"),
    **{f"seed {n}": lambda work, layers, n=n: run_pure(work, layers, seed=n) for n in range(8)},
}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_spans_nest_across_concurrent_tools_subagents_and_runs(traces, runtime):
    def work(who: str) -> Do[str]:
        """Work."""
        with traces.tracer.start_as_current_span(f"own {who}"):
            yield from sleep(0.01)
            traces.tracer.start_span(f"inner {who}").end()
        return "done"

    def model(request):
        who = request.source.agent
        if len(request.messages) > 1:
            return "done"
        tasks = [call("task", agent=name, prompt="go") for name in "ab" if who == "main"]
        return [call("work", who=who), call("work", who=who), *tasks]

    agent = Agent("p/m", tools=[work], subagents=[Agent(name="a"), Agent(name="b")])
    with traces.tracer.start_as_current_span("request"):
        twice = gather([agent.ask("x"), agent.ask("y")])
        RUNTIMES[runtime](twice, traces.over(FunctionModel(model))).unwrap()

    main = "request > invoke_agent main"
    expected = {"request": 1, f"{main} > execute_tool task": 4}
    for who in ("main", "a", "b"):
        at = main if who == "main" else f"{main} > execute_tool task > invoke_agent {who}"
        tool = f"{at} > execute_tool work"
        expected |= {at: 2, f"{at} > chat m": 4, tool: 4, f"{tool} > own {who}": 4}
        expected[f"{tool} > own {who} > inner {who}"] = 4
    assert traces.paths() == expected
    by_id = {span.context.span_id: span.attributes for span in traces.spans}
    for span in traces.named("chat m") + traces.named("execute_tool work"):
        key = "gen_ai.conversation.id"
        assert span.attributes[key] == by_id[span.parent.span_id][key]


def test_usage_and_retries(traces):
    reply = Reply(AssistantMessage("hi"), Usage(10, 5, 100, 20, 0.25))
    model = ScriptedModel(ModelError("busy", "rate_limit"), reply)
    agent = Agent("openrouter/x/y", temperature=0.0)
    run_pure(agent.ask("x", session="s"), traces.over(model)).unwrap()
    chat, root = traces.spans
    assert (chat.name, chat.kind) == ("chat x/y", trace.SpanKind.CLIENT)
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openrouter",
        "gen_ai.request.model": "x/y",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.agent.name": "main",
        "gen_ai.conversation.id": "s",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 130,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "gen_ai.usage.cache_creation.input_tokens": 20,
        "effectagent.cost": 0.25,
        "effectagent.purpose": "turn",
    }
    assert [(e.name, e.attributes["error.type"]) for e in chat.events] == [("retry", "rate_limit")]
    assert root.attributes["gen_ai.operation.name"] == "invoke_agent"
    assert root.attributes["gen_ai.usage.input_tokens"] == 130
    assert chat.status.is_ok


def fragile(text: str) -> str:
    """Break."""
    raise ValueError("SECRET failure")


@pytest.mark.parametrize("content", [False, True])
def test_errors_are_marked_and_content_is_there_only_if_asked(traces, content):
    model = ScriptedModel(
        ["SECRET words", call("fragile", text="SECRET argument")],
        ModelError("SECRET refusal", "auth"),
    )
    agent = Agent("p/m", prompt="SECRET system", tools=[fragile])
    assert run_pure(agent.ask("SECRET prompt"), traces.over(model, content=content)).failure()
    failed = {
        s.name: s.attributes["error.type"] for s in traces.spans if s.status.status_code is ERROR
    }
    assert failed == {
        "execute_tool fragile": "ToolError",
        "chat m": "auth",
        "invoke_agent main": "auth",
    }
    everything = "".join(span.to_json() for span in traces.spans)
    for word in ("", "words", "argument", "failure", "refusal", "system", "prompt"):
        assert (f"SECRET {word}" in everything) == content
    if content:
        messages = json.loads(traces.named("chat m")[1].attributes["gen_ai.input.messages"])
        assert [(m["role"], m["parts"][-1]["type"]) for m in messages] == [
            ("user", "text"),
            ("assistant", "tool_call"),
            ("tool", "tool_call_response"),
        ]


def test_a_malformed_reply_is_an_error_though_the_run_goes_on(traces):
    model = ScriptedModel(Reply(AssistantMessage(), finish="malformed"), "Done.")
    assert run_pure(Agent("m").ask("Go."), traces.over(model)).unwrap().text == "Done."
    bad, good = traces.named("chat m")
    assert (bad.status.status_code, bad.attributes["error.type"]) == (ERROR, "malformed")
    assert bad.attributes["gen_ai.response.finish_reasons"] == ("error",)
    assert good.status.is_ok and "error.type" not in good.attributes


def test_a_compaction_holds_its_model_call(traces):
    model = ScriptedModel(*(call("fragile", text=f"{n}" * 400) for n in range(3)), "done")
    agent = Agent("p/m", tools=[fragile], compaction=CompactionConfig(trigger_messages=7))
    run_pure(agent.ask("x"), traces.over(model)).unwrap()
    assert traces.paths()["invoke_agent main > compact > chat m"] == 1
    facts = traces.named("compact")[0].attributes
    assert facts["effectagent.context.reason"] == "messages"
    assert facts["effectagent.context.before"] > facts["effectagent.context.after"]


def test_a_remote_agent_is_a_client_span(traces):
    class Far:
        def call(self, agent, prompt, conversation):
            return succeed("there")

    agent = Agent(subagents=[AgentSpec("far", url="http://x")], permissions=[allow("task")])
    layers = traces.over(ScriptedModel("ok"), content=True).provide(Remote, Far())
    run_pure(agent.ask("x", subagent="far"), layers).unwrap()
    assert "invoke_agent main > execute_tool task > invoke_agent far" in traces.paths()
    assert traces.named("invoke_agent far")[0].kind is trace.SpanKind.CLIENT


@pytest.mark.parametrize("runtime", ["asyncio", "trio", "seed 0"])
def test_cancellation_ends_every_span_and_is_no_error(traces, runtime):
    begun = []

    def stall() -> Do[str]:
        """Stall."""
        begun.append(True)
        yield from sleep(1e6)
        return ""

    @effect
    def interrupt():
        while not begun:
            yield from sleep(0.01)
        return "interrupted"

    work = race(Agent(tools=[stall]).ask("x"), interrupt())
    layers = traces.over(ScriptedModel(call("stall")))
    assert RUNTIMES[runtime](work, layers).unwrap() == "interrupted"
    assert traces.spans[-1].name == "invoke_agent main"
    assert traces.spans[-1].attributes["effectagent.cancelled"]
    assert all(span.status.is_ok for span in traces.spans)


def test_a_pause_is_no_error_and_a_resumed_run_keeps_its_name(traces):
    agent = Agent(name="n", tools=[fragile], permissions=[ask("fragile")])
    layers = traces.over(ScriptedModel(call("fragile", text=""), "ok"))
    layers = layers.provide(Approval, ScriptedApproval("pause", "no"))
    assert run_pure(agent.ask("x", session="s"), layers).failure().questions
    run_pure(agent.resume("s"), layers).unwrap()
    paused, resumed = traces.named("invoke_agent n")
    assert paused.attributes["effectagent.paused"]
    assert paused.status.is_ok
    assert "effectagent.paused" not in resumed.attributes


def test_a_bug_passes_through(traces):
    with pytest.raises(AssertionError, match="ran out"):
        run_pure(Agent().ask("x"), traces.over(ScriptedModel()))
    assert [span.attributes["error.type"] for span in traces.spans] == ["AssertionError"] * 2


def test_with_no_sdk_set_up_it_changes_nothing():
    layers = doubles(ScriptedModel("hi")).add(tracing(content=True))
    assert run_pure(Agent().ask("x"), layers).unwrap().text == "hi"


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr("effectagent.extras.find_spec", lambda _: None)
    with pytest.raises(MissingExtra, match=r"pip install '\.\[otel\]'"):
        tracing()


@pytest.mark.parametrize(
    ("api", "provider", "name"),
    [
        (ChatServer, "xai", "x_ai"),
        (ChatServer, "Mistral", "mistral_ai"),
        (ResponsesServer, "azure", "azure.ai.openai"),
        (MessagesServer, "anthropic", "anthropic"),
    ],
)
def test_a_model_call_names_its_provider_server_and_reply(traces, monkeypatch, api, provider, name):
    monkeypatch.setenv(PRESETS[provider.lower()].keys[0], "test")
    with api() as server:
        server.serves = lambda route: True
        layers = defaults(base_url=server.url).add(tracing(tracer_provider=traces.provider))
        Agent(f"{provider}/x", context_window=9000).ask("Go.").run_sync(layers).unwrap()
    said = traces.named("chat x")[0].attributes
    assert f"http://{said['server.address']}:{said['server.port']}" == server.root
    names = [said[f"gen_ai.{key}"] for key in ("provider.name", "response.id", "response.model")]
    assert names == [name, "reply-1", "stand-in-2026"]
