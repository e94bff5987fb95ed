"""Whatever the history, the config, the window and the summariser do, a run stays sound."""

from functools import reduce
from itertools import cycle, pairwise

import attrs
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Success

from effectagent import Agent, tool
from effectagent.backends import codec
from effectagent.core.session.fold import apply
from effectagent.core.session.tokens import size
from effectagent.domain import (
    AssistantMessage,
    Compacted,
    CompactionError,
    ContextOverflow,
    Item,
    ModelError,
    Pruned,
    Reply,
    StepStarted,
    ToolResult,
    UserMessage,
    View,
)
from effectagent.kernel import service
from effectagent.rules import chunks, cut_point, estimate, history_problem
from effectagent.services import Compaction, Store
from effectagent.testing import FunctionModel, call
from effectagent.testing.strategies import configs, histories, messages, texts
from tests.support import Bench

windows = st.sampled_from([4096, 8192, 32_000, 128_000, 1_000_000]) | st.integers(4096, 20_000)
faults = st.sampled_from(
    ["", Reply(AssistantMessage("Cut"), finish="length"), ModelError("no"), "long " * 3000]
)
summaries = st.lists(st.just("Notes.") | texts(20) | faults, min_size=1, max_size=5)


def act_out(history, config, window, summaries, advertised=None):
    """Run the loop so that the model and the tools say what the history says."""
    outputs = [m.text for m in history if isinstance(m, ToolResult)]
    numbers, notes, requests, turns = iter(range(len(outputs))), cycle(summaries), [], []
    for message in history:
        if isinstance(message, UserMessage):
            turns.append((message.text, []))
        elif isinstance(message, AssistantMessage) and message.calls:
            turns[-1][1].append(
                [message.text, *(call("out", n=next(numbers)) for _ in message.calls)]
            )

    def model(request):
        if request.purpose != "turn":
            return next(notes)
        requests.append((prompt, request, len(bench.heard(Pruned) + bench.heard(Compacted))))
        return next(lines, "Done.")

    bench = Bench(model=FunctionModel(model), window=window, advertised=advertised)
    agent = Agent(tools=[tool(lambda n: outputs[n], name="out")], compaction=config)
    outcomes, logs = [], [[]]
    for prompt, script in turns:
        lines = iter(script)
        outcomes.append(bench.run(agent.ask(prompt, session="s")))
        logs.append(bench.log())
    return bench, requests, outcomes, logs


@settings(max_examples=settings.default.max_examples * 2)
@given(histories(20, 1500), configs(), windows, summaries)
def test_every_run_is_sound(history, config, window, summaries):
    bench, requests, outcomes, logs = act_out(history, config, window, summaries)
    assert bench.model.refusals == []  # Every request was valid and fitted.
    for prompt, request, _ in requests:
        assert UserMessage(prompt) in request.messages
    for (_, a, edits), (_, b, later) in pairwise(requests):
        if edits == later and not config.flush_before_compact:
            assert (a.system, a.tools, a.messages) == (
                b.system,
                b.tools,
                b.messages[: len(a.messages)],
            )
    for before, after in pairwise(logs):
        assert after[: len(before)] == before
    for outcome in outcomes:
        assert isinstance(outcome, Success) or isinstance(outcome.failure(), CompactionError)

    prune = service(Compaction).prune("s")
    bench.run(prune)
    log = bench.log()
    assert bench.run(prune).unwrap().results == 0 and bench.log() == log


@given(histories(20, 100), configs(), windows, st.booleans())
def test_with_a_sound_summariser_every_run_ends_in_an_answer(history, config, window, lies):
    bench, _, outcomes, _ = act_out(history, config, window, ["Notes."], lies and 10**6)
    assert [outcome.unwrap().text for outcome in outcomes] == ["Done."] * len(outcomes)
    assert all(isinstance(refusal, ContextOverflow) for refusal in bench.model.refusals)
    assert all(event.tokens < event.window for event in bench.heard(StepStarted))


@given(histories(8, 400), configs(), summaries)
def test_logs_and_snapshots_round_trip(history, config, summaries):
    bench, *_ = act_out(history, config, 4096, summaries)
    records, view = bench.run(service(Store).read("s")).unwrap(), bench.view()
    stored = [evolve(r, entry=codec.decode_entry(codec.encode_entry(r.entry))) for r in records]
    assert stored == records and reduce(apply, stored, View(view.info)) == view
    assert vars(view).keys() == attrs.fields_dict(View).keys()  # No transition misspelt a field.
    half = reduce(apply, records[: len(records) // 2], View(view.info))
    assert reduce(apply, records[half.length :], codec.decode_view(codec.encode_view(half))) == view


@given(histories(), st.integers(0, 5000), st.integers(0, 30))
def test_a_cut_never_parts_a_call_from_its_result(history, tokens, count):
    assert history_problem(history) is None
    start = cut_point([Item("", message, size(message)) for message in history], tokens, count)
    tail = history[start:]
    assert history_problem([UserMessage("Summary."), *tail]) is None
    assert len(tail) <= count and sum(map(size, tail)) <= tokens


@given(st.lists(messages(), max_size=4), st.integers(5, 2000))
def test_chunks_fit_and_lose_nothing(parts, tokens):
    text = "\n\n[".join(part.text for part in parts)
    pieces = list(chunks(text, tokens))
    assert "".join(pieces) == text and all(estimate(piece) <= tokens for piece in pieces)


@given(texts(3000), st.integers(0, 9000))
def test_an_estimate_is_the_sum_of_its_parts(text, at):
    assert 0 <= estimate(text[:at]) + estimate(text[at:]) - estimate(text) <= 1
    assert estimate("7" * at) == at
