import re
from itertools import pairwise

import pytest

from effectagent import Agent, CompactionConfig, defaults, run_pure, tool
from effectagent.core.session.tokens import schema_text, size
from effectagent.domain import (
    AssistantMessage,
    Compacted,
    CompactionError,
    ContextOverflow,
    Image,
    ModelError,
    Pruned,
    Reply,
    TooLarge,
    ToolResult,
    Usage,
    Warned,
)
from effectagent.features.system_prompt import PROMPTS
from effectagent.kernel import provide
from effectagent.presets import SlidingWindow, Summarizing
from effectagent.rules import PRUNE_MINIMUM, PRUNE_PROTECT, estimate
from effectagent.services import Compaction, Model, Tokens, ToolOutput
from effectagent.testing import FunctionModel, ScriptedModel, StrictModel, call, doubles
from effectagent.testing.contracts import CompactionContract
from tests.support import Bench, echo, page, quick

TASK = "Migrate ticket QX-17, and touch nothing else."


class TestSummarizing(CompactionContract):
    def layer(self):
        return provide(Compaction).using(Summarizing)


class TestSlidingWindow(CompactionContract):
    def layer(self):
        return provide(Compaction).using(SlidingWindow)

    def test_it_calls_no_model(self):
        self._finished(60)
        assert {request.purpose for request in self.script.requests} == {"turn"}


def talk(steps, words=100):
    """Replies that no prune can shrink."""
    return [
        [f"Step {n}. " + "thinking it over " * words, call("echo", text=str(n))]
        for n in range(steps)
    ]


def after_compaction(bench):
    return next(r for r in bench.requests() if r.messages[0].text.startswith("[Earlier"))


def test_the_model_then_sees_the_summary_the_request_and_the_tail():
    bench = Bench(*talk(12), "Done.", summaries=["What happened."], window=6000)
    assert bench.ask(TASK).unwrap().compactions == 1
    summary, request, *tail = after_compaction(bench).messages
    assert "What happened." in summary.text and "recall" in summary.text
    assert request.text == TASK and tail[0].calls and isinstance(tail[-1], ToolResult)
    (asked,), (event,) = bench.requests("summary"), bench.heard(Compacted)
    assert asked.messages[1].calls[0].arguments == '{"text": "0"}'
    assert event.reason == "tokens" and event.before >= 4500 > event.after


def test_the_todo_list_skills_and_later_messages_of_the_user_stay_verbatim():
    skill = tool(
        lambda: ToolOutput("Knead.", pins={"skill:bread": "Loaded skill: bread"}), name="load"
    )
    todo = call("todo", items=[{"text": "proof dough", "status": "active"}])
    bench = Bench([todo, call("load")], ModelError("down"), *talk(30), "Done.", window=6000)
    bench.ask(TASK, tools=[echo, "todo", skill])
    assert bench.ask("Also add rye.", tools=[echo, "todo", skill]).unwrap().compactions > 2
    summary, first, second, *_ = bench.requests()[-1].messages
    assert "[>] proof dough" in summary.text and "Loaded skill: bread" in summary.text
    assert (first.text, second.text) == (TASK, "Also add rye.")


@pytest.mark.parametrize(
    ("keys", "least", "most"),
    [
        ({}, 7400, 8000),
        ({"keep_tokens": 3000}, 2400, 3000),
        ({"keep_tokens_ratio": 0.05}, 4800, 5400),
        ({"keep_tokens_ratio": 0.001}, 1400, 2000),
        ({"keep_tokens_ratio": 0.001, "keep_tokens_min": 4000}, 3400, 4000),
        ({"keep_tokens_max": 1000}, 400, 1000),
        ({"keep_tokens": 10**6}, 9400, 9999),
        ({"keep_messages": 4}, 800, 1000),
        ({"keep_messages": 0}, 0, 0),
    ],
)
def test_the_tail_follows_its_keys(keys, least, most):
    bench = Bench(*talk(50), "Done.")
    bench.ask(compaction=CompactionConfig(trigger_tokens=20_000, **keys)).unwrap()
    assert least <= sum(map(size, after_compaction(bench).messages[2:])) <= most


