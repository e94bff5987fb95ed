"""The plain entry points: function tools, structured output, streams."""

import asyncio
import copy
import enum
import functools
import gc
import json
import pickle
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, TypedDict
from uuid import UUID

import anyio
import attrs
import pydantic
import pytest
from returns.result import Failure, Success

from effectagent import Agent, ToolError, defaults, open_runtime, run, tool
from effectagent.domain import (
    Access,
    AssistantMessage,
    ContextOverflow,
    Image,
    Reply,
    TextDelta,
    Warned,
)
from effectagent.kernel import MissingService, effect, fail, service, sleep
from effectagent.layers import on_event
from effectagent.services import Model, Sessions, ToolContext
from effectagent.testing import ScriptedModel, call, doubles
from tests.support import Bench, echo


class Flour(enum.Enum):
    RYE = "rye"


@dataclass
class Loaf:
    title: str
    grams: int


@attrs.define
class AttrsLoaf:
    title: str
    grams: int


class DictLoaf(TypedDict):
    title: str
    grams: int


class Crumb(pydantic.BaseModel):
    open: bool = True


class ModelLoaf(pydantic.BaseModel):
    title: str
    grams: int
    crumb: Crumb = Crumb()


@dataclass
class Tree:
    kids: list["Tree"]


def bake(
    loaf: Loaf,
    flour: Flour,
    heat: Annotated[int, "In °C."],
    fan: Literal["on", "off"] = "on",
    extra: ModelLoaf | None = None,
    tree: Tree | None = None,
):
    """Bake a loaf.

    Args:
        loaf: What to bake.
    """
    return {"名": loaf, "flour": flour, "heat": heat, "extra": extra}


def test_the_schema_comes_from_hints_and_the_docstring():
    spec = tool(bake).spec
    fields = spec.parameters["properties"]
    assert (spec.name, spec.description) == ("bake", "Bake a loaf.")
    assert spec.parameters["required"] == ["loaf", "flour", "heat"]
    assert (
        fields["loaf"]["description"] == "What to bake." and "title" in fields["loaf"]["properties"]
    )
    assert fields["heat"] == {"description": "In °C.", "type": "integer"}
    assert list(spec.parameters["$defs"]) == ["Tree"] and "Crumb" not in json.dumps(fields)


def test_arguments_are_validated_and_results_are_json():
    loaf = {"title": "a", "grams": 1}
    good = call("bake", loaf=loaf, flour="rye", heat="200", fan=None, extra=loaf)
    bad = [
        call("bake", loaf=loaf, flour="corn", heat=1),
        call("bake", loaf=loaf, flour="rye", heat=1, extra={}),
    ]
    bench = Bench([good, *bad], "Done.")
    bench.ask(tools=[bake])
    first, second, third = bench.results()
    assert first.text.startswith(
        '{"名":{"title":"a","grams":1},"flour":"rye","heat":200,"extra":{"t'
    )
    assert second.is_error and "$.flour" in second.text and third.is_error and "grams" in third.text


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_every_kind_of_function_is_a_tool(backend):
    def plain():
        return threading.current_thread() is threading.main_thread()

    async def waits():
        await anyio.sleep(0)
        return Success("async")

    def program(context: ToolContext):
        yield from sleep(0)
        return context.key

    @effect
    def failing():
        return fail(ToolError("typed"))

    class Oven:
        def __call__(self, n: int = 1):
            return Failure("cold")

        def photo(self):
            return Image("image/png", "AAAA")

    tools = [
        plain,
        waits,
        program,
        failing,
        Oven(),
        Oven().photo,
        functools.partial(echo, text="bound"),
    ]
    names = ["plain", "waits", "program", "failing", "Oven", "photo", "echo"]
    model = ScriptedModel([call(name) for name in names], "Done.")
    start = functools.partial(Agent(tools=tools).run, interpreter=defaults().provide(Model, model))
    assert anyio.run(start, "Go.", backend=backend).unwrap().text == "Done."
    results = model.requests[-1].messages[2:]
    assert [r.text for r in results] == [
        "false",
        "async",
        "1.3",
        "typed",
        "cold",
        "(no text)",
        "bound",
    ]
    assert [r.is_error for r in results][3:5] == [True, True] and results[5].images


async def parts():
    yield "a"


