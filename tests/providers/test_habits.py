"""Each provider's habits: its address, its caches, its costs, its reasoning and its documents."""

import json
import sys

import pytest

from effectagent.backends.keys import provider_keys
from effectagent.backends.providers import catalog
from effectagent.backends.providers.catalog import PRESETS
from effectagent.domain import (
    AssistantMessage,
    Image,
    ModelError,
    ReasoningDelta,
    Reply,
    Source,
    TextDelta,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from tests.providers.support import (
    HELLO,
    Heard,
    ask,
    aws_frame,
    complete,
    each_api,
    info,
    play,
    step,
)
from tests.standins.chat import ChatServer, MistralServer, chunk
from tests.standins.messages import MessagesServer, unmarked
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, Seen, call, in_turn

PDF, PICTURE = Image("application/pdf", b"%PDF-1.4"), Image("image/png", b"PNG")
CALLS = AssistantMessage("", (ToolCall("toolu_01_long", "look"), ToolCall("toolu_01_lone", "look")))
RESULTS = (
    ToolResult("toolu_01_long", "look", "A.", images=(PDF,)),
    ToolResult("toolu_01_lone", "look", "B."),
)


def send(server, *messages, heard=None, **fields):
    def program():
        yield from complete(server, *messages, **fields)

    play(server, program, heard)
    return server.requests[-1]


def two_steps(server, heard=None, **fields):
    """The second request, which holds the first reply."""

    def program():
        history = [HELLO]
        yield from step(server, history, **fields)
        yield from step(server, history, **fields)

    play(server, program, heard)
    return server.requests[-1].body


def thought(heard):
    return "".join(event.text for event in heard.events if isinstance(event, ReasoningDelta))


@pytest.mark.parametrize(("provider", "refusals"), [("mistral", 0), ("compatible", 3)])
def test_mistral_takes_another_models_calls_and_a_user_after_their_results(provider, refusals):
    with MistralServer() as server:
        results = [ToolResult(result.call_id, "look", result.text) for result in RESULTS]
        seen = send(server, HELLO, CALLS, *results, UserMessage("Stop."), model=f"{provider}/m")
    assert len(server.refusals) == refusals
    assert [message.text for message in seen.messages[2:]] == ["A.", "B.", "Noted.", "Stop."]


@pytest.mark.parametrize("api", [ChatServer, MistralServer, ResponsesServer, MessagesServer])
def test_a_pdf_goes_out_as_a_document_from_the_user_and_from_a_tool(api):
    with api() as server:
        seen = send(server, UserMessage("Read.", (PDF, PICTURE)), CALLS, *RESULTS)
    media = [medium for message in seen.messages for medium in getattr(message, "images", ())]
    assert (media, server.refusals) == ([PDF, PICTURE, PDF], [])


@pytest.mark.parametrize(
    "words", ["unknown variant `file`, expected `image_url`", "unsupported content[].type"]
)
def test_a_refused_pdf_is_left_out_and_the_picture_beside_it_stays(words):
    heard = Heard()
    with ChatServer(in_turn(ModelError(words), "Hi.")) as server:
        [message] = send(server, UserMessage("Read.", (PDF, PICTURE)), heard=heard).messages
    assert (message.images, "A document was left out" in message.text) == ((PICTURE,), True)
    assert "refused a document" in heard.warnings[0]


@pytest.mark.parametrize(
    ("counts", "dollars"),
    [
        ({"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1),
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.05),
        ({"cost": 1, "is_byok": False, "cost_details": {"upstream_inference_cost": 1}}, 1),
        ({"cost": 0, "cost_details": {"upstream_inference_cost": 1}}, 1),
        ({"cost": 0, "cost_details": {"upstream_inference_cost": None}}, 0),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost_in_usd_ticks": 5 * 10**9}, 0.5),
    ],
)
def test_a_cost_counts_every_bill_once(counts, dollars):
    replies = {
        ChatServer: [chunk("stop", content="Hi.") | {"usage": counts}],
        ResponsesServer: {"status": "completed", "output": [], "usage": counts},
        MessagesServer: {"content": [], "usage": counts},
    }
    for api, body in replies.items():
        with api(in_turn(Raw(body))) as server:
            assert ask(server).unwrap().usage.cost == dollars


def test_groq_and_mistral_have_their_own_places_for_usage():
    counts = {"prompt_tokens": 10, "completion_tokens": 2, "num_cached_tokens": 4}
    with ChatServer(
        in_turn(Raw([chunk("stop", content="Hi.") | {"x_groq": {"usage": counts}}]))
    ) as server:
        assert ask(server).unwrap().usage == Usage(6, 2, 4)


def marks(body):
    """The messages before each cache mark, in one form whether they are marked or not."""

    def parts(message):
        content = message["content"]
        return content if isinstance(content, list) else [{"type": "text", "text": content}]

    blocks = [*body.get("system", ()), *(part for m in body["messages"] for part in parts(m))]
    return [unmarked(blocks[: at + 1]) for at, part in enumerate(blocks) if "cache_control" in part]


@pytest.mark.parametrize(
    ("api", "model"), [(ChatServer, "openrouter/anthropic/claude-x"), (MessagesServer, None)]
)
@pytest.mark.parametrize("since", [0, 2], ids=["the same request", "one step on"])
def test_each_request_and_then_a_summary_reads_what_the_last_one_cached(api, model, since):
    def program():
        history = [HELLO]
        for _ in range(3):
            yield from step(server, history, model=model)
        asked = [*history[: 5 + since], UserMessage("Sum up.")]
        yield from complete(server, *asked, model=model, purpose="summary", allow_calls=False)
        yield from complete(server, UserMessage("A transcript."), model=model, purpose="summary")

    with api(lambda _: call("look", at="x"), thinks=True) as server:
        play(server, program)
    *_, before, turn, summary, flat = (marks(seen.body) for seen in server.requests)
    assert (len(turn), before[-1] in turn, turn[-1] in summary, flat) == (3, True, True, [])
    assert "Sum up." not in json.dumps(summary)


@each_api
def test_a_summary_differs_from_its_turn_only_by_the_instruction(api):
    fields = {"source": Source("s"), "temperature": 0.5}
    with api() as server:
        turn = send(server, HELLO, **fields).body
        asked = send(server, HELLO, HELLO, purpose="summary", allow_calls=False, **fields).body
    assert [name for name in turn | asked if turn.get(name) != asked.get(name)] in (
        ["messages"],
        ["input"],
    )


@pytest.mark.parametrize("model", ["openrouter/google/gemini-x", "groq/anthropic/x"])
def test_only_claude_gets_cache_marks_in_chat_completions(model):
    with ChatServer() as server:
        assert b"cache_control" not in send(server, model=model).raw


@pytest.mark.parametrize(
    ("api", "provider"),
    [(ResponsesServer, "openai"), (MistralServer, "mistral"), (ChatServer, "xai")],
)
def test_the_cache_key_is_stable_for_a_session_and_tells_nothing_of_it(api, provider):
    keys = []
    with api() as server:
        for session in ("ann@example.com", "ann@example.com", "other"):
            seen = send(server, model=f"{provider}/x", source=Source(session))
            keys.append((seen.body | seen.headers)[PRESETS[provider].cache_key])
    assert keys[0] == keys[1] != keys[2]
    assert (len(keys[0]), "ann" in keys[0]) == (32, False)


def test_the_cache_key_goes_only_where_it_is_taken():
    with ChatServer() as server:
        assert "prompt_cache_key" not in send(server, source=Source("s")).body
    with ResponsesServer(unsupported=["prompt_cache_key"]) as server:
        two_steps(server, source=Source("s"))
    assert len(server.refusals) == 1


@pytest.mark.parametrize("api", [ChatServer, MessagesServer])
@pytest.mark.parametrize("streams", [True, False])
def test_reasoning_is_streamed_before_the_text(api, streams):
    heard = Heard()
    with api(thinks=True, streams=streams) as server:
        ask(server, heard=heard).unwrap()
    assert thought(heard) == "Thought number 1."
    assert (type(heard.events[0]), type(heard.events[-1])) == (ReasoningDelta, TextDelta)


def _thinking(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def _detail(text):
    return {"reasoning": text, "reasoning_details": [{"type": "reasoning.text", "text": text}]}


@pytest.mark.parametrize(
    ("form", "back"),
    [
        (lambda text: {"reasoning": text}, {"reasoning": "Hm, yes."}),
        (lambda text: {"reasoning_text": text}, {"reasoning_text": "Hm, yes."}),
        (_detail, {"reasoning_details": _detail("Hm, yes.")["reasoning_details"]}),
        (
            lambda text: {"content": [_thinking(text)]},
            {"content": [_thinking("Hm, yes."), {"type": "text", "text": "Hi."}]},
        ),
    ],
)
def test_reasoning_is_shown_once_and_goes_back_in_the_form_that_it_came_in(form, back):
    events, heard = (
        [chunk(**form("Hm, ")), chunk(**form("yes.")), chunk("stop", content="Hi.")],
        Heard(),
    )
    with ChatServer(in_turn(Raw(events), "Done.")) as server:
        server._assistant = lambda entry: AssistantMessage("Hi.")
        body = two_steps(server, heard)
    assert (body["messages"][2], thought(heard)) == (
        {"role": "assistant", "content": "Hi."} | back,
        "Hm, yes.",
    )


def test_a_server_that_refuses_its_own_reasoning_is_sent_no_more():
    def decide(seen):
        if b'"reasoning"' in seen.raw:
            return ModelError("'messages.2' : property 'reasoning' is unsupported")
        return Raw([chunk("stop", reasoning="Hm.", content="Hi.")])

    def program():
        history = [HELLO]
        for _ in range(4):
            yield from step(server, history)

    with ChatServer(decide) as server:
        server._assistant = lambda entry: AssistantMessage("Hi.")
        play(server, program)
    assert len(server.requests) == 5


def _event(kind, index, **fields):
    return {"type": f"response.{kind}", "output_index": index, **fields}


def test_a_response_is_put_together_by_place_when_its_ids_change_at_every_event():
    content = [{"type": "reasoning_text", "text": "Hm, yes."}]
    reasoning = {"type": "reasoning", "id": "e3", "summary": [], "content": content}
    events = [
        _event("reasoning_text.delta", 0, item_id="e1", delta="Hm, "),
        _event("reasoning_text.delta", 0, item_id="e2", delta="yes."),
        _event("output_item.done", 0, item=reasoning | {"status": None, "encrypted_content": ""}),
        _event("output_text.delta", 1, item_id="e4", delta="Look"),
        _event("output_text.delta", 1, item_id="e5", delta="ing."),
        _event("output_item.done", 1, item={"type": "message", "id": "e6", "phase": "commentary"}),
        _event("function_call_arguments.delta", 2, item_id="e7", delta='{"at":'),
        _event("function_call_arguments.delta", 2, item_id="e8", delta='"x"}'),
        _event(
            "output_item.done", 2, item={"type": "function_call", "call_id": "c", "name": "look"}
        ),
        {"type": "response.completed", "response": {}},
    ]
    heard = Heard()
    with ResponsesServer(in_turn(Raw(events), "Done.")) as server:
        assert two_steps(server, heard)["input"][1] == reasoning
    made = AssistantMessage("Looking.", (ToolCall("c", "look", '{"at":"x"}'),))
    assert (server.requests[1].messages[1], thought(heard)) == (made, "Hm, yes.")


_BEGUN = {"type": "function_call", "call_id": "c", "name": "look", "status": "in_progress"}
_WHOLE = {"type": "function_call", "arguments": '{"at":"x"}'}


@pytest.mark.parametrize(
    ("rest", "finish"),
    [
        (
            [
                _event("function_call_arguments.delta", 0, item_id="e1", delta='{"at":'),
                _event("function_call_arguments.delta", 0, item_id="e2", delta='"x"}'),
            ],
            "stop",
        ),
        ([_event("function_call_arguments.done", 0, arguments='{"at":"x"}')], "stop"),
        ([_event("output_item.done", 0, item=_WHOLE)], "stop"),
        ([_event("output_item.done", 7, item=_BEGUN | _WHOLE)], "stop"),
        (
            [
                _event("function_call_arguments.delta", 0, delta='{"at":"x"}'),
                _event("output_item.done", 1, item={"type": "message"}),
            ],
            "stop",
        ),
        ([], "length"),
    ],
)
def test_a_call_that_no_event_gives_whole_is_put_together(rest, finish):
    end = {"type": "response.completed", "response": {"output": []}}
    events = [_event("output_item.added", 0, item=_BEGUN), *rest, end]
    with ResponsesServer(in_turn(Raw(events))) as server:
        reply = ask(server).unwrap()
    made = ToolCall("c", "look", '{"at":"x"}' if rest else "{}")
    assert (reply.message.calls, reply.finish) == ((made,), finish)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_summary_of_reasoning_is_shown_and_does_not_go_back_alone(streamed):
    item = {"type": "reasoning", "id": "rs", "summary": [{"text": "One."}, {"text": "Two."}]}
    events = [
        _event("reasoning_summary_text.delta", 0, delta="One."),
        _event("reasoning_summary_part.added", 0, summary_index=1),
        _event("reasoning_summary_text.delta", 0, delta="Two."),
    ] * streamed + [{"type": "response.completed", "response": {"output": [item]}}]
    heard = Heard()
    with ResponsesServer(in_turn(Raw(events))) as server:
        assert ask(server, heard=heard).unwrap().message.reasoning is None
    assert thought(heard) == "One.\n\nTwo."


@pytest.mark.parametrize(
    "path",
    ["", "/", "/openai/v1/", "/openai/deployments/d/chat/completions?api-version=2024-10-21"],
)
def test_azure_is_reached_at_any_address_that_its_portal_shows(path, monkeypatch):
    with ResponsesServer(key="azure-key") as server:
        server.endpoint = "/openai/v1/responses"
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.root + path)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
        ask(server, "azure/mine", base_url=None).unwrap()
    assert (server.requests[0].path, server.requests[0].model) == (server.endpoint, "mine")


@pytest.mark.parametrize("signed", [False, True])
def test_claude_on_bedrock(signed, monkeypatch, tmp_path):
    settings = {"AWS_REGION": "eu-west-1", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= dict.fromkeys(
        ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(tmp_path / "no")
    )
    if signed:
        pytest.importorskip("boto3")
        settings |= {
            "AWS_BEARER_TOKEN_BEDROCK": "",
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "s",
        }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    def respond(_, path, headers, raw):
        got.append(
            (path, headers["authorization"].split()[0], json.loads(raw)["anthropic_version"])
        )
        events = server.stream(Reply(AssistantMessage("From afar."), Usage(5, 2)), Seen("", "", ()))
        return Raw(
            [*map(aws_frame, events)], 200, {"content-type": "application/vnd.amazon.eventstream"}
        )

    got, name = [], "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    with MessagesServer() as server:
        server.respond = respond
        reply = ask(server, f"bedrock/{name}").unwrap()
    assert (reply.message.text, reply.usage.cost > 0) == ("From afar.", True)
    [(path, scheme, version)] = got
    assert path == f"/model/{name}/invoke-with-response-stream"
    assert (scheme, bool(version)) == ("AWS4-HMAC-SHA256" if signed else "Bearer", True)


def test_claude_on_vertex(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "bakery")
    name = "claude-sonnet-4-5@20250929"
    with MessagesServer(key="test") as server:
        assert "set CLOUD_ML_REGION" in ask(server, f"vertex/{name}").failure().message
        monkeypatch.setenv("CLOUD_ML_REGION", "global")
        server.serves = lambda route: True
        server.understand = lambda body: MessagesServer.understand(server, body | {"model": ""})
        assert ask(server, f"vertex/{name}").unwrap().usage.cost > 0
    place = "/v1/projects/bakery/locations/global/publishers/anthropic/models"
    assert server.requests[0].path.replace("%40", "@") == f"{place}/{name}:streamRawPredict"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with MessagesServer() as server:
        assert "pip install '.[bedrock]'" in ask(server, "bedrock/x").failure().message


def test_every_presets_key_is_kept_from_commands_and_masked(monkeypatch):
    variables = {variable for preset in PRESETS.values() for variable in preset.keys}
    for variable in variables:
        monkeypatch.setenv(variable, "secret")
    assert variables <= provider_keys().keys()


def test_a_providers_habits_follow_its_host_and_tell_its_count_of_tools():
    assert catalog.habits("compatible", "https://api.mistral.ai/v1") is PRESETS["mistral"]
    with ChatServer() as server:
        counts = [info(server, f"{name}/x").unwrap().max_tools for name in ("xai", "compatible")]
    assert counts == [200, 128]
