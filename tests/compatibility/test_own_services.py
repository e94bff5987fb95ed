"""Services, and older spellings, as a user of version 0.1.0 wrote them."""

import pickle
from pathlib import Path

import anyio
import pytest
from attrs import evolve, frozen

from effectagent import (
    Agent,
    CompactionConfig,
    ask,
    defaults,
    open_runtime,
    run,
    run_pure,
    run_sync,
    tool,
)
from effectagent.domain import (
    Access,
    AgentSpec,
    Answer,
    AssistantMessage,
    Environment,
    Instructions,
    ModelInfo,
    Paused,
    Pruned,
    Reply,
    SessionInfo,
    Skill,
    ToolCall,
    ToolError,
    ToolFinished,
    ToolSpec,
    Usage,
    View,
)
from effectagent.domain.log import Marked, Summarized
from effectagent.kernel import effect, fail, intercept, provide, service, succeed
from effectagent.layers import approvals, budget, fallback, retry, store
from effectagent.presets import Summarizing, core
from effectagent.services import (
    Approval,
    Compaction,
    Events,
    Exit,
    Files,
    Location,
    Loop,
    Mcp,
    Memory,
    Model,
    Project,
    Remote,
    Sessions,
    Shell,
    Store,
    SystemPrompt,
    Tasks,
    Tokens,
    Tool,
    ToolContext,
    ToolOutput,
    Tools,
)
from effectagent.testing import MemoryStore, ScriptedModel, Trace, call, doubles
from effectagent.testing.contracts import StoreContract
from tests.compatibility.own_store import TextStore


def oven(loaf: str) -> str:
    """Bake a loaf."""
    return f"The {loaf} took 47 minutes."


def results(model):
    return [m.text for m in model.requests[-1].messages if hasattr(m, "is_error")]


def bake(count):
    return [call("oven", loaf=f"loaf{n}") for n in range(count)]


class TestTextStore(StoreContract):
    def setup_method(self):
        self.store = TextStore()

    def open(self):
        return provide(Store).value(self.store)

    def reopen(self):
        self.store.claims.clear()
        return self.open()


def test_a_store_serves_compaction_recall_subagents_pauses_forks_and_pruning():
    model = ScriptedModel(
        *bake(5),
        call("recall", query="loaf0"),
        call("task", prompt="Look."),
        call("write", path="a", content="b"),
        "Done.",
        agents={"general-purpose": ["Seen."]},
    )
    mine = TextStore()
    world = doubles(model, store=mine).add(approvals(lambda question: "pause"))
    agent = Agent(tools=[oven, "task", "write"], compaction=CompactionConfig(trigger_messages=7))

    def do(work):
        return run_pure(work, world).unwrap()

    assert isinstance(run_pure(agent.ask("Bake.", session="s"), world).failure(), Paused)
    (question,) = do(agent.questions("s"))
    do(agent.decide(question, "once"))
    answer = do(agent.resume("s"))
    assert answer.text == "Done." and answer.compactions
    assert any(
        "loaf0 took 47" in r.messages[-1].text for r in model.requests[6:] if r.purpose == "turn"
    )
    copy = do(service(Sessions).fork("s"))
    assert do(service(Sessions).view(copy)).answer == "Done." and len(mine.infos) == 4
    assert do(service(Sessions).prune(-1)) and not mine.infos


def test_a_model_a_tokenizer_a_listener_a_person_a_prompt_and_a_memory():
    heard, counted, facts = [], [], []

    class Baker:
        def info(self, model):
            return ModelInfo(8000)

        async def complete(self, request):
            if request.purpose != "turn":
                return Reply(AssistantMessage("The baker likes rye."))
            if len(heard) < 4:
                return Reply(
                    AssistantMessage("", (ToolCall("", "oven", f'{{"loaf": "{len(heard)}"}}'),))
                )
            return Reply(AssistantMessage(request.system))

    class Words:
        def estimate(self, text):
            counted.append(text)
            return succeed(len(text.split()))

    class Listener:
        def emit(self, event):
            heard.extend([event] * isinstance(event, ToolFinished))

    class Person:
        def ask(self, question):
            return "always" if question.call.name == "oven" else "no"

    class Prompt:
        def build(self, view, tools, window):
            return {"mine": f"{view.profile.prompt} {window}"}

    class Notebook:
        def remember(self, workspace, new):
            facts.extend(new)

        def facts(self, workspace, limit):
            return facts[:limit]

    world = core().add(store())
    for name, mine in [
        (Model, Baker),
        (Tokens, Words),
        (Events, Listener),
        (Approval, Person),
        (SystemPrompt, Prompt),
        (Memory, Notebook),
    ]:
        world = world.provide(name, mine())
    config = CompactionConfig(trigger_messages=6, flush_before_compact=True)
    agent = Agent("m/x", prompt="Bake.", tools=[oven], permissions=[ask("oven")], compaction=config)
    assert agent.run_sync("Go.", interpreter=world).unwrap().text == "Bake. 8000"
    assert not any(event.result.is_error for event in heard)
    assert "The 3 took 47 minutes." in "".join(counted) and "The baker likes rye." in facts


