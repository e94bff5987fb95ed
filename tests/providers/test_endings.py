"""Whole runs in which a reply is refused, cut or malformed, or a request cannot pass."""

import json
from itertools import count

import pytest
from attrs import evolve

from effectagent import Agent, defaults, deny
from effectagent.backends.providers.failures import refusal
from effectagent.domain import (
    AssistantMessage,
    BudgetExceeded,
    ContextOverflow,
    ModelError,
    ModelRefused,
    Reply,
    Stuck,
    ToolCall,
    ToolResult,
)
from effectagent.features.mending import holds_markup
from effectagent.kernel import provide
from effectagent.layers import budget
from effectagent.services import Events
from tests.providers.support import Heard, ask, each_api
from tests.standins.chat import ChatServer, MistralServer, chunk
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import Raw, call, in_turn

DONE = "data: [DONE]\n\n"
TWO_CALLS = AssistantMessage(
    "", (ToolCall("a", "stock", '{"item": "rye"}'), ToolCall("b", "stock"))
)
A_CALL = chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "stock", "arguments": ""}}])


class Bakery:
    """An agent with one tool, and what came of running it."""

    def __init__(self, server, *layers, model=None, words=1, session=None, db=None, **options):
        def stock(item: str = "everything", sizes: list[int] | None = None) -> str:
            """Count what is in stock."""
            self.ran.append(sizes or item)
            return f"There is some {item}. " * words

        self.ran, self.heard = [], Heard()
        agent = Agent(model or server.model, tools=[stock], **options)
        interpreter = defaults(base_url=server.url, db=db).add(
            provide(Events).value(self.heard), *layers
        )
        self.result = agent.run_sync("Count.", session=session, interpreter=interpreter)


@each_api
def test_a_refused_reply_runs_no_call_and_is_asked_for_once(api, tmp_path):
    with api(in_turn(Reply(evolve(TWO_CALLS, text="Well"), finish="refusal"), "Fine.")) as server:
        run = Bakery(server, db=tmp_path / "log.db")
        error = run.result.failure()
        assert (type(error), error.text, run.ran, len(server.requests)) == (
            ModelRefused,
            "Well",
            [],
            1,
        )
        again = Bakery(server, session=error.session, db=tmp_path / "log.db")
    assert (again.result.unwrap().text, again.ran, server.refusals) == ("Fine.", [], [])


@pytest.mark.parametrize("streams", [True, False])
def test_a_refusal_with_no_text_fails_with_its_reason(streams):
    details = {"type": "refusal", "category": "cyber", "explanation": "It could\ndo harm."}
    ending = {"stop_reason": "refusal", "stop_details": details}
    events = [{"type": "message_delta", "delta": ending}, {"type": "message_stop"}]
    with MessagesServer(in_turn(Raw(events if streams else {"content": [], **ending}))) as server:
        error = (run := Bakery(server)).result.failure()
    assert (type(error), len(server.requests)) == (ModelRefused, 1)
    assert (error.message.endswith("cyber: It could do harm."), run.heard.warnings) == (True, [])


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (chunk("tool_calls", refusal="I will\nnot."), 'it wrote "I will not."'),
        (chunk("content_filter"), "content_filter"),
    ],
)
def test_a_refusal_with_no_details_gives_the_words_that_it_has(ending, reason):
    with ChatServer(in_turn(Raw([A_CALL, ending, DONE]))) as server:
        error = (run := Bakery(server)).result.failure()
    assert (error.message.endswith(f"stopped it: {reason}"), run.ran) == (True, [])


@each_api
def test_no_call_of_a_reply_that_was_cut_short_runs(api):
    with api(in_turn(Reply(TWO_CALLS, finish="length"), "Fine.")) as server:
        run = Bakery(server)
    results = [m.text for m in server.requests[1].messages if isinstance(m, ToolResult)]
    assert (run.result.unwrap().text, run.ran) == ("Fine.", [])
    assert [text.startswith("Not run") for text in results] == [True, True]


def _response(status="completed", reason=None, **item):
    output = [{"type": "function_call", "call_id": "a", "name": "stock", **item}]
    return {"status": status, "incomplete_details": {"reason": reason}, "output": output}