@pytest.mark.parametrize(
    ("keys", "trigger"),
    [
        ({}, 15_000),
        ({"reserved": 1000}, 19_000),
        ({"trigger_tokens": 9000}, 9000),
        ({"trigger_tokens": 10**6}, 15_000),
    ],
)
def test_the_trigger_follows_its_keys(keys, trigger):
    bench = Bench(*talk(50), "Done.", window=20_000)
    bench.ask(compaction=CompactionConfig(**keys)).unwrap()
    assert trigger <= bench.heard(Compacted)[0].before < trigger + 500


def test_reported_usage_anchors_the_count_until_an_edit():
    counted = Reply(AssistantMessage("", (call("page", n=2),)), Usage(1000, 10, 100_000, 7000))
    bench = Bench(*talk(30), counted, "Done.")
    assert bench.ask().unwrap().compactions == 1
    (event,) = bench.heard(Compacted)
    assert event.before == 108_010 + size(ToolResult("", "", page(2))) and event.after < 9000


def test_the_estimator_is_a_service():
    class Tenfold:
        def estimate(self, text):
            return estimate(text) * 10

    silent = ScriptedModel(*talk(40), "Done.")
    bench = Bench(layers=[provide(Tokens).value(Tenfold()), provide(Model).value(silent)])
    assert bench.ask().unwrap().compactions == 1


def test_the_prompt_is_replaced_literally_and_goes_to_its_own_model():
    config = CompactionConfig(
        trigger_messages=5, summary_prompt='As {"a": {x}}: {messages}', model="cheap"
    )
    bench = Bench(call("echo", text="{messages} \\1"), call("echo", text="b"), "Done.")
    bench.ask(compaction=config).unwrap()
    (asked,) = bench.requests("summary")
    assert asked.model == "cheap" and asked.messages[0].text.startswith(
        'As {"a": {x}}: [user]\nGo.'
    )
    assert asked.messages[0].text.endswith("{messages} \\1")


@pytest.mark.parametrize("honest", [True, False])
def test_a_long_transcript_goes_in_chunks_that_carry_the_notes(honest):
    def summarise(request):
        text = request.messages[0].text
        return " ".join(dict.fromkeys(re.findall(r"Step \d+\.", text))) or "Nothing."

    small = StrictModel(FunctionModel(summarise), 2000, advertised=2000 if honest else 10**6)
    main = ScriptedModel(*talk(30), "Done.")

    class Both:
        def info(self, model):
            return (small if model == "small" else main).info(model)

        def complete(self, request):
            return (small if request.model == "small" else main).complete(request)

    bench = Bench(layers=[provide(Model).value(Both())])
    config = CompactionConfig(trigger_messages=61, keep_messages=0, model="small")
    bench.ask(compaction=config).unwrap()
    assert bench.view().summary == " ".join(f"Step {n}." for n in range(30))
    assert len(small.refusals) == (0 if honest else 1)


BAD = [
    "",
    " \n",
    Reply(AssistantMessage("Half a"), finish="length"),
    ModelError("no"),
    "word " * 9000,
    ["Let me look.", call("echo", text="x")],
    "<think>Hmm.</think>",
]


@pytest.mark.parametrize(
    "bad", BAD, ids=["empty", "blank", "cut", "failed", "huge", "call", "thought"]
)
def test_a_bad_summary_is_never_committed(bad):
    bench = Bench(*talk(12), "Done.", summaries=[bad] * 4 + ["Sound."] * 9, window=6000)
    assert isinstance(bench.ask(TASK).failure(), CompactionError)
    view = bench.view()
    assert not view.summary and len(view.history) == 1 + 2 * view.steps
    assert bench.run(bench.agent.resume("s")).unwrap().text == "Done."
    assert bench.view().summary == "Sound."


def test_a_refusal_teaches_the_real_window():
    bench = Bench(*talk(60), "Done.", window=6000, advertised=1_000_000)
    assert bench.ask().unwrap().text == "Done."
    assert len(bench.model.refusals) == 1 and bench.view().window == 6000
    assert bench.heard(Compacted)[0].reason == "refused"


def test_three_fruitless_compactions_end_the_run():
    bench = Bench(*talk(30), *[ContextOverflow("too long", limit=500_000)] * 9)
    assert "3 compactions in a row" in str(bench.ask().failure())
    assert bench.view().compactions == 3


