"""The providers' real limits: on input, on output, on thinking and on time."""

import gc
import subprocess
import sys

import anthropic
import anyio
import openai
import pytest

from effectagent import Agent, defaults, run, run_sync
from effectagent.domain import (
    AssistantMessage,
    Image,
    ModelError,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from effectagent.lazy import importing
from tests.providers.support import BUDGET, HELLO, ask, complete, each_api, info, play, step, wired
from tests.standins.chat import ChatServer, chunk
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, call, in_turn
from tests.timing import limits


@pytest.mark.parametrize(
    ("model", "window"),
    [
        ("openai/gpt-5", 272_000),
        ("openai/gpt-5.3-codex", 272_000),
        ("openai/gpt-5.4-mini", 272_000),
        ("openai/gpt-5-pro", 128_000),
        ("openai/gpt-5-chat-latest", 111_616),
        ("openai/gpt-5.4", 922_000),
        ("openai/gpt-5.5", 922_000),
        ("azure/gpt-5-mini", 272_000),
        ("openrouter/openai/gpt-5.1", 272_000),
        ("openai/o3", 200_000),
        ("anthropic/claude-haiku-4-5", 200_000),
    ],
)
def test_the_window_is_what_a_request_may_fill(model, window):
    with ChatServer(tells_window=False) as server:
        assert info(server, model).unwrap().window == window


@pytest.mark.parametrize(("listed", "window"), [(400_000, 272_000), (922_000, 922_000)])
def test_a_gateway_that_lists_input_plus_output_is_not_believed(listed, window):
    with ChatServer(window=listed) as server:
        server.names = ("openai/gpt-5.4", "other")
        windows = [info(server, f"compatible/{name}").unwrap().window for name in server.names]
    assert windows == [window, listed]


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("us.anthropic.claude-opus-4-6-v1", 128_000),
        ("claude-sonnet-5-5", 128_000),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 64_000),
        ("claude-sonnet-4@20250514", 64_000),
        ("claude-opus-4-1@20250805", 32_000),
        ("anthropic.claude-opus-4-20250514-v1:0", 32_000),
        ("claude-3-5-haiku@20241022", 8192),
        ("anthropic.claude-3-haiku-20240307-v1:0", 4096),
    ],
)
def test_claude_may_write_up_to_its_own_limit_where_no_server_names_it(name, most):
    with MessagesServer(tells_window=False) as server:
        server.most = most
        ask(server, f"anthropic/{name}").unwrap()
    assert (server.requests[0].body["max_tokens"], server.refusals) == (most, [])


@pytest.mark.parametrize(
    ("words", "sent"),
    [
        ("max_tokens: 128000 > 50000, which is the maximum allowed", [128_000, 50_000]),
        ("The maximum tokens you requested exceeds the model limit of 32768.", [128_000, 32_768]),
        ("max_tokens is out of range", [128_000, 64_000, 32_000]),
    ],
)
def test_a_lower_output_limit_is_learned_once(words, sent):
    def program():
        for _ in range(2):
            yield from complete(server, model="anthropic/arn:aws:bedrock:profile/x")

    def decide(seen):
        return ModelError(words) if seen.body["max_tokens"] > 50_000 else "Done."

    with MessagesServer(decide, tells_window=False) as server:
        server.most = 10**6
        play(server, program)
    assert [seen.body["max_tokens"] for seen in server.requests] == [*sent, sent[-1]]


def test_an_output_limit_that_the_user_set_is_not_second_guessed():
    with MessagesServer() as server:
        error = ask(server, settings={"anthropic": {"max_tokens": 99_000}}).failure()
    assert "99000 > 32000" in error.message and len(server.refusals) == 1


def test_claude_sees_the_screenshot_of_a_failed_call():
    shot = Image("image/png", b"png")
    made = AssistantMessage("", (ToolCall("a", "look"),))
    with MessagesServer() as server:
        failed = ToolResult("a", "look", "No such button.", True, (shot,))
        run_sync(complete(server, HELLO, made, failed), wired(server)).unwrap()
    result = server.requests[0].messages[-1]
    assert (result.text, result.images) == ("The call failed.No such button.", (shot,))


def test_a_turn_that_lost_its_thinking_is_ended_once_and_then_stays_so():
    def program():
        history = [HELLO, AssistantMessage("", (ToolCall("a", "look"),))]
        history.append(ToolResult("a", "look", "Seen."))
        for _ in range(3):
            yield from step(server, history)

    with MessagesServer(lambda _: call("look"), thinks=True) as server:
        play(server, program, settings=BUDGET)
    last = server.requests[-1]
    assert [m.text for m in last.messages].count("Continue.") == 1 and not server.refusals
    assert last.raw.count(b'"signature"') == 2


