"""After any number of compactions, the user's words are there, and within their budget."""

import re

from hypothesis import given
from hypothesis import strategies as st

from effectagent import Agent, CompactionConfig, tool
from effectagent.core.session.carrying import carry
from effectagent.domain import UserMessage
from effectagent.features.compaction.notes import notes_on
from effectagent.kernel import service
from effectagent.rules import estimate, usable
from effectagent.services import Store, ToolOutput
from effectagent.testing import FunctionModel, call
from effectagent.testing.strategies import texts
from tests.support import Bench

budget = st.just(-1) | st.integers(0, 3000)
turns = st.lists(st.tuples(texts(60), st.integers(0, 3), st.booleans()), min_size=1, max_size=8)


@tool
def load(n: int) -> ToolOutput:
    text = f"Guide {n}\n" + f"follow rule_{n} in docs/{n}.md " * 30 * n
    return ToolOutput(text, pins={f"instructions:{n}": text}, protected=True)


def converse(turns, window, **keys):
    """Each turn is a prompt, some steps, and perhaps a compaction on request."""
    lines = iter(())
    model = FunctionModel(lambda r: next(lines, "Done.") if r.purpose == "turn" else "Notes.")
    bench = Bench(model=model, window=window)
    agent = Agent(tools=[load], compaction=CompactionConfig(keep_messages=0, **keys))
    prompts = [f"<{number}>{text}</{number}>" for number, (text, _, _) in enumerate(turns)]
    for prompt, (_, steps, compact) in zip(prompts, turns, strict=True):
        lines = iter([call("load", n=n + 1) for n in range(steps)])
        bench.run(agent.ask(prompt, session="s")).unwrap()
        if compact:
            bench.run(agent.compact("s")).unwrap()
    return bench, prompts


@given(turns, st.sampled_from([4096, 8192, 32_000]))
def test_each_message_is_verbatim_or_clipped_with_an_id_that_resolves(turns, window):
    bench, prompts = converse(turns, window)
    text = "\n".join(m.text for m in bench.view().history.messages if isinstance(m, UserMessage))
    ids = re.findall(r'Read it whole with recall\(id="([^"]+)"\)', text)
    reachable = [bench.run(service(Store).get("s", id)).unwrap().entry.message.text for id in ids]
    left_out = re.search(r'\[(\d+) of them are left out for room. .* recall\(id="user"\)', text)
    missing = [prompt for prompt in prompts if prompt not in text and prompt not in reachable]
    assert len(missing) == (int(left_out[1]) if left_out else 0)
    starts = [int(number) for number in re.findall(r"<(\d)>", text)]
    assert starts == [n for n, prompt in enumerate(prompts) if prompt not in missing]
    if sum(map(estimate, prompts)) + 200 < usable(window, CompactionConfig()) // 5:
        assert all(prompt in text for prompt in prompts)


@given(turns, st.sampled_from([4096, 32_000]), budget, budget, st.integers(0, 1000))
def test_what_is_carried_never_exceeds_its_budgets(turns, window, said, loaded, notes):
    keys = {"keep_user_tokens": said, "keep_instruction_tokens": loaded, "keep_notes_tokens": notes}
    view = converse(turns, window, **keys)[0].view()
    fifth, opening = usable(window, CompactionConfig()) // 5, carry(view, ())
    assert estimate(opening.said) <= (fifth if said < 0 else said)
    assert estimate(opening.loaded) <= (fifth if loaded < 0 else loaded)
    fresh = notes_on(view, [item.id for item in view.history], notes, pruning=False)
    assert max(estimate(view.carried.notes.text), estimate(fresh.text)) <= notes