def test_a_trigger_that_nothing_can_get_under_does_not_wedge():
    bench = Bench(*talk(4), "Done.")
    assert bench.ask(compaction=CompactionConfig(trigger_tokens=1)).unwrap().text == "Done."


@pytest.mark.parametrize("advertised", [4096, 10**6])
def test_what_cannot_fit_is_named_and_the_session_lives_on(advertised):
    bench = Bench("Fine.", window=4096, advertised=advertised)
    error = bench.ask("word " * 9000).failure()
    assert isinstance(error, TooLarge) and error.part == "request"
    assert bench.ask("A short one.").unwrap().text == "Fine."
    bench = Bench(window=4096, advertised=advertised)
    assert bench.run(Agent(prompt="rule " * 9000).ask("Hi")).failure().part == "system prompt"


def test_a_refusal_that_no_cut_can_cure_gives_the_providers_words():
    bench = Bench(ContextOverflow("413: the body is too large"), "Fine.")
    error = bench.ask("Hi").failure()
    assert isinstance(error, TooLarge) and "413: the body is too large" in error.message
    assert "window of" not in error.message
    assert bench.run(bench.agent.resume("s")).unwrap().text == "Fine."


def test_an_empty_reply_names_the_filter():
    bench = Bench(Reply(AssistantMessage(), finish="refusal"), "Fine.")
    assert "a filter" in bench.ask().failure().message and len(bench.requests()) == 1


def test_a_request_that_fills_the_replys_room_is_still_sent():
    assert Bench("Fine.", window=4096).ask("word " * 3000).unwrap().text == "Fine."


def test_disabled_means_no_prune_no_summary_and_a_typed_refusal():
    bench = Bench(*[call("page", n=n) for n in range(30)], window=6000)
    assert isinstance(bench.ask(compaction=False).failure(), ContextOverflow)
    assert not bench.heard(Pruned) and not bench.requests("summary")


def test_a_prune_protects_the_newest_output_and_skills():
    skill = tool(lambda: ToolOutput("Knead well. " * 99, protected=True), name="load")
    bench = Bench(call("load"), *[call("page", n=n, size=1000) for n in range(23)], "Done.")
    assert bench.ask(tools=[page, skill]).unwrap().compactions == 0
    (event,), (loaded, *pages) = bench.heard(Pruned), bench.results()
    hidden = [result for result in pages if "recall(id=" in result.text]
    assert hidden == pages[: event.results] and loaded.text.startswith("Knead")
    assert (
        event.before - event.after > PRUNE_MINIMUM and PRUNE_PROTECT - 5000 < event.after < 43_000
    )


def test_each_request_extends_the_last_between_edits():
    lines = [[*line, call("page", n=n)] for n, line in enumerate(talk(60, 20))]
    bench = Bench(*lines[:30], "One.", *lines[30:], "Two.", window=8192)
    bench.ask(), bench.ask()
    breaks = sum(
        (a.system, a.tools, list(a.messages)) != (b.system, b.tools, b.messages[: len(a.messages)])
        for a, b in pairwise(bench.requests())
    )
    assert 0 < breaks <= len(bench.heard(Pruned) + bench.heard(Compacted)) < 20


HUGE = {
    "lines": "\n".join(f"line {n}" for n in range(2001)),
    "one line": "start" + "x" * 60_000 + "end",
    "chinese": "始" + "上下文窗口。" * 3000 + "终",
}


@pytest.mark.parametrize("window", [8192, 1_000_000])
@pytest.mark.parametrize("text", HUGE.values(), ids=HUGE)
def test_an_oversized_result_is_clipped_and_can_be_paged_whole(text, window):
    seen = []

    def model(request):
        last = request.messages[-1]
        if request.purpose != "turn":
            return "Paging."
        if not isinstance(last, ToolResult):
            return call("big")
        seen.append(last.text)
        if last.name == "big":
            return call("recall", id=re.search(r'recall\(id="(.*?)"', last.text)[1])
        more = re.search(r'\n\[More: recall\(id="(.*)", offset=(\d+)\)]$', last.text)
        return call("recall", id=more[1], offset=int(more[2])) if more else "Done."

    bench = Bench(model=FunctionModel(model), window=window)
    assert bench.ask(tools=[tool(lambda: text, name="big")]).unwrap().text == "Done."
    shown, *pages = seen
    assert shown.startswith(text[:5]) and shown.endswith(text[-3:]) and bench.model.refusals == []
    assert len(shown.encode()) <= 50 * 1024 and shown.count("\n") < 2000
    assert "".join(re.sub(r"\n\[More: .*]$", "", part) for part in pages) == text


