"""What is sent: encoding, caching, reasoning, and doing without what a server refuses."""

import gc
import weakref
from itertools import pairwise

import pytest
from attrs import evolve

from effectagent import Agent, defaults
from effectagent.backends.providers.chat import Chat
from effectagent.backends.providers.messages import Messages
from effectagent.backends.providers.responses import Responses
from effectagent.backends.runtimes.live import run_sync
from effectagent.domain import (
    AssistantMessage,
    Image,
    ModelError,
    ModelRequest,
    ToolCall,
    ToolResult,
    UserMessage,
)
from effectagent.kernel import effect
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
from tests.standins.chat import ChatServer
from tests.standins.messages import MOST_OUTPUT, MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, call, in_turn

PICTURE = Image("image/png", "iVBORw0KGgo=")
REASONING = {
    ChatServer: b"Thought number",
    ResponsesServer: b"sealed-",
    MessagesServer: b'"signature"',
}


def looking(_):
    return evolve(call("look", at="汉"), text="Looking.")


@each_api
def test_each_request_extends_the_last_over_one_connection(api, monkeypatch):
    monkeypatch.setattr("effectagent.backends.providers.router._DRAIN_SECONDS", 60)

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
    assert len(server.connections) <= 2  # One more if a stall outlasts the keep-alive.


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

    with MessagesServer(looking) as server:
        play(server, program)
    turn = server.requests[-1].body
    marked = [at for at, m in enumerate(turn["messages"]) if "cache_control" in m["content"][-1]]
    assert (marked, "cache_control" in turn["system"][0]) == ([4, 6], True)


@pytest.mark.parametrize(
    ("room", "tells", "settings", "sent"),
    [
        (None, True, {}, MOST_OUTPUT),
        (None, False, {}, 32_000),
        (900, True, {}, 900),
        (1, True, {}, 256),
        (900, True, {"max_tokens": 5000}, 900),
        (900, True, {"max_tokens": 50}, 50),
        (900, False, {"thinking": {"type": "enabled", "budget_tokens": 10_000}}, 11_024),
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


@each_api
def test_a_session_and_its_fork_go_on_without_a_refused_image(api):
    def decide(seen):
        return ModelError("image input is not supported") if seen.messages[0].images else "Hi."

    def program():
        yield from agent.ask("See.", files=[PICTURE], session="s")
        server.decide = decide
        for session in ("s", (yield from agent.fork("s")), "s"):
            yield from agent.ask("Again.", session=session)

    with api(lambda _: "Hi.") as server:
        agent = Agent(server.model)
        run_sync(effect(program)(), defaults(base_url=server.url)).unwrap()
    taken = [seen for seen in server.requests if not seen.messages[0].images]
    assert [len(seen.messages) for seen in taken] == [3, 3, 5]


@each_api
@pytest.mark.parametrize(
    "words",
    [
        "At most 4 image(s) may be provided in one request.",
        "too much media: 0 document pages + 5 images > 4",
    ],
)
def test_a_limit_on_pictures_costs_only_the_oldest(api, words):
    def count(seen):
        return sum(len(getattr(message, "images", ())) for message in seen.messages)

    with api(lambda seen: ModelError(words) if count(seen) > 4 else "Hi.") as server:
        asking = Agent(server.model).ask("See.", files=[PICTURE] * 5)
        run_sync(asking, defaults(base_url=server.url)).unwrap()
    assert list(map(count, server.requests)) == [5, 4]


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


def test_reasoning_goes_when_the_call_after_it_was_dropped():
    def program():
        message = (yield from complete(server)).message
        yield from complete(server, HELLO, evolve(message, text="Stopped.", calls=()), HELLO)

    with ResponsesServer(in_turn(call("look")), thinks=True) as server:
        play(server, program)
    assert (b"rs_" in server.requests[1].raw, server.refusals) == (False, [])
