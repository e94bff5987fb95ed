"""Refusals in the wordings that servers use, and servers that misbehave."""

import json
import socket
import threading
import time
from email.utils import formatdate

import pytest

from effectagent.backends.providers import wire
from effectagent.backends.providers.failures import refusal
from effectagent.backends.runtimes.live import run_sync
from effectagent.domain import AssistantMessage, ContextOverflow, ModelError, Reply, UserMessage
from effectagent.kernel import attempt, blocking, race
from tests.providers.support import ask, complete, each_api, info, play, wired
from tests.standins.chat import ChatServer, chunk
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import SILENCE, Raw, in_turn
from tests.timing import limits

OVERFLOWS = {
    "prompt is too long: 213462 tokens > 200000 maximum": 200_000,
    "input length and `max_tokens` exceed context limit: 199759 + 8192 > 200000": 200_000,
    "Input is too long for requested model.": None,
    "Your input exceeds the context window of this model. Please adjust your input.": None,
    "The request of 9000 tokens exceeds the context window of 8,192 tokens": 8192,
    "This model's maximum context length is 4097 tokens. However, you requested 5120 tokens "
    "(4096 in the messages, 1024 in the completion).": 4097,
    "Prompt contains 65673 tokens, too large for model with 32768 maximum context length": 32768,
    "Input length (265330) exceeds model's maximum context length (262144).": 262_144,
    "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 300123 "
    "tokens.": 272_000,
    "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).": (
        1_048_575
    ),
    "The input token count exceeds the maximum number of tokens allowed 131072.": 131_072,
    "This model's maximum prompt length is 131072 but the request contains 537812 tokens.": 131_072,
    "Please reduce the length of the messages or completion.": None,
    "request (6021 tokens) exceeds the available context size (4096 tokens), try again": 4096,
    "The number of tokens to keep from the initial prompt is greater than the context length "
    "(n_keep: 5000 >= n_ctx: 4096).": 4096,
    "The input (265330 tokens) is longer than the model's context length (262144 tokens).": 262_144,
    "Your request exceeded model token limit: 262144 (requested: 291351)": 262_144,
    "invalid params, context window exceeds limit (2013)": None,
    "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 129024]": (
        129_024
    ),
}
WRAPPERS = [
    lambda text: {"error": {"message": text, "type": "invalid_request_error"}},
    lambda text: [{"error": {"code": 400, "message": text, "status": "INVALID_ARGUMENT"}}],
    lambda text: {"object": "error", "message": text, "code": 400},
    lambda text: {"error": text},
    lambda text: {"detail": text},
    lambda text: {"error": {"message": "Provider returned error", "metadata": {"raw": text}}},
    str.upper,
]


@pytest.mark.parametrize(("text", "limit"), OVERFLOWS.items())
def test_an_overflow_is_recognised_with_its_limit_however_it_is_wrapped(text, limit):
    for wrap in WRAPPERS:
        for status in (200, 400, 500):
            error = refusal(status, wrap(text), {}).error
            assert (type(error), error.limit) == (ContextOverflow, limit)


