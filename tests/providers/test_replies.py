"""Reading replies, with each API's oddities."""

import json
import threading

import pytest

from effectagent.domain import (
    AssistantMessage,
    Reply,
    TextDelta,
    ToolCall,
    Usage,
)
from tests.providers.support import (
    HELLO,
    Heard,
    ask,
    each_api,
    play,
    step,
)
from tests.standins.chat import ChatServer, chunk
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, in_turn

DONE = "data: [DONE]\n\n"


def streamed(*events, api=ChatServer, **options):
    with api(in_turn(Raw(list(events))), **options) as server:
        return ask(server).unwrap()


@each_api
def test_text_is_emitted_before_the_reply_ends(api):
    class Listening:
        def emit(self, event):
            arrived.set()

    def slowly(seen):
        events = server.stream(Reply(AssistantMessage("A long reply.")), seen)
        return Raw([*events[:4], lambda: early.append(arrived.wait(20)), *events[4:]])

    arrived, early = threading.Event(), []
    with api(slowly) as server:
        ask(server, heard=Listening()).unwrap()
    assert early == [True]


@each_api
def test_a_server_that_ignores_stream_gives_the_same_reply(api):
    calls = ToolCall("a", "look", '{"at": "x"}'), ToolCall("b", "look", '{"at": "y"}')
    reply, replies, heard = Reply(AssistantMessage("So.", calls), Usage(5, 4, 3, 2)), [], Heard()
    for streams in (True, False):
        with api(in_turn(reply), streams=streams, thinks=True) as server:
            replies.append(ask(server, heard=heard).unwrap())
    assert replies[0] == replies[1]
    assert "".join(e.text for e in heard.events if isinstance(e, TextDelta)) == "So.So."


@pytest.mark.parametrize("ending", ["\n\n", "\r\n\r\n", "\r\r", "\n"])
def test_a_stream_is_read_whatever_its_line_ends_and_however_it_is_split(ending):
    events = [chunk(content="汉\u2028🙂"), chunk("stop", content="!")]
    lines = [f"data:{json.dumps(event, ensure_ascii=False)}" for event in events]
    data = ending.join([f"\ufeff{lines[0]}", ": hi", "data: ping\n\n", lines[1]]).encode()
    assert streamed(*(data[at : at + 1] for at in range(len(data)))).message.text == "汉\u2028🙂!"


def test_an_event_may_span_lines_and_a_server_may_linger_after_it():
    lines = json.dumps(chunk(content="Hi."), indent=1).splitlines()
    with ChatServer() as server:
        server.decide = in_turn(
            Raw([*(f"data: {s}\n" for s in lines), "\n", DONE, server.stopping.wait])
        )
        assert ask(server).unwrap() == Reply(AssistantMessage("Hi."))


def _part(name="", arguments="", **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize(
    "events",
    [
        [_part("a", '{"n": 1}', id="x"), _part("b", '{"n": 2}', id="y")],
        [_part("a", '{"n": 1}', id=""), _part("b", '{"n": 2}', id="")],
        [_part("a", '{"n": 1}', index=0), _part("b", '{"n": 2}', index=0)],
        [_part("a", {"n": 1}, index=0), _part("b", {"n": 2}, index=1)],
        [_part("a", '{"n"'), _part("", ": 1}"), _part("b"), _part("", '{"n": 2}')],
        [_part("a", id="x"), _part("b", '{"n": 2}', id="y"), _part("", '{"n": 1}', id="x")],
        [_part("a", '{"n"', index=3), _part("a", ": 1}", index=3), _part("b", '{"n": 2}', index=4)],
    ],
)
def test_calls_are_put_together_however_they_are_streamed(events):
    calls = streamed(*events, chunk("stop"), DONE).message.calls
    assert [(made.name, made.arguments) for made in calls] == [("a", '{"n": 1}'), ("b", '{"n": 2}')]


@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        (None, Usage()),
        ({"prompt_tokens": None, "prompt_tokens_details": None}, Usage()),
        (
            {"prompt_tokens": 10, "completion_tokens": 2, "prompt_cache_hit_tokens": 4},
            Usage(6, 2, 4),
        ),
        ({"prompt_tokens": 10, "completion_tokens": 2, "cached_tokens": 4}, Usage(6, 2, 4)),
        ({"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 50}, Usage(10, 40)),
    ],
)
def test_usage_is_read_in_each_imitators_form(counts, usage):
    assert streamed(chunk("stop", content="Hi.") | {"usage": counts}, DONE).usage == usage


def test_reasoning_details_are_joined_and_an_empty_thought_is_not_kept():
    def detail(**fields):
        return chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, **fields}])

    reply = streamed(detail(text="Hm"), detail(text="m."), detail(signature="s"), chunk("stop"))
    joined = {"type": "reasoning.text", "index": 0, "text": "Hmm.", "signature": "s"}
    assert json.loads(reply.message.reasoning.data) == {"reasoning_details": [joined]}
    assert streamed(chunk("stop", content="Hi.", reasoning_content="")).message.reasoning is None


def test_a_refusal_keeps_its_words():
    reply = streamed(chunk(refusal="I cannot."), chunk("stop"))
    assert (reply.message.text, reply.finish) == ("I cannot.", "refusal")


def _message(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def test_each_message_of_a_response_goes_back_with_its_phase():
    output = [_message("Checking.", phase="commentary"), _message("Yes.", phase="final_answer")]

    def program():
        history = [HELLO]
        yield from step(server, history)
        yield from step(server, history)
        return history[1].text

    with ResponsesServer(
        in_turn(Raw({"status": "completed", "output": output}), "Done.")
    ) as server:
        assert play(server, program) == "Checking.\n\nYes."
    sent = [(i["phase"], i["content"][0]["text"]) for i in server.requests[1].body["input"][1:3]]
    assert sent == [("commentary", "Checking."), ("final_answer", "Yes.")]


@pytest.mark.parametrize(("written", "finish"), [(48, "length"), (20, "stop")])
def test_llama_cpps_response_has_no_ids_and_is_cut_if_it_fills_the_window(written, finish):
    usage = {"input_tokens": 2000, "output_tokens": written}
    reply = streamed(
        {"type": "response.output_text.delta", "delta": "So far"},
        {"type": "response.output_item.done", "item": _message("So far", id="m")},
        {
            "type": "response.completed",
            "response": {"output": [_message("So far")], "usage": usage},
        },
        api=ResponsesServer,
        routes={"/props": Raw({"default_generation_settings": {"n_ctx": 2048}})},
    )
    assert (reply.message, reply.finish) == (AssistantMessage("So far"), finish)
