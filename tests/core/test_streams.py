"""What a reader gets while an answer is written, and what is left when it goes away."""

import asyncio
import gc
import json
import pickle
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

import anyio
import pytest
from returns.primitives.exceptions import UnwrapFailedError
from returns.result import Failure

from effectagent import Agent, open_runtime, run_pure
from effectagent.domain import (
    AssistantMessage,
    InvalidOutput,
    ModelError,
    Reply,
    Retrying,
    TextDelta,
)
from effectagent.kernel import service
from effectagent.layers import on_event
from effectagent.services import Events
from effectagent.testing import FunctionModel, ScriptedModel, StrictModel, doubles
from tests.support import Bench, echo


class Typing:
    """A model that writes each of its answers a few characters at a time."""

    info = ScriptedModel().info

    def __init__(self, texts, size):
        self.texts, self.size = list(texts), size

    def complete(self, request):
        text = self.texts.pop(0)
        for at in range(0, len(text), self.size):
            yield from service(Events).emit(TextDelta(request.source, text[at : at + self.size]))
        return Reply(AssistantMessage(text))


def values(output, *texts, size=1):
    async def main():
        interpreter = doubles(Typing(texts, size))
        async with Agent().stream("?", output=output, interpreter=interpreter) as stream:
            return [value async for value in stream.values()]

    return anyio.run(main)


@dataclass
class Step:
    action: str
    risk: Literal["low", "high"]


@dataclass
class Plan:
    title: str
    steps: list[Step]
    notes: list[str] = field(default_factory=list)


PLAN = '{"title": "Tea", "steps": [{"action": "Boil", "risk": "low"}]}'


@pytest.mark.parametrize("form", ["%s", "<think>{}</think>```json\n%s\n```"])
def test_a_typed_answer_comes_as_it_grows(form):
    grown = values(Plan, form % PLAN)
    assert grown[-3:] == [Plan("Te", []), Plan("Tea", []), Plan("Tea", [Step("Boil", "low")])]


def test_lists_unions_and_text_grow_too():
    assert values(list[str], '{"answer": ["ab", "c"]}')[:4] == [[], [""], ["a"], ["ab"]]
    assert Plan("Te", []) in values(Step | Plan, '{"answer": {"type": "Plan", ' + PLAN[1:] + "}")
    assert values(str, "abc") == ["a", "ab", "abc"]


def test_values_start_again_after_a_repair_and_a_failure_is_raised():
    assert values(Plan, '{"title": "Old"}', PLAN, size=14)[:2] == [Plan("Old", []), Plan("Tea", [])]
    with pytest.raises(InvalidOutput):
        values(Plan, *["No."] * 4)


def test_a_long_answer_is_not_read_again_for_each_piece():
    grown = values(list[str], json.dumps(["word"] * 2000), size=8)
    assert len(grown) < 250 and len(grown[-1]) == 2000


@dataclass
class Note:
    text: str


@pytest.mark.parametrize("form", ["%s", "Here:\n```json\n%s\n```", "It is %s."])
@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "echo", "arguments": {}}</tool_call>',
        '<invoke name="echo"> and ` and [TOOL_CALLS] [',
        "```py\nprint('}')\n```\n<function=echo><parameter",
        "<think>a\n</think> ```tool_code",
    ],
)
def test_what_is_inside_a_json_string_is_data(form, text):
    bench = Bench(form % json.dumps({"text": text}))
    assert bench.run(Agent(tools=[echo]).ask("?", output=Note)).unwrap().value == Note(text)


def test_a_stray_quote_hides_no_call():
    bench = Bench('A 5" disk, "so <tool_call>{"name": "echo"}', "Done.")
    assert bench.ask().unwrap().text == "Done."


def stalling(stopped):
    async def reply(request):
        if len(request.messages) > 1:
            return "Fine."
        events = service(Events)
        await events.emit(TextDelta(request.source, "Void"))
        await events.emit(Retrying(request.source, ModelError("cut", "connection"), 1, 0))
        await events.emit(TextDelta(request.source, "Once upon"))
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    return StrictModel(FunctionModel(reply))


def test_breaking_out_of_a_generator_stops_only_the_run():
    async def words(interpreter):
        async with Agent().stream("A story.", interpreter=interpreter) as stream:
            async for event in stream:
                if isinstance(event, TextDelta) and event.text != "Void":
                    yield event.text

    async def main():
        stopped = asyncio.Event()
        async for _ in words(doubles(stalling(stopped))):
            break
        gc.collect()
        await stopped.wait()
        await asyncio.sleep(0.01)
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 0


def test_a_bug_in_the_run_reaches_the_reader():
    async def main():
        broken = doubles(FunctionModel(lambda _: 1 / 0))
        async with Agent().stream("?", interpreter=broken) as stream:
            async for _ in stream:
                pass
            pytest.fail("the events ended as if all was well")

    with pytest.raises(ZeroDivisionError):
        anyio.run(main)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("started", [False, True])
def test_the_words_of_a_stopped_reply_are_kept(backend, started):
    agent = Agent()

    async def until_shown(events):
        async for event in events:
            if getattr(event, "text", "") == "Once upon":
                return

    async def main():
        interpreter = doubles(stalling(anyio.Event())).add(on_event(id))
        if started:
            async with open_runtime(interpreter) as runtime:
                run = (await runtime.start(agent.ask("A story.", session="s"))).unwrap()
                async with aclosing(runtime.events("s")) as events:
                    await until_shown(events)
                await run.cancel()
        else:
            async with agent.stream("A story.", session="s", interpreter=interpreter) as stream:
                await until_shown(stream)
        assert (await agent.resume("s").run(interpreter)).unwrap().text == "Fine."
        return (await agent.history("s").run(interpreter)).unwrap()

    said = [each.text for each in anyio.run(main, backend=backend)]
    assert said == ["A story.", "Once upon\n\n[cut off]", "Fine."]


def test_unwrap_says_what_went_wrong():
    error = ModelError("The key is wrong.", "auth")
    for run in (run_pure, lambda work, interpreter: work.run_sync(interpreter)):
        result = run(Agent().ask("?"), doubles(ScriptedModel(error)))
        assert result == Failure(error) == result == pickle.loads(pickle.dumps(result))
        with pytest.raises(UnwrapFailedError, match=r"^ModelError: The key is wrong\.$") as raised:
            result.unwrap()
        assert raised.value.__cause__ == error
