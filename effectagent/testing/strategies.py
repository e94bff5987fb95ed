"""Hypothesis strategies for whole worlds, and for messages, histories and configs."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from hypothesis import strategies as st

from effectagent import CompactionConfig
from effectagent.domain import Question, Ruling
from effectagent.domain.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from effectagent.extras import require
from effectagent.kernel import Layer
from effectagent.services import Model
from effectagent.testing.world import World

__all__ = ["configs", "histories", "messages", "texts", "worlds"]

_SAMPLES = ("plain words ", '{"id": 12, "ok": true}, ', "def f(x):\n    return x\n", "上下文窗口。")


def worlds(
    *,
    model: Model | None = None,
    answers: Ruling | Callable[[Question], Ruling] | None = None,
    order: bool = True,
    faults: bool = True,
    crashes: bool = True,
    calls: int = 18,
    values: Mapping[str, Sequence[Any] | st.SearchStrategy[Any]] | Sequence[Any] = (),
    files: Mapping[str, str | bytes] | None = None,
    layers: Sequence[Layer] = (),
) -> st.SearchStrategy[World]:
    """Worlds in which to run a program: each draws all that the program does not control.

    ```py
    @given(worlds())
    def test_no_order_is_refunded_twice(world):
        shop = Shop()
        world.run(agent.ask("Refund order A7.", deps=shop))
        assert shop.refunds.count("A7") <= 1
    ```

    Args:
        model: Use this model, and not the worst one that fits the tools' schemas.
        answers: What people always answer, such as "no", or a function of the `Question`.
        order: Vary the order and the timing of concurrent work.
        faults: Let the model and the store fail, and let outcomes and answers come late.
        crashes: Kill the process, and restart it.
        calls: The most tool calls that the model makes for one prompt.
        values: More values for the model to send, as lists or strategies by the name of the
            parameter. A plain list of texts and numbers is tried for every parameter.
        files: The workspace's files at the start of each example.
        layers: Added to the doubles in every example. `World.run` takes layers for one run.
    """
    require("testing")
    from effectagent.testing.search.drawn import DrawnWorld

    named = values if isinstance(values, Mapping) else {"*": values}
    if not all(isinstance(v, list | tuple | range | st.SearchStrategy) for v in named.values()):
        raise TypeError('values takes lists or strategies, as in values={"order": ["A7"]}')
    named = {key: v for key, v in named.items() if isinstance(v, st.SearchStrategy) or v}
    allowed = {"late": order, "very": order, "fail": faults, "hang": faults, "crash": crashes}
    passed = {"model": model, "files": files, "layers": layers}
    return st.builds(lambda: DrawnWorld(passed, answers, allowed, calls, named))


@cache  # Making a strategy costs more than drawing from it.
def texts(max_repeats: int = 200) -> st.SearchStrategy[str]:
    """Text that is never blank: anything short, or prose, JSON, code or Chinese at length."""
    long = st.builds(str.__mul__, st.sampled_from(_SAMPLES), st.integers(1, max_repeats))
    return st.text(min_size=1, max_size=30).filter(str.strip) | long


@st.composite
def histories(draw: st.DrawFn, max_turns: int = 12, max_repeats: int = 200) -> list[Message]:
    """Messages that a provider would accept as a request."""
    text = texts(max_repeats)
    history: list[Message] = [UserMessage(draw(text))]
    for turn in range(draw(st.integers(0, max_turns))):
        calls = tuple(
            ToolCall(f"call_{turn}_{n}", "work", json.dumps({"text": draw(texts(3))}))
            for n in range(draw(st.integers(0, 3)))
        )
        history.append(AssistantMessage(draw(text | st.just("") if calls else text), calls))
        history += [ToolResult(c.id, c.name, draw(text), draw(st.booleans())) for c in calls]
        if not calls or draw(st.integers(0, 5)) == 5:
            history.append(UserMessage(draw(text)))
    return history


def messages() -> st.SearchStrategy[Message]:
    """One message of any kind."""
    return histories(max_turns=1).flatmap(st.sampled_from)


def configs() -> st.SearchStrategy[CompactionConfig]:
    """Valid configs, with any keys set, to values from the sensible to the extreme."""
    keys: dict[str, st.SearchStrategy[object]] = {
        "trigger_tokens": st.integers(0, 200_000),
        "trigger_messages": st.integers(0, 60),
        "reserved": st.integers(0, 100_000),
        "keep_tokens": st.integers(-1, 100_000),
        "keep_messages": st.integers(0, 50),
        "keep_tokens_min": st.integers(0, 4000),
        "keep_tokens_max": st.integers(4000, 100_000),
        "keep_tokens_ratio": st.floats(0.01, 1),
        "keep_user_tokens": st.integers(-1, 50_000),
        "keep_instruction_tokens": st.integers(-1, 50_000),
        "keep_notes_tokens": st.integers(-1, 50_000),
        "summary_prompt": st.sampled_from(["{messages}", 'As {"notes": []}:\n{messages}']),
        "flush_before_compact": st.booleans(),
        "offload_before_compact": st.booleans(),
    }
    chosen: st.SearchStrategy[dict[str, Any]] = st.fixed_dictionaries({}, optional=keys)
    return chosen.map(lambda given: CompactionConfig(**given))