READER = Agent(name="reader", tools=[tool(echo, name="read")])


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: tool(lambda: 1), "cannot name a tool"),
        (lambda: tool(lambda *rest: 1, name="a"), "name each argument"),
        (lambda: Agent(tools=["Read"]), "try read"),
        (lambda: Agent(tools="read"), "takes a list"),
        (lambda: Agent(tools=[echo, tool(bake, name="echo")]).ask("a"), "two different tools"),
        (lambda: Agent(tools=[tool(echo, name="task")]), "needs the name task"),
        (lambda: tool(parts), "cannot yield parts"),
        (lambda: Agent(max_steps=-1), "max_steps"),
        (lambda: Agent(temperature="hot"), "temperature"),
        (lambda: Agent(labels={"ticket": 7}), "labels"),
        (lambda: Agent().ask("a", session=42), "session must be a str"),
        (lambda: Agent().run_sync("a", interpreter="sqlite"), "not an Interpreter"),
        (lambda: defaults(db="sqlite:///a.db"), "not sqlite://"),
        (lambda: Access("drop", default="pause"), "default"),
        (lambda: Agent(tools=["read", *READER.tools]).ask("a"), "one is built in"),
        (lambda: Agent(subagents=[Agent(name="general")]), "built in"),
        (lambda: Agent(permissions=["bash"]), "Rule"),
        (lambda: Agent(compaction="off"), "CompactionConfig"),
    ],
)
def test_mistakes_are_named_at_once(make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        make()


def test_an_empty_prompt_and_a_missing_model_are_typed_failures():
    assert "empty" in str(Bench().ask(" ").failure())
    assert "no model is named" in str(Agent().run_sync("Hi.").failure())


@pytest.mark.parametrize("kind", [Loaf, AttrsLoaf, DictLoaf, ModelLoaf])
def test_structured_output_is_typed_and_repaired(kind):
    bench = Bench('{"title": "rye"}', 'Sure:\n```json\n{"title": "rye", "grams": 800}\n```')
    answer = bench.run(Agent().ask("A loaf?", output=kind)).unwrap()
    assert answer.value == kind(title="rye", grams=800) and answer.steps == 2
    first, second = bench.requests()
    assert '"grams"' in first.system and "grams" in second.messages[-1].text


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_stream_gives_events_then_the_result_and_leaving_it_cancels(backend):
    stopped = []

    async def hang():
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(True)

    agent = Agent(tools=[echo, hang])
    interpreter = defaults().provide(
        Model, ScriptedModel(call("echo", text="a"), "Hi.", call("hang"))
    )

    async def main():
        async with agent.stream("Go.", interpreter=interpreter) as stream:
            events = [event async for event in stream]
        async with agent.stream("Go.", interpreter=interpreter) as second:
            async for event in second:
                if type(event).__name__ == "ToolStarted":
                    break
        return events, stream.result

    events, result = anyio.run(main, backend=backend)
    kinds = "StepStarted StepFinished ToolStarted ToolFinished StepStarted TextDelta StepFinished"
    assert [type(event).__name__ for event in events] == [*kinds.split(), "RunEnded"]
    assert [e.text for e in events if isinstance(e, TextDelta)] == [result.unwrap().text]
    assert stopped == [True]


def test_importing_loads_nothing_heavy():
    code = "from effectagent import *; from effectagent.testing import *; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys; {code}"], text=True
    ).split()
    heavy = (
        "openai anthropic pydantic genai_prices mcp a2a temporalio psycopg pytest hypothesis rich"
    )
    assert set(heavy.split()).isdisjoint(loaded)


def test_a_session_that_was_made_anew_elsewhere_is_not_served_from_the_cache():
    model = ScriptedModel("One.", "Two.", "Three.")
    interpreter, agent = defaults().provide(Model, model), Agent()

    async def main():
        async with open_runtime(interpreter) as here:
            await here.run(agent.ask("Old.", session="s"))
            await run(service(Sessions).prune(0), interpreter)
            await run(agent.ask("New.", session="s"), interpreter)
            await here.run(agent.ask("More.", session="s"))

    anyio.run(main)
    assert [m.text for m in model.requests[-1].messages] == ["New.", "Two.", "More."]


def test_another_tasks_cancellation_in_a_tool_is_only_an_error_result():
    async def wait():
        other = asyncio.get_running_loop().create_future()
        other.cancel()
        await other

    model = ScriptedModel(call("wait"), "Done.")
    assert (
        Agent(tools=[wait]).run_sync("Go.", interpreter=defaults().provide(Model, model)).unwrap()
    )
    assert model.requests[-1].messages[-1].text.startswith("CancelledError")