def test_files_a_shell_a_project_mcp_and_a_remote():
    disk = {"/w/a.txt": b"rye\n"}

    class Disk:
        def locate(self, path):
            path = "/w" if path in (".", "/w") else path if path.startswith("/") else f"/w/{path}"
            kind = "folder" if path == "/w" else "file" if path in disk else "missing"
            return Location(path, path, kind, "/w", "/home")

        def entries(self, folder):
            return {path[3:]: "file" for path in disk} if folder == "/w" else fail(ToolError("no"))

        def read(self, path, start, size):
            return disk[path][start : start + size] if path in disk else fail(ToolError("no"))

        def peek(self, paths, size):
            return [disk[path][:size] if path in disk else None for path in paths]

        def write(self, path, data, replacing=None):
            disk[path] = data
            return True

    class Echo:
        def run(self, command, timeout):
            return Exit(f"ran {command}")

    class Bakery:
        def environment(self):
            return Environment("/w", False, "linux")

        def instructions(self):
            return [Instructions("/w/AGENTS.md", "Wash your hands.")]

        def instructions_for(self, path):
            return []

        def skills(self):
            return [Skill("knead", "How to knead.", "/w/knead")]

        def skill(self, name):
            return "Fold and press."

    class Servers:
        def tools(self):
            spec = ToolSpec("mcp__shop__price", "A price.", {"type": "object", "properties": {}})
            return {spec.name: Tool(spec, lambda arguments, context: succeed(ToolOutput("4.50")))}

        def instructions(self):
            return []

    class Far:
        def call(self, agent, prompt, conversation):
            return f"{agent.name} heard {prompt}"

    model = ScriptedModel(
        call("read", path="a.txt"),
        call("edit", path="a.txt", old="rye", new="spelt"),
        call("grep", pattern="spelt"),
        call("bash", command="ls"),
        call("skill", name="knead"),
        call("mcp__shop__price"),
        call("task", agent="miller", prompt="Flour?"),
        "Done.",
    )
    world = doubles(model).add(approvals(lambda question: True))
    for name, mine in [
        (Files, Disk),
        (Shell, Echo),
        (Project, Bakery),
        (Mcp, Servers),
        (Remote, Far),
    ]:
        world = world.provide(name, mine())
    miller = AgentSpec("miller", "Mills.", url="http://miller.invalid")
    agent = Agent(
        tools=["read", "edit", "grep", "bash", "skill", "task", "mcp__*"], subagents=[miller]
    )
    run_pure(agent.ask("Go."), world).unwrap()
    wanted = [
        "1\trye",
        "a.txt",
        "a.txt:1:",
        "ran ls",
        "Fold and press.",
        "4.50",
        "miller heard Flour?",
    ]
    assert [(want in got) or got for want, got in zip(wanted, results(model), strict=True)] == [
        True
    ] * 7
    assert disk == {"/w/a.txt": b"spelt\n"} and "Wash your hands." in model.requests[0].system


def test_tools():
    class Mine:
        def offer(self, profile):
            return (ToolSpec("ping", "Ping.", {"type": "object", "properties": {}}),)

        def needs(self, call, context):
            return [Access("ping", "*")]

        def run(self, call, context):
            return ToolOutput(f"pong {context.key}")

    model = ScriptedModel(call("ping"), "Done.")
    run_pure(Agent().ask("Go."), doubles(model).provide(Tools, Mine())).unwrap()
    assert results(model) == ["pong 1.1"]


class Dropping:
    """A whole strategy, from the released rules and entries."""

    def __init__(self, sessions: Sessions):
        self.sessions = sessions

    def is_overflow(self, view):
        return len(view.history) > 6

    @effect
    def prune(self, session):
        view = yield from self.sessions.view(session)
        return Pruned(view.source, "messages", view.tokens, view.tokens, 0)

    @effect
    def create(self, session, *, auto, overflow=False, focus=""):
        view = yield from self.sessions.view(session)
        yield from self.sessions.append(
            session, {f"mark{view.length}": Marked(auto, overflow, focus)}
        )

    @effect
    def process(self, session):
        view = yield from self.sessions.view(session)
        items = list(view.history)
        keep = tuple(i.id for n, i in enumerate(items) if i.protected or n >= len(items) - 2)
        yield from self.sessions.append(
            session, {f"sum{view.length}": Summarized("Dropped.", keep, view.length)}
        )
        return "continue"


class Counting(Summarizing):
    def summarize(self, view, cut):
        return succeed(f"Dropped. {len(cut.head)}")


@pytest.mark.parametrize("strategy", [Dropping, Counting])
def test_a_compaction_strategy(strategy):
    model = ScriptedModel(*bake(8), "Done.")
    agent = Agent(tools=[oven], compaction=CompactionConfig(trigger_messages=7))
    answer = run_pure(
        agent.ask("Bake."), doubles(model).add(provide(Compaction).using(strategy))
    ).unwrap()
    assert answer.compactions > 1 and "Dropped." in model.requests[-1].messages[0].text