@pytest.mark.parametrize("count", [5, 40, 300])
def test_results_that_only_overflow_together(count):
    calls = [call("echo", text="tiny"), *(call("page", n=n, size=250) for n in range(count))]
    bench = Bench(calls, "Done.", window=8192)
    assert bench.ask().unwrap().text == "Done." and bench.model.refusals == []
    if count < 100:
        tiny, *pages = bench.results()
        assert tiny.text == "tiny" and all("recall(id=" in result.text for result in pages)


def recalled(text, *calls, **keys):
    lines = [call("echo", text="other words"), call("note"), *talk(4, 1), list(calls), "Done."]
    bench = Bench(*lines)
    config = CompactionConfig(trigger_messages=9, keep_messages=2, **keys)
    bench.ask(tools=[echo, tool(lambda: text, name="note")], compaction=config).unwrap()
    return bench, [r.text for r in bench.results() if r.name == "recall"]


@pytest.mark.parametrize(
    "query",
    [
        "max_retry_count",
        "retry",
        "HttpClient",
        "client",
        "密码",
        "码",
        "ERR-4021",
        '"4021" OR *',
        "café",
    ],
)
def test_recall_shows_the_text_around_a_match(query):
    fact = "max_retry_count in myHttpClient 数据库密码是九 gave ERR-4021 at the CAFÉ"
    _, (found,) = recalled("filler " * 900 + fact + " filler" * 900, call("recall", query=query))
    assert fact in found and 'id="t2.1"' in found and len(found) < 700


def test_without_offload_what_was_summarised_is_out_of_reach():
    calls = call("recall", query="secret"), call("recall", id="t2.1")
    bench, found = recalled("the secret", *calls, offload_before_compact=False)
    assert "secret" not in " ".join(found) and "recall" not in bench.view().history[0].message.text


@pytest.mark.parametrize("store", quick(0, ["memory", "sqlite"]))
def test_5000_steps_in_32k_lose_none_of_100_facts(store, tmp_path):
    def log(n: int) -> str:
        fact = f"The code of vault-{n // 50} is {n * 7919 % 100_003}. " if n % 50 == 0 else ""
        return f"vault log {n}: " + "nothing of note, code unchanged; " * 5 + fact

    steps, found = iter(range(5100)), []

    def model(request):
        if request.purpose != "turn":
            return "Nothing worth keeping."
        if getattr(request.messages[-1], "name", "") == "recall":
            found.append(request.messages[-1].text)
        n = next(steps, None)
        if n is None:
            return "Done."
        return call("log", n=n) if n < 5000 else call("recall", query=f"code of vault-{n - 5000}")

    strict = StrictModel(FunctionModel(model), 32_000)
    interpreter = defaults(db=tmp_path / "db" if store == "sqlite" else None).provide(Model, strict)
    agent = Agent(tools=[log], max_steps=0)
    assert run_pure(agent.ask(TASK), interpreter).unwrap().compactions > 10
    assert strict.refusals == []
    for n, text in zip(range(0, 5000, 50), found, strict=True):
        assert f"vault-{n // 50} is {n * 7919 % 100_003}." in text.split("\n\n")[0]


def test_flushed_facts_reach_later_sessions_and_a_failed_flush_only_warns():
    config = CompactionConfig(trigger_messages=5, flush_before_compact=True)
    facts = "- The user bakes rye.\n" + "a very long fact " * 500
    bench = Bench(*talk(3, 1), "Done.", "Hi.", memories=[facts, ModelError("down")])
    assert bench.ask(compaction=config).unwrap().compactions == 2
    assert "down" in bench.heard(Warned)[0].message
    bench.run(Agent().ask("New session."))
    assert bench.requests()[-1].system.endswith("earlier sessions:\n- The user bakes rye.")