def _message(reason):
    content = [{"type": "tool_use", "id": "a", "name": "stock", "input": {}}]
    return {"content": content, "stop_reason": reason}


def _native(reason):
    return {"choices": [{"delta": {}, "finish_reason": "stop", "native_finish_reason": reason}]}


@pytest.mark.parametrize(
    ("api", "body"),
    [
        *(
            (ChatServer, [A_CALL, chunk(reason), DONE])
            for reason in (
                "sensitive",
                "content_filter: PROHIBITED_CONTENT",
                "MAX_TOKENS",
                "network_error",
            )
        ),
        (ChatServer, [A_CALL, chunk("length"), chunk("stop"), DONE]),
        (ChatServer, [A_CALL, _native("refusal"), DONE]),
        (ChatServer, [A_CALL, DONE]),
        (ResponsesServer, _response("incomplete", "reasoning_deadline_exceeded")),
        (
            ResponsesServer,
            _response() | {"output": [_response()["output"][0] | {"status": "incomplete"}]},
        ),
        (MessagesServer, _message("schema_enforcement_failed")),
        (MessagesServer, _message("model_context_window_exceeded")),
    ],
)
def test_each_providers_word_for_a_bad_end_is_known(api, body):
    with api(in_turn(Raw(body))) as server:
        result = ask(server)
    assert (result.map(lambda reply: reply.finish).value_or("failed")) != "stop"


@pytest.mark.parametrize(
    ("reason", "warns"),
    [("eos", False), ("other", True), ("network_error", True), ("SAFETY", True)],
)
def test_text_that_ends_for_an_unknown_or_failing_reason_warns(reason, warns):
    with ChatServer(in_turn(Raw([chunk(reason, content="So far"), DONE]))) as server:
        run = Bakery(server)
    assert run.result.unwrap().text == "So far"
    assert [reason.lower() in warning for warning in run.heard.warnings] == [True] * warns


def test_a_budget_counts_what_ones_own_key_is_billed():
    def decide(seen):
        usage = {"prompt_tokens": 9, "cost": 0, "is_byok": True}
        usage["cost_details"] = {"upstream_inference_cost": 1}
        events = server.stream(Reply(call("stock", item=str(len(seen.messages)))), seen)
        return Raw([*events[:-2], {"choices": [], "usage": usage}, DONE])

    with ChatServer(decide) as server:
        run = Bakery(server, budget(dollars=2), model="openrouter/x")
    assert (type(run.result.failure()), len(server.requests)) == (BudgetExceeded, 2)


def _failed(code):
    return Raw(
        [{"type": "response.failed", "response": {"error": {"code": code, "message": "No."}}}]
    )


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        *(
            (_failed(code), ModelRefused)
            for code in ("bio_policy", "misalignment_policy_violation")
        ),
        (_failed("image_content_policy_violation"), ModelRefused),
        (Raw({"error": {"code": "content_filter", "message": "Filtered."}}, 400), ModelRefused),
        *(
            (_failed(code), ModelError)
            for code in (
                *("data_residency_mismatch", "invalid_base64_image", "image_too_small"),
                *("image_parse_error", "image_file_too_large", "unsupported_image_media_type"),
                *("empty_image_file", "failed_to_download_image"),
            )
        ),
        *((Raw("No.", status, {"x-should-retry": "false"}), ModelError) for status in (429, 503)),
    ],
)
def test_a_permanent_error_is_sent_once(answer, kind):
    with ResponsesServer(in_turn(answer)) as server:
        error = Bakery(server).result.failure()
    assert (type(error), error.transient, len(server.requests)) == (kind, False, 1)


def test_the_server_may_also_ask_for_a_retry():
    assert refusal(400, "Busy.", {"x-should-retry": "true"}).error.transient


def _allowance(requested, used="", what="tokens per minute (TPM)"):
    words = f"Request too large for `m` on {what}: Limit 7000, {used}Requested {requested}."
    return {"error": {"message": words, "code": "rate_limit_exceeded"}}


