"""Tools that the provider runs itself."""

import json

import pytest

from effectagent import Agent, allow, ask, defaults, deny, provider_tool, run_sync
from effectagent.domain import Citation, ModelError, Warned
from effectagent.kernel import service
from effectagent.layers import on_event
from effectagent.services import Sessions
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer, unmarked
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, in_turn

SEARCH, URL = provider_tool("web_search"), "https://example.com/rye"
USE = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "rye"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1"}
FOUND |= {"content": [{"type": "web_search_result", "url": URL, "encrypted_content": "x" * 4000}]}
NOTE = {"type": "web_search_result_location", "url": URL, "title": "Rye", "encrypted_index": "i"}
BLOCKS = [
    {"type": "text", "text": "I will look."},
    USE,
    FOUND,
    {"type": "text", "text": "It seems that "},
    {"type": "text", "text": "rye is dense", "citations": [NOTE]},
    {"type": "text", "text": "."},
]
CITED = {"type": "url_citation", "url": URL, "title": "Rye", "start_index": 14, "end_index": 26}


def said(text, *notes):
    content = [{"type": "output_text", "text": text, "annotations": list(notes)}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content}


ITEMS = [
    said("I will look."),
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
    said("It seems that rye is dense.", CITED),
]


def claude(blocks, stop="end_turn"):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 300}}}]
    for index, block in enumerate(blocks):
        deltas = [{"citation": note} for note in block.get("citations", ())]
        if block["type"] == "text":
            block, deltas = {"type": "text", "text": ""}, [*deltas, {"text": block["text"]}]
        elif "input" in block:
            text = json.dumps(block["input"])
            block, deltas = block | {"input": {}}, [{"partial_json": t} for t in text]
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
    usage = {"input_tokens": 50_000, "output_tokens": 20}
    usage["server_tool_use"] = {"web_search_requests": blocks.count(FOUND)}
    ending = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    return Raw([*events, ending, {"type": "message_stop"}])


def gpt(items):
    events = []
    for index, item in enumerate(items):
        for part in item.get("content", ()):
            delta = {"type": "response.output_text.delta", "delta": part["text"]}
            events.append(delta | {"output_index": index})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    usage = {"input_tokens": 50_000, "output_tokens": 20}
    return Raw([*events, {"type": "response.completed", "response": {"usage": usage}}])


@pytest.mark.parametrize(
    ("api", "model", "script", "price"),
    [
        (MessagesServer, "anthropic/claude-sonnet-4-5", [claude(BLOCKS)], 0.1503),
        (
            MessagesServer,
            "anthropic/claude-sonnet-4-5",
            [claude(BLOCKS[:2], "pause_turn"), claude(BLOCKS[2:])],
            0.3006,
        ),
        (ResponsesServer, "openai/gpt-5", [gpt(ITEMS)], 0.0627),
    ],
)
def test_a_search_is_cited_billed_stored_and_sent_back_intact(api, model, script, price, tmp_path):
    agent = Agent(model, tools=[SEARCH])
    with api(in_turn(*script, "Yes.")) as server:
        layers = defaults(db=tmp_path / "log.db", base_url=server.url)
        answer = agent.ask("Is rye dense?", session="s").run_sync(layers).unwrap()
        view = run_sync(service(Sessions).view("s"), layers).unwrap()
        assert agent.ask("Really?", session="s").run_sync(layers).unwrap().citations == ()
    assert answer.text == "I will look.\n\nIt seems that rye is dense." and not server.refusals
    assert answer.citations == (Citation(URL, "Rye", 28, 40),)
    assert answer.text[28:40] == "rye is dense"
    assert answer.usage.cost == pytest.approx(price + 0.01)
    assert view.tokens < 2000  # What the searches read on the way is not in the conversation.
    body = unmarked(server.requests[-1].body)
    if api is MessagesServer:
        assert body["messages"][1]["content"] == BLOCKS
        assert {"name": "web_search", "type": "web_search_20250305"} in body["tools"]
    else:
        assert body["input"][1:-1] == ITEMS and {"type": "web_search"} in body["tools"]


def test_a_turn_that_pauses_for_ever_is_cut_short(monkeypatch):
    monkeypatch.setattr("effectagent.backends.providers.router.MAX_PAUSES", 2)
    with MessagesServer(lambda _: claude(BLOCKS[:2], "pause_turn")) as server:
        _, warnings = run(server, Agent(server.model, tools=[SEARCH]))
    assert len(server.requests) == 3 and "cut the answer short" in warnings[-1]


def test_a_search_that_the_server_no_longer_takes_back_is_left_out():
    refusal = ModelError("messages.1: `server_tool_use` srvtoolu_1 was found without a result")
    with MessagesServer(in_turn(claude(BLOCKS), refusal, "Yes.")) as server:
        agent, layers = Agent(server.model, tools=[SEARCH]), defaults(base_url=server.url)
        for prompt in ("Is rye dense?", "Really?"):
            answer = agent.ask(prompt, session="s").run_sync(layers).unwrap()
    assert answer.text == "Yes." and b"srvtoolu" not in server.requests[-1].raw


def run(server, agent):
    events = []
    agent.ask("Go.").run_sync(defaults(base_url=server.url).add(on_event(events.append))).unwrap()
    offered = b"web_search" in json.dumps(server.requests[0].body["tools"]).encode()
    return offered, [event.message for event in events if isinstance(event, Warned)]


@pytest.mark.parametrize(
    ("rules", "offered", "warned"),
    [
        ([deny("*"), allow("web_search")], True, False),
        ([deny("web_search")], False, False),
        ([deny("WebSearch")], False, False),
        ([ask("web_search")], False, True),
    ],
)
@pytest.mark.filterwarnings("ignore:a rule names")
def test_it_is_offered_only_if_the_rules_allow_every_call(rules, offered, warned):
    with ResponsesServer() as server:
        sent, warnings = run(server, Agent(server.model, tools=[SEARCH], permissions=rules))
    assert (sent, bool(warnings)) == (offered, warned)


@pytest.mark.parametrize("api", [ChatServer, ResponsesServer])
def test_limits_that_were_written_for_one_api_are_not_lost_on_another(api):
    limited = provider_tool("web_search", messages={"allowed_domains": ["example.com"]})
    with api() as server:
        offered, (warning,) = run(server, Agent(server.model, tools=[limited]))
    assert not offered and "cannot be given the tool web_search" in warning


def test_any_other_tool_needs_its_definition():
    with pytest.raises(ValueError, match="files needs its definition"):
        provider_tool("files")
    definition = {"type": "file_search", "vector_store_ids": ["vs_1"]}
    with ResponsesServer() as server:
        run(server, Agent(server.model, tools=[provider_tool("files", responses=definition)]))
    assert definition in server.requests[0].body["tools"]