def test_manual_compaction_has_a_focus_and_a_failed_one_leaves_no_marker():
    bench = Bench(*talk(3), "Done.", "Next.", summaries=[""] * 3 + ["Short."])
    bench.ask()
    assert isinstance(bench.run(bench.agent.compact("s")).failure(), CompactionError)
    assert bench.view().pending is None and bench.view().status == "done"
    assert bench.run(bench.agent.compact("s", "the rye")).unwrap().summary == "Short."
    assert "the rye" in bench.requests("summary")[-1].messages[-1].text
    assert bench.heard(Compacted)[0].reason == "manual" and len(bench.requests()) == 4


def test_every_built_in_fits_8k_without_compacting_at_every_step():
    files = {f"{n}.py": "def f(x):\n    return x + 1\n" * 30 for n in range(60)}
    bench = Bench(*[call("read", path=path) for path in files], "Done.", window=8192, files=files)
    assert bench.ask(tools=["*"]).unwrap().compactions <= 6
    request = bench.requests()[0]
    longest = max(map(estimate, PROMPTS.values()))
    assert len(request.tools) == 10
    assert estimate(request.system + schema_text(request.tools)) + longest < 2000


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"trigger_tokens": "60"}, "trigger_tokens"),
        ({"trigger_messages": 1.5}, "trigger_messages"),
        ({"reserved": True}, "reserved"),
        ({"keep_tokens": -2}, "keep_tokens"),
        ({"keep_messages": 2**31}, "keep_messages"),
        ({"keep_tokens_ratio": float("nan")}, "keep_tokens_ratio"),
        ({"keep_tokens_min": 9, "keep_tokens_max": 8}, "keep_tokens_min"),
        ({"summary_prompt": "Be brief."}, "summary_prompt"),
        ({"flush_before_compact": 1}, "flush_before_compact"),
    ],
)
def test_a_bad_config_fails_at_construction(keys, key):
    with pytest.raises(ValueError, match=key):
        CompactionConfig(**keys)


def test_under_a_low_trigger_the_model_still_sees_a_large_result():
    bench = Bench(*talk(12), call("page", n=7, size=2000), "Done.")
    bench.ask(compaction=CompactionConfig(trigger_tokens=8000)).unwrap()
    assert bench.heard(Compacted) and bench.requests()[-1].messages[-1].text.startswith("Page 7.")


def test_a_refusal_with_no_number_shrinks_the_window_for_one_run_only():
    bench = Bench(*talk(2, 1), ContextOverflow("too large"), "One.", "Two.")
    assert bench.ask().unwrap().text == "One." and bench.view().window == 2048
    assert bench.ask("word " * 9000).unwrap().text == "Two."


def test_a_short_message_does_not_evict_a_large_task():
    task = "step " * 4200
    bench = Bench(ModelError("down"), *talk(9), "Done.", window=8192)
    bench.ask(task)
    assert bench.ask("Thanks.").unwrap().compactions
    assert [m.text for m in bench.requests()[-1].messages[1:3]] == [task, "Thanks."]


def test_a_finished_request_is_never_left_looking_unanswered():
    bench = Bench("It is sent. " * 99, "Noon.")
    bench.ask("Send the email.")
    bench.run(bench.agent.compact("s")).unwrap()
    bench.ask("What time is it?")
    assert [m.text for m in bench.requests()[-1].messages[1:]] == ["What time is it?"]


def test_the_order_to_wrap_up_outlives_a_compaction():
    bench = Bench(*talk(2), "So far.")
    bench.ask(max_steps=2, compaction=CompactionConfig(trigger_messages=6, keep_messages=0))
    assert bench.heard(Compacted) and "step limit" in bench.requests()[-1].messages[-1].text


def test_a_summarisers_bad_key_is_not_retried():
    bench = Bench(*talk(12), summaries=[ModelError("bad key", "auth")], window=6000)
    assert "bad key" in str(bench.ask().failure())


