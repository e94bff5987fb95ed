"""What one run may be given: text files, a model, earlier messages, and a hold on its text."""

from dataclasses import dataclass

import anyio
import pytest

from effectagent import Agent, Retry, ask, open_runtime
from effectagent.domain import (
    AssistantMessage,
    Image,
    ModelError,
    Reasoning,
    Reply,
    RunEnded,
    StepFinished,
    TextDelta,
    ToolResult,
    UserMessage,
)
from effectagent.layers import approvals, on_event
from effectagent.presets import encode_event
from effectagent.testing import ScriptedModel, call, doubles
from tests.support import Bench, echo

TABLE = "miasto,ulica\r\nŁódź,Świętokrzyska\r\nGdańsk,Żółkiewskiego\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1250"])
def test_a_text_file_joins_the_prompt(encoding, tmp_path):
    (path := tmp_path / "Ulice.CSV").write_bytes(TABLE.encode(encoding))
    bench, picture = Bench("Read."), Image("image/png", b"1")
    files = [path, picture, Image("application/json; charset=utf-8", b"[1]")]
    bench.run(Agent().ask("Sum it.", files=files)).unwrap()
    parts = f'<file name="Ulice.CSV">\n{TABLE}\n</file>', '<file name="application/json">\n[1]\n'
    sent = UserMessage("\n\n".join(["Sum it.", *parts]) + "</file>", (picture,))
    assert bench.requests()[0].messages[0] == sent


def test_a_model_holds_for_one_run_and_its_subagents_and_outlasts_a_pause():
    child = {"general-purpose": ["Did."]}
    bench = Bench(call("task", prompt="Do."), call("echo", text="a"), "One.", "Two.", agents=child)
    agent = Agent("a/own", tools=[echo, "task"], permissions=[ask("echo")], aliases={"B": "a/big"})
    asking = agent.ask("Go.", session="s", model="b")
    paused = bench.run(asking, approvals(lambda _: "pause")).failure()
    bench.run(agent.decide(paused.questions[0], "once")).unwrap()
    bench.run(agent.resume("s")).unwrap()
    bench.run(agent.ask("More.", session="s")).unwrap()
    assert [request.model for request in bench.requests()] == ["a/big"] * 4 + ["a/own"]


def test_a_run_that_failed_goes_on_with_another_model():
    bench, agent = Bench(ModelError("no such model"), "Hi."), Agent("a/own")
    bench.run(agent.ask("Go.", session="s", model="a/typo")).failure()
    bench.run(agent.resume("s", model="a/right")).unwrap()
    assert bench.requests()[-1].model == "a/right"


CALL = {"id": "c1", "type": "function", "function": {"name": "echo", "arguments": '{"text": "a"}'}}
EARLIER = [
    {"role": "assistant", "content": "Welcome."},
    {"role": "user", "content": [{"type": "text", "text": "Say a."}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "a"},
    AssistantMessage("I said a."),
]


def test_a_session_starts_from_earlier_messages():
    bench, agent = Bench(call("echo", text="b"), "I said b.", "Same."), Agent(tools=[echo])
    answer = bench.run(agent.ask("Now b.", session="s", history=EARLIER, owner="ann")).unwrap()
    said = ["Welcome.", "Say a.", "", "a", "I said a.", "Now b."]
    assert [message.text for message in bench.requests()[0].messages[1:]] == said
    assert (answer.steps, len(bench.heard(StepFinished)), len(bench.heard(RunEnded))) == (2, 2, 1)
    whole = bench.run(agent.history("s", owner="ann", tools=True)).unwrap()
    assert [each.text for each in whole] == [*said, "", "b", "I said b."]

    bench.run(agent.ask("Again?", session="copy", history=whole)).unwrap()
    assert list(bench.requests()[-1].messages)[1:-1] == [each.message for each in whole]
    twice = bench.run(agent.ask("More.", session="s", history=whole))
    assert "has messages already" in twice.failure().message


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ([{"role": "system", "content": "Be kind."}], "message 1 .* the agent's prompt"),
        (["Hello."], "message 1 is 'Hello.'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "message 1"),
        (EARLIER[1:3], "'c1' is not answered"),
        ([UserMessage("a"), ToolResult("c9", "echo", "a")], "no open call"),
    ],
)
def test_messages_that_no_provider_would_take_are_refused(history, problem):
    with pytest.raises(ValueError, match=problem):
        Agent().ask("?", history=history)


def discreet(text):
    if "SECRET" in text:
        raise Retry(f"{text} must not be said.")


def read_everywhere(*script, **options):
    """What a listener, a reader of the store and the history give, as the run goes and after."""
    seen = []

    async def check(context, text):
        seen.extend(repr(each) for each in await agent.history("s", tools=True))
        discreet(str(text))

    agent = Agent(tools=[echo, "task"], validate=check, hold_text=True, **options)
    model = ScriptedModel(*script, agents={"general-purpose": [["SECRET", call("nope")], "Did."]})

    async def main():
        heard = []
        async with open_runtime(doubles(model).add(on_event(heard.append))) as runtime:
            run = (await runtime.start(agent.ask("Go.", session="s"))).unwrap()
            read = [event async for event in runtime.events("s")]
            history = (await runtime.run(agent.history("s"))).unwrap()
            return await run.result(), heard, read, [each.text for each in history]

    result, heard, read, history = anyio.run(main)
    assert "SECRET" not in repr([seen, heard, read, history, list(map(encode_event, read))])
    return result, heard, read, history


def test_held_text_reaches_no_reader_until_it_has_passed():
    thought = Reply(AssistantMessage("A SECRET.", reasoning=Reasoning("a/b", "SECRET")))
    malformed = '<tool_call>{"SECRET"'
    script = [["SECRET", call("task", prompt="Do.")], malformed, thought, "All is well."]
    result, heard, read, history = read_everywhere(*script)
    assert result.unwrap().text == "All is well." and history == ["Go.", "All is well."]
    for events in (heard, read):
        assert [each.text for each in events if isinstance(each, TextDelta)] == ["All is well."]


@pytest.mark.parametrize("options", [{"output_retries": 0}, {"max_steps": 1}])
def test_held_text_that_never_passes_is_given_only_to_the_caller(options):
    result, _, _, history = read_everywhere(call("echo", text="a"), "A SECRET.", **options)
    assert result.failure().text == "A SECRET." and history == ["Go."]


@dataclass
class Line:
    text: str
    extra: dict[str, int] | None = None


@pytest.mark.parametrize(
    "draft",
    [
        'A SECRET.\n{"answer": [{"text": "Paid."}]}',
        '<think>SECRET</think>{"answer": [{"text": "Paid."}]}',
        '{"answer": [{"text": "Paid."}], "card": "SECRET"}',
        '{"answer": [{"text": "Paid.", "card": "SECRET"}]}',
        '[{"text": "Paid.", "card": "SECRET"}]',
    ],
)
def test_a_held_answer_shows_nothing_that_its_value_leaves_out(draft):
    clean = '```json\n{"answer": [{"text": "Paid.", "extra": {"any": 1}}]}\n```'
    result, *_ = read_everywhere(draft, clean, output=list[Line])
    assert result.unwrap().value == [Line("Paid.", {"any": 1})]


def test_a_hold_needs_a_validator():
    with pytest.raises(TypeError, match="validate="):
        Agent(hold_text=True).ask("?")