@pytest.mark.parametrize(
    ("status", "error", "limit"),
    [
        (413, "<html>413 Request Entity Too Large</html>", None),
        (413, {"message": "Request exceeds the maximum size of 33554432 bytes"}, None),
        (400, {"code": "context_length_exceeded", "message": "No."}, None),
        (400, {"type": "exceed_context_size_error", "n_prompt_tokens": 9000, "n_ctx": 2048}, 2048),
    ],
)
def test_an_overflow_needs_no_known_wording(status, error, limit):
    error = refusal(status, {"error": error}, {}).error
    assert (type(error), error.limit) == (ContextOverflow, limit)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": "Too many tokens: reduce the length of the messages."}, "rate_limit"),
        (
            413,
            {"message": "Request too large: Limit 6000", "code": "rate_limit_exceeded"},
            "rate_limit",
        ),
        (200, {"type": "rate_limit_error", "message": "prompt is too long for now"}, "rate_limit"),
        (429, {"message": "You exceeded your current quota. Please retry in 3.5s."}, "rate_limit"),
        (429, {"message": "You exceeded your current quota, check your plan."}, "quota"),
        (400, {"message": "Your credit balance is too low to access the API."}, "quota"),
        (402, {"message": "Pay."}, "quota"),
        (400, {"message": "API key not valid. Please pass a valid API key."}, "auth"),
        (403, "Forbidden", "auth"),
        (408, "", "timeout"),
        (409, None, "server"),
        (502, "<html>Bad Gateway</html>", "server"),
        (200, {"type": "overloaded_error", "message": "Overloaded"}, "server"),
        (200, {"code": 400, "message": "No."}, "invalid"),
        (500, {"message": "Failed to parse tool call arguments as JSON: [...]"}, "invalid"),
        (422, [{"msg": "Field required", "input": "Why: 'prompt is too long'?"}], "invalid"),
    ],
)
def test_other_errors_are_told_apart(status, error, kind):
    error = refusal(status, {"error": error}, {}).error
    assert (type(error), error.kind) == (ModelError, kind)


@pytest.mark.parametrize(
    ("headers", "text", "seconds"),
    [
        ({"retry-after": "2"}, "", 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, "", 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, "", 0),
        ({}, "Please try again in 250ms.", 0.25),
        *(({"retry-after": junk}, "", None) for junk in ("soon", "-1", "nan", "inf", "")),
    ],
)
def test_the_wait_is_read_in_each_form(headers, text, seconds):
    assert refusal(429, text, headers).error.retry_after == seconds


def test_a_wait_may_be_a_date():
    date = formatdate(time.time() + 86_400, usegmt=True)
    assert 80_000 < refusal(503, "", {"retry-after": date}).error.retry_after <= 86_400


@each_api
def test_the_window_is_enforced_and_learned(api):
    with api(window=1000) as server:
        error = run_sync(complete(server, UserMessage("word " * 2000)), wired(server)).failure()
    assert (type(error), error.limit) == (ContextOverflow, 1000)


_LONG = {"message": "prompt is too long: 9000 tokens > 8000 maximum"}


@pytest.mark.parametrize(
    ("api", "response"),
    [
        (ChatServer, Raw([chunk(content="So"), {"error": _LONG}, "data: [DONE]\n\n"])),
        (ChatServer, Raw([f"error: {json.dumps(_LONG)}\n\n"])),
        (ChatServer, Raw({"error": _LONG})),
        (ChatServer, Raw(json.dumps([{"error": _LONG}]), 400)),
        (ResponsesServer, Raw([{"type": "error", **_LONG}])),
        (ResponsesServer, Raw([{"type": "response.failed", "response": {"error": _LONG}}])),
        (MessagesServer, Raw([{"type": "error", "error": _LONG}])),
    ],
)
def test_an_overflow_is_found_inside_a_reply(api, response):
    with api(in_turn(response)) as server:
        error = ask(server).failure()
    assert (type(error), error.limit) == (ContextOverflow, 8000)


@pytest.mark.parametrize(
    ("api", "events"),
    [
        (ChatServer, [chunk("error", content="So"), "data: [DONE]\n\n"]),
        (ResponsesServer, [{"type": "response.failed", "response": {}}]),
        (MessagesServer, [{"type": "error", "error": {"type": "overloaded_error"}}]),
        (
            MessagesServer,
            [
                {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}},
                {"type": "message_stop"},
            ],
        ),
    ],
)
def test_a_failure_with_status_200_may_be_retried(api, events):
    with api(in_turn(Raw(events))) as server:
        assert ask(server).failure().kind == "server"


