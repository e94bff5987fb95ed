"""What is sent and how replies are read: encoding, caching, reasoning, and each API's oddities."""

import gc
import json
import threading
import weakref
from itertools import pairwise

import pytest
from attrs import evolve

from effectagent.adapters.providers.chat import Chat
from effectagent.adapters.providers.messages import Messages
from effectagent.adapters.providers.responses import Responses
from effectagent.domain import (
    AssistantMessage,
    Image,
    ModelError,
    ModelRequest,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from effectagent.runtimes.live import run_sync
from tests.providers.support import (
    HELLO,
    TOOLS,
    Heard,
    ask,
    complete,
    each_api,
    play,
    step,
    wired,
)
from tests.standins.chat import ChatServer, chunk
from tests.standins.messages import MOST_OUTPUT, MessagesServer, unmarked
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, call, in_turn

DONE = "data: [DONE]\n\n"
PICTURE = Image("image/png", "iVBORw0KGgo=")
REASONING = {
    ChatServer: b"Thought number",
    ResponsesServer: b"sealed-",
    MessagesServer: b'"signature"',
}


def looking(_):
    return evolve(call("look", at="汉"), text="Looking.")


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
    assert "".join(event.text for event in heard.events) == "So.So."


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


@each_api
def test_each_request_extends_the_last_over_one_connection(api):
    def program():
        history = [HELLO]
        for number in range(6):
            yield from step(server, history, room=9000 - number, allow_calls=number < 5)

    with api(
        lambda seen: looking(seen) if len(seen.messages) != 5 else "Well.", thinks=True
    ) as server:
        play(server, program)
    bodies = [r.raw.replace(b',"cache_control":{"type":"ephemeral"}', b"") for r in server.requests]
    for before, after in pairwise(bodies):
        assert after.startswith(before[: before.rindex(b'],"stream"')])
    assert bodies[-1].count(REASONING[api]) == 5
    assert "汉".encode() in bodies[-1]
    assert server.refusals == []
    assert len(server.connections) <= 2  # One more if the machine stalls while it drains.


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_a_message_is_encoded_once_and_kept_no_longer_than_it_lives(kind):
    class Counting(kind):
        def encode(self, message):
            encoded.append(message.text)
            return super().encode(message)

    encoded, history, dialect = [], [], Counting("p/m", "m", {})
    for number in range(20):
        history += [AssistantMessage(f"a{number}"), UserMessage(f"u{number}")]
        dialect.prepare(ModelRequest("p/m", "", history), None)
    assert encoded == [message.text for message in history]
    alive = weakref.ref(history[0])
    history.clear()
    gc.collect()
    assert (alive(), dialect._encoded, dialect._watched) == (None, {}, {})
    for number in range(100):  # These reuse the addresses of the dead.
        body, _ = dialect.prepare(ModelRequest("p/m", "", [UserMessage(f"<{number}>")]), None)
        assert b"<%d>" % number in body


@each_api
def test_what_no_server_takes_is_never_sent_back(api):
    broken = ['{"at": ', "[]", '{"n": NaN}', r'{"s": "\ud83d"}']
    calls = tuple(ToolCall(f"c{n}", "multi.tool use", text) for n, text in enumerate(broken))
    results = [ToolResult(made.id, made.name, "No.") for made in calls]
    history = HELLO, AssistantMessage(" \n", calls), *results
    with api() as server:
        run_sync(complete(server, *history), wired(server)).unwrap()
    assert [made.arguments for made in server.requests[0].messages[1].calls[:3]] == ["{}"] * 3


@each_api
def test_reasoning_goes_back_only_to_the_model_that_made_it(api):
    def program():
        history = [HELLO]
        yield from step(server, history)
        server.thinks = False
        yield from step(server, history, model=f"{api.provider}/other")
        server.thinks = api is not ChatServer
        yield from step(server, history, model=f"{api.provider}/other")

    with api(looking, thinks=True) as server:
        play(server, program)
    assert [REASONING[api] in seen.raw for seen in server.requests] == [False] * 3
    assert server.refusals == []


@each_api
def test_reasoning_that_the_server_disowns_is_dropped_for_good(api):
    def program():
        history = [HELLO]
        yield from step(server, history)
        server.decide = in_turn(ModelError("Invalid signature: another organization's"), "Fine.")
        yield from step(server, history)
        yield from step(server, history)

    with api(in_turn("Hi."), thinks=True) as server:
        play(server, program)
    assert [seen.raw.count(REASONING[api]) for seen in server.requests] == [0, 1, 0, 1]
    assert server.refusals == []


@pytest.mark.parametrize(
    ("edit", "kept"), [("prune", 2), ("compact", 0), ("system", 0), ("tools", 0)]
)
def test_thinking_is_sent_only_after_the_prefix_that_it_is_bound_to(edit, kept):
    history, fields = [HELLO], {}

    def steps():
        for _ in range(3):
            yield from step(server, history, **fields)

    with MessagesServer(looking, thinks=True) as server:
        play(server, steps)
        if edit == "prune":
            history[4] = evolve(history[4], text="[hidden]")
        elif edit == "compact":
            history[:3] = [UserMessage("A summary."), HELLO]
        else:
            fields[edit] = (
                "Be long." if edit == "system" else (evolve(TOOLS[0], description="See."),)
            )
        play(server, steps)  # A new adapter, as after a resume.
    counts = [seen.raw.count(b'"signature"') for seen in server.requests]
    assert (counts, server.refusals) == ([0, 1, 2, kept, kept + 1, kept + 2], [])


def test_blocks_go_back_in_the_order_that_they_came():
    blocks = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "First. "},
        {"type": "tool_use", "id": "a", "name": "look", "input": {}},
        {"type": "redacted_thinking", "data": "more"},
        {"type": "text", "text": "Second."},
        {"type": "tool_use", "id": "b", "name": "look", "input": {"at": "x"}},
    ]
    unsigned = {"type": "thinking", "thinking": "Cut before its signature"}

    def program():
        history = [HELLO]
        yield from step(server, history)
        yield from step(server, history)

    with MessagesServer(in_turn(Raw({"content": [unsigned, *blocks]}), "Done.")) as server:
        play(server, program)
    assert server.requests[1].body["messages"][1]["content"] == blocks