@pytest.mark.parametrize(("thinks", "role"), [(True, "developer"), (False, "user")])
def test_the_request_for_a_summary_starts_no_turn_that_would_drop_reasoning(thinks, role):
    def program():
        yield from step(server, history := [HELLO])
        yield from complete(server, *history)
        yield from complete(server, *history, UserMessage("Summarise."), purpose="summary")

    with ResponsesServer(in_turn(call("look"), "Done."), thinks=thinks) as server:
        play(server, program)
    _, turn, summary = (seen.body["input"] for seen in server.requests)
    assert summary == [*turn, {"role": role, "content": "Summarise."}]


@pytest.mark.parametrize(
    ("api", "beat"),
    [
        (ChatServer, ": still here\n\n"),
        (ChatServer, " "),
        (ChatServer, chunk(role="assistant", content="")),
        (MessagesServer, {"type": "ping"}),
        (ResponsesServer, {"type": "keepalive"}),
    ],
)
def test_keep_alives_are_no_progress(api, beat):
    with api(lambda _: Raw([beat, lambda: server.stopping.wait(0.01)] * 10_000)) as server:
        error = ask(server, timeout=0.2).failure()
    assert error.kind == "timeout" and error.transient


def test_a_slow_reader_does_not_count_against_the_server():
    class Slow:
        async def emit(self, _):
            await anyio.sleep(seconds * 1.2)

    for seconds in limits(0.25):
        with ChatServer(lambda _: Reply(AssistantMessage("Hi."), Usage(1, 1))) as server:
            if reply := ask(server, heard=Slow(), timeout=seconds).value_or(None):
                break
    assert reply.message.text == "Hi."


@each_api
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_users_client_serves_one_event_loop_after_another(api, backend):
    with api(in_turn("One.", ModelError("No."), "Three.")) as server:
        if api is MessagesServer:
            client = anthropic.AsyncAnthropic(base_url=server.root, api_key="x")
        else:
            client = openai.AsyncOpenAI(base_url=server.url, api_key="x")
        layers = wired(server, clients={server.provider: client})
        first, second, third = (
            anyio.run(run, complete(server), layers, backend=backend) for _ in range(3)
        )
        anyio.run(client.close, backend=backend)  # Else a later test's loop would, and fail.
    assert (first.unwrap().message.text, third.unwrap().message.text) == ("One.", "Three.")
    assert second.failure().message.endswith("No.") and len(server.requests) == 3


def test_a_cap_on_a_requests_bytes_costs_the_oldest_picture_and_not_the_window():
    error = {"type": "request_too_large", "message": "Request exceeds the maximum size"}
    png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    sent = []

    def decide(seen):
        sent.append(str(seen.body).count(png))
        return Raw({"type": "error", "error": error}, 413) if sent[-1] > 2 else "Done."

    agent, photo = Agent("anthropic/claude-sonnet-4-5"), Image("image/png", png + "AAAA" * 500)
    with MessagesServer(decide) as server:
        world = defaults(base_url=server.url)
        for _ in range(3):
            answer = run_sync(agent.ask("Look.", files=[photo], session="s"), world).unwrap()
    assert sent == [1, 2, 3, 2] and answer.compactions == 0


TYPED = """
import sys
from effectagent.lazy import load
openai = load("openai")
client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
reply = client.chat.completions.create(model="x", messages=[{"role": "user", "content": "Hi."}])
assert type(reply) is openai.types.chat.ChatCompletion
assert "openai.types.fine_tuning.fine_tuning_job" not in sys.modules
client.responses, client.models
from openai.types.fine_tuning import FineTuningJob
from openai.types.shared import *
assert FineTuningJob.__name__ == "FineTuningJob" and ErrorObject
assert "Batch" in dir(openai.types) and not hasattr(openai.types, "Nothing")
print(reply.choices[0].message.content)
"""


def test_the_sdks_types_load_when_the_application_uses_them():
    with ChatServer() as server:
        command = [sys.executable, "-c", TYPED, server.url]
        assert subprocess.check_output(command, text=True) == "Done.\n"


def test_a_run_that_imports_nothing_leaves_young_garbage_young():
    young = []
    with importing():
        assert not gc.isenabled()
        young.append(made := [young])
    assert gc.isenabled() and not any(each is made for each in gc.get_objects(2))