@pytest.mark.parametrize(
    ("body", "kind", "transient"),
    [
        (_allowance(9100), ContextOverflow, False),
        (_allowance("9,100", "Used 0, "), ContextOverflow, False),
        (_allowance(3000, "Used 6000, "), ModelError, True),
        (_allowance(9100, what="requests per day (RPD)"), ModelError, True),
        (_allowance(9100, what="output tokens per minute (OTPM)"), ModelError, False),
    ],
)
def test_only_a_request_over_the_whole_allowance_can_never_pass(body, kind, transient):
    for status in (413, 429, 200):
        error = refusal(status, body, {}).error
        assert (type(error), error.transient, getattr(error, "limit", 7000)) == (
            kind,
            transient,
            7000,
        )


def test_a_reply_limit_that_alone_breaks_the_allowance_is_lowered():
    def decide(seen):
        requested = 500 + seen.body["max_tokens"]
        return Raw(_allowance(requested), 413) if requested > 7000 else "Hi."

    with ChatServer(decide) as server:
        ask(server, settings={"compatible": {"max_tokens": 8000}}).unwrap()
    assert [seen.body["max_tokens"] for seen in server.requests] == [8000, 6500]


@pytest.mark.parametrize(
    "text",
    [
        "input length and `max_tokens` exceed context limit: {0} + {1} > 32768",
        "maximum context length is 32768 tokens ({0} in the messages, {1} in the completion)",
        "maximum context length is 32768 tokens and your request has {0} input tokens ({1} > ...)",
    ],
)
@pytest.mark.parametrize(("used", "sent"), [(3000, [32_000, 29_768]), (30_000, [32_000])])
def test_a_reply_limit_that_alone_breaks_the_window_is_lowered(text, used, sent):
    def decide(seen):
        error = {"error": {"message": text.format(used, seen.body["max_tokens"])}}
        return Raw(error, 400) if used + seen.body["max_tokens"] > 32_768 else "Hi."

    with ChatServer(decide) as server:
        result = ask(server, settings={"compatible": {"max_tokens": 32_000}})
    assert [seen.body["max_tokens"] for seen in server.requests] == sent
    assert result.unwrap() if sent[1:] else isinstance(result.failure(), ContextOverflow)


@pytest.mark.parametrize(
    ("api", "window", "refuse"),
    [
        (ChatServer, 128_000, lambda tokens: Raw(_allowance(tokens), 413)),
        (ResponsesServer, 128_000, lambda tokens: Raw(_allowance(tokens), 429)),
        (ChatServer, 128_000, lambda _: Raw({"error": {"code": "1261", "message": "太长"}}, 400)),
        (ChatServer, 128_000, lambda _: Raw([chunk("model_context_window_exceeded"), DONE])),
        (
            MessagesServer,
            128_000,
            lambda _: Raw({"content": [], "stop_reason": "model_context_window_exceeded"}),
        ),
        (MistralServer, 12_000, lambda _: Raw("", 400)),
    ],
)
def test_a_request_that_is_too_large_is_compacted_however_that_is_said(api, window, refuse):
    def decide(seen):
        if seen.tokens > 7000:
            refused.append(seen.raw)
            return refuse(seen.tokens)
        if not seen.tools or "summar" in seen.messages[-1].text.lower():
            return "Stock was counted."
        number = next(numbers)
        return (
            evolve(call("stock", item=f"rye {number}"), text="Next. " * 300)
            if number < 16
            else "Counted."
        )

    numbers, refused = count(), []
    with api(decide, window=window) as server:
        answer = Bakery(server, words=30).result.unwrap()
    assert (answer.text, answer.compactions > 0, server.refusals) == ("Counted.", True, [])
    assert 0 < len(refused) == len(set(refused))


@pytest.mark.parametrize(("steps", "refusals"), [(1, 1), (14, 2)])
def test_an_unknown_refusal_that_is_not_about_size_is_reported_as_it_was(steps, refusals):
    def decide(seen):
        if not seen.tools or "summar" in seen.messages[-1].text.lower():
            return "Stock was counted."
        number = next(numbers)
        made = evolve(call("stock", item=f"rye {number}"), text="Next. " * 300)
        return made if number < steps else ModelError("Computer says no.")

    numbers = count()
    with ChatServer(decide, window=12_000) as server:
        error = Bakery(server).result.failure()
    assert (type(error), "says no" in error.message) == (ModelError, True)
    assert next(numbers) == steps + refusals