@each_api
@pytest.mark.parametrize("drop", [False, True])
def test_a_stream_cut_at_any_point_is_an_error_or_the_whole_reply(api, drop):
    whole = Reply(AssistantMessage("All of it."))

    def cut(seen):
        events = server.stream(whole, seen)
        text = "".join(e if isinstance(e, str) else f"data: {json.dumps(e)}\n\n" for e in events)
        return Raw([text[: len(text) * len(server.requests) // 30]], drop=drop)

    def program():
        for _ in range(30):
            results.append((yield from attempt(complete(server))))

    results = []
    with api(cut) as server:
        play(server, program)
    outcomes = [
        result.map(lambda r: r.message.text).value_or(None) or result.failure().kind
        for result in results
    ]
    assert set(outcomes) == {"connection", "All of it."}


@each_api
def test_junk_is_a_typed_error(api):
    junk = [
        Raw("<html>Welcome</html>", headers={"content-type": "text/html"}),
        Raw(""),
        Raw("[]"),
        Raw("7"),
        Raw({"status": "ok"}),
        Raw(b"\xff\xfe\x00"),
        Raw("[" * 100_000),
        Raw(["data: {not json}\n\n", "data: [DONE]\n\n"]),
        Raw(["data: 7\n\n"]),
        Raw([chunk(content=7)]),
        Raw([{"type": "content_block_start"}, {"type": "response.output_item.done"}]),
        Raw(b"\xff\x1b[2J\n" * 9999, 500),
        Raw("not gzip", headers={"content-encoding": "gzip"}),
    ]

    def program():
        for _ in junk:
            error = (yield from attempt(complete(server))).failure()
            assert error.message.isprintable()
            assert len(error.message) < 700
            assert server.root in error.message

    with api(in_turn(*junk)) as server:
        play(server, program)
    assert len(server.requests) == len(junk)


def test_a_reply_has_a_size_limit(monkeypatch):
    monkeypatch.setattr(wire, "_MAX_REPLY", 1 << 20)
    with ChatServer(in_turn(Raw([chunk(content="x" * 100_000)] * 11))) as server:
        assert "over 1 MB" in ask(server).failure().message


@each_api
@pytest.mark.parametrize("when", ["at once", "midway"])
def test_a_silent_server_times_out(api, when):
    for seconds in limits(0.1):
        with api() as server:
            server.decide = in_turn(
                SILENCE if when == "at once" else Raw([": hi\n", server.stopping.wait])
            )
            error = ask(server, timeout=seconds).failure()
        if server.requests:
            break
    assert error.kind == "timeout"


@each_api
def test_a_cancelled_request_leaves_the_adapter_usable(api):
    midway = threading.Event()

    def program():
        yield from complete(server)
        assert (yield from race(complete(server), blocking(midway.wait))) is True
        server.decide = in_turn("Again.")
        return (yield from complete(server))

    with api() as server:
        server.decide = in_turn("Hi.", Raw([": hi\n", midway.set, server.stopping.wait]))
        assert play(server, program).message.text == "Again."


@each_api
@pytest.mark.parametrize("call", [ask, info])
def test_a_dead_server_is_named_without_its_credentials(api, call):
    with api() as server, socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # Ours, and not listening.
        where = f"127.0.0.1:{held.getsockname()[1]}"
        error = call(server, base_url=f"http://me:hunter22@{where}/v1?key=sesame42").failure()
    assert error.kind == "unreachable"
    assert f"cannot reach http://{where}" in error.message
    assert "hunter22" not in error.message
    assert "sesame42" not in error.message


@each_api
def test_an_encoded_key_in_the_url_is_hidden(api):
    with api(in_turn(Raw("No route for ?key=abc%2Bdef%2Fsesame%3D", 404))) as server:
        error = ask(server, base_url=f"{server.url}?key=abc%2Bdef%2Fsesame%3D").failure()
    assert "?key=***" in error.message and "sesame" not in error.message


@each_api
def test_a_key_that_the_server_echoes_is_hidden(api, monkeypatch):
    variable = f"{api.provider.upper()}_API_KEY"
    monkeypatch.setenv(variable, "sk-the-wrong-key")
    with api(key="sk-right") as server:
        error = ask(server).failure()
    assert error.kind == "auth"
    assert f"provided: *** (check {variable})" in error.message
    assert error.__context__ is None