def test_a_tool_takes_paths_and_can_still_be_called():
    @tool
    def suffix(path: Path, day: date, id: UUID | None = None) -> str:
        return f"{path.suffix} {day.year}"

    bench = Bench(call("suffix", path="a/b.txt", day="2026-01-02"), "Done.")
    bench.ask(tools=[suffix])
    assert bench.results()[0].text == suffix(Path("c.txt"), date(2026, 3, 4)) == ".txt 2026"


@pytest.mark.parametrize("finish", ["length", "refusal"])
def test_an_answer_that_was_cut_short_comes_with_a_warning(finish):
    bench = Bench(Reply(AssistantMessage("Part"), finish=finish))
    assert bench.ask().unwrap().text == "Part" and "short" in bench.heard(Warned)[0].message


def test_pydantics_limits_and_defaults_hold_for_a_parameter():
    class Slot(pydantic.BaseModel, strict=True):
        day: date

    def book(
        seats: Annotated[int | None, pydantic.Field(gt=0, description="How many.")] = 2,
        rows: list[pydantic.PositiveInt] = pydantic.Field(default_factory=list),  # noqa: B008
        slot: Slot = Slot(day=date(2030, 1, 1)),  # noqa: B008
        plan: Path = Path("plan"),
    ) -> str:
        return f"{seats} {rows} {slot.day} {plan}"

    given = [{"seats": 0}, {"rows": [-1]}, {}, {"seats": None, "plan": None}]
    calls = [call("book", **each) for each in (*given, {"slot": {"day": "2031-02-03"}})]
    bench = Bench(calls, "Done.")
    bench.ask(tools=[book])
    assert [None if result.is_error else result.text for result in bench.results()] == [
        None,
        None,
        "2 [] 2030-01-01 plan",
        "None [] 2030-01-01 plan",
        "2 [] 2031-02-03 plan",
    ]
    assert tool(book).spec.parameters["properties"]["seats"]["description"] == "How many."


@pytest.mark.parametrize("lazy", [lambda: map(str, [1]), lambda: (n for n in [1])])
def test_an_iterator_is_no_result(lazy):
    bench = Bench(call("lazy"), "Done.")
    bench.ask(tools=[tool(lazy, name="lazy")])
    assert bench.results()[0].is_error and "iterator" in bench.results()[0].text


def test_an_assertion_in_the_output_class_asks_for_a_repair():
    @dataclass
    class Count:
        n: int

        def __post_init__(self):
            assert self.n > 0, "n must be positive"

    answer = Bench('{"n": 0}', '{"n": 1}').run(Agent().ask("Count.", output=Count))
    assert answer.unwrap().value == Count(1)


def test_a_key_that_is_set_late_is_masked_in_errors_too(monkeypatch):
    def leak() -> str:
        raise ValueError("refused made-up-key-for-a-test")

    model = ScriptedModel(call("leak"), "Done.")
    interpreter = defaults().provide(Model, model)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-for-a-test")
    Agent(tools=[leak]).run_sync("Go.", interpreter=interpreter).unwrap()
    assert model.requests[-1].messages[-1].text == "ValueError: refused [hidden-api-key]"


@pytest.mark.parametrize(
    "error", [ContextOverflow("long", limit=9, session="s"), ToolError(message="no")]
)
def test_a_failure_can_be_copied_and_sent_to_another_process(error):
    for copied in (pickle.loads(pickle.dumps(Failure(error))).failure(), copy.deepcopy(error)):
        assert repr(copied) == repr(error)


def test_a_run_leaves_no_frames_to_the_garbage_collector():
    async def runs():
        async with open_runtime(doubles(ScriptedModel(*["Hi."] * 3))) as runtime:
            gc.collect()
            for _ in range(3):
                (await runtime.run(Agent().ask("Go."))).unwrap()
            return [o for o in gc.get_objects() if type(o).__name__ == "_Won"]

    gc.disable()
    try:
        gc.collect()
        before = [o for o in gc.get_objects() if type(o).__name__ == "_Won"]
        assert len(anyio.run(runs)) <= len(before)
    finally:
        gc.enable()


def test_a_layer_in_the_place_of_an_interpreter_is_told_where_it_belongs():
    with pytest.raises(MissingService, match=r"add it to defaults\(\)"):
        Agent().run_sync("a", interpreter=on_event(print))