def test_subagents_and_the_steps_of_the_loop():
    class Canned:
        def create(self, parent, key, agent, prompt, child=None):
            return service(Sessions).create(f"{parent.info.id}/t{key}", parent=parent.info)

        def process(self, child):
            return Answer(child, "From my own subagent.", "", 1, 0, Usage())

    model, trace = ScriptedModel(call("task", prompt="Look."), "Done."), Trace()
    world = doubles(model).provide(Tasks, Canned()).add(trace.layer(Loop))
    run_pure(Agent(tools=["task"]).ask("Go."), world).unwrap()
    assert "From my own subagent." in results(model)[0]
    assert trace.names[:2] == ["Loop.run", "Loop.step"]


def test_interceptors_see_and_replace_calls_by_name():
    seen = []

    def cold(request, proceed):
        if request.method == "complete" and request.arguments["request"].temperature is None:
            return request.replace(request=evolve(request.arguments["request"], temperature=0))
        return proceed

    def audit(request, proceed):
        seen.append(f"{request.service.__name__}.{request.method}")
        return (yield from proceed)

    model = ScriptedModel(*bake(1), "Done.")
    world = (
        doubles(model)
        .intercept(Model, cold)
        .add(intercept(audit), retry(), fallback("m/y"), budget(tokens=10**6))
    )
    run_pure(Agent("m/x", tools=[oven]).ask("Bake."), world).unwrap()
    assert {request.temperature for request in model.requests} == {0}
    assert {
        "Tools.needs",
        "Tools.run",
        "Sessions.append",
        "Store.append",
        "Compaction.is_overflow",
        "Events.emit",
    } <= set(seen)


def test_each_way_to_run():
    @tool(name="where")
    def place(context: ToolContext) -> str:
        return context.view.info.id

    model = ScriptedModel(call("where"), *"12345")
    world, agent = defaults().provide(Model, model), Agent("m/x", tools=[place])

    async def main():
        first = [
            await agent.run("a", session="s", interpreter=world),
            await run(agent.ask("b"), world),
        ]
        async with open_runtime(world) as runtime:
            return [*first, await runtime.run(agent.ask("c"))]

    ends = [
        *anyio.run(main),
        agent.run_sync("d", interpreter=world),
        run_sync(agent.ask("e"), world),
    ]
    assert [end.unwrap().text for end in ends] == [*"12345"]
    assert model.requests[1].messages[-1].text == "s"
    assert run_sync(agent.send("s", "More.").map(lambda _: "sent"), world).unwrap() == "sent"


def test_a_snapshot_that_an_earlier_version_pickled_is_rebuilt():
    class Stale(TextStore):
        @effect
        def load(self, session):
            view = View.__new__(View)  # As pickle makes it: with only the fields that it once had.
            vars(view).update(info=(yield from self.find(session)), length=1, silences=0)
            return view

    model = ScriptedModel("Hello.", "Again.")
    world = doubles(model, store=Stale())
    for prompt in ("One.", "Two."):
        run_pure(Agent().ask(prompt, session="s"), world).unwrap()
    assert [message.text for message in model.requests[-1].messages] == ["One.", "Hello.", "Two."]


def test_a_paused_session_that_version_0_2_pickled_goes_on():
    records, view = pickle.loads(Path(__file__).with_name("session-0.2.0.pickle").read_bytes())

    class Pickling(MemoryStore):
        @effect
        def load(self, session):
            return pickle.loads(view)

    def pay() -> str:
        return "Paid."

    agent, model, kept = (
        Agent(tools=[pay], permissions=[ask("pay")]),
        ScriptedModel("Ok."),
        Pickling(),
    )
    world = doubles(model, store=kept)
    run_pure(kept.create(SessionInfo("s", "s")), world).unwrap()
    run_pure(kept.append("s", records, 0, None), world).unwrap()
    (question,) = run_pure(agent.questions("s"), world).unwrap()
    run_pure(agent.decide(question, "once"), world).unwrap()
    assert run_pure(agent.resume("s"), world).unwrap().text == "Ok."
    assert [m.text for m in model.requests[0].messages] == ["One.", "Hello.", "Two.", "", "Paid."]


def test_a_strategy_made_with_attrs_needs_no_private_import():
    @frozen
    class Asking(Summarizing):
        model: Model

        def summarize(self, view, cut):
            return self.model.info("m/x").map(lambda info: f"The window is {info.window}.")

    model = ScriptedModel(*bake(4), "Done.", window=9000)
    agent = Agent(tools=[oven], compaction=CompactionConfig(trigger_messages=7))
    run_pure(agent.ask("Bake."), doubles(model).add(provide(Compaction).using(Asking))).unwrap()
    assert "The window is 9000." in model.requests[-1].messages[0].text


def test_a_store_that_knows_no_owners_says_so():
    work = Agent().ask("Hi.", owner="ann")
    error = run_pure(work, doubles(ScriptedModel(), store=TextStore())).failure()
    assert "drops SessionInfo.owner" in str(error)