def test_the_sizes_of_an_event_are_on_one_scale():
    model = StrictModel(ScriptedModel(*talk(3, 20), "Done."), count=lambda text: len(text) // 12)
    bench = Bench(layers=[provide(Model).value(model)])
    bench.ask(tools=["*", echo])
    bench.run(bench.agent.compact("s")).unwrap()
    (event,) = bench.heard(Compacted)
    assert event.after == bench.view().tokens < event.before


@pytest.mark.parametrize("output", [5300, 7100])
def test_reasoning_that_is_never_sent_back_does_not_wedge_a_short_history(output):
    model = ScriptedModel(Reply(AssistantMessage("42"), Usage(1000, output)), "Because.")
    agent, interpreter = Agent(context_window=8192), doubles(model)
    answers = [run_pure(agent.ask(text, session="s"), interpreter) for text in ("Sum?", "Why?")]
    assert [answer.unwrap().text for answer in answers] == ["42", "Because."]
    assert [m.text for m in model.requests[-1].messages] == ["Sum?", "42", "Why?"]


@pytest.mark.parametrize("factor", [1.5, 3, 6])
def test_a_provider_that_counts_more_than_the_estimate_does_not_wedge(factor):
    script = iter([*talk(20, words=40), "Done."])

    def model(request):
        if request.purpose != "turn":
            return "Notes."
        *said, last = [line] if isinstance(line := next(script), str) else line
        message = AssistantMessage(said[0], (last,)) if said else AssistantMessage(last)
        return Reply(message, Usage(int(factor * (300 + sum(map(size, request.messages)))), 10))

    result = run_pure(
        Agent(tools=[echo], context_window=4096).ask("Go."), doubles(FunctionModel(model))
    )
    assert result.unwrap().text == "Done." and result.unwrap().compactions


@pytest.mark.parametrize(
    ("words", "keys"),
    [(110, {}), (1, {"trigger_messages": 6}), (1, {"trigger_tokens": 500})],
)
def test_the_model_sees_every_result_before_it_is_summarised(words, keys):
    def reply(n):
        return [
            "thinking it over " * words,
            *(call("page", n=3 * n + k, size=900) for k in range(3)),
        ]

    bench = Bench(*map(reply, range(6)), "Done.", window=8192)
    assert bench.ask(compaction=CompactionConfig(**keys)).unwrap().compactions
    assert all(isinstance(request.messages[-1], ToolResult) for request in bench.requests()[1:])


@pytest.mark.parametrize(("window", "count", "shown"), [(8192, 1, 1), (32_000, 7, 6)])
def test_the_pictures_that_fit_are_shown_and_recall_gives_the_rest(window, count, shown):
    def photo(n: int) -> Image:
        return Image("image/png", "iVBORw0KGgo=")

    photos = [call("photo", n=n) for n in range(count)]
    bench = Bench(photos, call("recall", id=f"t1.{count}", offset=0), "Done.", window=window)
    bench.ask(tools=[photo]).unwrap()
    results = bench.requests()[1].messages[2:]
    assert [len(result.images) for result in results] == [1] * shown + [0] * (count - shown)
    assert all(f'recall(id="t1.{count}", offset=0)' in result.text for result in results[shown:])
    assert len(bench.results()[-1].images) == 1


def test_a_learned_window_gives_way_to_a_server_that_has_grown():
    bench = Bench("Fine.", window=4096, advertised=100_000)
    assert isinstance(bench.ask("word " * 9000).failure(), TooLarge)
    grown = provide(Model).value(StrictModel(bench.script, 100_000))
    assert bench.run(bench.agent.resume("s"), grown).unwrap().text == "Fine."


@pytest.mark.parametrize("window", [3000, 4096, 8192])
def test_a_summariser_that_refuses_with_no_number_gets_shorter_notes(window):
    script = iter([[call("page", n=n, size=2000) for n in range(3)], "Done."])

    def model(request):
        if estimate(request.system) + sum(map(size, request.messages)) > window:
            return ContextOverflow("Your input exceeds the context window of this model.")
        if request.purpose == "turn":
            return next(script)
        return "parse_config " * int(re.search(r"\d+", request.system)[0])

    assert Bench(model=FunctionModel(model)).ask(TASK).unwrap().text == "Done."


def test_what_a_tool_marks_as_in_sight_is_unmarked_by_a_prune():
    def look(n: int) -> ToolOutput:
        return ToolOutput(page(n, 400), pins={"seen": "", "note": "Kept."} if n == 0 else {})

    bench = Bench(*(call("look", n=n) for n in range(12)), "Done.", window=32_000)
    bench.ask(tools=[look]).unwrap()
    assert bench.heard(Pruned) and not bench.heard(Compacted)
    assert bench.view().pins == {"note": "Kept."}