_BOTCHED = {
    "code": "tool_use_failed",
    "message": "`/item`: expected string",
    "failed_generation": "<x",
}
MARKUP = "<function=stock><parameter=item>rye</parameter></function>"


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (Raw({"error": _BOTCHED}, 400), "expected string"),
        (
            Raw(
                [chunk(content="So"), f"event: error\ndata: {json.dumps({'error': _BOTCHED})}\n\n"]
            ),
            "expected",
        ),
        (Raw({"error": "error parsing tool call: raw='{'"}, 500), "error parsing"),
        (Raw([chunk("function_call_filter: MALFORMED_FUNCTION_CALL"), DONE]), "malformed"),
        (f"Let me look.\n{MARKUP}", "written as text"),
    ],
)
def test_a_model_is_told_of_a_malformed_call_and_tries_again(answer, told):
    with ChatServer(in_turn(answer, call("stock", item="spelt"), "Some.")) as server:
        run = Bakery(server, budget(dollars=1), model="groq/llama-3.3-70b-versatile")
    assert (run.result.unwrap().text, run.ran, len(server.requests)) == ("Some.", ["spelt"], 3)
    [_, correction] = server.requests[1].messages
    assert told in correction.text


@each_api
def test_markup_is_never_run_nor_an_answer(api):
    with api(in_turn(MARKUP)) as server:
        run = Bakery(server)
    error = run.result.failure()
    assert (type(error), run.ran, len(server.requests)) == (Stuck, [], 3)
    assert "could not be read" in error.message


@pytest.mark.parametrize(
    "text",
    [
        '<function=stock{"item": "rye"}</function>',
        "<function=stok>\n<parameter=item>rye</parameter>",
        '<tool_call>\n{"name": "stock", "arguments": {}}\n</tool_call>',
        "<tool_call>stock\n<arg_key>item</arg_key>",
        '<function_calls><invoke name="stock">',
        '[TOOL_CALLS]stock[ARGS]{"item": "rye"}',
        "<|channel|>commentary to=functions.stock <|constrain|>json",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.stock:0",
        "<\uff5cDSML\uff5ctool_calls>",
        "<|tool_call>call:stock{}",
        '[stock(item="rye"), stock()]',
        '```tool_code\nprint(default_api.stock(item="rye"))\n```',
        '<think>Shall I?</think>\n{"name": "stock", "arguments": {}}',
        f"<think>I will look. {MARKUP}</think>",
        '{"name": "stock", "parameters": {"item": "rye"}}',
        '```json\n[{"name": "stock", "arguments": {}}]\n```',
    ],
)
def test_each_familys_markup_is_recognised_unless_it_is_quoted(text):
    assert holds_markup(text, ["stock"])
    assert not holds_markup(text, [])
    assert not holds_markup(f"It looks like this:\n```\n{text.strip('`')}\n```", ["stock"])


@pytest.mark.parametrize(
    "text",
    [
        f"Qwen writes `{MARKUP}`.",
        "The parser looks for a <tool_call> tag, or for [TOOL_CALLS].",
        '<function name="main"> is an element of the report.',
        f"<think>I could write {MARKUP}, but I know it.</think> There are three.",
        "[stock(s)](https://example.com) are low.",
        "[round(x=1)]",
        '{"name": "stock", "count": 3}',
        '{"name": ["stock"], "arguments": {}}',
    ],
)
def test_an_answer_about_markup_is_an_answer(text):
    assert not holds_markup(text, ["stock"])


@each_api
def test_a_call_with_one_reading_is_mended_before_the_rules_judge_it(api):
    made = call("stock<|channel|>commentary", sizes="[1, 2]")
    for permissions, ran in (((), [[1, 2]]), ([deny("stock")], [])):
        with api(in_turn(made, "Some.")) as server:
            run = Bakery(server, permissions=permissions)
        assert (run.result.unwrap().text, run.ran) == ("Some.", ran)