def test_cache_marks_stand_at_the_system_prompt_and_the_last_two_turns():
    def program():
        history = [HELLO]
        for _ in range(4):
            yield from step(server, history)
        yield from step(server, history, purpose="summary")

    with MessagesServer(looking) as server:
        play(server, program)
    turn, summary = (seen.body for seen in server.requests[-2:])
    marked = [at for at, m in enumerate(turn["messages"]) if "cache_control" in m["content"][-1]]
    assert (marked, "cache_control" in turn["system"][0]) == ([4, 6], True)
    assert summary == unmarked(summary)


@pytest.mark.parametrize(
    ("room", "tells", "settings", "sent"),
    [
        (None, True, {}, MOST_OUTPUT),
        (None, False, {}, 8192),
        (900, True, {}, 900),
        (1, True, {}, 256),
        (900, True, {"max_tokens": 5000}, 900),
        (900, True, {"max_tokens": 50}, 50),
        (None, False, {"thinking": {"type": "enabled", "budget_tokens": 10_000}}, 11_024),
    ],
)
def test_max_tokens_fits_the_model_and_the_room(room, tells, settings, sent):
    with MessagesServer(tells_window=tells) as server:
        run_sync(
            complete(server, room=room), wired(server, settings={"anthropic": settings})
        ).unwrap()
    assert server.requests[0].body["max_tokens"] == sent


@each_api
def test_sampling_is_sent_only_if_set_and_where_it_is_taken(api):
    def program():
        yield from complete(server)
        for _ in range(2):
            yield from complete(server, temperature=0)

    heard = Heard()
    with api() as server:
        play(server, program, heard)
    first, taken = server.requests[0].body, api is not MessagesServer
    assert not first.keys() & {"temperature", "top_p", "max_tokens" if taken else "top_k"}
    assert server.requests[1].temperature == (0 if taken else None)
    assert len(heard.warnings) == (0 if taken else 1)


@pytest.mark.parametrize(
    ("api", "name"),
    [
        (ChatServer, "stream_options"),
        (ChatServer, "temperature"),
        (ChatServer, "tool_choice"),
        (ResponsesServer, "include"),
        (ResponsesServer, "top_p"),
    ],
)
def test_a_field_that_is_refused_once_is_left_out_from_then_on(api, name):
    def program():
        for _ in range(3):
            yield from complete(server, temperature=0.5, top_p=0.5, allow_calls=False)

    with api(unsupported=[name]) as server:
        play(server, program)
    assert (len(server.refusals), len(server.requests)) == (1, 3)


def test_a_refusal_that_goes_on_is_reported():
    with ChatServer(in_turn(ModelError("Bad stream_options and signature."))) as server:
        assert ask(server).failure().kind == "invalid"
    assert len(server.requests) == 2


def test_max_tokens_is_renamed_for_a_model_that_says_so():
    told = ModelError("'max_tokens' is not supported here. Use 'max_completion_tokens' instead.")
    with ChatServer(in_turn(told, "Hi.")) as server:
        ask(server, settings={"compatible": {"max_tokens": 9}}).unwrap()
    body = server.requests[1].body
    assert (body["max_completion_tokens"], "max_tokens" in body) == (9, False)


@each_api
def test_a_refused_image_is_left_out_for_good_and_others_are_still_sent(api):
    def program():
        for message in (refused, refused, UserMessage("And this.", (PICTURE,))):
            yield from complete(server, message)

    heard, refused = Heard(), UserMessage("See.", (PICTURE,))
    with api(in_turn(ModelError("image input is not supported", "server"), "Hi.")) as server:
        play(server, program, heard)
    assert [len(seen.messages[0].images) for seen in server.requests] == [1, 0, 0, 1]
    assert "An image was left out" in server.requests[1].messages[0].text
    assert heard.warnings == [f"{server.model} refused an image: going on without"]


def test_turns_are_made_to_alternate_for_a_server_that_insists():
    history = (
        UserMessage("One."),
        UserMessage("Two."),
        AssistantMessage("A."),
        AssistantMessage("B."),
        HELLO,
    )
    with ChatServer() as server:
        run_sync(complete(server, *history), wired(server)).unwrap()
    texts = [message.text for message in server.requests[0].messages]
    assert texts == ["One.\n\nTwo.", "A.", "Continue.", "B.", "Hello."]


def test_another_models_calls_are_made_acceptable_to_one_that_thinks():
    history = (
        HELLO,
        AssistantMessage("", (ToolCall("a", "look"),)),
        ToolResult("a", "look", "Seen."),
    )
    with ChatServer(thinks=True) as server:
        assert run_sync(complete(server, *history), wired(server)).unwrap().message.text == "Done."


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


def test_reasoning_goes_when_the_call_after_it_was_dropped():
    def program():
        message = (yield from complete(server)).message
        yield from complete(server, HELLO, evolve(message, text="Stopped.", calls=()), HELLO)

    with ResponsesServer(in_turn(call("look")), thinks=True) as server:
        play(server, program)
    assert (b"rs_" in server.requests[1].raw, server.refusals) == (False, [])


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
